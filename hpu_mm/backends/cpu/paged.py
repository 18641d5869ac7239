"""This module implements paged decode attention, which reads the bfloat16 cache blocks in place.

Each sequence has one query.
"""

from typing import Any

import numpy as np
from numba import carray

from hpu_mm.backends.cpu.loops import fast_exp
from hpu_mm.backends.cpu.products import STRIP, STRIP_ROWS, TILE, WIDE, dots_with_several, multiply_strip
from hpu_mm.backends.cpu.simd import CACHE_LINE, LANES, at, compiled, largest, prefetch, scratch, store
from hpu_mm.backends.cpu.softmax import LOWEST, MIN_EXPONENT

_F = np.float32
_SLOTS_AT_ONCE = 128  # One step of the online softmax covers this many slots.
_SCORE_COLUMNS = _SLOTS_AT_ONCE + LANES
_SOFTMAX_STEP = 32  # The scores are padded to a multiple of this, so that no loop ends in scalar code.


@compiled()
def _next_run(blocks: Any, sizes: Any, start: int, end: int) -> tuple[int, int]:
    """Returns the cache offset in bytes of a sequence's slot `start`, and how many slots follow it in its
    block, up to `end`.
    """
    block_size, kv_heads, _, dim = sizes
    index, slot = divmod(start, block_size)
    return 2 * kv_heads * dim * (blocks[index] * block_size + slot), min(block_size - slot, end - start)


@compiled()
def _score(query: Any, cache: Any, blocks: Any, sizes: Any, start: int, end: int, scores: Any) -> None:
    """Writes to `scores` the dot products of one KV head's query heads with a range of a sequence's keys.

    It also prefetches the values of that range.
    """
    _, kv_heads, group, dim = sizes
    keys, values = cache
    stride = 2 * kv_heads * dim
    done = 0
    while start + done < end:
        offset, used = _next_run(blocks, sizes, start + done, end)
        for slot in range(0, used, TILE):
            tile = offset + slot * stride
            for line in range(0, 2 * dim, CACHE_LINE):
                for i in range(TILE):
                    prefetch(values + tile + i * stride + line)
            for head in range(0, group, WIDE):
                heads = at(query, head * dim)
                sums = dots_with_several(keys + tile, stride, used - slot, heads, dim, group - head, dim)
                for j in range(WIDE):  # `scores` has spare rows and columns for the tile's overhang
                    target = at(scores, (head + j) * _SCORE_COLUMNS + done + slot)
                    for i in range(TILE):
                        store(target, i, sums[j * TILE + i])
        done += used


@compiled()
def _online_softmax(scores: Any, state: Any, attn_output: Any) -> None:
    """Replaces one head's scores with unnormalized weights, and rescales its output to the new maximum.

    `state` holds the running maximum of the scores, and the running sum of the weights.
    """
    scale = _F(len(attn_output) ** -0.5)
    top = max(largest(scores.ctypes.data, len(scores)), state[0])
    rescale = fast_exp(max((state[0] - top) * scale, _F(MIN_EXPONENT)))
    total = state[1] * rescale
    for i in range(len(scores)):
        scores[i] = fast_exp(max((scores[i] - top) * scale, _F(MIN_EXPONENT)))
        total += scores[i]
    for i in range(len(attn_output)):
        attn_output[i] *= rescale
    state[0] = top
    state[1] = total


@compiled()
def _add_values(
    weights: Any, values: int, blocks: Any, sizes: Any, start: int, end: int, attn_output: Any
) -> None:
    """Adds to `attn_output` a range of a sequence's cached values, weighted by the attention `weights`."""
    _, kv_heads, group, dim = sizes
    done = 0
    while start + done < end:
        offset, used = _next_run(blocks, sizes, start + done, end)
        for head in range(0, group, STRIP_ROWS):
            head_weights = (np.int64(weights[head, done:].ctypes.data), weights.strides[0])
            for channel in range(0, dim, STRIP):
                sums = (np.int64(attn_output[head, channel:].ctypes.data), 4 * dim)
                strip = (values + offset + 2 * channel, 2 * kv_heads * dim)
                multiply_strip(sums, sums, head_weights, strip, group - head, used, strip)
        done += used


def index_rows(first: int, end: int, num_slots: Any, query_start: Any, entries: int, rows: Any) -> None:
    """Writes each sequence's first entry in the block table, and its length in slots, to its row of `rows`.

    The kernel runs as a single task.
    """
    table = carray(rows, (end, 2))
    table[:] = 0
    for entry in range(entries):
        if not num_slots[entry]:  # the remaining entries are padding
            break
        row = table[query_start[entry]]
        if not row[1]:
            row[0] = entry
        row[1] += num_slots[entry]


def attend(
    first: int,
    end: int,
    query: Any,
    stride: int,
    keys: int,
    values: int,
    out: Any,
    block_ids: Any,
    rows: Any,
    block_size: int,
    kv_heads: int,
    group: int,
    dim: int,
) -> None:
    """Computes decode attention. Each item is one sequence's group of query heads that share a KV head.

    `rows` holds each sequence's first entry in `block_ids` and its length in slots.
    """
    sizes = block_size, kv_heads, group, dim
    tiles = scratch((group + WIDE) * _SCORE_COLUMNS)
    scores = carray(tiles, (group, _SCORE_COLUMNS))
    attn_output = carray(scratch(group * dim), (group, dim))
    states = carray(scratch(2 * group), (group, 2))
    for item in range(first, end):
        row, kv_head = divmod(item, kv_heads)
        entry, length = rows[2 * row], rows[2 * row + 1]
        blocks = carray(block_ids, entry + -(-length // block_size))[entry:]
        heads = at(query, row * stride + kv_head * group * dim)
        cache = at(keys, kv_head * dim), at(values, kv_head * dim)
        attn_output[:] = 0
        states[:, 0] = LOWEST
        states[:, 1] = 0
        for start in range(0, length, _SLOTS_AT_ONCE):
            stop = min(length, start + _SLOTS_AT_ONCE)
            _score(heads, cache, blocks, sizes, start, stop, tiles)
            padded = stop - start + (start - stop) % _SOFTMAX_STEP
            for head in range(group):
                scores[head, stop - start : padded] = -np.inf
                _online_softmax(scores[head, :padded], states[head], attn_output[head])
            _add_values(scores, cache[1], blocks, sizes, start, stop, attn_output)
        for head in range(group):
            target = at(out, (item * group + head) * dim)
            factor = _F(1) / states[head, 1] if length else _F(0)
            for i in range(dim):
                store(target, i, attn_output[head, i] * factor)
