"""Joins the planner's parts: the memory estimate, bucket fitting, the forecast and the search for cards."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Phase, Shape
from hpu_mm.bucketing.given import GivenBuckets
from hpu_mm.bucketing.usage import BucketUsage
from hpu_mm.planning.bucket_fitting import BUDGETED_PHASES, Scenarios, fit_plan, load_scenarios
from hpu_mm.planning.cost_model.devices import DeviceSpec
from hpu_mm.planning.cost_model.step_costs import estimated_times
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.planning.cost_model.timings_file import Timings
from hpu_mm.planning.memory.advice import smallest_changes
from hpu_mm.planning.memory.estimate import MemoryEstimate, estimate_memory
from hpu_mm.planning.search import Deployment, Search, fewest_replicas, replica_of
from hpu_mm.planning.simulation.forecast import Forecast
from hpu_mm.planning.simulation.prediction import FULL_RUN_ROWS, LatencyTargets, Predictor
from hpu_mm.planning.simulation.simulator import Replica
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.resolved_config import ResolvedConfig

Shapes = dict[Phase, list[Shape]]

# Without traffic, a typical request has this many tokens and one image of the largest size.
_TYPICAL_TOKENS = 1024


class Question(NamedTuple):
    """A question holds the planner's inputs: the model and its settings, the card, traffic and targets."""

    resolved: ResolvedConfig
    device: DeviceSpec
    traffic: Traffic | None = None
    fits_buckets: bool = False  # If this is true, the planner fits new buckets.
    max_graphs: int | None = None
    timings: Timings | None = None
    targets: LatencyTargets = LatencyTargets()
    fixed: Collection[str] = ()  # The user set these settings, so the search keeps them.


@dataclass(frozen=True)
class Proposal:
    """A proposal is the planner's result: the memory estimate and, given traffic, the predicted speed."""

    question: Question
    estimate: MemoryEstimate
    typical: NumBlocks  # A typical request takes this many blocks of each cache.
    changes: dict[str, Any]  # If the model does not fit, any one of these settings makes it fit.
    forecast: Forecast | None = None
    scenarios: Scenarios = ()  # The buckets were fitted to these scenarios.
    deployment: Deployment | None = None

    @property
    def bounds(self) -> StepBounds:
        return self.estimate.bounds

    def padding(self, plan: BucketPlan) -> dict[str, dict[str, float]]:
        """Returns the fraction that `plan` would pad in the simulated traffic's steps, by phase and axis."""
        steps = self.forecast.run.steps if self.forecast else {}
        return BucketUsage.of(plan, steps, self.bounds.limits.block_size).by_phase()

    def as_served(self) -> "Proposal | None":
        """Returns the proposal for one replica as it would be deployed, or None if nothing can be deployed.

        With latency targets, this is a new proposal with the settings that the search found and one replica's
        share of the traffic. Otherwise it is this proposal, if the model fits.
        """
        question = self.question
        if not (any(question.targets) and question.traffic):
            return self if self.estimate.memory.fits else None
        if not (deployment := self.deployment):
            return None
        return propose(
            question._replace(
                resolved=deployment.resolved,
                traffic=question.traffic.per_replica(deployment.replicas),
                fits_buckets=question.fits_buckets or not deployment.resolved.given_buckets,
                targets=LatencyTargets(),
            )
        )

    def portable_plan(self) -> BucketPlan:
        """Returns the bucket plan to write to a file, with each bucket's expected hits if there is traffic.

        The last decode buckets are widened to the most blocks that a batch can use, because a real card may
        have larger caches than estimated.
        """
        resolved = self.estimate.resolved
        rows = self.bounds.limits.max_num_seqs
        plan = self.estimate.buckets
        request = resolved.largest_request
        widest = {Phase.DECODE: resolved.config.num_gpu_blocks_override or rows * request.kv}
        widest[Phase.CROSS_DECODE] = rows * request.media
        shapes = _widened(plan.shapes, rows, widest)
        if not self.forecast:
            return BucketPlan(shapes)
        return BucketPlan(shapes, BucketUsage.of(BucketPlan(shapes), self.forecast.run.steps, 1).hits)


def budgeted_count(plan: BucketPlan) -> int:
    """Returns the number of the plan's prefill and decode buckets, which is what `--max-graphs` limits."""
    return sum(len(plan.shapes[phase]) for phase in BUDGETED_PHASES)


def propose(question: Question) -> Proposal:
    """Estimates the memory and, if the question asks, fits buckets, predicts speed and counts cards."""
    resolved = question.resolved
    traffic = question.traffic
    timings = question.timings
    estimate = given = estimate_memory(resolved, question.device)
    scenarios: Scenarios = ()
    forecast = None
    if (estimate.memory.fits or timings) and (traffic or question.fits_buckets):
        times = timings.times if timings else estimated_times(resolved, question.device)
        if question.fits_buckets:
            replica = _replica(estimate, times, timings)
            scenarios = load_scenarios(Predictor(replica, traffic)) if traffic else ()
            fitted = _FittedBuckets(
                "the fitted plan", fit_plan(scenarios, replica.bounds, times, question.max_graphs).shapes
            )
            estimate = estimate_memory(replace(resolved, given_buckets=fitted), question.device)
        if traffic:
            measured_on = timings.origin if timings else None
            forecast = Forecast(
                _replica(estimate, times, timings), traffic, question.targets, question.device, measured_on
            )
    changes = {} if estimate.memory.fits else smallest_changes(estimate)
    return Proposal(
        question,
        estimate,
        _typical_request(estimate, traffic),
        changes,
        forecast,
        scenarios,
        _deployment(question, given),
    )


def _replica(estimate: MemoryEstimate, times: StepTimes, timings: Timings | None) -> Replica:
    """Returns the replica to simulate. With timings, it has the cache sizes of the measured engine."""
    replica = replica_of(estimate, times)
    if timings is None:
        return replica
    bounds = estimate.resolved.bounds(timings.blocks)
    buckets = estimate.resolved.buckets(timings.blocks)
    return replace(replica, bounds=bounds, buckets=buckets, overlaps_steps=timings.overlaps_steps)


def _deployment(question: Question, given: MemoryEstimate) -> Deployment | None:
    """Returns the deployment with the fewest cards that meets the targets, or None if there is none.

    The search uses the given or default buckets and not fitted ones, as the printed launch command would.
    Timings hold only for the settings that they were measured with, so then only the number of replicas is
    searched.
    """
    if not (question.traffic and any(question.targets)):
        return None
    if (timings := question.timings) is None:
        return Search(given, question.traffic, question.targets, question.fixed).run()
    predictor = Predictor(_replica(given, timings.times, timings), question.traffic, FULL_RUN_ROWS)
    replicas = fewest_replicas(predictor, question.targets)
    return (
        Deployment(replicas, given.resolved, timings.times, predictor.per_replica(replicas)[0])
        if replicas
        else None
    )


def _typical_request(estimate: MemoryEstimate, traffic: Traffic | None) -> NumBlocks:
    """Returns the cache blocks of a typical request: the traffic's median, or a default size."""
    limits = estimate.resolved.limits
    tokens = min(_TYPICAL_TOKENS, limits.max_model_len)
    tiles = estimate.bounds.item_tiles
    if traffic:
        requests = traffic.sample(estimate.bounds, FULL_RUN_ROWS)
        tokens = statistics.median_high(sizes.prompt + sizes.output for sizes in requests)
        tiles = statistics.median_high(sizes.cross_tiles for sizes in requests)
    return NumBlocks(cdiv(tokens, limits.block_size), tiles)


class _FittedBuckets(GivenBuckets):
    """This class holds buckets that were fitted to traffic, and adapts them to the size of the caches."""

    def _listed(self, bounds: StepBounds) -> Shapes:
        """Returns the fitted shapes, with no bound on the blocks of each decode phase's last bucket.

        The fitted buckets may need less memory than the default ones, and so leave room for larger caches.
        """
        unbounded = dict.fromkeys((Phase.DECODE, Phase.CROSS_DECODE), 2**31)
        listed = _widened(self.shapes, bounds.limits.max_num_seqs, unbounded)
        del listed[Phase.SAMPLER]  # The sampler's buckets are not fitted.
        return listed


def _widened(shapes: Shapes, rows: int, blocks: dict[Phase, int]) -> Shapes:
    """Returns `shapes` with the last bucket of each phase in `blocks` grown to at least that many blocks.

    That bucket also gets a batch size of `rows`, because a phase's last bucket must hold every step.
    """
    last = {
        phase: (rows, max(max_blocks, shapes[phase][-1][1]))
        for phase, max_blocks in blocks.items()
        if shapes[phase]
    }
    return shapes | {phase: [*shapes[phase][:-1], shape] for phase, shape in last.items()}
