"""Reads the flags that the modes of `generate` share: sampling, the schema and the choice of pages."""

import argparse
from typing import Any

from hpu_mm.cli.options import refuse_unread
from hpu_mm.inputs.answer_options import SAMPLING, read_schema, sampling_with
from hpu_mm.sampling_params import SamplingParams, StructuredOutputsParams
from hpu_mm.utils.page_ranges import PageRanges

# Each mode of the command refuses the groups of flags that it would ignore.
MEDIA_FLAGS = ("image", "video", "audio")
SPEECH_FLAGS = ("language", "task", "timestamps", "word_timestamps", "format")
TEXT_FLAGS = ("json_schema", "system", "raw", "stop", "ignore_eos", "pages", "per_page")
BATCH_FLAGS = ("strict", "lora_modules")


def add_page_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--per-page",
        action="store_true",
        help="make a request and a row for each page of a PDF or a TIFF; a picture is page 1",
    )
    parser.add_argument(
        "--pages",
        metavar="2-11,15",
        help="read only these pages of each document; 5- goes on to the last page",
    )


def pages_of(arguments: argparse.Namespace) -> PageRanges | None:
    return None if arguments.pages is None else PageRanges.parse(arguments.pages, "--pages")


def refuse_speech_flags(arguments: argparse.Namespace) -> None:
    """Raises if a transcription flag was given. `--format text` is allowed, since every answer is text."""
    names = [name for name in SPEECH_FLAGS if name != "format" or arguments.format != "text"]
    refuse_unread(arguments, names, "a prompt, as the flag is for transcripts")


def sampling_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns each sampling option from its flag, or else `--override-generation-config`, or its default."""
    given = {name: getattr(arguments, name) for name in SAMPLING}
    return sampling_with(getattr(arguments, "override_generation_config", None), given)


def params_of(arguments: argparse.Namespace) -> SamplingParams:
    given = arguments.json_schema
    structure = None if given is None else StructuredOutputsParams(json=read_schema(given, "--json-schema"))
    return SamplingParams(
        max_tokens=arguments.max_tokens, structured_outputs=structure, **sampling_of(arguments)
    )
