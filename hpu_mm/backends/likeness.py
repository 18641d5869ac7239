"""This module compares objects by structure, so that the cost model runs only one of several like layers."""

from collections.abc import Hashable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor


class Likeness:
    """`Likeness` computes a hashable key for an object's structure.

    Two objects get equal keys if they differ only in their tensors' values and in their strings.
    """

    def __init__(self) -> None:
        # This maps the id of each object that was seen to its key. The object is kept too, so that its id is
        # not reused.
        self._known: dict[int, tuple[Any, Hashable]] = {}
        self._numbers: dict[Hashable, int] = {}

    def of(self, value: Any) -> Hashable:
        """Returns a hashable key for the structure of `value`.

        Each object's attributes are examined only once.
        """
        if isinstance(value, Tensor):
            return value.shape, value.dtype
        if isinstance(value, list | tuple):
            return tuple(map(self.of, value))
        if isinstance(value, dict):
            return tuple(map(self.of, value.values()))
        if isinstance(value, MethodType):
            return value.__func__, self.of(value.__self__)
        if isinstance(value, FunctionType):
            return value.__code__, self._inside(
                value, [cell.cell_contents for cell in value.__closure__ or ()]
            )
        if isinstance(value, str):
            return str
        if hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
            return id(type(value)), self._inside(value, vars(value))
        return value if isinstance(value, Hashable) else id(value)

    def _inside(self, owner: Any, content: Any) -> Hashable:
        """Returns a number that identifies the structure of `content`, and caches it for `owner`."""
        if id(owner) not in self._known:
            # This placeholder ends the recursion if the object refers to itself.
            self._known[id(owner)] = owner, None
            self._known[id(owner)] = owner, self._numbers.setdefault(self.of(content), len(self._numbers))
        return self._known[id(owner)][1]
