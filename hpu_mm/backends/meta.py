"""This module is the cost model of a card.

The real model code runs on meta tensors, and only memory and work are counted.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hpu_mm.backends.base import Backend, Function, Peak
from hpu_mm.backends.cost import Cost, mark_resident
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

    def __init__(self, tracker: "_ShapeTracker") -> None:
        self._tracker = tracker

    def to_fp8(self, x: Tensor, scale: Tensor) -> Tensor:
        return x.new_empty(x.shape, dtype=FP8)

    def from_fp8(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return codes.new_empty(codes.shape, dtype=dtype)

    def fp8_linear(
        self,
        x: Tensor,
        x_scale: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        self._tracker.cost.flops += 2 * len(x) * weight.numel()
        self._tracker.cost.fp8_flops += 2 * len(x) * weight.numel()
        self._tracker.cost.bytes += weight.nbytes + weight_scale.nbytes
        return x.new_empty((len(x), len(weight)), dtype=dtype)

    def mixture_of_experts(self, x: Tensor, routes: Tensor, shares: Tensor, experts: Experts) -> Tensor:
        """Counts the experts' FLOPs and weight reads, assuming that tokens are routed evenly among them."""
        gate_up = experts.gate_up[0]
        down = experts.down[0]
        local_routes = -(-routes.numel() * len(experts.down) // experts.total)
        self._tracker.cost.flops += 2 * local_routes * (gate_up.numel() + down.numel())
        self._tracker.cost.bytes += min(local_routes, len(experts.down)) * (gate_up.nbytes + down.nbytes)
        return x.new_empty(x.shape)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x.reshape(-1, x.shape[-1]).new_empty(x.shape)

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x.new_empty(x.shape)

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
        self._tracker.cost.flops += (2 if causal else 4) * query.numel() * keys.shape[2]
        return query.new_empty(query.shape)


class _CountedGroup(Group):
    """This tensor-parallel group acts as rank 0, and counts its collectives and their bytes."""

    def __init__(self, ranks: int, tracker: "_ShapeTracker") -> None:
        super().__init__(0, ranks)
        self._tracker = tracker

    def all_reduce(self, x: Tensor) -> Tensor:
        self._count(2 * x.nbytes)  # an all-reduce is a reduce-scatter and an all-gather
        return x

    def _gather(self, x: Tensor) -> Tensor:
        self._count(self.size * x.nbytes)
        return super()._gather(x)

    def _count(self, size: int) -> None:
        if self.size > 1:
            self._tracker.cost.add(Cost(collectives=1, exchanged_bytes=size))


class _ShapeTracker(TensorTracker):
    """This dispatch mode tracks the memory of meta tensors, and can also count each operator's cost.

    The tracker caches the shape of each operator's result, because shape inference is slow and a model's
    layers repeat.
    """

    _known: dict[Hashable, Any] = {}  # noqa: RUF012 - all trackers share this cache

    def __init__(self) -> None:
        super().__init__(_META)
        self.cost = Cost()
        self.counts_cost = False

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = self._result(operator, args, kwargs)
        if self.counts_cost:
            self.cost.add_operator(operator, args, result)
        return result

    def _result(self, operator: Any, args: Any, kwargs: Any) -> Any:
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
        self.group = _CountedGroup(ranks, self._tracker)
        self._likeness = Likeness()
        self._counted: dict[Hashable, tuple[Cost, Any]] = {}
        self.kernels = _FusedShapes(self._tracker)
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
        def run(*args: Any) -> Any:
            if self._tracker.counts_cost:
                return self._count_once(function, args)
            result = function(*args)
            if self._captured is not None:
                self._captured += tree_leaves(result)
            return result

        return cast(Function, run)

    def graph(self, function: Function) -> Function:
        kept: list[Any] = []

        def capture(*args: Any) -> Any:
            if not kept:
                self._captured = []
                kept.append(function(*args))
                self._captured = None
            return kept[0]

        def launch(*args: Any) -> Any:
            self._tracker.cost.launches += 1
            return function(*args)

        return cast(Function, capture if self._graphs else launch)

    def memory_budget(self, utilization: float) -> int:
        return int(utilization * self._memory)

    def memory_in_use(self) -> int:
        return self._tracker.live

    def watch_peak(self) -> AbstractContextManager[Peak]:
        return self._tracker.watch_peak()

    def count_cost(self, function: Callable[[], object]) -> Cost:
        """Runs `function`, and returns the FLOPs, bytes, launches and collectives that it needed.

        The count is complete only on a back end made with `graphs=False`, because a captured graph counts no
        launch and does not run again.
        """
        tracker = self._tracker
        tracker.cost = cost = Cost()
        tracker.counts_cost = True
        with tracker:
            function()
        tracker.cost = Cost()
        tracker.counts_cost = False
        return cost

    def _count_once(self, function: Callable[..., Any], args: Any) -> Any:
        """Adds a region's cost to the total, and runs the region only the first time that its structure is
        seen.

        Layers with the same structure and shapes cost the same, just as they share a recipe on a card.
        """
        tracker = self._tracker
        if (key := self._likeness.of((function, args))) not in self._counted:
            outer = tracker.cost
            tracker.cost = region_cost = Cost()
            self._counted[key] = region_cost, function(*args)
            tracker.cost = outer
        cost, result = self._counted[key]
        tracker.cost.add(cost)
        return result
