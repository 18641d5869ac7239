"""This module lays out and packs the inputs of a step's recurrent layers.

The packed tokens stay dense for every other layer. A recurrent layer gathers them into chunks, of which each
row starts a new one, and the host computes all the indices for that. The number of chunks has a bound that
follows from a bucket's prompts and tokens, so recurrent layers add no axis to the buckets.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpu_mm.backends.delta_rule import CHUNK_SIZE, DecodeInputs, PrefillInputs, VerifyInputs
from hpu_mm.runner.placement import Indices
from hpu_mm.spec import ModelSpec
from hpu_mm.step import MAX_ROW_SNAPSHOTS, Row
from hpu_mm.utils.numbers import cdiv


class StateSizes(NamedTuple):
    """`StateSizes` holds every size that the shapes of a step's recurrent layers depend on."""

    is_decode: bool
    conv_size: int
    rows: int
    tokens: int
    chunks: int
    writes: int  # A prefill step stores this many states: those of its rows, and their snapshots.
    query_len: int  # This is `StepPlan.query_len`, which exceeds 1 only in a verify step.

    @classmethod
    def padded(
        cls, spec: ModelSpec, is_decode: bool, rows: int, tokens: int, query_len: int = 1
    ) -> "StateSizes | None":
        """Returns the sizes that hold any step of these rows and tokens, or None without recurrent layers."""
        if not spec.has_states:
            return None
        (conv_size,) = {layer.conv_size for layer in spec.recurrent_layers}
        chunks = min(tokens, (tokens + rows * (CHUNK_SIZE - 1)) // CHUNK_SIZE)
        return cls(is_decode, conv_size, rows, tokens, chunks, rows * (1 + MAX_ROW_SNAPSHOTS), query_len)

    def trimmed(self, rows: Sequence[Row]) -> "StateSizes":
        """Returns the sizes without the chunks and writes that these rows do not use."""
        return self._replace(
            chunks=sum(cdiv(len(row.token_ids), CHUNK_SIZE) for row in rows),
            writes=sum(1 + len(row.state.snapshots) for row in rows),
        )

    def lengths(self) -> list[int]:
        """Returns the length of each field of `DecodeInputs`, `VerifyInputs` or `PrefillInputs`."""
        is_decode, conv_size, rows, tokens, chunks, writes, query_len = self
        if query_len > 1:
            return [rows, rows, rows, tokens]
        if is_decode:
            return [rows, rows, rows]
        window = conv_size - 1 + CHUNK_SIZE
        return [rows, tokens, tokens, chunks, chunks, chunks * window, *[writes] * 3, writes * conv_size]


def state_inputs(column: Any, sizes: StateSizes) -> Any:
    """Returns `DecodeInputs`, `VerifyInputs` or `PrefillInputs` as views of the packed column for states.

    The column is a NumPy array or a tensor, and the fields lie in it end to end.
    """
    fields = []
    start = 0
    for length in sizes.lengths():
        fields.append(column[start : start + length])
        start += length
    if sizes.query_len > 1:
        return VerifyInputs(*fields)
    return DecodeInputs(*fields) if sizes.is_decode else PrefillInputs(*fields)


def pack_states(column: Indices, sizes: StateSizes, rows: Sequence[Row], starts: Sequence[int] = ()) -> None:
    """Writes the rows' inputs into the column for states, which must hold zeros.

    A verify step needs `starts`, the packed index of each row's first token, as padding may lie between rows.
    """
    fields: Sequence[Any]
    if sizes.query_len > 1:
        fields = _verify_fields(sizes, rows, starts)
    elif sizes.is_decode:
        sources, blocks, _, is_repeat = zip(*(row.state for row in rows), strict=True)
        fields = sources, blocks, is_repeat
    else:
        fields = _prefill_fields(sizes, rows)
    for view, values in zip(state_inputs(column, sizes), fields, strict=True):
        view[: len(values)] = values


def _verify_fields(sizes: StateSizes, rows: Sequence[Row], starts: Sequence[int]) -> list[Any]:
    """Returns the fields of `VerifyInputs`, without the padding rows."""
    lengths = np.array([len(row.token_ids) for row in rows])
    firsts = np.array(starts[: len(rows)])
    row_ids, offsets = np.nonzero(np.arange(sizes.query_len) < lengths[:, None])
    places = np.zeros(sizes.tokens, np.int64)
    places[firsts[row_ids] + offsets] = row_ids * sizes.query_len + offsets
    return [[row.state.source for row in rows], firsts, firsts + lengths - 1, places]


def _prefill_fields(sizes: StateSizes, rows: Sequence[Row]) -> list[Any]:
    """Returns the fields of `PrefillInputs`, without their padding."""
    lengths = np.array([len(row.token_ids) for row in rows])
    starts = lengths.cumsum() - lengths
    counts = -(-lengths // CHUNK_SIZE)
    first_chunks = counts.cumsum() - counts

    def inputs(row_ids: Indices, offsets: Indices) -> Indices:
        """Returns the inputs at these offsets from their rows' starts. A negative one lies in the history.

        An offset past the row's end stands for the row's last token.
        """
        row_ids = row_ids[:, None]
        in_history = sizes.tokens + (row_ids + 1) * sizes.conv_size + offsets
        in_tokens = starts[row_ids] + np.minimum(offsets, lengths[row_ids] - 1)
        return np.where(offsets < 0, in_history, in_tokens).ravel()

    chunk_rows = np.arange(len(rows)).repeat(counts)
    chunk_offsets = (np.arange(len(chunk_rows)) - first_chunks[chunk_rows]) * CHUNK_SIZE
    writes = [(index, len(row.token_ids) - 1, row.state.block) for index, row in enumerate(rows)]
    writes += [(index, x.tokens - 1, x.block) for index, row in enumerate(rows) for x in row.state.snapshots]
    write_rows, write_tokens, write_blocks = np.array(writes).T
    return [
        [row.state.source for row in rows],
        starts.repeat(lengths),
        np.arange(lengths.sum()) + (first_chunks * CHUNK_SIZE - starts).repeat(lengths),
        chunk_rows,
        chunk_offsets == 0,
        inputs(chunk_rows, chunk_offsets[:, None] + np.arange(1 - sizes.conv_size, CHUNK_SIZE)),
        write_blocks,
        first_chunks[write_rows] + write_tokens // CHUNK_SIZE,
        write_tokens % CHUNK_SIZE,
        inputs(write_rows, write_tokens[:, None] + np.arange(1 - sizes.conv_size, 1)),
    ]
