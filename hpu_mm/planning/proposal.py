"""Joins the planner's parts: the memory estimate, bucket fitting, the forecast and the search for cards."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Phase, Shape
from hpu_mm.bucketing.given import GivenBuckets
from hpu_mm.bucketing.usage import BucketUsage
from hpu_mm.planning.bucket_fitting import BUDGETED_PHASES, FITTED_PHASES, Scenarios, fit_plan, load_scenarios
from hpu_mm.planning.cost_model.devices import DeviceSpec
from hpu_mm.planning.cost_model.step_costs import estimated_times
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.planning.cost_model.timings_file import Timings
from hpu_mm.planning.drafting import DraftingCost, drafting_costs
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
    plan_file: str | None = None  # The buckets will be written to this file.
    replicas: int = 1  # This many replicas share the traffic, unless latency targets decide their number.


class CardsRange(NamedTuple):
    """A cards range holds the cards that meet the targets at the fast and the slow end of the step times."""

    fewest: int
    most: int | None  # This is None if no number of cards meets the targets at the slow end.
    needs_other_settings: bool = False  # At the slow end, no number of the chosen replicas is enough.


class TypicalRequest(NamedTuple):
    """A typical request has up to this many tokens, and takes these blocks of each cache."""

    tokens: int
    blocks: NumBlocks


@dataclass(frozen=True)
class Proposal:
    """A proposal is the planner's result: one replica's memory and, given traffic, its speed.

    The replica is that of the deployment if the search found one, and otherwise has the given settings.
    """

    question: Question
    estimate: MemoryEstimate
    typical: TypicalRequest
    changes: dict[str, Any]  # If the model does not fit, any one of these settings makes it fit.
    forecast: Forecast | None = None
    scenarios: Scenarios = ()  # The buckets were fitted to these scenarios.
    deployment: Deployment | None = None
    cards_range: CardsRange | None = None

    @property
    def bounds(self) -> StepBounds:
        return self.estimate.bounds

    @property
    def replicas(self) -> int:
        return self.deployment.replicas if self.deployment else self.question.replicas

    @property
    def launches_given_replicas(self) -> bool:
        """Returns whether the user asked for several replicas in place of latency targets, and they fit."""
        return self.question.replicas > 1 and not any(self.question.targets) and self.succeeds

    @cached_property
    def drafting(self) -> list[DraftingCost]:
        """Returns what drafts add to a step of typical requests, or nothing if no drafts would be made."""
        timings = self.question.timings
        if not (self.estimate.memory.fits or timings):
            return []
        return drafting_costs(self.estimate, timings, self.typical.tokens, self.typical.blocks.media)

    def padding(self, plan: BucketPlan) -> dict[str, dict[str, float]]:
        """Returns the fraction that `plan` would pad in the simulated traffic's steps, by phase and axis."""
        steps = self.forecast.run.steps if self.forecast else {}
        return BucketUsage.of(plan, steps, self.bounds.limits.block_size).by_phase()

    @property
    def succeeds(self) -> bool:
        """Returns whether a deployment meets the latency targets or, without targets, the model fits."""
        return self.deployment is not None if any(self.question.targets) else self.estimate.memory.fits

    @property
    def has_fitted_buckets(self) -> bool:
        return isinstance(self.estimate.resolved.given_buckets, _FittedBuckets)

    def portable_plan(self) -> BucketPlan:
        """Returns the bucket plan to write to a file, with each bucket's expected hits if there is traffic.

        The last decode buckets are widened to the most blocks that a batch can use, because a real card may
        have larger caches than estimated.
        """
        resolved = self.estimate.resolved
        rows = self.bounds.limits.max_num_seqs
        plan = self.estimate.buckets
        request = resolved.largest_request
        widest = {
            Phase.DECODE: resolved.config.num_gpu_blocks_override or rows * self.bounds.blocks_per_sequence
        }
        widest[Phase.CROSS_DECODE] = rows * request.media
        shapes = _widened(plan.shapes, rows, widest)
        if not self.forecast:
            return BucketPlan(shapes)
        return BucketPlan(shapes, BucketUsage.of(BucketPlan(shapes), self.forecast.run.steps, 1).hits)


def budgeted_count(plan: BucketPlan) -> int:
    """Returns the number of the plan's prefill and decode buckets, which is what `--max-graphs` limits."""
    return sum(len(plan.shapes[phase]) for phase in BUDGETED_PHASES)


def propose(question: Question) -> Proposal:
    """Estimates the memory and, if the question asks, counts cards, fits buckets and predicts speed."""
    given = estimate_memory(question.resolved, question.device)
    if question.traffic and any(question.targets):
        if deployed := _deployed(question, given, question.traffic):
            return deployed
        question = question._replace(fits_buckets=False)
    timings = question.timings
    if not ((given.memory.fits or timings) and (question.traffic or question.fits_buckets)):
        return _describe(question, given, None)
    times = timings.times if timings else estimated_times(question.resolved, question.device)
    return _describe(question, given, times, question.replicas)


def _describe(
    question: Question, estimate: MemoryEstimate, times: StepTimes | None, replicas: int = 1
) -> Proposal:
    """Returns the proposal for one of `replicas` replicas. Without step times, it has only the memory."""
    traffic = question.traffic
    timings = question.timings
    scenarios: Scenarios = ()
    forecast = None
    if times and question.fits_buckets:
        replica = _replica(estimate, times, timings)
        scenarios = load_scenarios(Predictor(replica, traffic.per_replica(replicas))) if traffic else ()
        fitted = _FittedBuckets(
            "the fitted plan", fit_plan(scenarios, replica.bounds, times, question.max_graphs).shapes
        )
        estimate = estimate_memory(replace(estimate.resolved, given_buckets=fitted), question.device)
    if times and traffic:
        predictor = Predictor(_replica(estimate, times, timings), traffic, FULL_RUN_ROWS)
        measured_on = timings.origin if timings else None
        forecast = Forecast(predictor, replicas, question.targets, question.device, measured_on)
    changes = {} if estimate.memory.fits else smallest_changes(estimate)
    return Proposal(question, estimate, _typical_request(estimate, traffic), changes, forecast, scenarios)


def _replica(estimate: MemoryEstimate, times: StepTimes, timings: Timings | None) -> Replica:
    """Returns the replica to simulate. With timings, it has the cache sizes of the measured engine."""
    replica = replica_of(estimate, times)
    if timings is None:
        return replica
    bounds = estimate.resolved.bounds(timings.blocks)
    buckets = estimate.resolved.buckets(timings.blocks)
    return replace(replica, bounds=bounds, buckets=buckets, overlaps_steps=timings.overlaps_steps)


def _deployed(question: Question, given: MemoryEstimate, traffic: Traffic) -> Proposal | None:
    """Returns the proposal for the deployment with the fewest cards, or None if none meets the targets.

    The search runs in the given or default buckets. If buckets are then fitted to the replica that it chose,
    the replicas are counted again, so that every figure is that of the launch command.
    """
    targets = question.targets
    if (found := _search(question, given, traffic)) is None:
        return None
    estimate = given if found.resolved is given.resolved else estimate_memory(found.resolved, question.device)
    proposal = _describe(question, estimate, found.times, found.replicas)
    if question.fits_buckets:
        assert proposal.forecast is not None
        can_run = proposal.estimate.memory.fits or question.timings
        if can_run and (replicas := fewest_replicas(proposal.forecast.full_predictor, targets)):
            found = found._replace(replicas=replicas)
        elif question.max_graphs:
            return None
        else:  # The fitted buckets miss a target that the search's buckets meet.
            proposal = _describe(question._replace(fits_buckets=False), estimate, found.times, found.replicas)
    assert proposal.forecast is not None
    forecast = replace(proposal.forecast, replicas=found.replicas)
    cards_range = _cards_range(question, given, found, forecast.full_predictor)
    return replace(proposal, forecast=forecast, deployment=found, cards_range=cards_range)


def _search(question: Question, given: MemoryEstimate, traffic: Traffic) -> Deployment | None:
    """Returns the settings and the number of replicas that meet the targets on the fewest cards, if any do.

    Timings hold only for the settings that they were measured with, so then only the number is searched.
    """
    if (timings := question.timings) is None:
        return Search(given, traffic, question.targets, question.fixed).run()
    predictor = Predictor(_replica(given, timings.times, timings), traffic, FULL_RUN_ROWS)
    replicas = fewest_replicas(predictor, question.targets)
    return Deployment(replicas, given.resolved, timings.times) if replicas else None


def _cards_range(
    question: Question, given: MemoryEstimate, found: Deployment, predictor: Predictor
) -> CardsRange:
    """Counts the chosen replicas again at both ends of the step times. Measured times have no such ends.

    If slow steps miss a target on any number of these replicas, the search runs again for other settings.
    """
    if not predictor.ends:
        return CardsRange(found.cards, found.cards)
    slow, fast = predictor.ends
    fewest = found.ranks * (fewest_replicas(fast, question.targets, found.replicas) or found.replicas)
    if most := fewest_replicas(slow, question.targets):
        return CardsRange(fewest, found.ranks * max(most, found.replicas))
    other = Search(given, predictor.traffic, question.targets, question.fixed, is_slow=True).run()
    return CardsRange(fewest, max(other.cards, found.cards) if other else None, needs_other_settings=True)


def _typical_request(estimate: MemoryEstimate, traffic: Traffic | None) -> TypicalRequest:
    """Returns the traffic's median request, or else one of a default size."""
    limits = estimate.resolved.limits
    tokens = min(_TYPICAL_TOKENS, limits.max_model_len)
    tiles = estimate.bounds.item_tiles
    if traffic:
        requests = traffic.sample(estimate.bounds, FULL_RUN_ROWS)
        tokens = statistics.median_high(sizes.prompt + sizes.output for sizes in requests)
        tiles = statistics.median_high(sizes.cross_tiles for sizes in requests)
    blocks = cdiv(tokens, limits.block_size)
    most = estimate.resolved.largest_request
    held = NumBlocks(min(blocks, most.kv), tiles, min(blocks, most.window), most.state)
    return TypicalRequest(blocks * limits.block_size, held)


class _FittedBuckets(GivenBuckets):
    """This class holds buckets that were fitted to traffic, and adapts them to the size of the caches."""

    def _listed(self, bounds: StepBounds) -> Shapes:
        """Returns the fitted shapes, with no bound on the blocks of each decode phase's last bucket.

        The fitted buckets may need less memory than the default ones, and so leave room for larger caches.
        """
        unbounded = dict.fromkeys((Phase.DECODE, Phase.CROSS_DECODE), 2**31)
        listed = _widened(self.shapes, bounds.limits.max_num_seqs, unbounded)
        return {phase: listed[phase] for phase in FITTED_PHASES}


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
