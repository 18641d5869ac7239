"""This module implements the kernels that layers call, in plain torch operators."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]
Matrix = Any  # This stands for a weight matrix in the layout that `Backend.pack_weight` returns.

# An additive mask has this value where a query may not see a key. It outweighs any score that
# `isolation.LIMIT` allows, and it is finite so that a query which sees no key gives no NaN.
MASKED = -1e30
MAX_TENSOR_BYTES = 2**31 - 1  # a Gaudi's kernels compute offsets in 32 bits
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_SCALE = 2.0**-100  # No FP8 scale is smaller, so that a row of zeros causes no division by zero.
QUICK_GELU_SLOPE = 1.702
# This is the lowest threshold that `top_threshold` tries. All the tokens below it together are too unlikely
# ever to be sampled.
_MIN_WEIGHT = 2.0**-63


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(QUICK_GELU_SLOPE * x)


def tanh_gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


# Experts may use only the activations of Gaudi's fused MoE operator, which has these names for them.
EXPERT_ACTIVATIONS: dict[str, Activation] = {"silu": functional.silu, "gelu": tanh_gelu}


class Experts(NamedTuple):
    """`Experts` holds one rank's share of the experts of an MoE layer.

    Each expert is a gated MLP. The matrices of FP8 experts are [outputs, inputs] tensors of FP8 codes,
    and each has a float32 vector with the scale of every output channel.
    """

    gate_up: list[Matrix]
    down: list[Matrix]
    first: int  # This is the index of this rank's first expert.
    total: int  # This is the number of experts on all ranks together.
    gate_up_scales: Sequence[Tensor] = ()  # The lists of scales are empty unless the experts are FP8.
    down_scales: Sequence[Tensor] = ()
    activation: str = "silu"  # This is a key of `EXPERT_ACTIVATIONS`.

    def part(self, start: int, stop: int) -> "Experts":
        """Returns the experts from position `start` in this rank's lists up to position `stop`."""
        return Experts(
            self.gate_up[start:stop],
            self.down[start:stop],
            self.first + start,
            self.total,
            self.gate_up_scales[start:stop],
            self.down_scales[start:stop],
            self.activation,
        )


class Kernels:
    """This class is the reference implementation of every kernel.

    A back end overrides the kernels for which it has a fused form.
    """

    fp8_max = FP8_MAX  # This is the largest FP8 value that quantization produces on this device.
    has_fp8_experts = True  # If true, `mixture_of_experts` accepts FP8 experts.

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)

    def fp8_scales(self, x: Tensor) -> Tensor:
        """Returns for each row the float32 scale that maps the row's largest magnitude to `fp8_max`."""
        return (x.abs().amax(-1, keepdim=True).float() / self.fp8_max).clamp(min=MIN_SCALE)

    def to_fp8(self, x: Tensor, scale: Tensor) -> Tensor:
        return (x / scale).clamp(-self.fp8_max, self.fp8_max).to(FP8)

    def from_fp8(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return (codes.to(dtype) * scale).to(dtype)

    def fp8_linear(
        self,
        x: Tensor,
        x_scale: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """Multiplies FP8 activations by an FP8 weight, applies both scales, and adds the bias.

        The scales must broadcast over the [tokens, outputs] result.
        """
        y = x.float() @ weight.float().T * x_scale * weight_scale
        return (y if bias is None else y + bias).to(dtype)

    def fp8_matmul(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the batched product a @ b of two tensors of FP8 codes in `dtype`, without any scales."""
        return (a.float() @ b.float()).to(dtype)

    def copy_rows(self, target: Tensor, indices: Tensor, rows: Tensor) -> None:
        """Writes `rows` into `target` at `indices`, like `index_copy_` but also for FP8 tensors."""
        if target.dtype is FP8:  # torch has no `index_copy_` for FP8, so the bytes are copied
            target = target.view(torch.uint8)
            rows = rows.view(torch.uint8)
        target.index_copy_(0, indices, rows)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Applies an activation function to `x`. An implementation may overwrite `x`."""
        return activation(x)

    def act_and_mul(self, x: Tensor, activate: Activation) -> Tensor:
        """Returns activate(gate) * up, where gate and up are the two halves of `x`, which is [tokens, 2 x
        width].
        """
        gate, up = x.chunk(2, -1)
        return activate(gate) * up

    def mixture_of_experts(self, x: Tensor, routes: Tensor, shares: Tensor, experts: Experts) -> Tensor:
        """Returns for each token the weighted sum of the outputs of its experts on this rank.

        `routes` holds the chosen experts and `shares` their routing weights, both as [tokens, k]. This
        implementation runs only the experts that some token chose.
        """
        y = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        for expert in routes.unique().tolist():
            if 0 <= (index := expert - experts.first) < len(experts.down):
                tokens, choices = torch.where(routes == expert)
                answers = self.expert(x[tokens], experts, index).to(y.dtype)
                y.index_add_(0, tokens, answers * shares[tokens, choices, None])
        return y.to(x.dtype)

    def expert(self, x: Tensor, experts: Experts, index: int) -> Tensor:
        """Runs every token of `x` through the expert at position `index` in this rank's lists.

        FP8 experts round the inputs of both their matmuls to FP8, with a dynamic scale for each token.
        """

        def project(x: Tensor, matrices: list[Matrix], scales: Sequence[Tensor]) -> Tensor:
            if not scales:
                return self.linear(x, matrices[index], None)
            x_scale = self.fp8_scales(x)
            x = self.from_fp8(self.to_fp8(x, x_scale), x_scale, x.dtype)
            return functional.linear(x, self.from_fp8(matrices[index], scales[index][:, None], x.dtype))

        gate_up = project(x, experts.gate_up, experts.gate_up_scales)
        inner = self.act_and_mul(gate_up, EXPERT_ACTIVATIONS[experts.activation])
        return project(inner, experts.down, experts.down_scales)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Applies rotate-half (NeoX-style) RoPE to [tokens, heads, dim].

        `cos` and `sin` are [tokens, 1, dim].
        """
        low, high = x.chunk(2, -1)
        return torch.addcmul(x * cos, torch.cat((-high, low), -1), sin)

    def float32_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns a @ b with a float32 result.

        Casting a bfloat16 result afterwards would not restore its precision.
        """
        return a.float() @ b.float()

    def attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        causal: bool = False,
        float32_scores: bool = False,
    ) -> Tensor:
        """Computes scaled dot-product attention over [batch, heads, tokens, dim], with an additive mask.

        The keys may have fewer heads than the queries (GQA). The computation is spelled out, because a device
        may map torch's SDPA to the very fused kernel that this one stands in for.
        """
        matmul = self.float32_matmul if float32_scores else torch.matmul
        grouped = query.unflatten(1, (keys.shape[1], -1))
        scores = matmul(grouped, keys[:, :, None].transpose(-1, -2)) * query.shape[-1] ** -0.5
        if causal:
            index = torch.arange(query.shape[2], device=query.device)
            scores = torch.where(index <= index[:, None], scores, MASKED)
        weights = (scores if mask is None else scores + mask[:, :, None]).softmax(-1)
        return (weights.to(values.dtype) @ values[:, :, None]).flatten(1, 2)

    def argmax(self, logits: Tensor) -> Tensor:
        """Returns the index of each row's largest logit, as [batch, 1]."""
        return logits.argmax(-1, keepdim=True)

    def top_threshold(self, weights: Tensor, masses: Tensor, target: Tensor) -> Tensor:
        """Returns each row's cut-off for top-k or top-p sampling, without sorting.

        `weights` are probabilities divided by the row's largest, so none exceeds 1. The cut-off is the
        largest weight w for which the `masses` of the tokens that weigh at least w reach `target`. A token's
        mass is 1 for top-k, and its weight for top-p.

        The method is a radix search over the float's exponent and then its mantissa, three bits in each pass.
        It is exact and reads the vocabulary ten times, which costs a card far less than a sort.
        """
        rows = MAX_TENSOR_BYTES // (7 * 4 * weights.shape[1])
        if len(weights) > rows:
            parts = zip(*(x.split(rows) for x in (weights, masses.expand_as(weights), target)), strict=True)
            return torch.cat([self.top_threshold(*part) for part in parts])
        digits = torch.arange(1, 8, dtype=torch.float32, device=weights.device)

        def highest(pivots: Tensor, low: Tensor) -> Tensor:
            """Returns the highest of `pivots` at which the masses still reach the target, or else `low`."""
            sums = torch.where(weights[:, None] >= pivots[:, :, None], masses[:, None], 0.0).sum(-1)
            return torch.where(sums >= target, pivots, low).amax(-1, keepdim=True)

        threshold = target.new_zeros(target.shape) + _MIN_WEIGHT
        for octaves in (8, 1):
            threshold = highest(threshold * (octaves * digits).exp2(), threshold)
        steps = threshold * digits
        for _ in range(8):
            steps = steps / 8
            threshold = highest(threshold + steps, threshold)
        return threshold
