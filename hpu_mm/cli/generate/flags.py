"""Reads the flags that the modes of `generate` share: sampling, the schema and the choice of pages."""

import argparse
from typing import Any

from hpu_mm.cli.options import refuse_unread
from hpu_mm.errors import ConfigError
from hpu_mm.sampling_params import SamplingParams, StructuredOutputsParams
from hpu_mm.utils import files
from hpu_mm.utils.page_ranges import PageRanges
from hpu_mm.utils.settings_files import parse_json

# A JSON object counts as a schema if it has any of these keys.
_SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
# These are the sampling flags, with their defaults.
SAMPLING = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "stop": None, "ignore_eos": False}
# Each mode of the command refuses the groups of flags that it would ignore.
MEDIA_FLAGS = ("image", "video", "audio")
SPEECH_FLAGS = ("language", "task", "timestamps", "format")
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
    overrides = getattr(arguments, "override_generation_config", None) or {}
    chosen = [*overrides.items(), *given.items()]
    return SAMPLING | {name: value for name, value in chosen if name in SAMPLING and value is not None}


def params_of(arguments: argparse.Namespace) -> SamplingParams:
    structure = _structured_outputs(arguments.json_schema)
    return SamplingParams(
        max_tokens=arguments.max_tokens, structured_outputs=structure, **sampling_of(arguments)
    )


def _structured_outputs(given: str | None) -> StructuredOutputsParams | None:
    """Reads `--json-schema`, which is inline JSON or a file's path, and raises if it holds no schema."""
    if given is None:
        return None
    if given.lstrip().startswith("{"):
        schema = parse_json(given, "--json-schema")
    else:
        schema = parse_json(files.read_text(given, "--json-schema"), f"--json-schema {given}")
    for wrapper in ("json_schema", "schema"):  # OpenAI's `response_format` wraps the schema in these keys.
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict) or not schema.keys() & _SCHEMA_KEYWORDS:
        raise ConfigError(
            "--json-schema has no JSON schema keyword, so answers would not be constrained; write a schema "
            'such as {"type": "object", "properties": {"total": {"type": "number"}}}'
        )
    return StructuredOutputsParams(json=schema)
