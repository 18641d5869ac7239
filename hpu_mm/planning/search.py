"""The fewest cards that serve some traffic within latency targets, and the settings with which they do."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from hpu_mm.planning.cost_model.step_costs import estimated_times
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.planning.memory.estimate import Estimate, estimate
from hpu_mm.planning.simulation.prediction import WHOLE_ROWS, LatencyTargets, Predictor
from hpu_mm.planning.simulation.simulator import Replica
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.worker.resolved_config import ResolvedConfig

_MAX_RANKS = 8  # a host's; the links between hosts are not modelled
MAX_REPLICAS = 2**14
_SEATS = (256, 128, 64, 32, 16, 8, 4, 2, 1)
_TOKEN_BUDGETS = (2048, 512, 8192)
_MAX_CONFIRMATIONS = 8
_FEW = 4  # replicas


class Deployment(NamedTuple):
    replicas: int
    resolved: ResolvedConfig
    times: StepTimes
    figures: dict[str, Any]  # of one replica

    @property
    def ranks(self) -> int:
        return self.resolved.config.tensor_parallel_size

    @property
    def cards(self) -> int:
        return self.replicas * self.ranks


def fewest_replicas(predictor: Predictor, targets: LatencyTargets, at_most: int = MAX_REPLICAS) -> int | None:
    def serves(count: int) -> bool:
        return not targets.missed_by(predictor.share_of(count)[0]) and predictor.keeps_up(count)

    if not serves(at_most):
        return None
    failing = 0
    count = at_most
    if at_most > _FEW:  # start from the capacity, and grow until the bursts fit too
        count = min(at_most, math.ceil((predictor.traffic.rate or 0) / predictor.capacity) or 1)
        while not serves(count):
            failing = count
            count = min(at_most, count + 1 + count // 2)
    if count - failing > 1 and not serves(count - 1):  # the usual case
        return count
    while count - failing > 1:
        middle = (failing + count) // 2
        failing, count = (failing, middle) if serves(middle) else (middle, count)
    return count


class Search:
    """It leaves the `fixed` settings as they are. Among equals, it prefers fewer ranks, and bfloat16."""

    def __init__(
        self, given: Estimate, traffic: Traffic, targets: LatencyTargets, fixed: Collection[str]
    ) -> None:
        self._given = given
        self._traffic = traffic
        self._targets = targets
        self._fixed = set(fixed)
        if given.resolved.given_buckets:  # they were made for these limits
            self._fixed |= {"max_num_seqs", "max_num_batched_tokens"}
        self._promising: list[Deployment] = []  # none needs more cards than the one before

    def run(self) -> Deployment | None:
        """A first pass is rough, in memory and in traffic. Its best are then confirmed."""
        resolved = self._given.resolved
        sizes = [size for size in resolved.family.parallel_sizes if size <= _MAX_RANKS]
        fastest, *others = self._choices("quantization", [] if resolved.has_fp8_weights else ["fp8", None])
        for ranks in self._choices("tensor_parallel_size", sizes):
            max_cards = self._promising[-1].cards - 1 if self._promising else MAX_REPLICAS
            # Each further rank costs collectives, so once one size gains nothing, no larger one will.
            if not self._try(ranks, fastest, max_cards) and self._promising:
                break
        for quantization in others if self._promising else ():
            self._try(self._promising[-1].ranks, quantization, self._promising[-1].cards)

        best = None
        for candidate in reversed(self._promising):
            max_cards = best.cards - 1 if best else MAX_REPLICAS
            if candidate.cards <= max_cards:
                best = self._confirmed(candidate, max_cards // candidate.ranks) or best
        return best

    def _try(self, ranks: int, quantization: str | None, max_cards: int) -> bool:
        if ranks > max_cards:
            return False
        layout = _with(self._given.resolved, tensor_parallel_size=ranks, quantization=quantization)
        found = (
            self._given
            if layout.config == self._given.resolved.config
            else estimate(layout, self._given.device)
        )
        if found.weights_bytes >= found.memory.budget:
            return False
        times = estimated_times(layout, found.device)
        known = len(self._promising)
        for budget in self._choices("max_num_batched_tokens", _TOKEN_BUDGETS):
            if ranks <= max_cards and (
                candidate := self._with_seats(found, times, budget, max_cards // ranks)
            ):
                self._promising.append(candidate)
                max_cards = candidate.cards - 1
        return len(self._promising) > known

    def _choices(self, name: str, values: Any) -> list[Any]:
        return (
            list(values)
            if values and name not in self._fixed
            else [getattr(self._given.resolved.config, name)]
        )

    def _with_seats(self, found: Estimate, times: StepTimes, budget: int, at_most: int) -> Deployment | None:
        """Fewer seats help only where tokens come too slowly, and there is time left to wait for a seat."""
        running = math.inf
        for seats in self._choices("max_num_seqs", _SEATS):
            if seats >= running:
                continue
            resolved = _with(found.resolved, max_num_seqs=seats, max_num_batched_tokens=budget)
            rough = found.roughly_with(resolved)
            if not rough.memory.fits:
                continue
            predictor = Predictor(replica_of(rough, times), self._traffic)
            if replicas := fewest_replicas(predictor, self._targets, at_most):
                figures, run = predictor.share_of(replicas)
                enough = min(
                    n
                    for n in self._choices("max_num_seqs", _SEATS)
                    if n >= min(seats, max(32, 1.25 * run.peak_running))
                )
                return Deployment(replicas, _with(resolved, max_num_seqs=enough), times, figures)
            figures, run = predictor.share_of(at_most)
            if self._targets.missed_by(figures) != ["per_token_ms"]:
                return None
            running = run.peak_running
        return None

    def _confirmed(self, candidate: Deployment, at_most: int) -> Deployment | None:
        """With its own profile run and more of the traffic, which may ask for more replicas."""
        replicas = candidate.replicas
        found = estimate(candidate.resolved, self._given.device)
        predictor = Predictor(replica_of(found, candidate.times), self._traffic, WHOLE_ROWS)
        for _ in range(_MAX_CONFIRMATIONS if found.memory.fits else 0):
            figures, _run = predictor.share_of(replicas)
            if not self._targets.missed_by(figures):
                return candidate._replace(replicas=replicas, figures=figures)
            if (replicas := replicas + 1 + replicas // 8) > at_most:
                break
        return None


def replica_of(found: Estimate, times: StepTimes) -> Replica:
    return Replica(found.bounds, found.buckets, times, True, found.resolved.config.enable_prefix_caching)


def _with(resolved: ResolvedConfig, **changes: Any) -> ResolvedConfig:
    return replace(resolved, config=replace(resolved.config, **changes))
