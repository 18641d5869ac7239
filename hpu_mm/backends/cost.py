"""This module counts what a computation costs a card: its FLOPs, its memory traffic and its launches.

Only a card's compiler knows which temporaries stay on the chip, so the traffic is counted at both ends:

- The *streamed* bytes are the reads and writes of weights, caches and other resident tensors. They are the
  whole traffic if every temporary stays on the chip.
- The *copied* bytes add the large temporaries. Chains of element-wise operators are fused, but a tensor of
  more than `ON_CHIP_BYTES` that a matmul, gather, reduction or fused kernel takes or makes passes through
  memory. The inside of a fused kernel is free.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ON_CHIP_BYTES = 24 * 2**20  # This is half of a Gaudi 2's SRAM.

_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# A card takes these whole, and needs none of the copies with which torch would fold their batch axes.
_WHOLE_MATMULS = {_aten.linear, _aten.matmul}
# This maps each matmul to the index of its left operand.
_MATMULS = dict.fromkeys((*_WHOLE_MATMULS, _aten.mm, _aten.bmm), 0) | {_aten.addmm: 1, _aten.baddbmm: 1}
_GATHERS = {_aten.index_select, _aten.gather, _aten.index, _aten.embedding}
_SCATTERS = {_aten.index_copy_, _aten.index_reduce_, _aten.index_put_, _aten.index_add_, _aten.scatter_add_}
_REDUCTIONS = {
    *(_aten.sum, _aten.mean, _aten.amax, _aten.amin, _aten.argmax, _aten.cumsum, _aten.topk),
    *(_aten._softmax, _aten._log_softmax, _aten.native_layer_norm, _aten.scatter),
}


class Rates(NamedTuple):
    """`Rates` holds a device's compute rate and memory bandwidth."""

    flops_per_second: float
    bytes_per_second: float


@dataclass
class Cost:
    """A `Cost` counts a computation's FLOPs, bytes, launches and collectives, whatever the device."""

    flops: int = 0
    fp8_flops: int = 0  # This is the part of `flops` that is done in FP8.
    streamed_bytes: int = 0
    cache_bytes: int = 0  # This is the part of `streamed_bytes` that goes to or from attention's caches.
    temporary_bytes: int = 0  # This is the traffic of the temporaries that are too large for the chip.
    largest_temporary: int = 0
    launches: int = 0  # Each region is one launch, even inside a graph.
    collectives: int = 0
    exchanged_bytes: int = 0  # The collectives move this many bytes between ranks.

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        total = cls()
        for cost in costs:
            total.add(cost)
        return total

    @property
    def copied_bytes(self) -> int:
        return self.streamed_bytes + self.temporary_bytes

    def add(self, other: "Cost") -> None:
        largest = max(self.largest_temporary, other.largest_temporary)
        totals = vars(self)
        for name, value in vars(other).items():
            totals[name] += value
        self.largest_temporary = largest

    def floor_seconds(self, rates: Rates) -> float:
        """Returns the roofline time: the longer of the compute time and the memory time at these rates."""
        return max(self.flops / rates.flops_per_second, self.streamed_bytes / rates.bytes_per_second)


class _Storage:
    """A `_Storage` is what the counter knows about the memory behind a tensor and all its views."""

    is_resident = False
    is_cache = False
    # An element-wise result is not computed until a kernel takes it. Until then, this holds the reads that
    # the fused chain will make.
    pending_reads: "_Reads | None" = None


_Reads = dict[tuple[_Storage, int], int]  # This maps a storage and an offset to the bytes read from there.


def _storage(tensor: Tensor) -> _Storage:
    return vars(tensor.untyped_storage()).setdefault("for_costs", _Storage())


def mark_resident(tensor: Tensor) -> Tensor:
    """Marks and returns `tensor` as one that lives in the card's memory, such as a weight or a cache."""
    _storage(tensor).is_resident = True
    return tensor


def mark_cache(tensor: Tensor) -> None:
    """Marks a resident tensor as one of attention's caches, whose traffic `Cost.cache_bytes` counts."""
    _storage(tensor).is_cache = True


class CostCounter(TorchDispatchMode):
    """This dispatch mode counts the cost of operators on meta tensors, by the function that calls them.

    A stand-in for a fused kernel reports its own work, with `kernel`, `elementwise` or `add`.
    """

    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        """`run` computes an operator's result from the operator, its arguments and its keyword arguments."""
        super().__init__()
        self._run = run
        self._costs: dict[str, Cost] | None = None

    @property
    def is_counting(self) -> bool:
        return self._costs is not None

    @contextmanager
    def apart(self) -> Iterator[Mapping[str, Cost]]:
        """Yields the costs of the `with` block by function, and keeps them out of any enclosing count."""
        outer, self._costs = self._costs, defaultdict(Cost)
        try:
            yield self._costs
        finally:
            self._costs = outer

    def merge(self, costs: Mapping[str, Cost]) -> None:
        """Adds costs that were counted `apart` to the current count."""
        assert self._costs is not None
        for caller, cost in costs.items():
            self._costs[caller].add(cost)

    def add(self, cost: Cost) -> None:
        if self._costs is not None:
            self._costs[_caller()].add(cost)

    def kernel(self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], work: Cost) -> None:
        """Counts `work`, and the traffic of a kernel that fuses with no operator before or after it."""
        if self.is_counting:
            tensors = [x for x in inputs if x is not None]
            self.materialize(tensors)
            self.add(Cost.total([work, _reading(_reads(tensors)), *(_writing(_size(x)) for x in outputs)]))

    def elementwise(self, inputs: Sequence[Tensor], output: Tensor) -> Tensor:
        """Returns `output`, as the end of a fused chain that costs nothing until a kernel takes it."""
        if self.is_counting:
            _storage(output).pending_reads = _reads(inputs)
        return output

    def materialize(self, tensors: Iterable[Tensor]) -> None:
        """Counts the fused chain that each tensor ends, if it ends one: the chain's reads, and one write."""
        for tensor in tensors:
            storage = _storage(tensor)
            if (reads := storage.pending_reads) is not None:
                storage.pending_reads = None
                self.add(Cost.total([_reading(reads), _writing(tensor.untyped_storage().nbytes())]))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = operator.overloadpacket
        if kind not in _WHOLE_MATMULS and operator.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:
                return operator.decompose(*args, **(kwargs or {}))
        result = self._run(operator, args, kwargs or {})
        is_free = operator.is_view or kind is _aten._unsafe_view or "empty" in operator.name()
        if not is_free and (outputs := _meta_tensors(result)):
            # An operator such as `new_zeros` takes only the dtype and the device of its argument.
            self._count(
                kind, [] if operator.name().startswith("aten::new_") else _meta_tensors(args), outputs
            )
        return result

    def _count(self, kind: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if kind in _MATMULS:
            depth = inputs[_MATMULS[kind]].shape[-1]
            self.kernel(inputs, outputs, Cost(flops=2 * outputs[0].numel() * depth))
        elif kind in _GATHERS:
            source = _storage(inputs[0])
            self.kernel(inputs[1:], outputs, _streaming(source, _size(outputs[0]) * source.is_resident))
        elif kind in _SCATTERS:
            self.kernel(inputs[1:], [], _streaming(_storage(inputs[0]), _size(inputs[-1])))
        elif kind in _REDUCTIONS:  # A reduction fuses with the element-wise chain before it.
            self.add(Cost.total([_reading(_reads(inputs)), *(_writing(_size(x)) for x in outputs)]))
        elif (target := _storage(outputs[0])).is_resident:  # The operator writes in place, as `copy_` does.
            self.kernel(inputs[1:], [], _streaming(target, _size(outputs[0])))
        else:
            self.elementwise(inputs, outputs[0])


def _meta_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta]


def _size(tensor: Tensor) -> int:
    """Returns the bytes of `tensor` without its broadcast axes."""
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else min(length, 1)
    return size


def _reads(tensors: Iterable[Tensor]) -> _Reads:
    """Returns what a fused operator reads to get `tensors`, with each source once."""
    reads: _Reads = {}
    for tensor in tensors:
        storage = _storage(tensor)
        pending = storage.pending_reads
        reads |= {(storage, int(tensor.storage_offset())): _size(tensor)} if pending is None else pending
    return reads


def _reading(reads: _Reads) -> Cost:
    return Cost.total(
        _streaming(storage, size) if storage.is_resident else Cost(temporary_bytes=_off_chip(size))
        for (storage, _), size in reads.items()
    )


def _writing(size: int) -> Cost:
    return Cost(temporary_bytes=_off_chip(size), largest_temporary=size)


def _streaming(storage: _Storage, size: int) -> Cost:
    return Cost(streamed_bytes=size, cache_bytes=size * storage.is_cache)


def _off_chip(size: int) -> int:
    return size if size > ON_CHIP_BYTES else 0


def _caller() -> str:
    """Returns the engine's innermost function on the stack that is not the cost model's own, by name."""
    frame: Any = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("hpu_mm.") and module not in (__name__, "hpu_mm.backends.meta"):
            return f"{module.rpartition('.')[2]}.{frame.f_code.co_name}"
        frame = frame.f_back
    return "other"
