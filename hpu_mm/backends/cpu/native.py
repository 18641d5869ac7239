"""This module holds the kernels for processors that have bfloat16 dot-product instructions (AVX-512 BF16)."""

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.cpu import flash, thin
from hpu_mm.backends.cpu.kernels import CompiledKernels, address_and_strides
from hpu_mm.backends.kernels import Matrix

_THIN_ROWS = 32  # up to this many rows, a matmul is bound by reading its weights
_MIN_FLASH_QUERIES = 16


class NativeKernels(CompiledKernels):
    """These kernels keep activations in bfloat16.

    Matmuls of a few rows use Numba, and larger ones use torch.
    """

    activation_dtype = torch.bfloat16

    def __init__(self) -> None:
        super().__init__()
        self._has_amx = getattr(torch.cpu, "_is_amx_tile_supported", bool)()

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        outputs, inputs = weight.shape
        if x.dim() != 2 or len(x) > _THIN_ROWS or inputs % self._step:
            return functional.linear(x, weight, bias)
        out = x.new_empty((len(x), outputs))
        added = 0 if bias is None else bias
        self._launch(thin.linear, x.contiguous(), weight, added, out, len(x), outputs, inputs, self._threads)
        return out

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
        if self._has_amx or count < _MIN_FLASH_QUERIES or dim % 2:
            return super().attention(query, keys, values, mask, causal)
        by_channel = values.new_zeros((batch, kv_heads, dim, length + length % 2))
        by_channel[..., :length] = values.transpose(2, 3)
        # The output is laid out by token, which is the order in which layers read it.
        out = query.new_empty((batch, count, heads, dim)).transpose(1, 2)
        mask = None if mask is None else mask.expand(batch, 1, count, length)
        tensors = [
            x if x is None or x.stride(3) == 1 else x.contiguous()
            for x in (query, keys, by_channel, mask, out)
        ]
        sizes = heads, kv_heads, count, length, dim
        flash.attention(*map(address_and_strides, tensors), batch, sizes, causal, self._threads)
        return out
