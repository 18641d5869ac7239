"""Translates the messages and content blocks of a Messages request into those of a chat."""

from collections.abc import Iterator
from typing import Any

from hpu_mm.errors import RequestError
from hpu_mm.server.api.blocks import (
    as_parts,
    required,
)
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.validation import brief


def messages_of(message: Json) -> Iterator[Json]:
    """Translates one message into chat messages, in which each tool result is a separate message."""
    converted: Json = {"role": required(message, "role"), "content": []}
    has_results = False
    for block in as_parts(message.get("content"), "text"):
        kind = block.get("type")
        if kind == "tool_use":
            function = {"name": required(block, "name"), "arguments": required(block, "input", dict)}
            converted.setdefault("tool_calls", []).append({"id": required(block, "id"), "function": function})
        elif kind == "tool_result":
            parts = parts_of("Error: ") if block.get("is_error") else []
            parts += parts_of(block.get("content") or [])
            yield {"role": "tool", "tool_call_id": required(block, "tool_use_id"), "content": parts}
            has_results = True
        elif kind == "thinking":
            converted["reasoning_content"] = required(block, "thinking")
        elif kind != "redacted_thinking":  # Only the model that wrote such a block could read it.
            converted["content"] += parts_of([block])
    if converted["content"] or "tool_calls" in converted or not has_results:
        yield converted


def parts_of(content: Any) -> list[Json]:
    return [part for block in as_parts(content, "text") for part in (*_heading_of(block), _part_of(block))]


def _heading_of(block: Json) -> Iterator[Json]:
    """Yields a document's title and context as text parts, which the model reads before the document."""
    if block.get("type") != "document":
        return
    if block.get("citations") not in (None, {}, {"enabled": False}):
        raise RequestError("citations are not supported; leave them out")
    for key in ("title", "context"):
        if block.get(key):
            yield {"type": "text", "text": f"{required(block, key)}\n"}


def _part_of(block: Json) -> Json:
    """Translates a content block into a chat part. The chat parser applies or refuses its other keys."""
    read = ("type", "text", "source", "title", "context", "citations")
    return {key: value for key, value in block.items() if key not in read} | _content_part(block)


def _content_part(block: Json) -> Json:
    kind = block.get("type")
    if kind == "text":
        return {"type": "text", "text": required(block, "text")}
    if kind not in ("image", "document"):
        raise RequestError(
            f"a block of type {brief(kind)} is not supported; send text, an image or a document"
        )
    source = required(block, "source", dict)
    if source.get("type") == "text" and kind == "document":
        return {"type": "text", "text": required(source, "data")}
    if source.get("type") not in ("base64", "url"):
        raise RequestError(f"the source of an {kind} must be base64 or url, as no file is stored here")
    url = required(source, "url") if source["type"] == "url" else f"data:;base64,{required(source, 'data')}"
    return (
        {"type": "image_url", "image_url": url}
        if kind == "image"
        else {"type": "file", "file": {"file_data": url}}
    )
