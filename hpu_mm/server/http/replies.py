"""Writes replies as JSON or as server-sent events.

Encoding a large reply in one call would block the event loop and hold all of its text at once. So logprobs
are encoded as they are generated, and a large reply is sent in slices.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Send

from hpu_mm.server.http.call import Call
from hpu_mm.server.http.errors import ApiError

Json = dict[str, Any]

KEEP_ALIVE_SECONDS = 5  # A stream that has been silent for this long sends a keep-alive.
_SLICE_CHARS = 2**18
_ITEMS_AT_ONCE = 256  # The JSON encoder holds the GIL, which the event loop needs too.


class EventStream(NamedTuple):
    """An event stream is a reply in server-sent events.

    OpenAI's older APIs send unnamed events and end with `[DONE]`. Responses and Messages name each event by
    its type, and give `error_event`, which words a failure in their own form.

    A stream is silent while its request waits in the queue, during a long prefill, and while a tool call is
    held back. `keep_alive` then returns events that add nothing to the answer. An SSE comment would not do,
    because agents' idle timers count parsed events.
    """

    events: AsyncIterator[Json]
    error_event: Callable[[ApiError], Json] | None = None
    keep_alive: Callable[[], Sequence[Json]] | None = None


class Binary(NamedTuple):
    """A binary reply has raw bytes, and headers that describe them."""

    content: bytes
    headers: dict[str, str]


Reply = Json | EventStream | Binary | str


class EncodedList:
    """This JSON array holds its items as encoded text, in runs that several arrays can share."""

    def __init__(self, items: Sequence[Any] = ()) -> None:
        starts = range(0, len(items), _ITEMS_AT_ONCE)
        self.runs = [json.dumps(items[start : start + _ITEMS_AT_ONCE])[1:-1] for start in starts]

    @classmethod
    def joined(cls, parts: Iterable["EncodedList"]) -> "EncodedList":
        whole = cls()
        whole.runs = [run for part in parts for run in part.runs]
        return whole


def json_slices(value: Any, before: str = "", after: str = "") -> Iterator[str]:
    """Encodes a value in slices of moderate size, and in ASCII, since a lone surrogate has no UTF-8."""
    held = [before]
    size = 0
    for fragment in _fragments(value):
        held.append(fragment)
        if (size := size + len(fragment)) >= _SLICE_CHARS:
            yield "".join(held)
            held = []
            size = 0
    yield "".join(held) + after


def _fragments(value: Any) -> Iterator[str]:
    if isinstance(value, EncodedList):
        yield from _between("[", ([run] for run in value.runs), "]")
        return
    try:
        yield json.dumps(value)
    except TypeError:  # The value holds an `EncodedList` somewhere.
        if isinstance(value, dict):
            entries = ([f"{json.dumps(key)}: ", *_fragments(item)] for key, item in value.items())
            yield from _between("{", entries, "}")
        else:
            yield from _between("[", map(_fragments, value), "]")


def _between(opening: str, items: Iterable[Iterable[str]], closing: str) -> Iterator[str]:
    yield opening
    for index, item in enumerate(items):
        if index:
            yield ", "
        yield from item
    yield closing


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def error_response(cause: Exception, call: Call, headers: Mapping[str, str] | None = None) -> Response:
    """Returns the reply for a failure, in the form of the API that was called, and notes it for the log."""
    error = ApiError.of(cause)
    call.refusal = str(error)
    body = error.anthropic_body if call.speaks_anthropic else error.body
    return json_response(body, error.status, {**error.headers, **(headers or {})})


def response_of(reply: Reply, call: Call) -> Response:
    """Turns what a handler returned into an HTTP response."""
    if isinstance(reply, str):
        return PlainTextResponse(reply)
    if isinstance(reply, Binary):
        return Response(reply.content, headers=reply.headers, media_type="application/octet-stream")
    if isinstance(reply, EventStream):
        return _EventResponse(reply, call)
    slices = json_slices(reply)
    if len(first := next(slices)) < _SLICE_CHARS:
        return Response(first, media_type="application/json")
    return StreamingResponse(_paced(first, slices), media_type="application/json")


async def _paced(first: str, slices: Iterator[str]) -> AsyncIterator[str]:
    """Yields the slices of a large reply, and lets other tasks run between them."""
    yield first
    for text in filter(None, slices):
        await asyncio.sleep(0)
        yield text


class _EventResponse(StreamingResponse):
    """This response sends an event stream, and a second task sends its keep-alives while it is silent.

    One task for the whole stream costs far less than a timeout on each event.
    """

    def __init__(self, stream: EventStream, call: Call) -> None:
        # The second header stops nginx from buffering the events.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__((), media_type="text/event-stream", headers=headers)
        self._stream = stream
        self._call = call
        self._sending = asyncio.Lock()  # This lock keeps the slices of two events apart, and in their order.
        self._last_sent = time.monotonic()

    async def stream_response(self, send: Send) -> None:
        stream = self._stream
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        keeping_alive = asyncio.ensure_future(self._keep_alive(send))
        try:
            async for event in self._events():
                await self._send(send, [event])
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": b"" if stream.error_event else b"data: [DONE]\n\n"})

    async def _events(self) -> AsyncIterator[Json]:
        stream = self._stream
        try:
            async for event in stream.events:
                yield event
        except Exception as cause:  # The status has been sent, so the error goes out as an event.
            error = ApiError.of(cause)
            self._call.refusal = str(error)
            yield stream.error_event(error) if stream.error_event else error.body

    async def _keep_alive(self, send: Send) -> None:
        while self._stream.keep_alive:
            if (remaining := self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(remaining)
            elif self._sending.locked():  # The client is slow to read, so the stream is not silent.
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
            else:
                await self._send(send, self._stream.keep_alive())

    async def _send(self, send: Send, events: Sequence[Json]) -> None:
        async with self._sending:
            for event in events:
                head = f"event: {event['type']}\ndata: " if self._stream.error_event else "data: "
                for text in json_slices(event, head, "\n\n"):
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            self._last_sent = time.monotonic()
