"""Reads the calls in an answer, in any of the forms that models write: they often miss their template's."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import regex

from hpu_mm.chat.tagged_arguments import read_tagged_arguments
from hpu_mm.chat.tool_formats import ToolCall

_TAGS = r"<tool_call>|<\|python_tag\|>|\[TOOL_CALLS\]|```\w{0,16}"
_KEYS = "name|type|function|arguments|parameters|id"
_CALL_START = regex.compile(
    rf"(?:(?:{_TAGS})\s{{0,32}}){{0,2}}(?:"
    rf"(?P<json>)(?:\[\s{{0,32}})?\{{{{1,2}}\s{{0,32}}[\"'](?:{_KEYS})[\"']\s{{0,32}}:"
    r"|<function=(?P<function>[\w.-]{1,128})>\s{0,32}(?=\{|</function>|<parameter=)"  # Llama 3.1's, Qwen3.5's
    r"|(?P<python>)\[\s{0,32}[\w.-]{1,128}\((?:\)|\s{0,32}\w{1,128}\s{0,2}=)"  # Llama 3.2's
    r")"
)
# Beside a structured output, only a whole answer that has a call's two keys is a call.
_WHOLE_CALL_START = regex.compile(
    rf"\s{{0,32}}(?:(?:{_TAGS})\s{{0,32}})?(?:\[\s{{0,32}})?"
    r'(?:\{"name": *"[^"]{1,128}", *"(?:arguments|parameters)": *\{|<function=)'
)
_CLOSERS = r"(?:[\s;,]|</tool_call>|</function>|<\|eo[mt]_id\|>)*"
_CALL_END = re.compile(_CLOSERS)
_FENCED_CALL_END = re.compile(rf"{_CLOSERS}(?:```(?!\w){_CLOSERS})?")
_STRINGS_AND_BRACKETS = re.compile(r""""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|[][{}]""", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}
_MAX_MISREADS = 32  # each may scan the rest of the answer
_UNREADABLE = (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError, SystemError)


@lru_cache(16)
def _with_bare_names(names: frozenset[str]) -> Any:
    """Mistral's form since 2025. Its tags are special tokens, which are usually skipped.

    So a name may stand right after text, and a call's id of nine characters right after the name.
    """
    offered = "|".join(map(regex.escape, sorted(names, key=len, reverse=True)))
    call_id = r"(?:(?:\[CALL_ID\])?[a-zA-Z0-9]{9})?"
    return regex.compile(
        rf"{_CALL_START.pattern}|(?:\[TOOL_CALLS\])?(?P<function>{offered}){call_id}(?:\[ARGS\])?(?=\{{)"
    )


class FoundCalls(NamedTuple):
    start: int
    end: int
    calls: list[ToolCall]


class CallReader:
    """Passes text on as it comes. From the start of what may be a call, it holds all back until the end."""

    def __init__(self, tools: Mapping[str, Any], bare_names: bool = False, only_whole: bool = False) -> None:
        """`tools` has the schema of each tool's arguments.

        With `only_whole`, calls count only if the answer starts with one.
        """
        self._start = _with_bare_names(frozenset(tools)) if bare_names and tools else _CALL_START
        self._tools = tools
        self._only_whole = only_whole
        self._spaces: list[str] = []  # which are dropped if a call follows
        self._held: list[str] = []
        self.held_chars = 0
        self._has_text = self._in_call = False

    def feed(self, text: str) -> str:
        self._held.append(text)
        self.held_chars += len(text)
        if self._in_call:
            return ""
        text = "".join(self._held)
        if self._only_whole:
            match = None if self._has_text else _WHOLE_CALL_START.match(text, partial=True)
        else:
            match = self._start.search(text) or self._start.search(text, partial=True)
        start = match.start() if match else len(text)
        self._in_call = match is not None and not match.partial
        self._held = [text[start:]]
        self.held_chars = len(text) - start
        certain = text[:start].rstrip()
        released = ""
        if certain:
            released = "".join(self._spaces) + certain
            self._spaces = []
            self._has_text = True
        self._spaces.append(text[len(certain) : start])
        return released

    def scan(self) -> tuple[list[FoundCalls], int]:
        """Returns the whole calls in the held text, and the index from which another may yet be completed."""
        text = "".join(self._held)
        found = []
        unsettled = len(text)
        position = misreads = fences = counted = 0
        while misreads < _MAX_MISREADS and (match := self._start.search(text, position)):
            calls, end = _read(text, match, self._tools)
            if calls and all(call.name in self._tools for call in calls):
                fences += text.count("```", counted, end)
                counted = end
                closers = _FENCED_CALL_END if fences % 2 else _CALL_END
                position = closers.match(text, end).end()  # type: ignore[union-attr]
                found.append(FoundCalls(match.start(), position, calls))
            else:
                unsettled = min(unsettled, match.start()) if end < 0 else unsettled
                position = max(end, match.end())
                misreads = misreads + 1
        begun = self._start.search(text, position, partial=True)
        return found, min(unsettled, begun.start()) if begun else unsettled

    def release(self) -> str:
        """Returns all that is held back as text, whatever calls it has."""
        return "".join([*self._spaces, *self._held])

    def finish(self, only_last: bool = False) -> tuple[str, list[ToolCall]]:
        """Returns the rest of the text, and the calls.

        What is not a whole call to one of the tools stays text. With `only_last`, so does
        every call that has text after it.
        """
        text = "".join(self._held)
        found, _ = self.scan()
        starts = [*(own.start for own in found), len(text)]
        between = [
            text[end:start] for end, start in zip([0, *(own.end for own in found)], starts, strict=True)
        ]
        if only_last:
            first = max((index for index, gap in enumerate(between) if gap.strip()), default=0)
            found, between = found[first:], [text[: starts[first]]]
        if not found:
            return self.release(), []
        rest = "\n".join(filter(None, map(str.strip, between)))
        gap = "".join(self._spaces) if between[0].strip() else "\n"  # where no call was cut out, as it was
        return gap * bool(rest and self._has_text) + rest, [call for own in found for call in own.calls]


def _read(text: str, match: Any, tools: Mapping[str, Any]) -> tuple[list[ToolCall], int]:
    """Returns the calls that start there, if any, and where they end, or -1 if they have no end yet."""
    start = match.end() if match["function"] else max(match.start("json"), match.start("python"))
    if text.startswith("<parameter=", start):
        arguments, end = read_tagged_arguments(text, start, tools.get(match["function"]))
        return ([], -1) if arguments is None else ([ToolCall(match["function"], arguments)], end)
    if text.startswith("</function>", start):
        return [_call(match["function"], None)], start
    depth = 0
    for token in _STRINGS_AND_BRACKETS.finditer(text, start):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if not depth:
            source = text[start : token.end()]
            with suppress(*_UNREADABLE):
                if match["function"]:
                    return [_call(match["function"], _value(source))], token.end()
                return (_json_calls if match["python"] is None else _python_calls)(source), token.end()
            return [], token.end()
    return [], -1


def _json_calls(source: str) -> list[ToolCall]:
    value = _value(source[1:-1] if source.startswith("{{") else source)
    calls = []
    for entry in value if isinstance(value, list) else [value]:
        if not isinstance(entry, dict):
            return []
        entry = entry["function"] if isinstance(entry.get("function"), dict) else entry
        name = entry.get("name", entry.get("function"))
        key = next((key for key in ("arguments", "parameters", "args") if key in entry), None)
        if key is None and entry.keys() - {"name", "function", "type", "id"}:  # data that has a name
            return []
        if "description" in entry:  # the tool's own definition, quoted
            return []
        calls.append(_call(name, entry.get(key)))
    return calls


def _python_calls(source: str) -> list[ToolCall]:
    calls = []
    for node in getattr(ast.parse(source, mode="eval").body, "elts", ()):
        if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
            return []
        name = ast.unparse(node.func).replace(" ", "")
        calls.append(_call(name, {keyword.arg: _literal(keyword.value) for keyword in node.keywords}))
    return calls


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = _value(arguments) if arguments.strip() else None
    if not (isinstance(name, str) and isinstance(arguments, dict | None)):
        raise TypeError
    json.dumps(arguments, allow_nan=False)  # it must be JSON for the client
    return ToolCall(name, arguments or {})


def _value(source: str) -> Any:
    """JSON, or else a Python literal."""
    with suppress(ValueError):
        return json.loads(source, strict=False)
    return _literal(ast.parse(source.strip(), mode="eval").body)


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_WithJsonWords().visit(node))


class _WithJsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id])
