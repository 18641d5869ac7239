"""This module turns a conversation into the messages that a chat template takes, and checks their keys."""

import difflib
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hpu_mm.chat.conversation import MediaPart, Turn
from hpu_mm.chat.template_rules import Message, TemplateRules, text_part
from hpu_mm.errors import RequestError
from hpu_mm.utils.validation import brief

# This function returns a media item's placeholder text, given its kind, its number and the template options.
MediaText = Callable[[str, int, Mapping[str, Any]], str]

# These message keys only label a message, so nothing is lost if the template ignores them.
_LABEL_KEYS = ("name", "id", "tool_call_id", "cache_control", "metadata", "timestamp", "type", "status")
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios", "files", "attachments")
# These template variables are accepted for every model, and never reported as misspelled.
_SWITCHES = {
    *("chat_template", "tools", "add_generation_prompt", "continue_final_message"),
    *("enable_thinking", "thinking", "reasoning_effort", "date_string"),
}
_MAX_CHECKED_VARIABLES = 32  # the most unknown variables that are checked for typos, since the search is slow


def require_read(template: str, turns: Sequence[Turn], options: Mapping[str, Any]) -> None:
    """Raises `RequestError` for a message key that the template ignores, or a misspelled template variable.

    Other unknown variables and an assistant message's extra keys are allowed, because clients send switches
    such as `enable_thinking` to every model, and echo the fields that servers add to an answer.
    """
    words = set(re.findall(r"\w+", template))
    for turn in turns:
        for key, value in turn.extras.items():
            is_echo = turn.role == "assistant" and key not in _MEDIA_KEYS
            if value not in ("", [], {}) and not (is_echo or key in _LABEL_KEYS or key in words):
                raise RequestError(
                    f"a message has the key {brief(key)}, which this model's chat template does not read; "
                    'leave the key out, or put its value into "content"'
                )
    for name in list(options.keys() - words - _SWITCHES)[:_MAX_CHECKED_VARIABLES]:
        if close := difflib.get_close_matches(str(name)[:100], words, n=1, cutoff=0.85):
            raise RequestError(f"the chat template has no variable {brief(name)}; did you mean {close[0]}?")


def as_messages(
    turns: Sequence[Turn], options: Mapping[str, Any], rules: TemplateRules, media_text: MediaText, gap: str
) -> list[Message]:
    """Converts turns into the message dicts that the chat template takes.

    Where the template would not print a list of parts, the parts become one string, joined by `gap`.
    `media_text` gives the placeholder text for each media item that the template does not print itself.
    """
    has_media = any(turn.media for turn in turns)
    has_system = turns[0].role == "system"
    has_tools = bool(options.get("tools"))
    only_strings = has_media and (
        (has_system and any(turns[0].parts) and not rules.prints_system_beside_media)
        or (has_tools and not rules.prints_tools_beside_media)
    )
    numbers = {part.kind: itertools.count(1) for turn in turns for part in turn.media}
    messages = []
    for index, turn in enumerate(turns):
        parts = turn.parts or [""]
        texts = [
            part if isinstance(part, str) else media_text(part.kind, next(numbers[part.kind]), options)
            for part in parts
        ]
        place = _place(turn, is_first=has_tools and index == has_system)
        # Gemma 4's template prints a system turn's only text differently if it is in a list.
        is_string = len(parts) == 1 and not turn.media and not (turn.is_listed and place == "system")
        content: Any = gap.join(texts)
        if not (is_string or only_strings) and rules.prints_parts(place, bool(turn.media)):
            content = [
                {"type": part.kind}
                if isinstance(part, MediaPart) and rules.prints_kind(part.kind)
                else text_part(text)
                for part, text in zip(parts, texts, strict=True)
            ]
        elif not rules.prints_strings:
            content = [text_part(content)]
        calls = {"tool_calls": list(turn.calls)} if turn.calls else {}
        messages.append({**turn.extras, "role": turn.role, "content": content, **calls})
    return messages


def as_unchanged_messages(
    turns: Sequence[Turn], options: Mapping[str, Any], rules: TemplateRules, media_text: MediaText, gap: str
) -> list[Message]:
    """Converts turns of any role into message dicts, and raises if the template would not print them all.

    The contents are strings, joined by `gap`, or lists of parts. A text model's template is first tried with
    strings, and a multimodal model's, which has no `gap`, with lists.
    """
    roles = tuple(turn.role for turn in turns)
    forms = [as_parts for as_parts in (not gap, bool(gap)) if rules.prints_roles(roles, as_parts)]
    if not forms:
        raise RequestError(
            f"the chat template does not print each of the roles {brief(', '.join(roles))}; "
            "send others, or give a chat_template that does"
        )
    if any(turn.calls for turn in turns):
        raise RequestError("this model takes no tool calls; put them into a message's text")
    numbers = {part.kind: itertools.count(1) for turn in turns for part in turn.media}

    def content(parts: Sequence[str | MediaPart]) -> Any:
        if forms[0]:
            return [text_part(x) if isinstance(x, str) else {"type": x.kind} for x in parts or [""]]
        return gap.join(
            x if isinstance(x, str) else media_text(x.kind, next(numbers[x.kind]), options) for x in parts
        )

    return [{**turn.extras, "role": turn.role, "content": content(turn.parts)} for turn in turns]


def _place(turn: Turn, is_first: bool) -> str:
    """Returns the kind of turn for which `TemplateRules.prints_parts` probes the template.

    That is "calling" for a turn with tool calls, "tool" for a result, "first" with `is_first`, or else a
    role.
    """
    if turn.calls or turn.is_result:
        return "calling" if turn.calls else "tool"
    if is_first:
        return "first"
    return turn.role if turn.role in ("system", "assistant") else "user"
