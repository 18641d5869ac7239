"""This module adapts a conversation to a model's chat template, so that all of it reaches the prompt.

Chat templates drop, misprint or refuse much of what OpenAI's API allows. `TemplateRules` finds out what a
template supports by rendering small probe conversations. A conversation is rewritten only where the template
would fail, so one that the template supports is rendered exactly as transformers renders it.
"""

import difflib
import itertools
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

from hpu_mm.chat import conversation
from hpu_mm.chat.conversation import MediaPart, Turn
from hpu_mm.chat.tool_formats import ToolFormat
from hpu_mm.errors import RequestError
from hpu_mm.utils.validation import brief

Message = dict[str, Any]
Render = Callable[[list[Message], Mapping[str, Any]], str]
# This function returns a media item's placeholder text, given its kind, its number and the template options.
MediaText = Callable[[str, int, Mapping[str, Any]], str]

_MARKER = re.compile(r"probe\d+x")
_NAME = re.compile(r"probe\d+f")  # A function's name may be printed again with its result.
_ID = "call00001"  # the id of a probe's tool call; Mistral's templates require nine characters
# These message keys only label a message, so nothing is lost if the template ignores them.
_LABEL_KEYS = ("name", "id", "tool_call_id", "cache_control", "metadata", "timestamp", "type", "status")
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios", "files", "attachments")
# These template variables are accepted for every model, and never reported as misspelled.
_SWITCHES = {
    *("chat_template", "tools", "add_generation_prompt", "continue_final_message"),
    *("enable_thinking", "thinking", "reasoning_effort", "date_string"),
}
_MAX_CHECKED_VARIABLES = 32  # the most unknown variables that are checked for typos, since the search is slow
_CACHED_ROLES = 16  # The rules remember this many sequences of roles, which clients choose.
_TOOLS = [{"type": "function", "function": {"name": "tool", "description": "probe0x", "parameters": {}}}]


class TemplateRules:
    """Template rules record which message forms one chat template prints correctly.

    Each property renders a probe conversation on first use, with a unique marker in every text, and checks
    that every marker reaches the prompt. `render` applies the template with one fixed set of variables.
    `placeholder` is the text that the template writes for an image, or None for a text-only model.
    """

    def __init__(self, render: Render, placeholder: str | None) -> None:
        self._render = render
        self._placeholder = placeholder
        self._markers = (f"probe{number}x" for number in itertools.count(1))
        self.prints_parts = cache(self._prints_parts)
        self.prints_kind = cache(self._prints_kind)
        self.prints_role = cache(self._prints_role)
        self.tags_calls = cache(self._tags_calls)
        self.prints_roles = lru_cache(_CACHED_ROLES)(self._prints_roles)

    @cached_property
    def prints_strings(self) -> bool:
        """Returns whether the template prints a message whose content is a string, and not a list."""
        return self._prints([{"role": "user", "content": next(self._markers)}])

    @cached_property
    def prints_tools(self) -> bool:
        return self._prints([self._says("user")], _TOOLS)

    @cached_property
    def prints_tools_beside_media(self) -> bool:
        return self._prints([*self._exchange(), self._says("user", self._parts())], _TOOLS)

    @cached_property
    def prints_calls(self) -> bool:
        return self._prints([self._says("user"), self._calls(1), self._result()])

    @cached_property
    def prints_several_calls(self) -> bool:
        return self._prints([self._says("user"), self._calls(2), self._result(), self._result()])

    @cached_property
    def prints_text_beside_calls(self) -> bool:
        return self._prints(
            [self._says("user"), self._says("assistant") | self._calls(1, with_content=False)]
        )

    @cached_property
    def prints_text_after_results(self) -> bool:
        """Returns whether the template moves the text beside a call behind the call's results.

        Gemma 4's template does, and then ends the model's turn without starting another.
        """
        if not (self.prints_calls and self.prints_text_beside_calls):
            return False
        calling = self._calls(1) | self._says("assistant", "probe0x")
        text = self._render([self._says("user"), calling, self._result()], {"tools": None})
        return _MARKER.findall(text)[-1] == "probe0x"

    @cached_property
    def prints_malformed_arguments(self) -> bool:
        """Returns whether the template prints a call whose arguments are text, and not an object."""
        calling = self._calls(1)
        calling["tool_calls"][0]["function"]["arguments"] = next(self._markers)
        return self._prints([self._says("user"), calling, self._result()])

    @cached_property
    def prints_lone_results(self) -> bool:
        return self._prints([*self._exchange(), self._result()])

    @cached_property
    def prints_system(self) -> bool:
        return self._prints([self._says("system"), self._says("user")])

    @cached_property
    def prints_system_before_any_turn(self) -> bool:
        """Returns whether the template prints the system message when the last turn is the assistant's.

        Mistral's template prints it into the last turn, and only if that turn is the user's.
        """
        return self._prints([self._says("system"), *self._exchange()])

    @cached_property
    def prints_system_beside_media(self) -> bool:
        return self._prints([self._says("system"), self._says("user", self._parts())])

    @cached_property
    def allows_repeated_roles(self) -> bool:
        """Returns whether the template prints turns that do not alternate strictly, with the user first."""
        return self._prints([self._says(role) for role in ("assistant", "assistant", "user", "user")])

    @cached_property
    def tools_need_a_user(self) -> bool:
        """Returns whether the template prints the tools correctly only if a user turn comes first.

        Llama's template prints the tools into the first turn, as if that turn were the user's.
        """
        return not self._prints([self._calls(1), self._result(), self._says("user")], _TOOLS)

    @cached_property
    def needs_a_user(self) -> bool:
        """Returns whether the template refuses a chat without any user turn, as Qwen3.5's does."""
        return not self._prints([self._says("assistant")])

    def _tags_calls(self, form: ToolFormat) -> bool:
        """Returns whether the template prints tool calls, and uses this format's opening tag for them."""
        if not (form.opening and self.prints_calls):
            return False
        text = self._render([self._says("user"), self._calls(1), self._result()], {"tools": None})
        return form.opening.split()[0] in text

    def _prints_kind(self, kind: str) -> bool:
        """Returns whether the template prints anything for this kind of media. SmolVLM2's drops videos."""
        try:
            with_part, without = (
                self._render([self._says("user", [_text_part("a"), *more])], {"tools": None})
                for more in ([{"type": kind}], [])
            )
        except RequestError:
            return False
        return with_part != without

    def _prints_role(self, role: str) -> bool:
        """Returns whether the template prints a message with this role in the middle of a conversation."""
        return self._prints([*self._exchange(), self._says(role), self._says("user")])

    def _prints_roles(self, roles: tuple[str, ...], as_parts: bool) -> bool:
        """Returns whether the template prints messages of these roles, given as lists of parts or strings."""
        texts = ((role, next(self._markers)) for role in roles)
        return self._prints(
            [{"role": role, "content": [_text_part(x)] if as_parts else x} for role, x in texts]
        )

    def _prints_parts(self, place: str, with_media: bool) -> bool:
        """Returns whether the template prints content that is a list of parts at this place in a chat.

        `place` is a role, "calling" for an assistant turn with tool calls, or "first" for the first user turn
        of a chat that offers tools.
        """
        parts = self._parts(with_media)
        turns = {
            "system": [self._says("system", parts), self._says("user")],
            "user": [*self._exchange(), self._says("user", parts)],
            "first": [self._says("user", parts)],
            "calling": [self._says("user"), self._calls(1) | {"content": parts}],
            "tool": [self._says("user"), self._calls(1), self._result() | {"content": parts}],
        }.get(place, [self._says("user"), self._says("assistant", parts)])
        return self._prints(turns, _TOOLS if place == "first" else None)

    def _prints(self, messages: list[Message], tools: Any = None) -> bool:
        """Renders a probe, and returns whether each of its markers and its image appear exactly once."""
        given = repr((messages, tools))
        try:
            text = self._render(messages, {"tools": tools})
        except RequestError:
            return False
        has_image = self._placeholder is not None and "'image'" in given
        return (
            sorted(_MARKER.findall(text)) == sorted(_MARKER.findall(given))
            and set(_NAME.findall(text)) == set(_NAME.findall(given))
            # A template that expects a string prints a list of parts as Python or JSON.
            and not re.search(r"""["']text["']: ["']probe""", text)
            and (not has_image or text.count(str(self._placeholder)) == 1)
        )

    def _parts(self, with_media: bool = True) -> list[Message]:
        first, second = ({"type": "text", "text": next(self._markers)} for _ in range(2))
        return [first, {"type": "image"}, second] if self._placeholder and with_media else [first, second]

    def _says(self, role: str, content: Any = None) -> Message:
        """Returns a probe message with the given content, or else with a new marker as its text."""
        text = next(self._markers)
        return {"role": role, "content": content or (text if self.prints_strings else [_text_part(text)])}

    def _exchange(self) -> list[Message]:
        return [self._says("user"), self._says("assistant")]

    def _calls(self, count: int, with_content: bool = True) -> Message:
        functions = [{"name": f"probe{n}f", "arguments": {"a": next(self._markers)}} for n in range(count)]
        calls = [{"id": _ID, "type": "function", "function": function} for function in functions]
        return {"role": "assistant", "tool_calls": calls, **({"content": ""} if with_content else {})}

    def _result(self) -> Message:
        return self._says("tool") | {"tool_call_id": _ID}


def rewritten(turns: Sequence[Turn], tools: Any, rules: TemplateRules, form: ToolFormat) -> list[Turn]:
    """Rewrites the turns into a form that the chat template prints completely.

    If the template cannot print `tools`, they are described in a turn's text. A turn with a role that it
    drops becomes a user turn. One case is left to `without_dropped_texts`: text beside a tool call that
    cannot get a separate turn.
    """
    turns = conversation.with_results_in_order(turns)
    if any(turn.calls or turn.is_result for turn in turns):
        has_texts = any(turn.calls and any(turn.parts) for turn in turns)
        drops_texts = has_texts and not rules.prints_text_beside_calls
        can_restore = rules.tags_calls(form) and not any(turn.calls and turn.media for turn in turns)
        if not rules.prints_calls or (
            _breaks_alternation(turns) and not (rules.allows_repeated_roles or can_restore)
        ):
            turns = conversation.with_calls_as_text(turns, form)
        if any(len(turn.calls) > 1 for turn in turns) and not rules.prints_several_calls:
            turns = conversation.with_one_call_a_turn(turns)
        if drops_texts and rules.allows_repeated_roles:
            turns = conversation.with_text_before_calls(turns)
        elif has_texts and rules.prints_text_after_results:
            # Media that is printed after the results would have its placeholders in the wrong order.
            turns = conversation.with_text_before_calls(turns, only_media=True)
        if not rules.prints_malformed_arguments:
            turns = conversation.with_object_arguments(turns)
        if rules.allows_repeated_roles and not rules.prints_lone_results:
            turns = conversation.with_lone_results_as_text(turns, form)
    if tools and not rules.prints_tools:
        turns = conversation.with_instructions(turns, form.instructions(tools))
    turns = [
        turn if _is_printed(turn, index, turns[-1], rules) else turn._replace(role="user")
        for index, turn in enumerate(turns)
    ]
    if not rules.allows_repeated_roles:
        turns = conversation.with_the_user_first(conversation.with_alternating_roles(turns))
        return conversation.with_blank_turns(turns) if rules.tags_calls(form) else turns
    lacks_a_user = all(turn.role != "user" for turn in turns) and rules.needs_a_user
    if lacks_a_user or (tools and rules.prints_tools and rules.tools_need_a_user):
        return conversation.with_the_user_first(turns)
    return turns


def without_dropped_texts(
    turns: list[Turn], rules: TemplateRules, form: ToolFormat
) -> tuple[list[Turn], Callable[[str], str]]:
    """Preserves the text beside a tool call, where the template drops it and allows no extra turn for it.

    A template that prints such text after the results would end the turn that the model has to continue, so
    the text of that last turn is treated likewise.

    Returns the turns without those texts and with a marker in the name of each such call. Also returns a
    function that takes the rendered prompt, removes the markers, and puts each text back before its call's
    tag, where the model wrote it.
    """
    texts = {index: turn.parts for index, turn in enumerate(turns) if turn.calls and any(turn.parts)}
    if texts and rules.prints_text_beside_calls:
        last, results = list(conversation.exchanges(turns))[-1]
        index = len(turns) - len(results) - 1
        is_moved = results and index in texts and not last.media and rules.tags_calls(form)
        texts = {index: texts[index]} if is_moved and rules.prints_text_after_results else {}
    if not texts:
        return turns, str
    marker = uuid.uuid4().hex
    turns = list(turns)
    for index in texts:
        first, *others = turns[index].calls
        function = {**first["function"], "name": f"{marker}{index}x{first['function']['name']}"}
        turns[index] = turns[index]._replace(parts=(), calls=[{**first, "function": function}, *others])

    def restore(prompt: str) -> str:
        *pieces, last = re.split(rf"{marker}(\d+)x", prompt)
        restored = []
        for stretch, index in zip(pieces[::2], pieces[1::2], strict=True):
            before, tag, after = stretch.rpartition(form.opening.split()[0])
            parts = texts.pop(int(index), ())  # A template may print the name again with the result.
            restored += [before, "\n".join(map(str, parts)), tag, after]
        return "".join([*restored, last])

    return turns, restore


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


def _breaks_alternation(turns: Sequence[Turn]) -> bool:
    """Returns whether tool calls or results stand anywhere but between a question and its answer.

    A template that requires alternating roles does not count calls and results as turns, so it accepts them
    only there, and only without text beside a call.
    """
    befores = [Turn("system"), *turns]
    return any(
        (turn.calls and (any(turn.parts) or before.role == "assistant"))
        or (before.calls and not turn.is_result)
        or (before.is_result and not (turn.is_result or turn.role == "assistant"))
        or (turn.is_result and not (before.calls or before.is_result))
        for before, turn in zip(befores, turns, strict=False)
    )


def _is_printed(turn: Turn, index: int, last: Turn, rules: TemplateRules) -> bool:
    """Returns whether the template prints this turn under its role, at this index of the conversation."""
    if turn.role in ("user", "assistant", "tool"):
        return True
    if turn.role == "system" and index == 0:
        return rules.prints_system and (
            last.role in ("user", "system") or rules.prints_system_before_any_turn
        )
    return rules.prints_role(turn.role if turn.role in ("system", "ipython") else "narrator")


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
                else _text_part(text)
                for part, text in zip(parts, texts, strict=True)
            ]
        elif not rules.prints_strings:
            content = [_text_part(content)]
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
            return [_text_part(x) if isinstance(x, str) else {"type": x.kind} for x in parts or [""]]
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


def _text_part(text: str) -> Message:
    return {"type": "text", "text": text}
