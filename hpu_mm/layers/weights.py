"""Reads a checkpoint's tensors one at a time, as the layers ask for them, and of each only a rank's share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.backends.group import Group
from hpu_mm.loading.tensor_sources import Shape, TensorSource


@dataclass(frozen=True)
class Split:
    """An axis that ranks divide in whole units, such as heads. The last share is padded with zeros.

    With fewer units than ranks, neighbouring ranks hold copies of one.
    """

    units: int
    width: int = 1

    def units_each(self, ranks: int) -> int:
        return -(-self.units // ranks)

    def share(self, rank: int, ranks: int) -> range:
        each = self.units_each(ranks)
        first = rank * each if self.units >= ranks else rank * self.units // ranks
        return range(first * self.width, (first + each) * self.width)

    def __int__(self) -> int:
        return self.units * self.width


Axis = int | Split | tuple[Split, ...]  # a tuple where a checkpoint stacks several matrices in one


def full_shape(axes: Sequence[Axis]) -> Shape:
    return tuple(sum(map(int, axis)) if isinstance(axis, tuple) else int(axis) for axis in axes)


def read_shard(read: Callable[[tuple[slice, ...]], Tensor], axes: Sequence[Axis], group: Group) -> Tensor:
    """`read` gives any part of the whole tensor. At most one axis is split."""
    for dim, axis in enumerate(axes):
        if isinstance(axis, int) or group.size == 1:
            continue
        parts = []
        offset = 0
        for split in axis if isinstance(axis, tuple) else (axis,):
            share = split.share(group.rank, group.size)
            start, stop = (offset + min(edge, int(split)) for edge in (share.start, share.stop))
            stored = read((*[slice(None)] * dim, slice(start, stop)))
            padding = len(share) - (stop - start)
            parts += [stored, stored.new_zeros(*stored.shape[:dim], padding, *stored.shape[dim + 1 :])]
            offset += int(split)
        return torch.cat(parts, dim)
    return read(())


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix, and the back end that they go to."""

    source: TensorSource
    backend: Backend
    quantizes: Callable[[str], bool] = lambda name: False  # which matrices to round to FP8, by their name
    prefix: str = ""
    # Layers add themselves to this list as they are built, and every view that `at` returns shares it.
    built_layers: list[object] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    def at(self, *names: str) -> "Weights":
        """Under the first of `names` that the checkpoint has: releases of transformers differ in them."""
        prefixes = [f"{self.prefix}{name}." for name in names]
        return replace(self, prefix=next(filter(self.source.has_prefix, prefixes), prefixes[0]))

    def is_untied_from(self, embedding: "Weights") -> bool:
        """A fine-tune may have trained a head of its own, and left the config saying that it is tied."""
        return self.source.differs(f"{self.prefix}weight", f"{embedding.prefix}weight")

    def units_per_rank(self, split: Split) -> int:
        return split.units_each(self.backend.group.size)

    def read(self, name: str, *axes: Axis) -> Tensor:
        """On the host, in the stored dtype."""
        name = self.prefix + name
        tensor = read_shard(partial(self.source.read, name, full_shape(axes)), axes, self.backend.group)
        self.source.elements_read[name] = tensor.numel()
        return tensor

    def load(self, name: str, *axes: Axis) -> Tensor:
        return self.backend.place(self.read(name, *axes))

    def gate(self, name: str) -> Tensor:
        return self.backend.place(self.read(name, 1).float().tanh())
