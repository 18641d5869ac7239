"""`LLM` is the Python API for offline work: each call runs its requests to the end in the calling thread."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from hpu_mm.config import EngineConfig, Truncation
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.engine.jobs import Job, one_each
from hpu_mm.engine.metrics import Metric, metrics_of
from hpu_mm.engine.pooling.calls import PoolingCall, embed_call, score_call
from hpu_mm.errors import RequestError
from hpu_mm.lora.request import LoRARequest
from hpu_mm.multimodal.sources import Origin, naming
from hpu_mm.outputs import (
    EmbeddingOutput,
    Pooled,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    Transcript,
)
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.request import RequestOptions
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.utils.concurrency import BackgroundLoop

if TYPE_CHECKING:
    from hpu_mm.config.engine_args import EngineArgs
    from hpu_mm.engine.local import Engine
    from hpu_mm.inputs.processor import Draft

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """An `LLM` loads and warms up a model, and then runs requests to their end in the calling thread.

    `model` is a Hugging Face hub id or a folder, and the options are the fields of `EngineConfig`.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        builder = EngineBuilder(EngineConfig.from_arguments(model=model, **options))
        self._processor = builder.processor
        self._engine: Engine | None = builder.build()
        self._lock = threading.Lock()

    @classmethod
    def from_engine_args(cls, engine_args: "EngineArgs") -> "LLM":
        return cls(**vars(engine_args))

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        truncation: Truncation | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of conversations, and returns a result for each, in order."""
        options = {
            "chat_template": chat_template,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }

        build = partial(
            self._processor.draft_chat,
            template_options=options,
            settings=mm_processor_kwargs,
            truncation=truncation,
        )

        several = isinstance(messages, list | tuple) and any(isinstance(x, list | tuple) for x in messages)
        return self._run(
            messages if several else [messages], sampling_params, lora_request, priority, build, use_tqdm
        )

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continues one prompt or a list of them. Each is a string, or a dict of text or ids, and media."""
        listed = prompts if isinstance(prompts, list | tuple) else [prompts]
        return self._run(
            listed, sampling_params, lora_request, priority, self._processor.draft_prompt, use_tqdm
        )

    def embed(
        self,
        prompts: Any,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        prompt_name: str | None = None,
        instruction: str | None = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Returns a vector for one prompt or chat, or for each of a list of them.

        A chat gets the instruction and the template that the checkpoint declares. A prompt of `generate` is
        taken as it is, unless `prompt_name`, such as "query", or an `instruction` is given.
        """
        call = embed_call(
            self._processor.pooling,
            prompts,
            pooling_params,
            prompt_name=prompt_name,
            instruction=instruction,
            settings=mm_processor_kwargs,
        )
        return self._pool(call, lora_request, priority, use_tqdm)

    def score(
        self,
        queries: Any,
        documents: Any,
        /,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        instruction: str | None = None,
        chat_template: str | None = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores each document against one query, or against the query at its own place in a list.

        A query or a document is a string or `{"content": parts}`. A reranker reads each pair. An embedder
        gives the cosine of the two vectors, made with its prompts for queries and for documents.
        """
        call = score_call(
            self._processor.pooling,
            queries,
            documents,
            pooling_params,
            lora_request,
            instruction,
            settings=mm_processor_kwargs,
            template_options={"chat_template": chat_template},
        )
        return self._pool(call, lora_request, priority, use_tqdm)

    def transcribe(
        self,
        audio: Any,
        sampling_params: SamplingParams | None = None,
        *,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        word_timestamps: bool = False,
        prompt: str = "",
        lora_request: LoRARequest | None = None,
        **thresholds: float | None,
    ) -> Transcript:
        """Transcribes a recording of any length, which is a file or a pair of (samples, rate).

        The task "translate" gives English, and `prompt` is text that came before the recording. `thresholds`
        are those of the model's family, such as Whisper's `no_speech_threshold`.
        """
        from hpu_mm.engine.offline import run_transcription
        from hpu_mm.speech.transcription import Transcription

        params = sampling_params or self._processor.default_params
        adapter = self._processor.adapters.get(lora_request)
        job = Transcription(
            self._processor,
            params,
            language,
            task,
            timestamps,
            prompt,
            adapter,
            word_timestamps,
            **thresholds,
        )
        with BackgroundLoop() as background:
            background.start(job.open(Origin.CALLER.typed(audio))).result()
            with self._lock:
                return run_transcription(self._open_engine(), job, background)

    def stats(self) -> dict[str, Any]:
        """Returns the totals since warm-up, such as steps and late compilations, and the caches' state."""
        with self._lock:
            return self._open_engine().core.stats()

    def get_metrics(self) -> list[Metric]:
        """Returns the engine's counters and gauges, under the names that the server's /metrics gives them."""
        return metrics_of(self.stats(), self._processor.config.model)

    def reset_prefix_cache(self) -> bool:
        """Empties the prefix cache and the encoder cache, and returns True."""
        with self._lock:
            self._open_engine().abort_all()
        return True

    def start_profile(self) -> None:
        """Starts torch's profiler on every rank, which records until `stop_profile` is called."""
        with self._lock:
            self._open_engine().core.start_profile()

    def stop_profile(self) -> None:
        """Stops torch's profiler, and writes each rank's trace to `profile_dir`."""
        with self._lock:
            self._open_engine().core.stop_profile()

    def get_tokenizer(self) -> Any:
        """Returns the model's tokenizer, as transformers loads it."""
        return self._processor.tokenizer.reference

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the model's generation_config.json defaults, which a call without parameters gets."""
        return self._processor.default_params.clone()

    def close(self) -> None:
        """Frees the weights, caches and graphs."""
        with self._lock:
            if self._engine:
                self._engine.close()
            self._engine = None

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_engine(self) -> "Engine":
        if self._engine is None:
            raise RequestError("this LLM is closed; create a new one")
        return self._engine

    def _run(
        self,
        inputs: Sequence[Any],
        params: Params,
        lora_requests: Any,
        priorities: Any,
        build: Callable[..., "Draft"],
        show: bool,
    ) -> list[RequestOutput]:
        """Generates the answers to `inputs`, each of which `build` drafts with its sampling parameters."""
        cloned = self._cloned(params, len(inputs))
        jobs = [Job(partial(build, inputs[index], each), index) for index, each in enumerate(cloned)]
        return self._run_jobs(jobs, len(jobs), lora_requests, priorities, show)

    def _pool(
        self, call: PoolingCall[Pooled], lora_requests: Any, priorities: Any, show: bool
    ) -> list[PoolingRequestOutput[Pooled]]:
        return call.results(self._run_jobs(call.jobs, call.num_results, lora_requests, priorities, show))

    def _run_jobs(
        self, jobs: Sequence[Job], num_results: int, lora_requests: Any, priorities: Any, show: bool
    ) -> list[RequestOutput]:
        """Checks every input before any runs, so that a bad one wastes no work, and then runs them all."""
        from hpu_mm.engine.offline import run_drafts

        lora_requests = one_each("lora_request", lora_requests, num_results)
        priorities = one_each("priority", priorities or 0, num_results)
        with self._lock:
            engine = self._open_engine()
            drafts = []
            for draft, index, _ in jobs:
                with naming("request", index):
                    options = RequestOptions(
                        self._processor.adapters.get(lora_requests[index]), None, priorities[index]
                    )
                    drafts.append(draft(options=options))
                    self._processor.check_headers(drafts[-1])
            return run_drafts(engine, drafts, show)

    def _cloned(self, params: Params, count: int) -> list[SamplingParams]:
        """Returns a copy of the sampling parameters for each request, safe from later changes."""
        listed = one_each(
            "sampling_params", self._processor.default_params if params is None else params, count
        )
        if not all(isinstance(each, SamplingParams) for each in listed):
            raise RequestError(
                "sampling_params must be a SamplingParams, or a list with one for each request"
            )
        clones = {key: each.clone() for key, each in {id(each): each for each in listed}.items()}
        return [clones[id(each)] for each in listed]
