"""Writes a chat's content blocks as the events and the final response of the Responses API."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from hpu_mm.server.api.blocks import (
    BlockChange,
    BlockStream,
    ContentBlock,
)
from hpu_mm.server.api.responses.body import ResponsesBody
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.replies import Json

_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Writer:
    """The writer turns a chat's content blocks into the Responses API's events and final response."""

    def __init__(self, body: ResponsesBody, blocks: BlockStream) -> None:
        self._body = body
        self._blocks = blocks
        self._key = uuid.uuid4().hex
        self._created = int(time.time())
        self._numbers = count()

    async def events(self) -> AsyncIterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._head() | {"status": "in_progress", "output": []})
        async for change in self._blocks:
            for event in self._events_of(change):
                yield event
        response = self.response()
        yield self._event(response["status"], response=response)

    def response(self) -> Json:
        usage = self._blocks.chat.usage
        return self._head() | {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(map(self._item, self._blocks.blocks)),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._blocks.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def failure(self, error: ApiError) -> Json:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event(
            "failed", response=self._head() | {"status": "failed", "output": [], "error": cause}
        )

    @property
    def _status(self) -> str:
        return "incomplete" if self._blocks.finish_reason == "length" else "completed"

    def _head(self) -> Json:
        echoed = {"instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice"}
        return {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": self._created,
            "model": self._blocks.chat.model,
            "error": None,
            "store": False,
            **self._blocks.chat.media_field(),
            **self._body.model_dump(include=echoed | {"parallel_tool_calls", "text", "metadata"}),
        }

    def _id_of(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _item(self, block: ContentBlock, is_whole: bool = True) -> Json:
        is_last = block is self._blocks.blocks[-1] and self._blocks.finish_reason
        status = "in_progress" if not is_whole else self._status if is_last else "completed"
        item: Json = {"id": self._id_of(block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        content = [self._part(block)] if is_whole else []
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: ContentBlock) -> Json:
        part: Json = {"type": _TEXT_EVENTS[block.kind], "text": block.text}
        return part | {"annotations": [], "logprobs": block.logprobs} if block.kind == "text" else part

    def _events_of(self, change: BlockChange) -> Iterator[Json]:
        block = change.block
        name = _TEXT_EVENTS[block.kind]
        has_part = block.kind != "call"
        place = {"item_id": self._id_of(block), "output_index": block.index} | (
            {"content_index": 0} if has_part else {}
        )
        scores = {"logprobs": change.logprobs or block.logprobs} if block.kind == "text" else {}
        if change.what == "opened":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, False))
            if has_part:
                yield self._event("content_part.added", **place, part=self._part(block))
        elif change.what == "grew":
            yield self._event(f"{name}.delta", **place, **scores, delta=change.piece)
        else:
            whole = {"text": block.text} if has_part else {"name": block.name, "arguments": block.text}
            yield self._event(f"{name}.done", **place, **scores, **whole)
            if has_part:
                yield self._event("content_part.done", **place, part=self._part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _event(self, kind: str, /, **content: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **content}
