"""Counts the bytes that a model's steps move on a card, beside the bytes that they need.

The steps run at the model's true size on meta tensors, in the buckets that the engine would pick.
`backends/cost.py` has the rules by which the moved bytes are counted.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from hpu_mm.backends.cost import Cost
from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.config import EngineConfig
from hpu_mm.planning.cost_model.devices import CARDS
from hpu_mm.planning.cost_model.step_costs import StepCosts
from hpu_mm.planning.memory.estimate import estimate_memory
from hpu_mm.runner.caches import BlockBytes, NumBlocks
from hpu_mm.spec import CacheKind
from hpu_mm.step import NULL_BLOCK, CrossView, Row, RowState, SamplingRow, StepPlan
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.resolved_config import ResolvedConfig

_ITEMSIZE = 2  # A card's 16-bit dtypes take this many bytes.


@dataclass(frozen=True)
class StepCount:
    """A step count holds one rank's cost of a step, and the bytes that the step needs."""

    by_function: Mapping[str, Cost]
    cost: Cost
    needed_bytes: int  # A step needs its weights and its live cache once.
    # This counts a prefix or an image once for each row that attends to it. A step does not say what its rows
    # have in common, so the two counts differ only for a synthetic step with `shared` rows.
    needed_bytes_unshared: int

    @property
    def excess(self) -> float:
        """Returns the bytes moved, with large temporaries passing through memory, over the bytes needed."""
        return self.cost.copied_bytes / self.needed_bytes


class StepCounter:
    """A step counter counts a scheduler's steps, or synthetic ones, for one model and its settings."""

    def __init__(self, config: EngineConfig, card: str = "gaudi2", blocks: NumBlocks | None = None) -> None:
        """Sizes the caches as the engine would on `card`, unless `blocks` is given, which saves seconds."""
        self.resolved = resolved = ResolvedConfig.read(config)
        self.blocks = blocks or estimate_memory(resolved, CARDS[card]).memory.blocks
        self.buckets = resolved.buckets(self.blocks)
        self._bounds = resolved.bounds(self.blocks)
        self._costs = StepCosts(resolved, config.card_dtype, self.blocks)
        self._tile_slots = resolved.spec.media.block_size if resolved.spec.media else 0
        self._state_bytes = BlockBytes.of(resolved.spec, resolved.limits.block_size, _ITEMSIZE).state
        # These are the bytes of one token's keys and values in the layers of each window, and in the
        # cross-attention layers.
        self._token_bytes: Counter[int | None] = Counter()
        self._media_slot_bytes = 0
        for layer in resolved.spec.attention:
            size = 2 * layer.num_kv_heads * layer.head_dim * (1 if layer.fp8_cache else _ITEMSIZE)
            if layer.source == "media":
                self._media_slot_bytes += size
            elif layer.source == "self":
                self._token_bytes[layer.window] += size

    def step(self, step: StepPlan, sampling: Sequence[SamplingRow] | None = None) -> StepCount:
        """Counts a step's encoder calls, forward pass and sampling, which is greedy unless it is given."""
        if sampling is None:
            samples = (
                sum(len(row.token_ids) for row in step.rows) if step.has_drafts else len(step.sampled_rows)
            )
            sampling = [SamplingRow()] * samples
        by_function = self._costs.of_step(step, sampling)
        cost = Cost.total(by_function.values())
        encoded = sum(len(work.blocks) for work in step.encode) * self._tile_slots * self._media_slot_bytes
        # All that the code does to the caches is left out, and the live cache takes its place.
        needed = cost.streamed_bytes - cost.cache_bytes + encoded + sum(map(self._live_bytes, step.rows))
        # A row reads its recurrent state unless it starts from zeros, and writes the state and any snapshots.
        states = sum(bool(row.start) + 1 + len(row.state.snapshots) for row in step.rows)
        needed += states * self._state_bytes
        return StepCount(by_function, cost, needed, needed)

    def decode(self, batch: int, context: int, tiles: int = 0, shared: bool = False) -> StepCount:
        """Counts a decode step whose rows each attend to `context` tokens and to `tiles` tiles of media.

        With `shared`, all rows have the same context and media, so the step needs only one row's cache.
        """
        step = self._synthetic(True, batch, 1, context - 1, tiles)
        counted = self.step(step)
        repeated = sum(map(self._live_bytes, step.rows[1:])) if shared else 0
        return replace(counted, needed_bytes=counted.needed_bytes - repeated)

    def verify(self, batch: int, context: int, tiles: int = 0) -> StepCount:
        """Counts the step of `decode` with `num_speculative_tokens` drafts after each row's token."""
        query_len = self._bounds.query_len
        step = self._synthetic(True, batch, query_len, context - 1, tiles)
        return self.step(step._replace(query_len=query_len))

    def prefill(self, tokens: int, context: int = 0, tiles: int = 0, prompts: int = 1) -> StepCount:
        """Counts a prefill step of `tokens` in all, whose prompts each follow `context` cached tokens."""
        return self.step(self._synthetic(False, prompts, tokens // prompts, context, tiles))

    def phase(self, phase: Phase, *shape: int) -> StepCount:
        """Counts one phase alone, in the bucket that holds `shape`. It needs the bytes that it streams."""
        padded = self.buckets.find(phase, shape)
        assert padded is not None, f"no bucket holds {Bucket(phase, shape)}"
        by_function = self._costs.of_phase(Bucket(phase, padded))
        cost = Cost.total(by_function.values())
        return StepCount(by_function, cost, cost.streamed_bytes, cost.streamed_bytes)

    def _synthetic(self, is_decode: bool, batch: int, tokens: int, start: int, tiles: int) -> StepPlan:
        """Returns a step of like rows, whose blocks are the first ones of each cache."""
        bounds = self._bounds
        ids = {cache: iter(range(1, 1 + bounds.cache_size(cache))) for cache in CacheKind}

        def take(cache: CacheKind, count: int) -> list[int]:
            if len(blocks := list(islice(ids[cache], count))) < count:
                raise ValueError(f"the step does not fit in the {cache.name} cache of {self.blocks}")
            return blocks

        def table(cache: CacheKind) -> list[int]:
            if cache not in bounds.windows:
                return []
            first = bounds.first_visible_block(cache, start)
            return [NULL_BLOCK] * first + take(cache, cdiv(start + tokens, bounds.limits.block_size) - first)

        def state() -> RowState:
            block = take(CacheKind.STATE, 1)[0] if bounds.has_states else NULL_BLOCK
            return RowState(block if start else NULL_BLOCK, block)

        rows = [
            Row(
                index,
                [0] * tokens,
                start,
                table(CacheKind.KV),
                cross=[CrossView(take(CacheKind.MEDIA, tiles), 0, tokens)] if tiles else [],
                window_table=table(CacheKind.WINDOW),
                state=state(),
            )
            for index in range(batch)
        ]
        return StepPlan(is_decode, rows, sampled_rows=range(batch))

    def _live_bytes(self, row: Row) -> int:
        """Returns the bytes of the keys and values that the row attends to, its new tokens' included."""
        tiles = {block for view in row.cross for block in view.blocks}
        return len(tiles) * self._tile_slots * self._media_slot_bytes + sum(
            size * (min(row.start, window - 1 if window else row.start) + len(row.token_ids))
            for window, size in self._token_bytes.items()
        )
