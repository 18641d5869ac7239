"""The Python API for programs that serve many users."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from hpu_mm.config import serving_config
from hpu_mm.engine.async_engine import AsyncEngine
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.engine.streams import Stream, joined
from hpu_mm.errors import RequestError
from hpu_mm.lora.request import LoRARequest
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.multimodal.sources import Origin
from hpu_mm.outputs import CompletionOutput, RequestOutput, Transcript
from hpu_mm.request import Adapter, RequestOptions
from hpu_mm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hpu_mm.inputs.requests import Draft


class AsyncLLM:
    """Takes `LLM`'s arguments, and returns once it is warm. Media is decoded in other threads.

    `generate` and `chat` yield the whole result so far. Leaving one early aborts its request.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        builder = EngineBuilder(serving_config(model=model, **options))
        self._requests = builder.frontend.requests
        self._adapters = builder.frontend.adapters
        self._default_params = builder.frontend.default_params
        self._preparer = builder.frontend.preparer
        self._streams: dict[str, Stream | None] = {}  # None while its media is being prepared
        self._engine = AsyncEngine(builder)
        self._engine.wait_until_ready()

    def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncIterator[RequestOutput]:
        draft = partial(
            self._requests.draft_prompt, prompt, (sampling_params or self._default_params).clone()
        )
        return self._results(draft, JobCost.of_text(0), request_id, lora_request, priority)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncIterator[RequestOutput]:
        from hpu_mm.inputs.messages import has_documents
        from hpu_mm.multimodal.documents import READING_COST

        params = (sampling_params or self._default_params).clone()
        options = {"add_generation_prompt": True, **(chat_template_kwargs or {})}
        return self._results(
            partial(self._requests.draft_chat, messages, params, options, mm_processor_kwargs),
            READING_COST if has_documents(messages) else JobCost.of_text(0),
            request_id,
            lora_request,
            priority,
        )

    async def transcribe(
        self, audio: Any, sampling_params: SamplingParams | None = None, **options: Any
    ) -> Transcript:
        """The options are those of `LLM.transcribe`."""
        from hpu_mm.engine.transcription import Transcription

        params = sampling_params or self._default_params
        adapter = await self._adapter(options.pop("lora_request", None))
        job = Transcription(self._preparer, params, adapter=adapter, **options)
        await job.open(Origin.CALLER.typed(audio))
        answer = partial(self._engine.answer, client=self._engine.new_client())
        return [transcript async for transcript in job.run(answer)][-1]

    async def abort(self, request_id: str) -> None:
        """Its last result has the finish reason "abort". An unknown id is ignored."""
        if stream := self._streams.pop(request_id, None):
            stream.abort()

    def stats(self) -> dict[str, Any]:
        return self._engine.stats()

    def close(self) -> None:
        """Open requests get an `EngineError`."""
        self._engine.close()

    async def __aenter__(self) -> "AsyncLLM":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _adapter(self, request: LoRARequest | None) -> Adapter | None:
        return None if request is None else await asyncio.to_thread(self._adapters.get, request)

    async def _results(
        self,
        draft: Callable[..., "Draft"],
        cost: JobCost,
        request_id: str | None,
        lora_request: LoRARequest | None,
        priority: int,
    ) -> AsyncIterator[RequestOutput]:
        request_id = request_id or uuid.uuid4().hex
        if request_id in self._streams:
            raise RequestError(f"the request id {request_id} is in use; choose another")
        self._streams[request_id] = stream = None
        try:
            terms = RequestOptions(await self._adapter(lora_request), None, priority)
            drafted = await self._preparer.pools.run(cost, partial(draft, terms=terms))
            windows = await self._preparer.finish(drafted)
            stream = self._engine.submit_windows(windows)
            if request_id in self._streams:
                self._streams[request_id] = stream
            else:
                stream.abort()
            outputs = [CompletionOutput(index, "", [], None, None) for index in range(windows[0].params.n)]
            async for _, delta, _ in stream:
                outputs[delta.index] = joined(outputs[delta.index], delta)
                yield replace(stream.results[0], request_id=request_id, outputs=list(outputs))
        finally:
            if self._streams.get(request_id) is stream:
                self._streams.pop(request_id, None)
            if stream:
                stream.abort()
