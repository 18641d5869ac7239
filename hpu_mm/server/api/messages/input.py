"""Translates the messages and content blocks of a Messages request into those of a chat."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hpu_mm.errors import RequestError
from hpu_mm.inputs.messages import PLACE, Place
from hpu_mm.server.api.blocks import as_parts, required
from hpu_mm.server.api.messages.signatures import thinking_in
from hpu_mm.server.api.messages.tools import Toolbox, function_name
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.validation import brief

# Claude Code starts its system prompt with this line for Anthropic's billing. The line changes from request
# to request, so nothing after it would hit the prefix cache.
_BILLING_LINE = re.compile(r"\s{0,8}x-anthropic-billing-header:.*\n*", re.IGNORECASE)
# These keys of a block are read here. `parsed_output` is the client's own parse of an answer's text.
_READ_KEYS = ("type", "text", "source", "title", "context", "citations", "parsed_output", "transformations")
_PDF = "application/pdf"
_DEFAULT_TRANSFORMATIONS: tuple[Any, ...] = (None, {}, {"oversized_image": "downsize"})


def chat_messages(system: Any, messages: Sequence[Json], toolbox: Toolbox) -> list[Json]:
    """Returns a chat's messages, and tells `toolbox` which tools the chat loads, adds and removes."""
    last_user = max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=0)

    def translated(index: int, message: Json) -> Iterator[Json]:
        if required(message, "role") == "system":
            has_expired = message.get("clear_at") == "next_user_message" and index < last_user
            yield from _system_message(message.get("content") or [], toolbox, is_shown=not has_expired)
        else:
            yield from _messages_of(message, toolbox)

    converted = _placed("system", _system_message(system, toolbox, is_shown=True))
    for index, message in enumerate(messages):
        converted += _placed(f"messages.{index}", translated(index, message))
    return converted


def _placed(place: str, messages: Iterator[Json]) -> list[Json]:
    """Runs a translation, so that its own errors and the chat parser's later ones name `place`."""
    try:
        return [message | {PLACE: Place(place)} for message in messages]
    except RequestError as error:
        raise error.at(place) from None


def _system_message(content: Any, toolbox: Toolbox, is_shown: bool) -> Iterator[Json]:
    """Yields a system message, unless it has no text. It keeps its place, so that the prefix stays cached."""
    parts = []
    for block in as_parts(content, "text"):
        if block.get("type") in ("tool_addition", "tool_removal"):
            toolbox.change(block)
        elif block.get("type") != "text":
            parts += _parts_of(block)
        else:
            billing = _BILLING_LINE.match(text := required(block, "text"))
            if text := text[billing.end() if billing else 0 :]:
                parts += _parts_of(block | {"text": text})
    if parts and is_shown:
        yield {"role": "system", "content": parts[0]["text"] if isinstance(content, str) else parts}


def _messages_of(message: Json, toolbox: Toolbox) -> Iterator[Json]:
    """Translates one message into chat messages, in which each tool result is a separate message."""
    converted: Json = {"role": message["role"], "content": []}
    thoughts = []
    has_results = False
    for block in as_parts(message.get("content"), "text"):
        kind = block.get("type")
        if kind == "tool_use":
            toolbox.load(name := function_name(block))
            function = {"name": name, "arguments": required(block, "input", dict)}
            converted.setdefault("tool_calls", []).append({"id": required(block, "id"), "function": function})
        elif kind == "tool_result":
            yield _result_of(block, toolbox)
            has_results = True
        elif kind == "thinking":
            thoughts.append(required(block, "thinking") or thinking_in(block.get("signature")))
        elif kind != "redacted_thinking":  # Only the model that wrote such a block could read it.
            converted["content"] += _parts_of(block)
    if any(thoughts):
        converted["reasoning_content"] = "".join(thoughts)
    if converted["content"] or "tool_calls" in converted or not has_results:
        yield converted


def _result_of(result: Json, toolbox: Toolbox) -> Json:
    parts = [_text("Error: ")] if result.get("is_error") or result.get("status") == "failed" else []
    for block in as_parts(result.get("content") or [], "text"):
        if block.get("type") == "tool_reference":
            toolbox.load(name := required(block, "tool_name"))
            parts.append(_text(f"You can now call {name}.\n"))
        elif block.get("type") == "browser_state":
            state = {key: block[key] for key in ("tabs", "state_changes") if block.get(key)}
            parts.append(_text(f"\nThe browser's state: {json.dumps(state, ensure_ascii=False)}\n"))
        else:
            parts += _parts_of(block)
    return {"role": "tool", "tool_call_id": required(result, "tool_use_id"), "content": parts}


def _parts_of(block: Json) -> list[Json]:
    """Translates a content block into chat parts. A document's title and context come before it, as text."""
    kind = block.get("type")
    if kind not in ("document", "search_result"):
        return [_part_of(block)]
    if block.get("citations") not in (None, {}, {"enabled": False}):
        raise RequestError("citations are not supported; leave them out")
    labels = ("title", "context" if kind == "document" else "source")
    heading = [_text(f"{required(block, key)}\n") for key in labels if block.get(key)]
    holder = block if kind == "search_result" else required(block, "source", dict)
    if holder.get("type") in ("search_result", "content"):
        return [*heading, *map(_part_of, as_parts(holder.get("content"), "text"))]
    return [*heading, _part_of(block)]


def _part_of(block: Json) -> Json:
    """Translates a content block into a chat part. The chat parser applies or refuses its other keys."""
    return {key: value for key, value in block.items() if key not in _READ_KEYS} | _content_part(block)


def _content_part(block: Json) -> Json:
    kind = block.get("type")
    if kind == "text":
        return _text(required(block, "text"))
    if kind not in ("image", "document"):
        raise RequestError(
            f"a block of type {brief(kind)} is not supported; send text, an image or a document"
        )
    if block.get("transformations") not in _DEFAULT_TRANSFORMATIONS:
        raise RequestError("transformations are not supported; leave them out, and read the reply's media")
    source = required(block, "source", dict)
    if source.get("type") == "text" and kind == "document":
        return _text(required(source, "data"))
    if source.get("type") not in ("base64", "url"):
        raise RequestError(f"the {kind}'s source must be base64 or url, as no file is stored here")
    # A file that is declared as a PDF is never read as text, and stays unread if `truncation` drops it.
    prefix = f"data:{_PDF if source.get('media_type') == _PDF else ''};base64,"
    url = required(source, "url") if source["type"] == "url" else prefix + required(source, "data")
    return (
        {"type": "image_url", "image_url": url}
        if kind == "image"
        else {"type": "file", "file": {"file_data": url}}
    )


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
