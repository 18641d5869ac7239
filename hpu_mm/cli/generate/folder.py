"""Builds the input of a folder run from the command line: its files, its pages and its question."""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hpu_mm.batch.folders import FolderInput
from hpu_mm.batch.listing import list_folder, list_named, names_several
from hpu_mm.batch.questions import ChatQuestion, Question, TranscriptQuestion
from hpu_mm.batch.sheet import is_sheet
from hpu_mm.cli.generate.flags import TEXT_FLAGS, pages_of, refuse_speech_flags, sampling_of
from hpu_mm.cli.options import refuse_unread
from hpu_mm.errors import RequestError
from hpu_mm.multimodal.sources import kind_of
from hpu_mm.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hpu_mm.inputs.processor import Processor

# The files that these flags name belong to the run, and are never its input, even if they lie in its folder.
_OWN_FILES = ("output", "json_schema", "config", "chat_template", "bucket_plan", "record_trace")


def folder_input(
    arguments: argparse.Namespace,
    processor: "Processor",
    question: Question,
    named: Mapping[str, str] | None = None,
) -> FolderInput:
    """Returns the input that asks `question` about the files of `--input`, or else the `named` ones.

    `named` maps each file's path to its kind.
    """
    if named:
        listing = list_named(named)
    elif names_several(arguments.input):
        kinds = [kind for kind, count in processor.limits.max_items.items() if count]
        kinds.append("video" if processor.is_speech_model else "text")  # A video has a sound track.
        own_files = [getattr(arguments, name, None) for name in _OWN_FILES]
        listing = list_folder(arguments.input, kinds, own_files)
    else:
        listing = list_named({arguments.input: kind_of(arguments.input)})
    return FolderInput(listing, question, processor.config, pages_of(arguments), arguments.per_page)


def question_of(arguments: argparse.Namespace, params: SamplingParams, processor: "Processor") -> Question:
    """Returns the question that `generate`'s flags ask about each file."""
    processor.require_generation()
    options = sampling_of(arguments)
    if processor.is_speech_model:
        refuse_unread(arguments, TEXT_FLAGS, "a folder of recordings")
        del options["stop"], options["ignore_eos"]
        options |= {
            "prompt": arguments.prompt,
            "language": arguments.language,
            "to_language": "en" if arguments.task == "translate" else None,
            "response_format": arguments.format or ("verbose_json" if arguments.timestamps else "json"),
            "max_completion_tokens": arguments.max_tokens,
        }
        if is_sheet(arguments.output):
            refuse_unread(arguments, ("timestamps", "word_timestamps"), "a CSV file, which has no times")
        if arguments.word_timestamps:
            refuse_unread(arguments, ["format"], "--word-timestamps in a folder run, whose rows are JSON")
            options |= {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
        return TranscriptQuestion(options)
    if not (arguments.prompt or "").strip():
        raise RequestError("a folder needs a --prompt, which is asked about each file")
    refuse_speech_flags(arguments)
    options["max_tokens"] = params.max_tokens
    if structure := params.structured_outputs:
        # A bad schema is refused once here, and not again for every file.
        processor.rules.check_structured_output(structure)
        options["structured_outputs"] = {"json": structure.json}
    return ChatQuestion(arguments.prompt, arguments.system, options)
