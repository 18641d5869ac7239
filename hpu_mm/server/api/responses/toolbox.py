"""Decides which of a Responses request's tools the model sees, and under which names."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Tag

from hpu_mm.errors import RequestError
from hpu_mm.server.api import hosted_tools
from hpu_mm.server.api.bodies import MAX_TOOLS, Body, at_most
from hpu_mm.server.api.responses.tools import (
    HOSTED_TYPES,
    AnyTool,
    ClientTool,
    CustomTool,
    HostedTool,
    Namespace,
    SearchTool,
    type_of,
)
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.validation import brief


class NamedChoice(Body):
    """A named choice picks tools by their type and, for a function, custom tool or namespace, by name."""

    model_config = HostedTool.model_config  # An entry of `allowed_tools` may repeat the tool's definition.

    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedChoice], at_most(MAX_TOOLS)]


def _form_of(choice: Any) -> str:
    return "mode" if isinstance(choice, str) else "list" if type_of(choice) == "allowed_tools" else "tool"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[AllowedTools, Tag("list")]
    | Annotated[NamedChoice, Tag("tool")],
    Discriminator(_form_of),
]
_Key = tuple[str, str | None, str]  # the type of a tool's call items, its namespace and its own name
_Label = tuple[str, str | None, str | None]  # the type, namespace and name of a `NamedChoice`


class Entry(NamedTuple):
    """An entry is a tool that the client runs, with the namespace that it came in."""

    tool: ClientTool
    namespace: Namespace | None = None

    @property
    def key(self) -> _Key:
        return self.tool.CALL, self.namespace.name if self.namespace else None, self.tool.own_name

    def labels(self) -> set[_Label]:
        """Returns each way in which a `tool_choice` may name this tool."""
        call, space, name = self.key
        kind = self.tool.type
        if call == "computer_call":
            return {(alias, None, None) for alias in ("computer", "computer_use", "computer_use_preview")}
        if kind not in ("function", "custom"):
            return {(kind, None, None)}
        in_space = {(kind, space, name), (kind, None, f"{space}.{name}"), ("namespace", None, space)}
        return {(kind, None, name), *(in_space if space else ())}


class Toolbox:
    """A toolbox flattens a request's tools into the functions of a chat, and maps their calls back.

    A tool keeps its own name unless another tool shares it. Then the model sees `namespace__name`.
    """

    def __init__(self, declared: Sequence[AnyTool], loaded: Sequence[AnyTool], choice: ToolChoice) -> None:
        """Takes the request's `tools`, the tools that its input items have loaded, and its `tool_choice`."""
        self._hosted: set[str] = set()
        own, added = ({entry.key: entry for entry in self._flattened(x)} for x in (declared, loaded))
        hosted_tools.note_left_out(self._hosted)
        if len(entries := own | added) > MAX_TOOLS:
            raise RequestError(f"the request has over {MAX_TOOLS:,} tools in all namespaces; send fewer")
        self._names = _distinct_names(list(entries))
        self._entries = {self._names[key]: entry for key, entry in entries.items()}
        # Deferred tools stay hidden only if the model has a way to load them.
        can_search = any(isinstance(entry.tool, SearchTool) for entry in entries.values())
        self._shown = [
            self._names[key]
            for key, entry in entries.items()
            if not (can_search and entry.tool.defer_loading) or key in added
        ]
        self.forced: str | None = None  # the name of the one tool that must be called
        self._mode = choice if isinstance(choice, str) else self._narrow(choice)
        if self._mode == "required" and not self._shown and self._hosted:
            raise hosted_tools.forced(min(self._hosted))

    def __getitem__(self, name: str) -> Entry:
        """Returns the tool that the model calls by this name."""
        return self._entries[name]

    def name_of(self, key: _Key) -> str:
        """Returns the model's name for a tool in the history, which the request may no longer offer."""
        return self._names.get(key, key[2])

    @property
    def forced_grammar(self) -> str | None:
        """Returns the Lark grammar of a forced custom tool. The whole answer is then that tool's input."""
        tool = self._entries[self.forced].tool if self.forced else None
        return tool.grammar("lark") if isinstance(tool, CustomTool) else None

    def chat_fields(self) -> Json:
        """Returns the fields of a chat request that offer and choose the tools."""
        fields: Json = {"tools": [{"function": x} for x in self._functions()], "tool_choice": self._mode}
        if grammar := self.forced_grammar:
            structure = {"structured_outputs": {"grammar": grammar}, "response_format": None}
            return fields | structure | {"tool_choice": "auto"}
        return fields | ({"tool_choice": {"function": {"name": self.forced}}} if self.forced else {})

    def _flattened(self, tools: Sequence[AnyTool]) -> Iterator[Entry]:
        for tool in tools:
            if isinstance(tool, Namespace):
                yield from (Entry(member, tool) for member in tool.tools if not member.is_hosted)
            elif isinstance(tool, HostedTool) or tool.is_hosted:
                self._hosted.add(tool.type)
            else:
                yield Entry(tool)

    def _narrow(self, choice: AllowedTools | NamedChoice) -> str:
        """Applies a choice that names tools, and returns whether a call is then "auto" or "required"."""
        is_list = isinstance(choice, AllowedTools)
        mode = choice.mode if isinstance(choice, AllowedTools) else "required"
        wanted = choice.tools if isinstance(choice, AllowedTools) else [choice]
        by_label: dict[_Label, list[str]] = {}
        for name, entry in self._entries.items():
            for label in entry.labels():
                by_label.setdefault(label, []).append(name)
        chosen: set[str] = set()
        for kind, space, own_name in {(named.type, named.namespace, named.name) for named in wanted}:
            if names := by_label.get((kind, space, own_name)):
                # A bare name means the tool outside of any namespace, if there is one.
                chosen.update([name for name in names if not self._entries[name].namespace] or names)
            elif kind in ("function", "custom", "namespace") and not own_name:
                raise RequestError(f'a tool_choice of type {kind} needs its "name" beside "type"')
            elif not (kind.startswith(HOSTED_TYPES) or kind in self._hosted):
                raise RequestError(
                    f"tool_choice asks for {brief(own_name or kind)}, which is not in tools; add it there"
                )
        if mode == "required" and wanted and not chosen:
            raise hosted_tools.forced(wanted[0].type)
        if is_list or len(chosen) > 1:
            self._shown = [name for name in self._entries if name in chosen]
        else:
            (self.forced,) = chosen
            self._shown += [self.forced] * (self.forced not in self._shown)
        return mode

    def _functions(self) -> Iterator[Json]:
        """Yields the shown tools as functions. The first tool of a namespace carries its description."""
        described: set[str] = set()
        for name in self._shown:
            tool, space = self._entries[name]
            function = {"name": name, **tool.function()}
            if space:
                about = f": {space.description}" if space.description and space.name not in described else ""
                function["description"] = f"[{space.name}{about}] {function['description'] or ''}".rstrip()
                described.add(space.name)
            yield function


def _distinct_names(keys: Sequence[_Key]) -> dict[_Key, str]:
    counts = Counter(name for _, _, name in keys)
    names: dict[_Key, str] = {}
    taken: Counter[str] = Counter()
    for key in sorted(keys, key=lambda key: key[1] is not None):  # A tool without a namespace chooses first.
        _, space, name = key
        if space and counts[name] > 1:
            name = f"{space.removesuffix('__')}__{name}"
        while taken[name]:
            taken[name] += 1
            name = f"{name}_{taken[name]}"
        taken[name] = 1
        names[key] = name
    return names
