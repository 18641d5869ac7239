"""The step loop: schedule, run, and hand the picks to their requests."""

import itertools
import logging
import secrets
import time
from dataclasses import asdict
from typing import Any, NamedTuple

from hpu_mm.bucketing.trace import Arrival, TraceRecorder
from hpu_mm.config import EngineConfig
from hpu_mm.engine.completion import Completion, logprobs_of
from hpu_mm.errors import RequestError
from hpu_mm.outputs import RequestOutput
from hpu_mm.request import UNTIL_THE_END, Request
from hpu_mm.runner.runner import Runner
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import Pick
from hpu_mm.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class _Sample(NamedTuple):
    sequence: Sequence
    completion: Completion
    result: RequestOutput
    arrival: float
    seed: str
    sequels: tuple[Request, ...]


class Engine:
    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, config: EngineConfig, recorder: TraceRecorder | None
    ) -> None:
        self._recorder = recorder
        self._runner, self._tokenizer = runner, tokenizer
        page_size = runner.spec.media.page_size if runner.spec.media else 0
        self._scheduler = Scheduler(
            runner.bounds, runner.graphs.plan, page_size, config.enable_prefix_caching
        )
        self._seed = secrets.randbits(64) if config.seed is None else config.seed
        self._request_ids, self._sequence_ids = itertools.count(), itertools.count()
        self._samples: dict[int, _Sample] = {}  # unfinished, by sequence id

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def add(self, request: Request) -> RequestOutput:
        """The result, which later steps fill in."""
        params, request_id = request.params, str(next(self._request_ids))
        scored = params.prompt_logprobs is not None
        result = RequestOutput(
            request_id, request.prompt, list(request.token_ids), [None] if scored else None, []
        )
        seed = f"{self._seed}:{request_id}" if params.seed is None else str(params.seed)
        for index in range(params.n):
            completion = Completion(index, request, self._tokenizer, self._runner.bounds.limits.max_model_len)
            result.outputs.append(completion.output)
            sequence = Sequence(next(self._sequence_ids), request, f"{seed}/{index}", scored and index == 0)
            self._start(
                _Sample(sequence, completion, result, time.time(), f"{seed}/{index}", request.sequels)
            )
        return result

    def abort(self, request_id: str) -> None:
        for sample in [sample for sample in self._samples.values() if sample.result.request_id == request_id]:
            sample.completion.finish("abort")
            self._retire(sample)

    def abort_all(self) -> None:
        """Also right after a step was interrupted at any point, so nothing cached is trusted."""
        for sample in self._samples.values():
            sample.completion.finish("abort")
        self._samples.clear()
        self._scheduler.clear()

    def step(self) -> list[RequestOutput]:
        """Runs one step, and returns the results that it finished."""
        plan = self._scheduler.schedule()
        result = self._runner.submit(plan).result()
        finished = []
        for key, cause in result.failed_media.items():  # first, so that nothing computed from it is cached
            for sequence in self._scheduler.readers_of(key):
                sample = self._samples[sequence.id]
                sample.completion.finish("error", cause)
                finished += self._retire(sample)
        self._scheduler.commit(plan, result)
        for row in plan.rows:
            if row.sequence_id not in self._samples:
                continue
            sample = self._samples[row.sequence_id]
            if row.score_ids:
                self._add_prompt_logprobs(sample, row.start + 1, result.scores[row.sequence_id])
            if row.draw:
                finished += self._add_pick(sample, result.picks[row.sequence_id])
        return finished

    def stats(self) -> dict[str, Any]:
        scheduler = self._scheduler
        return (
            asdict(scheduler.stats)
            | self._runner.stats()
            | {
                "kv_blocks_total": scheduler.kv_pool.size,
                "kv_blocks_free": scheduler.kv_pool.free,
                "media_blocks_total": scheduler.media_cache.size,
                "media_blocks_free": scheduler.media_cache.free,
            }
        )

    def _start(self, sample: _Sample) -> None:
        self._samples[sample.sequence.id] = sample
        self._scheduler.add(sample.sequence)

    def _add_pick(self, sample: _Sample, pick: Pick) -> list[RequestOutput]:
        completion, output = sample.completion, sample.completion.output
        completion.add(pick)
        if not output.finish_reason:
            try:
                sample.sequence.drawer.constrain_next(pick.token_id)
                return []
            except RequestError as error:
                completion.finish("error", str(error))
        elif sample.sequels and output.stop_reason is None:
            completion.resume()
            sequel = Sequence(next(self._sequence_ids), sample.sequels[0], sample.seed, False)
            self._start(sample._replace(sequence=sequel, sequels=sample.sequels[1:]))
        return self._retire(sample)

    def _add_prompt_logprobs(self, sample: _Sample, start: int, picks: list[Pick]) -> None:
        request, entries = sample.sequence.request, sample.result.prompt_logprobs
        assert entries is not None
        top, tokenizer = (
            request.params.prompt_logprobs or 0,
            self._tokenizer if request.params.detokenize else None,
        )
        entries[start:] = [  # a preempted prompt is scored again
            logprobs_of(pick, top, tokenizer) if token < self._runner.spec.vocab_size else None
            for token, pick in zip(request.token_ids[start:], picks, strict=False)
        ]

    def _retire(self, sample: _Sample) -> list[RequestOutput]:
        """The request's result, if this was its last sample."""
        if sample.completion.output.index == 0:
            sample.result.num_cached_tokens = sample.sequence.cached_tokens or 0
        self._scheduler.remove(sample.sequence)
        del self._samples[sample.sequence.id]
        self._record(sample)
        return [sample.result] if sample.result.finished else []

    def _record(self, sample: _Sample) -> None:
        if not (self._recorder and sample.completion.output.token_ids):
            return
        request = sample.sequence.request
        media_tokens = tuple(len(span.positions) or 1 for span in request.spans)
        row = Arrival(
            arrival_s=sample.arrival,
            text_tokens=len(request.token_ids) - sum(media_tokens),
            image_tokens=media_tokens,
            output_tokens=len(sample.completion.output.token_ids),
            image_tiles=tuple(span.media.num_pages for span in request.spans),
            cross_pages=sum(span.media.num_pages for span in request.spans if span.end == UNTIL_THE_END),
            cached_tokens=sample.sequence.cached_tokens or 0,
        )
        try:
            self._recorder.add(row)
        except OSError as error:  # a full disk must not cost a request
            logger.error("The trace cannot be written, so recording stops: %s", error)
            self._recorder = None
