"""The Python API."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from hpu_mm.config import EngineConfig
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.engine.metrics import Metric, metrics_of
from hpu_mm.errors import RequestError
from hpu_mm.lora.request import LoRARequest
from hpu_mm.multimodal.sources import Origin, naming
from hpu_mm.outputs import RequestOutput, Transcript
from hpu_mm.request import RequestOptions
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.utils.background_loop import BackgroundLoop

if TYPE_CHECKING:
    from hpu_mm.config.engine_args import EngineArgs
    from hpu_mm.engine.core import Engine
    from hpu_mm.inputs.requests import Draft

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model on its devices. `model` is a hub id or a folder; the options are `EngineConfig`'s fields."""

    def __init__(self, model: Any, **options: Any) -> None:
        builder = EngineBuilder(EngineConfig.from_arguments(model=model, **options))
        self._frontend = builder.frontend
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
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them."""
        options = {
            "chat_template": chat_template,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }

        build = partial(
            self._frontend.requests.draft_chat, template_options=options, settings=mm_processor_kwargs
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
        """Continues one prompt or a list of them: each a string, or a dict of text or ids, and media."""
        listed = prompts if isinstance(prompts, list | tuple) else [prompts]
        return self._run(
            listed, sampling_params, lora_request, priority, self._frontend.requests.draft_prompt, use_tqdm
        )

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
        """`audio` is a file or (samples, rate). "translate" gives English. `prompt` is earlier text.

        The family's own thresholds may follow, such as `no_speech_threshold`.
        """
        from hpu_mm.engine.offline import run_transcription
        from hpu_mm.engine.transcription import Transcription

        params = sampling_params or self._frontend.default_params
        adapter = self._frontend.adapters.get(lora_request)
        job = Transcription(
            self._frontend.preparer,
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
        """Totals since warm-up, and the state of the caches."""
        with self._lock:
            return self._open_engine().stats()

    def get_metrics(self) -> list[Metric]:
        """The counters and gauges of the server's /metrics that an engine has."""
        return metrics_of(self.stats(), self._frontend.config.model)

    def reset_prefix_cache(self) -> bool:
        """Also the encoder cache."""
        with self._lock:
            self._open_engine().abort_all()
        return True

    def start_profile(self) -> None:
        """Until `stop_profile`, which writes a trace of torch's profiler for each rank to `profile_dir`."""
        with self._lock:
            self._open_engine().start_profile()

    def stop_profile(self) -> None:
        with self._lock:
            self._open_engine().stop_profile()

    def get_tokenizer(self) -> Any:
        return self._frontend.tokenizer.reference

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json, which a call without parameters gets."""
        return self._frontend.default_params.clone()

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
        from hpu_mm.engine.offline import run_drafts

        lora_requests = _one_each("lora_request", lora_requests, len(inputs))
        priorities = _one_each("priority", priorities or 0, len(inputs))
        requests = self._frontend.requests
        with self._lock:
            engine = self._open_engine()
            drafts = []
            for index, own in enumerate(self._cloned(params, len(inputs))):
                with naming("request", index):
                    terms = RequestOptions(
                        self._frontend.adapters.get(lora_requests[index]), None, priorities[index]
                    )
                    drafts.append(build(inputs[index], own, terms=terms))
                    requests.check_headers(drafts[-1])
            return run_drafts(engine, drafts, show)

    def _cloned(self, params: Params, count: int) -> list[SamplingParams]:
        listed = _one_each(
            "sampling_params", self._frontend.default_params if params is None else params, count
        )
        if not all(isinstance(own, SamplingParams) for own in listed):
            raise RequestError(
                "sampling_params must be a SamplingParams, or a list with one for each request"
            )
        clones = {key: own.clone() for key, own in {id(own): own for own in listed}.items()}
        return [clones[id(own)] for own in listed]


def _one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"there are {len(given)} {name} for {count} requests; give one for each")
    return given
