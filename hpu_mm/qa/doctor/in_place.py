"""This probe tries what in-place decode assumes of a device, from a block's swap to its attention."""

import torch
from torch import Tensor

from hpu_mm.backends.attention import AttentionInputs, BlockTable, KVCache, Slots
from hpu_mm.backends.base import Backend
from hpu_mm.backends.kernels import FP8
from hpu_mm.backends.static_attention import StaticAttention
from hpu_mm.spec import AttentionSpec

_BLOCK = 8
_SLOT_SHAPE = (2, 64)
_MAX_ERROR = 0.12  # FP8's rounding costs about 4%, and a stale or misplaced token costs far more.


def in_place_decode(backend: Backend, is_fp8: bool) -> None:
    """Probes that a replayed graph's slice of a cache sees what a swap and the graph itself have written.

    One sequence starts with four tokens in block 3, which swaps with block 1, and then decodes two more.
    """
    kernels = backend.kernels
    attention = StaticAttention(AttentionSpec("self", *_SLOT_SHAPE), kernels, backend.activation_dtype)
    data = [backend.zeros(4 * _BLOCK, *_SLOT_SHAPE, dtype=FP8 if is_fp8 else None) for _ in KVCache._fields]
    cache = KVCache(*(Slots(x, backend.zeros(len(x), 1) if is_fp8 else None) for x in data))

    def write_and_swap(cache: KVCache, tokens: Tensor, slots: Tensor, pair: Tensor) -> KVCache:
        cache.write(kernels, slots, tokens[0], tokens[1])
        for tensor in cache:
            tensor.copy_blocks(kernels, pair[0], pair[1], _BLOCK)
        return cache

    def decode(cache: KVCache, token: Tensor, table: Tensor, slot: Tensor) -> Tensor:
        metadata = attention.prepare(
            AttentionInputs(True, 1, _BLOCK, BlockTable(*table), slot, in_place=True)
        )
        return attention(token[0], token[0], token[1], metadata, cache)

    # Each query is its token's key, so a result depends most on the slot that its own step has written.
    tokens = torch.randn(2, 6, *_SLOT_SHAPE) / 2
    slots, pair = torch.arange(4) + 3 * _BLOCK, torch.tensor([[3, 1], [1, 3]])
    run = backend.graph(backend.region(write_and_swap))
    run(cache, backend.place(tokens[:, :4]), backend.upload(slots), backend.upload(pair))
    step = backend.graph(backend.region(decode))
    for length in (5, 6):
        table = torch.tensor([[0, 0], [length, 0], [0, 0], [1, 0]])
        token, slot = backend.place(tokens[:, length - 1 : length]), torch.tensor([_BLOCK + length - 1])
        found = backend.download(step(cache, token, backend.upload(table), backend.upload(slot)))[0]
        keys, values = tokens[:, :length].transpose(1, 2)
        wanted = torch.nn.functional.scaled_dot_product_attention(keys[:, -1:], keys, values)[:, 0]
        if not (error := float((found - wanted).norm() / wanted.norm())) < _MAX_ERROR:
            raise AssertionError(f"the result differs from the CPU's by {error:.0%}")
