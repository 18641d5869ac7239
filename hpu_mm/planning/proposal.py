"""Joins the memory estimate, buckets fitted to traffic, the forecast and the search for cards."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Phase, Shape
from hpu_mm.bucketing.given import GivenBuckets
from hpu_mm.bucketing.usage import BucketUsage
from hpu_mm.planning.bucket_fitting import BUDGETED, Days, fit_plan, likely_days
from hpu_mm.planning.cost_model.devices import DeviceSpec
from hpu_mm.planning.cost_model.step_costs import estimated_times
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.planning.cost_model.timings_file import Timings
from hpu_mm.planning.memory.advice import smallest_changes
from hpu_mm.planning.memory.estimate import Estimate, estimate
from hpu_mm.planning.search import Deployment, Search, fewest_replicas, replica_of
from hpu_mm.planning.simulation.forecast import Forecast
from hpu_mm.planning.simulation.prediction import WHOLE_ROWS, LatencyTargets, Predictor
from hpu_mm.planning.simulation.simulator import Replica
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.resolved_config import ResolvedConfig

Shapes = dict[Phase, list[Shape]]

_TYPICAL_TOKENS = 1024  # without traffic; such a request also has one largest image


class Question(NamedTuple):
    resolved: ResolvedConfig
    device: DeviceSpec
    traffic: Traffic | None = None
    fits_buckets: bool = False
    max_graphs: int | None = None
    timings: Timings | None = None
    targets: LatencyTargets = LatencyTargets()
    fixed: Collection[str] = ()  # the settings that were given, which a search leaves alone


@dataclass(frozen=True)
class Proposal:
    question: Question
    estimate: Estimate
    typical: NumBlocks
    changes: dict[str, Any]  # any one of which makes the model fit
    forecast: Forecast | None = None
    days: Days = ()  # that the buckets were fitted to
    deployment: Deployment | None = None

    @property
    def bounds(self) -> StepBounds:
        return self.estimate.bounds

    def padding(self, plan: BucketPlan) -> dict[str, dict[str, float]]:
        steps = self.forecast.run.steps if self.forecast else {}
        return BucketUsage.of(plan, steps, self.bounds.limits.block_size).by_phase()

    def as_served(self) -> "Proposal | None":
        """After a search, that of one replica, with the settings found and its share of the load."""
        question = self.question
        if not (any(question.targets) and question.traffic):
            return self if self.estimate.memory.fits else None
        if not (found := self.deployment):
            return None
        return propose(
            question._replace(
                resolved=found.resolved,
                traffic=question.traffic.share_of(found.replicas),
                fits_buckets=question.fits_buckets or not found.resolved.given_buckets,
                targets=LatencyTargets(),
            )
        )

    def portable_plan(self) -> BucketPlan:
        """With a last bucket for any number of blocks, since a card may have more than the estimate."""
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
    return sum(len(plan.shapes[phase]) for phase in BUDGETED)


def propose(question: Question) -> Proposal:
    resolved = question.resolved
    traffic = question.traffic
    timings = question.timings
    found = given = estimate(resolved, question.device)
    days: Days = ()
    forecast = None
    if (found.memory.fits or timings) and (traffic or question.fits_buckets):
        times = timings.times if timings else estimated_times(resolved, question.device)
        if question.fits_buckets:
            replica = _replica(found, times, timings)
            days = likely_days(Predictor(replica, traffic)) if traffic else ()
            fitted = _Fitted(
                "the fitted plan", fit_plan(days, replica.bounds, times, question.max_graphs).shapes
            )
            found = estimate(replace(resolved, given_buckets=fitted), question.device)
        if traffic:
            measured_on = timings.origin if timings else None
            forecast = Forecast(
                _replica(found, times, timings), traffic, question.targets, question.device, measured_on
            )
    changes = {} if found.memory.fits else smallest_changes(found)
    return Proposal(
        question, found, _typical(found, traffic), changes, forecast, days, _deployment(question, given)
    )


def _replica(found: Estimate, times: StepTimes, timings: Timings | None) -> Replica:
    """Timings come with the caches that their device really had."""
    replica = replica_of(found, times)
    if timings is None:
        return replica
    bounds = found.resolved.bounds(timings.blocks)
    buckets = found.resolved.buckets(timings.blocks)
    return replace(replica, bounds=bounds, buckets=buckets, overlaps_steps=timings.overlaps_steps)


def _deployment(question: Question, given: Estimate) -> Deployment | None:
    """With the buckets that its command would have. Timings hold for their own settings alone."""
    if not (question.traffic and any(question.targets)):
        return None
    if (timings := question.timings) is None:
        return Search(given, question.traffic, question.targets, question.fixed).run()
    predictor = Predictor(_replica(given, timings.times, timings), question.traffic, WHOLE_ROWS)
    replicas = fewest_replicas(predictor, question.targets)
    return (
        Deployment(replicas, given.resolved, timings.times, predictor.share_of(replicas)[0])
        if replicas
        else None
    )


def _typical(found: Estimate, traffic: Traffic | None) -> NumBlocks:
    limits = found.resolved.limits
    tokens = min(_TYPICAL_TOKENS, limits.max_model_len)
    tiles = found.bounds.item_tiles
    if traffic:
        jobs = traffic.sample(found.bounds, WHOLE_ROWS)
        tokens = statistics.median_high(job.prompt + job.output for job in jobs)
        tiles = statistics.median_high(job.cross_tiles for job in jobs)
    return NumBlocks(cdiv(tokens, limits.block_size), tiles)


class _Fitted(GivenBuckets):
    def _listed(self, bounds: StepBounds) -> Shapes:
        """Each decode phase's last bucket grows with the caches, which the new buckets may enlarge."""
        endless = dict.fromkeys((Phase.DECODE, Phase.CROSS_DECODE), 2**31)
        listed = _widened(self.shapes, bounds.limits.max_num_seqs, endless)
        del listed[Phase.SAMPLER]  # its buckets are not fitted
        return listed


def _widened(shapes: Shapes, rows: int, blocks: dict[Phase, int]) -> Shapes:
    """The last bucket of a phase holds every step. In each of those phases, it gets that many blocks."""
    last = {
        phase: (rows, max(max_blocks, shapes[phase][-1][1]))
        for phase, max_blocks in blocks.items()
        if shapes[phase]
    }
    return shapes | {phase: [*shapes[phase][:-1], shape] for phase, shape in last.items()}
