"""Several LoRA adapters in one batch, in fixed shapes.

Each linear map holds every slot's pair of matrices, side by side and padded to the largest rank. Every token
goes through all of them, and a mask keeps its own slot: y += where(mask, x A, 0) B. So there is no gather
and no bucket axis, and an adapter is loaded by a copy in place, which leaves the graphs valid.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.layers.weights import Axis, read_shard

AdapterMask = Tensor | None  # [tokens or 1, slots]: true at a token's own slot. None if LoRA is off.
Factors = tuple[Tensor, Tensor]  # A as [rank, inputs], and B as [outputs, rank] with the scaling in it


class Part(NamedTuple):
    """One of the checkpoint's modules, within a merged linear map."""

    name: str
    outputs: Axis
    inputs: Axis
    column_order: Tensor | None = None  # for each of our inputs, the checkpoint's


class LoraSlots:
    """Of one linear map. The B of merged parts is block-diagonal, so that they share two products too."""

    def __init__(
        self, backend: Backend, parts: Sequence[Part], shape: Sequence[int], slots: int, rank: int
    ) -> None:
        self._backend = backend
        self._parts = parts
        self._rank = rank
        outputs, inputs = shape
        self._a = backend.zeros(slots, len(parts) * rank, inputs, dtype=backend.activation_dtype)
        self._b = backend.zeros(slots, len(parts) * rank, outputs, dtype=backend.activation_dtype)
        self._store = backend.region(_store)
        self.nbytes = self._a.nbytes + self._b.nbytes

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        low_rank = (x @ self._a.flatten(0, 1).T).unflatten(-1, self._a.shape[:2])
        own = torch.where(mask[:, :, None], low_rank, 0.0)  # a product would let another's overflow in
        return own.flatten(-2) @ self._b.flatten(0, 1)

    def load(self, index: Tensor, factors: Sequence[Factors | None]) -> None:
        """`factors` are whole, by part. `index` has the slot, on the device."""
        group = self._backend.group
        a, b = (torch.zeros(x.shape[1:], dtype=x.dtype) for x in (self._a, self._b))
        column = 0
        for number, (part, pair) in enumerate(zip(self._parts, factors, strict=True)):
            width = _own_length(part.outputs, group.size)
            if pair:
                rank = len(pair[0])
                rows = slice(number * self._rank, number * self._rank + rank)
                own_a = read_shard(pair[0].__getitem__, (rank, part.inputs), group)
                a[rows] = own_a if part.column_order is None else own_a[:, part.column_order]
                b[rows, column : column + width] = read_shard(
                    pair[1].__getitem__, (part.outputs, rank), group
                ).T
            column += width
        self._store(self._a, self._b, index, self._backend.upload(a[None]), self._backend.upload(b[None]))


class Adapters:
    """The slots of a whole model. They count from 1, and 0 is the base model."""

    def __init__(
        self, backend: Backend, count: int, by_map: Sequence[tuple[LoraSlots, Sequence[str]]]
    ) -> None:
        """`by_map` has the names under which an adapter lists each map's parts."""
        self._backend = backend
        self._by_map = by_map
        self._numbers = backend.place(torch.arange(1, 1 + count), torch.int64)
        self.nbytes = sum(slots.nbytes for slots, _ in by_map)

    def mask(self, slots: Tensor) -> Tensor:
        return slots[:, None] == self._numbers

    def load(self, slot: int, factors: Mapping[str, Factors]) -> None:
        index = self._backend.upload(torch.tensor([slot - 1]))
        for slots, names in self._by_map:
            slots.load(index, [factors.get(name) for name in names])


def _own_length(axis: Axis, ranks: int) -> int:
    if isinstance(axis, int):
        return axis
    return sum(len(split.share(0, ranks)) for split in (axis if isinstance(axis, tuple) else (axis,)))


def _store(a: Tensor, b: Tensor, index: Tensor, new_a: Tensor, new_b: Tensor) -> None:
    a.index_copy_(0, index, new_a)
    b.index_copy_(0, index, new_b)
