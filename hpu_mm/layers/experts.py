"""This module implements a mixture-of-experts layer with expert parallelism.

Each rank holds some whole experts and the router.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hpu_mm.backends.kernels import Experts
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.weights import Split, Weights


class SparseMlp:
    """This mixture-of-experts MLP routes each token to its `top_k` experts.

    The experts are never FP8, because Gaudi's fused MoE operator takes one dtype for all its inputs.
    """

    def __init__(
        self, weights: Weights, width: int, inner: int, count: int, top_k: int, renormalizes: bool
    ) -> None:
        backend = weights.backend
        self.group = backend.group
        self.kernels = backend.kernels
        self.top_k = top_k
        self.renormalizes = renormalizes
        self.router = Linear.of(weights.at("gate"), weights.read("gate.weight", count, width))
        local_experts = Split(count).share(self.group.rank, self.group.size)
        self.experts = Experts([], [], local_experts.start, count)
        for gate_up, down in _expert_matrices(weights.at("experts"), local_experts, count, width, inner):
            self.experts.gate_up.append(backend.pack_weight(backend.place(gate_up, backend.dtype)))
            self.experts.down.append(backend.pack_weight(backend.place(down, backend.dtype)))

    def __call__(self, x: Tensor, adapters: AdapterMask) -> Tensor:
        shares, routes = self.router(x, adapters).float().softmax(-1).topk(self.top_k)
        if self.renormalizes:
            shares = shares / shares.sum(-1, keepdim=True)
        y = self.kernels.mixture_of_experts(x, routes, shares.to(x.dtype), self.experts)
        return y if self.group.size == 1 else self.group.all_reduce(y)


def _expert_matrices(
    weights: Weights, local_experts: range, count: int, width: int, inner: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the fused gate-and-up matrix and the down matrix of each expert that this rank holds.

    A checkpoint may store the experts one by one, stacked in one tensor, or stacked and transposed.
    """
    source = weights.source
    stacked = (
        source.shape_of(f"{weights.prefix}gate_up_proj"),
        source.shape_of(f"{weights.prefix}down_proj"),
    )
    if stacked == ((count, width, 2 * inner), (count, inner, width)):
        gate_up = weights.read("gate_up_proj", Split(count), width, 2 * inner)
        yield from zip(gate_up.mT, weights.read("down_proj", Split(count), inner, width).mT, strict=True)
    elif any(stacked) or not source.is_checkpoint:
        gate_up = weights.read("gate_up_proj", Split(count), 2 * inner, width)
        yield from zip(gate_up, weights.read("down_proj", Split(count), width, inner), strict=True)
    else:
        for index in local_experts:
            halves = [weights.read(f"{index}.{name}_proj.weight", inner, width) for name in ("gate", "up")]
            yield torch.cat(halves), weights.read(f"{index}.down_proj.weight", width, inner)
        others = (index for index in range(count) if index not in local_experts)
        source.leave_to_other_ranks(
            f"{weights.prefix}{index}.{name}_proj.weight"
            for index in others
            for name in ("gate", "up", "down")
        )
