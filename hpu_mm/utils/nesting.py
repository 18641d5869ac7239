"""Walks nested dicts and lists without recursion, so that deep input cannot overflow the stack."""

from collections.abc import Iterable, Iterator
from typing import Any

_CONTAINERS = (dict, list, tuple)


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
