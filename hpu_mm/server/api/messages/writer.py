"""Writes a chat's content blocks as the events and the final message of the Messages API."""

import json
import uuid
from collections.abc import AsyncIterator

from hpu_mm.server.api.blocks import (
    BlockChange,
    BlockStream,
    ContentBlock,
)
from hpu_mm.server.http.replies import Json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {  # For each kind of block, this gives the type of its deltas and the key of their text.
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    """The writer turns a chat's content blocks into the Messages API's events and final message."""

    def __init__(self, blocks: BlockStream) -> None:
        self._blocks = blocks
        self._id = f"msg_{uuid.uuid4().hex}"

    async def events(self) -> AsyncIterator[Json]:
        yield {"type": "message_start", "message": self.message()}
        async for change in self._blocks:
            yield _event_of(change)
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._blocks.chat.model,
            "content": list(map(_content_of, self._blocks.blocks)),
            "usage": self._usage(),
            **self._ending(),
            **self._blocks.chat.media_field(),
        }

    def _ending(self) -> Json:
        reason = self._blocks.finish_reason
        if reason == "stop" and isinstance(text := self._blocks.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": text}
        return {"stop_reason": _STOP_REASONS.get(reason or ""), "stop_sequence": None}

    def _usage(self) -> Json:
        """Returns the usage in Anthropic's form, where `input_tokens` leaves out the cached tokens."""
        usage = self._blocks.chat.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _content_of(block: ContentBlock) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.name,
            "input": json.loads(block.text or "{}"),
        }
    return {"type": block.kind, block.kind: block.text} | (
        {"signature": ""} if block.kind == "thinking" else {}
    )


def _event_of(change: BlockChange) -> Json:
    block = change.block
    if change.what == "opened":
        return {"type": "content_block_start", "index": block.index, "content_block": _content_of(block)}
    if change.what == "closed":
        return {"type": "content_block_stop", "index": block.index}
    kind, key = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: change.piece}}
