"""This module describes the text formats in which the model families write tool calls."""

import json
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from hpu_mm.loading.tokenizer import Tokenizer

# Models write their calls with or without a space after each separator.
CALL_STYLE = {"whitespace_flexible": False, "item_separator": ", {0,2}", "key_separator": ": {0,2}"}


class ToolCall(NamedTuple):
    """A tool call names a function and holds its parsed arguments."""

    name: str
    arguments: Any


class ToolFormat(NamedTuple):
    """A tool format is one family's syntax for tool calls and results.

    It writes calls, call ids and tool instructions in that syntax, and builds the grammar of a valid call.
    """

    arguments_key: str  # the JSON key of a call's arguments
    opening: str = ""  # the tag before a call
    closing: str = ""  # the tag after a call
    around_result: tuple[str, str] = ("The function returned:\n", "")  # the text around a tool's result
    id_length: int | None = None  # the length of a call's id, if the chat template requires one
    has_bare_names: bool = False  # True if some of the family's models write a call as name{arguments}

    def new_id(self) -> str:
        """Returns a random id for a tool call, in a form that the family's chat template accepts."""
        digits = uuid.uuid4().hex
        return digits[: self.id_length] if self.id_length else f"call_{digits[:24]}"

    def write(self, call: ToolCall) -> str:
        """Returns a tool call as the text that the model would write for it."""
        content = json.dumps({"name": call.name, self.arguments_key: call.arguments}, ensure_ascii=False)
        return f"{self.opening}\n{content}\n{self.closing}".strip()

    def instructions(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Returns prompt text that lists the tools and the call format, for a template without tools."""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        example = self.write(ToolCall("function name", {"argument name": "value"}))
        return f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n{example}\n\n"

    def schema(self, tools: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the JSON schema of one call to any of the tools, given their argument schemas by name."""
        # With an $id, each $ref in a tool's schema still resolves within that schema after it is nested here.
        calls = [
            self._call_schema({"const": name}, {**arguments, "$id": f"urn:tool:{index}"})
            for index, (name, arguments) in enumerate(tools.items())
        ]
        return {"anyOf": calls}

    def _call_schema(self, name: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
        properties = {"name": name, self.arguments_key: {"type": "object", **arguments}}
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }

    def grammar(
        self, names: Collection[str], strict: Mapping[str, Any], is_parallel: bool, tokenizer: Tokenizer
    ) -> str:
        """Returns a Lark grammar of calls to the named tools, with or without this format's tags.

        `strict` maps the name of each strict tool to the schema that its arguments must follow in a JSON
        call. Other tools, and all calls with <parameter> tags, take any arguments. `is_parallel` allows more
        than one call.
        """

        def tag(text: str) -> str:
            """Returns the Lark expression for a tag, which includes its token id if it is an added token.

            llguidance matches a special token only by its id, and never by its text.
            """
            ids = tokenizer.encode(text)
            is_added = len(ids) == 1 and ids[0] in tokenizer.reference.added_tokens_decoder
            return f"({json.dumps(text)} | <[{ids[0]}]>)" if is_added else json.dumps(text)

        opening, closing = (" SPACE? ".join(map(tag, tags.split())) for tags in (self.opening, self.closing))
        schema = self.schema(strict)
        if others := sorted(set(names) - strict.keys()):
            schema["anyOf"].append(self._call_schema({"enum": others}, {}))
        listed = 'call ("," SPACE? call)*' if is_parallel else "call"
        calls = f"{opening} SPACE? {listed} SPACE? {closing}" if opening else "call"
        return f"""
            start: calls {"(SPACE? calls)*" * is_parallel}
            calls: call | {calls}
            call: in_json | FUNCTION SPACE? (PARAMETER value SPACE?)* "</function>"
            in_json: %json {json.dumps({**schema, "x-guidance": CALL_STYLE})}
            value[lazy]: /(?s:.*)<\\/parameter>/
            FUNCTION: {" | ".join(json.dumps(f"<function={name}>") for name in sorted(names))}
            PARAMETER: /<parameter=[^<>\\n]{{1,128}}>/
            SPACE: /[ \\n]{{1,2}}/
        """


def arguments_of(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the schema of a tool's arguments. A tool without `parameters` takes none."""
    return function.get("parameters") or {"additionalProperties": False}


BARE_JSON = ToolFormat("parameters")  # the format of Llama
TAGGED_JSON = ToolFormat(  # the format of Qwen
    "arguments", "<tool_call>", "</tool_call>", ("<tool_response>\n", "\n</tool_response>")
)
