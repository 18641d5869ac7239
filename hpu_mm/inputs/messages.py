"""Parses OpenAI-style chat messages into turns. Documents are opened, but other media is only named."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from pydantic import TypeAdapter

from hpu_mm.chat.conversation import MediaPart, Turn
from hpu_mm.chat.tool_formats import MAX_ARGUMENT_DEPTH
from hpu_mm.errors import RequestError
from hpu_mm.multimodal.documents import TextFile
from hpu_mm.multimodal.sources import Origin, Sources, kind_of, leaves, with_options
from hpu_mm.utils.nesting import nesting_depth
from hpu_mm.utils.page_ranges import PageRanges
from hpu_mm.utils.validation import brief

MAX_MESSAGES = 8192
PLACE = "_place"  # A translated message has its `Place` under this key, which no template sees.
_MAX_PARTS = 16_384  # This limit counts the parts and tool calls of all messages together.
_MAX_LISTED = 4096  # One part may list this many items, such as a video's frames.
_MAX_BYTES_PER_CHAR = 4
_MAX_NAME_CHARS = 255  # Only the end of a file's name is read, for its extension.
_JSON: TypeAdapter[Any] = TypeAdapter(Any)
_KINDS = {
    **dict.fromkeys(("image_url", "image_pil", "image", "input_image"), "image"),
    **dict.fromkeys(("video_url", "video"), "video"),
    **dict.fromkeys(("input_audio", "audio_url", "audio"), "audio"),
}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_ROLES = {"developer": "system", "function": "tool"}
_READ_KEYS = ("role", "content", "refusal", "tool_calls", "function_call", PLACE)
# These are qwen-vl-utils' options. The media loader refuses one that a model or a kind of media lacks.
_PART_OPTIONS = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
    *("fps", "nframes", "min_frames", "max_frames", "video_start", "video_end"),
)
# Clients label their parts with these keys, or echo them from earlier answers. The model sees none of them.
_LABELS = (
    *("type", "id", "index", "uuid", "cache_control", "prompt_cache_breakpoint", "filename", "mime_type"),
    *("format", "annotations", "logprobs", "parsed"),
)
_DETAILS = ("auto", "low", "high", "original")
_BARE_BASE64 = ("JVBERi0", "SUkqA", "TU0AK")  # Some clients send a PDF or a TIFF without "data:".
_JPEG_FRAMES = "data:video/jpeg;base64,"  # In this form of vLLM's, commas separate the frames.


class Place(str):
    """A place, such as "input.3", says where the client wrote a message that another API has translated.

    No JSON value has this type, so a client cannot put its own text in an error's place.
    """


def place_of(messages: Sequence[Mapping[str, Any]], index: int) -> str:
    """Returns the words with which an error points the client to one of its messages."""
    return place if isinstance(place := messages[index].get(PLACE), Place) else f"message {index}"


def parse_chat(
    messages: Any, origin: Origin, check_chars: Callable[[int], None], pages_of: Callable[..., list[Any]]
) -> list[Turn]:
    """Returns the turns of a conversation.

    `check_chars` gets the length of the tool calls' arguments and of text files before they are parsed, and
    `pages_of` is `Documents.pages_of`.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("a conversation must be a list of at least one message")
    _check_sizes(messages, check_chars)
    turns = []
    text_bytes = 0
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f'message {index} must be a dict with "role" and "content"')
        role = _ROLES.get(message["role"]) or message["role"]
        content = message.get("content")
        if content is None and role in ("assistant", "tool"):
            content = []
        if not isinstance(content, str | list | tuple):
            raise RequestError(f'the "content" of message {index} must be a string or a list of parts')
        try:
            parts: list[str | MediaPart] = []
            given: Sequence[Any] = [content] if isinstance(content, str) else content
            for number, part in enumerate(given, 1):
                if not _is_document(part):
                    parts.append(_parse_part(part, origin))
                elif isinstance(document := _open_document(part, origin, pages_of), TextFile):
                    text_bytes += document.size
                    check_chars(text_bytes // _MAX_BYTES_PER_CHAR)
                    text = document.read()
                    # Some templates join parts with nothing between them, which would merge two words.
                    parts.append(text + "\n" * (number < len(given) and not text.endswith("\n")))
                else:
                    parts += document
            if isinstance(message.get("refusal"), str):
                parts.append(message["refusal"])
            calls = list(map(_parse_call, _calls_of(message)))
        except RequestError as error:
            raise error.at(place_of(messages, index)) from None
        extras = {key: value for key, value in message.items() if value is not None and key not in _READ_KEYS}
        if "reasoning" in extras:  # Our replies use both names, but templates read only one.
            extras.setdefault("reasoning_content", extras["reasoning"])
        turns.append(Turn(role, parts, calls, extras, is_listed=not isinstance(content, str)))
    return turns


def has_documents(messages: Any) -> bool:
    """Tells whether any message has a `file` part, which makes drafting the chat a costly job."""
    listed = messages if isinstance(messages, list | tuple) else ()
    contents = (message.get("content") for message in listed if isinstance(message, Mapping))
    return any(any(map(_is_document, content)) for content in contents if isinstance(content, list | tuple))


def sources_of(turns: Sequence[Turn]) -> Sources:
    """Returns the turns' media sources by kind, in the order of the conversation."""
    sources: Sources = {}
    for turn in turns:
        for kind, source in turn.media:
            sources.setdefault(kind, []).append(source)
    return sources


def _check_sizes(messages: Sequence[Any], check_chars: Callable[[int], None]) -> None:
    if len(messages) > MAX_MESSAGES:
        raise RequestError(
            f"the conversation has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}; send fewer"
        )
    well_formed = [message for message in messages if isinstance(message, Mapping)]
    lists = [message.get(key) for message in well_formed for key in ("content", "tool_calls")]
    if sum(len(listed) for listed in lists if isinstance(listed, list | tuple)) > _MAX_PARTS:
        raise RequestError(f"the messages have over {_MAX_PARTS:,} parts and tool calls; send fewer")
    calls = (call for message in well_formed for call in _calls_of(message) if isinstance(call, Mapping))
    functions = (call.get("function") for call in calls)
    arguments = (function.get("arguments") for function in functions if isinstance(function, Mapping))
    check_chars(sum(len(text) for text in arguments if isinstance(text, str)))


def _calls_of(message: Mapping[str, Any]) -> Sequence[Any]:
    if message.get("function_call"):  # This is OpenAI's older form of a single tool call.
        return [{"type": "function", "function": message["function_call"]}]
    calls = message.get("tool_calls") or ()
    return calls if isinstance(calls, list | tuple) else [calls]


def _parse_call(call: Any) -> Mapping[str, Any]:
    """Returns a tool call with its arguments as an object, for templates. Broken arguments stay text."""
    function = (call.get("function") or call.get("custom")) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError('each entry of tool_calls needs a "function" with a name')
    arguments = {"input": function["input"]} if "input" in function else function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            # Unlike `json`, pydantic's parser refuses half of a surrogate pair, which no tokenizer takes.
            parsed = _JSON.validate_json(arguments)
            arguments = parsed if nesting_depth(parsed) <= MAX_ARGUMENT_DEPTH else arguments
    ids = {"id": call["id"]} if "id" in call else {}
    return {**ids, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _is_document(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "file"


def _open_document(
    part: Any, origin: Origin, pages_of: Callable[..., list[Any]]
) -> list[MediaPart] | TextFile:
    """Opens a `file` part. Its `pages` and other options may stand in the part or under its "file"."""
    file = part.get("file")
    if not isinstance(file, Mapping) or not (data := file.get("file_data")):
        raise RequestError(
            'a part of type file needs {"file_data": DATA_URL} under "file"; no file is stored here'
        )
    keys = {**file, **{key: value for key, value in part.items() if value is not None}}
    options = _options_of(keys, "file", "file_data", "pages")
    chosen = None if keys.get("pages") is None else PageRanges.parse(keys["pages"])
    name = keys["filename"][-_MAX_NAME_CHARS:] if isinstance(keys.get("filename"), str) else ""
    if isinstance(data, str) and (
        data.startswith(_BARE_BASE64)
        or (origin is Origin.HTTP and kind_of(name) == "text" and ":" not in data[:8])
    ):
        data = f"data:;base64,{data}"
    pages = pages_of(origin.typed(data), chosen, name)
    if isinstance(pages[0], TextFile):
        return pages[0]
    return [MediaPart("image", with_options(page, options)) for page in pages]


def _options_of(part: Any, *content_keys: str) -> dict[str, Any]:
    """Returns a media part's options. Refuses a key that is not an option, a label or in `content_keys`."""
    _require_known(part, (*content_keys, *_PART_OPTIONS, "detail"))
    if part.get("detail") not in (None, *_DETAILS):
        raise RequestError(
            f'a part\'s "detail" must be one of {", ".join(_DETAILS)}, not {brief(part["detail"])}'
        )
    options = {option: part[option] for option in _PART_OPTIONS if part.get(option) is not None}
    return options | ({"detail": "low"} if part.get("detail") == "low" else {})


def _require_known(part: Mapping[Any, Any], keys: Sequence[str]) -> None:
    for key, value in part.items():
        if value is not None and key not in keys and key not in _LABELS:
            close = difflib.get_close_matches(str(key)[:100], keys, n=1)
            fix = f"did you mean {close[0]}?" if close else "leave it out"
            raise RequestError(f"a part has the unknown key {brief(key)}; {fix}")


def _parse_part(part: Any, origin: Origin) -> str | MediaPart:
    if isinstance(part, str):
        return part
    name = part.get("type") if isinstance(part, Mapping) else None
    if name is None and isinstance(part, Mapping):  # vLLM and qwen-vl-utils let a key imply the type.
        name = next((key for key in (*_KINDS, "text") if key in part), None)
    if not isinstance(name, str) or name not in (*_TEXT_KEYS, *_KINDS):
        raise RequestError(
            f'a part\'s "type" must be one of text, file, {", ".join(_KINDS)}, not {brief(name)}'
        )
    if name in _TEXT_KEYS:
        text = _string(part.get(_TEXT_KEYS[name]), name, _TEXT_KEYS[name], "a string")
        _require_known(part, [_TEXT_KEYS[name]])
        return text
    key = "image_url" if name == "input_image" else name
    value = part.get(key)
    source = _source(name, key, value, origin)
    if isinstance(value, Mapping):
        options = _options_of({**value, **part}, key, "data" if key == "input_audio" else "url")
    else:
        options = _options_of(part, key)
    return MediaPart(_KINDS[name], with_options(source, options))


def _source(name: str, key: str, value: Any, origin: Origin) -> Any:
    """Returns the URL, path or in-memory object that a media part holds."""
    if key.endswith("_url"):
        url = _string(value.get("url") if isinstance(value, Mapping) else value, name, key, '{"url": ...}')
        if key == "video_url" and url[: len(_JPEG_FRAMES)].lower() == _JPEG_FRAMES:
            frames = url[len(_JPEG_FRAMES) :].split(",", _MAX_LISTED)
            return [f"data:;base64,{frame}" for frame in frames]
        return origin.url(url)
    if key == "input_audio":
        data = _string(
            value.get("data") if isinstance(value, Mapping) else None, name, key, '{"data": base64}'
        )
        return f"data:;base64,{data}"
    if value is None:
        raise RequestError(f'a part of type {name} needs its {_KINDS[name]} under "{key}"')
    if origin is not Origin.CALLER and next(islice(leaves(value), _MAX_LISTED, None), None) is not None:
        raise RequestError(f"the {_KINDS[name]} is a list of over {_MAX_LISTED:,} items; send a file")
    return origin.typed(value)


def _string(value: Any, name: str, key: str, form: str) -> str:
    if not isinstance(value, str):
        lacks_media = key in _KINDS and not value
        uuid = "; no media is stored here, so a uuid cannot take its place" * lacks_media
        raise RequestError(f'a part of type {name} needs {form} under "{key}"{uuid}')
    return value
