"""Collects the speed predictions that `hpu-mm plan` reports for one replica of a deployment."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hpu_mm.bucketing.buckets import BucketPlan
from hpu_mm.planning.cost_model.devices import DeviceSpec
from hpu_mm.planning.simulation.prediction import (
    LatencyTargets,
    Predictor,
    lost_to_padding,
    seconds_by_phase,
)
from hpu_mm.planning.simulation.simulator import Replica, Simulation
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.spec import CacheKind

_IDLE_MEMORY_SHARE = 0.5  # The KV cache counts as underused if its peak use stays below this fraction.


@dataclass(frozen=True)
class Forecast:
    """A forecast predicts one replica's throughput, latency and bottlenecks by simulating the traffic.

    Each simulation runs when a property first needs it, and is then cached.
    """

    full_predictor: Predictor  # This has a large sample of the traffic, for the reported metrics.
    replicas: int  # This many replicas share the traffic.
    targets: LatencyTargets
    device: DeviceSpec
    measured_on: str | None  # This names where and when the times were measured; None means estimated.

    @property
    def replica(self) -> Replica:
        return self.full_predictor.replica

    @cached_property
    def traffic(self) -> Traffic:
        """Returns this replica's share of the traffic."""
        return self.full_predictor.traffic.per_replica(self.replicas)

    @cached_property
    def quick_predictor(self) -> Predictor:
        """Returns a predictor on a small sample of the traffic, for results that take many simulations."""
        return Predictor(self.replica, self.traffic)

    @property
    def metrics(self) -> dict[str, Any]:
        return self.full_predictor.per_replica(self.replicas)[0]

    @property
    def run(self) -> Simulation:
        return self.full_predictor.per_replica(self.replicas)[1]

    @property
    def capacity(self) -> float:
        return self.quick_predictor.capacity

    @property
    def is_overloaded(self) -> bool:
        return (self.traffic.rate or 0) > self.capacity

    @cached_property
    def error_range(self) -> tuple[dict[str, Any], ...]:
        """Returns the metrics at the slow and the fast end of estimated times, or () for measured ones."""
        return tuple(end.per_replica(self.replicas)[0] for end in self.full_predictor.ends)

    @cached_property
    def max_rate(self) -> float | None:
        """Returns the most requests a second that meet the targets.

        The result is None without targets, for an offline batch, or if no rate meets the targets.
        """
        return (
            self.quick_predictor.max_rate(self.targets) if self.traffic.rate and any(self.targets) else None
        )

    @property
    def time_by_phase(self) -> dict[str, float]:
        """Returns the fraction of the device's busy time that each phase takes."""
        seconds = seconds_by_phase(self.run)
        return {phase: spent / sum(seconds.values()) for phase, spent in seconds.items()}

    def lost_to_padding(self, buckets: BucketPlan) -> float:
        """Returns the fraction of the simulated steps' time that padding to `buckets` would waste."""
        return lost_to_padding(self.run.steps, buckets, self.replica.times)

    @property
    def notices(self) -> list[str]:
        """Returns warnings about overload, an underused or exhausted KV cache, and overlong requests."""
        run = self.run
        bounds = self.replica.bounds
        limits = bounds.limits
        notices = []
        if self.is_overloaded:
            notices.append(
                f"The traffic brings {self.traffic.rate:,.2f} requests a second, and one replica serves "
                f"{self.capacity:,.2f}, so its queue grows for as long as the traffic lasts."
            )
        used = max(run.peak_cache_use.values())
        waits_for_slots = run.peak_running == limits.max_num_seqs and run.backlog_steps
        # A target for the time per token is a reason to keep batches small.
        if waits_for_slots and used < _IDLE_MEMORY_SHARE and not self.targets.per_token_ms:
            notices.append(
                f"Memory is idle: requests wait for one of {limits.max_num_seqs} sequence slots "
                f"while at most {used:.0%} of the KV cache is in use. Raise --max-num-seqs."
            )
        preemptions = run.scheduler.stats.preemptions
        if preemptions and run.peak_cache_use[CacheKind.KV] < _IDLE_MEMORY_SHARE < used:
            notices.append(
                f"The window cache runs full while the KV cache has room, so {preemptions:,} sequences are "
                "preempted and recomputed. Raise --window-cache-seqs, or lower --max-model-len."
            )
        elif preemptions:
            notices.append(
                f"The KV cache runs full, so {preemptions:,} sequences are preempted and recomputed. "
                "Lower --max-num-seqs, or use --kv-cache-dtype fp8."
            )
        return notices + self.traffic.notices(bounds)
