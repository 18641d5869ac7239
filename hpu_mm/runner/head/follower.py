"""The follower keeps a draft head up to date after every step of its target, whether or not it drafts.

It stores the head's keys and values of the step's tokens, and the states from which a later step goes on.
That takes no attention, MLP or LM head, and runs in the step's own bucket.

The pair of state i and token i + 1 lies in the slot of token i + 1. In the slot of token i, a block's last
pair would depend on the next block's first token, which the block's hash in the prefix cache does not cover.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.backends.isolation import quarantine
from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.config import Limits
from hpu_mm.models.drafters.protocol import DraftHead
from hpu_mm.runner.caches import Caches
from hpu_mm.runner.graphs import Graphs
from hpu_mm.runner.head.cells import NULL_CELL, Cells
from hpu_mm.runner.layout import Layout
from hpu_mm.runner.packer import unroll
from hpu_mm.runner.placement import Indices
from hpu_mm.spec import CacheKind, ModelSpec
from hpu_mm.step import MAX_ROW_SNAPSHOTS, NO_MEDIA, Row


class _Inputs(NamedTuple):
    """These are the first rows of the follower's table, which has a column for each packed token.

    The table's other rows hold the position of the token before each, by axis.
    """

    token_ids: Any
    pending_token_index: Any
    media_slots: Any
    slot_mapping: Any
    previous_cells: Any  # A row's first token finds the state before it here. The others have NULL_CELL.
    cells: Any  # The token's own state is stored here.
    # These two list the tokens at which the step takes snapshots, and the cells of those snapshots.
    snapshot_tokens: Any
    snapshot_cells: Any


_NUM_INPUTS = len(_Inputs._fields)


class PackedStep(NamedTuple):
    """A `PackedStep` says how the target's forward pass has packed a step."""

    rows: Sequence[Row]
    query_starts: Sequence[int]  # This has the packed index of each row's first token.
    bucket: Bucket
    tokens: int  # This counts the packed tokens, with their padding.
    layout: Layout
    buffer: Indices  # This is the host's copy of the step's inputs.


class HeadFollower:
    """The follower turns the target's hidden states into the head's states, keys and values."""

    def __init__(
        self,
        head: DraftHead,
        spec: ModelSpec,
        backend: Backend,
        caches: Caches,
        graphs: Graphs,
        limits: Limits,
        last_token_ids: Tensor,
        hidden_buffer: Tensor,
    ) -> None:
        assert spec.head is not None
        assert caches.head_states is not None
        self._head = head
        self._backend = backend
        self._graphs = graphs
        self._last_token_ids = last_token_ids
        self._cells = Cells(spec, caches)
        self._states = caches.head_states
        self._cache = caches.head_layers[0] if spec.head.has_cache else None
        self._media_embeddings = caches.embeddings if spec.head.embeds_media else None
        self._max_snapshots = MAX_ROW_SNAPSHOTS * limits.max_num_prefill_seqs * spec.has_states
        # The forward pass copies the input of each of these layers to its buffer.
        self.taps = {
            layer: backend.zeros(*hidden_buffer.shape, dtype=hidden_buffer.dtype)
            for layer in spec.head.taps
            if layer < len(spec.attention)
        }
        self._tapped = [self.taps.get(layer, hidden_buffer) for layer in spec.head.taps]
        self._region = backend.region(self._follow)

    def __call__(self, step: PackedStep) -> None:
        """Launches the head's part of a step, whose forward pass must have been launched."""
        run = partial(self._region, step.bucket.phase is Phase.PREFILL)
        self._graphs.get(step.bucket, ("head follower", step.tokens), run)(
            self._backend.upload(self._table(step))
        )

    def _table(self, step: PackedStep) -> Indices:
        """Returns the step's `_Inputs` and positions. Padding reads and writes the null blocks."""
        rows, query_starts, _, tokens, layout, buffer = step
        table = np.zeros((_NUM_INPUTS + layout.position_axes, tokens), np.int64)
        inputs = _Inputs(*table[:_NUM_INPUTS])
        slot_mapping = layout.caches[CacheKind.KV].slot_mapping
        assert slot_mapping is not None
        columns = (layout.token_ids, layout.pending_token_index, layout.media_slots, slot_mapping)
        table[: len(columns)] = [column.of(buffer, tokens) for column in columns]

        starts = np.array(query_starts)
        row_of, offsets = unroll(np.array([len(row.token_ids) for row in rows]))
        packed = starts[row_of] + offsets
        inputs.previous_cells[starts] = self._cells.before(rows)
        inputs.cells[packed] = self._cells.of_tokens(rows, row_of, offsets, inputs.slot_mapping[packed])
        if self._max_snapshots and step.bucket.phase is Phase.PREFILL:
            snapshots = np.stack(self._cells.of_snapshots(rows, query_starts))[:, :tokens]
            inputs.snapshot_tokens[: snapshots.shape[1]], inputs.snapshot_cells[: snapshots.shape[1]] = (
                snapshots
            )

        positions = layout.positions_of(buffer, tokens)
        previous = table[_NUM_INPUTS:]
        previous[:, 1:] = positions[:, :-1]
        previous[:, starts] = np.maximum(positions[:, starts] - 1, 0)
        for start, row in zip(starts, rows, strict=True):
            if row.position_before:
                previous[:, start] = row.position_before
        return table

    def _follow(self, is_prefill: bool, table: Tensor) -> Tensor:
        """Stores the keys and values of the step's pairs, and then the states of the step's tokens."""
        inputs = _Inputs(*[table[index] for index in range(_NUM_INPUTS)])
        indices = torch.arange(table.shape[1], device=table.device)
        states = self._head.states([hidden.index_select(0, indices) for hidden in self._tapped])
        if self._cache is not None:
            previous = torch.where(
                inputs.previous_cells[:, None] == NULL_CELL,
                states.index_select(0, (indices - 1).clamp(min=0)),
                self._states.index_select(0, inputs.previous_cells).to(states.dtype),
            )
            rope_table = self._head.attention[0].spec.rope_table
            assert rope_table is not None
            rope = self._head.rotary_tables[rope_table](table[_NUM_INPUTS:])
            keys, values = self._head.keys_and_values(previous, self._embed(is_prefill, inputs), rope)
            self._cache.write(
                self._backend.kernels, inputs.slot_mapping, quarantine(keys), quarantine(values)
            )
        cells = inputs.cells
        if is_prefill and self._max_snapshots:
            count = self._max_snapshots
            states = torch.cat((states, states.index_select(0, inputs.snapshot_tokens[:count])))
            cells = torch.cat((cells, inputs.snapshot_cells[:count]))
        return self._states.index_copy_(0, cells, states.to(self._states.dtype))

    def _embed(self, is_prefill: bool, inputs: _Inputs) -> Tensor:
        """Returns the head's embeddings of the step's tokens, which may be pending or stand for media."""
        token_ids = inputs.token_ids
        if not is_prefill and self._backend.overlaps_steps:
            pending = inputs.pending_token_index
            token_ids = torch.where(pending > 0, self._last_token_ids.index_select(0, pending), token_ids)
        embeddings = self._head.embed(token_ids)
        if not is_prefill or self._media_embeddings is None:
            return embeddings
        media = self._media_embeddings.index_select(0, inputs.media_slots)
        return torch.where(inputs.media_slots[:, None] == NO_MEDIA, embeddings, media)
