"""These kernels run matmul, attention and activation functions on float32 activations.

A matrix is bfloat16, and is packed in strips of STRIP outputs, as [strips, inputs, STRIP]. Threads take tasks
from a shared counter as they become free, because the cores of a shared machine differ in speed.
"""

from typing import Any

import numpy as np
from numba import prange

from hpu_mm.backends.cpu.loops import compiled, fast_exp, softmax
from hpu_mm.backends.cpu.products import STRIP, STRIP_ROWS, multiply_strip
from hpu_mm.backends.cpu.simd import at, load, store, take_task

_F = np.float32
_STRIPS_AT_ONCE = 8
_CACHED_BYTES = 2**18  # One task covers this many bytes of activations: half of a small L2 cache.


@compiled()
def _multiply(x: int, weight: int, bias: int, out: int, sizes: Any, counter: Any) -> None:
    """Takes matmul tasks from `counter` until none is left. A task is a range of rows times a few strips."""
    rows, strips, inputs = sizes
    block = max(4, _CACHED_BYTES // (4 * inputs * STRIP_ROWS)) * STRIP_ROWS
    width = 4 * strips * STRIP
    groups = -(-strips // _STRIPS_AT_ONCE)
    while True:
        task = take_task(counter)
        if task >= -(-rows // block) * groups:
            return
        first = task // groups * block
        first_strip = task % groups * _STRIPS_AT_ONCE
        for index in range(first_strip, min(strips, first_strip + _STRIPS_AT_ONCE)):
            offset = 4 * index * STRIP
            strip = (weight + 2 * index * inputs * STRIP, 2 * STRIP)
            start = (bias + offset if bias else 0, 0)
            for row in range(first, min(rows, first + block), STRIP_ROWS):
                target = (out + row * width + offset, width)
                source = (x + 4 * row * inputs, 4 * inputs)
                multiply_strip(target, start, source, strip, rows - row, inputs)


@compiled(parallel=True)
def linear(x: int, weight: int, bias: int, out: int, sizes: Any, threads: int) -> None:
    """Computes out = x @ weight + bias, on the addresses of float32 `x` and `out` and of a bfloat16 weight.

    The weight is packed as [strips, inputs, STRIP], where a strip is STRIP adjacent output columns. `sizes`
    is (rows, strips, inputs), and a `bias` address of 0 means no bias.
    """
    counter = np.empty(1, np.int64)  # Numba would make np.zeros a parallel loop of its own
    counter[0] = 0
    for _ in prange(threads):
        _multiply(x, weight, bias, out, sizes, counter)


@compiled()
def _attend(
    query: Any, keys: int, values: int, mask: Any, out: Any, sizes: Any, causal: bool, first: int, scores: Any
) -> None:
    """Computes one head's attention for up to STRIP_ROWS queries from index `first`.

    `query`, `mask` and `out` are each an address and a row stride in bytes.
    """
    count, length, dim = sizes
    rows = min(STRIP_ROWS, count - first)
    scale = _F(dim**-0.5)
    num_keys = first + rows if causal else length
    weights = (np.int64(scores.ctypes.data), scores.strides[0])
    for key in range(0, num_keys, STRIP):
        target = (weights[0] + 4 * key, weights[1])
        queries = (query[0] + first * query[1], query[1])
        multiply_strip(target, (0, 0), queries, (keys + 2 * key * dim, 2 * STRIP), rows, dim)
    for row in range(rows):
        visible = scores[row, : first + row + 1 if causal else length]
        if mask[0]:
            added = at(0.0, mask[0] + (first + row) * mask[1], 0)
            for key in range(len(visible)):
                visible[key] += load(added, key) * (_F(1) / scale)
        softmax(visible, scale)
        scores[row, len(visible) : num_keys] = 0
    for channel in range(0, dim, STRIP):
        target = (out[0] + first * out[1] + 4 * channel, out[1])
        multiply_strip(target, (0, 0), weights, (values + 2 * channel * length, 2 * STRIP), rows, num_keys)


@compiled(parallel=True)
def attention(
    query: Any,
    keys: Any,
    values: Any,
    mask: Any,
    out: Any,
    heads: Any,
    sizes: Any,
    causal: bool,
    threads: int,
) -> None:
    """Computes attention for float32 queries, with the keys and the values packed in bfloat16 strips.

    Each tensor is passed as its address and its strides in bytes over the batch, the heads and the tokens.
    """
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for _ in prange(threads):
        _attend_tasks(query, keys, values, mask, out, heads, sizes, causal, counter)


@compiled()
def _attend_tasks(
    query: Any,
    keys: Any,
    values: Any,
    mask: Any,
    out: Any,
    heads: Any,
    sizes: Any,
    causal: bool,
    counter: Any,
) -> None:
    """Takes attention tasks from `counter` until none is left. A task is STRIP_ROWS queries of one head."""
    batch, query_heads, group = heads
    count, length, _ = sizes
    blocks = -(-count // STRIP_ROWS)
    scores = np.empty((STRIP_ROWS, length + STRIP), np.float32)
    while True:
        task = take_task(counter)
        if task >= batch * query_heads * blocks:
            return
        item, head = divmod(task // blocks, query_heads)
        first = task % blocks * STRIP_ROWS
        head_query = _head_of(query, item, head)
        head_mask = _head_of(mask, item, head)
        target = _head_of(out, item, head)
        head_keys = _head_of(keys, item, head // group)[0]
        head_values = _head_of(values, item, head // group)[0]
        _attend(head_query, head_keys, head_values, head_mask, target, sizes, causal, first, scores)


@compiled()
def _head_of(tensor: Any, item: int, head: int) -> tuple[int, int]:
    """Returns the address and the token stride of one head of one batch item."""
    return tensor[0] + item * tensor[1] + head * tensor[2], tensor[3]


@compiled(parallel=True)
def times_sigmoid(x: int, rows: int, width: int, slope: float, cubic: float) -> None:
    """Replaces x in place with x * sigmoid(slope * x + cubic * x**3), which is quick or tanh GELU."""
    for row in prange(rows):
        row_address = at(0.0, x, np.int64(row) * width)
        for i in range(width):
            value = load(row_address, i)
            store(
                row_address, i, value / (_F(1) + fast_exp(-value * (_F(slope) + _F(cubic) * value * value)))
            )


@compiled(parallel=True)
def gelu(x: int, rows: int, width: int) -> None:
    """Applies the erf form of GELU in place, with erfc from Abramowitz and Stegun's formula 7.1.26."""
    for row in prange(rows):
        row_address = at(0.0, x, np.int64(row) * width)
        for i in range(width):
            value = load(row_address, i)
            t = _F(1) / (_F(1) + _F(0.3275911 * 0.5**0.5) * abs(value))
            series = _F(1.421413741) + t * (_F(-1.453152027) + t * _F(1.061405429))
            erfc = (
                t
                * (_F(0.254829592) + t * (_F(-0.284496736) + t * series))
                * fast_exp(_F(-0.5) * value * value)
            )
            store(row_address, i, _F(0.5) * (value + abs(value) * (_F(1) - erfc)))
