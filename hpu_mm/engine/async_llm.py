"""`AsyncLLM` is the Python API for programs that serve many users at once."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from hpu_mm.config import Truncation, serving_config
from hpu_mm.engine.client import EngineClient
from hpu_mm.engine.pooling.calls import PoolingCall, embed_call, score_call
from hpu_mm.engine.streams import Stream, join_deltas
from hpu_mm.errors import RequestError
from hpu_mm.lora.request import LoRARequest
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.multimodal.sources import Origin, naming
from hpu_mm.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    Pooled,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    Transcript,
)
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.request import Adapter, RequestOptions
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.utils.concurrency import for_each

if TYPE_CHECKING:
    from hpu_mm.inputs.processor import Draft

_STEPS_AHEAD = 3  # A call of `embed` or `score` keeps enough requests open to fill this many steps.


class AsyncLLM:
    """An `AsyncLLM` runs a model in a process of its own, and streams results to any event loop.

    It takes the arguments of `LLM`, but by default it has a random seed and refuses media from private
    addresses. Its constructor returns once the model is warm. Media is decoded in worker threads. Leaving the
    iterator of `generate` or `chat` early aborts its request. With `data_parallel_size`, it runs that many
    engines. If one of them dies, its requests raise `EngineError`, and it is started again.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        self._engine = EngineClient(serving_config(model=model, **options))
        self._processor = self._engine.processor
        self._streams: dict[str, Stream | None] = {}  # A request has None while its media is being prepared.
        try:
            self._engine.start()
            self._engine.wait_until_ready()
        except BaseException:
            self._engine.close()
            raise

    def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncIterator[RequestOutput]:
        """Continues one prompt, and yields the whole result so far each time that it has grown."""
        draft = partial(
            self._processor.draft_prompt, prompt, (sampling_params or self._processor.default_params).clone()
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
        truncation: Truncation | None = None,
    ) -> AsyncIterator[RequestOutput]:
        """Answers one conversation, and yields the whole result so far each time that it has grown."""
        params = (sampling_params or self._processor.default_params).clone()
        options = {"add_generation_prompt": True, **(chat_template_kwargs or {})}
        return self._results(
            partial(
                self._processor.draft_chat,
                messages,
                params,
                options,
                mm_processor_kwargs,
                truncation=truncation,
            ),
            _drafting_cost(messages),
            request_id,
            lora_request,
            priority,
        )

    async def embed(
        self,
        prompts: Any,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        prompt_name: str | None = None,
        instruction: str | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Returns the results of `LLM.embed`. Cancelling the call aborts its requests."""
        call = embed_call(
            self._processor.pooling,
            prompts,
            pooling_params,
            prompt_name=prompt_name,
            instruction=instruction,
            settings=mm_processor_kwargs,
        )
        return await self._pool(call, lora_request, priority)

    async def score(
        self,
        queries: Any,
        documents: Any,
        /,
        *,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        instruction: str | None = None,
        chat_template: str | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Returns the results of `LLM.score`. Cancelling the call aborts its requests."""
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
        return await self._pool(call, lora_request, priority)

    async def transcribe(
        self, audio: Any, sampling_params: SamplingParams | None = None, **options: Any
    ) -> Transcript:
        """Transcribes a recording of any length, which is a file or a pair of (samples, rate).

        `options` are the keywords of `LLM.transcribe`, such as `language`, `task` and `timestamps`.
        """
        from hpu_mm.speech.transcription import Transcription

        params = sampling_params or self._processor.default_params
        adapter = await self._adapter(options.pop("lora_request", None))
        job = Transcription(self._processor, params, adapter=adapter, **options)
        await job.open(Origin.CALLER.typed(audio))
        answer = partial(self._engine.answer, client=self._engine.new_client())
        return [transcript async for transcript in job.run(answer)][-1]

    async def abort(self, request_id: str) -> None:
        """Aborts a request, whose last result has the finish reason "abort". An unknown id is ignored."""
        if stream := self._streams.pop(request_id, None):
            stream.abort()

    def stats(self) -> dict[str, Any]:
        """Returns the totals since warm-up and the state of the caches, summed over the engines."""
        return dict(self._engine.stats)

    def close(self) -> None:
        """Ends the engine's process, and gives open requests an `EngineError`."""
        self._engine.close()

    async def __aenter__(self) -> "AsyncLLM":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _adapter(self, request: LoRARequest | None) -> Adapter | None:
        return None if request is None else await asyncio.to_thread(self._processor.adapters.get, request)

    async def _pool(
        self, call: PoolingCall[Pooled], lora_request: LoRARequest | None, priority: int
    ) -> list[PoolingRequestOutput[Pooled]]:
        """Runs a call's requests as one client. Only a few steps' media is decoded at a time."""
        options = RequestOptions(await self._adapter(lora_request), None, priority)
        client = self._engine.new_client()
        answered: dict[int, RequestOutput] = {}

        async def answer(index: int) -> None:
            job = call.jobs[index]
            with naming("request", job.owner):
                draft = partial(job.draft, options=options)
                drafted = await self._processor.pools.run(_drafting_cost(job.inputs), draft)
                request = await self._processor.finish(drafted)
            stream = self._engine.submit([request], client, is_streamed=False)
            try:
                outputs = [delta.output async for delta in stream]
            finally:
                stream.abort()
            answered[index] = replace(stream.results[0], outputs=outputs)

        per_step = len(self._engine.engines) * self._processor.limits.max_num_prefill_seqs
        await for_each(answer, len(call.jobs), _STEPS_AHEAD * per_step)
        return call.results([answered[index] for index in range(len(call.jobs))])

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
            options = RequestOptions(await self._adapter(lora_request), None, priority)
            drafted = await self._processor.pools.run(cost, partial(draft, options=options))
            request = await self._processor.finish(drafted)
            stream = self._engine.submit([request])
            if request_id in self._streams:
                self._streams[request_id] = stream
            else:
                stream.abort()
            outputs = [CompletionOutput(index, "", [], None, None) for index in range(request.params.n)]
            async for _, delta, _ in stream:
                outputs[delta.index] = join_deltas([outputs[delta.index], delta])
                yield replace(stream.results[0], request_id=request_id, outputs=list(outputs))
        finally:
            if self._streams.get(request_id) is stream:
                self._streams.pop(request_id, None)
            if stream:
                stream.abort()


def _drafting_cost(messages: Any) -> JobCost:
    """Returns the cost of drafting these messages, which is high only if a document must be opened."""
    from hpu_mm.inputs.messages import has_documents
    from hpu_mm.multimodal.documents import READING_COST

    return READING_COST if has_documents(messages) else JobCost.of_text(0)
