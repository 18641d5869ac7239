"""torch's kernels for the CPU, and our own where its bfloat16 ones are slow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.base import Activation, KeyValues
from hpu_mm.backends.plain import PlainKernels

_THIN_ROWS = 32  # up to here, reading the weights is most of the work


class TorchKernels(PlainKernels):
    def attention(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool = False
    ) -> Tensor:
        return functional.scaled_dot_product_attention(
            query, keys, values, mask, is_causal=causal, enable_gqa=True
        )


class Bfloat16Kernels(TorchKernels):
    """On a CPU without bfloat16 instructions, it still stores 16 bits, and computes in float32."""

    def __init__(self) -> None:
        from hpu_mm.backends.cpu import flash, loops, simd  # float32 engines need not wait for Numba

        self._loops, self._step, self._threads = loops, simd.STEP, torch.get_num_threads()
        self._calls: list[Any] | None = None
        self._is_native = simd.HAS_DOT
        has_amx = getattr(torch.cpu, "_is_amx_tile_supported", bool)()
        self._flash = flash.attention if simd.HAS_DOT and not has_amx else None

    @contextmanager
    def recording(self, calls: list[Any]) -> Iterator[None]:
        self._calls = calls
        try:
            yield
        finally:
            self._calls = None

    def _launch(self, loop: Callable[..., None], *arguments: Any) -> None:
        loop(*arguments)
        if self._calls is not None:
            self._calls.append((loop, list(arguments)))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs, inputs = weight.shape
        if x.dim() == 2 and (rows := x.shape[0]) <= _THIN_ROWS and not inputs % self._step:
            x, out = x.contiguous(), x.new_empty((rows, outputs))
            addresses = (
                x.data_ptr(),
                weight.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                out.data_ptr(),
            )
            self._launch(self._loops.linear, *addresses, rows, outputs, inputs, self._threads)
            return out
        if self._is_native:
            return functional.linear(x, weight, bias)
        return functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(
            x.dtype
        )

    def attention(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool = False
    ) -> Tensor:
        if self._flash and query.shape[2] >= _THIN_ROWS // 2 and not query.shape[3] % 2:
            return self._flash_attention(query, keys, values, mask, causal)
        if self._is_native:
            return super().attention(query, keys, values, mask, causal)
        mask = None if mask is None else mask.float()
        return super().attention(query.float(), keys.float(), values.float(), mask, causal).to(query.dtype)

    def _flash_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        assert self._flash is not None
        (batch, heads, count, dim), (_, kv_heads, length, _) = query.shape, keys.shape
        by_channel = values.new_zeros((batch, kv_heads, dim, length + length % 2))
        by_channel[..., :length] = values.transpose(2, 3)
        out = query.new_empty((batch, count, heads, dim)).transpose(1, 2)  # the order in which layers read it
        tensors = [
            query,
            keys,
            by_channel,
            None if mask is None else mask.expand(batch, 1, count, length),
            out,
        ]
        tensors = [x if x is None or x.stride(3) == 1 else x.contiguous() for x in tensors]
        described = [
            (0, 0, 0, 0) if x is None else (x.data_ptr(), *(2 * n for n in x.stride()[:3])) for x in tensors
        ]
        self._flash(*described, batch, (heads, kv_heads, count, length, dim), causal, self._threads)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, out, width = x.contiguous(), x.new_empty(x.shape), x.shape[-1]
        self._launch(
            self._loops.rms_norm,
            x.data_ptr(),
            weight.data_ptr(),
            out.data_ptr(),
            x.numel() // width,
            width,
            eps,
        )
        return out

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x, cos, sin, out = _dense_rows(x), cos.contiguous(), sin.contiguous(), x.new_empty(x.shape)
        self._launch(
            self._loops.rotate,
            x.data_ptr(),
            x.stride(0),
            cos.data_ptr(),
            sin.data_ptr(),
            out.data_ptr(),
            *x.shape,
        )
        return out

    def gate(self, x: Tensor, activate: Activation) -> Tensor:
        if activate is not functional.silu:
            return super().gate(x, activate)
        x, (rows, width) = x.contiguous(), x.shape
        out = x.new_empty((rows, width // 2))
        self._launch(self._loops.gated_silu, x.data_ptr(), out.data_ptr(), rows, width // 2)
        return out

    def can_read_pages(self, head_dim: int) -> bool:
        return not head_dim % self._step

    def write_slots(self, cache: KeyValues, slots: Any, new: KeyValues) -> None:
        for target, x in zip(cache, map(_dense_rows, new), strict=True):
            self._launch(
                self._loops.copy_to_slots,
                x.data_ptr(),
                x.stride(0),
                target.data_ptr(),
                slots,
                target.stride(0),
            )

    def read_pages(self, query: Tensor, cache: KeyValues, pages: Any, rows: Any, page_size: int) -> Tensor:
        query, out, (_, kv_heads, dim) = _dense_rows(query), query.new_empty(query.shape), cache.keys.shape
        sizes = page_size, kv_heads, query.shape[1] // kv_heads, dim
        addresses = cache.keys.data_ptr(), cache.values.data_ptr(), out.data_ptr()
        self._launch(
            self._loops.attend,
            query.data_ptr(),
            query.stride(0),
            *addresses,
            pages,
            rows,
            sizes,
            self._threads,
        )
        return out


def _dense_rows(x: Tensor) -> Tensor:
    """[tokens, heads, dim], with no gaps within a token."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
