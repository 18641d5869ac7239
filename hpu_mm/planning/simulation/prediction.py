"""Predicts one replica's throughput, latency and time by phase, by simulating it under some traffic."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from hpu_mm.bucketing.buckets import DECODE_PHASES, Bucket, BucketPlan
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.planning.simulation.metrics import serving_metrics
from hpu_mm.planning.simulation.simulator import Replica, Simulation, StepCounts
from hpu_mm.planning.traffic.requests import SimulatedRequest
from hpu_mm.planning.traffic.workload import Traffic

FULL_RUN_ROWS = 2000  # The reported prediction simulates up to this many requests.
QUICK_RUN_ROWS = 500  # Each of the many runs of a search or a plot simulates up to this many.
_BISECTIONS = 5
_IDLE_LOAD = 0.02  # A replica counts as idle at this fraction of its capacity.


class LatencyTargets(NamedTuple):
    """Latency targets bound the 99th percentiles of the time to first token and the time per token."""

    first_token_ms: float | None = None
    per_token_ms: float | None = None

    def missed_by(self, metrics: dict[str, Any]) -> list[str]:
        """Returns the names of the targets that the given metrics exceed."""
        return [
            name for name, ms in self._asdict().items() if ms and metrics[name] and metrics[name]["p99"] > ms
        ]


@dataclass(frozen=True)
class Predictor:
    """A predictor simulates one replica on up to `max_rows` requests of the traffic, at any arrival rate."""

    replica: Replica
    traffic: Traffic
    max_rows: int = QUICK_RUN_ROWS
    _by_replicas: dict[int, tuple[dict[str, Any], Simulation]] = field(default_factory=dict, init=False)

    def simulate(self, rate: float | None) -> Simulation:
        """Simulates the sample at `rate` requests a second, or all arriving together if `rate` is None."""
        return self.replica.run(self._requests, rate)

    @cached_property
    def _requests(self) -> list[SimulatedRequest]:
        return self.traffic.sample(self.replica.bounds, self.max_rows)

    @cached_property
    def ends(self) -> tuple["Predictor", ...]:
        """Returns predictors for the slow and the fast end of estimated times, or () for measured ones."""
        return tuple(replace(self, replica=replace(self.replica, times=x)) for x in self.replica.times.ends)

    def at(self, rate: float) -> dict[str, Any]:
        """Returns the predicted metrics at `rate` requests a second."""
        return metrics_of(self.simulate(rate))

    def per_replica(self, replicas: int) -> tuple[dict[str, Any], Simulation]:
        """Returns the metrics and the simulation of one replica, when `replicas` of them share the traffic.

        Online traffic keeps its bursts at a lower rate, and an offline batch is divided evenly.
        """
        if replicas not in self._by_replicas:
            self._by_replicas[replicas] = self._simulate_replica(replicas)
        return self._by_replicas[replicas]

    def _simulate_replica(self, replicas: int) -> tuple[dict[str, Any], Simulation]:
        if rate := self.traffic.rate:
            run = self.simulate(rate / replicas)
            return metrics_of(run), run
        count = math.ceil(len(self.traffic.rows) / replicas)
        run = replace(self, max_rows=min(count, self.max_rows)).simulate(None)
        metrics = metrics_of(run)
        # An offline batch's queueing time grows with its length, so the sample's is scaled up.
        stretch = count / len(run.timelines)
        metrics["first_token_ms"] = {name: ms * stretch for name, ms in metrics["first_token_ms"].items()}
        return metrics, run

    def keeps_up(self, replicas: int) -> bool:
        """Returns whether each of `replicas` replicas gets no more requests a second than it can serve.

        A short simulation hides a queue that keeps growing, so latency alone does not show an overload. A
        finite trace that was simulated in full needs no such check, and always passes.
        """
        is_whole = not self.traffic.is_endless and len(self.traffic.rows) <= self.max_rows
        return is_whole or (self.traffic.rate or 0) / replicas <= self.capacity

    @cached_property
    def capacity(self) -> float:
        """Returns the requests a second that the replica serves when its queue never empties.

        The decode steps at the end of a run have shrinking batches, so the decode rate is taken only from the
        steps during which requests were waiting.
        """
        run = self.simulate(None)
        prefill = decode = tokens = 0.0
        for index, (sizes, count) in enumerate(run.history):
            seconds = count * sum(map(run.seconds_of, sizes))
            if sizes[0].phase not in DECODE_PHASES:
                prefill += seconds
            elif index <= run.backlog_steps:
                decode += seconds
                tokens += count * sizes[0].shape[0]
        requests = len(run.timelines)
        # The batch was never full for long, so the run has no steady state to measure.
        if requests < 1.5 * run.peak_running or not tokens:
            return requests / run.now
        later_tokens = sum(timeline.output_tokens - 1 for timeline in run.timelines)
        return max(requests / run.now, requests / (prefill + decode / tokens * later_tokens))

    def max_rate(self, targets: LatencyTargets) -> float | None:
        """Returns the highest rate, in requests a second, that meets the targets, found by bisection.

        The result is None if even a nearly idle replica misses the targets.
        """
        low = _IDLE_LOAD * self.capacity
        high = self.capacity
        if targets.missed_by(self.at(low)):
            return None
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if targets.missed_by(self.at(middle)) else (middle, high)
        return low


def metrics_of(run: Simulation) -> dict[str, Any]:
    """Returns the throughput and latency of a finished simulation."""
    columns = zip(*((x.arrival, x.first_token, x.end, x.output_tokens) for x in run.timelines), strict=True)
    return serving_metrics(*columns)


def seconds_by_phase(run: Simulation) -> dict[str, float]:
    """Returns the total seconds that the simulated steps spent in each phase, including padding."""
    return {
        phase.value: sum(count * run.seconds_of(Bucket(phase, shape)) for shape, count in counts.items())
        for phase, counts in run.steps.items()
        if counts
    }


def lost_to_padding(steps: StepCounts, buckets: BucketPlan, times: StepTimes) -> float:
    """Returns the fraction of the steps' time that is due to padding them to `buckets`."""
    unpadded = padded = 0.0
    for phase, counts in steps.items():
        for shape, count in counts.items():
            bucket = buckets.find(phase, shape)
            if bucket:
                unpadded += count * times.fitted(phase, shape)
                padded += count * times.fitted(phase, bucket)
    return float(1 - unpadded / padded)
