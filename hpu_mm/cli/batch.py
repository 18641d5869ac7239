"""Runs a batch, for `generate --input` and `run-batch`."""

import argparse
import asyncio
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from hpu_mm.batch.files import BatchInput
from hpu_mm.batch.folders import FolderInput
from hpu_mm.cli.options import engine_config
from hpu_mm.cli.outputs import protect_files
from hpu_mm.engine.async_engine import AsyncEngine
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.multimodal.sources import Origin
from hpu_mm.utils.stored_files import Kind

if TYPE_CHECKING:
    from hpu_mm.engine.frontend import Frontend


def run_batch(
    arguments: argparse.Namespace, folder: Callable[["Frontend"], FolderInput] | None = None
) -> int:
    config = engine_config(arguments)
    protect_files(arguments, [config], [(arguments.output, Kind.ROWS)])
    builder = EngineBuilder(config)
    from hpu_mm.batch.runner import Batch  # they import torch, which must follow the device's set-up
    from hpu_mm.server.served_models import ServedModels
    from hpu_mm.server.service import Service

    with ExitStack() as cleanup:
        source = folder(builder.frontend) if folder else BatchInput(arguments.input, config, cleanup)
        models = ServedModels(builder.frontend, (), arguments.lora_modules or ())
        batch = Batch(source, arguments.output, builder.frontend, models, cleanup)
        if batch.left:
            engine = AsyncEngine(builder)
            cleanup.callback(engine.close)
            engine.wait_until_ready()
            origin = Origin.CALLER if folder else Origin.BATCH_FILE
            asyncio.run(batch.run(Service(engine, models, origin), config.max_num_seqs))
        report = sys.stderr if batch.output.is_same_file(sys.stdout) else sys.stdout  # not among the rows
        batch.finish()
    counts = {
        "answered": batch.left - batch.failed,
        "failed": batch.failed,
        "done_before": batch.total - batch.left,
    }
    summary = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
    print(json.dumps(counts) if arguments.json else summary, file=report, flush=True)
    return int(batch.failed == batch.total or (arguments.strict and batch.failed > 0))
