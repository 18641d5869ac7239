"""Writes a chat's content blocks as the events and the final message of the Messages API."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator

from hpu_mm.server.api.blocks import BlockChange, BlockStream, ContentBlock
from hpu_mm.server.api.messages.body import MessagesBody
from hpu_mm.server.api.messages.signatures import signature_of
from hpu_mm.server.http.replies import Json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {  # For each kind of block, this gives the type of its deltas and the key of their text.
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    """The writer turns a chat's content blocks into the Messages API's events and final message."""

    def __init__(
        self, body: MessagesBody, blocks: BlockStream, edits: list[Json], max_model_len: int
    ) -> None:
        """Takes the reports of the context edits that were applied to the body."""
        self._body = body
        self._blocks = blocks
        self._edits = {"context_management": {"applied_edits": edits}} if body.context_management else {}
        self._max_model_len = max_model_len
        self._id = f"msg_{uuid.uuid4().hex}"
        self._omits_thinking = body.thinking is not None and body.thinking.display != "summarized"
        self._has_content = body.max_tokens != 0
        self._open: ContentBlock | None = None

    async def events(self) -> AsyncIterator[Json]:
        yield {"type": "message_start", "message": self.message()}
        async for change in self._blocks:
            for event in self._events_of(change) if self._has_content else ():
                yield event
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage(), **self._edits}
        yield {"type": "message_stop"}

    def keep_alive(self) -> list[Json]:
        """Returns a ping, and an empty delta if a block is open, since Anthropic's clients swallow pings."""
        return [{"type": "ping"}, *([_text_delta(self._open, "")] if self._open else [])]

    def message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._blocks.chat.model,
            "content": list(map(self._content_of, self._blocks.blocks)) if self._has_content else [],
            "usage": self._usage(),
            **self._ending(),
            **self._edits,
            **self._blocks.chat.media_field(),
        }

    def _ending(self) -> Json:
        reason = self._blocks.finish_reason
        if reason == "stop" and isinstance(text := self._blocks.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": text}
        usage = self._blocks.chat.usage
        is_full = usage.prompt_tokens + usage.completion_tokens >= self._max_model_len
        if reason == "length" and is_full and usage.completion_tokens != self._body.max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS.get(reason or ""), "stop_sequence": None}

    def _usage(self) -> Json:
        """Returns the usage in Anthropic's form, where `input_tokens` leaves out the cached tokens."""
        chat = self._blocks.chat
        return {
            # A stream may start before the first token, when the usage has not counted the prompt yet.
            "input_tokens": len(chat.stream.results[0].prompt_token_ids) - chat.usage.cached_tokens,
            "cache_read_input_tokens": chat.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": chat.usage.completion_tokens * self._has_content,
            "output_tokens_details": {"thinking_tokens": self._blocks.reasoning_tokens * self._has_content},
        }

    def _content_of(self, block: ContentBlock) -> Json:
        if block.kind == "call":
            names = self._body.toolbox.client_names(block.name)
            return {"type": "tool_use", "id": block.call_id, **names, "input": json.loads(block.text or "{}")}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        shown, omitted = ("", block.text) if self._omits_thinking else (block.text, "")
        return {
            "type": "thinking",
            "thinking": shown,
            "signature": signature_of(omitted) if block.pieces else "",
        }

    def _events_of(self, change: BlockChange) -> Iterator[Json]:
        block = change.block
        if change.what == "opened":
            self._open = block
            yield {
                "type": "content_block_start",
                "index": block.index,
                "content_block": self._content_of(block),
            }
        elif change.what == "closed":
            self._open = None
            if block.kind == "thinking":
                yield _delta(
                    block, {"type": "signature_delta", "signature": self._content_of(block)["signature"]}
                )
            yield {"type": "content_block_stop", "index": block.index}
        elif not (block.kind == "thinking" and self._omits_thinking):
            yield _text_delta(block, change.piece)


def _text_delta(block: ContentBlock, text: str) -> Json:
    kind, key = _DELTAS[block.kind]
    return _delta(block, {"type": kind, key: text})


def _delta(block: ContentBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
