"""Counts the bytes that a model's steps move on a card, beside the bytes that they need.

The steps run at the model's true size on meta tensors, in the buckets that the engine would pick.
`backends/cost.py` has the rules by which the moved bytes are counted.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice

from hpu_mm.backends.cost import Cost
from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.config import EngineConfig
from hpu_mm.planning.cost_model.devices import CARDS
from hpu_mm.planning.cost_model.step_costs import StepCosts
from hpu_mm.planning.memory.estimate import estimate_memory
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.spec import CacheKind
from hpu_mm.step import NULL_BLOCK, CrossView, Row, SamplingRow, StepPlan
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.resolved_config import ResolvedConfig

_ITEMSIZE = 2  # A card's 16-bit dtypes take this many bytes.


@dataclass(frozen=True)
class StepCount:
    """A step count holds one rank's cost of a step, and the bytes that the step needs."""

    by_function: Mapping[str, Cost]
    cost: Cost
    # A step needs its weights and its live cache once. A block that several rows share counts only once.
    needed_bytes: int
    needed_bytes_unshared: int  # This counts a shared block once for each row that attends to it.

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
        self._block_size = resolved.limits.block_size
        self._tile_slots = resolved.spec.media.block_size if resolved.spec.media else 0
        # These are the bytes of one token's keys and values in the layers of each window, and in the
        # cross-attention layers.
        self._token_bytes: Counter[int | None] = Counter()
        self._media_slot_bytes = 0
        for layer in resolved.spec.attention:
            size = 2 * layer.num_kv_heads * layer.head_dim * (1 if layer.fp8_cache else _ITEMSIZE)
            if layer.source == "media":
                self._media_slot_bytes += size
            else:
                self._token_bytes[layer.window] += size

    def step(self, step: StepPlan, sampling: Sequence[SamplingRow] | None = None) -> StepCount:
        """Counts a step's encoder calls, forward pass and sampling, which is greedy unless it is given."""
        if sampling is None:
            sampling = [SamplingRow()] * len(step.sampled_rows)
        by_function = self._costs.of_step(step, sampling)
        cost = Cost.total(by_function.values())
        encoded = sum(len(work.blocks) for work in step.encode) * self._tile_slots * self._media_slot_bytes
        # All that the code does to the caches is left out, and the live cache takes its place.
        rest = cost.streamed_bytes - cost.cache_bytes + encoded
        unshared = sum(self._live_bytes([row]) for row in step.rows)
        return StepCount(by_function, cost, rest + self._live_bytes(step.rows), rest + unshared)

    def decode(self, batch: int, context: int, tiles: int = 0, shared: bool = False) -> StepCount:
        """Counts a decode step whose rows each attend to `context` tokens and to `tiles` tiles of media.

        With `shared`, the rows have the same media, and the same blocks for all but their last tokens.
        """
        return self.step(self._synthetic(True, batch, 1, context - 1, tiles, shared))

    def prefill(self, tokens: int, context: int = 0, tiles: int = 0, prompts: int = 1) -> StepCount:
        """Counts a prefill step of `tokens` in all, whose prompts each follow `context` cached tokens."""
        return self.step(self._synthetic(False, prompts, tokens // prompts, context, tiles, False))

    def phase(self, phase: Phase, *shape: int) -> StepCount:
        """Counts one phase alone, in the bucket that holds `shape`. It needs the bytes that it streams."""
        padded = self.buckets.find(phase, shape)
        assert padded is not None, f"no bucket holds {Bucket(phase, shape)}"
        by_function = self._costs.of_phase(Bucket(phase, padded))
        cost = Cost.total(by_function.values())
        return StepCount(by_function, cost, cost.streamed_bytes, cost.streamed_bytes)

    def _synthetic(
        self, is_decode: bool, batch: int, tokens: int, start: int, tiles: int, shared: bool
    ) -> StepPlan:
        """Returns a step of like rows, whose blocks are the first ones of each cache.

        As under the scheduler, rows get copies of shared blocks in a cache that is private.
        """
        bounds = self._bounds
        ids = {cache: count(1) for cache in CacheKind}

        def tables(cache: CacheKind, skipped: int, common: int, length: int) -> list[list[int]]:
            """Returns a table for each row, in which the blocks before `common` may be shared."""
            is_shared = shared and not bounds.is_private(cache)
            prefix = [*[NULL_BLOCK] * skipped, *islice(ids[cache], (common - skipped) * is_shared)]
            return [[*prefix, *islice(ids[cache], length - len(prefix))] for _ in range(batch)]

        lengths = start // self._block_size, cdiv(start + tokens, self._block_size)
        kv, *window = (tables(x, bounds.first_visible_block(x, start), *lengths) for x in bounds.windows)
        rows = [
            Row(
                index,
                [0] * tokens,
                start,
                kv[index],
                cross=[CrossView(media, 0, tokens)] if tiles else [],
                window_table=window[0][index] if window else (),
            )
            for index, media in enumerate(tables(CacheKind.MEDIA, 0, tiles, tiles))
        ]
        return StepPlan(is_decode, rows, sampled_rows=range(batch))

    def _live_bytes(self, rows: Sequence[Row]) -> int:
        """Returns the bytes of the keys and values that the rows attend to, their new tokens' included."""
        tiles = {block for row in rows for view in row.cross for block in view.blocks}
        return len(tiles) * self._tile_slots * self._media_slot_bytes + sum(
            size * self._live_tokens(rows, window) for window, size in self._token_bytes.items()
        )

    def _live_tokens(self, rows: Sequence[Row], window: int | None) -> int:
        """Returns how many distinct tokens the rows see through `window`.

        Rows share tokens only in a common prefix, so they are grouped by their first block.
        """
        groups: dict[object, list[Row]] = {}
        for index, row in enumerate(rows):
            first = row.block_table[0] if row.block_table else NULL_BLOCK
            groups.setdefault((index,) if first == NULL_BLOCK else first, []).append(row)
        return sum(
            len(_seen(group[0], window)) if len(group) == 1 else _covered(self._slots(group, window))
            for group in groups.values()
        )

    def _slots(self, rows: Sequence[Row], window: int | None) -> Iterator[tuple[int, int]]:
        """Yields the start and the end of each run of KV cache slots that a row sees through `window`."""
        size = self._block_size
        for row in rows:
            seen = _seen(row, window)
            for index in range(seen.start // size, cdiv(seen.stop, size)):
                shift = (row.block_table[index] - index) * size
                yield shift + max(seen.start, index * size), shift + min(seen.stop, (index + 1) * size)


def _seen(row: Row, window: int | None) -> range:
    """Returns the positions of the tokens that any of the row's queries sees through `window`."""
    return range(max(0, row.start + 1 - window) if window else 0, row.start + len(row.token_ids))


def _covered(intervals: Iterable[tuple[int, int]]) -> int:
    """Returns the length of the union of half-open intervals."""
    total = reached = 0
    for start, end in sorted(set(intervals)):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
