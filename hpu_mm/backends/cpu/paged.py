"""This module implements paged decode attention, which reads the bfloat16 cache blocks in place.

Each sequence has one query.
"""

from typing import Any

import numpy as np
from numba import prange

from hpu_mm.backends.cpu.loops import compiled, softmax
from hpu_mm.backends.cpu.products import (
    STRIP,
    STRIP_ROWS,
    TILE,
    WIDE,
    dots_with_several,
    multiply_strip,
)
from hpu_mm.backends.cpu.simd import at, store

_F = np.float32


@compiled()
def _score(query: Any, keys: int, blocks: Any, sizes: Any, scores: Any) -> None:
    """Writes to `scores` the dot products of one KV head's query heads with one sequence's cached keys."""
    block_size, kv_heads, group, dim = sizes
    length = scores.shape[1]
    dtype_tag, address, first = query
    stride = 2 * kv_heads * dim
    for start in range(0, length, block_size):
        block = keys + blocks[start // block_size] * block_size * stride
        used = min(block_size, length - start)
        for slot in range(0, used, TILE):
            for head in range(0, group, WIDE):
                heads = at(dtype_tag, address, first + head * dim)
                sums = dots_with_several(
                    block + slot * stride, stride, used - slot, heads, dim, group - head, dim
                )
                for j in range(min(WIDE, group - head)):
                    for i in range(min(TILE, used - slot)):
                        scores[head + j, start + slot + i] = sums[j * TILE + i]


@compiled()
def _add_values(weights: Any, values: int, blocks: Any, sizes: Any, attn_output: Any) -> None:
    """Adds to `attn_output` one sequence's cached values, weighted by the attention `weights`."""
    block_size, kv_heads, group, dim = sizes
    length = weights.shape[1]
    stride = 2 * kv_heads * dim
    for start in range(0, length, block_size):
        block = values + blocks[start // block_size] * block_size * stride
        used = min(block_size, length - start)
        for head in range(0, group, STRIP_ROWS):
            head_weights = (np.int64(weights.ctypes.data) + 4 * (head * length + start), 4 * length)
            for channel in range(0, dim, STRIP):
                sums = (np.int64(attn_output.ctypes.data) + 4 * (head * dim + channel), 4 * dim)
                multiply_strip(sums, sums, head_weights, (block + 2 * channel, stride), group - head, used)


@compiled()
def _attend_group(query: Any, cache: Any, out: Any, blocks: Any, length: int, sizes: Any) -> None:
    """Computes attention over one sequence's blocks, for the query heads that share one KV head."""
    _, _, group, dim = sizes
    scores = np.empty((group, length), np.float32)
    attn_output = np.zeros(group * dim, np.float32)
    _score(query, cache[0], blocks, sizes, scores)
    for head in range(group):
        softmax(scores[head], _F(dim**-0.5))
    _add_values(scores, cache[1], blocks, sizes, attn_output)
    for i in range(group * dim):
        store(out, i, attn_output[i])


@compiled()
def index_rows(num_slots: Any, query_start: Any, rows: Any) -> None:
    """Fills `rows` with each sequence's first entry in the block table and its length in slots."""
    rows[:] = 0
    for entry in range(len(num_slots)):
        if not num_slots[entry]:  # the remaining entries are padding
            break
        row = rows[query_start[entry]]
        if not row[1]:
            row[0] = entry
        row[1] += num_slots[entry]


@compiled(parallel=True)
def attend(
    dtype_tag: Any,
    query: int,
    stride: int,
    cache: Any,
    out: int,
    blocks: Any,
    rows: Any,
    sizes: Any,
    threads: int,
) -> None:
    """Computes decode attention for a batch, with one task for each sequence and KV head.

    `rows` holds each sequence's first entry in `blocks` and its length in slots.
    """
    _, kv_heads, group, dim = sizes
    keys, values = cache
    for thread in prange(threads):
        # Tasks are assigned to the threads round robin, which balances sequences of different lengths.
        for task in range(np.int64(thread), len(rows) * kv_heads, threads):
            row, head = divmod(task, kv_heads)
            group_query = (dtype_tag, query, row * stride + head * group * dim)
            target = at(dtype_tag, out, task * group * dim)
            head_cache = keys + 2 * head * dim, values + 2 * head * dim
            _attend_group(group_query, head_cache, target, blocks[rows[row, 0] :], rows[row, 1], sizes)
