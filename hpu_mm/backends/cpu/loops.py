"""Our kernels over bfloat16 weights and caches, compiled by Numba.

Tensors arrive as bare addresses. `like` is a float where activations are float32, and otherwise an integer.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import prange

from hpu_mm.backends.cpu.simd import (
    STRIP,
    STRIP_ROWS,
    TILE,
    WIDE,
    at,
    dots_with_one,
    dots_with_several,
    largest,
    load,
    multiply_strip,
    power_of_two,
    store,
)

_F = np.float32
_FAINTEST = _F(-60)  # fainter weights would become subnormal, which Intel's processors multiply slowly


def compiled(parallel: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        options = {
            "nogil": True,
            "fastmath": {"reassoc", "contract", "nsz"},
            "error_model": "numpy",
            "parallel": parallel,
        }
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder can hold the cache
            return numba.njit(**options)(function)

    return decorate


@compiled()
def linear_part(
    x: int, weight: int, bias: int, out: int, rows: int, outputs: int, inputs: int, first: int, end: int
) -> None:
    stride = 2 * inputs
    for column in range(first, end, TILE):
        tile, count = weight + column * stride, min(TILE, end - column)
        if rows == 1:
            sums = dots_with_one(tile, stride, count, x, inputs, 1, inputs)
            for i in range(count):
                store(out, column + i, sums[i] + (load(bias, column + i) if bias else _F(0)))
            continue
        for row in range(0, rows, WIDE):
            wide = dots_with_several(tile, stride, count, x + row * stride, inputs, rows - row, inputs)
            for j in range(min(WIDE, rows - row)):
                for i in range(count):
                    added = load(bias, column + i) if bias else _F(0)
                    store(out, (row + j) * outputs + column + i, wide[j * TILE + i] + added)


@compiled(parallel=True)
def linear(
    x: int, weight: int, bias: int, out: int, rows: int, outputs: int, inputs: int, threads: int
) -> None:
    share = -(-outputs // (32 * threads)) * 32  # whole cache lines of the result
    for thread in prange(threads):
        first = np.int64(thread) * share
        linear_part(x, weight, bias, out, rows, outputs, inputs, first, min(outputs, first + share))


@compiled()
def rms_norm(like: Any, x: int, weight: int, out: int, rows: int, width: int, eps: float) -> None:
    weights = at(like, weight, 0)
    for row in range(rows):
        source, target, squares = at(like, x, row * width), at(like, out, row * width), _F(0)
        for i in range(width):
            squares += load(source, i) * load(source, i)
        scale = _F(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            store(target, i, load(source, i) * scale * load(weights, i))


@compiled()
def rotate(like: Any, x: int, stride: int, cos: int, sin: int, out: int, shape: Any) -> None:
    tokens, heads, dim = shape
    half = dim // 2
    for token in range(tokens):
        cosines, sines = at(like, cos, token * dim), at(like, sin, token * dim)
        for head in range(heads):
            first, target = token * stride + head * dim, at(like, out, (token * heads + head) * dim)
            low, high = at(like, x, first), at(like, x, first + half)
            for i in range(half):
                store(target, i, load(low, i) * load(cosines, i) - load(high, i) * load(sines, i))
            for i in range(half):
                store(target, half + i, load(high, i) * load(cosines, i) + load(low, i) * load(sines, i))


@compiled()
def fast_exp(x: Any) -> Any:
    """To six digits. Unlike the library's, it is vectorized."""
    twos = min(max(x * _F(1.442695041), _F(-126)), _F(126))
    whole = np.floor(twos + _F(0.5))
    r = (twos - whole) * _F(0.693147181)
    series = _F(1) + r * (_F(1) + r * (_F(1 / 2) + r * (_F(1 / 6) + r * (_F(1 / 24) + r * _F(1 / 120)))))
    return series * power_of_two(np.int32(whole))


@compiled()
def gated_silu(like: Any, x: int, out: int, rows: int, width: int) -> None:
    for row in range(rows):
        gates, ups = at(like, x, 2 * row * width), at(like, x, (2 * row + 1) * width)
        target = at(like, out, row * width)
        for i in range(width):
            store(target, i, load(gates, i) / (_F(1) + fast_exp(-load(gates, i))) * load(ups, i))


@compiled()
def copy_to_slots(like: Any, x: int, stride: int, cache: int, slots: Any, width: int) -> None:
    for row in range(len(slots)):
        source, target = at(like, x, row * stride), cache + 2 * slots[row] * width
        for i in range(width):
            store(target, i, load(source, i))


@compiled()
def _score(query: Any, keys: int, pages: Any, sizes: Any, scores: Any) -> None:
    (page_size, kv_heads, group, dim), length = sizes, scores.shape[1]
    like, address, first = query
    stride = 2 * kv_heads * dim
    for start in range(0, length, page_size):
        page, used = keys + pages[start // page_size] * page_size * stride, min(page_size, length - start)
        for slot in range(0, used, TILE):
            for head in range(0, group, WIDE):
                heads = at(like, address, first + head * dim)
                sums = dots_with_several(
                    page + slot * stride, stride, used - slot, heads, dim, group - head, dim
                )
                for j in range(min(WIDE, group - head)):
                    for i in range(min(TILE, used - slot)):
                        scores[head + j, start + slot + i] = sums[j * TILE + i]


@compiled()
def softmax(scores: Any, scale: Any) -> None:
    top, total = largest(scores.ctypes.data, len(scores)), _F(0)
    for i in range(len(scores)):
        scores[i] = fast_exp(max((scores[i] - top) * scale, _FAINTEST))
        total += scores[i]
    for i in range(len(scores)):
        scores[i] *= _F(1) / total


@compiled()
def _add_values(weights: Any, values: int, pages: Any, sizes: Any, seen: Any) -> None:
    (page_size, kv_heads, group, dim), length = sizes, weights.shape[1]
    stride = 2 * kv_heads * dim
    for start in range(0, length, page_size):
        page, used = values + pages[start // page_size] * page_size * stride, min(page_size, length - start)
        for head in range(0, group, STRIP_ROWS):
            own = (np.int64(weights.ctypes.data) + 4 * (head * length + start), 4 * length)
            for channel in range(0, dim, STRIP):
                sums = (np.int64(seen.ctypes.data) + 4 * (head * dim + channel), 4 * dim)
                multiply_strip(sums, sums, own, (page + 2 * channel, stride), group - head, used)


@compiled()
def _attend_group(query: Any, cache: Any, out: Any, pages: Any, length: int, sizes: Any) -> None:
    """The query heads that share one key head, over one row's pages, read in place."""
    _, _, group, dim = sizes
    scores, seen = np.empty((group, length), np.float32), np.zeros(group * dim, np.float32)
    _score(query, cache[0], pages, sizes, scores)
    for head in range(group):
        softmax(scores[head], _F(dim**-0.5))
    _add_values(scores, cache[1], pages, sizes, seen)
    for i in range(group * dim):
        store(out, i, seen[i])


@compiled(parallel=True)
def attend(
    like: Any, query: int, stride: int, cache: Any, out: int, pages: Any, rows: Any, sizes: Any, threads: int
) -> None:
    """One query for each of `rows`, which are its first entry in `pages` and its length."""
    (_, kv_heads, group, dim), (keys, values) = sizes, cache
    for thread in prange(threads):
        # The threads take turns, as rows differ in length.
        for task in range(np.int64(thread), len(rows) * kv_heads, threads):
            row, head = divmod(task, kv_heads)
            own, target = (like, query, row * stride + head * group * dim), at(like, out, task * group * dim)
            own_cache = keys + 2 * head * dim, values + 2 * head * dim
            _attend_group(own, own_cache, target, pages[rows[row, 0] :], rows[row, 1], sizes)
