"""This module holds the functions that QA checks run in every rank's worker, through `Executor.call`."""

from bisect import bisect_left
from contextlib import ExitStack

from hpu_mm import env
from hpu_mm.backends.base import Peak
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Phase
from hpu_mm.bucketing.encoder_calls import EncoderCalls
from hpu_mm.worker.dummy_steps import DummySteps, serve_step
from hpu_mm.worker.worker import Worker

# This holds each worker's running measurement of peak memory.
_WATCHES: dict[Worker, tuple[ExitStack, Peak]] = {}
# These are the smallest sizes on each axis of a phase's shape. Other phases start their used axes at 1.
_LOWEST = {Phase.PREFILL: (1, 1, 0), Phase.SAMPLER: (1, 0, 0, 0, 0)}


def device_facts(worker: Worker) -> dict[str, str]:
    """Returns the facts about the device and its driver, and the Gaudi environment variables that are set."""
    return worker.runner.backend.facts() | env.gaudi_variables()


def memory_in_use(worker: Worker) -> int:
    """Returns the bytes of device memory in use on the rank that uses the most."""
    backend = worker.runner.backend
    return backend.group.all_max(backend.memory_in_use())


def watch_peak(worker: Worker) -> None:
    """Starts measuring the device's peak memory, until `watched_peak` is called."""
    watching = ExitStack()
    _WATCHES[worker] = (watching, watching.enter_context(worker.runner.backend.watch_peak()))


def watched_peak(worker: Worker) -> int:
    """Ends the measurement that `watch_peak` started, and returns the highest peak of any rank in bytes."""
    watching, peak = _WATCHES.pop(worker)
    watching.close()
    return worker.runner.backend.group.all_max(peak.bytes)


def run_edges(worker: Worker) -> int:
    """Runs a dummy step at the largest and the smallest shape of every bucket, and returns how many it ran.

    Each step looks up its bucket as a real step would, so a bucket that was not warmed up shows as a
    compilation.
    """
    runner = worker.runner
    buckets = runner.graphs.buckets
    steps = DummySteps(runner.spec, runner.bounds, buckets)
    edges = [edge for bucket in buckets for edge in dict.fromkeys((bucket, _lower_edge(buckets, bucket)))]
    towers = EncoderCalls.of_each_tower(runner.bounds, buckets)
    edges = [x for x in edges if x.phase not in towers or towers[x.phase].can_occur(*x.shape)]
    for edge in edges:
        serve_step(runner, edge, steps.filling(edge))
    return len(edges)


def _lower_edge(buckets: BucketPlan, bucket: Bucket) -> Bucket:
    """Returns a smallest shape that is still padded to this bucket.

    Each axis in turn, from the last, is lowered by bisection for as long as the shape maps to the bucket.
    """
    phase = bucket.phase
    sizes = list(bucket.shape)
    for axis, lowest in reversed(list(enumerate(_LOWEST.get(phase, [min(1, size) for size in sizes])))):
        # A prefill step has at least one token for each prompt.
        if phase is Phase.PREFILL and axis == 1:
            lowest = sizes[0]

        def maps_to_bucket(size: int, axis: int = axis) -> bool:
            return buckets.find(phase, (*sizes[:axis], size, *sizes[axis + 1 :])) == bucket.shape

        sizes[axis] = lowest + bisect_left(range(lowest, sizes[axis]), True, key=maps_to_bucket)
    return Bucket(phase, tuple(sizes))
