"""The drafter runs a draft head one token at a time, and downloads all the drafts at once.

Its steps have the rows and the blocks of the verify step that follows, so they borrow that phase's buckets.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_mm.backends.attention import AttentionInputs, BlockTable
from hpu_mm.backends.base import Backend
from hpu_mm.backends.isolation import is_bounded
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Method, Phase
from hpu_mm.bucketing.shapes import sampler_shape, self_attention_shape
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.sampler import Settings, sample
from hpu_mm.models.drafters.protocol import DraftHead
from hpu_mm.runner.caches import Caches, NumBlocks
from hpu_mm.runner.copier import CopyStage
from hpu_mm.runner.graphs import Graphs
from hpu_mm.runner.head.cells import Cells
from hpu_mm.runner.layout import Layout
from hpu_mm.runner.packer import Packer
from hpu_mm.runner.placement import Indices
from hpu_mm.spec import CacheKind, ModelSpec
from hpu_mm.step import NO_TOKEN, NULL_BLOCK, Row, SamplingRow, StepPlan

# Each batch size is warmed up with these sampling methods. A step takes the first that includes its own.
METHODS = (Method.GREEDY, Method.SMALL_K, Method.TOP_P, Method.TOP_K)
_NUM_SETTINGS = len(Settings._fields)


class DraftRow(NamedTuple):
    """A `DraftRow` asks a draft head for the tokens that follow one sequence."""

    row: Row  # This is the sequence's plain decode row, whose block tables have room for the drafts.
    sampling: Sequence[SamplingRow]  # There is one for each draft that is wanted.


class _Layout(Layout):
    """This layout adds a head's own inputs to those of a decode step."""

    def __init__(self, rows: int, blocks: NumBlocks, axes: int, windowed: frozenset[CacheKind]) -> None:
        super().__init__(rows, 0, blocks, axes, windowed)
        self.cells = self._column(rows)  # A row's first draft starts from the state in this cell.
        self.first_slots = self._column(blocks.kv)  # See `AttentionInputs`.


class HeadDrafter:
    """The drafter feeds each draft and its state back into the head, without a download in between."""

    def __init__(
        self,
        head: DraftHead,
        spec: ModelSpec,
        backend: Backend,
        caches: Caches,
        graphs: Graphs,
        copier: CopyStage,
        bounds: StepBounds,
    ) -> None:
        assert spec.head is not None
        assert caches.head_states is not None
        self._head = head
        self._spec = spec
        self._backend = backend
        self._graphs = graphs
        self._bounds = bounds
        self._has_cache = spec.head.has_cache
        self._in_place = bounds.decodes_in_place and backend.pads
        self._cells = Cells(spec, caches)
        self._target_states = caches.head_states
        self._layer_caches = caches.head_layers
        # Each layer attends to this `CacheKind`, as a plain number because Dynamo cannot index with an enum.
        self._cache_kinds = [
            int(CacheKind.KV if x.kv_layer is None else spec.cache_of(spec.attention[x.kv_layer]))
            for x in spec.head.attention
        ]
        self._placement = caches.placements[CacheKind.KV]

        # Unpadded steps need no bucket, and are only bounded by the largest decode step.
        phase = Phase.VERIFY if backend.pads else Phase.DECODE
        self._largest = Bucket(phase, tuple(graphs.buckets.max_size(phase, x) for x in ("batch", "blocks")))
        self._max_rows = rows = self._largest.shape[0]
        windows = {cache: x for cache, x in bounds.windows.items() if cache in self._cache_kinds}
        layers = zip(self._cache_kinds, spec.head.attention, strict=True)
        windowed = frozenset(CacheKind(cache) for cache, layer in layers if layer.window)
        self._layout = _Layout(rows, self._blocks(self._largest), spec.position_axes, windowed)
        self._packer = Packer(self._layout, windows, caches.block_sizes, caches.placements, copier.compact, 0)
        self._methods = BucketPlan({Phase.SAMPLER: [(rows, int(x), 0, 0, 0) for x in METHODS]})

        # The drafts lie here from index 1, depth after depth. A later depth reads them as pending tokens.
        self._drafts = backend.zeros(1 + bounds.limits.num_speculative_tokens * rows, dtype=torch.int64)
        self._states = backend.zeros(rows, spec.head.state_size, dtype=backend.activation_dtype)
        output_size = spec.head.output_size or spec.head.state_size
        self._outputs = backend.zeros(rows, output_size, dtype=backend.activation_dtype)
        self._layers_region = backend.region(self._run_layers)
        self._sample_region = backend.region(self._sample)

    @torch.inference_mode()
    def __call__(self, requests: Sequence[DraftRow]) -> list[list[int]]:
        """Returns each request's drafts, which end early at a NaN or where no bucket holds the step."""
        # With the longest requests first, the rows that go on at each depth keep their places in the buffers.
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].sampling))
        drafts: list[list[int]] = [[] for _ in requests]
        widths = []
        for depth in range(len(requests[order[0]].sampling)):
            active = [requests[index] for index in order if depth < len(requests[index].sampling)]
            rows = [self._row_at(x.row, number, depth) for number, x in enumerate(active)]
            if (bucket := self._fit(rows)) is None:
                break
            self._launch_layers(bucket, rows, [x.row for x in active])
            sampling = [x.sampling[depth] for x in active]
            self._launch_sampler(bucket, self._method(sampling), sampling, depth)
            widths.append(len(rows))
        by_depth = (
            self._backend.download(self._drafts)[1:].view(-1, self._max_rows).tolist() if widths else []
        )
        for tokens, width in zip(by_depth, widths, strict=False):
            for index, token in zip(order, tokens[:width], strict=False):
                drafts[index].append(token)
        return [list(takewhile(NO_TOKEN.__ne__, tokens)) for tokens in drafts]

    @torch.inference_mode()
    def dummy_run(self, bucket: Bucket, step: StepPlan, methods: Sequence[Method]) -> None:
        """Launches one step for each sampling method, on the null blocks of a bucket's dummy verify step."""
        decode_rows = [
            Row(
                0,
                [0],
                max(1, row.start),
                [*row.block_table, NULL_BLOCK],
                window_table=[*row.window_table, NULL_BLOCK],
            )
            for row in step.rows
        ]
        rows = [self._row_at(row, 0, 0) for row in decode_rows]
        if not self._backend.pads:
            bucket = self_attention_shape(rows, True, self._bounds)._replace(phase=Phase.VERIFY)
        for method in methods:
            self._launch_layers(bucket, rows, decode_rows)
            self._launch_sampler(bucket, int(method), [SamplingRow()], 0)

    def _row_at(self, row: Row, number: int, depth: int) -> Row:
        """Returns the decode row whose slots and blocks the head uses for a sequence's draft at `depth`.

        `number` is the row's index in the step. A pair lies in its token's slot and has its state's position.
        A head without a cache reads what the token before the last has read, at the last token's position.
        """
        slot_shift, position_shift = (depth, depth - 1) if self._has_cache else (-1, 0)
        positions = row.positions or [[row.start]] * self._spec.position_axes
        return Row(
            row.sequence_id,
            row.token_ids,
            row.start + slot_shift,
            row.block_table,
            pending_token_index=1 + (depth - 1) * self._max_rows + number if depth else 0,
            positions=[[axis[0] + position_shift] for axis in positions],
            window_table=row.window_table,
        )

    def _fit(self, rows: Sequence[Row]) -> Bucket | None:
        """Returns the verify bucket that holds these rows, or their true size if nothing is padded."""
        size = self_attention_shape(rows, True, self._bounds).shape
        shape = self._graphs.buckets.find(self._largest.phase, size)
        return None if shape is None else Bucket(Phase.VERIFY, shape if self._backend.pads else size)

    def _blocks(self, bucket: Bucket) -> NumBlocks:
        return NumBlocks(bucket.shape[1], 0, self._bounds.window_blocks_in(bucket))

    def _method(self, sampling: Sequence[SamplingRow]) -> int:
        method = sampler_shape(sampling, self._spec.vocab_size).shape[1]
        shape = self._methods.find(Phase.SAMPLER, (len(sampling), method, 0, 0, 0))
        return shape[1] if shape and self._backend.pads else method

    def _launch_layers(self, bucket: Bucket, rows: Sequence[Row], decode_rows: Sequence[Row]) -> None:
        """Packs the head's `rows`, which stand for the target's `decode_rows`, and launches the layers."""
        blocks = self._blocks(bucket)
        extents = {cache: blocks[cache] for cache in self._packer.windows} if self._in_place else {}
        buffer = self._packer.pack(StepPlan(True, rows), extents)
        self._layout.cells.of(buffer, len(rows))[:] = self._cells.before(decode_rows)
        if self._has_cache:  # A sequence's first token follows no state, so its slot holds no pair.
            self._layout.first_slots.of(buffer, blocks.kv)[self._first_entries(rows)] = 1
        run: Callable[[Tensor], Tensor] = partial(self._layers_region, bucket.shape[0], blocks)
        if self._backend.pads:
            run = self._graphs.get(bucket, ("head", bucket.shape), run)
        run(self._backend.upload(buffer))

    def _first_entries(self, rows: Sequence[Row]) -> Indices:
        """Returns the entries of the KV cache's block table that list a sequence's first block."""
        skipped = np.array([self._bounds.first_visible_block(CacheKind.KV, row.start) for row in rows])
        if self._in_place:
            places = self._placement.places([row.block_table[0] for row in rows])
            return places[(skipped == 0) & (places != NULL_BLOCK)] - 1
        counts = np.array([row.start // self._bounds.limits.block_size + 1 for row in rows]) - skipped
        return (counts.cumsum() - counts)[skipped == 0]

    def _launch_sampler(self, bucket: Bucket, method: int, rows: Sequence[SamplingRow], depth: int) -> None:
        """Launches the LM head and sampling. The table's last column has each draft's index in `_drafts`."""
        batch = bucket.shape[0]
        table = np.zeros((batch, _NUM_SETTINGS + 1), np.float32)
        table[:, :-1] = [row[:_NUM_SETTINGS] for row in (*rows, *[SamplingRow()] * (batch - len(rows)))]
        table[:, -1] = 1 + depth * self._max_rows + np.arange(batch)
        run: Callable[[Tensor], Tensor] = partial(self._sample_region, method)
        if self._backend.pads:
            run = self._graphs.get(bucket, ("head sampler", batch, method), run)
        run(self._backend.upload(table))

    def _run_layers(self, batch: int, blocks: NumBlocks, packed_inputs: Tensor) -> Tensor:
        """Runs the head on one pair a row, and leaves the outputs and the next states in their buffers."""
        layout = self._layout
        indices = torch.arange(batch, device=packed_inputs.device)
        pending = layout.pending_token_index.of(packed_inputs, batch)
        drafts = self._drafts.index_select(0, pending).clamp(min=0)
        token_ids = torch.where(pending > 0, drafts, layout.token_ids.of(packed_inputs, batch))
        own_states = self._states.index_select(0, indices)
        target_states = self._target_states.index_select(0, layout.cells.of(packed_inputs, batch))
        states = torch.where(pending[:, None] > 0, own_states, target_states.to(own_states.dtype))

        batches = []
        for attention, cache in zip(self._head.attention, self._cache_kinds, strict=True):
            metadata = attention.prepare(self._attention_inputs(cache, batch, blocks[cache], packed_inputs))
            assert attention.spec.rope_table is not None
            rope = self._head.rotary_tables[attention.spec.rope_table](
                layout.positions_of(packed_inputs, batch)
            )
            batches.append(ForwardBatch(rope, metadata))
        outputs, states = self._head.forward(states, self._head.embed(token_ids), batches, self._layer_caches)
        self._states.index_copy_(0, indices, states)
        return self._outputs.index_copy_(0, indices, outputs)

    def _attention_inputs(
        self, cache: int, batch: int, blocks: int, packed_inputs: Tensor
    ) -> AttentionInputs:
        columns = self._layout.caches[cache]
        return AttentionInputs(
            is_decode=True,
            num_queries=batch,
            block_size=self._bounds.limits.block_size,
            block_table=BlockTable(*[column.of(packed_inputs, blocks) for column in columns.block_table]),
            slot_mapping=columns.slot_mapping and columns.slot_mapping.of(packed_inputs, batch),
            block_starts=columns.block_starts and columns.block_starts.of(packed_inputs, blocks),
            in_place=self._in_place,
            first_slots=self._layout.first_slots.of(packed_inputs, blocks) if self._has_cache else None,
        )

    def _sample(self, method: int, table: Tensor) -> Tensor:
        """Samples a draft from each row's output, or NO_TOKEN if that output is NaN or overflowing."""
        outputs = self._outputs.index_select(0, torch.arange(len(table), device=table.device))
        settings = Settings(*table[:, :-1].split(1, 1))
        tokens = sample(self._head.logits(outputs), settings, method, self._backend.kernels)[:, 0]
        tokens = torch.where(is_bounded(outputs), tokens, NO_TOKEN)
        return self._drafts.index_copy_(0, table[:, -1].long(), tokens.long())
