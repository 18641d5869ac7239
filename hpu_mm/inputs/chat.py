"""Reads OpenAI-style messages."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hpu_mm.checks import brief
from hpu_mm.errors import RequestError
from hpu_mm.inputs.images import ImageUrl
from hpu_mm.models.prompts import Part

Sources = dict[str, list[Any]]  # by kind of media; not loaded yet


class Chat(NamedTuple):
    turns: list[tuple[Mapping[str, Any], list[Part]]]  # each message, and its content with bare image parts
    media: Sources


def parse_chat(messages: Any) -> Chat:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("a conversation must be a list of at least one message")
    chat = Chat([], {})
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f'message {index} must be a dict with "role" and "content"')
        content = message.get("content")
        if content is None and message["role"] == "assistant":
            content = ""
        if isinstance(content, str):
            content = [content]
        if not isinstance(content, list | tuple) or not content:
            raise RequestError(f'the "content" of message {index} must be a string or a list of parts')
        try:
            chat.turns.append((message, [_parse_part(part, chat.media) for part in content]))
        except RequestError as error:
            raise RequestError(f"message {index}: {error}") from None
    return chat


def _parse_part(part: Any, media: Sources) -> Part:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "image_url", "image_pil", "image"):
        raise RequestError(f'a part\'s "type" must be text, image_url or image_pil, not {brief(kind)}')
    value = part.get(kind)
    if kind == "image_url" and isinstance(value, Mapping):
        value = value.get("url")
    if value is None or (kind in ("text", "image_url") and not isinstance(value, str)):
        form = {"text": "a string", "image_url": '{"url": ...}'}.get(kind, "an image")
        raise RequestError(f'a part of type {kind} needs {form} under "{kind}"')
    if kind == "text":
        return {"type": "text", "text": value}
    media.setdefault("image", []).append(ImageUrl(value) if kind == "image_url" else value)
    return {"type": "image"}
