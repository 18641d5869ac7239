"""Drives the engine's own scheduler over a clock, with a table of step times in place of a device."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Phase, Shape
from hpu_mm.bucketing.shapes import cross_attention_shape, self_attention_shape
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.planning.traffic.requests import SimulatedRequest
from hpu_mm.request import Request
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence as Answer
from hpu_mm.step import SampledToken, StepOutput, StepPlan
from hpu_mm.utils import gc_control

Steps = dict[Phase, Counter[Shape]]  # by true size

_TOKEN = SampledToken(0)


@dataclass(frozen=True)
class Replica:
    """All that decides which steps an engine takes, and how long they are."""

    bounds: StepBounds
    buckets: BucketPlan
    times: StepTimes
    overlaps_steps: bool = True
    prefix_caching: bool = True

    def padded(self, size: Bucket) -> Bucket:
        shape = self.buckets.find(*size)
        assert shape is not None
        return Bucket(size.phase, shape)

    def run(self, jobs: Sequence[SimulatedRequest], rate: float | None) -> "Simulation":
        """Without a rate, all arrive at once. `jobs` arrive at one a second."""
        return Simulation(
            self,
            (
                Arriving(job.arrival / rate if rate else 0.0, job.as_request(number, self.bounds), job.output)
                for number, job in enumerate(jobs)
            ),
        )


class Arriving(NamedTuple):
    time: float
    request: Request
    output_tokens: int


@dataclass
class Timeline:
    arrival: float
    output_tokens: int
    first_token: float = math.nan
    end: float = math.nan


class Simulation:
    """As in `Engine.step`: where steps overlap, one is scheduled before the last one's tokens land."""

    def __init__(self, replica: Replica, arrivals: Iterable[Arriving]) -> None:
        self.replica = replica
        self.scheduler = Scheduler(replica.bounds, replica.buckets, replica.prefix_caching)
        self.history: list[tuple[tuple[Bucket, ...], int]] = []  # each step's true sizes, and how often
        self.timelines: list[Timeline] = []
        self.now = 0.0
        self.peak_running = 0
        self.peak_kv_blocks = 0
        self.backlog_steps = 0  # the entries of `history` up to the last at which a request waited
        self._coming = deque(arrivals)
        self._seconds: dict[Bucket, float] = {}
        self._in_flight: StepPlan | None = None
        self._device_free = 0.0
        self._quiet_steps = 0  # decode steps since a sequence came, went or was preempted
        with gc_control.paused():
            while self._coming or self.scheduler.has_work:
                self._admit_arrivals()
                self._step()

    @cached_property
    def steps(self) -> Steps:
        steps: Steps = {phase: Counter() for phase in Phase}
        for sizes, count in self.history:
            for phase, shape in sizes:
                steps[phase][shape] += count
        return steps

    def seconds_of(self, size: Bucket) -> float:
        """Padded."""
        if (seconds := self._seconds.get(size)) is None:
            seconds = self._seconds[size] = self.replica.times.seconds(self.replica.padded(size))
        return seconds

    def _admit_arrivals(self) -> None:
        if not self.scheduler.has_work:
            self.now = max(self.now, self._coming[0].time)
        while self._coming and self._coming[0].time <= self.now:
            time, request, output_tokens = self._coming.popleft()
            self.scheduler.add(Answer(len(self.timelines), request, "", output_tokens))
            self.timelines.append(Timeline(time, output_tokens))
            self._quiet_steps = 0

    def _step(self) -> None:
        scheduler = self.scheduler
        preemptions = scheduler.stats.preemptions
        step = scheduler.schedule()
        is_quiet = step and step.is_decode and scheduler.stats.preemptions == preemptions
        self._quiet_steps = self._quiet_steps + 1 if is_quiet else 0
        self.peak_running = max(self.peak_running, len(scheduler.running))
        self.peak_kv_blocks = max(
            self.peak_kv_blocks, scheduler.block_pool.size - scheduler.block_pool.num_free
        )
        self._collect()
        if step is None:
            return
        sizes = self._sizes_of(step)
        seconds = sum(map(self.seconds_of, sizes))
        self._device_free = self.now + seconds
        self._in_flight = step
        if not self.replica.overlaps_steps:
            self._collect()
        self.history.append((sizes, 1 + self._fast_forward(step, seconds)))
        if scheduler.waiting:
            self.backlog_steps = len(self.history)

    def _collect(self) -> None:
        if (step := self._in_flight) is None:
            return
        self._in_flight = None
        self.now = self._device_free
        for sequence, _ in self.scheduler.update(step, StepOutput([_TOKEN] * len(step.sampled_rows), {})):
            if not step.is_decode and math.isnan(self.timelines[sequence.id].first_token):
                self.timelines[sequence.id].first_token = self.now
            if sequence.finish_reason:
                self.timelines[sequence.id].end = self.now
                self._quiet_steps = 0

    def _fast_forward(self, step: StepPlan, seconds: float) -> int:
        """Most decode steps repeat the last. After two quiet ones, no waiting request can get in either."""
        if not step.is_decode or (self.scheduler.waiting and self._quiet_steps < 2):
            return 0
        until_arrival = (self._coming[0].time - self.now) / seconds if self._coming else math.inf
        times = self._repeat_decode(step, int(min(until_arrival, self.replica.bounds.limits.block_size)))
        self.now += times * seconds
        self._device_free += times * seconds
        return times

    def _repeat_decode(self, step: StepPlan, max_times: int) -> int:
        """Advances the scheduler as if the decode step ran up to `max_times` more, and returns that count.

        The repeats stop before any sequence needs a new KV block or reaches its last token. The caller must
        know that the scheduler would choose no other step in the meantime.
        """
        running = self.scheduler.running
        stats = self.scheduler.stats
        block_size = self.replica.bounds.limits.block_size
        times = max_times if running.keys() == {row.sequence_id for row in step.rows} else 0
        for sequence in running.values():
            room = len(sequence.block_table) * block_size - sequence.num_computed_tokens - 2
            if (times := min(times, room, sequence.max_length - len(sequence.token_ids) - 1)) <= 0:
                return 0
        stats.steps += times
        stats.generated_tokens += times * len(step.rows)
        for sequence in running.values():
            sequence.token_ids += [0] * times
            sequence.num_computed_tokens += times
            sequence.last_step = stats.steps
        return times

    def _sizes_of(self, step: StepPlan) -> tuple[Bucket, ...]:
        bounds = self.replica.bounds
        sizes = [Bucket(Phase.ENCODER, (len(work.piece.tiles),)) for work in step.encode]
        if step.rows:
            sizes.append(self_attention_shape(step.rows, step.is_decode, bounds.limits.block_size))
        if bounds.cross_tiles_per_sequence and (cross := cross_attention_shape(step.rows, step.is_decode)):
            sizes.append(cross)
        if step.sampled_rows:
            sizes.append(
                Bucket(Phase.SAMPLER, (len(step.sampled_rows), 0, 0, 0, int(bounds.masks_every_row)))
            )
        return tuple(sizes)
