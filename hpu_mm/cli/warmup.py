"""Warm up every bucket, and show how long each took. The CPU pads as a card would."""

import argparse

from hpu_mm.bucketing.plan import AXES
from hpu_mm.cli.options import engine_config
from hpu_mm.cli.tables import print_json, print_table
from hpu_mm.engine.llm import prepare


def run(arguments: argparse.Namespace) -> None:
    startup = prepare(engine_config(arguments))
    setup = startup.load(pads=True)
    memory = startup.plan_memory(setup, profile=True)
    warmed = startup.warm_up(startup.allocate(setup, memory), memory)
    total = sum(seconds for _, seconds in warmed)
    if arguments.json:
        buckets = [
            {"phase": phase.value, "shape": shape, "seconds": seconds} for (phase, shape), seconds in warmed
        ]
        axes = {phase.value: names for phase, names in AXES.items()}
        print_json({"device": startup.backend.name, "buckets": buckets, "axes": axes, "seconds": total})
        return
    rows = [(bucket.phase.value, bucket.sizes, f"{seconds:.2f}") for bucket, seconds in warmed]
    rows.append(("total", f"{len(warmed)} buckets on {startup.backend.name}", f"{total:.2f}"))
    print_table(("Phase", "Shape", "Seconds"), rows, figures=[2])
