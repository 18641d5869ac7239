"""This module implements flash attention in bfloat16 for many queries, as in prefill and in encoders.

Without AMX, torch's attention reaches only an eighth of the matmul rate. Here the queries lie along the
vector lanes in both matmuls, so the softmax needs no sum across lanes.
"""

from typing import Any

import numpy as np
from numba import prange

from hpu_mm.backends.cpu.loops import compiled, fast_exp
from hpu_mm.backends.cpu.products import PANEL, TILE, add_panel
from hpu_mm.backends.cpu.simd import load, load_pair, pair_of, store

_F = np.float32
_KEYS_AT_ONCE = 96  # the scores of this many keys fit in the L1 cache
_MASKED = _F(-1e30)


@compiled()
def _online_softmax(
    scores: Any, count: int, top: Any, total: Any, pairs: Any, attn_output: Any, rescale: Any
) -> None:
    """Runs one step of the online softmax, over the scores of `count` keys.

    The function writes the unnormalized weights to `pairs` as packed bfloat16. It updates the running maximum
    `top` and the running sum `total`, and rescales `attn_output` to the new maximum.
    """
    rescale[:] = top
    for key in range(count):
        for lane in range(PANEL):
            top[lane] = scores[key, lane] if scores[key, lane] > top[lane] else top[lane]
    for lane in range(PANEL):
        rescale[lane] = fast_exp(rescale[lane] - top[lane])
        total[lane] *= rescale[lane]
    for channel in range(len(attn_output)):
        for lane in range(PANEL):
            attn_output[channel, lane] *= rescale[lane]
    scores[count] = 2 * _MASKED
    for pair in range((count + 1) // 2):
        for lane in range(PANEL):
            a = fast_exp(scores[2 * pair, lane] - top[lane])
            b = fast_exp(scores[2 * pair + 1, lane] - top[lane])
            total[lane] += a + b
            pairs[pair, lane] = pair_of(a, b)


@compiled()
def _attend_panel(
    query: Any, keys: Any, values: Any, mask: Any, out: Any, sizes: Any, first: int, causal: bool
) -> None:
    """Computes attention for up to PANEL queries from index `first`, for every head.

    Each tensor is passed as its address and its strides in bytes.
    """
    heads, kv_heads, queries, length, dim = sizes
    lanes = min(PANEL, queries - first)
    scale = _F(dim**-0.5)
    length = min(length, first + lanes) if causal else length
    added = np.zeros((length if mask[0] or causal else 0, PANEL), np.float32)
    for start in range(0, len(added), 32):
        for lane in range(lanes):
            for key in range(start, min(start + 32, length)):
                bias = load(mask[0] + (first + lane) * mask[1], key) if mask[0] else _F(0)
                added[key, lane] = _MASKED if causal and key > first + lane else bias

    packed = np.zeros((dim // 2, PANEL), np.int32)
    pairs = np.empty((_KEYS_AT_ONCE // 2, PANEL), np.int32)
    scores = np.empty((_KEYS_AT_ONCE + TILE, PANEL), np.float32)
    attn_output = np.empty((dim + TILE, PANEL), np.float32)
    top = np.empty(PANEL, np.float32)
    total = np.empty(PANEL, np.float32)
    rescale = np.empty(PANEL, np.float32)
    for head in range(heads):
        head_keys = keys[0] + head * kv_heads // heads * keys[1]
        head_values = values[0] + head * kv_heads // heads * values[1]
        for lane in range(lanes):
            for pair in range(dim // 2):
                packed[pair, lane] = load_pair(query[0] + head * query[1] + (first + lane) * query[2], pair)
        top[:] = _MASKED
        total[:] = 0
        attn_output[:] = 0
        for start in range(0, length, _KEYS_AT_ONCE):
            count = min(_KEYS_AT_ONCE, length - start)
            scores[:] = 0
            for key in range(0, count, TILE):
                add_panel(
                    scores[key:].ctypes.data,
                    head_keys + (start + key) * keys[2],
                    keys[2],
                    count - key,
                    packed.ctypes.data,
                    dim // 2,
                )
            for key in range(count):
                for lane in range(PANEL):
                    scores[key, lane] = scores[key, lane] * scale + (
                        added[start + key, lane] if len(added) else _F(0)
                    )
            _online_softmax(scores, count, top, total, pairs, attn_output, rescale)
            for channel in range(0, dim, TILE):
                row = head_values + channel * values[2] + 2 * start
                add_panel(
                    attn_output[channel:].ctypes.data,
                    row,
                    values[2],
                    dim - channel,
                    pairs.ctypes.data,
                    (count + 1) // 2,
                )
        for lane in range(lanes):
            for channel in range(dim):
                store(
                    out[0] + head * out[1] + (first + lane) * out[2],
                    channel,
                    attn_output[channel, lane] / total[lane],
                )


@compiled(parallel=True)
def attention(
    query: Any,
    keys: Any,
    values: Any,
    mask: Any,
    out: Any,
    batch: int,
    sizes: Any,
    causal: bool,
    threads: int,
) -> None:
    """Computes attention for a batch, and assigns groups of PANEL queries to the threads round robin.

    Each tensor is passed as its address and its strides in bytes, the batch's stride first. `values` must be
    transposed to [batch, heads, dim, keys], with the keys padded to an even number.
    """
    blocks = -(-sizes[2] // PANEL)
    for thread in prange(threads):
        for task in range(np.int64(thread), batch * blocks, threads):
            item, block = divmod(task, blocks)
            item_mask = (mask[0] + item * mask[1], mask[3])
            _attend_panel(
                _at(query, item),
                _at(keys, item),
                _at(values, item),
                item_mask,
                _at(out, item),
                sizes,
                block * PANEL,
                causal,
            )


@compiled()
def _at(tensor: Any, item: int) -> tuple[int, int, int]:
    """Returns the address and the remaining strides of one item of a batched tensor."""
    return tensor[0] + item * tensor[1], tensor[2], tensor[3]
