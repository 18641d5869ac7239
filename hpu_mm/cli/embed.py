"""Make a vector for each picture, page or text file of a folder, and store them for search."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hpu_mm.batch.folders import FolderInput
from hpu_mm.batch.listing import NothingToReadError, names_several
from hpu_mm.batch.vectors import EmbeddingQuestion, VectorArchive, VectorLines
from hpu_mm.cli.batch import run_batch
from hpu_mm.cli.generate.flags import pages_of
from hpu_mm.cli.generate.folder import folder_input
from hpu_mm.errors import ConfigError
from hpu_mm.multimodal.sources import kind_of
from hpu_mm.pooling_params import PoolingParams

if TYPE_CHECKING:
    from hpu_mm.inputs.processor import Processor

_VIEWS = {".npz": VectorArchive, ".jsonl": VectorLines}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, metavar="FOLDER", help="a folder, a glob or one file")
    add(
        "--output",
        required=True,
        metavar="FILE",
        help="a .npz file for numpy.load, or a .jsonl file; a rerun embeds only what is new or has changed",
    )
    add("--pages", metavar="2-11,15", help="embed only these pages of each document; 5- goes on to the last")
    add("--per-page", action="store_true", default=True, help=argparse.SUPPRESS)  # as `generate` spells it
    add("--dimensions", type=int, metavar="N", help="keep the first N values of each vector (default: all)")
    add("--instruction", metavar="TEXT", help="describe the task, in place of the model's default prompt")
    add("--prompt-name", metavar="NAME", help="use this prompt of the checkpoint's, such as query")
    add(
        "--truncate-prompt-tokens",
        type=int,
        metavar="N",
        help="cut a long text to N tokens, or with -1 to the context (default: such a text fails)",
    )
    add("--strict", action="store_true", help="exit with 1 if any file or page gets no vector")
    parser.set_defaults(lora_modules=None)


def run(arguments: argparse.Namespace) -> int:
    suffix = Path(arguments.output).suffix
    if (view := _VIEWS.get(suffix.lower())) is None:
        kind = f"{suffix} files" if suffix else "files without a suffix"
        raise ConfigError(f"vectors are not written to {kind}; end the name of --output in .npz or .jsonl")
    pages_of(arguments)  # A mistyped range is refused before the model is read.
    sizes = {name: getattr(arguments, name) for name in ("dimensions", "truncate_prompt_tokens")}
    prompts = {name: getattr(arguments, name) for name in ("instruction", "prompt_name")}
    params = PoolingParams(**sizes)

    def folder(processor: "Processor") -> FolderInput:
        # A wrong model or option is refused once here, and not again for every page.
        processor.pooling.draft_embedding("a", params, **prompts)
        question = EmbeddingQuestion(sizes | prompts)
        if processor.limits.max_items.get("image"):
            return folder_input(arguments, processor, question)
        if names_several(arguments.input) or kind_of(arguments.input) in ("text", ""):
            with suppress(NothingToReadError):
                return folder_input(arguments, processor, question)
        raise ConfigError(
            f"this model embeds only text, and --input {arguments.input} names no text file; for pictures "
            "and PDFs, use an embedder that reads images, or first save their text in .txt files"
        )

    return run_batch(arguments, folder, view)
