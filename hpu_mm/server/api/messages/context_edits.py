"""Applies `context_management`, with which a client has old thinking and old tool results cleared.

Each edit is a pure function of the messages. The client keeps its whole history, and sends it again.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from hpu_mm.server.api.blocks import as_parts
from hpu_mm.server.api.bodies import Body, Strings, at_most
from hpu_mm.server.http.replies import Json

_CLEARED = "[This result was cleared to save room.]"


class Edited(NamedTuple):
    """This tuple holds the messages after an edit, and the counts that the reply gives for that edit."""

    messages: list[Json]
    report: Json


class ThinkingTurns(Body):
    type: Literal["thinking_turns", "all"]
    value: int = Field(1, ge=0)


class ToolUses(Body):
    type: Literal["tool_uses"]
    value: int = Field(ge=0)


class Trigger(Body):
    type: Literal["input_tokens", "tool_uses"]
    value: int = Field(ge=0)


class InputTokens(Body):
    type: Literal["input_tokens"]
    value: int = Field(ge=0)


class ClearThinking(Body):
    """This edit removes the thinking of all assistant turns but the newest ones."""

    type: Literal["clear_thinking_20251015"]
    keep: ThinkingTurns | Literal["all"] = ThinkingTurns(type="thinking_turns", value=1)

    def applied(self, messages: Sequence[Json]) -> Edited | None:
        """Returns the edit's result, or None if it would clear nothing. A loop of tool calls is one turn."""
        if self.keep == "all" or self.keep.type == "all":
            return None
        turn = 0
        turns = {}  # the turn of each message that has thinking, by the message's index
        for index, message in enumerate(messages):
            kinds = [block.get("type") for block in _blocks_of(message)]
            turn += message.get("role") == "user" and "tool_result" not in kinds
            if "thinking" in kinds:
                turns[index] = turn
        cleared = set(sorted(set(turns.values()), reverse=True)[self.keep.value :])
        edited = [
            message | {"content": [x for x in _blocks_of(message) if x.get("type") != "thinking"]}
            if turns.get(index) in cleared
            else message
            for index, message in enumerate(messages)
        ]
        return Edited(edited, {"cleared_thinking_turns": len(cleared)}) if cleared else None

    def is_due(self, tokens: int, max_model_len: int) -> bool:
        return True

    def is_worth(self, cleared_tokens: int) -> bool:
        return True


class ClearToolUses(Body):
    """This edit replaces the results of all tool calls but the newest ones, once the chat is long."""

    type: Literal["clear_tool_uses_20250919"]
    trigger: Trigger = Trigger(type="input_tokens", value=100_000)
    keep: ToolUses = ToolUses(type="tool_uses", value=3)
    clear_at_least: InputTokens | None = None
    clear_tool_inputs: bool | Strings = False
    exclude_tools: Strings = Field([])

    def applied(self, messages: Sequence[Json]) -> Edited | None:
        """Returns the edit's result, or None if it would clear nothing."""
        calls = [x for message in messages for x in _blocks_of(message) if x.get("type") == "tool_use"]
        if self.trigger.type == "tool_uses" and len(calls) <= self.trigger.value:
            return None
        excluded = set(self.exclude_tools)
        old = [call for call in calls[::-1][self.keep.value :] if str(call.get("name")) not in excluded]
        names = {str(call.get("id")): str(call.get("name")) for call in old}
        inputs = self.clear_tool_inputs
        without_input = set(names.values() if inputs is True else inputs or ())

        def edited(message: Json) -> Iterator[Json]:
            for block in _blocks_of(message):
                if block.get("type") == "tool_result" and str(block.get("tool_use_id")) in names:
                    yield block | {"content": _CLEARED}
                elif block.get("type") == "tool_use" and names.get(str(block.get("id"))) in without_input:
                    yield block | {"input": {}}
                else:
                    yield block

        if not old:
            return None
        changed = [x | {"content": list(edited(x))} if x.get("role") != "system" else x for x in messages]
        return Edited(changed, {"cleared_tool_uses": len(old)})

    def is_due(self, tokens: int, max_model_len: int) -> bool:
        """Tells whether a prompt of this length triggers the edit, as any does that fills the context."""
        return self.trigger.type == "tool_uses" or tokens > min(self.trigger.value, max_model_len - 1)

    def is_worth(self, cleared_tokens: int) -> bool:
        return self.clear_at_least is None or cleared_tokens >= self.clear_at_least.value


Edit = Annotated[ClearThinking | ClearToolUses, Field(discriminator="type")]


class ContextManagement(Body):
    edits: Annotated[list[Edit], at_most(4)] = Field([])


def _blocks_of(message: Json) -> list[Json]:
    return as_parts(message.get("content") or [], "text")
