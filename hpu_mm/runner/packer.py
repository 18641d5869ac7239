"""The packer flattens a step's rows into one buffer of integers, so that the step needs a single upload."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from hpu_mm.bucketing.shapes import shared_context_blocks
from hpu_mm.runner.layout import Column, Layout
from hpu_mm.runner.placement import Indices, Placement
from hpu_mm.spec import CacheKind
from hpu_mm.step import NO_MEDIA, NULL_BLOCK, CrossView, Row, StepPlan


class _Tokens(NamedTuple):
    """`_Tokens` locates a step's packed tokens."""

    # The first three fields have an entry for each row.
    query_starts: Indices
    query_lens: Indices
    context_lens: Indices
    # The others have an entry for each token: its row, and its index in the row's whole sequence.
    row_of: Indices
    indices: Indices
    packed: Indices | slice  # The tokens lie at these entries of a column.


class _Readers(NamedTuple):
    """`_Readers` lists the groups of queries for which a block table has entries, which are usually the rows.

    An unpadded verify step has one reader for each token, so that it looks like a plain decode step.
    """

    rows: Indices  # Each reader follows the block table of this row.
    query_starts: Indices
    query_ends: Indices
    context_lens: Indices  # The reader's first query has this index in its sequence.
    cached_lens: Indices  # The reader finds this many of the sequence's tokens in the cache.
    # For this many leading blocks, the reader uses the entries of the reader before it.
    shared_blocks: Indices | None = None


class Packer(NamedTuple):
    """The packer writes a step's rows into a new buffer on the host, following a `Layout`.

    Packing is on the critical path of every step, so it uses vectorized NumPy instead of loops over tokens.
    """

    layout: Layout
    # This says how many of a sequence's latest tokens each self-attention cache keeps, or None for all.
    windows: Mapping[CacheKind, int | None]
    block_sizes: Sequence[int]  # This list and the next are indexed by `CacheKind`.
    placements: Sequence[Placement]
    compact: Callable[[CacheKind, Indices, int], None]  # This is `CopyStage.compact`.
    padding_row: int  # Cross-attention's padding reads and writes this spare row of the hidden buffer.
    merges_shared_blocks: bool = False  # Neighbouring prefill rows list the KV blocks that they share once.

    def pack(self, step: StepPlan, extents: Mapping[CacheKind, int]) -> Indices:
        """Returns the buffer with the step's tokens, positions, slot mappings and block tables.

        For each cache that the step reads in place, `extents` has the number of blocks that it reads. The
        step's blocks are first moved into that range, and the block table lists every place of the range.
        """
        layout = self.layout
        buffer = np.zeros(layout.size, np.int64)
        # This transposes the rows, so that each field holds a tuple of all the rows' values.
        rows: Any = Row._make(zip(*step.rows, strict=True))
        query_lens = _lengths(rows.token_ids)
        context_lens = np.array(rows.start)
        row_of, offsets = unroll(query_lens)
        stride = layout.row_stride
        query_starts = np.arange(len(query_lens)) * stride if stride else query_lens.cumsum() - query_lens
        packed = query_starts[row_of] + offsets if stride else slice(len(row_of))
        indices = context_lens[row_of] + offsets
        tokens = _Tokens(query_starts, query_lens, context_lens, row_of, indices, packed)
        readers = self._readers(step, tokens)

        _scatter(buffer, layout.token_ids, packed, _flatten(rows.token_ids, query_lens))
        layout.positions_of(buffer, layout.token_ids.capacity)[:, packed] = (
            _positions(step.rows, layout.position_axes) if any(rows.positions) else tokens.indices
        )
        if any(rows.adapter_slot):
            _scatter(buffer, layout.adapter_slots, packed, np.array(rows.adapter_slot)[row_of])
        if step.is_decode:
            _fill(buffer, layout.pending_token_index, rows.pending_token_index)
        else:
            _fill(buffer, layout.chunk_start, query_starts[row_of])
            slots = (row.media_slots or [NO_MEDIA] * len(row.token_ids) for row in step.rows)
            media_slots = np.fromiter(chain.from_iterable(slots), np.int64, len(row_of))
            _fill(buffer, layout.media_slots, media_slots)
            if layout.item_ends:
                _fill(buffer, layout.item_ends, _item_ends(step.rows))
        for cache in self.windows:
            tables = rows.block_table if cache is CacheKind.KV else rows.window_table
            self._pack_self(buffer, cache, tables, tokens, readers, extents.get(cache))
        if any(rows.cross) and step.has_drafts:
            self._pack_cross_with_drafts(buffer, rows.cross, readers, extents.get(CacheKind.MEDIA))
        elif any(rows.cross):
            self._pack_cross(buffer, rows.cross, query_starts, query_lens, extents.get(CacheKind.MEDIA))
        return buffer

    def for_cross_row(self, buffer: Indices, step: StepPlan, index: int) -> Indices:
        """Returns a copy of a prefill step's buffer in which only one row attends to media."""
        buffer = buffer.copy()
        for column in self.layout.caches[CacheKind.MEDIA].block_table:
            column.of(buffer, column.capacity)[:] = 0
        query_lens = _lengths([row.token_ids for row in step.rows])
        views = [row.cross if number == index else () for number, row in enumerate(step.rows)]
        self._pack_cross(buffer, views, query_lens.cumsum() - query_lens, query_lens, None)
        return buffer

    def _readers(self, step: StepPlan, tokens: _Tokens) -> _Readers:
        """Returns the groups of queries for which the step's block tables have entries."""
        query_starts, query_lens, context_lens, row_of, indices, _ = tokens
        rows = np.arange(len(query_lens))
        # The block table covers a prefill chunk's context only, but a decode row also reads its new tokens.
        if not step.is_decode:
            shared = None
            if self.merges_shared_blocks:
                shared = np.array(shared_context_blocks(step.rows, self.block_sizes[CacheKind.KV]))
            return _Readers(rows, query_starts, query_starts + query_lens, context_lens, context_lens, shared)
        if self.layout.row_stride or not step.has_drafts:
            return _Readers(rows, rows, rows + 1, context_lens, context_lens + query_lens)
        queries = np.arange(len(row_of))
        return _Readers(row_of, queries, queries + 1, indices, indices + 1)

    def _pack_self(
        self,
        buffer: Indices,
        cache: CacheKind,
        tables: Sequence[Sequence[int]],
        tokens: _Tokens,
        readers: _Readers,
        extent: int | None,
    ) -> None:
        """Writes the block table and the slot mapping of one self-attention cache."""
        columns = self.layout.caches[cache]
        size = self.block_sizes[cache]
        rows, query_starts, query_ends, context_lens, cached_lens, shared_blocks = readers
        table_lens = _lengths(tables)
        table_starts = table_lens.cumsum() - table_lens
        block_ids = _flatten(tables, table_lens)

        window = self.windows[cache]
        firsts = np.maximum(context_lens + 1 - window, 0) // size if window else np.zeros_like(context_lens)
        if shared_blocks is not None:
            firsts = shared_blocks
        reader_of, offsets = unroll(-(-cached_lens // size) - firsts)
        offsets += firsts[reader_of]
        last_reader_of = (
            reader_of if shared_blocks is None else _last_sharers(shared_blocks, reader_of, offsets)
        )
        entries = [
            np.minimum(size, cached_lens[reader_of] - offsets * size),
            query_starts[reader_of],
            query_ends[last_reader_of],
        ]
        if columns.block_starts:
            entries.append((query_starts - context_lens)[reader_of] + offsets * size)
        self._pack_table(buffer, cache, block_ids[table_starts[rows][reader_of] + offsets], entries, extent)

        indices = tokens.indices
        written = self.placements[cache].places(block_ids[table_starts[tokens.row_of] + indices // size])
        assert columns.slot_mapping is not None
        _scatter(buffer, columns.slot_mapping, tokens.packed, written * size + indices % size)

    def _pack_cross(
        self,
        buffer: Indices,
        views: Sequence[Sequence[CrossView]],
        query_starts: Indices,
        query_lens: Indices,
        extent: int | None,
    ) -> None:
        """Writes the indices of the tokens that attend to media, and the cross-attention block table.

        `views` has one list for each row. The table's query ranges count only the tokens that attend to
        media, because the cross-attention layers see no others.
        """
        blocks, starts, ends = zip(*chain.from_iterable(views), strict=True)
        row_of_view, view_index = unroll(_lengths(views))
        spans = np.array((starts, ends))
        text_only = query_lens.copy()  # This counts each row's tokens before its first view.
        text_only[row_of_view[view_index == 0]] = spans[0, view_index == 0]

        row_of, offsets = unroll(query_lens - text_only)
        column = self.layout.cross_token_indices
        column.of(buffer, column.capacity)[:] = self.padding_row
        _fill(buffer, column, (query_starts + text_only)[row_of] + offsets)

        view_lens = _lengths(blocks)
        spans = (spans + (query_starts - text_only.cumsum())[row_of_view]).repeat(view_lens, 1)
        entries = [np.full(spans.shape[1], self.block_sizes[CacheKind.MEDIA]), *spans]
        self._pack_table(buffer, CacheKind.MEDIA, _flatten(blocks, view_lens), entries, extent)

    def _pack_cross_with_drafts(
        self, buffer: Indices, views: Sequence[Sequence[CrossView]], readers: _Readers, extent: int | None
    ) -> None:
        """Writes the cross-attention inputs of a verify step, where a row's tokens all see the same media."""
        with_media = np.flatnonzero(_lengths(views)[readers.rows])
        width = self.layout.row_stride or 1
        column = self.layout.cross_token_indices
        column.of(buffer, column.capacity)[:] = self.padding_row
        _fill(buffer, column, (with_media[:, None] * width + np.arange(width)).ravel())

        by_row = [[block for view in row_views for block in view.blocks] for row_views in views]
        tables = [by_row[row] for row in readers.rows[with_media]]
        table_lens = _lengths(tables)
        starts, _ = unroll(table_lens)
        entries = [np.full(len(starts), self.block_sizes[CacheKind.MEDIA]), starts, starts + 1]
        self._pack_table(buffer, CacheKind.MEDIA, _flatten(tables, table_lens), entries, extent)

    def _pack_table(
        self, buffer: Indices, cache: CacheKind, blocks: Indices, entries: list[Indices], extent: int | None
    ) -> None:
        """Writes a block table of `blocks`. `entries` holds the table's other columns, and any block starts.

        The table is a list if `extent` is None. Otherwise each block's entry is at the block's place.
        """
        table, _, block_starts = self.layout.caches[cache]
        columns = [*table, block_starts] if block_starts else table
        if extent is None:
            for column, values in zip(
                columns, (self.placements[cache].places(blocks), *entries), strict=True
            ):
                _fill(buffer, column, values)
            return
        self.compact(cache, blocks, extent)
        is_real = blocks != NULL_BLOCK  # Only a dummy step reads the null block, which no range includes.
        places = self.placements[cache].places(blocks)[is_real]
        for column, values in zip(columns[1:], entries, strict=True):
            column.of(buffer, extent)[places - 1] = values[is_real]


def query_starts(rows: Sequence[Row]) -> list[int]:
    """Returns the index of each row's first token among the packed tokens, and then their total count."""
    return list(accumulate([len(row.token_ids) for row in rows], initial=0))


def row_starts(step: StepPlan, pads: bool) -> Sequence[int]:
    """Returns the packed index of each row's first token.

    In a padded verify step, each row owns `query_len` packed tokens, however few drafts it has. Otherwise the
    rows' tokens lie end to end, so that an unpadded verify step costs only what its drafts do.
    """
    if step.has_drafts and pads:
        return range(0, len(step.rows) * step.query_len, step.query_len)
    return query_starts(step.rows)[:-1]


def verify_token_indices(step: StepPlan, pads: bool) -> list[int]:
    """Returns the packed index of each token of a verify step, in order."""
    starts = zip(row_starts(step, pads), step.rows, strict=True)
    return [start + offset for start, row in starts for offset in range(len(row.token_ids))]


def _last_sharers(shared_blocks: Indices, reader_of: Indices, offsets: Indices) -> Indices:
    """Returns, for each entry of a block table, the last reader of the unbroken run that shares its block.

    An entry belongs to the reader in `reader_of`, and lists the block at `offsets` in that reader's table.
    """
    is_later = np.arange(len(shared_blocks) + 1) > reader_of[:, None]
    ends_run = is_later & (np.append(shared_blocks, 0) <= offsets[:, None])
    return ends_run.argmax(1) - 1


def _item_ends(rows: Sequence[Row]) -> Indices:
    """Returns, for each token of a bidirectional run, the packed index just past the run, and else 0."""
    *starts, total = query_starts(rows)
    ends = np.zeros(total, np.int64)
    for start, row in zip(starts, rows, strict=True):
        for run in row.bidirectional_runs:
            ends[start + run.start : start + run.stop] = start + run.stop
    return ends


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


def _scatter(buffer: Indices, column: Column, entries: Indices | slice, values: Indices) -> None:
    column.of(buffer, column.capacity)[entries] = values


def _lengths(lists: Sequence[Sequence[Any]]) -> Indices:
    return np.fromiter(map(len, lists), np.int64, len(lists))


def _flatten(lists: Sequence[Sequence[int]], lengths: Indices) -> Indices:
    return np.fromiter(chain.from_iterable(lists), np.int64, lengths.sum())


def unroll(lengths: Indices) -> tuple[Indices, Indices]:
    """Returns, for each element of concatenated lists with these lengths, its list and its index there.

    For example, the lengths [2, 1] give the lists [0, 0, 1] and the indices [0, 1, 0].
    """
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
