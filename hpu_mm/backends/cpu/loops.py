"""The bfloat16 kernels of a decode step, compiled by Numba. Tensors arrive as bare addresses."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import prange

from hpu_mm.backends.cpu.simd import TILE, WIDE, dots_with_one, dots_with_several, load, power_of_two, store

_F = np.float32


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
            sums = dots_with_one(tile, stride, count, x, stride, 1, inputs)
            for i in range(count):
                store(out, column + i, sums[i] + (load(bias, column + i) if bias else _F(0)))
            continue
        for row in range(0, rows, WIDE):
            wide = dots_with_several(tile, stride, count, x + row * stride, stride, rows - row, inputs)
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
def rms_norm(x: int, weight: int, out: int, rows: int, width: int, eps: float) -> None:
    for row in range(rows):
        source, target, squares = x + 2 * row * width, out + 2 * row * width, _F(0)
        for i in range(width):
            squares += load(source, i) * load(source, i)
        scale = _F(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            store(target, i, load(source, i) * scale * load(weight, i))


@compiled()
def rotate(x: int, stride: int, cos: int, sin: int, out: int, tokens: int, heads: int, dim: int) -> None:
    half = dim // 2
    for token in range(tokens):
        cosines, sines = cos + 2 * token * dim, sin + 2 * token * dim
        for head in range(heads):
            source, target = x + 2 * (token * stride + head * dim), out + 2 * (token * heads + head) * dim
            for i in range(half):
                store(target, i, load(source, i) * load(cosines, i) - load(source, half + i) * load(sines, i))
            for i in range(half):
                store(
                    target,
                    half + i,
                    load(source, half + i) * load(cosines, i) + load(source, i) * load(sines, i),
                )


@compiled()
def fast_exp(x: Any) -> Any:
    """To six digits. Unlike the library's, it is vectorized."""
    twos = min(max(x * _F(1.442695041), _F(-126)), _F(126))
    whole = np.floor(twos + _F(0.5))
    r = (twos - whole) * _F(0.693147181)
    series = _F(1) + r * (_F(1) + r * (_F(1 / 2) + r * (_F(1 / 6) + r * (_F(1 / 24) + r * _F(1 / 120)))))
    return series * power_of_two(np.int32(whole))


@compiled()
def gated_silu(x: int, out: int, rows: int, width: int) -> None:
    for row in range(rows):
        gates, ups, target = x + 4 * row * width, x + (4 * row + 2) * width, out + 2 * row * width
        for i in range(width):
            store(target, i, load(gates, i) / (_F(1) + fast_exp(-load(gates, i))) * load(ups, i))


@compiled()
def copy_to_slots(x: int, stride: int, cache: int, slots: Any, width: int) -> None:
    for row in range(len(slots)):
        source, target = x + 2 * row * stride, cache + 2 * slots[row] * width
        for i in range(width):
            store(target, i, load(source, i))


@compiled()
def _attend_group(query: int, keys: int, values: int, out: int, pages: Any, length: int, sizes: Any) -> None:
    """The query heads that share one key head, over one row's pages, read in place."""
    page_size, kv_heads, group, dim = sizes
    stride, scores = 2 * kv_heads * dim, np.empty((group, length), np.float32)
    for start in range(0, length, page_size):
        page, used = keys + pages[start // page_size] * page_size * stride, min(page_size, length - start)
        for slot in range(0, used, TILE):
            for head in range(0, group, WIDE):
                sums = dots_with_several(
                    page + slot * stride,
                    stride,
                    used - slot,
                    query + 2 * head * dim,
                    2 * dim,
                    group - head,
                    dim,
                )
                for j in range(min(WIDE, group - head)):
                    for i in range(min(TILE, used - slot)):
                        scores[head + j, start + slot + i] = sums[j * TILE + i]
    seen, scale = np.empty(dim, np.float32), _F(dim**-0.5)
    for head in range(group):
        weights, top, total = scores[head], scores[head].max(), _F(0)
        for i in range(length):
            weights[i] = fast_exp((weights[i] - top) * scale)
            total += weights[i]
        seen[:] = 0
        for start in range(0, length, page_size):
            page, used = (
                values + pages[start // page_size] * page_size * stride,
                min(page_size, length - start),
            )
            for slot in range(0, used - 3, 4):
                at, (a, b, c, d) = page + slot * stride, weights[start + slot : start + slot + 4]
                for i in range(dim):
                    first = a * load(at, i) + b * load(at + stride, i)
                    seen[i] += first + c * load(at + 2 * stride, i) + d * load(at + 3 * stride, i)
            for slot in range(used - used % 4, used):
                for i in range(dim):
                    seen[i] += weights[start + slot] * load(page + slot * stride, i)
        for i in range(dim):
            store(out, head * dim + i, seen[i] / total)


@compiled(parallel=True)
def attend(
    query: int, stride: int, keys: int, values: int, out: int, pages: Any, rows: Any, sizes: Any, threads: int
) -> None:
    """One query for each of `rows`, which are its first entry in `pages` and its length."""
    _, kv_heads, group, dim = sizes
    for thread in prange(threads):
        for task in range(
            np.int64(thread), len(rows) * kv_heads, threads
        ):  # in turns, as rows differ in length
            row, head = divmod(task, kv_heads)
            own, target = query + 2 * (row * stride + head * group * dim), out + 2 * task * group * dim
            _attend_group(
                own,
                keys + 2 * head * dim,
                values + 2 * head * dim,
                target,
                pages[rows[row, 0] :],
                rows[row, 1],
                sizes,
            )
