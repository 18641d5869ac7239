"""The answers of `plan` about speed, for one replica with the given settings."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hpu_mm.bucketing.buckets import BucketPlan
from hpu_mm.planning.cost_model.devices import DeviceSpec
from hpu_mm.planning.simulation.prediction import (
    WHOLE_ROWS,
    LatencyTargets,
    Predictor,
    lost_to_padding,
    seconds_by_phase,
)
from hpu_mm.planning.simulation.simulator import Replica, Simulation
from hpu_mm.planning.traffic.workload import Traffic

ESTIMATE_ERROR = 0.25  # of a step's time: the published results that were held out are within it
_IDLE_MEMORY_SHARE = 0.5


@dataclass(frozen=True)
class Forecast:
    replica: Replica
    traffic: Traffic
    targets: LatencyTargets
    device: DeviceSpec
    measured_on: str | None  # None for estimated times

    @cached_property
    def sampled(self) -> Predictor:
        return Predictor(self.replica, self.traffic)

    @cached_property
    def whole(self) -> Predictor:
        return Predictor(self.replica, self.traffic, WHOLE_ROWS)

    @property
    def figures(self) -> dict[str, Any]:
        return self.whole.share_of(1)[0]

    @property
    def run(self) -> Simulation:
        return self.whole.share_of(1)[1]

    @property
    def capacity(self) -> float:
        return self.sampled.capacity

    @property
    def is_overloaded(self) -> bool:
        return (self.traffic.rate or 0) > self.capacity

    @cached_property
    def extremes(self) -> tuple[dict[str, Any], ...]:
        """With estimated times: the figures if steps take that much more, and that much less."""
        scales = (1 + ESTIMATE_ERROR, max(1 - ESTIMATE_ERROR, self.device.least_scale))
        replicas = (replace(self.replica, times=self.replica.times.scaled(scale)) for scale in scales)
        return (
            () if self.measured_on else tuple(replace(self.whole, replica=x).share_of(1)[0] for x in replicas)
        )

    @cached_property
    def most_load(self) -> float | None:
        return self.sampled.most_load(self.targets) if self.traffic.rate and any(self.targets) else None

    @property
    def time_by_phase(self) -> dict[str, float]:
        seconds = seconds_by_phase(self.run)
        return {phase: own / sum(seconds.values()) for phase, own in seconds.items()}

    def lost_to_padding(self, buckets: BucketPlan) -> float:
        return lost_to_padding(self.run.steps, buckets, self.replica.times)

    @property
    def notices(self) -> list[str]:
        run = self.run
        bounds = self.replica.bounds
        limits = bounds.limits
        notices = []
        if self.is_overloaded:
            notices.append(
                f"The traffic brings {self.traffic.rate:,.2f} requests a second, and one replica serves "
                f"{self.capacity:,.2f}, so its queue grows for as long as the traffic lasts."
            )
        used = run.peak_kv_blocks / bounds.kv_blocks
        if run.peak_running == limits.max_num_seqs and run.backlog_steps and used < _IDLE_MEMORY_SHARE:
            notices.append(
                f"Memory is idle: requests wait for one of {limits.max_num_seqs} seats "
                f"while at most {used:.0%} of the KV cache is in use. Raise --max-num-seqs."
            )
        if preemptions := run.scheduler.stats.preemptions:
            notices.append(
                f"The KV cache runs full, and {preemptions:,} answers are computed again. "
                "Lower --max-num-seqs, or use --kv-cache-dtype fp8."
            )
        return notices + self.traffic.notices(bounds)
