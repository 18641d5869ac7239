"""This module holds the part of the forward pass that a device traces and captures as graphs.

It sees only sizes and tensors, and never a step's rows, so one graph serves every step of its bucket.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.attention import Attention, AttentionInputs, BlockTable, selected
from hpu_mm.backends.base import Backend
from hpu_mm.backends.delta_rule import DeltaRule
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.models.protocol import Model
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.runner.layout import Layout
from hpu_mm.runner.segments import LayerCache, Region, Segment
from hpu_mm.runner.states import StateSizes, state_inputs
from hpu_mm.step import NO_MEDIA

PREFILL, DECODE, VERIFY = range(3)  # These are plain numbers, because Dynamo cannot index with an enum.


class GraphSizes(NamedTuple):
    """`GraphSizes` holds every size that a segment's graph depends on, and so serves as the graph's key.

    Only recurrent layers depend on the number of prompts. Without them, prefill buckets that differ only in
    that number usually share a graph.
    """

    layout: int  # This is `PREFILL`, `DECODE` or `VERIFY`.
    is_decode: bool
    is_cross: bool
    tokens: int
    blocks: NumBlocks  # The segment reads this many blocks of each cache.
    is_one_prompt: bool = False  # The step has one prompt and no context, so plain causal attention will do.
    states: StateSizes | None = None


class TracedDecoder:
    """`TracedDecoder` unpacks a step's inputs on the device, and runs one segment of the decoder on them."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        segments: Sequence[Segment],
        layouts: Sequence[Layout],
        block_sizes: Sequence[int],
        decodes_in_place: bool,
        last_token_ids: Tensor | None,
        taps: Mapping[int, Tensor],
    ) -> None:
        """`taps` maps a layer to the buffer that gets a copy of its input, for a draft head."""
        self._decoder = model.decoder
        self._adapters = model.adapters
        self._backend = backend
        self._segments = segments
        self._layouts = layouts
        self._block_sizes = block_sizes
        self._decodes_in_place = decodes_in_place
        self._last_token_ids = last_token_ids
        self._taps = taps
        self._tap_region = backend.region(_copy_tokens)
        self._embed_region = backend.region(self._embed)
        self._layers_region = backend.region(self._run_layers)

    def run_segment(
        self,
        index: int,
        sizes: GraphSizes,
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
        if layout_index == DECODE and self._backend.overlaps_steps:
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
        sizes: GraphSizes,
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
        sizes: GraphSizes,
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
