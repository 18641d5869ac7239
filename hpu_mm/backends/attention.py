"""What a decoder layer gets beside its hidden states, and the attention that a back end supplies to it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.kernels import Kernels
from hpu_mm.spec import AttentionSpec


class Slots(NamedTuple):
    """One tensor of a cache, as [blocks x block size, *slot shape]."""

    data: Tensor
    scales: Tensor | None = None  # in FP8, [slots, 1]: each has its own, so nothing needs calibrating

    def write(self, kernels: Kernels, slot_mapping: Tensor, x: Tensor) -> "Slots":
        """Stores `x` in those slots. Returns the new slots alone, rounded as the cache holds them."""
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
        """Returns the values of all these slots in `dtype`."""
        if self.scales is None:
            return self.data.to(dtype)
        return kernels.from_fp8(self.data.flatten(1), self.scales.float(), dtype).view(self.data.shape)

    def gather(self, kernels: Kernels, block_ids: Tensor, block_size: int, dtype: torch.dtype) -> Tensor:
        """A copy of those blocks, as [blocks, block size, *slot shape]."""
        blocks = self.data.unflatten(0, (-1, block_size)).index_select(0, block_ids)
        scales = self.scales
        if scales is not None:
            scales = scales.view(-1, block_size).index_select(0, block_ids).view(-1, 1)
        return Slots(blocks.flatten(0, 1), scales).read(kernels, dtype).view(blocks.shape)


class KVCache(NamedTuple):
    """Of one layer. A slot is [heads, dim]."""

    keys: Slots
    values: Slots

    def write(self, kernels: Kernels, slot_mapping: Tensor, keys: Tensor, values: Tensor) -> "KVCache":
        """Returns the new slots alone, rounded as the cache holds them."""
        return KVCache(
            self.keys.write(kernels, slot_mapping, keys), self.values.write(kernels, slot_mapping, values)
        )

    def gather(
        self, kernels: Kernels, block_ids: Tensor, block_size: int, dtype: torch.dtype
    ) -> list[Tensor]:
        return [slots.gather(kernels, block_ids, block_size, dtype) for slots in self]


class BlockTable(NamedTuple):
    """One flat list for the whole batch, so that no row is padded to the longest.

    In each entry, the queries `query_start` to `query_end` see the first `num_slots` slots of a block.
    A padding entry is all zeros.
    """

    block_ids: Tensor
    num_slots: Tensor
    query_start: Tensor
    query_end: Tensor


class AttentionInputs(NamedTuple):
    """What a step says about one cache. In prefill, the table has only the context before each chunk."""

    is_decode: bool
    num_queries: int
    block_size: int
    block_table: BlockTable
    # For each token, in self-attention:
    slot_mapping: Tensor | None = None  # where its key and value go
    chunk_start: Tensor | None = None  # the index at which its chunk starts
    is_one_prompt: bool = False  # with no context, so plain causal attention will do
    # As indices among the step's tokens, and only for a model that needs them:
    block_starts: Tensor | None = None  # of each table entry's first slot; below 0 for much of a context
    item_ends: Tensor | None = None  # for each token of a media item, of the token after that item


class Attention(ABC):
    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    @abstractmethod
    def prepare(self, inputs: AttentionInputs) -> Any:
        """The masks and tables for one step. Layers with equal specs may share them."""

    @abstractmethod
    def __call__(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, metadata: Any, cache: KVCache
    ) -> Tensor:
        """Over [tokens, heads, dim]. It also caches the key and value, of which cross-attention has none."""
