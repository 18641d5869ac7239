"""This module implements paged attention for the CPU, without padding.

Each query reads only the keys that it sees, in place if possible.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_mm.backends.attention import Attention, AttentionInputs, KVCache, Slots
from hpu_mm.backends.cpu.kernels import CompiledKernels, TorchKernels
from hpu_mm.backends.isolation import is_bounded
from hpu_mm.backends.kernels import MASKED
from hpu_mm.spec import AttentionSpec


class _QueryRun:
    """A query run is a group of adjacent queries that attend to the same cache blocks.

    Within those blocks, the queries read the slots in the range `keys`.
    """

    def __init__(
        self,
        queries: slice,
        block_ids: list[int],
        keys: range,
        block_size: int,
        mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> None:
        skipped, offset = divmod(keys.start, block_size)
        block_ids = block_ids[skipped:]
        self.queries = queries
        self._block_size = block_size
        self._block_ids = torch.tensor(block_ids)
        self._keys = slice(offset, offset + len(keys))
        is_contiguous = block_ids == list(range(block_ids[0], block_ids[0] + len(block_ids)))
        self._first_slot = block_ids[0] * block_size if is_contiguous else None
        self._mask = mask
        self._is_causal = is_causal

    def attend(self, kernels: TorchKernels, query: Tensor, cache: KVCache) -> Tensor:
        keys, values = (self._read(kernels, slots, query.dtype)[None].transpose(1, 2) for slots in cache)
        query = query[self.queries]
        # With one query, the heads that share a KV head become rows of one matmul, which reads the keys once.
        if len(query) == 1:
            grouped = query.reshape(1, keys.shape[1], -1, query.shape[-1])
            return kernels.attention(grouped, keys, values, None).reshape(query.shape)
        if self._mask is not None:
            self._mask = self._mask.to(query.dtype)
        output = kernels.attention(query[None].transpose(1, 2), keys, values, self._mask, self._is_causal)
        return output[0].transpose(0, 1)

    def _read(self, kernels: TorchKernels, slots: Slots, dtype: torch.dtype) -> Tensor:
        """Returns the run's keys or values, as a view if its blocks are contiguous and not FP8."""
        if self._first_slot is not None and slots.scales is None:
            return slots.data[self._first_slot :][self._keys].to(dtype)
        return slots.gather(kernels, self._block_ids, self._block_size, dtype).flatten(0, 1)[self._keys]


class ExactMetadata(NamedTuple):
    """`ExactMetadata` says which cache slots a step writes and reads in the CPU's unpadded attention."""

    slot_mapping: Tensor | None
    block_size: int
    runs: list[_QueryRun]
    # These are the inputs of the paged decode kernel, which replaces `runs`: the batch's block ids, and each
    # row's first entry and length from `index_rows`.
    paged: tuple[Tensor, Tensor] | None = None
    is_prefill: bool = False


class ExactAttention(Attention):
    """`ExactAttention` computes paged attention in the step's true shapes, without padding.

    A decode step uses the compiled paged kernel if that supports the layer. Otherwise each run of queries
    gets one call of the attention kernel.
    """

    def __init__(self, spec: AttentionSpec, kernels: TorchKernels) -> None:
        super().__init__(spec)
        self._kernels = kernels
        self._paged_kernels = None
        if (
            isinstance(kernels, CompiledKernels)
            and kernels.can_read_blocks(spec.head_dim)
            and not (spec.fp8_cache or spec.window)
        ):
            self._paged_kernels = kernels

    def prepare(self, inputs: AttentionInputs) -> ExactMetadata:
        slot_mapping = inputs.slot_mapping
        if inputs.is_decode and self._paged_kernels and inputs.first_slots is None:
            table = inputs.block_table
            rows = self._paged_kernels.index_rows(table, inputs.num_queries)
            return ExactMetadata(slot_mapping, inputs.block_size, [], (table.block_ids, rows))
        self._kernels.forbid_replay()
        return ExactMetadata(
            slot_mapping, inputs.block_size, _query_runs(inputs, self.spec), None, not inputs.is_decode
        )

    def __call__(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, metadata: ExactMetadata, cache: KVCache
    ) -> Tensor:
        if metadata.is_prefill and key is not None and value is not None:
            is_sound = is_bounded(key) & is_bounded(value)
            if not is_sound.all():
                return self._attend_around(is_sound, query, key, value, metadata, cache)
        return self._attend(query, key, value, metadata, cache)

    def _attend_around(
        self,
        is_sound: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        metadata: ExactMetadata,
        cache: KVCache,
    ) -> Tensor:
        """Computes a prefill step in which some keys or values are NaN or huge, and fails from those on.

        A masked NaN would still reach the earlier tokens of its chunk, whose blocks other requests may share.
        So the step attends to zeros in its place, and the cache then gets NaN, which fails any later reader.
        """
        keeps = is_sound[:, None, None]
        output = self._attend(query, key.where(keeps, 0), value.where(keeps, 0), metadata, cache)
        assert metadata.slot_mapping is not None
        marked = key.where(keeps, torch.nan), value.where(keeps, torch.nan)
        self._kernels.write_slots(cache, metadata.slot_mapping, *marked)
        # The runs attend again, because one may read the blocks that an earlier run of this step has written.
        again = self._attend(query, None, None, metadata, cache)
        for run in metadata.runs:
            sound = int(is_sound[run.queries].cumprod(0).sum())
            if sound < run.queries.stop - run.queries.start:
                again[run.queries][:sound] = output[run.queries][:sound]
        return again

    def _attend(
        self, query: Tensor, key: Tensor | None, value: Tensor | None, metadata: ExactMetadata, cache: KVCache
    ) -> Tensor:
        slot_mapping, block_size, runs, paged, _ = metadata
        if key is not None and value is not None:
            assert slot_mapping is not None
            self._kernels.write_slots(cache, slot_mapping, key, value)
        if paged and self._paged_kernels:
            block_ids, rows = paged
            return self._paged_kernels.read_blocks(query, cache, block_ids, rows, block_size)
        outputs = [run.attend(self._kernels, query, cache) for run in runs]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _query_runs(inputs: AttentionInputs, spec: AttentionSpec) -> list[_QueryRun]:
    """Splits a step's queries into runs that read the same blocks, such as the tokens of one chunk."""
    block_ids, num_slots, starts, ends = (column.numpy() for column in inputs.block_table)
    is_causal = not inputs.is_decode and inputs.chunk_start is not None
    edges = [inputs.chunk_start] if is_causal else [starts, ends]
    bounds = np.unique(np.concatenate([*edges, [inputs.num_queries]]))
    reads_block = (starts <= bounds[:-1, None]) & (bounds[:-1, None] < ends)
    runs = []
    for start, end, reads in zip(bounds.tolist(), bounds[1:].tolist(), reads_block, strict=False):
        run_blocks = block_ids[reads].tolist()
        length = int(num_slots[reads].sum())
        # The blocks that the chunk writes follow those of its context.
        if is_causal and inputs.slot_mapping is not None:
            slots = inputs.slot_mapping.numpy()[start:end]
            run_blocks += (slots[slots % inputs.block_size == 0] // inputs.block_size).tolist()
            length += end - start
        queries = slice(start, end)
        if inputs.query_indices is not None:  # Only the chunk's last tokens have queries.
            queries = slice(*np.searchsorted(inputs.query_indices.numpy(), (start, end)).tolist())
        count = queries.stop - queries.start
        first = 0 if inputs.first_slots is None else int(inputs.first_slots.numpy()[reads].sum())
        keys = range(max(first, length - count + 1 - spec.window) if spec.window else first, length)
        masking = _causal_mask(slice(end - count, end), len(keys), inputs, spec) if is_causal else ()
        runs.append(_QueryRun(queries, run_blocks, keys, inputs.block_size, *masking))
    return runs


def _causal_mask(
    queries: slice, num_keys: int, inputs: AttentionInputs, spec: AttentionSpec
) -> tuple[Tensor | None, bool]:
    """Returns the additive mask of a prefill chunk, and whether plain causal attention replaces the mask.

    The chunk's new keys are the last of the `num_keys` keys. The mask is None if none is needed.
    """
    count = queries.stop - queries.start
    item_ends = inputs.item_ends[queries] if inputs.item_ends is not None else torch.zeros(count)
    has_items = spec.bidirectional_media and bool(item_ends.any())
    if count == 1 or (count == num_keys and not has_items and count <= (spec.window or count)):
        return None, count > 1
    query_indices = torch.arange(queries.start, queries.stop)[:, None]
    key_indices = torch.arange(queries.stop - num_keys, queries.stop)
    visible = key_indices <= query_indices
    if has_items:
        visible |= key_indices < item_ends[:, None]
    if spec.window:
        visible &= key_indices > query_indices - spec.window
    return torch.where(visible, 0.0, MASKED), False
