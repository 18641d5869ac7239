"""Runs the many inputs of one request through the engine, a window of them at a time.

The texts are tokenized first, so a bad one is refused before the model runs. An input's media is opened only
when its turn comes, and is freed with its result. So a request for 2,048 pages holds about as many decoded
pixels, and as many places in the queue, as a request for 64.
"""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_mm.errors import RequestError
from hpu_mm.inputs.footprint import BYTES_PER_CHAR, BYTES_PER_TOKEN
from hpu_mm.inputs.messages import has_documents
from hpu_mm.inputs.processor import Draft, ReserveBytes
from hpu_mm.multimodal.documents import READING_COST
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.multimodal.sources import naming
from hpu_mm.request import Request, RequestOptions
from hpu_mm.server.api.generation import Usage
from hpu_mm.server.api.pooling.bodies import PoolingBody
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.concurrency import for_each

Vector = NDArray[np.float32]

MAX_REPEATED_CHARS = 2**24
_PREPARED_AT_ONCE = 4  # One request gets this many threads, so that other requests' jobs run in between.
_WINDOW_BYTES = 2**28  # No further input is decoded while a request's unfinished inputs hold this much.
_BYTES_PER_RESULT_TOKEN = 8  # A result's list of tokens points to the integers that its draft reserved.


class Input(NamedTuple):
    """An input is one prompt of a request: a text or a chat to embed, or a query with one document."""

    draft: Callable[[], Draft]
    content: Any  # This is what the client sent, which decides how costly `draft` is.
    name: tuple[str, int] | None  # An error starts with this, such as "document 3".

    def named(self) -> AbstractContextManager[None]:
        return naming(*self.name) if self.name else nullcontext()


class PoolingJob:
    """A job admits one request of a pooling route, and turns its inputs into vectors or scores."""

    def __init__(self, server: ServerState, body: PoolingBody, call: Call, num_inputs: int) -> None:
        """Reserves the window's places in the queue, or raises a 400, 404, 429 or 503."""
        self._server = server
        self._call = call
        self._model = server.models.name_of(body.model)
        # Two batches keep an engine busy, since the next one is prepared while the first one runs.
        batches = 2 * len(server.engine.engines) * server.processor.limits.max_num_seqs
        self._window = min(num_inputs, batches, call.reservation.max_answers)
        adapter = server.admit(body.model, self._window, call)
        options = RequestOptions(adapter, body.cache_salt, body.priority)
        server.processor.checks.check_options(options)
        # Every draft of the request takes these arguments.
        self.shared: Json = {
            "origin": server.origin,
            "options": options,
            "instruction": body.instruction,
            "settings": server.media_settings(body),
            "template_options": body.template_options(),
        }
        self._client = server.engine.new_client()  # The inputs share one client's fair share of the batch.
        self._preparing = asyncio.Semaphore(_PREPARED_AT_ONCE)
        self._drafts: dict[int, Draft] = {}
        self._window_bytes = 0
        self._input_ended = asyncio.Event()
        self._kept: Request | None = None
        self.usage = Usage(server.settings.enable_prompt_tokens_details)

    async def run(self, inputs: Sequence[Input], query: Any = None) -> list[Vector]:
        """Returns each input's result. `query` is what all the inputs begin with, if they are pairs."""
        server = self._server
        count = len(inputs)
        if count > 1:
            await server.processor.pools.run(server.text_cost(self._call), self._check_repeats, query, count)
        results: dict[int, Vector] = {}

        async def tokenize(index: int) -> None:
            # An open PDF holds a file descriptor, so an input with a document waits for its turn.
            if not _has_documents(inputs[index].content):
                with inputs[index].named():
                    self._drafts[index] = await self._draft(inputs[index])

        async def answer(index: int) -> None:
            with inputs[index].named():
                results[index] = await self._answer(index, inputs[index])

        await for_each(tokenize, count, _PREPARED_AT_ONCE)
        if isinstance(query, dict) and count > 1:
            # Live requests share the tiles of equal media, so keeping one pair decodes the query only once.
            with inputs[0].named():
                self._kept = await self._finish(0, inputs[0], self._call.reservation.reserve_bytes)
        await for_each(answer, count, self._window)
        return [results[index] for index in range(count)]

    def head(self, id_prefix: str) -> Json:
        """Returns the fields that start a reply, with the usage of all the inputs."""
        usage = self.usage.as_json()
        reply_id = f"{id_prefix}-{self._call.id}"
        return {"id": reply_id, "created": int(time.time()), "model": self._model, "usage": usage}

    def _check_repeats(self, query: Any, count: int) -> None:
        """Refuses a small body that would make a huge job, because each input repeats a long text."""
        repeated = [query, *(self.shared[name] for name in ("instruction", "settings", "template_options"))]
        chars = len(json.dumps(repeated, ensure_ascii=False, default=lambda media: None))
        if chars * count > MAX_REPEATED_CHARS:
            raise RequestError(
                f"the query, the instruction and the options have {chars:,} characters, which each of the "
                f"{count:,} inputs repeats, and the limit is {MAX_REPEATED_CHARS:,} in all; "
                "shorten them, or send several requests"
            )

    async def _draft(self, given: Input) -> Draft:
        draft = await self._server.processor.pools.run(self.cost_of(given.content), given.draft)
        request = draft.request
        size = BYTES_PER_TOKEN * len(request.token_ids) + BYTES_PER_CHAR * len(request.prompt or "")
        self._call.reservation.reserve_bytes(size)
        return draft

    async def _finish(self, index: int, given: Input, reserve_bytes: ReserveBytes) -> Request:
        draft = self._drafts.pop(index, None) or await self._draft(given)
        return await self._server.processor.finish(draft, reserve_bytes)

    def cost_of(self, content: Any) -> JobCost:
        """Estimates the cost of drafting a chat, an item or a pair. Opening a document is costly."""
        return READING_COST if _has_documents(content) else self._server.text_cost(self._call)

    async def _answer(self, index: int, given: Input) -> Vector:
        """Decodes one input's media when the window has room, and runs the input."""
        reservation = self._call.reservation
        sizes: list[int] = []

        def reserve(size: int) -> None:
            reservation.reserve_bytes(size)
            sizes.append(size)

        async with self._preparing:
            while self._window_bytes >= _WINDOW_BYTES:
                self._input_ended.clear()
                await self._input_ended.wait()
            request = await self._finish(index, given, reserve)
        kept = {id(span.media) for span in self._kept.spans} if self._kept else ()
        counted_twice = sum(span.media.nbytes for span in request.spans if id(span.media) in kept)
        reservation.release_bytes(counted_twice)
        held = sum(sizes) - counted_twice
        self._window_bytes += held
        pooled = await self._pooled(request)
        reservation.reserve_output_bytes(pooled.nbytes + _BYTES_PER_RESULT_TOKEN * len(request.token_ids))
        reservation.release_bytes(held)
        self._window_bytes -= held
        self._input_ended.set()
        return pooled

    async def _pooled(self, request: Request) -> Vector:
        """Runs one request, and counts its tokens. Cancelling the task aborts the request."""
        call = self._call
        stream = self._server.engine.submit([request], self._client, is_streamed=False)
        call.streams.append(stream)
        try:
            (delta,) = [delta async for delta in stream]
        finally:
            stream.abort()
        if delta.error:
            raise delta.error
        assert delta.output.pooled is not None
        assert request.pooling is not None
        self.usage.add_prompt(stream.results[0])
        is_full = len(request.token_ids) >= self._server.processor.limits.max_model_len
        is_cut = is_full and request.pooling.truncate_prompt_tokens is not None
        call.is_shrunk_to_fit |= request.is_shrunk_to_fit or is_cut
        return delta.output.pooled


def _has_documents(content: Any) -> bool:
    return has_documents(content if isinstance(content, list | tuple) else [content])
