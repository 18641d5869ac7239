"""This module implements flash attention for many queries, as in prefill and in encoders.

Without AMX, torch's attention in bfloat16 reaches only an eighth of the matmul rate. Here the queries lie
along the vector lanes in both matmuls, so the softmax needs no sum across lanes. The matmuls work on elements
of 4 bytes, each of which is one float32 value or a pair of bfloat16 values.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.cpu.products import PANEL, PANEL_ROWS, multiply_panel, multiply_panel_of_pairs
from hpu_mm.backends.cpu.simd import at, compiled, element_size, load, load_word, raw, scratch, store
from hpu_mm.backends.cpu.softmax import LOWEST, online_softmax, online_softmax_to_pairs
from hpu_mm.utils.numbers import cdiv

_F = np.float32
_KEYS_AT_ONCE = 96  # the scores of this many keys fit in the L1 cache
_ROW_BYTES = 4 * PANEL  # One row of a panel takes this many bytes.


def arguments(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    causal: bool,
    out: Tensor,
    empty: Callable[[Sequence[int]], Tensor],
) -> tuple[Any, ...]:
    """Lays out the operands for `attention`, and returns its items, its items per task and its arguments.

    The operands are [batch, heads, tokens, dim], and `out` is a contiguous [batch, tokens, heads, dim].
    `empty` allocates the contiguous copies of the keys and the values.
    """
    batch, heads, count, dim = query.shape
    _, kv_heads, length, _ = keys.shape
    panels = cdiv(count, PANEL)
    if query.stride(3) != 1:
        query = query.contiguous()
    if query.element_size() == 2:  # each element pairs one channel of two consecutive keys
        values = functional.pad(values, (0, 0, 0, length % 2)).unflatten(2, (-1, 2)).transpose(3, 4)
    keys, values = (empty(x.shape).copy_(x) for x in (keys, values))
    masking: tuple[Any, ...] = (0, 0, 0, 0)
    if mask is not None:
        mask = _in_panels(mask, length, dim).expand(batch, heads, panels, length, PANEL)
        masking = mask.view(torch.int32), *(4 * stride for stride in mask.stride()[:3])
    tensors = query, *query.stride()[:3], keys, values, *masking, out
    return batch * heads * panels, 1, *tensors, heads, kv_heads, count, length, dim, int(causal)


def _in_panels(mask: Tensor, length: int, dim: int) -> Tensor:
    """Returns an additive mask as float32 [batch, heads, panels, keys, PANEL], for unscaled scores.

    An axis along which the mask is broadcast keeps a size of 1, so a mask over keys alone stays small.
    """
    mask = mask[(None,) * (4 - mask.dim())]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    mask = mask.expand(-1, -1, PANEL if mask.shape[2] == 1 else -1, length)
    if spare := -mask.shape[2] % PANEL:
        mask = functional.pad(mask, (0, 0, 0, spare))
    by_key = mask.unflatten(2, (-1, PANEL)).transpose(3, 4)
    return torch.empty(by_key.shape, dtype=torch.float32).copy_(by_key).mul_(dim**0.5)


@compiled()
def _multiply(
    like: Any, out: Any, start: int, x: Any, panel: Any, rows: int, length: int, ahead: Any
) -> None:
    """Computes the [rows, PANEL] matrix out = start + x @ panel, on the kind of elements that `like` has.

    `x` is an address and the strides of its rows and its elements, in bytes.
    `ahead` is the address and the size in bytes of the memory to prefetch meanwhile.
    """
    share = -(-ahead[1] // (-(-rows // PANEL_ROWS) * length))
    for row in range(0, rows, PANEL_ROWS):
        target = (raw(out) + row * _ROW_BYTES, _ROW_BYTES)
        added = (start + row * _ROW_BYTES if start else 0, _ROW_BYTES)
        source = (x[0] + row * x[1], x[1])
        coming = (ahead[0] + row // PANEL_ROWS * length * share, share)
        if element_size(like) == 2:
            multiply_panel_of_pairs(target, added, source, x[2], raw(panel), rows - row, length, coming)
        else:
            multiply_panel(target, added, source, x[2], raw(panel), rows - row, length, coming)


@compiled()
def _load_queries(query: Any, stride: int, lanes: int, depth: int, panel: Any) -> None:
    """Transposes `lanes` queries into a [depth, PANEL] panel. The spare lanes repeat the last query."""
    for lane in range(PANEL):
        source = raw(at(query, min(lane, lanes - 1) * stride))
        for i in range(depth):
            store(panel, i * PANEL + lane, load_word(source, i))


def attention(
    first: int,
    end: int,
    query: Any,
    batch_stride: int,
    head_stride: int,
    token_stride: int,
    keys: Any,
    values: Any,
    mask: int,
    mask_batch_stride: int,
    mask_head_stride: int,
    mask_panel_stride: int,
    out: Any,
    heads: int,
    kv_heads: int,
    count: int,
    length: int,
    dim: int,
    causal: int,
) -> None:
    """Computes attention on the operands from `arguments`. Each item is up to PANEL queries of one head."""
    per_element = 4 // element_size(query)
    depth = dim // per_element
    scale = _F(dim**-0.5 / math.log(2))
    queries = scratch(depth * PANEL)
    scores = scratch(_KEYS_AT_ONCE * PANEL)
    attn_output = scratch(dim * PANEL)
    state = scratch(2 * PANEL)
    panels = -(-count // PANEL)
    for item in range(first, end):
        index, head = divmod(item // panels, heads)
        panel = item % panels
        token = panel * PANEL
        lanes = min(PANEL, count - token)
        kv_head = index * kv_heads + head * kv_heads // heads
        head_keys = at(keys, kv_head * length * dim)
        head_values = at(values, kv_head * (length + length % per_element) * dim)
        head_mask = mask + index * mask_batch_stride + head * mask_head_stride + panel * mask_panel_stride
        source = at(query, index * batch_stride + head * head_stride + token * token_stride)
        _load_queries(source, token_stride, lanes, depth, queries)
        carray(attn_output, dim * PANEL)[:] = 0
        carray(state, (2, PANEL))[0] = LOWEST
        carray(state, (2, PANEL))[1] = 0

        visible = min(length, token + lanes) if causal else length
        for start in range(0, visible, _KEYS_AT_ONCE):
            used = min(_KEYS_AT_ONCE, visible - start)
            # The values are read transposed, so that a row is one channel of consecutive keys.
            by_channel = (raw(at(head_values, start * dim)), 4, 4 * dim)
            some_keys = (raw(at(head_keys, start * dim)), 4 * depth, 4)
            size = 4 * used * depth
            added = head_mask + start * _ROW_BYTES if mask else 0
            _multiply(query, scores, added, some_keys, queries, used, depth, (by_channel[0], size))
            by_key = carray(scores, (_KEYS_AT_ONCE, PANEL))
            if causal:
                for key in range(max(start, token), start + used):
                    by_key[key - start, : key - token] = -np.inf
            if per_element == 2:
                by_key[used : used + used % 2] = -np.inf
                used += used % 2
                online_softmax_to_pairs(scores, used, scale, state, attn_output, dim)
            else:
                online_softmax(scores, used, scale, state, attn_output, dim)
            ahead = (some_keys[0] + size, size)
            _multiply(
                query, attn_output, raw(attn_output), by_channel, scores, dim, used // per_element, ahead
            )

        for lane in range(lanes):
            target = at(out, ((index * count + token + lane) * heads + head) * dim)
            factor = _F(1) / state[PANEL + lane]
            for i in range(dim):
                store(target, i, load(attn_output, i * PANEL + lane) * factor)
