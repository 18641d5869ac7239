"""A layout says where each input of a step lies in the one buffer of integers that the step uploads."""

from typing import Any, NamedTuple

from hpu_mm.backends.attention import BlockTable
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import AXES, VERIFY_PHASES, Bucket, BucketPlan, Phase
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.runner.states import StateSizes
from hpu_mm.spec import TOKEN_CACHES, CacheKind, ModelSpec


class Column(NamedTuple):
    """A column is the range of the packed buffer that holds one input, such as the token ids."""

    start: int
    capacity: int

    def of(self, buffer: Any, length: int) -> Any:
        """Returns a view of the column's first `length` entries in `buffer`, a NumPy array or a tensor."""
        return buffer[self.start : self.start + length]


class CacheColumns(NamedTuple):
    """These columns tell attention what to read from one cache and where to write; see `AttentionInputs`."""

    block_table: list[Column]
    slot_mapping: Column | None = None  # Cross-attention writes nothing.
    block_starts: Column | None = None  # Only sliding windows and padded drafts need this.


class Layout:
    """A layout places the inputs of a prefill step, a decode step or a verify step.

    Every column is sized for the largest bucket, so one buffer shape serves any pair of self-attention and
    cross-attention buckets. Unused block ids and cache slots are zero, which makes padding read and write the
    null blocks.
    """

    def __init__(
        self,
        tokens: int,
        cross_tokens: int,
        blocks: NumBlocks,
        position_axes: int,
        with_block_starts: frozenset[CacheKind] = frozenset(),
        has_item_ends: bool = False,
        states: StateSizes | None = None,
        row_stride: int = 0,
    ) -> None:
        # In a padded verify step, each row owns this many tokens. With 0, the rows' tokens lie end to end.
        self.row_stride = row_stride
        self.size = 0
        self.token_ids = self._column(tokens)
        self.pending_token_index = self._column(tokens)
        self.media_slots = self._column(tokens)
        self.adapter_slots = self._column(tokens)
        self.chunk_start = self._column(tokens)
        self.positions = self._column(position_axes * tokens)
        self.position_axes = position_axes
        self.item_ends = self._column(tokens) if has_item_ends else None
        self.cross_token_indices = self._column(cross_tokens)  # This lists the tokens that attend to media.
        self.caches = [  # This list is indexed by `CacheKind`.
            CacheColumns(
                [self._column(count) for _ in BlockTable._fields],
                None if cache is CacheKind.MEDIA else self._column(tokens),
                self._column(count) if cache in with_block_starts else None,
            )
            for cache, count in zip(TOKEN_CACHES, blocks, strict=False)
        ]
        self.states = self._column(sum(states.lengths()) if states else 0)  # See `state_inputs`.

    @classmethod
    def of(cls, buckets: BucketPlan, is_decode: bool, spec: ModelSpec, bounds: StepBounds) -> "Layout":
        """Returns the layout that holds the plan's largest decode buckets, or its largest prefill buckets."""
        phases = (Phase.DECODE, Phase.CROSS_DECODE) if is_decode else (Phase.PREFILL, Phase.CROSS_PREFILL)
        tokens, kv_blocks, cross_tokens, cross_blocks = (
            buckets.max_size(phase, axis) for phase in phases for axis in AXES[phase][-2:]
        )
        rows = buckets.max_size(phases[0], "batch")
        if spec.fuses_cross_attention:
            cross_tokens, cross_blocks = tokens, rows
        window_blocks = bounds.window_blocks_in(Bucket(phases[0], (rows, kv_blocks)))
        blocks = NumBlocks(kv_blocks, cross_blocks, window_blocks)
        windowed = frozenset(cache for cache, window in bounds.windows.items() if window)
        has_item_ends = spec.has_bidirectional_media and not is_decode
        states = StateSizes.padded(spec, is_decode, rows, tokens)
        return cls(tokens, cross_tokens, blocks, spec.position_axes, windowed, has_item_ends, states)

    @classmethod
    def of_verify(cls, buckets: BucketPlan, spec: ModelSpec, bounds: StepBounds, pads: bool) -> "Layout":
        """Returns the layout that holds the plan's largest verify buckets.

        With padding, the block tables list a row's blocks once. Without it, each token is a decode row of its
        own, and lists the blocks that it reads.
        """
        rows, kv_blocks, cross_rows, cross_blocks = (
            buckets.max_size(phase, axis) for phase in VERIFY_PHASES for axis in AXES[phase]
        )
        if spec.fuses_cross_attention:
            cross_rows = cross_blocks = rows
        query_len = bounds.query_len
        repeats = 1 if pads else query_len
        window_blocks = bounds.window_blocks_in(Bucket(Phase.VERIFY, (rows * repeats, kv_blocks)))
        return cls(
            rows * query_len,
            cross_rows * query_len,
            NumBlocks(kv_blocks * repeats, cross_blocks * repeats, window_blocks * repeats),
            spec.position_axes,
            frozenset(cache for cache, window in bounds.windows.items() if window or pads),
            states=StateSizes.padded(spec, True, rows, rows * query_len, query_len),
            row_stride=query_len if pads else 0,
        )

    def positions_of(self, buffer: Any, tokens: int) -> Any:
        """Returns a view of the first `tokens` position ids in `buffer`, as [axes, tokens]."""
        return self.positions.of(buffer, self.positions.capacity).reshape(self.position_axes, -1)[:, :tokens]

    def _column(self, capacity: int) -> Column:
        """Appends a column of `capacity` entries to the layout, and returns the column."""
        self.size += capacity
        return Column(self.size - capacity, capacity)
