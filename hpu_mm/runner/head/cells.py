"""This module says in which row of `Caches.head_states`, called a cell, a token's state lies.

The pair of a step's first token needs the state of the token before it, which an earlier step computed,
perhaps for another sequence. Each block therefore keeps the states of its latest tokens in a ring of cells.
The ring holds a whole row of a verify step, so the last accepted token's state is there whichever it is.

A recurrent model's prefix hits end at snapshots, so its rings lie in the state cache and not in the KV cache.
"""

from collections.abc import Sequence

import numpy as np

from hpu_mm.runner.caches import Caches
from hpu_mm.runner.placement import Indices
from hpu_mm.spec import CacheKind, ModelSpec
from hpu_mm.step import Row

NULL_CELL = 0  # This cell lies in the null block, and takes the states that no later step needs.


class Cells:
    """`Cells` maps tokens to cells. Call it after a step is packed, because packing may move the blocks."""

    def __init__(self, spec: ModelSpec, caches: Caches) -> None:
        assert spec.head is not None
        self._ring = spec.head.states_per_block
        self._is_recurrent = spec.head_state_cache is CacheKind.STATE
        self._block_size = caches.block_sizes[CacheKind.KV]
        self._placement = caches.placements[CacheKind.KV]

    def before(self, rows: Sequence[Row]) -> Indices:
        """Returns the cell of the token before each row's first."""
        indices = np.array([row.start - 1 for row in rows])
        if self._is_recurrent:
            return self._cells(np.array([row.state.source for row in rows]), indices)
        blocks = [row.block_table[(row.start - 1) // self._block_size] for row in rows]
        return self._cells(self._placement.places(blocks), indices)

    def of_tokens(self, rows: Sequence[Row], row_of: Indices, offsets: Indices, slots: Indices) -> Indices:
        """Returns the cell of each token, given its row, its offset in that row and its KV cache slot.

        Only a row's last tokens and each KV block's last token get a cell, so no two tokens get the same.
        """
        starts, lengths, state_blocks = np.array(
            [(row.start, len(row.token_ids), row.state.block) for row in rows]
        )[row_of].T
        is_kept = offsets >= lengths - self._ring
        places = state_blocks
        if not self._is_recurrent:
            places = slots // self._block_size
            is_kept |= (slots + 1) % self._block_size == 0
        return np.where(is_kept, self._cells(places, starts + offsets), NULL_CELL)

    def of_snapshots(self, rows: Sequence[Row], query_starts: Sequence[int]) -> tuple[Indices, Indices]:
        """Returns the packed index of each snapshot's last token, and the snapshot's cell for that token."""
        snapshots = [
            (query_start + x.tokens - 1, x.block, row.start + x.tokens - 1)
            for row, query_start in zip(rows, query_starts, strict=False)
            for x in row.state.snapshots
        ]
        tokens, blocks, indices = np.array(snapshots, np.int64).reshape(-1, 3).T
        return tokens, self._cells(blocks, indices)

    def _cells(self, places: Indices, indices: Indices) -> Indices:
        return places * self._ring + indices % self._ring
