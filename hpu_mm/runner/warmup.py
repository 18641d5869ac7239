"""Compiles and captures every bucket before serving starts."""

import math
import time
from typing import NamedTuple

from tqdm import tqdm

from hpu_mm.bucketing.plan import Bucket, Phase
from hpu_mm.runner.runner import Runner
from hpu_mm.runner.synthetic import SyntheticSteps, rehearse


class WarmedBucket(NamedTuple):
    bucket: Bucket
    seconds: float


def warm_up(runner: Runner) -> list[WarmedBucket]:
    steps, phases = SyntheticSteps(runner.spec, runner.bounds), list(Phase)
    # Within a phase the largest go first, so that the card's shared workspace grows only once.
    buckets = sorted(
        runner.graphs.plan, key=lambda b: (phases.index(b.phase), -math.prod(n + 1 for n in b.shape))
    )
    warmed = []
    with tqdm(buckets, desc="Warming up", unit="bucket") as progress:
        for bucket in progress:
            progress.set_postfix_str(str(bucket), refresh=False)
            started = time.perf_counter()
            rehearse(runner, bucket, steps.filling(bucket))
            warmed.append(WarmedBucket(bucket, time.perf_counter() - started))
    return warmed
