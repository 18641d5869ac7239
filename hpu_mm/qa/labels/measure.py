"""This module asks an engine each question of a dataset, as `generate` would, and scores the answers."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hpu_mm.engine.jobs import slow_start
from hpu_mm.engine.local import Engine
from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.inputs.answer_options import is_whole_json, sampling_with
from hpu_mm.inputs.processor import Draft, Processor
from hpu_mm.inputs.questions import cause_of, chat_about, media_part
from hpu_mm.lora.request import LoRARequest
from hpu_mm.multimodal.documents import READING_COST
from hpu_mm.multimodal.sources import kind_of
from hpu_mm.outputs import RequestOutput
from hpu_mm.qa.labels.accuracy import Accuracy, Score
from hpu_mm.qa.labels.dataset import Dataset, Label
from hpu_mm.request import Request, RequestOptions
from hpu_mm.sampling_params import StructuredOutputsParams
from hpu_mm.utils.concurrency import BackgroundLoop
from hpu_mm.utils.progress import Progress

logger = logging.getLogger(__name__)


class Questions:
    """This class turns a dataset's labels into requests, runs them, and scores their answers."""

    def __init__(self, processor: Processor, dataset: Dataset, labels: Sequence[Label]) -> None:
        """Raises for a speech model, or if the schema is invalid. It needs no weights."""
        if processor.is_speech_model:
            raise ConfigError("a dataset needs a model that answers prompts, but this model only transcribes")
        self._processor = processor
        self._dataset = dataset
        self._labels = labels
        structure = StructuredOutputsParams(json=dataset.schema) if dataset.schema else None
        if structure:
            processor.rules.check_structured_output(structure)
        self._params = replace(
            processor.default_params,
            max_tokens=dataset.max_tokens,
            structured_outputs=structure,
            **sampling_with(processor.config.override_generation_config),
        )

    def measure(self, engine: Engine, adapter: LoRARequest | None, threshold: float | None) -> Accuracy:
        """Returns the accuracy of the engine's base model, or of one of its LoRA adapters."""
        options = RequestOptions(self._processor.adapters.get(adapter))
        jobs = (self._prepare(label, options) for label in self._labels)
        scores = []
        with BackgroundLoop() as background, Progress("Answering", len(self._labels), "label") as progress:
            for score in self._run(engine, background.in_order(jobs, self._processor.limits.max_num_seqs)):
                scores.append(score)
                progress.advance()
        return Accuracy(str(self._dataset.path), sorted(scores, key=lambda x: x.label.line), threshold)

    async def _prepare(self, label: Label, options: RequestOptions) -> tuple[Label, Request | str]:
        """Returns a label with its request, or with the reason why it has none."""
        processor = self._processor
        try:
            draft = await processor.pools.run(READING_COST, self._draft, label, options)
            return label, await processor.finish(draft)
        except RequestError as error:
            return label, cause_of(error, "give each page a line of its own")
        except Exception as error:  # Even a fault of ours costs only the line that met it.
            logger.exception("Line %d of the dataset raised an unexpected error", label.line)
            return label, f"{type(error).__name__}: {error}"

    def _draft(self, label: Label, options: RequestOptions) -> Draft:
        """Drafts a label's chat, or its plain prompt if that is all that the model and the label have."""
        processor, dataset = self._processor, self._dataset
        has_template = processor.tokenizer.chat_templates or (
            options.adapter and options.adapter.conventions.chat_templates
        )
        if not (has_template or label.paths or dataset.system):
            return processor.draft_prompt(label.prompt, self._params, options=options)
        parts = [media_part(path, kind_of(path), label.pages) for path in label.paths]
        messages = chat_about(parts, label.prompt, dataset.system, dataset.schema)
        # As in a folder run, a file that does not fit is an error and never loses pages.
        return processor.draft_chat(
            messages, self._params, {"add_generation_prompt": True}, options=options, truncation="disabled"
        )

    def _run(self, engine: Engine, prepared: Iterator[tuple[Label, Request | str]]) -> Iterator[Score]:
        """Yields each label's score as its answer ends, so that only the running requests take memory.

        Each step first waits for as many requests as it could admit, so timing cannot change the batches.
        """
        has_files = any(label.paths for label in self._labels)
        num_answered = 0
        running: dict[str, Label] = {}
        arrival_time = time.time()
        while True:
            max_running = slow_start(engine.core.report.device, has_files, num_answered) or sys.maxsize
            has_room = len(engine.core.scheduler.waiting) < self._processor.limits.max_num_prefill_seqs
            if has_room and len(running) < max_running and (entry := next(prepared, None)):
                label, request = entry
                if isinstance(request, str):
                    yield Score.of_failure(label, request)
                else:
                    running[engine.add(request, arrival_time).request_id] = label
            elif engine.has_work:
                for answer in engine.step():
                    if answer.result.finished:
                        num_answered += 1
                        yield self._score(running.pop(answer.result.request_id), answer.result)
            else:
                return

    def _score(self, label: Label, result: RequestOutput) -> Score:
        (output,) = result.outputs
        if output.finish_reason == "error":
            return Score.of_failure(label, str(output.stop_reason))
        text = output.text
        if thinking := self._processor.thinking:
            text = thinking.answer_in(text, result.prompt_token_ids)
        is_cut = output.finish_reason == "length"
        has_schema = self._dataset.schema is not None
        if has_schema and not is_whole_json(text, is_cut):
            return Score.of_failure(label, "the answer's JSON was cut off; raise max_tokens or max_model_len")
        return Score.of(label, text.strip(), is_cut, has_schema)
