"""Runs a batch file or a folder, for the commands `generate --input`, `run-batch` and `embed`."""

import argparse
import asyncio
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hpu_mm.batch.files import BatchInput, BatchOutput
from hpu_mm.batch.folders import FolderInput
from hpu_mm.batch.printed import PrintedAnswers
from hpu_mm.batch.questions import Question
from hpu_mm.batch.sheet import SheetOutput, is_sheet
from hpu_mm.cli.options import engine_config
from hpu_mm.cli.outputs import protect_files
from hpu_mm.engine.client import EngineClient
from hpu_mm.errors import ConfigError
from hpu_mm.multimodal.sources import Origin
from hpu_mm.utils.stored_files import Kind, kind_in

if TYPE_CHECKING:
    from hpu_mm.inputs.processor import Processor

# A folder's requests share only their start, such as a system message, so more would only take memory.
_FOLDER_CACHED_TOKENS = 8192
# An output with such a name would hold JSON Lines, which the program for that name cannot open.
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".numbers", ".tsv", ".parquet", ".srt", ".vtt")


def run_batch(
    arguments: argparse.Namespace,
    folder: Callable[["Processor"], FolderInput] | None = None,
    view: Callable[[str, Question, ExitStack], BatchOutput] | None = None,
) -> int:
    """Answers each line of the batch file `--input`, or each file of a folder, and returns the exit status.

    `folder` builds the folder's input from the model's processor. `view` opens a folder's `--output`, which
    is otherwise a CSV file or JSON Lines, as its name says. Rows that it already answers are not run again.
    The status is 1 if every row failed or, with `--strict`, if any did.
    """
    view = view or (SheetOutput if is_sheet(arguments.output) else None)
    if view and not folder:
        raise ConfigError(
            f"{arguments.output} would be a CSV file, which has a row for each file of a folder; a batch "
            "file's replies are JSON Lines, so give the output a name that ends in .jsonl"
        )
    suffix = Path(arguments.output or "").suffix.lower()
    if not view and suffix in _OTHER_FORMATS and kind_in(arguments.output) is not Kind.ROWS:
        names = ".csv for a spreadsheet, or in .jsonl" if folder else ".jsonl"
        raise ConfigError(f"rows are not written as {suffix}; give the output a name that ends in {names}")
    config = engine_config(arguments)
    if folder:  # With truncation, an answer about a document's last pages would pass for a whole one.
        config = replace(config, truncation="disabled")
    if folder and config.max_cached_tokens is None:
        config = replace(config, max_cached_tokens=_FOLDER_CACHED_TOKENS)
    protect_files(arguments, [config], [(arguments.output, Kind.ROWS)])
    with ExitStack() as cleanup:
        engine = EngineClient(config)
        cleanup.callback(engine.close)
        from hpu_mm.batch.runner import BatchJob  # These import torch, which must follow the device's set-up.
        from hpu_mm.server.api.models import ServedModels
        from hpu_mm.server.api.state import ServerState

        processor = engine.processor
        source = folder(processor) if folder else BatchInput(arguments.input, config, cleanup)
        models = ServedModels(processor, (), arguments.lora_modules or ())
        server = ServerState(engine, processor, models, Origin.CALLER if folder else Origin.BATCH_FILE)
        if view and isinstance(source, FolderInput):
            output = view(arguments.output, source.question, cleanup)
        elif arguments.output:
            output = BatchOutput(arguments.output, cleanup)
        else:
            output = PrintedAnswers(arguments.json, cleanup)
        batch = BatchJob(source, output, server)
        if batch.left:
            engine.start()
            engine.wait_until_ready()
            asyncio.run(batch.run())
        # If the rows go to stdout, the summary must not land among them.
        report = sys.stderr if batch.output.is_same_file(sys.stdout) else sys.stdout
        batch.finish()
    counts = {
        "answered": batch.left - batch.failed,
        "failed": batch.failed,
        "done_before": batch.total - batch.left,
    }
    summary = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
    print(json.dumps(counts) if arguments.json else summary, file=report, flush=True)
    return int(batch.failed == batch.total or (arguments.strict and batch.failed > 0))
