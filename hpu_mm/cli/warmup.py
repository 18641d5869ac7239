"""Warm up every bucket, and show the time and memory that each took. On a CPU, steps are padded too."""

import argparse
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from hpu_mm.bucketing.buckets import AXES
from hpu_mm.cli.options import engine_config
from hpu_mm.cli.outputs import protect_files
from hpu_mm.cli.tables import print_json, print_table
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.utils.stored_files import Kind

if TYPE_CHECKING:
    from hpu_mm.worker.worker import StartupReport


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timings",
        metavar="FILE",
        help="write each bucket's step time after warm-up to FILE, for plan --timings",
    )


def run(arguments: argparse.Namespace) -> None:
    # One engine fills the recipe cache for all the engines of data parallelism.
    config = replace(engine_config(arguments), data_parallel_size=1)
    protect_files(arguments, [config], [(arguments.timings, Kind.TIMINGS)])
    report = _warm_up(EngineBuilder(config), arguments.timings)
    device = report.device
    warmed = report.warmed
    total = sum(entry.seconds for entry in warmed)
    if arguments.json:
        plans = [report.memory, *([report.memory.drafter.plan] if report.memory.drafter else [])]
        buckets = [
            {
                "phase": b.phase.value,
                "shape": b.shape,
                "seconds": seconds,
                "peak_bytes": peak,
                "kept_bytes": kept,
            }
            | {"left_without_graph": b in plans[of_drafter].without_graph}
            | ({"of_drafter": True} if of_drafter else {})
            for b, seconds, peak, kept, of_drafter in warmed
        ]
        axes = {phase.value: names for phase, names in AXES.items()}
        print_json({"device": device, "buckets": buckets, "axes": axes, "seconds": total})
        return
    rows = [
        ("drafter " * of_drafter + b.phase.value, b.sizes, f"{seconds:.2f}", *map(format_bytes, (peak, kept)))
        for b, seconds, peak, kept, of_drafter in warmed
    ]
    all_kept = format_bytes(sum(entry.kept_bytes for entry in warmed))
    rows.append(("total", f"{len(warmed)} buckets on {device}", f"{total:.2f}", "", all_kept))
    print_table(("Phase", "Shape", "Seconds", "Peak", "Kept"), rows, figures=[2, 3, 4])


def _warm_up(builder: EngineBuilder, timings_path: str | None) -> "StartupReport":
    """Warms up every bucket, even on the CPU, and writes their step times if `timings_path` is given."""
    # These modules import torch, which must be imported after the builder has set up the device.
    from hpu_mm.planning.cost_model.timings_file import require_same_model, write_timings
    from hpu_mm.worker.worker import Worker

    if timings_path:
        require_same_model(timings_path, builder.resolved)
    with closing(builder.executor()) as executor:
        report = executor.start(force_warm_up=True)
        if timings_path:
            seconds = executor.call(Worker.time_buckets), executor.call(Worker.time_drafter_buckets)
            write_timings(timings_path, builder.resolved, report, *seconds)
        return report
