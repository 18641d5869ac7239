"""How models write a call to a tool."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple


class ToolCall(NamedTuple):
    name: str
    arguments: Any


class ToolFormat(NamedTuple):
    arguments_key: str
    opening: str = ""  # with none, an answer is either all calls or all text
    closing: str = ""

    def write(self, call: ToolCall) -> str:
        content = json.dumps({"name": call.name, self.arguments_key: call.arguments}, ensure_ascii=False)
        return f"{self.opening}\n{content}\n{self.closing}".strip()

    def instructions(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """For a chat template that does not list tools itself."""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        example = self.write(ToolCall("function name", {"argument name": "value"}))
        return f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n{example}\n\n"

    def schema(self, tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Of one call to any of them."""
        calls = []
        for index, function in enumerate(tool["function"] for tool in tools):
            arguments = function.get("parameters") or {"type": "object", "additionalProperties": False}
            # An id keeps the references in a tool's own schema pointing into it.
            properties = {
                "name": {"const": function["name"]},
                self.arguments_key: {**arguments, "$id": f"urn:tool:{index}"},
            }
            calls.append(
                {
                    "type": "object",
                    "properties": properties,
                    "required": list(properties),
                    "additionalProperties": False,
                }
            )
        return {"anyOf": calls}

    def certain_text(self, text: str) -> int:
        """How many characters of an unfinished answer cannot be part of a call, or the space before one."""
        if text.lstrip()[:1] in ("", "{"):
            return 0
        starts = (
            i
            for i in range(len(text))
            if self.opening and self.opening.startswith(text[i : i + len(self.opening)])
        )
        return len(text[: next(starts, len(text))].rstrip())

    def parse(self, text: str, names: Container[str]) -> tuple[str, list[ToolCall]]:
        """The text and the calls after it. Unless all of those are whole and name a tool, all is text."""
        start, calls = self.certain_text(text), []
        gap = re.compile("(?:" + "|".join([r"[\s;]", *(re.escape(tag) for tag in self[1:] if tag)]) + ")*")
        index = start
        while (index := gap.match(text, index).end()) < len(text):  # type: ignore[union-attr]
            try:
                call, index = json.JSONDecoder().raw_decode(text, index)
                calls.append(ToolCall(call["name"], call.get("arguments", call.get("parameters", {}))))
            except (ValueError, TypeError, KeyError, RecursionError):
                return text, []
        known = calls and all(isinstance(call.name, str) and call.name in names for call in calls)
        return (text[:start], calls) if known else (text, [])


BARE_JSON = ToolFormat("parameters")  # Llama's
TAGGED_JSON = ToolFormat("arguments", "<tool_call>", "</tool_call>")  # Qwen's
