"""This module implements multi-LoRA serving, which runs several adapters in one batch in fixed shapes.

Each linear layer holds the A and B matrices of every adapter slot side by side, padded to `max_lora_rank`.
Every token is multiplied by all of them, and a mask keeps only the token's slot: y += where(mask, x A, 0) B.
So LoRA needs no gather and no bucket axis. Loading an adapter is a copy in place, which leaves the captured
graphs valid.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.layers.weights import Axis, read_shard

# An adapter mask is a boolean [tokens or 1, slots] that is true at each token's adapter slot, or None if LoRA
# is off.
AdapterMask = Tensor | None
# These are one module's LoRA matrices: A as [rank, inputs], and B as [outputs, rank] with the scaling folded
# in.
Factors = tuple[Tensor, Tensor]


class Part(NamedTuple):
    """A part is one of the checkpoint's modules within a fused linear layer, such as `q_proj` within QKV."""

    name: str
    outputs: Axis
    inputs: Axis
    # This gives the checkpoint's column for each input of the layer, if their orders differ.
    column_order: Tensor | None = None


class LoraSlots:
    """`LoraSlots` stores one linear layer's LoRA matrices for all adapter slots, and computes their update.

    In a fused layer B is block-diagonal, so all the fused modules share the same two matmuls.
    """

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
        """Returns the LoRA update to the layer's output, with each token's adapter chosen by `mask`."""
        low_rank = (x @ self._a.flatten(0, 1).T).unflatten(-1, self._a.shape[:2])
        # Multiplying by the mask would turn an overflow in another slot into NaN, so `where` selects.
        selected = torch.where(mask[:, :, None], low_rank, 0.0)
        return selected.flatten(-2) @ self._b.flatten(0, 1)

    def load(self, index: Tensor, factors: Sequence[Factors | None]) -> None:
        """Overwrites one slot with this tensor-parallel rank's shard of an adapter's matrices.

        `index` is a device tensor that holds the slot's index, counted from 0. `factors` has the unsharded A
        and B of each fused module, or None for a module that the adapter leaves alone.
        """
        group = self._backend.group
        a, b = (torch.zeros(x.shape[1:], dtype=x.dtype) for x in (self._a, self._b))
        column = 0
        for number, (part, pair) in enumerate(zip(self._parts, factors, strict=True)):
            width = _shard_length(part.outputs, group.size)
            if pair:
                rank = len(pair[0])
                rows = slice(number * self._rank, number * self._rank + rank)
                a_shard = read_shard(pair[0].__getitem__, (rank, part.inputs), group)
                a[rows] = a_shard if part.column_order is None else a_shard[:, part.column_order]
                b[rows, column : column + width] = read_shard(
                    pair[1].__getitem__, (part.outputs, rank), group
                ).T
            column += width
        self._store(self._a, self._b, index, self._backend.upload(a[None]), self._backend.upload(b[None]))


class Adapters:
    """`Adapters` manages the LoRA slots of all layers of a model.

    Slots are numbered from 1, and 0 stands for the base model.
    """

    def __init__(
        self, backend: Backend, count: int, by_layer: Sequence[tuple[LoraSlots, Sequence[str]]]
    ) -> None:
        """Sets up `count` adapter slots across the model's linear layers.

        `by_layer` pairs each layer's `LoraSlots` with the names under which adapters store its fused modules.
        """
        self._backend = backend
        self._by_layer = by_layer
        self._numbers = backend.place(torch.arange(1, 1 + count), torch.int64)
        self.nbytes = sum(slots.nbytes for slots, _ in by_layer)

    def mask(self, slots: Tensor) -> Tensor:
        """Returns the `AdapterMask` for tokens that use the given slot numbers."""
        return slots[:, None] == self._numbers

    def load(self, slot: int, factors: Mapping[str, Factors]) -> None:
        """Loads an adapter's matrices, given by module name, into `slot` of every layer."""
        index = self._backend.upload(torch.tensor([slot - 1]))
        for slots, names in self._by_layer:
            slots.load(index, [factors.get(name) for name in names])


def _shard_length(axis: Axis, ranks: int) -> int:
    """Returns the length of one rank's shard of `axis`, including padding."""
    if isinstance(axis, int):
        return axis
    return sum(len(split.share(0, ranks)) for split in (axis if isinstance(axis, tuple) else (axis,)))


def _store(a: Tensor, b: Tensor, index: Tensor, new_a: Tensor, new_b: Tensor) -> None:
    a.index_copy_(0, index, new_a)
    b.index_copy_(0, index, new_b)
