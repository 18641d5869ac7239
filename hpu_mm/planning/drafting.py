"""Compares the time of a step with drafts with that of a plain step, which gives the break-even point.

How many drafts are accepted depends on the text, so no planner can predict a gain. But drafts pay exactly
when a row gets more tokens from a step than the ratio of those two times.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Method, Phase
from hpu_mm.planning.cost_model.devices import DeviceSpec
from hpu_mm.planning.cost_model.step_costs import StepCosts
from hpu_mm.planning.cost_model.timings_file import Timings
from hpu_mm.planning.memory.estimate import MemoryEstimate
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.resolved_config import ResolvedConfig

_MIDDLE_ROWS = 8  # Steps are compared for one row, for this many, and for the most that can have drafts.


class DraftingCost(NamedTuple):
    """A drafting cost holds the device's seconds for one step of some rows, without and with drafts."""

    rows: int
    plain: float
    with_drafts: float  # This includes the drafter's own steps.

    @property
    def break_even(self) -> float:
        """Returns the tokens that a row must get from a step with drafts, to be as fast as without them."""
        return self.with_drafts / self.plain


class _Model(NamedTuple):
    """A `_Model` gives the time of the target's steps, or of the draft model's."""

    bounds: StepBounds
    buckets: BucketPlan
    seconds: Callable[[Bucket], float]

    def step_seconds(self, rows: int, tokens: int, tiles: int, has_drafts: bool = False) -> float:
        """Returns the padded time of a greedy step, whose rows each attend to these tokens and tiles."""
        bounds = self.bounds
        attention, cross = (
            (Phase.VERIFY, Phase.CROSS_VERIFY) if has_drafts else (Phase.DECODE, Phase.CROSS_DECODE)
        )
        samples = rows * bounds.query_len if has_drafts else rows
        blocks = min(rows * cdiv(tokens, bounds.limits.block_size), bounds.max_decode_blocks(rows))
        sizes = {
            attention: (rows, blocks),
            Phase.SAMPLER: (samples, int(Method.GREEDY), 0, 0, int(bounds.masks_every_row)),
        }
        if tiles and bounds.cross_tiles_per_sequence:
            sizes[cross] = rows, min(rows * tiles, bounds.max_cross_decode_tiles(rows))
        return sum(
            self.seconds(Bucket(phase, self.buckets.find(phase, size) or size))
            for phase, size in sizes.items()
        )


def drafting_costs(
    estimate: MemoryEstimate, timings: Timings | None, tokens: int, tiles: int
) -> list[DraftingCost]:
    """Returns the costs at a few batch sizes, for requests of these tokens and tiles of media.

    The times are those of `timings`, or else estimates. The list is empty if the engine makes no drafts.
    """
    resolved = estimate.resolved
    if not (drafts := resolved.limits.num_speculative_tokens):
        return []
    if timings:
        target = _Model(
            resolved.bounds(timings.blocks), resolved.buckets(timings.blocks), timings.times.seconds
        )
    else:
        target = _estimated(resolved, estimate.memory.blocks, estimate.device)
    drafter = _draft_model(estimate, timings)
    # A batch is left out if the KV cache cannot hold it.
    row_blocks = min(cdiv(tokens, resolved.limits.block_size), target.bounds.blocks_per_sequence)
    most = min(target.buckets.max_size(Phase.VERIFY, "batch"), target.bounds.kv_blocks // row_blocks)
    costs = []
    for rows in sorted({1, min(_MIDDLE_ROWS, most), most}):
        # A draft head's steps run in the verify phase, so only a draft model's are added.
        drafting = drafts * drafter.step_seconds(rows, tokens, tiles) if drafter else 0.0
        verifying = target.step_seconds(rows, tokens, tiles, has_drafts=True)
        costs.append(DraftingCost(rows, target.step_seconds(rows, tokens, tiles), drafting + verifying))
    return costs


def _draft_model(estimate: MemoryEstimate, timings: Timings | None) -> _Model | None:
    """Returns the times of the draft model's steps, or None for a method without one."""
    if not (estimate.drafter and estimate.memory.drafter):
        return None
    resolved = estimate.drafter.resolved
    if timings and timings.drafter:
        blocks, times = timings.drafter
        return _Model(resolved.bounds(blocks), resolved.buckets(blocks), times.seconds)
    return _estimated(resolved, estimate.memory.drafter.plan.blocks, estimate.device)


def _estimated(resolved: ResolvedConfig, blocks: NumBlocks, device: DeviceSpec) -> _Model:
    """Returns a model whose times come from counting each bucket's work on meta tensors."""
    config = resolved.config
    costs = StepCosts(resolved, config.card_dtype, blocks)
    seconds = cache(lambda bucket: device.seconds(costs.of(bucket), config.tensor_parallel_size))
    return _Model(resolved.bounds(blocks), resolved.buckets(blocks), seconds)
