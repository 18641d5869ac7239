"""Implements the `hpu-mm` command, which prints results to stdout, and progress and errors to stderr."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from huggingface_hub.utils.tqdm import disable_progress_bars

from hpu_mm import __version__
from hpu_mm.cli.help import LISTINGS
from hpu_mm.cli.options import CommandParser, Parser, settings_of
from hpu_mm.config.flags import with_flag_names
from hpu_mm.config.vllm_options import merged_settings, translate_vllm_options
from hpu_mm.errors import DoesNotFitError, EngineError, HpuMmError
from hpu_mm.utils.logs import LogSettings, logging_to_stderr

# Each command is a module of this package. Its docstring is the command's help, and `run` carries it out.
# The module may define `add_options`, and may set `TAKES_MODEL = False` to omit the MODEL argument.
# A command that starts no engine sets `TAKES_SETTINGS = False`, which omits the engine's flags.
# `LISTINGS` in help.py says which of those flags a command's `--help` shows.
_COMMANDS = (
    "generate",
    "embed",
    "serve",
    "run-batch",
    "plan",
    "profile",
    "warmup",
    "qa",
    "compare",
    "bench",
    "doctor",
)


def build_parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    """Imports the named commands, and returns a parser for them."""
    parser = Parser(
        prog="hpu-mm",
        description="Runs multimodal models on Intel Gaudi, or on the CPU.",
        epilog="COMMAND --help lists a command's usual flags, and COMMAND --help=all every flag.",
    )
    parser.add_argument("--version", action="version", version=f"hpu-mm {__version__}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", parser_class=CommandParser
    )
    for name in names:
        module = import_module(f"hpu_mm.cli.{name.replace('-', '_')}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, listing=LISTINGS[name]
        )
        if getattr(module, "TAKES_MODEL", True):
            command.add_model()
        command.add_argument("--json", action="store_true", help="print the result as one JSON object")
        if hasattr(module, "add_options"):
            module.add_options(command)
        command.add_common_options(getattr(module, "TAKES_SETTINGS", True))
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, and returns the exit status.

    An expected error is printed in one line. Its status is 1 if the engine failed or the model does not fit,
    and 2 for bad input.
    """
    words = sys.argv[1:] if argv is None else argv
    if words and words[0].startswith("--help="):  # Without a command, there is only one page of help.
        words = ["--help"]
    vllm_options: dict[str, Any] = {}
    try:
        # Only the chosen command is imported, so that `serve` and `generate` never load the planner.
        chosen = [word for word in words[:1] if word in _COMMANDS]
        arguments = build_parser(chosen or _COMMANDS).parse_args(words)
        vllm_options = arguments.vllm_options
        with logging_to_stderr(LogSettings(**settings_of(LogSettings, arguments))):
            if not sys.stderr.isatty():
                disable_progress_bars()
            translated = translate_vllm_options(vllm_options)
            vars(arguments).update(merged_settings(vars(arguments), translated))
            return arguments.run(arguments) or 0
    except (HpuMmError, EngineError) as error:
        print(f"hpu-mm: error: {with_flag_names(str(error), vllm_options)}", file=sys.stderr)
        return 1 if isinstance(error, DoesNotFitError | EngineError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader of stdout, such as `head`, has closed the pipe.
        sys.stdout = None
    return 0
