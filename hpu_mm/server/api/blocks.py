"""Groups a chat's events into content blocks, which the Responses and Messages APIs both list."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from hpu_mm.errors import RequestError
from hpu_mm.server.api.bodies import ChatBody
from hpu_mm.server.api.chat import start_chat
from hpu_mm.server.api.events import ChatEvent
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http import replies
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import EncodedList, EventStream, Json, Reply
from hpu_mm.utils.validation import brief

Kind = Literal["thinking", "text", "call"]


@dataclass
class ContentBlock:
    """A content block is one stretch of reasoning, one stretch of text, or one tool call."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # the text, or a call's arguments in JSON
    logprobs: EncodedList = field(default_factory=EncodedList)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockChange(NamedTuple):
    """A change says that a content block has opened, has gained the text in `piece`, or has closed."""

    what: Literal["opened", "grew", "closed"]
    block: ContentBlock
    piece: str = ""
    logprobs: EncodedList | None = None


class BlockStream:
    """A block stream runs a chat, and yields the changes to its content blocks. Await `start` first."""

    def __init__(self) -> None:
        self.blocks: list[ContentBlock] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.reasoning_tokens = 0
        self._logprobs = EncodedList()  # the logprobs of tokens whose text is still held back

    async def start(self, server: ServerState, as_chat: Callable[[], Json], call: Call) -> "BlockStream":
        """Starts the chat and waits for its first token, so that an early failure still gets its status.

        The wait ends when a keep-alive is due, because the reply must begin before one can be sent.
        """
        body = await server.processor.pools.run(
            server.text_cost(call), lambda: ChatBody.model_validate(as_chat() | {"stream": True})
        )
        self.chat = await start_chat(server, body, call)
        self._events = self.chat.events()
        self._first = asyncio.ensure_future(anext(self._events))
        call.reservation.callback(self._first.cancel)
        await asyncio.wait([self._first], timeout=replies.KEEP_ALIVE_SECONDS)
        if self._first.done():
            self._first.result()  # This call raises the request's error, if it has failed.
        return self

    async def __aiter__(self) -> AsyncIterator[BlockChange]:
        event: ChatEvent | None = await self._first
        while event:
            for change in self._changes(event):
                yield change
            event = await anext(self._events, None)
        yield BlockChange("closed", self.blocks[-1])

    def _changes(self, event: ChatEvent) -> Iterator[BlockChange]:
        self.finish_reason = event.finish_reason
        self.stop_reason = event.stop_reason
        self.reasoning_tokens += event.reasoning_tokens
        if event.reasoning:
            yield from self._extend("thinking", event.reasoning)
        else:
            self._logprobs.runs += event.logprobs.runs
        if event.text or (event.finish_reason and not self.blocks and not event.calls):
            yield from self._extend("text", event.text)
        for call in event.calls:
            yield from self._open(ContentBlock("call", len(self.blocks), call.id, call.name))
            yield from self._extend("call", call.arguments)

    def _open(self, block: ContentBlock) -> Iterator[BlockChange]:
        if self.blocks:
            yield BlockChange("closed", self.blocks[-1])
        self.blocks.append(block)
        yield BlockChange("opened", block)

    def _extend(self, kind: Kind, piece: str) -> Iterator[BlockChange]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(ContentBlock(kind, len(self.blocks)))
        block = self.blocks[-1]
        block.pieces.append(piece)
        block.logprobs.runs += (logprobs := self._logprobs).runs
        self._logprobs = EncodedList()
        yield BlockChange("grew", block, piece, logprobs)


async def whole_or_streamed(stream: EventStream, is_streamed: bool, whole: Callable[[], Json]) -> Reply:
    """Returns the event stream itself, or runs it to its end and returns the whole reply."""
    if is_streamed:
        return stream
    async for _ in stream.events:
        pass
    return whole()


def given_fields(body: BaseModel, *names: str) -> Json:
    """Returns those of the named fields that the client has set, to pass on to the chat API unchanged."""
    return {name: getattr(body, name) for name in names if name in body.model_fields_set}


def required(part: Json, key: str, kind: Any = str) -> Any:
    """Returns `part[key]`, and raises `RequestError` if that is missing or of another type."""
    if not isinstance(value := part.get(key), kind):
        of_type = f" of type {brief(part['type'])}" if part.get("type") else ""
        raise RequestError(f"an item{of_type} lacks its {key}, or has a wrong one")
    return value


def as_parts(content: Any, text_type: str) -> list[Json]:
    """Returns a message's content as a list of parts, in which a plain string is one part of `text_type`."""
    if isinstance(content, str):
        return [{"type": text_type, "text": content}]
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise RequestError(f"content must be a string or a list of objects, not {brief(content)}")
    return content
