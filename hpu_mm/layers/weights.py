"""This module loads weights under tensor parallelism.

Layers ask for tensors one at a time, and each rank reads only its shard.
"""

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
    """A `Split` is a tensor axis that tensor parallelism shards in whole units, such as attention heads.

    The axis has `units` units of `width` elements each. If the units do not divide evenly, the last shards
    are padded with zeros. With fewer units than ranks, neighbouring ranks hold copies of the same unit.
    """

    units: int
    width: int = 1

    def units_each(self, ranks: int) -> int:
        return -(-self.units // ranks)

    def share(self, rank: int, ranks: int) -> range:
        """Returns the indices along the axis that `rank` holds. Indices past the axis's end are padding."""
        each = self.units_each(ranks)
        first = rank * each if self.units >= ranks else rank * self.units // ranks
        return range(first * self.width, (first + each) * self.width)

    def __int__(self) -> int:
        return self.units * self.width


# This type describes one axis of a tensor. An int is not sharded, and a tuple stands for several matrices
# that the checkpoint stacks in one tensor.
Axis = int | Split | tuple[Split, ...]


def full_shape(axes: Sequence[Axis]) -> Shape:
    """Returns the shape of the unsharded tensor that has these axes."""
    return tuple(sum(map(int, axis)) if isinstance(axis, tuple) else int(axis) for axis in axes)


def read_shard(read: Callable[[tuple[slice, ...]], Tensor], axes: Sequence[Axis], group: Group) -> Tensor:
    """Returns this rank's shard of a tensor, padded with zeros.

    `read` returns any slice of the whole tensor. At most one of `axes` may be split.
    """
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
    """`Weights` reads the checkpoint's tensors under one name prefix, and loads them onto a back end."""

    source: TensorSource
    backend: Backend
    # This function tells by a matrix's name whether to quantize it to FP8 while loading.
    quantizes: Callable[[str], bool] = lambda name: False
    prefix: str = ""
    is_whole: bool = False  # If this is true, every rank reads these tensors whole, whatever their axes say.
    # Layers add themselves to this list as they are built, and every view that `at` returns shares it.
    built_layers: list[object] = field(default_factory=list)
    # A pooling model needs the logits of only these tokens. With None, the whole LM head is loaded.
    label_ids: tuple[int, ...] | None = None

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    def at(self, *names: str) -> "Weights":
        """Returns a `Weights` for a submodule: the first of `names` in the checkpoint, or else `names[0]`.

        Several names are accepted because releases of transformers name the same module differently.
        """
        prefixes = [f"{self.prefix}{name}." for name in names]
        return replace(self, prefix=next(filter(self.source.has_prefix, prefixes), prefixes[0]))

    def is_untied_from(self, embedding: "Weights") -> bool:
        """Tells whether the checkpoint stores an LM head here that differs from `embedding`.

        A fine-tune may have trained a separate head, and left `tie_word_embeddings` set in its config.
        """
        return self.source.differs(f"{self.prefix}weight", f"{embedding.prefix}weight")

    def axis(self, axis: Axis) -> Axis:
        """Returns the axis as this view reads it, which is a plain length if the tensors are whole."""
        return full_shape([axis])[0] if self.is_whole else axis

    def units_per_rank(self, split: Split) -> int:
        return split.units if self.is_whole else split.units_each(self.backend.group.size)

    def read(self, name: str, *axes: Axis) -> Tensor:
        """Returns this rank's shard of the tensor `name` on the host, in the dtype that the source gives.

        `axes` give the whole tensor's shape, and a checkpoint that lacks such a tensor raises `ModelError`.
        The tensor is recorded as read, for the check that no weight was left out.
        """
        name = self.prefix + name
        axes = tuple(map(self.axis, axes))
        tensor = read_shard(partial(self.source.read, name, full_shape(axes)), axes, self.backend.group)
        self.source.elements_read[name] = tensor.numel()
        return tensor

    def load(self, name: str, *axes: Axis) -> Tensor:
        """Returns this rank's shard of the tensor `name` on the device, in the activations' dtype."""
        return self.backend.place(self.read(name, *axes))

    def gate(self, name: str) -> Tensor:
        """Loads a scalar gate, and returns its tanh on the device."""
        return self.backend.place(self.read(name, 1).float().tanh())
