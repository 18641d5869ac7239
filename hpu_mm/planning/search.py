"""Searches for the fewest cards that serve some traffic within latency targets, and for their settings."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from hpu_mm.planning.cost_model.step_costs import estimated_times
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.planning.memory.estimate import MemoryEstimate, estimate_memory, parallel_sizes
from hpu_mm.planning.simulation.prediction import FULL_RUN_ROWS, LatencyTargets, Predictor
from hpu_mm.planning.simulation.simulator import Replica
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.worker.resolved_config import ResolvedConfig

_MAX_RANKS = 8  # One host has this many cards, and the links between hosts are not modelled.
MAX_REPLICAS = 2**14
# The search tries these values of `max_num_seqs` and of `max_num_batched_tokens`, in this order.
_MAX_NUM_SEQS = (256, 128, 64, 32, 16, 8, 4, 2, 1)
_TOKEN_BUDGETS = (2048, 512, 8192)
_MAX_CONFIRMATIONS = 8  # A candidate is simulated in full at most this many times.
_FEW_REPLICAS = 4  # Up to this many replicas are bisected directly, without a guess from the capacity.


class Deployment(NamedTuple):
    """A deployment is a number of identical replicas, with their settings and step times."""

    replicas: int
    resolved: ResolvedConfig
    times: StepTimes

    @property
    def ranks(self) -> int:
        return self.resolved.config.tensor_parallel_size

    @property
    def cards(self) -> int:
        return self.replicas * self.ranks


def fewest_replicas(predictor: Predictor, targets: LatencyTargets, at_most: int = MAX_REPLICAS) -> int | None:
    """Returns the fewest replicas that meet the targets, or None if even `at_most` of them do not."""

    def serves(count: int) -> bool:
        return not targets.missed_by(predictor.per_replica(count)[0]) and predictor.keeps_up(count)

    if not serves(at_most):
        return None
    failing = 0
    count = at_most
    # The count starts at what the mean rate needs, and grows until the bursts are served too.
    if at_most > _FEW_REPLICAS:
        count = min(at_most, math.ceil((predictor.traffic.rate or 0) / predictor.capacity) or 1)
        while not serves(count):
            failing = count
            count = min(at_most, count + 1 + count // 2)
    if count - failing > 1 and not serves(count - 1):  # The first count that works is usually the smallest.
        return count
    while count - failing > 1:
        middle = (failing + count) // 2
        failing, count = (failing, middle) if serves(middle) else (middle, count)
    return count


class Search:
    """A search tries tensor parallel sizes, FP8 weights and batch limits to find the fewest cards.

    Settings named in `fixed` keep their values. Among deployments with equally many cards, the search prefers
    fewer ranks, and bfloat16 weights. With `is_slow`, steps take as long as the slow end of their estimate.
    """

    def __init__(
        self,
        given: MemoryEstimate,
        traffic: Traffic,
        targets: LatencyTargets,
        fixed: Collection[str],
        is_slow: bool = False,
    ) -> None:
        self._is_slow = is_slow
        self._given = given
        self._traffic = traffic
        self._targets = targets
        self._fixed = set(fixed)
        if given.resolved.given_buckets:  # The given buckets were made for these limits.
            self._fixed |= {"max_num_seqs", "max_num_batched_tokens"}
        self._candidates: list[Deployment] = []  # No candidate needs more cards than the one before it.

    def run(self) -> Deployment | None:
        """Returns the deployment with the fewest cards, or None if none meets the targets.

        A first pass finds likely deployments with a rough memory estimate and a small sample of the traffic.
        The best of them are then confirmed with a full estimate and a larger sample.
        """
        resolved = self._given.resolved
        sizes = [size for size in parallel_sizes(resolved) if size <= _MAX_RANKS]
        fastest, *others = self._choices("quantization", [] if resolved.has_fp8_weights else ["fp8", None])
        for ranks in self._choices("tensor_parallel_size", sizes):
            max_cards = self._candidates[-1].cards - 1 if self._candidates else MAX_REPLICAS
            # More ranks cost more in collectives, so once one size saves no cards, no larger size will.
            if not self._try_layout(ranks, fastest, max_cards) and self._candidates:
                break
        for quantization in others if self._candidates else ():
            self._try_layout(self._candidates[-1].ranks, quantization, self._candidates[-1].cards)

        best = None
        for candidate in reversed(self._candidates):
            max_cards = best.cards - 1 if best else MAX_REPLICAS
            if candidate.cards <= max_cards:
                best = self._confirmed(candidate, max_cards // candidate.ranks) or best
        return best

    def _try_layout(self, ranks: int, quantization: str | None, max_cards: int) -> bool:
        """Searches batch limits for this parallel size and quantization, and returns whether any worked.

        Each deployment that meets the targets on at most `max_cards` cards, and on fewer than this call's
        previous find, is appended to `_candidates`.
        """
        if ranks > max_cards:
            return False
        layout = self._given.resolved.with_settings(tensor_parallel_size=ranks, quantization=quantization)
        estimate = (
            self._given
            if layout.config == self._given.resolved.config
            else estimate_memory(layout, self._given.device)
        )
        if estimate.weights_bytes >= estimate.memory.budget:
            return False
        times = estimated_times(layout, estimate.device)
        times = times.ends[0] if self._is_slow else times
        known = len(self._candidates)
        for budget in self._choices("max_num_batched_tokens", _TOKEN_BUDGETS):
            # With fewer cards to meet, the next round goes on to the smaller batches that this one skipped.
            while ranks <= max_cards and (
                candidate := self._search_max_num_seqs(estimate, times, budget, max_cards // ranks)
            ):
                self._candidates.append(candidate)
                max_cards = candidate.cards - 1
        return len(self._candidates) > known

    def _choices(self, name: str, values: Any) -> list[Any]:
        """Returns `values`, or only the setting's given value if that is fixed or `values` is empty."""
        return (
            list(values)
            if values and name not in self._fixed
            else [getattr(self._given.resolved.config, name)]
        )

    def _search_max_num_seqs(
        self, estimate: MemoryEstimate, times: StepTimes, budget: int, at_most: int
    ) -> Deployment | None:
        """Lowers `max_num_seqs` until up to `at_most` replicas meet the targets, and returns that deployment.

        `budget` is the value of `max_num_batched_tokens`. A smaller batch speeds up decode but lengthens the
        queue. So the search goes on only while the per-token target is the only one missed, and otherwise
        returns None.
        """
        running = math.inf
        for max_num_seqs in self._choices("max_num_seqs", _MAX_NUM_SEQS):
            if max_num_seqs >= running:
                continue
            resolved = estimate.resolved.with_settings(
                max_num_seqs=max_num_seqs, max_num_batched_tokens=budget
            )
            rough = estimate.with_same_profile(resolved)
            if not rough.memory.fits:
                continue
            predictor = Predictor(replica_of(rough, times), self._traffic)
            if replicas := fewest_replicas(predictor, self._targets, at_most):
                run = predictor.per_replica(replicas)[1]
                # `max_num_seqs` shrinks to what the run needed plus a quarter, but not below 32.
                enough = min(
                    n
                    for n in self._choices("max_num_seqs", _MAX_NUM_SEQS)
                    if n >= min(max_num_seqs, max(32, 1.25 * run.peak_running))
                )
                return Deployment(replicas, resolved.with_settings(max_num_seqs=enough), times)
            metrics, run = predictor.per_replica(at_most)
            if self._targets.missed_by(metrics) != ["per_token_ms"]:
                return None
            running = run.peak_running
        return None

    def _confirmed(self, candidate: Deployment, at_most: int) -> Deployment | None:
        """Rechecks a roughly estimated deployment with a full profile run and more traffic, and returns it.

        Replicas are added if it falls short. The result is None if the model does not fit, or if a few rounds
        of adding replicas, up to `at_most`, do not meet the targets.
        """
        replicas = candidate.replicas
        estimate = estimate_memory(candidate.resolved, self._given.device)
        predictor = Predictor(replica_of(estimate, candidate.times), self._traffic, FULL_RUN_ROWS)
        for _ in range(_MAX_CONFIRMATIONS if estimate.memory.fits else 0):
            if not self._targets.missed_by(predictor.per_replica(replicas)[0]):
                return candidate._replace(replicas=replicas)
            if (replicas := replicas + 1 + replicas // 8) > at_most:
                break
        return None


def replica_of(estimate: MemoryEstimate, times: StepTimes) -> Replica:
    """Returns the replica to simulate for a memory estimate. Its steps overlap, as they do on a card."""
    return Replica(
        estimate.bounds, estimate.buckets, times, True, estimate.resolved.config.enable_prefix_caching
    )
