"""Compares the predictions of `plan --timings` with the measurements of `bench`, offline and at half load.

    python benchmarks/prediction.py MODEL --requests 24 [bench's flags for sizes and for the engine]

A machine's speed drifts, so in each round one engine times its buckets, runs the load, and times them again.
Each reported error is the median of several rounds.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

from hpu_mm.bench.load import synthetic_load
from hpu_mm.bench.measure import measure_engine
from hpu_mm.bucketing.plan_file import write_plan
from hpu_mm.cli import build_parser
from hpu_mm.cli.options import engine_settings
from hpu_mm.config import EngineConfig
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.planning.cost_model.devices import CARDS
from hpu_mm.planning.cost_model.timings_file import read_timings, write_timings
from hpu_mm.planning.proposal import Question, propose
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.traces.recorder import TraceRecorder
from hpu_mm.traces.trace_file import read_trace
from hpu_mm.worker.resolved_config import ResolvedConfig
from hpu_mm.worker.worker import Worker

ROUNDS = 3
DEFAULT_SIZES = {"images": (0, 0), "image_side": (100, 448), "words": (8, 32), "output_tokens": (32, 128)}


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    """Prints the relative error of each predicted metric, and keeps its scratch files in `folder`."""
    settings = {"model": arguments.model, **engine_settings(arguments)}
    if "bucket_plan" not in settings:  # The CPU pads steps as a card does only if it has a bucket plan.
        default = ResolvedConfig.read(EngineConfig(**settings))
        most = default.largest_request._make(default.limits.max_num_seqs * n for n in default.largest_request)
        write_plan(str(folder / "plan.json"), default.buckets(most), {})
        settings["bucket_plan"] = folder / "plan.json"
    builder = EngineBuilder(EngineConfig(**settings))
    engine = builder.build()
    sizes = [getattr(arguments, name) or default for name, default in DEFAULT_SIZES.items()]
    before = engine.core.executor.call(Worker.time_buckets)
    rate = None
    errors = defaultdict(list)
    for seed, name in product(range(ROUNDS), ("offline", "half load")):
        engine.abort_all()
        engine.core.recorder = TraceRecorder(trace := str(folder / f"{name} {seed}.csv"))
        measured = measure_engine(engine, synthetic_load(arguments.requests or 24, *sizes, rate, seed))
        after = engine.core.executor.call(Worker.time_buckets)
        seconds = {bucket: statistics.mean((time, after[bucket])) for bucket, time in before.items()}
        write_timings(file := str(folder / "timings.json"), builder.resolved, engine.core.report, seconds)
        timings = read_timings(file, builder.resolved)
        forecast = propose(
            Question(builder.resolved, CARDS["gaudi2"], Traffic(read_trace(trace)), timings=timings)
        ).forecast
        assert forecast is not None
        for metric in ("tokens_per_second", "first_token_ms", "per_token_ms"):
            predicted, actual = (
                x[metric]["median"] if "ms" in metric else x[metric] for x in (forecast.metrics, measured)
            )
            errors[name, metric].append(predicted / actual - 1)
        before = after
        rate = None if rate else measured["requests_per_second"] / 2
    for (name, metric), by_round in errors.items():
        print(
            f"{name}, {metric}: {statistics.median(by_round):+.0%}, of",
            *(f"{error:+.0%}" for error in by_round),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(build_parser().parse_args(["bench", *sys.argv[1:]]), Path(scratch))
