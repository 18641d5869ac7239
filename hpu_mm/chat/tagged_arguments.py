"""This module parses the tool arguments of Qwen3-Coder and Qwen3.5: <parameter=name>value</parameter>.

Such a value has no quotes, so only the tool's schema tells whether 2 is a number or a string.
"""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_OPENING = re.compile(r"<parameter=([^<>\n]{1,128})>")
# Models sometimes leave the closing tag out, and start the next line with the next tag.
_CLOSING = re.compile(r"(?:</parameter>\s{0,32}|(?<=\n))(?=<parameter=[^<>\n]{1,128}>|</function>)")
_TYPES: dict[Any, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_SUBSCHEMAS = 256  # the most subschemas that are visited, because $ref may form a cycle


def read_tagged_arguments(text: str, start: int, schema: Any) -> tuple[dict[str, Any] | None, int]:
    """Parses the <parameter> tags from index `start`, and returns the arguments and their end index.

    The arguments are None if the call is incomplete. `schema` is the JSON schema of the tool's arguments.
    """
    parts = (part.get("properties") for part in _subschemas(schema, schema))
    properties = {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}
    arguments = {}
    position = start
    while opening := _OPENING.match(text, position):
        if not (closing := _CLOSING.search(text, opening.end())):
            return None, start
        name = opening[1].strip()
        written = text[opening.end() : closing.start()].removeprefix("\n").removesuffix("\n")
        arguments[name] = _typed(written, _allowed_types(properties.get(name), schema))
        position = closing.end()
    return arguments if text.startswith("</function>", position) else None, position


def _typed(written: str, allowed: set[str]) -> Any:
    """Converts an argument's text to a value of one of the `allowed` JSON types, or else returns the text.

    An empty `allowed` permits every type.
    """
    if allowed == {"string"}:
        return written
    for parse in (json.loads, lambda text: _WORDS[text.lower()], ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            value = json.loads(json.dumps(parse(written.strip()), allow_nan=False))
            if isinstance(value, float) and value.is_integer() and "number" not in allowed:
                value = int(value)
            return (
                value
                if not isinstance(value, str) and (not allowed or _TYPES[type(value)] & allowed)
                else written
            )
    return written


def _allowed_types(schema: Any, root: Any) -> set[str]:
    """Returns the names of the JSON types that a schema's `type`, `const` and `enum` keywords mention."""
    allowed: set[str] = set()
    for part in _subschemas(schema, root):
        named = part.get("type")
        allowed.update(
            name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)
        )
        values = [part["const"]] if "const" in part else part.get("enum")
        for value in values if isinstance(values, list) else ():
            allowed |= _TYPES.get(type(value), set())
    return allowed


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
            target = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target)
