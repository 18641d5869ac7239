"""This module turns the buckets that a user chose, in a file or in environment variables, into a plan."""

from dataclasses import dataclass, field

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import ENCODER_PHASES, Bucket, BucketPlan, Phase, Shape, holds
from hpu_mm.bucketing.defaults import default_buckets, verify_buckets
from hpu_mm.bucketing.encoder_calls import clipped_shapes, encoder_shapes
from hpu_mm.errors import ConfigError


@dataclass(frozen=True)
class GivenBuckets:
    """`GivenBuckets` keeps a user's buckets as written, and turns them into a plan for given step bounds."""

    origin: str  # Error messages name this file or these variables as the buckets' source.
    shapes: dict[Phase, list[Shape]] = field(default_factory=dict)
    hits: dict[Bucket, float] = field(default_factory=dict)  # The buckets are ranked by these expected uses.

    def buckets(self, bounds: StepBounds) -> BucketPlan:
        """Returns the plan with each bucket clipped to the bounds. Omitted phases get the default buckets.

        The caches' sizes depend on the card and on the release, so no plan can foresee them. Where a cache
        and not the limits bounds the largest decode step, the plan is therefore extended to hold that cache.
        The verify phases' buckets are never given, and their number follows from that of the decode buckets.
        """
        shapes = default_buckets(bounds).shapes
        for phase, listed in self._listed(bounds).items():
            if shapes[phase]:  # Buckets for a phase that the model lacks are ignored.
                shapes[phase] = [_within_limits(Bucket(phase, shape), bounds).shape for shape in listed]
        shapes |= {phase: clipped_shapes(shapes[phase], tower) for phase, tower in bounds.towers.items()}
        batch = bounds.limits.max_num_seqs
        for phase, longest, widest in (
            (Phase.DECODE, bounds.blocks_per_sequence, bounds.max_decode_blocks(batch)),
            (Phase.CROSS_DECODE, bounds.cross_tiles_per_sequence, bounds.max_cross_decode_tiles(batch)),
        ):
            if widest < batch * longest and any(holds(shape, (batch, longest)) for shape in shapes[phase]):
                shapes[phase].append((batch, widest))
        hits = {_within_limits(bucket, bounds): count for bucket, count in self.hits.items()}
        plan = BucketPlan(shapes, hits)
        plan.shapes |= verify_buckets(bounds, plan.shapes)
        return plan

    def require_coverage(self, bounds: StepBounds) -> None:
        """Raises `ConfigError` if the scheduler could ask for a step that none of these buckets holds."""
        if step := bounds.uncovered_step(self.buckets(bounds)):
            raise ConfigError(
                f"{self.origin} has no bucket for the step {step}; {self._remedy(step)}, or lower the limits"
            )

    def _listed(self, bounds: StepBounds) -> dict[Phase, list[Shape]]:
        """Returns the user's shapes by phase. A subclass may derive them from the bounds."""
        return self.shapes

    def _remedy(self, step: Bucket) -> str:
        """Returns the advice on how to add a bucket for `step`, in the syntax that the user wrote."""
        return f'add {list(step.shape)} to the "{step.phase.value}" list of the plan'


def _within_limits(bucket: Bucket, bounds: StepBounds) -> Bucket:
    """Clips a bucket to the largest step that the bounds allow, since any excess would be only padding."""
    limits = bounds.limits
    phase, shape = bucket
    if phase in ENCODER_PHASES:
        tower = bounds.towers.get(phase)
        return Bucket(phase, min(shape, max(encoder_shapes(tower)))) if tower else bucket
    if phase is Phase.PREFILL:
        batch = min(shape[0], shape[1], limits.max_num_prefill_seqs)
        tokens = min(shape[1], limits.max_num_batched_tokens, batch * limits.max_model_len)
        return Bucket(phase, (batch, tokens, min(shape[2], batch * bounds.context_blocks)))
    if phase is Phase.CROSS_PREFILL:
        max_tiles = limits.max_num_prefill_seqs * bounds.cross_tiles_per_sequence
        return Bucket(phase, (min(shape[0], limits.max_num_batched_tokens), min(shape[1], max_tiles)))
    max_blocks = bounds.max_decode_blocks if phase is Phase.DECODE else bounds.max_cross_decode_tiles
    batch = min(shape[0], limits.max_num_seqs)
    return Bucket(phase, (batch, min(shape[1], max_blocks(batch))))
