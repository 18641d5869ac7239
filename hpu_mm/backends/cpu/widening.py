"""This module holds the kernels for processors without bfloat16 arithmetic, such as AVX2-only ones."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.cpu import strips
from hpu_mm.backends.cpu.kernels import CompiledKernels, address_and_strides
from hpu_mm.backends.cpu.products import STRIP, STRIP_ROWS
from hpu_mm.backends.kernels import QUICK_GELU_SLOPE, Activation, Matrix, quick_gelu, tanh_gelu

_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)
_SIGMOIDS = {tanh_gelu: (_TANH_SLOPE, 0.044715 * _TANH_SLOPE), quick_gelu: (QUICK_GELU_SLOPE, 0.0)}


class Strips(NamedTuple):
    """`Strips` holds a weight packed as [strips, inputs, STRIP], and its unpadded number of outputs."""

    values: Tensor
    outputs: int


def _in_strips(x: Tensor) -> Tensor:
    """Packs [..., outputs, inputs] as bfloat16 [..., strips, inputs, STRIP], padded with zeros."""
    padded = functional.pad(x.bfloat16(), (0, 0, 0, -x.shape[-2] % STRIP))
    return padded.unflatten(-2, (-1, STRIP)).transpose(-1, -2).contiguous()


class WideningKernels(CompiledKernels):
    """These kernels keep activations in float32, and widen bfloat16 matrices to float32 in registers."""

    def pack_weight(self, weight: Tensor) -> Matrix:
        return Strips(_in_strips(weight), len(weight))

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        count, inputs, _ = weight.values.shape
        padding = -weight.outputs % STRIP
        out = x.new_empty((*x.shape[:-1], count * STRIP))
        added = 0 if bias is None else functional.pad(bias, (0, padding)) if padding else bias
        sizes = x.numel() // inputs, count, inputs
        self._launch(strips.linear, x.contiguous(), weight.values, added, out, sizes, self._threads)
        return out[..., : weight.outputs].contiguous() if padding else out

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        x = x.contiguous()
        sizes = (x.numel() // x.shape[-1], x.shape[-1])
        if activation is functional.gelu:
            self._launch(strips.gelu, x, *sizes)
        elif activation in _SIGMOIDS:
            self._launch(strips.times_sigmoid, x, *sizes, *_SIGMOIDS[activation])
        else:
            return activation(x)
        return x

    def attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        causal: bool = False,
        float32_scores: bool = False,
    ) -> Tensor:
        batch, heads, count, dim = query.shape
        _, kv_heads, length, _ = keys.shape
        if count < 2 * STRIP_ROWS:  # so few queries would not repay the packing of the keys and values
            return super().attention(query, keys, values, mask, causal)
        out = query.new_empty((batch, count, heads, dim + -dim % STRIP)).transpose(1, 2)
        mask = None if mask is None else mask.contiguous().expand(batch, heads, count, length)
        query = query if query.stride(3) == 1 else query.contiguous()
        tensors = query, _in_strips(keys), _in_strips(values.transpose(2, 3)), mask, out
        sizes = (batch, heads, heads // kv_heads), (count, length, dim)
        strips.attention(*map(address_and_strides, tensors), *sizes, causal, self._threads)
        return out[..., :dim]
