"""This module finds out what a chat template supports, by rendering small probe conversations."""

import itertools
import re
from collections.abc import Callable, Mapping
from functools import cache, cached_property, lru_cache
from typing import Any

from hpu_mm.chat.tool_formats import ToolFormat
from hpu_mm.errors import RequestError

Message = dict[str, Any]
Render = Callable[[list[Message], Mapping[str, Any]], str]

_MARKER = re.compile(r"probe\d+x")
_NAME = re.compile(r"probe\d+f")  # A function's name may be printed again with its result.
_ID = "call00001"  # the id of a probe's tool call; Mistral's templates require nine characters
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
                self._render([self._says("user", [text_part("a"), *more])], {"tools": None})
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
            [{"role": role, "content": [text_part(x)] if as_parts else x} for role, x in texts]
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
        return {"role": role, "content": content or (text if self.prints_strings else [text_part(text)])}

    def _exchange(self) -> list[Message]:
        return [self._says("user"), self._says("assistant")]

    def _calls(self, count: int, with_content: bool = True) -> Message:
        functions = [{"name": f"probe{n}f", "arguments": {"a": next(self._markers)}} for n in range(count)]
        calls = [{"id": _ID, "type": "function", "function": function} for function in functions]
        return {"role": "assistant", "tool_calls": calls, **({"content": ""} if with_content else {})}

    def _result(self) -> Message:
        return self._says("tool") | {"tool_call_id": _ID}


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}
