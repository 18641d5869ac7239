"""This module reads and writes the tool arguments of Qwen3.5: <parameter=name>value</parameter>.

Such a value has no quotes, so only the tool's schema tells whether 2 is a number or a string.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from hpu_mm.utils.nesting import referenced

# A parameter's name of this form is read back unchanged. `str.strip` also removes \x1c to \x1f.
BARE_NAME = r"[^<>\s\x1c-\x1f]([^<>\n]{0,126}[^<>\s\x1c-\x1f])?"

_OPENING = re.compile(r"<parameter=([^<>\n]{1,128})>")
# Models sometimes leave the closing tag out, and start the next line with the next tag.
_CLOSING = re.compile(r"(?:</parameter>\s{0,32}|(?<=\n))(?=<parameter=[^<>\n]{1,128}>|</function>)")
JSON_TYPES: dict[Any, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_PARSERS: list[Callable[[str], Any]] = [json.loads, lambda word: _WORDS[word.lower()], ast.literal_eval]
_MAX_SUBSCHEMAS = 256  # the most subschemas that are visited, because $ref may form a cycle


def write_tagged(arguments: Mapping[str, Any]) -> str:
    """Returns a call's arguments as <parameter> tags, each of which ends its line."""
    return "".join(f"<parameter={name}>\n{_bare(value)}\n</parameter>\n" for name, value in arguments.items())


def is_bare_name(name: str) -> bool:
    return bool(re.fullmatch(BARE_NAME, name))


def _bare(value: Any) -> str:
    """Returns the text between a value's tags, which is a string itself, and JSON for any other value."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_tagged_arguments(text: str, start: int, schema: Any) -> tuple[dict[str, Any] | None, int]:
    """Parses the <parameter> tags from index `start`, and returns the arguments and their end index.

    The arguments are None if the call is incomplete. `schema` is the JSON schema of the tool's arguments.
    """
    arguments = {}
    position = start
    while opening := _OPENING.match(text, position):
        if not (closing := _CLOSING.search(text, opening.end())):
            return None, start
        name = opening[1].strip()
        written = text[opening.end() : closing.start()].removeprefix("\n").removesuffix("\n")
        arguments[name] = _typed(written, _schemas_of(name, schema))
        position = closing.end()
    return arguments if text.startswith("</function>", position) else None, position


def argument_types(name: str | None, schema: Any) -> set[str]:
    """Returns the JSON types that an argument's text is converted to. An empty set permits every type.

    A `name` of None stands for any argument that the schema does not list.
    """
    return _named_types(_schemas_of(name, schema))


def _typed(written: str, schemas: list[dict[str, Any]]) -> Any:
    """Converts an argument's text to a value of a type that its schemas name, or else returns the text."""
    allowed = _named_types(schemas)
    if allowed == {"string"} or any(written in _listed_values(schema) for schema in schemas):
        return written
    text = written.strip()
    # Python reads 1,2 and 0x10 as literals too, but where a string is allowed, such text is a string.
    is_python = "string" not in allowed or text.startswith(("[", "{"))
    for parse in _PARSERS if is_python else _PARSERS[:-1]:
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            value = json.loads(json.dumps(parse(text), allow_nan=False, ensure_ascii=False).encode())
            if isinstance(value, float) and value.is_integer() and "number" not in allowed:
                value = int(value)
            is_allowed = not allowed or JSON_TYPES[type(value)] & allowed
            return value if is_allowed and not isinstance(value, str) else written
    return written


def _schemas_of(name: str | None, root: Any) -> list[dict[str, Any]]:
    """Returns all the schemas that may describe one argument, in any alternative of the tool's schema."""
    objects = list(_subschemas(root, root))
    properties = (part.get("properties") for part in objects)
    own = [part[name] for part in properties if isinstance(part, dict) and name in part]
    return list(_subschemas({"anyOf": own or [part.get("additionalProperties") for part in objects]}, root))


def _named_types(schemas: list[dict[str, Any]]) -> set[str]:
    """Returns the names of the JSON types that the schemas' `type`, `const` and `enum` keywords mention."""
    allowed: set[str] = set()
    for schema in schemas:
        named = schema.get("type")
        allowed.update(
            name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)
        )
        for value in _listed_values(schema):
            allowed |= JSON_TYPES.get(type(value), set())
    return allowed


def _listed_values(schema: Mapping[str, Any]) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _subschemas(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """Yields a JSON schema and the schemas that it reaches through $ref, anyOf, oneOf and allOf.

    The walk stops after a fixed number of schemas, because $ref may form a cycle.
    """
    pending = [schema]
    for _ in range(_MAX_SUBSCHEMAS):
        if not pending:
            return
        if not isinstance(part := pending.pop(), dict):
            continue
        yield part
        for key in ("anyOf", "oneOf", "allOf"):
            pending += part[key][:_MAX_SUBSCHEMAS] if isinstance(part.get(key), list) else ()
        if isinstance(reference := part.get("$ref"), str):
            pending.append(referenced(reference, root))
