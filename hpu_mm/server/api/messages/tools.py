"""Validates the tools of a Messages request, and translates them into a chat's functions."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, model_validator

from hpu_mm.errors import RequestError
from hpu_mm.server.api import hosted_tools
from hpu_mm.server.api.blocks import required
from hpu_mm.server.api.bodies import ANY_VALUE, MAX_TOOLS, Body, NoopFields, Strings, Table, at_most
from hpu_mm.server.api.messages.client_tools import COMPUTERS, FIXED_TOOLS, TOOLSETS, computer
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.validation import brief

# The types of the tools that Anthropic runs on its own servers start with these names, in every version.
_HOSTED = ("web_search", "web_fetch", "code_execution", "advisor", "tool_search_tool", "mcp_toolset")
_MAX_EXAMPLES = 64


class Function(NamedTuple):
    """A function is one tool, or one member of a toolset, as the model and as the client know it."""

    definition: Json  # the function of a chat's tool
    is_deferred: bool
    client_names: Json  # the fields that name the tool in a `tool_use` block


class MemberConfig(Body):
    enabled: bool | None = None
    defer_loading: bool = False


class AnthropicTool(Body):
    """This is an entry of `tools`: a custom tool, one that Anthropic defines, a toolset or a hosted tool."""

    NOOP_FIELDS: ClassVar[NoopFields] = {
        **dict.fromkeys(("cache_control", "eager_input_streaming"), ANY_VALUE),
        **dict.fromkeys(("display_number", "max_characters"), ANY_VALUE),  # The client applies these itself.
    }

    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool = False
    input_examples: Annotated[list[Json], at_most(_MAX_EXAMPLES)] = Field([])
    allowed_callers: Strings = Field(["direct"])
    display_width_px: int | None = Field(None, gt=0)
    display_height_px: int | None = Field(None, gt=0)
    enable_zoom: bool = False
    configs: Table[MemberConfig | None] = Field({})

    @model_validator(mode="before")
    @classmethod
    def _drop_hosted_settings(cls, given: Any) -> Any:
        if (
            isinstance(given, dict)
            and isinstance(kind := given.get("type"), str)
            and kind.startswith(_HOSTED)
        ):
            return {"type": kind, "name": given.get("name") or ""}
        return given

    @model_validator(mode="after")
    def _require_fields_of_type(self) -> "AnthropicTool":
        if self.type.startswith(_HOSTED):
            return self
        needed, allowed = ["name"], ["strict", "defer_loading", "input_examples", "allowed_callers"]
        if self.type == "custom":
            needed, allowed = [*needed, "input_schema"], [*allowed, "description"]
        elif self.type in COMPUTERS:
            needed, allowed = [*needed, "display_width_px", "display_height_px"], [*allowed, "enable_zoom"]
        elif self.type in TOOLSETS:
            needed, allowed = [], ["configs", "allowed_callers"]
        elif self.type not in FIXED_TOOLS:
            raise ValueError(f"a tool of type {brief(self.type)} is not supported; give it as a custom tool")
        if missing := [name for name in needed if name not in self.model_fields_set]:
            raise ValueError(f"a tool of type {self.type} needs its {missing[0]}")
        if extra := self.model_fields_set - {"type", *needed, *allowed}:
            raise ValueError(f"a tool of type {self.type} has no {min(extra)}; leave it out")
        if unknown := self.configs.keys() - TOOLSETS.get(self.type, {}).keys():
            raise ValueError(f"{self.type} has no member {brief(min(unknown))}; leave it out of configs")
        return self

    @property
    def is_hosted(self) -> bool:
        """Tells whether only Anthropic's servers run the tool, or call it from code that they run."""
        return self.type.startswith(_HOSTED) or "direct" not in self.allowed_callers

    def functions(self) -> Iterator[Function]:
        if self.type in TOOLSETS:
            yield from self._members()
            return
        description, schema = self.description, self.input_schema
        if self.type != "custom":
            size = self.display_width_px, self.display_height_px
            defined = FIXED_TOOLS.get(self.type) or computer(self.type, size, self.enable_zoom)
            description, schema = defined.description, defined.schema
        if self.input_examples:
            examples = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
            description = "\n".join([description or "", "Examples of arguments:", *examples]).lstrip()
        definition = {"name": self.name, "description": description, "parameters": schema}
        yield Function(definition | {"strict": self.strict}, self.defer_loading, {"name": self.name})

    def _members(self) -> Iterator[Function]:
        toolset = self.type.partition("_")[0]
        for name, member in TOOLSETS[self.type].items():
            config = self.configs.get(name) or MemberConfig()
            if member.is_default if config.enabled is None else config.enabled:
                names = {"name": name, "toolset_name": toolset}
                definition = {"description": member.description, "parameters": member.schema}
                yield Function({"name": function_name(names)} | definition, config.defer_loading, names)


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


def function_name(block: Json) -> str:
    """Returns the name under which the model knows a block's tool, since two toolsets may share a member."""
    name: str = required(block, "name")
    return f"{required(block, 'toolset_name')}_{name}" if block.get("toolset_name") else name


class Toolbox:
    """A toolbox decides which of a request's tools the model is offered, as the chat loads and drops them.

    A tool with `defer_loading` stays out of the prompt until the chat refers to it, which the client's own
    tool search does. If the request relies on a hosted tool search, every tool is loaded from the start.
    """

    def __init__(self, tools: Sequence[AnthropicTool], choice: AnthropicToolChoice) -> None:
        self._choice = choice
        self._functions: dict[str, Function] = {}
        self._hosted: dict[str, str] = {}  # the type of each hosted tool, by its name
        self._removed: set[str] = set()
        self._loaded = {choice.name}
        self._num_definitions = 0
        for tool in tools:
            self._define(tool)

    def load(self, name: str) -> None:
        self._loaded.add(name)

    def change(self, block: Json) -> None:
        """Applies a `tool_addition` or a `tool_removal` block."""
        tool = required(block, "tool", dict)
        if tool.get("type") == "tool_definition":
            names = self._define(AnthropicTool.model_validate(required(tool, "definition", dict)))
        else:  # Any other reference is to a hosted MCP server.
            names = [required(tool, "name")] if tool.get("type") == "tool_reference" else []
        self._loaded.update(names)
        change = self._removed.update if block["type"] == "tool_removal" else self._removed.difference_update
        change(names)

    def chat_tools(self) -> list[Json]:
        """Returns the offered functions as a chat's tools, and raises if the choice forces a hosted one."""
        choice = self._choice
        if choice.type == "none":
            return []
        if choice.type == "tool" and not choice.name:
            raise RequestError("a tool_choice of type tool needs its name")
        functions = {name: x for name, x in self._functions.items() if name not in self._removed}
        if choice.type == "tool" and choice.name in self._hosted and choice.name not in functions:
            raise hosted_tools.forced(choice.name)
        if choice.type == "any" and self._hosted and not functions:
            raise hosted_tools.forced(min(self._hosted))
        hosted_tools.note_left_out(self._hosted.values())
        loads_all = all(x.is_deferred for x in functions.values()) or any(
            kind.startswith("tool_search_tool") for kind in self._hosted.values()
        )
        return [
            {"function": function.definition}
            for name, function in functions.items()
            if loads_all or not function.is_deferred or name in self._loaded
        ]

    def client_names(self, name: str) -> Json:
        """Returns the fields that name a called function in a `tool_use` block."""
        return self._functions[name].client_names

    def _define(self, tool: AnthropicTool) -> list[str]:
        if tool.is_hosted:
            self._hosted[tool.name or tool.type] = tool.type
            return []
        functions = {function.definition["name"]: function for function in tool.functions()}
        for name, function in functions.items():
            if self._functions.get(name, function).client_names != function.client_names:
                raise RequestError(f"the tool {brief(name)} has the name of a toolset's member; rename it")
        self._functions |= functions
        self._num_definitions += len(functions)
        if self._num_definitions > MAX_TOOLS:
            raise RequestError(f"the request defines over {MAX_TOOLS:,} tools; send fewer")
        return list(functions)
