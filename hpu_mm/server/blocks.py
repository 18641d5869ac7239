"""A chat's answer as blocks of thinking, text and calls, which the Responses and Messages APIs both list."""

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from hpu_mm.errors import RequestError
from hpu_mm.server.bodies import ChatBody, Json
from hpu_mm.server.replies import EncodedList, NamedEvents, Reply
from hpu_mm.server.service import Call, Service
from hpu_mm.utils.validation import brief

Kind = Literal["thinking", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of a call, its arguments in JSON
    logprobs: EncodedList = field(default_factory=EncodedList)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    what: Literal["opened", "grew", "closed"]
    block: Block
    piece: str = ""
    logprobs: EncodedList | None = None


class Blocks:
    """Iterate over it once. The other attributes say how far the answer has come."""

    def __init__(self, first: Json, rest: AsyncIterator[Json]) -> None:
        self.model: str = first["model"]
        self.usage: Json = first["usage"]
        self.media: Json = {"media": first["media"]} if "media" in first else {}
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.thinking_tokens = 0
        self.blocks: list[Block] = []
        self._first = first
        self._rest = rest
        self._logprobs = EncodedList()  # of tokens whose text is held back

    @classmethod
    async def of_chat(cls, service: Service, chat: Json, call: Call) -> "Blocks":
        """It returns with the first token, so a request that fails early still gets its status."""
        options = {"include_usage": True, "continuous_usage_stats": True}
        given = chat | {"stream": True, "stream_options": options}
        body = await service.pools.run(service.text_cost(call), ChatBody.model_validate, given)
        chunks = await service.chat(body, call)
        assert isinstance(chunks, AsyncIterator)
        return cls(await anext(chunks), chunks)

    async def __aiter__(self) -> AsyncIterator[Change]:
        chunk: Json | None = self._first
        while chunk:
            for choice in chunk["choices"]:
                for change in self._read(choice, chunk["usage"]):
                    yield change
            chunk = await anext(self._rest, None)
        yield Change("closed", self.blocks[-1])

    def _read(self, choice: Json, usage: Json) -> Iterator[Change]:
        delta = choice["delta"]
        self.usage = usage
        self.finish_reason = choice["finish_reason"]
        self.stop_reason = choice["stop_reason"]
        if thought := delta.get("reasoning"):
            self.thinking_tokens = usage["completion_tokens"]
            yield from self._extend("thinking", thought)
        elif choice["logprobs"]:
            self._logprobs.runs += choice["logprobs"]["content"].runs
        if delta["content"] or (self.finish_reason and not self.blocks and not delta.get("tool_calls")):
            yield from self._extend("text", delta["content"] or "")
        for call in delta.get("tool_calls", ()):
            yield from self._open(Block("call", len(self.blocks), call["id"], call["function"]["name"]))
            yield from self._extend("call", call["function"]["arguments"])

    def _open(self, block: Block) -> Iterator[Change]:
        if self.blocks:
            yield Change("closed", self.blocks[-1])
        self.blocks.append(block)
        yield Change("opened", block)

    def _extend(self, kind: Kind, piece: str) -> Iterator[Change]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(Block(kind, len(self.blocks)))
        block = self.blocks[-1]
        block.pieces.append(piece)
        block.logprobs.runs += (logprobs := self._logprobs).runs
        self._logprobs = EncodedList()
        yield Change("grew", block, piece, logprobs)


async def whole_or_streamed(stream: NamedEvents, is_streamed: bool, whole: Callable[[], Json]) -> Reply:
    if is_streamed:
        return stream
    async for _ in stream.events:
        pass
    return whole()


def given_fields(body: BaseModel, *names: str) -> Json:
    """Those that the chat API has under the same name."""
    return {name: getattr(body, name) for name in names if name in body.model_fields_set}


def required(part: Json, key: str, kind: Any = str) -> Any:
    if not isinstance(value := part.get(key), kind):
        raise RequestError(f"an item of type {brief(part.get('type'))} lacks its {key}, or has a wrong one")
    return value


def listed(content: Any, text_type: str) -> list[Json]:
    """Content is a string, or a list of parts."""
    if isinstance(content, str):
        return [{"type": text_type, "text": content}]
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise RequestError(f"content must be a string or a list of objects, not {brief(content)}")
    return content
