"""Warm-up compiles every bucket and captures its graphs before serving starts."""

import math
import time
from typing import NamedTuple

from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.runner.runner import Runner
from hpu_mm.utils.progress import Progress
from hpu_mm.worker.dummy_steps import DummySteps, full_dummy_run, serve_step


class WarmedBucket(NamedTuple):
    """A `WarmedBucket` records the time and the memory that one bucket's warm-up took."""

    bucket: Bucket
    seconds: float
    peak_bytes: int  # This is the peak memory above what was in use before the bucket ran.
    kept_bytes: int  # This memory stayed in use afterwards, for graphs and recipes.
    of_drafter: bool = False


def warm_up(runner: Runner, is_drafter: bool = False) -> list[WarmedBucket]:
    """Compiles each bucket of the runner's plan with a dummy step, and returns each one's time and memory."""
    steps = DummySteps(runner.spec, runner.bounds)
    phases = list(Phase)
    # A phase's largest buckets go first, so that the card's shared workspace grows only once.
    buckets = sorted(
        runner.graphs.buckets, key=lambda b: (phases.index(b.phase), -math.prod(n + 1 for n in b.shape))
    )
    warmed = []
    backend = runner.backend
    runner.forward(steps.loading_an_adapter())
    title = "Warming up the drafter" if is_drafter else "Warming up"
    with Progress(title, len(buckets), "bucket", is_shown=backend.group.rank == 0) as progress:
        for bucket in buckets:
            step = steps.filling(bucket)
            before = backend.memory_in_use()
            started = time.perf_counter()
            with backend.watch_peak() as peak:
                full_dummy_run(runner, bucket, step)
            seconds = time.perf_counter() - started
            kept = max(0, backend.memory_in_use() - before)
            warmed.append(WarmedBucket(bucket, seconds, peak.bytes - before, kept, is_drafter))
            progress.advance()
    return warmed


def record_drafting(runner: Runner, draft_runner: Runner | None) -> None:
    """Records the steps that drafts add to a single request, on a back end that replays unpadded steps.

    A recording takes up to twice as long as its replay, which would count against a new engine's drafts.
    """
    bounds = runner.bounds
    most = min(bounds.query_len, bounds.limits.max_model_len - 1, runner.backend.max_replayed_rows)
    steps = DummySteps(runner.spec, bounds)
    for tokens in range(2, most + 1):
        serve_step(runner, Bucket(Phase.VERIFY, (1, 1)), steps.one_row(tokens))
    if draft_runner and most:
        steps = DummySteps(draft_runner.spec, draft_runner.bounds)
        serve_step(draft_runner, Bucket(Phase.DECODE, (1, 1)), steps.one_row(1))
