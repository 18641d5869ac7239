"""The Python API."""

import gc
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from hpu_mm import collector
from hpu_mm.backends.select import open_backend, set_up_stack
from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.outputs import RequestOutput, Transcript
from hpu_mm.request import Request
from hpu_mm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hpu_mm.engine.core import Engine
    from hpu_mm.engine.startup import Startup
    from hpu_mm.engine.transcription import Transcription

Params = SamplingParams | Sequence[SamplingParams] | None


@collector.paused()
def prepare(config: EngineConfig) -> "Startup":
    backend = open_backend(config) if config.runs_in_process else None
    if backend is None:
        set_up_stack(config)
    from hpu_mm.engine.startup import Startup  # it imports torch, which must come after the device's set-up

    return Startup(config, backend)


class LLM:
    """A model on its devices. `model` is a hub id or a folder; the options are `EngineConfig`'s fields."""

    def __init__(self, model: Any, **options: Any) -> None:
        startup = prepare(EngineConfig.from_arguments(model=model, **options))
        self._requests, self._tokenizer = startup.requests, startup.tokenizer
        self._default_params = startup.defaults.params
        self._engine: Engine | None = startup.serve()
        self._lock = threading.Lock()

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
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

        def build(conversation: Any, params: SamplingParams) -> Request:
            return self._requests.from_chat(conversation, params, options, mm_processor_kwargs)

        several = isinstance(messages, list | tuple) and any(isinstance(x, list | tuple) for x in messages)
        return self._run(messages if several else [messages], sampling_params, build, use_tqdm)

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continues one prompt or a list of them: each a string, or a dict of text or ids, and media."""
        listed = prompts if isinstance(prompts, list | tuple) else [prompts]
        return self._run(listed, sampling_params, self._requests.from_prompt, use_tqdm)

    def transcribe(
        self,
        audio: Any,
        sampling_params: SamplingParams | None = None,
        *,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = False,
        prompt: str = "",
    ) -> Transcript:
        """`audio` is a file or (samples, rate). "translate" gives English. `prompt` is earlier text."""
        from hpu_mm.engine.transcription import Transcription

        params = sampling_params or self._default_params
        job = Transcription(self._requests, audio, params, language, task, timestamps, prompt)
        with self._lock:
            return run_transcription(self._open_engine(), job)

    def stats(self) -> dict[str, Any]:
        """Totals since warm-up, and the state of the caches."""
        with self._lock:
            return self._open_engine().stats()

    def get_tokenizer(self) -> Any:
        return self._tokenizer.reference

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json, which a call without parameters gets."""
        return self._default_params

    def close(self) -> None:
        """Frees the weights, caches and graphs."""
        with self._lock:
            if self._engine:
                self._engine.executor.close()
            self._engine = None
        gc.collect()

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
        build: Callable[[Any, SamplingParams], Request],
        show: bool,
    ) -> list[RequestOutput]:
        with self._lock:
            self._open_engine()
            requests = []
            for index, (given, own) in enumerate(
                zip(inputs, self._one_each(params, len(inputs)), strict=True)
            ):
                try:
                    requests.append(build(given, own))
                except RequestError as error:
                    raise RequestError(f"request {index}: {error}") from error.__cause__
            return run_to_end(self._open_engine(), requests, show)

    def _one_each(self, params: Params, count: int) -> Sequence[SamplingParams]:
        if params is None or isinstance(params, SamplingParams):
            return [params or self._default_params] * count
        if not isinstance(params, list | tuple) or not all(isinstance(own, SamplingParams) for own in params):
            raise RequestError(
                "sampling_params must be a SamplingParams, or a list with one for each request"
            )
        if len(params) != count:
            raise RequestError(
                f"there are {len(params)} sampling_params for {count} requests; give one for each"
            )
        return params


def run_to_end(engine: "Engine", requests: Sequence[Request], show_progress: bool) -> list[RequestOutput]:
    try:
        results = engine.add_together(requests)
        hidden = None if show_progress else True  # None shows it on a terminal only
        with tqdm(total=len(results), desc="Generating", unit="request", disable=hidden, delay=1) as progress:
            while engine.has_work:
                progress.update(
                    len({s.result.request_id for s in engine.step() if s.result.metrics.finished_time})
                )
    except BaseException:  # Ctrl-C too: the next call must not inherit these requests
        engine.abort_all()
        raise
    return results


def run_transcription(engine: "Engine", job: "Transcription") -> Transcript:
    detection = run_to_end(engine, job.detection(), show_progress=False)
    return job.transcript(run_to_end(engine, job.requests(detection), show_progress=True))
