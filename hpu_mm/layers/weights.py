"""Reads a checkpoint's tensors one at a time, as the layers ask for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.errors import ModelError


class TensorFiles:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._read: set[str] = set()
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 - it is not a dict
                    self._paths[name] = path
                    self._shapes[name] = tuple(file.get_slice(name).get_shape())

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self._shapes.values()))

    @property
    def parameters_read(self) -> int:
        return sum(math.prod(self._shapes[name]) for name in self._read)

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._shapes)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._shapes:
            raise ModelError(f"the checkpoint has no tensor {name}; check that it matches its config.json")
        if self._shapes[name] != shape:
            raise ModelError(
                f"tensor {name} is {list(self._shapes[name])}, but config.json implies {list(shape)}; "
                "check that the two belong together"
            )
        self._read.add(name)
        with _open(self._paths[name]) as file:  # an open file would keep all that was read resident
            return file.get_tensor(name)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is not a whole safetensors file ({error}); download it again") from error


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix, and the back end that they go to."""

    files: TensorFiles
    backend: Backend
    prefix: str = ""

    def at(self, *names: str) -> "Weights":
        """Under the first of `names` that the checkpoint has: releases of transformers differ in them."""
        prefixes = [f"{self.prefix}{name}." for name in names]
        return replace(self, prefix=next(filter(self.files.has_prefix, prefixes), prefixes[0]))

    def read(self, name: str, *shape: int) -> Tensor:
        """On the host, as stored."""
        return self.files.read(self.prefix + name, shape)

    def load(self, name: str, *shape: int) -> Tensor:
        return self.backend.place(self.read(name, *shape))

    def gate(self, name: str) -> Tensor:
        return self.backend.place(self.read(name, 1).float().tanh())
