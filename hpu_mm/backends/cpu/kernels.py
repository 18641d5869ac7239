"""This module holds the CPU kernels that call torch, and the Numba kernels that all processors share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.attention import BlockTable, KVCache
from hpu_mm.backends.kernels import Activation, Experts, Kernels, Matrix

_TOP_CANDIDATES = 512  # `top_threshold` tries this many likeliest tokens before it sorts them all.


@dataclass
class Tape:
    """A tape lists the kernel calls of a recorded step, so that the step can be replayed.

    The tape also holds the calls' tensors, so that their addresses stay valid.
    """

    calls: list[tuple[Callable[..., Any], Any]] = field(default_factory=list)
    tensors: list[Any] = field(default_factory=list)
    is_replayable: bool = True


class TorchKernels(Kernels):
    """These kernels run a float32 model on the CPU with torch's operators."""

    activation_dtype = torch.float32

    def pack_weight(self, weight: Tensor) -> Matrix:
        """Converts an [outputs, inputs] matrix to the layout that `linear` reads."""
        return weight

    def attention(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        causal: bool = False,
        float32_scores: bool = False,
    ) -> Tensor:
        """Runs torch's SDPA. It ignores `float32_scores`, because scores are always float32 on the CPU."""
        return functional.scaled_dot_product_attention(
            query, keys, values, mask, is_causal=causal, enable_gqa=True
        )

    def top_threshold(self, weights: Tensor, masses: Tensor, target: Tensor) -> Tensor:
        """Returns each row's cut-off for top-k or top-p sampling.

        The cut-off is the weight at which `masses`, summed from the likeliest token down, reach `target`. CPU
        code may branch on values, so this sorts the whole vocabulary only if the likeliest few tokens do not
        reach the target.
        """
        for count in (min(_TOP_CANDIDATES, weights.shape[1]), weights.shape[1]):
            top = weights.topk(count)
            falls_short = masses.expand_as(weights).gather(1, top.indices).cumsum(-1) < target
            if not falls_short[:, -1].any():
                break
        return top.values.gather(1, falls_short.sum(-1, keepdim=True).clamp(max=count - 1))

    def mixture_of_experts(self, x: Tensor, routes: Tensor, shares: Tensor, experts: Experts) -> Tensor:
        self.forbid_replay()
        return super().mixture_of_experts(x, routes, shares, experts)

    def write_slots(self, cache: KVCache, slot_mapping: Any, keys: Tensor, values: Tensor) -> None:
        """Writes new keys and values to the cache slots that the NumPy array `slot_mapping` names."""
        cache.write(self, torch.from_numpy(slot_mapping), keys, values)

    def forbid_replay(self) -> None:
        """Marks the step that is being recorded, if any, as one that cannot be replayed.

        Code calls this when its sequence of kernel calls depends on a tensor's values.
        """


class Float64Kernels(TorchKernels):
    """These kernels run a float32 model with FP8 rounding in float64, so batching cannot change answers.

    A matmul's order of summation depends on the batch's shape. In float32, that noise sometimes moves a value
    to the next FP8 value, which is 6% away. In float64 the noise is a billion times smaller.
    """

    activation_dtype = torch.float64

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return functional.linear(x.double(), weight.double(), bias)


class CompiledKernels(TorchKernels):
    """This base class launches the Numba kernels for bfloat16 weights and caches.

    A subclass supplies the matmul, and chooses the activations' dtype.
    """

    def __init__(self) -> None:
        # The import is late so that other engines do not load Numba.
        from hpu_mm.backends.cpu import loops, paged, products

        self._loops = loops
        self._paged = paged
        self._step = products.STEP
        self._threads = torch.get_num_threads()
        # Numba specializes a kernel on this argument's type: a float means float32, and an int bfloat16.
        self._dtype_tag = 0.0 if self.activation_dtype is torch.float32 else 0
        self._tape: Tape | None = None

    @contextmanager
    def recording(self, tape: Tape) -> Iterator[None]:
        """Appends to `tape` the Numba kernel calls that go through `_launch` inside the `with` block.

        The attention kernels for many queries bypass `_launch`, so a step that uses them cannot be replayed.
        """
        self._tape = tape
        try:
            yield
        finally:
            self._tape = None

    def forbid_replay(self) -> None:
        if self._tape:
            self._tape.is_replayable = False

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        out = x.new_empty(x.shape)
        width = x.shape[-1]
        self._launch(self._loops.rms_norm, self._dtype_tag, x, weight, out, x.numel() // width, width, eps)
        return out

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = _dense_rows(x)
        cos = cos.contiguous()
        sin = sin.contiguous()
        out = x.new_empty(x.shape)
        self._launch(self._loops.apply_rope, self._dtype_tag, x, x.stride(0), cos, sin, out, tuple(x.shape))
        return out

    def act_and_mul(self, x: Tensor, activate: Activation) -> Tensor:
        if activate is not functional.silu:
            return super().act_and_mul(x, activate)
        x = x.contiguous()
        rows, width = x.shape
        out = x.new_empty((rows, width // 2))
        self._launch(self._loops.gated_silu, self._dtype_tag, x, out, rows, width // 2)
        return out

    def write_slots(self, cache: KVCache, slot_mapping: Any, keys: Tensor, values: Tensor) -> None:
        if cache.keys.scales is not None:
            super().write_slots(cache, slot_mapping, keys, values)
            return
        for (target, _), x in zip(cache, map(_dense_rows, (keys, values)), strict=True):
            self._launch(
                self._loops.copy_to_slots,
                self._dtype_tag,
                x,
                x.stride(0),
                target,
                slot_mapping,
                target.stride(0),
            )

    def can_read_blocks(self, head_dim: int) -> bool:
        """Tells whether the paged decode kernel supports this head size."""
        return not head_dim % self._step

    def index_rows(self, table: BlockTable, count: int) -> Any:
        """Returns a [count, 2] array of each decode row's first entry in `table` and its length in slots."""
        rows = np.empty((count, 2), np.int64)
        self._launch(self._paged.index_rows, table.num_slots.numpy(), table.query_start.numpy(), rows)
        return rows

    def read_blocks(self, query: Tensor, cache: KVCache, blocks: Any, rows: Any, block_size: int) -> Tensor:
        """Returns the output of paged decode attention, which reads the cache in place.

        `blocks` lists the whole batch's block ids. `rows` holds each sequence's first index in that list and
        its length in slots.
        """
        query = _dense_rows(query)
        out = query.new_empty(query.shape)
        _, kv_heads, dim = cache.keys.data.shape
        tensors = query, query.stride(0), tuple(slots.data.data_ptr() for slots in cache), out
        sizes = block_size, kv_heads, query.shape[1] // kv_heads, dim
        self._launch(self._paged.attend, self._dtype_tag, *tensors, blocks, rows, sizes, self._threads)
        return out

    def _launch(self, loop: Callable[..., None], *given: Any) -> None:
        """Calls a Numba kernel with its tensors passed as addresses, and records the call if a tape is
        active.
        """
        arguments = [x.data_ptr() if isinstance(x, Tensor) else x for x in given]
        loop(*arguments)
        if self._tape:
            self._tape.calls.append((loop, arguments))


def address_and_strides(x: Tensor | None) -> tuple[int, ...]:
    """Returns a tensor's address and the strides of its first three axes in bytes, or zeros for None."""
    return (0, 0, 0, 0) if x is None else (x.data_ptr(), *(x.element_size() * n for n in x.stride()[:3]))


def _dense_rows(x: Tensor) -> Tensor:
    """Returns the [tokens, heads, dim] tensor `x`, copied only if a token's elements are not contiguous."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
