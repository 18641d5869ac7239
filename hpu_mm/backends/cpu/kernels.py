"""This module holds the CPU kernels that call torch, and the Numba kernels that all processors share."""

import functools
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.attention import BlockTable, KVCache
from hpu_mm.backends.cpu.pool import Pool
from hpu_mm.backends.cpu.tape import Tape
from hpu_mm.backends.kernels import Activation, Experts, Kernels, Matrix

_TOP_CANDIDATES = 512  # `top_threshold` tries this many likeliest tokens before it sorts them all.
_ELEMENTS_PER_TASK = 2**14  # A smaller task of an elementwise kernel would not repay waking a thread.
_MIN_FLASH_QUERIES = 16
# Large results are recycled, because the system would otherwise clear their pages again in each layer.
_HUGE_PAGE = 2**21
_MAX_POOLED_BYTES = 2**27
# torch gives float32 matmuls to MKL, which reaches half of oneDNN's rate on AMD's processors. oneDNN builds a
# kernel for each new shape, which only a matmul of this many rows and multiplications repays.
_MIN_ONEDNN_ROWS = 32
_MIN_ONEDNN_PRODUCTS = 2**26
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]


class TorchKernels(Kernels):
    """These kernels run a float32 model on the CPU with torch's operators."""

    activation_dtype = torch.float32

    def pack_weight(self, weight: Tensor) -> Matrix:
        """Converts an [outputs, inputs] matrix to the layout that `linear` reads."""
        return weight

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        rows = x.numel() // x.shape[-1]
        if _HAS_ONEDNN and rows >= _MIN_ONEDNN_ROWS and rows * weight.numel() >= _MIN_ONEDNN_PRODUCTS:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return functional.linear(x, weight, bias)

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

    def write_slots(self, cache: KVCache, slot_mapping: Tensor, keys: Tensor, values: Tensor) -> None:
        """Writes new keys and values to the cache slots that `slot_mapping` names."""
        cache.write(self, slot_mapping, keys, values)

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

    def fp8_matmul(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        return (a.double() @ b.double()).to(dtype)


class CompiledKernels(TorchKernels):
    """This base class launches the Numba kernels for bfloat16 weights and caches.

    A subclass supplies the matmul, and chooses the activations' dtype.
    """

    _uses_flash = True  # If false, torch's kernel computes attention for many queries.

    def __init__(self) -> None:
        # The import is late so that other engines do not load Numba.
        from hpu_mm.backends.cpu import flash, loops, paged, products, tasks

        self._flash = flash
        self._loops = loops
        self._paged = paged
        self._tasks = tasks
        self._step = products.STEP
        self._threads = torch.get_num_threads()
        self._tape: Tape | None = None
        self._deferred = array("q")  # These are the words of the recorded calls that have not run yet.
        self._pool = Pool(_HUGE_PAGE, _MAX_POOLED_BYTES)

    @contextmanager
    def recording(self, tape: Tape) -> Iterator[None]:
        """Appends to `tape` the Numba kernel calls inside the `with` block, and defers them until `flush`.

        Each matmul would otherwise stream the interpreter's code and data out of the processor's caches,
        which makes the Python between two kernels several times slower.
        """
        self._tape = tape
        try:
            yield
        finally:
            self._tape = None
            self.flush()

    def flush(self) -> None:
        """Runs the deferred kernel calls, so that torch can read their results."""
        if self._deferred:
            program, self._deferred = self._deferred, array("q")
            self.run(program)

    def forbid_replay(self) -> None:
        if self._tape:
            self._tape.is_replayable = False
            self.flush()

    def run(self, program: "array[int]") -> None:
        """Runs a program of recorded kernel calls."""
        self._tasks.run(np.frombuffer(program, np.int64), self._threads)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns a + b, for contiguous activations of one shape."""
        out = self.empty(a.shape)
        self._launch_rows(self._loops.add, 1, a, b, out)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        out = self.empty(x.shape)
        width = x.shape[-1]
        self._launch_rows(self._loops.rms_norm, width, x, weight, out, width, constants(eps))
        return out

    def apply_rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = _dense_rows(x)
        out = self.empty(x.shape)
        _, heads, dim = x.shape
        angles = cos.contiguous(), sin.contiguous()
        self._launch_rows(self._loops.apply_rope, heads * dim, x, x.stride(0), *angles, out, heads, dim)
        return out

    def act_and_mul(self, x: Tensor, activate: Activation) -> Tensor:
        if activate is not functional.silu:
            return super().act_and_mul(x, activate)
        rows, width = x.shape
        out = self.empty((rows, width // 2))
        self._launch_rows(self._loops.gated_silu, width, x.contiguous(), out, width // 2)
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
        if count < _MIN_FLASH_QUERIES or dim % 2 or not self._uses_flash:
            return super().attention(query, keys, values, mask, causal)
        # The output is laid out by token, which is the order in which layers read it.
        out = self.empty((batch, count, heads, dim))
        operands = query, keys, values, mask, causal, out
        self.launch(self._flash.attention, *self._flash.arguments(*operands, self.empty))
        return out.transpose(1, 2)

    def argmax(self, logits: Tensor) -> Tensor:
        """Searches each row with NumPy, whose argmax is vectorized. torch's argmax is a scalar loop."""
        self.forbid_replay()
        return torch.tensor([[row.float().numpy().argmax()] for row in logits])

    def write_slots(self, cache: KVCache, slot_mapping: Tensor, keys: Tensor, values: Tensor) -> None:
        if cache.keys.scales is not None:
            super().write_slots(cache, slot_mapping, keys, values)
            return
        for (target, _), x in zip(cache, map(_dense_rows, (keys, values)), strict=True):
            width = target.stride(0)
            self._launch_rows(self._loops.copy_to_slots, width, x, x.stride(0), target, slot_mapping, width)

    def can_read_blocks(self, head_dim: int) -> bool:
        """Tells whether the paged decode kernel supports this head size."""
        return not head_dim % self._step

    def index_rows(self, table: BlockTable, count: int) -> Tensor:
        """Returns a [count, 2] tensor of each decode row's first entry in `table` and its length in slots."""
        rows = self.empty((count, 2), torch.int64)
        columns = table.num_slots, table.query_start
        self.launch(self._paged.index_rows, count, count, *columns, len(table.num_slots), rows)
        return rows

    def read_blocks(
        self, query: Tensor, cache: KVCache, blocks: Tensor, rows: Tensor, block_size: int
    ) -> Tensor:
        """Returns the output of paged decode attention, which reads the cache in place.

        `blocks` lists the whole batch's block ids. `rows` holds each sequence's first index in that list and
        its length in slots.
        """
        query = _dense_rows(query)
        out = self.empty(query.shape)
        _, kv_heads, dim = cache.keys.data.shape
        tensors = query, query.stride(0), cache.keys.data, cache.values.data, out, blocks, rows
        sizes = block_size, kv_heads, query.shape[1] // kv_heads, dim
        # A slot's heads are adjacent, so a task takes them all if the batch has sequences to spare.
        heads_per_task = kv_heads if len(rows) >= 4 * self._threads else 1
        self.launch(self._paged.attend, len(rows) * kv_heads, heads_per_task, *tensors, *sizes)
        return out

    def empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """Returns an uninitialized tensor for a kernel's result, by default in the activations' dtype."""
        dtype = dtype or self.activation_dtype
        if self._tape:
            return self._tape.pool.empty(shape, dtype)
        if _HUGE_PAGE <= math.prod(shape) * dtype.itemsize <= _MAX_POOLED_BYTES // 2:
            return self._pool.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype)

    def _launch_rows(self, kernel: Callable[..., None], width: int, x: Tensor, *others: Tensor | int) -> None:
        """Launches an elementwise kernel on `x` and `others`, with one item per `width` elements of `x`."""
        self.launch(kernel, x.numel() // width, _ELEMENTS_PER_TASK // width, x, *others)

    def launch(
        self, kernel: Callable[..., None], items: int, items_per_task: int, *arguments: Tensor | int
    ) -> None:
        """Runs a Numba kernel as `tasks.encode` describes. An active tape records the call and defers it."""
        words = self._tasks.encode(kernel, items, items_per_task, arguments)
        if self._tape and self._tape.is_replayable:
            self._tape.add_kernel(words)
            self._deferred.extend(words)
        else:
            self._tasks.run(np.array(words, np.int64), self._threads if items > items_per_task else 1)


@functools.cache
def constants(*values: float) -> Tensor:
    """Returns a float32 tensor that is never freed, because a kernel's arguments cannot be floats."""
    return torch.tensor(values, dtype=torch.float32)


def _dense_rows(x: Tensor) -> Tensor:
    """Returns the [tokens, heads, dim] tensor `x`, copied only if a token's elements are not contiguous."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
