"""This module describes the text formats in which the model families write tool calls."""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from hpu_mm.chat.delimited_arguments import DELIMITER, write_delimited
from hpu_mm.chat.tagged_arguments import write_tagged
from hpu_mm.loading.tokenizer import Tokenizer

# Models write their calls with or without a space after each separator.
CALL_STYLE = {"whitespace_flexible": False, "item_separator": ", {0,2}", "key_separator": ": {0,2}"}
TOOL_NAME = r"[^<>{}\n]{1,128}"  # The formats that are not JSON can hold a name of this form.
MAX_ARGUMENT_DEPTH = 48  # Arguments that nest more deeply stay text, in an answer and in a history.


class ToolCall(NamedTuple):
    """A tool call names a function and holds its parsed arguments."""

    name: str
    arguments: Any


class ToolFormat(NamedTuple):
    """A tool format is one family's syntax for tool calls and results.

    It writes calls, call ids and tool instructions in that syntax.
    """

    arguments_key: str  # the JSON key of a call's arguments
    opening: str = ""  # the tag before a call
    closing: str = ""  # the tag after a call
    around_result: tuple[str, str] = ("The function returned:\n", "")  # the text around a tool's result
    id_length: int | None = None  # the length of a call's id, if the chat template requires one
    has_bare_names: bool = False  # True if some of the family's models write a call as name{arguments}
    syntax: Literal["json", "tagged", "delimited"] = "json"  # the syntax between `opening` and `closing`
    endings: tuple[str, ...] = ()  # the special tokens with which the model awaits the results of its calls
    reserved: tuple[str, ...] = ()  # the format's other special tokens, which a user's text must not become

    @property
    def markers(self) -> tuple[str, ...]:
        """Returns the special tokens without which a call cannot be parsed."""
        return (self.opening, self.closing, DELIMITER) if self.syntax == "delimited" else ()

    def new_id(self) -> str:
        """Returns a random id for a tool call, in a form that the family's chat template accepts."""
        digits = uuid.uuid4().hex
        return digits[: self.id_length] if self.id_length else f"call_{digits[:24]}"

    def write(self, call: ToolCall) -> str:
        """Returns a tool call as the text that the model would write for it."""
        if self.syntax == "delimited":
            return f"{self.opening}call:{call.name}{write_delimited(as_object(call.arguments))}{self.closing}"
        if self.syntax == "tagged":
            content = f"<function={call.name}>\n{write_tagged(as_object(call.arguments))}</function>"
        else:
            content = json.dumps({"name": call.name, self.arguments_key: call.arguments}, ensure_ascii=False)
        return f"{self.opening}\n{content}\n{self.closing}".strip()

    def instructions(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Returns prompt text that lists the tools and the call format, for a template without tools."""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        example = self.write(ToolCall("function name", {"argument name": "value"}))
        return f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n{example}\n\n"

    def schema(self, tools: Mapping[str, Any], others: Sequence[str] = ()) -> dict[str, Any]:
        """Returns the JSON schema of one call to any of the tools, given their argument schemas by name.

        `others` names more tools, which take any arguments.
        """
        # With an $id, each $ref in a tool's schema still resolves within that schema after it is nested here.
        calls = [
            self._call_schema({"const": name}, {**arguments, "$id": f"urn:tool:{index}"})
            for index, (name, arguments) in enumerate(tools.items())
        ]
        return {"anyOf": [*calls, self._call_schema({"enum": list(others)}, {})] if others else calls}

    def _call_schema(self, name: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return object_of({"name": name, self.arguments_key: {"type": "object", **arguments}})


def as_object(arguments: Any) -> Mapping[str, Any]:
    """Returns a call's arguments as an object, which holds malformed ones under the key "arguments"."""
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}


def arguments_of(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the schema of a tool's arguments. A tool without `parameters` takes none."""
    return function.get("parameters") or {"additionalProperties": False}


BARE_JSON = ToolFormat("parameters")  # the format of Llama
TAGGED_JSON = ToolFormat(  # the format of Qwen
    "arguments", "<tool_call>", "</tool_call>", ("<tool_response>\n", "\n</tool_response>")
)
TAGGED_PARAMETERS = TAGGED_JSON._replace(syntax="tagged")  # the format of Qwen3.5 and Qwen3-Coder
DELIMITED = ToolFormat(  # the format of Gemma 4
    "arguments",
    "<|tool_call>",
    "<tool_call|>",
    syntax="delimited",
    endings=("<|tool_response>",),
    reserved=("<tool_response|>", "<|tool>", "<tool|>", "<|turn>", "<turn|>", "<|think|>"),
)


def detected_format(tokenizer: Tokenizer) -> ToolFormat | None:
    """Returns the format that the special tokens or the chat template show, or None for calls in JSON."""
    if all(marker in tokenizer.special_ids for marker in DELIMITED.markers):
        return DELIMITED
    is_tagged = any("<function=" in text and "<parameter=" in text for text in tokenizer.chat_templates)
    return TAGGED_PARAMETERS if is_tagged else None


def object_of(required: Mapping[str, Any], /, **optional: Any) -> dict[str, Any]:
    """Returns the JSON schema of an object that has these properties and no others."""
    return {
        "type": "object",
        "properties": {**required, **optional},
        "required": list(required),
        "additionalProperties": False,
    }


def one_of(*values: str) -> dict[str, Any]:
    """Returns the JSON schema of a string that is one of these values."""
    return {"type": "string", "enum": list(values)}
