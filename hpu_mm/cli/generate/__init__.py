"""Answer a prompt about images, a document's pages or a video, transcribe a recording, or run a folder."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from hpu_mm.batch.folders import FolderInput
from hpu_mm.batch.listing import names_several
from hpu_mm.batch.sheet import is_sheet
from hpu_mm.cli.batch import run_batch
from hpu_mm.cli.generate.flags import (
    BATCH_FLAGS,
    MEDIA_FLAGS,
    SPEECH_FLAGS,
    TEXT_FLAGS,
    add_page_options,
    pages_of,
    params_of,
    refuse_speech_flags,
)
from hpu_mm.cli.generate.folder import folder_input, question_of
from hpu_mm.cli.generate.single import answer
from hpu_mm.cli.generate.transcript import transcribe
from hpu_mm.cli.options import add_lora_modules, engine_config, refuse_unread
from hpu_mm.cli.outputs import protect_files
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.errors import RequestError
from hpu_mm.inputs.answer_options import SAMPLING
from hpu_mm.multimodal.sources import kind_of
from hpu_mm.utils import files
from hpu_mm.utils.stored_files import Kind

if TYPE_CHECKING:
    from hpu_mm.inputs.processor import Processor


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompt",
        metavar="TEXT",
        help="the user's message, which follows the media; in a transcription, text before the recording",
    )
    add("--system", metavar="TEXT", help="a system message, before the media and the prompt")
    add(
        "--image",
        "--file",
        action="append",
        default=[],
        metavar="FILE",
        help="a PDF, a text file, or an image, which may be a URL; repeat the flag for more",
    )
    add_page_options(parser)
    add("--video", action="append", default=[], metavar="FILE", help="a video, as a file or a URL")
    add(
        "--audio",
        action="append",
        default=[],
        metavar="FILE",
        help="a recording, which a speech model transcribes; a chat model may be asked about several",
    )
    add("--language", metavar="CODE", help="the recording's language (default: detect the language)")
    add(
        "--task",
        choices=("transcribe", "translate"),
        metavar="TASK",
        help="transcribe, or translate to English",
    )
    add(
        "--timestamps",
        action="store_true",
        help="print each segment with its start and end time",
    )
    add("--word-timestamps", action="store_true", help="print each word with its start and end time")
    add(
        "--format",
        choices=("text", "srt", "vtt"),
        metavar="FORMAT",
        help="the transcript's format: text, srt or vtt (default: by the suffix of --output)",
    )
    add(
        "--json-schema",
        metavar="FILE",
        help="make answers follow this JSON schema, inline or as a file; the model sees its descriptions",
    )
    add("--input", metavar="IN", help="a folder, a glob or a document, or a file in OpenAI's batch format")
    add(
        "--output",
        metavar="OUT",
        help="write the answers to this file, as a spreadsheet if it is a .csv; a rerun resumes a batch",
    )
    add("--strict", action="store_true", help="exit with 1 if any line of a batch has no answer")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add_lora_modules(parser, "LoRA adapters that a batch file's lines may name")
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help="the most tokens in an answer (default: all that fit)",
    )
    add("--temperature", type=float, metavar="X", help="the sampling temperature; 0 is greedy (default: 0)")
    add(
        "--top-p",
        type=float,
        metavar="X",
        help="sample from the likeliest tokens whose probabilities add up to X (default: 1)",
    )
    add("--top-k", type=int, metavar="N", help="sample from the N likeliest tokens (default: all)")
    add(
        "--stop",
        action="append",
        metavar="TEXT",
        help="end the answer before this text; may be repeated",
    )
    add("--ignore-eos", action="store_true", help="keep generating past the model's end-of-sequence token")


def run(arguments: argparse.Namespace) -> int:
    """Runs a batch, a transcription or a single prompt, whichever the flags ask for."""
    media = [*arguments.image, *arguments.video, *arguments.audio]
    pages_of(arguments)  # A mistyped range is refused before the model is read.
    is_csv = is_sheet(arguments.output)
    if not arguments.input and (arguments.per_page or (is_csv and len(media) == 1)):
        return _run_named(arguments)
    if arguments.input or (arguments.output and not (arguments.prompt or any(media))):
        return _run_several(arguments)
    if is_csv:
        about = "several; add --per-page or give --input to ask about each" if media else "none; give --file"
        raise RequestError(
            f"a CSV file has a row for each file, but this is one question about {about}, "
            "or give --output a name that ends in .txt"
        )
    refuse_unread(arguments, BATCH_FLAGS, "a single answer")
    params = params_of(arguments)
    config = engine_config(arguments)
    protect_files(arguments, [config], [(arguments.output, Kind.TEXT)], media)
    if not arguments.audio:
        _check_prompt(arguments)
    # The builder loads no weights yet, so a bad request fails early.
    builder = EngineBuilder(config)
    if arguments.audio and builder.processor.is_speech_model:
        refuse_unread(arguments, ("image", "video", *TEXT_FLAGS), "--audio, which is transcribed alone")
        result = transcribe(arguments, params, builder)
    else:
        refuse_speech_flags(arguments)
        result = answer(arguments, params, builder)
    if arguments.output:
        files.write_text(arguments.output, result + "\n")
    else:
        print(result, flush=True)
    return 0


def _run_named(arguments: argparse.Namespace) -> int:
    """Runs the files of `--file`, `--video` and `--audio` as a folder's, each in requests of its own."""
    named = {name: kind for kind in MEDIA_FLAGS for name in getattr(arguments, kind)}
    if not named:
        raise RequestError("--per-page needs a document; give --file or --input")
    protect_files(arguments, [], [(arguments.output, Kind.ROWS)], named)
    return _run_folder(arguments, named)


def _run_folder(arguments: argparse.Namespace, named: dict[str, str] | None = None) -> int:
    refuse_unread(arguments, ("raw", "lora_modules"), "a folder or a run by page")
    params = params_of(arguments)

    def folder(processor: "Processor") -> FolderInput:
        return folder_input(arguments, processor, question_of(arguments, params, processor), named)

    return run_batch(arguments, folder)


def _run_several(arguments: argparse.Namespace) -> int:
    """Runs the requests of `--input`, which is a folder, a glob, one document or a batch file."""
    source = arguments.input or ""
    kind = kind_of(source)
    # A batch file may be named .json or .txt, but it takes no prompt.
    is_document = bool(kind) and (kind != "text" or arguments.prompt is not None)
    if not (source and (arguments.output or (arguments.per_page and not names_several(source)))):
        raise RequestError("--input and --output go together; give both")
    if (
        not names_several(source)
        and (arguments.prompt or is_document)
        and not Path(source).expanduser().exists()
    ):
        raise RequestError(f"--input {source} does not exist; check its name")
    if names_several(source) or is_document:
        refuse_unread(arguments, MEDIA_FLAGS, "--input")
        return _run_folder(arguments)
    unread = ("prompt", "max_tokens", *SAMPLING, *MEDIA_FLAGS, *SPEECH_FLAGS, *TEXT_FLAGS)
    refuse_unread(arguments, unread, "a batch file, whose lines already hold prompts, media and options")
    return run_batch(arguments)


def _check_prompt(arguments: argparse.Namespace) -> None:
    """Raises unless the flags of a request without a recording make a prompt."""
    if arguments.prompt is None:
        raise RequestError("one of these is required: --prompt, --audio, --input")
    refuse_speech_flags(arguments)
    if not (arguments.prompt.strip() or arguments.image or arguments.video):
        raise RequestError("the prompt is empty; give --prompt some text")
