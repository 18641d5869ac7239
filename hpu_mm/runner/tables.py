"""A step's rows as columns of integers, padded on the host and uploaded in one buffer."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_mm.bucketing.plan import BucketPlan, Phase
from hpu_mm.step import Row, StepPlan, pages_for

_TOKEN_COLUMNS = 4
_PAGE_COLUMNS = 4  # those of `PageTable`


def token_slots(row: Row, block_size: int) -> list[int]:
    """Where the keys and values of the row's tokens go."""
    positions = range(row.start, row.start + len(row.token_ids))
    return [row.pages[position // block_size] * block_size + position % block_size for position in positions]


def token_positions(rows: Sequence[Row], axes: int) -> list[list[int]]:
    """[axes, tokens]"""
    return [
        [
            position
            for row in rows
            for position in (
                row.positions[axis] if row.positions else range(row.start, row.start + len(row.token_ids))
            )
        ]
        for axis in range(axes)
    ]


def row_origins(rows: Sequence[Row]) -> list[int]:
    """Where each row starts among the packed tokens, and where the last one ends."""
    return list(accumulate((len(row.token_ids) for row in rows), initial=0))


def seeing_tokens(rows: Sequence[Row]) -> list[int]:
    """The packed tokens that go through cross-attention layers."""
    spans = zip(rows, row_origins(rows), strict=False)
    return [origin + index for row, origin in spans for index in range(row.cross_start, len(row.token_ids))]


class StepInputs(NamedTuple):
    """Views of one buffer, on the host or on the device. Zeros are padding, and use the spare pages."""

    tokens: Any  # rows of: id, cache slot, origin of its chunk, slot of its spliced embedding
    positions: Any
    pages: Any
    seeing: Any  # padded with the index of the hand-off buffer's spare row
    cross_pages: Any


class Layout(NamedTuple):
    """Sized for the largest buckets, so that one upload serves any pair of self and cross buckets."""

    tokens: int
    position_axes: int
    pages: int
    seeing: int
    cross_pages: int

    @classmethod
    def of(cls, plan: BucketPlan, decode: bool, position_axes: int) -> "Layout":
        if decode:
            own, cross, tokens, pages = Phase.DECODE, Phase.CROSS_DECODE, "batch", "blocks"
        else:
            own, cross, tokens, pages = Phase.PREFILL, Phase.CROSS_PREFILL, "tokens", "context_blocks"
        most = plan.most
        return cls(
            most(own, tokens), position_axes, most(own, pages), most(cross, tokens), most(cross, "tiles")
        )

    def shapes(self) -> list[tuple[int, int]]:
        return [
            (_TOKEN_COLUMNS, self.tokens),
            (self.position_axes, self.tokens),
            (_PAGE_COLUMNS, self.pages),
            (1, self.seeing),
            (_PAGE_COLUMNS, self.cross_pages),
        ]

    def split(self, buffer: Any) -> StepInputs:
        parts, start = [], 0
        for columns, length in self.shapes():
            parts.append(buffer[start : start + columns * length].reshape(columns, length))
            start += columns * length
        tokens, positions, pages, seeing, cross_pages = parts
        return StepInputs(tokens, positions, pages, seeing[0], cross_pages)


class Packer(NamedTuple):
    layout: Layout
    block_size: int
    media_page_size: int
    spare_row: int

    def pack(self, plan: StepPlan) -> NDArray[np.int64]:
        buffer = np.zeros(sum(columns * length for columns, length in self.layout.shapes()), np.int64)
        inputs = self.layout.split(buffer)
        _fill(inputs.tokens, self._tokens(plan.rows))
        positions = token_positions(plan.rows, self.layout.position_axes)
        inputs.positions[:, : len(positions[0])] = positions
        _fill(inputs.pages, self._pages(plan))
        _fill(inputs.cross_pages, self._cross_pages(plan.rows))
        seeing = seeing_tokens(plan.rows)
        inputs.seeing[: len(seeing)], inputs.seeing[len(seeing) :] = seeing, self.spare_row
        return buffer

    def _tokens(self, rows: Sequence[Row]) -> Iterator[tuple[int, ...]]:
        for row, origin in zip(rows, row_origins(rows), strict=False):
            count, slots = len(row.token_ids), token_slots(row, self.block_size)
            spliced = row.media_slots or [0] * count
            yield from zip(row.token_ids, slots, [origin] * count, spliced, strict=True)

    def _pages(self, plan: StepPlan) -> Iterator[tuple[int, ...]]:
        size = self.block_size
        for row, origin in zip(plan.rows, row_origins(plan.rows), strict=False):
            length, end = row.start + plan.decode, origin + len(row.token_ids)
            for index in range(pages_for(length, size)):
                yield row.pages[index], min(size, length - index * size), origin, end

    def _cross_pages(self, rows: Sequence[Row]) -> Iterator[tuple[int, ...]]:
        end = 0
        for row in rows:
            end += len(row.token_ids) - row.cross_start
            origin = end - len(row.token_ids)  # of the chunk, counted in seeing tokens
            for view in row.cross:
                yield from (
                    (p, self.media_page_size, origin + view.first, origin + view.end) for p in view.pages
                )


def _fill(table: NDArray[np.int64], entries: Iterator[tuple[int, ...]]) -> None:
    if listed := list(entries):
        table[:, : len(listed)] = np.array(listed, np.int64).T
