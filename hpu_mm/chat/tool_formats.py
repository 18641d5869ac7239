"""How a family's models write a call to a tool."""

import json
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from hpu_mm.loading.tokenizer import Tokenizer

# Models write their calls with or without a space after each separator.
CALL_STYLE = {"whitespace_flexible": False, "item_separator": ", {0,2}", "key_separator": ": {0,2}"}


class ToolCall(NamedTuple):
    name: str
    arguments: Any


class ToolFormat(NamedTuple):
    arguments_key: str
    opening: str = ""
    closing: str = ""
    around_result: tuple[str, str] = ("The function returned:\n", "")
    id_length: int | None = None  # where the template insists on one
    has_bare_names: bool = False  # some of its models write name{arguments}

    def new_id(self) -> str:
        digits = uuid.uuid4().hex
        return digits[: self.id_length] if self.id_length else f"call_{digits[:24]}"

    def write(self, call: ToolCall) -> str:
        content = json.dumps({"name": call.name, self.arguments_key: call.arguments}, ensure_ascii=False)
        return f"{self.opening}\n{content}\n{self.closing}".strip()

    def instructions(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """For a chat template that does not list tools itself."""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        example = self.write(ToolCall("function name", {"argument name": "value"}))
        return f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n{example}\n\n"

    def schema(self, tools: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the schema of one call to any of the tools, from the schema of each one's arguments."""
        # An id keeps the references in a tool's own schema pointing into it.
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
        """Returns a Lark grammar of calls to these tools, with or without this format's tags around each.

        `strict` has the schemas of those whose arguments must follow one.
        """

        def tag(text: str) -> str:
            """A tag that is an added token may be written by its id, and a special one only so."""
            ids = tokenizer.encode(text)
            is_added = len(ids) == 1 and ids[0] in tokenizer.reference.added_tokens_decoder
            return f"({json.dumps(text)} | <[{ids[0]}]>)" if is_added else json.dumps(text)

        opening, closing = (" SPACE? ".join(map(tag, own.split())) for own in (self.opening, self.closing))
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


BARE_JSON = ToolFormat("parameters")  # Llama's
TAGGED_JSON = ToolFormat(  # Qwen's
    "arguments", "<tool_call>", "</tool_call>", ("<tool_response>\n", "\n</tool_response>")
)
