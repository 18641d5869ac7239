"""What one replica does with some traffic: its throughput, its latency and where its time goes."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from hpu_mm.bucketing.buckets import DECODE_PHASES, Bucket, BucketPlan
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.planning.simulation.metrics import serving_metrics
from hpu_mm.planning.simulation.simulator import Replica, Simulation, Steps
from hpu_mm.planning.traffic.requests import SimulatedRequest
from hpu_mm.planning.traffic.workload import Traffic

WHOLE_ROWS = 2000  # of a trace, for its own prediction
SAMPLE_ROWS = 500  # for each of the many runs of a search or a curve
_BISECTIONS = 5
_IDLE_LOAD = 0.02


class LatencyTargets(NamedTuple):
    """For the 99th percentiles."""

    first_token_ms: float | None = None
    per_token_ms: float | None = None

    def missed_by(self, found: dict[str, Any]) -> list[str]:
        return [name for name, ms in self._asdict().items() if ms and found[name] and found[name]["p99"] > ms]


@dataclass(frozen=True)
class Predictor:
    replica: Replica
    traffic: Traffic
    max_rows: int = SAMPLE_ROWS
    _shares: dict[int, tuple[dict[str, Any], Simulation]] = field(default_factory=dict, init=False)

    def simulate(self, rate: float | None) -> Simulation:
        return self.replica.run(self._jobs, rate)

    @cached_property
    def _jobs(self) -> list[SimulatedRequest]:
        return self.traffic.sample(self.replica.bounds, self.max_rows)

    def at(self, rate: float) -> dict[str, Any]:
        return metrics_of(self.simulate(rate))

    def share_of(self, replicas: int) -> tuple[dict[str, Any], Simulation]:
        """Of one among that many. The traffic keeps its bursts, at a lower rate; a batch is divided."""
        if replicas not in self._shares:
            self._shares[replicas] = self._share_of(replicas)
        return self._shares[replicas]

    def _share_of(self, replicas: int) -> tuple[dict[str, Any], Simulation]:
        if rate := self.traffic.rate:
            run = self.simulate(rate / replicas)
            return metrics_of(run), run
        count = math.ceil(len(self.traffic.rows) / replicas)
        run = replace(self, max_rows=min(count, self.max_rows)).simulate(None)
        found = metrics_of(run)
        longer = count / len(run.timelines)  # a batch's waits grow with its length
        found["first_token_ms"] = {name: ms * longer for name, ms in found["first_token_ms"].items()}
        return found, run

    def keeps_up(self, replicas: int) -> bool:
        """A short run hides a queue that only grows. A trace that was simulated whole needs no such check."""
        is_whole = not self.traffic.is_endless and len(self.traffic.rows) <= self.max_rows
        return is_whole or (self.traffic.rate or 0) / replicas <= self.capacity

    @cached_property
    def capacity(self) -> float:
        """Requests a second, with a queue that never empties. The last steps of a run are not that full."""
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
        if requests < 1.5 * run.peak_running or not tokens:  # the seats were never filled for long
            return requests / run.now
        later_tokens = sum(line.output_tokens - 1 for line in run.timelines)
        return max(requests / run.now, requests / (prefill + decode / tokens * later_tokens))

    def most_load(self, targets: LatencyTargets) -> float | None:
        """The requests a second up to which the targets hold. None if they fail even when it is idle."""
        low = _IDLE_LOAD * self.capacity
        high = self.capacity
        if targets.missed_by(self.at(low)):
            return None
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if targets.missed_by(self.at(middle)) else (middle, high)
        return low


def metrics_of(run: Simulation) -> dict[str, Any]:
    columns = zip(*((x.arrival, x.first_token, x.end, x.output_tokens) for x in run.timelines), strict=True)
    return serving_metrics(*columns)


def seconds_by_phase(run: Simulation) -> dict[str, float]:
    return {
        phase.value: sum(count * run.seconds_of(Bucket(phase, shape)) for shape, count in counts.items())
        for phase, counts in run.steps.items()
        if counts
    }


def lost_to_padding(steps: Steps, buckets: BucketPlan, times: StepTimes) -> float:
    """The share of the time of those steps that they would not take at their true sizes."""
    true = padded = 0.0
    for phase, counts in steps.items():
        for shape, count in counts.items():
            bucket = buckets.find(phase, shape)
            if bucket:
                true += count * times.fitted(phase, shape)
                padded += count * times.fitted(phase, bucket)
    return float(1 - true / padded)
