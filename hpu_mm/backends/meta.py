"""This module is the cost model of a card.

The real model code runs on meta tensors, and only memory and work are counted.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hpu_mm.backends.base import Backend, Function, Peak
from hpu_mm.backends.cost import Cost, CostCounter, mark_resident
from hpu_mm.backends.group import Group
from hpu_mm.backends.kernels import FP8, Experts, Kernels
from hpu_mm.backends.likeness import Likeness
from hpu_mm.backends.tensor_tracker import TensorTracker

_META = torch.device("meta")


class _FusedShapes(Kernels):
    """These stand-ins for Gaudi's fused kernels only allocate their results and count their work.

    A real fused kernel keeps its intermediate values in the card's shared workspace, so those are not
    counted.
    """

    def __init__(self, counter: CostCounter) -> None:
        self._counter = counter
        self.real_tokens: int | None = None  # If this is set, the step's other tokens are padding.

    def to_fp8(self, x: Tensor, scale: Tensor) -> Tensor:
        return self._counter.elementwise([x, scale], x.new_empty(x.shape, dtype=FP8))

    def from_fp8(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return self._counter.elementwise([codes, scale], codes.new_empty(codes.shape, dtype=dtype))

    def fp8_linear(
        self,
        x: Tensor,
        x_scale: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        y = x.new_empty((len(x), len(weight)), dtype=dtype)
        flops = 2 * len(x) * weight.numel()
        self._counter.kernel([x, weight, weight_scale], [y], Cost(flops, fp8_flops=flops))
        return y

    def fp8_matmul(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        y = a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=dtype)
        flops = 2 * y.numel() * a.shape[-1]
        self._counter.kernel([a, b], [y], Cost(flops, fp8_flops=flops))
        return y

    def mixture_of_experts(self, x: Tensor, routes: Tensor, shares: Tensor, experts: Experts) -> Tensor:
        """Counts the experts' expected FLOPs and weight reads, if each token picks its experts at random.

        The padding tokens are all alike, so together they pick as one token.
        """
        matrices = experts.gate_up[0], experts.down[0]
        tokens = len(x) if self.real_tokens is None else min(len(x), self.real_tokens + 1)
        picked = len(experts.down) * (1 - (1 - routes.shape[1] / experts.total) ** tokens)
        flops = 2 * routes.numel() * sum(map(torch.numel, matrices)) * len(experts.down) // experts.total
        work = Cost(
            flops,
            fp8_flops=flops if matrices[0].dtype is FP8 else 0,
            streamed_bytes=int(picked * sum(matrix.nbytes for matrix in matrices)),
        )
        y = x.new_empty(x.shape)
        self._counter.kernel([x], [y], work)
        return y

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._counter.elementwise([x, weight], x.reshape(-1, x.shape[-1]).new_empty(x.shape))

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self._counter.elementwise([x, cos, sin], x.new_empty(x.shape))

    def float32_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return (a @ b).float()

    def attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        causal: bool = False,
        float32_scores: bool = False,
    ) -> Tensor:
        y = query.new_empty(query.shape)
        flops = (2 if causal else 4) * query.numel() * keys.shape[2]
        self._counter.kernel([query, keys, values, mask], [y], Cost(flops))
        return y


class _CountedGroup(Group):
    """This tensor-parallel group acts as rank 0, and counts its collectives and their bytes."""

    def __init__(self, ranks: int, counter: CostCounter) -> None:
        super().__init__(0, ranks)
        self._counter = counter

    def all_reduce(self, x: Tensor) -> Tensor:
        self._count(x, 2 * x.nbytes)  # an all-reduce is a reduce-scatter and an all-gather
        return x

    def _gather(self, x: Tensor) -> Tensor:
        self._count(x, self.size * x.nbytes)
        return super()._gather(x)

    def _count(self, x: Tensor, size: int) -> None:
        if self.size > 1:
            self._counter.materialize([x])
            self._counter.add(Cost(collectives=1, exchanged_bytes=size))


class _ShapeTracker(TensorTracker):
    """This dispatch mode tracks the memory of meta tensors.

    The tracker caches the shape of each operator's result, because shape inference is slow and a model's
    layers repeat.
    """

    _known: dict[Hashable, Any] = {}  # noqa: RUF012 - all trackers share this cache

    def __init__(self) -> None:
        super().__init__(_META)

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if any(result.alias_info for result in operator._schema.returns) or operator is _UNSAFE_VIEW:
            return operator(*args, **kwargs)
        key = operator, _describe(args), _describe(list(kwargs.items()))
        if key in self._known:
            shape, strides, dtype = self._known[key]
            result = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
        else:
            result = operator(*args, **kwargs)
            if isinstance(result, Tensor) and result.is_meta:
                self._known[key] = result.shape, result.stride(), result.dtype
        return result


_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


def _describe(value: Any) -> Any:
    """Returns a hashable description of an operator's argument, with shapes in place of tensors."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else (type(value), value)


class MetaBackend(Backend):
    """This back end estimates a card's memory and work by running the model on tensors without data.

    With `graphs`, it models HPU graphs and errs on the side of more memory: a capture holds every layer's
    result until the capture ends, and a graph keeps its outputs allocated.
    """

    name = "an estimate"

    def __init__(self, dtype: str, memory: int, ranks: int, graphs: bool) -> None:
        self.device = _META
        self.dtype = getattr(torch, dtype)
        self._memory = memory
        self._graphs = graphs
        self._tracker = _ShapeTracker()
        self._counter = CostCounter(self._tracker.run)
        self.group = _CountedGroup(ranks, self._counter)
        self.kernels = self._fused = _FusedShapes(self._counter)
        self._likeness = Likeness()
        self._counted: dict[Hashable, tuple[Mapping[str, Cost], Any]] = {}
        self._captured: list[Any] | None = None

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._tracker.add(
            mark_resident(torch.empty(tensor.shape, dtype=dtype or self.dtype, device=_META))
        )

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._tracker.add(mark_resident(super().zeros(*shape, dtype=dtype)))

    def upload(self, array: NDArray[Any] | Tensor) -> Tensor:
        return self._tracker.add(super().upload(array))

    def download(self, tensor: Tensor) -> Tensor:
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def region(self, function: Function) -> Function:
        def launch(*args: Any) -> Any:
            result = function(*args)
            self._counter.materialize(x for x in tree_leaves(result) if isinstance(x, Tensor))
            self._counter.add(Cost(launches=1))
            return result

        def run(*args: Any) -> Any:
            if self._counter.is_counting:
                # Layers with the same structure and shapes cost the same, as they share a recipe on a card.
                return self._count_once(self._likeness.of((function, args)), launch, args)
            result = function(*args)
            if self._captured is not None:
                self._captured += tree_leaves(result)
            return result

        return cast(Function, run)

    def graph(self, function: Function) -> Function:
        kept: list[Any] = []
        key = object()  # A graph serves only one set of shapes, so it is counted once.

        def capture(*args: Any) -> Any:
            if not kept:
                self._captured = []
                kept.append(function(*args))
                self._captured = None
            return kept[0]

        def run(*args: Any) -> Any:
            if self._counter.is_counting:
                return self._count_once(key, function, args)
            return capture(*args) if self._graphs else function(*args)

        return cast(Function, run)

    def memory_budget(self, utilization: float) -> int:
        return int(utilization * self._memory)

    def memory_in_use(self) -> int:
        return self._tracker.live

    def watch_peak(self) -> AbstractContextManager[Peak]:
        return self._tracker.watch_peak()

    def count_costs(self, function: Callable[[], object], real_tokens: int | None) -> Mapping[str, Cost]:
        """Runs `function`, and returns its cost, split by the engine's functions that cause it.

        With `real_tokens`, the other tokens of a step are padding, which picks fewer experts of an MoE layer.
        """
        self._fused.real_tokens = real_tokens
        with self._counter, self._counter.apart() as costs:
            function()
        return costs

    def _count_once(self, key: Hashable, function: Callable[..., Any], args: Any) -> Any:
        """Adds the function's cost to the count, and runs the function only the first time for each `key`."""
        key = key, self._fused.real_tokens
        if key not in self._counted:
            with self._counter.apart() as costs:
                self._counted[key] = costs, function(*args)
        costs, result = self._counted[key]
        self._counter.merge(costs)
        return result
