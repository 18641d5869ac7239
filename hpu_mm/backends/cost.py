"""This module counts a computation's roofline cost.

That cost is the FLOPs of the matmuls, and the bytes of weights and caches that are read or written.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_MATMULS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)
_GATHERS = (_aten.index_select, _aten.embedding, _aten.index, _aten.gather)
_SCATTERS = (_aten.index_copy_, _aten.index_put_, _aten.index_add_, _aten.scatter_add_)


class Rates(NamedTuple):
    """`Rates` holds a device's compute rate and memory bandwidth."""

    flops_per_second: float
    bytes_per_second: float


@dataclass
class Cost:
    """A `Cost` counts a computation's FLOPs, bytes, graph launches and collectives, whatever the device."""

    flops: int = 0
    # This counts the bytes of weights and caches that are read or written. Activations are left out, because
    # a perfect compiler would keep them on the chip.
    bytes: int = 0
    fp8_flops: int = 0  # This is the part of `flops` that is done in FP8.
    launches: int = 0
    collectives: int = 0
    exchanged_bytes: int = 0  # The collectives move this many bytes between ranks.

    def add(self, other: "Cost") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def floor_seconds(self, rates: Rates) -> float:
        """Returns the roofline time: the longer of the compute time and the memory time at these rates."""
        return max(self.flops / rates.flops_per_second, self.bytes / rates.bytes_per_second)

    def add_operator(self, operator: Any, args: Any, result: Any) -> None:
        """Adds the FLOPs and the memory traffic of one ATen operator call."""
        kind = operator.overloadpacket
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if kind in _MATMULS:
            self.flops += 2 * result.numel() * tensors[-2].shape[-1]
        if kind in _GATHERS or kind in _SCATTERS:
            moved = result if kind in _GATHERS else tensors[-1]
            self.bytes += moved.nbytes if is_resident(tensors[0]) else 0
        elif not operator.is_view and not operator.name().startswith("aten::new_"):
            self.bytes += sum(tensor.nbytes for tensor in tensors if is_resident(tensor))


def mark_resident(tensor: Tensor) -> Tensor:
    """Marks and returns `tensor` as a weight or a cache, whose accesses count as memory traffic."""
    tensor.untyped_storage().is_resident = True  # type: ignore[attr-defined]
    return tensor


def is_resident(tensor: Tensor) -> bool:
    """Tells whether `tensor` was marked as a weight or a cache, whose accesses count as memory traffic."""
    return hasattr(tensor.untyped_storage(), "is_resident")
