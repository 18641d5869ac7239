"""Answer a batch file, as `generate --input` does, under vLLM's name for that command."""

import argparse

from hpu_mm.cli.batch import run_batch
from hpu_mm.cli.options import add_lora_modules


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-i",
        "--input-file",
        dest="input",
        required=True,
        metavar="IN.jsonl",
        help="the requests, in OpenAI's batch format",
    )
    add(
        "-o",
        "--output-file",
        dest="output",
        required=True,
        metavar="OUT.jsonl",
        help="the file for the answers; a rerun resumes it",
    )
    add_lora_modules(parser, "the LoRA adapters that a line may name as its model")
    add("--strict", action="store_true", help="exit with status 1 if any line has no answer")


def run(arguments: argparse.Namespace) -> int:
    return run_batch(arguments)
