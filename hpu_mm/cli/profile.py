"""Run the largest steps that the limits allow, and show how the device's memory is divided."""

import argparse

from hpu_mm.cli.options import engine_config
from hpu_mm.cli.tables import print_json, print_table
from hpu_mm.engine.builder import EngineBuilder


def run(arguments: argparse.Namespace) -> None:
    report = EngineBuilder(engine_config(arguments)).profile()
    # This module imports torch, which must be imported after the builder has set up the device.
    from hpu_mm.worker.memory_report import memory_fields, memory_rows

    if arguments.json:
        print_json({"device": report.device} | memory_fields(report.memory, report.weights_bytes))
    else:
        print_table(
            (report.device, "Memory", ""), memory_rows(report.memory, report.weights_bytes), figures=[1]
        )
