"""This module implements paged attention in fixed shapes, for devices that compile each shape.

Between steps of the same bucket, only the values in the input tensors change.
"""

import warnings
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.attention import Attention, AttentionInputs, KVCache, selected
from hpu_mm.backends.block_products import block_outputs, block_scores, num_terms
from hpu_mm.backends.isolation import fail_rows, is_bounded, is_poisoned, quarantine
from hpu_mm.backends.kernels import MASKED, Kernels
from hpu_mm.spec import AttentionSpec
from hpu_mm.utils.numbers import cdiv

warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")

# Decode attention keeps each of its temporaries below this size, which is a third of a Gaudi 2's SRAM.
MAX_PART_BYTES = 16 * 2**20


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a boolean mask to an additive one: 0 where `visible` is true, and `MASKED` elsewhere.

    It avoids `torch.full` and `torch.zeros`, because an HPU graph would keep their results allocated forever.
    """
    return torch.where(visible, visible.new_zeros(1, dtype=dtype), MASKED)


class StaticMetadata(NamedTuple):
    """`StaticMetadata` holds one step's attention masks, which `StaticAttention.prepare` builds."""

    inputs: AttentionInputs
    # This is the additive [1, 1, queries, keys] mask of a prefill step, or None for plain causal attention.
    mask: Tensor | None = None
    # Only a step with a block table has the next two fields. `is_visible` is [blocks, block size], and is
    # true for the slots that the block's queries may see. In decode, it has an axis for a row's queries
    # between those two.
    is_visible: Tensor | None = None
    block_mapping: Tensor | None = None  # This [queries, blocks] matrix is 1 where a query reads a block.


class StaticAttention(Attention):
    """`StaticAttention` computes paged attention in tensor shapes that depend only on the step's bucket.

    Prefill runs one masked attention over the whole packed batch. Decode runs flat paged attention over the
    first blocks of the cache, in place, or else over a gathered copy of the batch's blocks. A verify step is
    a decode step with several queries a row.
    """

    def __init__(self, spec: AttentionSpec, kernels: Kernels, dtype: torch.dtype) -> None:
        super().__init__(spec)
        self._kernels = kernels
        self._dtype = dtype

    def prepare(self, inputs: AttentionInputs) -> StaticMetadata:
        if inputs.is_decode:
            return self._prepare_decode(inputs)
        window = self.spec.window
        if (
            inputs.is_one_prompt
            and inputs.query_indices is None
            and not self.spec.bidirectional_media
            and inputs.num_queries <= (window or inf)
        ):
            return StaticMetadata(inputs)
        table = inputs.block_table
        device = table.block_ids.device
        index = torch.arange(inputs.num_queries, device=device)
        queries = (index if inputs.query_indices is None else inputs.query_indices)[:, None]
        visible = []
        key_indices = []
        is_visible = block_mapping = None
        if len(table.block_ids):
            offsets = torch.arange(inputs.block_size, device=device)
            reads_block = (queries >= table.query_start) & (queries < table.query_end)
            block_mapping = reads_block.to(self._dtype)
            is_visible = offsets < table.num_slots[:, None]
            if window:
                assert inputs.block_starts is not None
                key_indices.append(inputs.block_starts[:, None] + offsets)
            visible.append((reads_block[:, :, None] & is_visible).flatten(1))
        if inputs.chunk_start is not None:  # self-attention is causal within each chunk
            is_not_ahead = index <= queries
            if self.spec.bidirectional_media:
                assert inputs.item_ends is not None
                is_not_ahead = is_not_ahead | (
                    index < selected(inputs.item_ends, inputs.query_indices)[:, None]
                )
            chunk_start = selected(inputs.chunk_start, inputs.query_indices)
            visible.append((index >= chunk_start[:, None]) & is_not_ahead)
            key_indices.append(index)
        mask = _concat(visible, 1)
        if window:
            mask = mask & (_concat([x.flatten() for x in key_indices], 0) > queries - window)
        return StaticMetadata(inputs, additive_mask(mask, self._dtype)[None, None], is_visible, block_mapping)

    def _prepare_decode(self, inputs: AttentionInputs) -> StaticMetadata:
        """Builds the masks of a decode step, in which each block is visible to the queries of one row."""
        table = inputs.block_table
        device = table.block_ids.device
        rows = torch.arange(inputs.num_queries // inputs.query_len, device=device)[:, None]
        block_mapping = ((rows >= table.query_start) & (rows < table.query_end)).to(self._dtype)
        offsets = torch.arange(inputs.block_size, device=device)
        is_visible = offsets < table.num_slots[:, None, None]
        if inputs.first_slots is not None:
            is_visible = is_visible & (offsets >= inputs.first_slots[:, None, None])
        has_drafts = inputs.query_len > 1 and self.spec.source == "self"
        if self.spec.window or has_drafts:
            assert inputs.block_starts is not None
            keys = (inputs.block_starts - table.query_start)[:, None, None] + offsets
            queries = torch.arange(inputs.query_len, device=device)[:, None]
            if has_drafts:
                is_visible = is_visible & (keys <= queries)
            if self.spec.window:
                is_visible = is_visible & (keys > queries - self.spec.window)
        return StaticMetadata(inputs, None, is_visible, block_mapping)

    def __call__(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        metadata: StaticMetadata,
        cache: KVCache,
    ) -> Tensor:
        inputs = metadata.inputs
        is_failed = ~is_bounded(query)
        written = None
        if key is not None and value is not None:
            assert inputs.slot_mapping is not None
            key, value = quarantine(key), quarantine(value)
            written = cache.write(self._kernels, inputs.slot_mapping, key, value)
            is_failed = is_failed | is_poisoned(key, value)
        # Decode does not check the cached context: a sequence with a poisoned slot has already failed. Nor
        # does it check earlier drafts: a poisoned one samples no token, which rejects the drafts after it.
        if inputs.is_decode:
            attend = self._flat_paged_attention if inputs.query_len == 1 else self._attend_with_drafts
            return fail_rows(attend(query, cache, metadata), is_failed)

        # The prompts' chunks are packed end to end, and one mask covers their cached blocks and their new
        # tokens.
        parts = []
        if len(inputs.block_table.block_ids):
            cached = cache.gather(self._kernels, inputs.block_table.block_ids, inputs.block_size, query.dtype)
            parts.append([blocks.flatten(0, 1) for blocks in cached])
        if self.spec.kv_layer is not None:  # An earlier layer has written the chunks' keys and values.
            assert inputs.slot_mapping is not None
            written = KVCache(*[slots.select(inputs.slot_mapping, 1) for slots in cache])
        # A chunk reads its new keys as the cache rounds them, so a prefix cache hit changes no result.
        if written:
            parts.append([slots.read(self._kernels, query.dtype) for slots in written])
        keys, values = (_concat(list(tensors), 0) for tensors in zip(*parts, strict=True))
        q, k, v = (x.transpose(0, 1)[None] for x in (query, keys, values))
        is_causal = metadata.mask is None
        output = self._kernels.attention(q, k, v, metadata.mask, is_causal, self.spec.float32_scores)
        is_failed = is_failed | _sees_any(is_poisoned(keys, values), metadata)
        return fail_rows(output[0].transpose(0, 1), is_failed)

    def _attend_with_drafts(self, query: Tensor, cache: KVCache, metadata: StaticMetadata) -> Tensor:
        """Computes a verify step's attention, which reads each block once for all the queries of its row.

        A row's queries become further heads of the same KV heads, in the order [KV head, query, head].
        """
        query_len = metadata.inputs.query_len
        kv_heads = cache.keys.data.shape[1]
        by_head = query.reshape(len(query) // query_len, query_len, kv_heads, -1).transpose(1, 2)
        folded = by_head.reshape(len(by_head), -1, query.shape[-1])
        output = self._flat_paged_attention(folded, cache, metadata)
        return output.view(by_head.shape).transpose(1, 2).reshape(query.shape)

    def _flat_paged_attention(self, query: Tensor, cache: KVCache, metadata: StaticMetadata) -> Tensor:
        """Computes decode attention by pairing each block with the query of the sequence that reads it.

        The work is proportional to the batch's total number of blocks, and not to its longest sequence. Many
        blocks are taken in parts, whose scores fit on the chip, and an online softmax joins the parts.
        """
        inputs = metadata.inputs
        _, heads, dim = query.shape
        itemsize = 4 if self.spec.float32_scores else query.element_size()
        terms = 1 if cache.keys.scales is None else num_terms(query.dtype)
        block_bytes = terms * heads * max(inputs.block_size, dim) * itemsize
        blocks = len(inputs.block_table.block_ids)
        size = cdiv(blocks, cdiv(blocks * block_bytes, MAX_PART_BYTES))
        row_max, row_sum, output = self._attend_to_part(query, cache, metadata, slice(0, size))
        for start in range(size, blocks, size):
            part_max, part_sum, part = self._attend_to_part(
                query, cache, metadata, slice(start, start + size)
            )
            joint_max = torch.maximum(row_max, part_max)
            # The factors are float32, so that the running sums are not rounded again with every part.
            old, new = [(x.float() - joint_max).exp() for x in (row_max, part_max)]
            row_max, row_sum, output = joint_max, old * row_sum + new * part_sum, old * output + new * part
        # A padding row has no blocks, and the clamp keeps it from dividing by zero.
        return (output / row_sum.clamp(min=1)).to(query.dtype)

    def _attend_to_part(
        self, query: Tensor, cache: KVCache, metadata: StaticMetadata, part: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each query's largest score, sum of weights and weighted values, over a part of the blocks.

        The first two are [queries, heads, 1], and the last has the shape of `query`.
        """
        inputs, _, is_visible, block_mapping = metadata
        assert is_visible is not None
        assert block_mapping is not None
        rows = inputs.block_table.query_start[part]
        if inputs.in_place:  # The null block comes before the first entry's block.
            keys, values = [x.places(1 + part.start, len(rows), inputs.block_size) for x in cache]
        else:
            keys, values = [x.select(inputs.block_table.block_ids[part], inputs.block_size) for x in cache]
        scores = block_scores(self._kernels, query, rows, keys, self.spec.float32_scores)
        by_query = (scores * query.shape[-1] ** -0.5).unflatten(2, (is_visible.shape[1], -1))
        scores = torch.where(is_visible[part, None, :, None], by_query, MASKED).flatten(2, 3)

        # One softmax spans all the blocks of a sequence, so they all subtract the same maximum.
        row_max = scores.new_zeros(query.shape[:2]) + MASKED
        row_max.index_reduce_(0, rows, scores.amax(-1).flatten(1), "amax")
        weights = (scores - row_max.index_select(0, rows).view(*scores.shape[:-1], 1)).exp()
        weights = weights.to(query.dtype)

        def sum_by_row(x: Tensor) -> Tensor:
            """Sums the blocks' values for each query, by a matmul with the 0/1 block mapping.

            NaNs are replaced first, because the matmul would spread one query's NaN to all the others.
            """
            return (block_mapping[:, part] @ x.flatten(1).nan_to_num()).view(*query.shape[:2], -1)

        outputs = block_outputs(self._kernels, weights, values)
        return row_max[:, :, None], sum_by_row(weights.sum(-1)), sum_by_row(outputs)


def _sees_any(is_marked: Tensor, metadata: StaticMetadata) -> Tensor:
    """Tells for each query of a prefill step whether it may see a marked key.

    Cached keys are checked block by block, which saves reading their part of the large mask a second time.
    """
    inputs, mask, is_visible, block_mapping = metadata
    marks = torch.where(is_marked, 1.0, 0.0)
    if mask is None:  # The attention is causal, over the new tokens alone.
        return marks.cumsum(0) > 0
    seen = []
    num_cached = 0
    if is_visible is not None and block_mapping is not None:
        num_cached = is_visible.numel()
        by_block = torch.where(is_visible, marks[:num_cached].view(is_visible.shape), 0.0).amax(-1)
        seen.append(block_mapping * by_block)
    if inputs.chunk_start is not None:
        seen.append(torch.where(mask[0, 0, :, num_cached:] > MASKED / 2, marks[num_cached:], 0.0))
    return _concat(seen, 1).amax(-1) > 0


def _concat(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)
