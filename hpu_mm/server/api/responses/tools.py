"""Validates the tools of a Responses request, and presents each one that the client runs as a function."""

import json
from typing import Annotated, Any, ClassVar, Literal

from jsonschema import Draft202012Validator
from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from hpu_mm.chat.tool_formats import object_of
from hpu_mm.server.api.bodies import ANY_VALUE, MAX_TOOLS, Body, Function, NoopFields, at_most
from hpu_mm.server.api.responses import schemas
from hpu_mm.server.http.replies import Json

# The name of a hosted tool's type may go on with "_preview" or a date.
HOSTED_TYPES = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("clock", "programmatic_tool_calling", "video_read"),
)
_MAX_NAMESPACE_CHARS = 256  # The prompt repeats a namespace's name for each of its tools.


class ClientTool(Body):
    """A client tool runs in the client. The model sees it as a function, whose calls become `CALL` items."""

    CALL: ClassVar[str]
    NOOP_FIELDS: ClassVar[NoopFields] = dict.fromkeys(("async", "output_schema"), ANY_VALUE)

    type: str
    defer_loading: bool = False
    allowed_callers: Annotated[list[Literal["direct", "programmatic"]], at_most(8)] | None = None

    @property
    def own_name(self) -> str:
        return getattr(self, "name", self.CALL.removesuffix("_call"))

    @property
    def is_hosted(self) -> bool:
        """Tells whether the tool's options make it depend on code that runs on OpenAI's servers."""
        return self.allowed_callers is not None and "direct" not in self.allowed_callers

    def function(self) -> Json:
        """Returns the `description`, `parameters` and `strict` of the function that stands for the tool."""
        raise NotImplementedError

    def call_fields(self, text: str) -> Json | None:
        """Returns the fields of a call's item, given its arguments in JSON, or None if those are invalid."""
        try:
            arguments = json.loads(text)
        except ValueError:
            return None
        return self._fields_of(arguments) if self._is_valid(arguments) else None

    def _is_valid(self, arguments: Any) -> bool:
        return Draft202012Validator(self.function()["parameters"]).is_valid(arguments)

    def _fields_of(self, arguments: Json) -> Json:
        return arguments


class FunctionTool(ClientTool, Function):
    CALL = "function_call"

    @model_validator(mode="before")
    @classmethod
    def _refuse_chat_form(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("function"):
            raise ValueError('this tool has the form of a chat\'s; put its name and parameters beside "type"')
        return given

    def function(self) -> Json:
        return {"description": self.description, "parameters": self.parameters, "strict": self.strict}

    def call_fields(self, text: str) -> Json:
        return {"name": self.name, "arguments": text}


class FreeText(Body):
    type: Literal["text"]


class Grammar(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(ClientTool):
    """A custom tool takes one text, which the model writes as the argument `input`."""

    CALL = "custom_tool_call"

    name: str = Field(min_length=1)
    description: str | None = None
    format: Annotated[FreeText | Grammar, Field(discriminator="type")] | None = None

    def grammar(self, syntax: str) -> str | None:
        """Returns the grammar of the tool's input, if it has one in this syntax."""
        form = self.format
        return form.definition if isinstance(form, Grammar) and form.syntax == syntax else None

    def function(self) -> Json:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if pattern := self.grammar("regex"):
            text["pattern"] = f"^(?:{_without_anchors(pattern)})$"
        elif grammar := self.grammar("lark"):  # llguidance cannot enforce this inside a JSON string.
            text["description"] += f" It must follow this Lark grammar:\n{grammar}"
        parameters = object_of({"input": text})
        return {
            "description": self.description,
            "parameters": parameters,
            "strict": "pattern" in text or None,
        }

    def _is_valid(self, arguments: Any) -> bool:
        # A client's pattern is never run by Python's engine, in which it could take exponential time.
        return isinstance(arguments, dict) and list(map(type, arguments.values())) == [str]

    def _fields_of(self, arguments: Json) -> Json:
        (text,) = arguments.values()  # The model may have given its only argument another name.
        return {"name": self.name, "input": text}


def _without_anchors(pattern: str) -> str:
    return pattern.removeprefix("^").removesuffix("" if pattern.endswith("\\$") else "$")


class Skill(Body):
    name: str
    description: str
    path: str


class ShellEnvironment(Body):
    model_config = ConfigDict(extra="allow")  # A hosted container's options are never read.

    type: str
    skills: (
        Annotated[list[Annotated[Skill | Json, Field(union_mode="left_to_right")]], at_most(MAX_TOOLS)] | None
    ) = None


class ShellTool(ClientTool):
    CALL = "shell_call"

    environment: ShellEnvironment | None = None

    @property
    def is_hosted(self) -> bool:
        return super().is_hosted or bool(self.environment and self.environment.type != "local")

    def function(self) -> Json:
        lines = ["Runs shell commands in order, and returns their output and exit codes."]
        for skill in (self.environment and self.environment.skills) or ():
            if isinstance(skill, Skill):
                lines.append(f"The folder {skill.path} has the skill {skill.name}: {skill.description}")
        return _strict("\n".join(lines), schemas.SHELL)

    def _fields_of(self, arguments: Json) -> Json:
        return {"action": {"timeout_ms": None, "max_output_length": None} | arguments}


class LocalShellTool(ClientTool):
    CALL = "local_shell_call"

    def function(self) -> Json:
        about = "Runs a program and returns its output. The command lists the program and its arguments."
        return _strict(about, schemas.LOCAL_SHELL)

    def _fields_of(self, arguments: Json) -> Json:
        return {"action": {"type": "exec", "env": {}} | arguments}


class PatchTool(ClientTool):
    CALL = "apply_patch_call"

    def function(self) -> Json:
        about = (
            "Creates, updates or deletes one file. The operation has a type (create_file, update_file or "
            "delete_file), a path and, except to delete, a diff without file headers. For a new file, every "
            "line of the diff starts with +. In an update, each hunk starts with the line @@, and its lines "
            "start with a space (context), - (removed) or + (added)."
        )
        return _strict(about, schemas.PATCH)


class ComputerTool(ClientTool):
    CALL = "computer_call"

    def function(self) -> Json:
        return _strict(schemas.COMPUTER_USE, schemas.ACTIONS)

    def _fields_of(self, arguments: Json) -> Json:
        return arguments | {"pending_safety_checks": []}


class PreviewComputerTool(ComputerTool):
    display_width: int
    display_height: int
    environment: Literal["windows", "mac", "linux", "ubuntu", "browser"]

    def function(self) -> Json:
        screen = f"The screen ({self.environment}) has {self.display_width} x {self.display_height} pixels."
        return _strict(f"{schemas.COMPUTER_USE} {screen}", schemas.ONE_ACTION)


class SearchTool(ClientTool):
    """The model calls this tool to have the client load more tools, including those with `defer_loading`."""

    CALL = "tool_search_call"

    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Json | None = None

    @property
    def is_hosted(self) -> bool:
        return self.execution == "server"

    def function(self) -> Json:
        return {
            "description": self.description or "Finds more tools, which can then be called.",
            "parameters": self.parameters or object_of({"query": {"type": "string"}}),
        }

    def _is_valid(self, arguments: Any) -> bool:
        return True  # The client checks them against its own schema, as it does for a function.

    def _fields_of(self, arguments: Json) -> Json:
        return {"execution": "client", "arguments": arguments}


def _strict(description: str, parameters: Json) -> Json:
    return {"description": description, "parameters": parameters, "strict": True}


class HostedTool(Body):
    model_config = ConfigDict(extra="ignore")
    is_hosted: ClassVar[bool] = True

    type: str


def type_of(tool: Any) -> str | None:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    if not isinstance(kind, str):
        return None
    return "hosted" if kind.startswith(HOSTED_TYPES) else kind if kind != "hosted" else None


def _by_type(choices: str) -> Discriminator:
    message = f"a tool's type must be {choices}"
    return Discriminator(type_of, custom_error_type="tool_type", custom_error_message=message)


_Named = Annotated[FunctionTool, Tag("function")] | Annotated[CustomTool, Tag("custom")]


class Namespace(Body):
    is_hosted: ClassVar[bool] = False

    type: str
    name: str = Field(min_length=1, max_length=_MAX_NAMESPACE_CHARS)
    description: str = ""
    tools: Annotated[list[Annotated[_Named, _by_type("function or custom")]], at_most(MAX_TOOLS)]


AnyTool = Annotated[
    _Named
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[ShellTool, Tag("shell")]
    | Annotated[LocalShellTool, Tag("local_shell")]
    | Annotated[PatchTool, Tag("apply_patch")]
    | Annotated[ComputerTool, Tag("computer")]
    | Annotated[PreviewComputerTool, Tag("computer_use_preview")]
    | Annotated[SearchTool, Tag("tool_search")]
    | Annotated[HostedTool, Tag("hosted")],
    _by_type(
        "function, custom, namespace, shell, local_shell, apply_patch, computer, computer_use_preview, "
        "tool_search, or that of a hosted tool"
    ),
]
Tools = Annotated[list[AnyTool], at_most(MAX_TOOLS)]


class LoadedTools(Body):
    """This model reads the tools that an input item adds to the request's own."""

    model_config = ConfigDict(extra="ignore")

    tools: Tools
