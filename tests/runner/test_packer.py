"""These tests check the packed buffer entry by entry, for steps small enough to work out by hand."""

from hpu_mm.runner.layout import Layout
from hpu_mm.runner.packer import Packer
from hpu_mm.runner.placement import Placement
from hpu_mm.spec import CacheKind
from hpu_mm.step import CrossView, Row, StepPlan

PADDING_ROW = 6
PADDING = (0, 0, 0, 0)


class Packed:
    """This helper packs a step, with 4 slots in a KV block and 10 slots in an encoder cache block."""

    def __init__(self, step, position_axes=1, window=None, extent=None, cross_row=None):
        self._layout = layout = Layout(6, 4, (4, 4, 0), position_axes, {CacheKind.KV} if window else ())
        placements, self.swaps = [Placement(9), Placement(9)], []

        def compact(cache, blocks, extent):
            self.swaps += placements[cache].compact(blocks, extent).tolist()

        packer = Packer(layout, {CacheKind.KV: window}, [4, 10], placements, compact, PADDING_ROW)
        self._buffer = packer.pack(step, {CacheKind.KV: extent})
        if cross_row is not None:
            self._buffer = packer.for_cross_row(self._buffer, step, cross_row)
        self.positions = layout.positions_of(self._buffer, 6).tolist()
        self.block_table, self.cross_block_table = (
            list(zip(*map(self._values, columns.block_table), strict=True)) for columns in layout.caches[:2]
        )

    def __getattr__(self, name):
        """Returns the values of one column."""
        return self._values(
            getattr(self._layout.caches[CacheKind.KV], name, None) or getattr(self._layout, name)
        )

    def _values(self, column):
        return column.of(self._buffer, column.capacity).tolist()


def test_chunks_with_and_without_context():
    rows = [Row(0, [11, 12, 13], 6, [5, 2, 9]), Row(1, [21, 22], 0, [7], media_slots=[0, 31])]
    packed = Packed(StepPlan(False, rows))
    assert packed.token_ids == [11, 12, 13, 21, 22, 0]
    assert packed.slot_mapping == [10, 11, 36, 28, 29, 0]
    assert packed.chunk_start == [0, 0, 0, 3, 3, 0]
    assert packed.media_slots == [0, 0, 0, 0, 31, 0]
    assert packed.positions == [[6, 7, 8, 0, 1, 0]]
    assert packed.block_table == [(5, 4, 0, 3), (2, 2, 0, 3), PADDING, PADDING]


def test_a_decode_row_reads_its_own_token_from_the_cache():
    packed = Packed(StepPlan(True, [Row(0, [0], 4, [5, 2], pending_token_index=2), Row(1, [21], 3, [7])]))
    assert packed.token_ids == [0, 21, 0, 0, 0, 0]
    assert packed.slot_mapping == [8, 31, 0, 0, 0, 0]
    assert packed.pending_token_index == [2, 0, 0, 0, 0, 0]
    assert packed.block_table == [(5, 4, 0, 1), (2, 1, 0, 1), (7, 4, 1, 2), PADDING]


def test_in_place_decode_swaps_blocks_into_its_range_and_lists_them_by_place():
    packed = Packed(StepPlan(True, [Row(0, [0], 4, [5, 2]), Row(1, [21], 3, [7])]), extent=4)
    assert packed.swaps == [[5, 1], [7, 3]]
    assert packed.slot_mapping[:2] == [8, 15]
    assert packed.block_table == [(0, 4, 0, 1), (0, 1, 0, 1), (0, 4, 1, 2), PADDING]


def test_a_window_lists_only_the_blocks_that_it_reaches():
    packed = Packed(StepPlan(True, [Row(0, [0], 13, [0, 0, 6, 3])]), window=6)
    assert packed.block_table == [(6, 4, 0, 1), (3, 2, 0, 1), PADDING, PADDING]
    assert packed.block_starts == [-5, -1, 0, 0]


def test_cross_attention_counts_only_the_tokens_that_see_media():
    rows = [
        Row(0, [1, 1, 1], 0, [1], cross=[CrossView([4, 6], 1, 2), CrossView([3], 2, 3)]),
        Row(1, [1], 0, [2]),
        Row(2, [1, 1], 0, [3], cross=[CrossView([4], 1, 2)]),
    ]
    packed = Packed(StepPlan(False, rows))
    assert packed.cross_token_indices == [1, 2, 5, PADDING_ROW]
    assert packed.cross_block_table == [(4, 10, 0, 1), (6, 10, 0, 1), (3, 10, 1, 2), (4, 10, 2, 3)]
    alone = Packed(StepPlan(False, rows), cross_row=2)
    assert alone.cross_token_indices == [5, *[PADDING_ROW] * 3]
    assert alone.cross_block_table == [(4, 10, 0, 1), *[PADDING] * 3]


def test_a_row_without_positions_has_its_indices_on_every_axis():
    rows = [Row(0, [1, 1], 2, [1], positions=[[7, 7], [7, 8]]), Row(1, [1, 1], 3, [2, 3])]
    assert Packed(StepPlan(False, rows), 2).positions == [[7, 7, 3, 4, 0, 0], [7, 8, 3, 4, 0, 0]]
