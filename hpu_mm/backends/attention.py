"""This module defines the paged KV cache, the block table, and the attention that back ends implement."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.kernels import Kernels
from hpu_mm.spec import AttentionSpec


class Slots(NamedTuple):
    """`Slots` wraps one tensor of a paged cache, such as a layer's keys, with one slot for each token.

    The tensor's shape is [blocks x block size, *slot shape].
    """

    data: Tensor
    # These are the [slots, 1] scales of an FP8 cache. Each slot has a scale, so nothing needs calibration.
    scales: Tensor | None = None

    def write(self, kernels: Kernels, slot_mapping: Tensor, x: Tensor) -> "Slots":
        """Stores the rows of `x` in the slots that `slot_mapping` names.

        Returns only the written slots, rounded as the cache holds them.
        """
        if self.scales is None:
            stored = x.to(self.data.dtype)
            self.data.index_copy_(0, slot_mapping, stored)
            return Slots(stored)
        rows = x.flatten(1)
        scales = kernels.fp8_scales(rows).to(self.scales.dtype)
        codes = kernels.to_fp8(rows, scales.float()).view(x.shape)
        self.scales.index_copy_(0, slot_mapping, scales)
        kernels.copy_rows(self.data, slot_mapping, codes)
        return Slots(codes, scales)

    def read(self, kernels: Kernels, dtype: torch.dtype) -> Tensor:
        """Returns the values of all the slots in `dtype`, dequantized if they are FP8."""
        if self.scales is None:
            return self.data.to(dtype)
        return kernels.from_fp8(self.data.flatten(1), self.scales.float(), dtype).view(self.data.shape)

    def select(self, block_ids: Tensor, block_size: int) -> "Slots":
        """Returns a copy of the slots of the blocks `block_ids`, stored as the cache stores them."""

        def copy(x: Tensor) -> Tensor:
            return x.unflatten(0, (-1, block_size)).index_select(0, block_ids).flatten(0, 1)

        return Slots(copy(self.data), None if self.scales is None else copy(self.scales))

    def places(self, first: int, count: int, block_size: int) -> "Slots":
        """Returns a view of the slots of `count` neighbouring blocks, from the place `first` on."""
        part = slice(first * block_size, (first + count) * block_size)
        return Slots(self.data[part], None if self.scales is None else self.scales[part])

    def gather(self, kernels: Kernels, block_ids: Tensor, block_size: int, dtype: torch.dtype) -> Tensor:
        """Returns a copy of the blocks `block_ids` in `dtype`, as [blocks, block size, *slot shape]."""
        return self.select(block_ids, block_size).read(kernels, dtype).unflatten(0, (-1, block_size))

    def copy_blocks(self, kernels: Kernels, sources: Tensor, targets: Tensor, block_size: int) -> None:
        """Copies the blocks `sources` to `targets`. Reads precede writes, so two blocks can swap."""
        offsets = torch.arange(block_size, device=targets.device)
        slots = (targets[:, None] * block_size + offsets).flatten()
        for tensor, rows in zip(self, self.select(sources, block_size), strict=True):
            if tensor is not None and rows is not None:
                kernels.copy_rows(tensor, slots, rows)


class KVCache(NamedTuple):
    """A `KVCache` holds one layer's paged keys and values.

    Each slot holds one token's key or value, as [KV heads, head dim].
    """

    keys: Slots
    values: Slots

    def write(self, kernels: Kernels, slot_mapping: Tensor, keys: Tensor, values: Tensor) -> "KVCache":
        """Stores new keys and values, and returns only the written slots, rounded as the cache holds them."""
        return KVCache(
            self.keys.write(kernels, slot_mapping, keys), self.values.write(kernels, slot_mapping, values)
        )

    def gather(
        self, kernels: Kernels, block_ids: Tensor, block_size: int, dtype: torch.dtype
    ) -> list[Tensor]:
        """Copies the blocks' keys and values into `dtype`, each as [blocks, block size, heads, head dim]."""
        return [slots.gather(kernels, block_ids, block_size, dtype) for slots in self]


class BlockTable(NamedTuple):
    """A block table lists the cache blocks that a step reads, in one flat list for the whole batch.

    A flat list avoids padding every sequence to the longest. Each entry says that the queries from
    `query_start` up to `query_end` see the first `num_slots` slots of one block. A padding entry is all
    zeros.
    """

    block_ids: Tensor
    num_slots: Tensor
    query_start: Tensor
    query_end: Tensor


class AttentionInputs(NamedTuple):
    """`AttentionInputs` describes one step's batch, so that attention can build its masks for one cache.

    In prefill, the block table of self-attention lists only the context before each chunk.
    """

    is_decode: bool
    num_queries: int
    block_size: int
    block_table: BlockTable
    # Only self-attention uses the next three fields. `slot_mapping` gives the cache slot to which each
    # token's key and value are written.
    slot_mapping: Tensor | None = None
    # This gives, for each token, the index of its prefill chunk's first token in the packed batch.
    chunk_start: Tensor | None = None
    # This is true if the step is one prompt without cached context, for which plain causal attention is
    # enough.
    is_one_prompt: bool = False
    # This gives each block's first key position in the packed batch, which is negative for earlier context.
    # Only layers with a sliding window need it.
    block_starts: Tensor | None = None
    # This gives, for each token of a media item, the index in the packed batch just past that item. Only
    # layers whose media tokens attend to each other in both directions need it.
    item_ends: Tensor | None = None
    # If this is true, the block table has an entry for each of the cache's first blocks after the null block,
    # and its `block_ids` are not used. A block that no query reads has a padding entry.
    in_place: bool = False
    # In prefill, a layer that shares another's KV cache may have queries for only these of the `num_queries`
    # tokens. Unpadded, they are the last tokens of every chunk, in order.
    query_indices: Tensor | None = None
    # In a padded verify step, each row has this many consecutive queries. The block table then counts rows,
    # as in a plain decode step, and `block_starts` is relative to the position of each row's first query.
    query_len: int = 1
    # In decode, no query sees this many leading slots of each block. Only a row's first block may hide any.
    first_slots: Tensor | None = None


def selected(x: Tensor, indices: Tensor | None, dim: int = 0) -> Tensor:
    """Returns the entries of `x` at `indices` along `dim`, or all of `x` if there are no indices."""
    return x if indices is None else x.index_select(dim, indices)


class Attention(ABC):
    """This interface computes one layer's paged attention.

    A layer gets the back end's implementation from `backend.attention`.
    """

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    @abstractmethod
    def prepare(self, inputs: AttentionInputs) -> Any:
        """Builds the attention metadata (masks and tables) of one step.

        Layers with equal specs may share it.
        """

    @abstractmethod
    def __call__(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, metadata: Any, cache: KVCache
    ) -> Tensor:
        """Writes `key` and `value` to `cache`, and returns the attention output for `query`.

        The tensors are [tokens, heads, head dim], and `metadata` is the result of `prepare`. Cross-attention
        passes no key or value, because the encoder has already filled its cache. Nor does a layer that shares
        an earlier layer's KV cache, to which that layer has already written the step's tokens.
        """
