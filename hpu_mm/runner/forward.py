"""This module runs the language model's forward pass for one step, on any back end.

The layers run in segments (`segments.py`), each of which has one graph for each bucket. The segments pass
their hidden states through one shared buffer.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.attention import Attention, AttentionInputs, BlockTable, selected
from hpu_mm.backends.base import Backend
from hpu_mm.backends.delta_rule import DeltaRule
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import DECODE_PHASES, VERIFY_PHASES, Bucket, Phase
from hpu_mm.bucketing.shapes import cross_attention_calls, self_attention_shape, verify_shapes
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.models.drafters.protocol import DraftHead
from hpu_mm.models.protocol import Model
from hpu_mm.runner.caches import Caches, NumBlocks
from hpu_mm.runner.copier import CopyStage
from hpu_mm.runner.graphs import Graphs
from hpu_mm.runner.head.follower import HeadFollower, PackedStep
from hpu_mm.runner.layout import Layout
from hpu_mm.runner.packer import Packer, row_starts
from hpu_mm.runner.placement import Indices
from hpu_mm.runner.rollback import RollbackStage, VerifiedRows
from hpu_mm.runner.segments import LayerCache, Region, segments_of
from hpu_mm.runner.states import StateSizes, pack_states, state_inputs
from hpu_mm.runner.tail import tail_calls
from hpu_mm.spec import TOKEN_CACHES
from hpu_mm.step import NO_MEDIA, Row, StepPlan

_PREFILL, _DECODE, _VERIFY = range(3)  # These are plain numbers, because Dynamo cannot index with an enum.


class _Sizes(NamedTuple):
    """`_Sizes` holds every size that a segment's graph depends on, and so serves as the graph's key.

    Only recurrent layers depend on the number of prompts. Without them, prefill buckets that differ only in
    that number usually share a graph.
    """

    layout: int  # This is `_PREFILL`, `_DECODE` or `_VERIFY`.
    is_decode: bool
    is_cross: bool
    tokens: int
    blocks: NumBlocks  # The segment reads this many blocks of each cache.
    is_one_prompt: bool = False  # The step has one prompt and no context, so plain causal attention will do.
    states: StateSizes | None = None


class _Call(NamedTuple):
    """A call is one run of every self-attention segment, of every cross-attention segment, or of the tail."""

    bucket: Bucket
    sizes: _Sizes
    packed_inputs: Tensor
    buffer: Indices  # This is the host's copy of the self-attention call's inputs.
    tail_indices: Tensor | None = None  # In prefill, the tail runs on only these tokens.


class Forward:
    """`Forward` packs a step's rows, picks their buckets, and runs the decoder's segments as graphs."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        caches: Caches,
        graphs: Graphs,
        copier: CopyStage,
        bounds: StepBounds,
        last_token_ids: Tensor | None,
        query_buffers: Mapping[int, Tensor],
        head: DraftHead | None = None,
    ) -> None:
        self._spec = spec = model.spec
        self._decoder = model.decoder
        self._adapters = model.adapters
        self._backend = backend
        self._graphs = graphs
        self._media_embeddings = caches.embeddings
        self._last_token_ids = last_token_ids
        self._bounds = bounds
        self._block_sizes = caches.block_sizes
        self._decodes_in_place = bounds.decodes_in_place and backend.pads
        self._fuses_cross_attention = spec.fuses_cross_attention
        segments_on = partial(segments_of, model, caches, query_buffers, backend.compiles_regions)
        self._segments = self._verify_segments = segments_on(caches.layers)
        self._max_verify_rows = graphs.buckets.max_size(Phase.VERIFY, "batch")
        self._rollback = None
        if spec.has_states and self._max_verify_rows:
            layers = [layer.attn for layer in model.decoder.layers]
            self._rollback = RollbackStage(
                layers, caches.layers[: len(layers)], backend, graphs, self._max_verify_rows, bounds.query_len
            )
            self._verify_segments = segments_on(self._rollback.caches)
        self._verified: VerifiedRows | None = None  # The states of these rows wait for `commit`.
        # The layouts and packers are indexed by `_Sizes.layout`.
        self._layouts = [Layout.of(graphs.buckets, is_decode, spec, bounds) for is_decode in (False, True)]
        if bounds.query_len > 1:
            self._layouts.append(Layout.of_verify(graphs.buckets, spec, bounds, backend.pads))
        max_tokens = max(layout.token_ids.capacity for layout in self._layouts)
        self._packers = [
            Packer(
                layout,
                bounds.windows,
                caches.block_sizes,
                caches.placements,
                copier.compact,
                max_tokens,
                bounds.shares_within_step,
            )
            for layout in self._layouts
        ]
        # The buffer has a spare last row, which the padding of a cross-attention segment reads and writes.
        self._hidden_buffer = backend.zeros(max_tokens + 1, spec.hidden_size, dtype=backend.activation_dtype)
        self._layer_inputs = None  # The embedding region leaves the per-layer embeddings in this buffer.
        if spec.layer_input_size:
            shape = (max_tokens, len(spec.attention), spec.layer_input_size)
            self._layer_inputs = backend.zeros(*shape, dtype=backend.activation_dtype)
        self._follower = None
        if head:
            assert last_token_ids is not None
            self._follower = HeadFollower(
                head, spec, backend, caches, graphs, bounds.limits, last_token_ids, self._hidden_buffer
            )
        self._taps = self._follower.taps if self._follower else {}
        self._tap_region = backend.region(_copy_tokens)
        self._embed_region = backend.region(self._embed)
        self._layers_region = backend.region(self._run_layers)

    def __call__(self, step: StepPlan) -> Tensor:
        """Launches the forward pass, and returns the hidden states of the packed tokens, followed by padding.

        The result is the shared buffer, so the next step overwrites it. In a model with a tail, only the
        tokens that need logits have passed every layer.
        """
        self_call, *cross_calls = self._calls(step)
        self._verified = self._verified_rows(step, self_call)
        for index, segment in enumerate(self._verify_segments if step.has_drafts else self._segments):
            calls = cross_calls if segment.is_cross else [self_call]
            if segment.is_tail and not step.is_decode:
                calls = self._tail_calls(step, self_call)
            for bucket, sizes, packed_inputs, _, tail_indices in calls:
                if not self._graphs.runs(bucket.phase):
                    continue
                # A graph replay would copy any argument that the graph does not read, so those are None.
                media_embeddings = self._media_embeddings if index == 0 and not step.is_decode else None
                additions = None if step.is_decode else segment.additions
                graph = self._graphs.get(bucket, (index, sizes), partial(self._run_segment, index, sizes))
                graph(
                    packed_inputs,
                    tail_indices,
                    self._hidden_buffer,
                    self._layer_inputs,
                    segment.caches,
                    segment.query_buffers,
                    media_embeddings,
                    additions,
                )
        bucket, sizes, _, buffer, _ = self_call
        if self._follower and self._graphs.runs(bucket.phase):
            starts = row_starts(step, self._backend.pads)
            layout = self._layouts[sizes.layout]
            self._follower(PackedStep(step.rows, starts, bucket, sizes.tokens, layout, buffer))
        return self._hidden_buffer

    def commit(self, counts: Sequence[int]) -> None:
        """Advances any recurrent states over each row's first `counts` tokens in the last verify step."""
        if self._rollback and self._verified:
            self._rollback.commit(self._verified, counts)
            self._verified = None

    def _verified_rows(self, step: StepPlan, self_call: _Call) -> VerifiedRows | None:
        """Returns what `commit` must know about the step, or None if the step leaves nothing to commit."""
        bucket = self_call.bucket
        if not (self._rollback and step.has_drafts and self._graphs.runs(bucket.phase)):
            return None
        rows = bucket.shape[0] if self._backend.pads else len(step.rows)
        return VerifiedRows(bucket, rows, step.rows, row_starts(step, self._backend.pads))

    def _calls(self, step: StepPlan) -> list[_Call]:
        """Picks the step's buckets and uploads its inputs. The first call is that of self-attention.

        For in-place decode, packing also launches the swaps that bring the step's blocks into its buckets.
        """
        rows, is_decode = step.rows, step.is_decode
        shape, cross = self._shapes(step)
        buckets = list(map(self._graphs.fit, (shape, *cross.values())))
        sizes = [self._sizes(bucket, rows, is_cross=index > 0) for index, bucket in enumerate(buckets)]
        extents = {}
        if is_decode and self._decodes_in_place:
            extents = {cache: max(x.blocks[cache] for x in sizes) for cache in TOKEN_CACHES}

        packer = self._packers[sizes[0].layout]
        buffer = packer.pack(step, extents)
        if sizes[0].states:
            starts = row_starts(step, self._backend.pads) if step.has_drafts else ()
            pack_states(buffer[packer.layout.states.start :], sizes[0].states, rows, starts)
        inputs = [self._backend.upload(buffer)]
        for row in cross:
            inputs.append(
                inputs[0] if row is None else self._backend.upload(packer.for_cross_row(buffer, step, row))
            )
        return [_Call(*call, buffer) for call in zip(buckets, sizes, inputs, strict=True)]

    def _shapes(self, step: StepPlan) -> tuple[Bucket, dict[int | None, Bucket]]:
        """Returns the step's size in self-attention, and its calls as `cross_attention_calls` gives them."""
        rows = step.rows
        if not step.has_drafts:
            shape = self_attention_shape(rows, step.is_decode, self._bounds)
            if self._fuses_cross_attention:
                return shape, {}
            return shape, cross_attention_calls(rows, step.is_decode, self._graphs.buckets)
        shapes = verify_shapes(rows, self._bounds)
        if not self._backend.pads:  # Each token is then a row of its own, so the batch counts tokens.
            shapes = [
                Bucket(phase, (sum(len(row.token_ids) for row in of_phase), blocks))
                for (phase, (_, blocks)), of_phase in zip(
                    shapes, (rows, [row for row in rows if row.cross]), strict=False
                )
            ]
        return shapes[0], {None: shapes[1]} if len(shapes) > 1 else {}

    def _tail_calls(self, step: StepPlan, self_call: _Call) -> list[_Call]:
        """Returns the tail's calls in a prefill step, which share the bucket and inputs of self-attention."""
        calls = tail_calls(step.rows, self_call.sizes.tokens if self._backend.pads else None)
        return [self_call._replace(tail_indices=self._backend.upload(indices)) for indices in calls]

    def _sizes(self, bucket: Bucket, step_rows: Sequence[Row], is_cross: bool) -> _Sizes:
        """Returns the sizes of a self-attention or cross-attention segment's graph for this bucket."""
        is_decode = bucket.phase in DECODE_PHASES
        tokens, blocks = bucket.shape[-2:]  # A prefill bucket's first axis is its number of prompts.
        layout = _DECODE if is_decode else _PREFILL
        repeats = 1  # The block table lists each block at most this many times.
        if bucket.phase in VERIFY_PHASES:
            layout = _VERIFY
            if self._backend.pads:
                tokens *= self._bounds.query_len
            else:
                repeats = self._bounds.query_len
        if is_cross:
            return _Sizes(layout, is_decode, True, tokens, NumBlocks(0, blocks * repeats))
        rows = bucket.shape[0]
        media_blocks = rows if self._fuses_cross_attention else 0
        if is_decode and self._decodes_in_place:
            media_blocks = min(media_blocks, self._bounds.media_blocks)
        read = NumBlocks(blocks * repeats, media_blocks, self._bounds.window_blocks_in(bucket) * repeats)
        states = self._state_sizes(layout, rows, tokens, step_rows)
        return _Sizes(layout, is_decode, False, tokens, read, rows == 1 and not blocks, states)

    def _state_sizes(
        self, layout: int, rows: int, tokens: int, step_rows: Sequence[Row]
    ) -> StateSizes | None:
        """Returns the sizes of the recurrent layers in a bucket of these rows and tokens, or None."""
        pads = self._backend.pads
        if layout == _VERIFY and not pads:
            # A replayed step is padded with empty rows, so that one recording serves each number of tokens.
            is_replayed = tokens <= self._backend.max_replayed_rows
            rows = min(tokens, self._max_verify_rows) if is_replayed else len(step_rows)
        query_len = self._bounds.query_len if layout == _VERIFY else 1
        states = StateSizes.padded(self._spec, layout != _PREFILL, rows, tokens, query_len)
        return states.trimmed(step_rows) if states and layout == _PREFILL and not pads else states

    def _run_segment(
        self,
        index: int,
        sizes: _Sizes,
        packed_inputs: Tensor,
        tail_indices: Tensor | None,
        hidden_buffer: Tensor,
        layer_inputs: Tensor | None,
        caches: list[Sequence[LayerCache]],
        query_buffers: list[Sequence[Tensor | None]],
        media_embeddings: Tensor | None,
        additions: list[Sequence[Tensor | None]] | None,
    ) -> Tensor:
        """Runs segment `index` on the hidden buffer, in place. The first segment also embeds the tokens."""
        if index == 0:
            self._embed_region(
                sizes.layout, sizes.tokens, packed_inputs, hidden_buffer, layer_inputs, media_embeddings
            )
        segment = self._segments[index]
        for number, region in enumerate(segment.regions):
            # A tap is a region of its own, so that a tapped layer still shares its recipe with the others.
            if (tap := self._taps.get(segment.first_layers[number])) is not None:
                self._tap_region(sizes.tokens, hidden_buffer, tap)
            region_additions = additions[number] if additions else [None] * len(region.layers)
            self._layers_region(
                region,
                sizes,
                packed_inputs,
                tail_indices,
                hidden_buffer,
                layer_inputs,
                caches[number],
                query_buffers[number],
                region_additions,
            )
        return hidden_buffer

    def _embed(
        self,
        layout_index: int,
        tokens: int,
        packed_inputs: Tensor,
        hidden_buffer: Tensor,
        layer_inputs: Tensor | None,
        media_embeddings: Tensor | None,
    ) -> Tensor:
        """Writes the embeddings of the step's tokens to the hidden buffer, with media embeddings spliced in.

        A decode row whose token the host has not read yet takes that token from the device's
        `last_token_ids`. A model with per-layer embeddings also gets those written to `layer_inputs`.
        """
        layout = self._layouts[layout_index]
        token_ids = layout.token_ids.of(packed_inputs, tokens)
        if layout_index == _DECODE and self._backend.overlaps_steps:
            assert self._last_token_ids is not None
            pending = layout.pending_token_index.of(packed_inputs, tokens)
            token_ids = torch.where(pending > 0, self._last_token_ids.index_select(0, pending), token_ids)
        hidden = self._decoder.embed(token_ids, layout.positions_of(packed_inputs, tokens))
        is_media = None
        if media_embeddings is not None:
            slots = layout.media_slots.of(packed_inputs, tokens)
            is_media = slots != NO_MEDIA
            hidden = torch.where(is_media[:, None], media_embeddings.index_select(0, slots), hidden)
        token_indices = torch.arange(tokens, device=packed_inputs.device)
        if layer_inputs is not None:
            adapters = self._adapter_mask(layout_index, packed_inputs, token_indices)
            inputs = self._decoder.layer_inputs(token_ids, is_media, hidden, adapters)
            layer_inputs.index_copy_(0, token_indices, inputs)
        return hidden_buffer.index_copy_(0, token_indices, hidden)

    def _run_layers(
        self,
        region: Region,
        sizes: _Sizes,
        packed_inputs: Tensor,
        tail_indices: Tensor | None,
        hidden_buffer: Tensor,
        layer_inputs: Tensor | None,
        caches: Sequence[LayerCache],
        query_buffers: Sequence[Tensor | None],
        additions: Sequence[Tensor | None],
    ) -> Tensor:
        """Runs one region's layers on their tokens' rows of the hidden buffer, in place.

        The attention masks are built inside the region, so they need no separate launch and no graph has to
        keep them in memory.
        """
        if sizes.is_cross:
            token_indices = self._layouts[sizes.layout].cross_token_indices.of(packed_inputs, sizes.tokens)
        elif tail_indices is not None:
            token_indices = tail_indices
        else:
            token_indices = torch.arange(sizes.tokens, device=packed_inputs.device)
        hidden = hidden_buffer.index_select(0, token_indices)
        adapters = self._adapter_mask(sizes.layout, packed_inputs, token_indices)
        if layer_inputs is not None:
            layer_inputs = selected(layer_inputs[: sizes.tokens], tail_indices)
        batches: dict[int, ForwardBatch] = {}
        for layer, index, kind, cache, queries, added in zip(
            *region, caches, query_buffers, additions, strict=True
        ):
            if index not in batches:
                batches[index] = self._batch(layer.attn, kind, sizes, packed_inputs, tail_indices)
            batch = batches[index]
            hidden = layer.forward(
                hidden, ForwardBatch(batch.rope, batch.attention, adapters, queries, layer_inputs), cache
            )
            if added is not None:
                slots = self._layouts[sizes.layout].media_slots.of(packed_inputs, sizes.tokens)
                hidden = torch.where(
                    slots[:, None] == NO_MEDIA, hidden, hidden + added.index_select(0, slots)
                )
        return hidden_buffer.index_copy_(0, token_indices, hidden)

    def _adapter_mask(self, layout_index: int, packed_inputs: Tensor, token_indices: Tensor) -> AdapterMask:
        """Returns the mask that selects each token's LoRA adapter, or None if LoRA is not enabled."""
        if self._adapters is None:
            return None
        column = self._layouts[layout_index].adapter_slots
        indices = token_indices.clamp(max=column.capacity - 1)  # The padding row is past the column's end.
        return self._adapters.mask(column.of(packed_inputs, column.capacity).index_select(0, indices))

    def _batch(
        self,
        attention: Attention | DeltaRule,
        cache: int,
        sizes: _Sizes,
        packed_inputs: Tensor,
        tail_indices: Tensor | None,
    ) -> ForwardBatch:
        """Builds a layer's attention metadata and rotary embeddings from the packed inputs."""
        layout = self._layouts[sizes.layout]
        if isinstance(attention, DeltaRule):
            assert sizes.states is not None
            return ForwardBatch(None, state_inputs(packed_inputs[layout.states.start :], sizes.states))
        tokens = sizes.tokens
        columns = layout.caches[cache]
        blocks = sizes.blocks[cache]
        has_chunks = attention.spec.source == "self" and not sizes.is_decode
        inputs = AttentionInputs(
            is_decode=sizes.is_decode,
            num_queries=tokens,
            block_size=self._block_sizes[cache],
            block_table=BlockTable(*[column.of(packed_inputs, blocks) for column in columns.block_table]),
            slot_mapping=columns.slot_mapping and columns.slot_mapping.of(packed_inputs, tokens),
            chunk_start=layout.chunk_start.of(packed_inputs, tokens) if has_chunks else None,
            is_one_prompt=has_chunks and sizes.is_one_prompt,
            block_starts=columns.block_starts and columns.block_starts.of(packed_inputs, blocks),
            item_ends=layout.item_ends.of(packed_inputs, tokens) if has_chunks and layout.item_ends else None,
            in_place=sizes.is_decode and self._decodes_in_place,
            query_indices=tail_indices,
            query_len=layout.row_stride or 1,
        )
        rope = None
        if attention.spec.rope_table is not None:
            positions = selected(layout.positions_of(packed_inputs, tokens), tail_indices, dim=1)
            rope = self._decoder.rotary_tables[attention.spec.rope_table](positions)
        return ForwardBatch(rope, attention.prepare(inputs))


def _copy_tokens(tokens: int, source: Tensor, target: Tensor) -> Tensor:
    indices = torch.arange(tokens, device=source.device)
    return target.index_copy_(0, indices, source.index_select(0, indices))
