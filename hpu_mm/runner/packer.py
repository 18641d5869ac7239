"""The packer flattens a step's rows into one buffer of integers, so that the step needs a single upload."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_mm.backends.attention import BlockTable
from hpu_mm.bucketing.buckets import AXES, DECODE_PHASES, BucketPlan, Phase
from hpu_mm.spec import ModelSpec
from hpu_mm.step import NO_MEDIA, CrossView, Row, StepPlan

Indices = NDArray[np.int64]


class Column(NamedTuple):
    """A column is the range of the packed buffer that holds one input, such as the token ids."""

    start: int
    capacity: int

    def of(self, buffer: Any, length: int) -> Any:
        """Returns a view of the column's first `length` entries in `buffer`, a NumPy array or a tensor."""
        return buffer[self.start : self.start + length]


class Layout:
    """A layout says where each input of a prefill or decode step lies in the packed buffer.

    Every column is sized for the largest bucket, so one buffer shape serves any pair of self-attention and
    cross-attention buckets. Unused block ids and cache slots are zero, which makes padding read and write the
    null blocks.
    """

    def __init__(
        self,
        tokens: int,
        blocks: int,
        cross_tokens: int,
        cross_blocks: int,
        position_axes: int,
        has_windows: bool = False,
        has_item_ends: bool = False,
    ) -> None:
        self.size = 0
        self.token_ids = self._column(tokens)
        self.pending_token_index = self._column(tokens)
        self.media_slots = self._column(tokens)
        self.adapter_slots = self._column(tokens)
        self.slot_mapping = self._column(tokens)
        self.chunk_start = self._column(tokens)
        self.positions = self._column(position_axes * tokens)
        self.position_axes = position_axes
        self.block_table = [self._column(blocks) for _ in BlockTable._fields]
        self.block_starts = self._column(blocks) if has_windows else None
        self.item_ends = self._column(tokens) if has_item_ends else None
        self.cross_token_indices = self._column(cross_tokens)  # This lists the tokens that attend to media.
        self.cross_block_table = [self._column(cross_blocks) for _ in BlockTable._fields]

    @classmethod
    def of(cls, buckets: BucketPlan, is_decode: bool, spec: ModelSpec) -> "Layout":
        """Returns the layout that holds the plan's largest decode buckets, or its largest prefill buckets."""
        phases = DECODE_PHASES if is_decode else (Phase.PREFILL, Phase.CROSS_PREFILL)
        tokens, blocks, cross_tokens, cross_blocks = (
            buckets.max_size(phase, axis) for phase in phases for axis in AXES[phase][-2:]
        )
        if spec.fuses_cross_attention:
            cross_tokens = tokens
            cross_blocks = buckets.max_size(phases[0], "batch")
        has_item_ends = spec.has_bidirectional_media and not is_decode
        return cls(
            tokens, blocks, cross_tokens, cross_blocks, spec.position_axes, spec.has_windows, has_item_ends
        )

    def positions_of(self, buffer: Any, tokens: int) -> Any:
        """Returns a view of the first `tokens` position ids in `buffer`, as [axes, tokens]."""
        return self.positions.of(buffer, self.positions.capacity).reshape(self.position_axes, -1)[:, :tokens]

    def _column(self, capacity: int) -> Column:
        """Appends a column of `capacity` entries to the layout, and returns the column."""
        self.size += capacity
        return Column(self.size - capacity, capacity)


class Packer(NamedTuple):
    """The packer writes a step's rows into a new buffer on the host, following a `Layout`.

    Packing is on the critical path of every step, so it uses vectorized NumPy instead of loops over tokens.
    """

    layout: Layout
    block_size: int
    media_block_size: int
    padding_row: int  # Cross-attention's padding reads and writes this spare row of the hidden buffer.

    def pack(self, step: StepPlan) -> Indices:
        """Returns the buffer with the step's tokens, positions, slot mapping and block tables."""
        layout = self.layout
        size = self.block_size
        buffer = np.zeros(layout.size, np.int64)
        # This transposes the rows, so that each field holds a tuple of all the rows' values.
        rows: Any = Row._make(zip(*step.rows, strict=True))
        query_lens = _lengths(rows.token_ids)
        query_starts = query_lens.cumsum() - query_lens
        context_lens = np.array(rows.start)
        table_lens = _lengths(rows.block_table)
        table_starts = table_lens.cumsum() - table_lens
        block_ids = _flatten(rows.block_table, table_lens)

        row_of, offsets = _unroll(query_lens)
        indices = context_lens[row_of] + offsets
        _fill(buffer, layout.token_ids, _flatten(rows.token_ids, query_lens))
        _fill(
            buffer,
            layout.slot_mapping,
            block_ids[table_starts[row_of] + indices // size] * size + indices % size,
        )
        layout.positions_of(buffer, len(indices))[:] = (
            _positions(step.rows, layout.position_axes) if any(rows.positions) else indices
        )
        if any(rows.adapter_slot):
            _fill(buffer, layout.adapter_slots, np.array(rows.adapter_slot)[row_of])
        if step.is_decode:
            _fill(buffer, layout.pending_token_index, rows.pending_token_index)
        else:
            _fill(buffer, layout.chunk_start, query_starts[row_of])
            slots = (row.media_slots or [NO_MEDIA] * len(row.token_ids) for row in step.rows)
            media_slots = np.fromiter(chain.from_iterable(slots), np.int64, len(indices))
            _fill(buffer, layout.media_slots, media_slots)
            if layout.item_ends:
                _fill(buffer, layout.item_ends, _item_ends(media_slots != NO_MEDIA, offsets == 0))

        # The block table covers a prefill chunk's context only, but a decode row also reads its new token.
        cached_lens = context_lens + step.is_decode
        row_of, offsets = _unroll(-(-cached_lens // size))
        table = (
            block_ids[table_starts[row_of] + offsets],
            np.minimum(size, cached_lens[row_of] - offsets * size),
            query_starts[row_of],
            (query_starts + query_lens)[row_of],
        )
        for column, values in zip(layout.block_table, table, strict=True):
            _fill(buffer, column, values)
        if layout.block_starts:
            _fill(buffer, layout.block_starts, (query_starts - context_lens)[row_of] + offsets * size)
        if any(rows.cross):
            self._pack_cross(buffer, rows.cross, query_starts, query_lens)
        return buffer

    def _pack_cross(
        self,
        buffer: Indices,
        views: Sequence[Sequence[CrossView]],
        query_starts: Indices,
        query_lens: Indices,
    ) -> None:
        """Writes the indices of the tokens that attend to media, and the cross-attention block table.

        `views` has one list for each row. The table's query ranges count only the tokens that attend to
        media, because the cross-attention layers see no others.
        """
        blocks, starts, ends = zip(*chain.from_iterable(views), strict=True)
        row_of_view, view_index = _unroll(_lengths(views))
        spans = np.array((starts, ends))
        text_only = query_lens.copy()  # This counts each row's tokens before its first view.
        text_only[row_of_view[view_index == 0]] = spans[0, view_index == 0]

        row_of, offsets = _unroll(query_lens - text_only)
        column = self.layout.cross_token_indices
        column.of(buffer, column.capacity)[:] = self.padding_row
        _fill(buffer, column, (query_starts + text_only)[row_of] + offsets)

        view_lens = _lengths(blocks)
        spans = (spans + (query_starts - text_only.cumsum())[row_of_view]).repeat(view_lens, 1)
        table = (_flatten(blocks, view_lens), np.full(spans.shape[1], self.media_block_size), *spans)
        for column, values in zip(self.layout.cross_block_table, table, strict=True):
            _fill(buffer, column, values)


def query_starts(rows: Sequence[Row]) -> list[int]:
    """Returns the index of each row's first token among the packed tokens, and then their total count."""
    return list(accumulate([len(row.token_ids) for row in rows], initial=0))


def _item_ends(is_media: NDArray[np.bool_], starts_row: NDArray[np.bool_]) -> Indices:
    """Returns, for each media token, the index just past its media item. Every other token gets 0.

    An item is a run of consecutive media tokens within one row.
    """
    breaks = np.append(np.flatnonzero(~is_media | starts_row), len(is_media))
    return breaks[np.searchsorted(breaks, np.arange(len(is_media)), "right")] * is_media


def _positions(rows: Sequence[Row], axes: int) -> list[list[int]]:
    """Returns the packed position ids as [axes, tokens]. A row without any uses its tokens' indices."""
    by_axis: list[list[int]] = [[] for _ in range(axes)]
    for row in rows:
        indices = range(row.start, row.start + len(row.token_ids))
        for positions, of_row in zip(by_axis, row.positions or [indices] * axes, strict=True):
            positions.extend(of_row)
    return by_axis


def _fill(buffer: Indices, column: Column, values: Any) -> None:
    assert len(values) <= column.capacity
    buffer[column.start : column.start + len(values)] = values


def _lengths(lists: Sequence[Sequence[Any]]) -> Indices:
    return np.fromiter(map(len, lists), np.int64, len(lists))


def _flatten(lists: Sequence[Sequence[int]], lengths: Indices) -> Indices:
    return np.fromiter(chain.from_iterable(lists), np.int64, lengths.sum())


def _unroll(lengths: Indices) -> tuple[Indices, Indices]:
    """Returns, for each element of concatenated lists with these lengths, its list and its index there.

    For example, the lengths [2, 1] give the lists [0, 0, 1] and the indices [0, 1, 0].
    """
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
