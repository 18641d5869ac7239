"""Walks nested dicts and lists without recursion, so that deep input cannot overflow the stack."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_CONTAINERS = (dict, list, tuple)
_MAX_INDEX_DIGITS = 20  # `int` raises for a text of thousands of digits.


def levels(values: Iterable[Any], leaf_types: tuple[type, ...] = ()) -> Iterator[list[Any]]:
    """Walks nested dicts, lists and tuples breadth first, and yields a list of what lies at each depth.

    The first list is `values`, and a dict contributes both its keys and its values. The walk does not enter
    an instance of `leaf_types`. Each level is built only when the caller asks for it.
    """
    level = list(values)
    while level:
        yield level
        level = [
            child
            for value in level
            if isinstance(value, _CONTAINERS) and not isinstance(value, leaf_types)
            for child in ((*value, *value.values()) if isinstance(value, dict) else value)
        ]


def nesting_depth(value: Any) -> int:
    """Returns how deeply dicts and lists are nested in `value`: 0 for a scalar, and 1 for a flat list."""
    return sum(any(isinstance(item, _CONTAINERS) for item in level) for level in levels([value]))


def referenced(reference: str, root: Any) -> Any:
    """Returns the part of the JSON schema `root` that a $ref points to, or None if there is no such part.

    The reference ends in a JSON pointer, such as #/$defs/a~1b/anyOf/0, and may be percent-encoded.
    """
    target = root
    for token in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            is_index = token.isdecimal() and len(token) < _MAX_INDEX_DIGITS and int(token) < len(target)
            target = target[int(token)] if is_index else None
        elif isinstance(target, Mapping):
            target = target.get(token.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target
