"""How a family's models write a call to a tool."""

import json
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from hpu_mm.hf.tokenizer import Tokenizer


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

    def schema(self, tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Of one call to any of them."""
        calls = []
        for index, function in enumerate(tool["function"] for tool in tools):
            arguments = function.get("parameters") or {"additionalProperties": False}
            # An id keeps the references in a tool's own schema pointing into it.
            properties = {
                "name": {"const": function["name"]},
                self.arguments_key: {"type": "object", **arguments, "$id": f"urn:tool:{index}"},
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

    def grammar(self, names: Collection[str], tokenizer: Tokenizer) -> str:
        """Returns a Lark grammar of calls to these tools, with or without this format's tags around each."""

        def tag(text: str) -> str:
            """A tag that is an added token may be written by its id, and a special one only so."""
            ids = tokenizer.encode(text)
            is_added = len(ids) == 1 and ids[0] in tokenizer.reference.added_tokens_decoder
            return f"({json.dumps(text)} | <[{ids[0]}]>)" if is_added else json.dumps(text)

        opening, closing = (" SPACE? ".join(map(tag, own.split())) for own in (self.opening, self.closing))
        properties = {"name": {"enum": sorted(names)}, self.arguments_key: {"type": "object"}}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        style = {"whitespace_flexible": False, "item_separator": ", {0,2}", "key_separator": ": {0,2}"}
        calls = f'{opening} SPACE? call ("," SPACE? call)* SPACE? {closing}' if opening else "call"
        return f"""
            start: calls (SPACE? calls)*
            calls: call | {calls}
            call: in_json | FUNCTION SPACE? (PARAMETER value SPACE?)* "</function>"
            in_json: %json {json.dumps(schema | {"additionalProperties": False, "x-guidance": style})}
            value[lazy]: /(?s:.*)<\\/parameter>/
            FUNCTION: {" | ".join(json.dumps(f"<function={name}>") for name in sorted(names))}
            PARAMETER: /<parameter=[^<>\\n]{{1,128}}>/
            SPACE: /[ \\n]{{1,2}}/
        """


BARE_JSON = ToolFormat("parameters")  # Llama's
TAGGED_JSON = ToolFormat(  # Qwen's
    "arguments", "<tool_call>", "</tool_call>", ("<tool_response>\n", "\n</tool_response>")
)
