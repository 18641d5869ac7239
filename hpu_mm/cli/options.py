"""Defines the argument parsers, and the flags that all commands share, which come from `EngineConfig`."""

import argparse
import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from hpu_mm.cli.help import Formatter, Listing, full_help, help_about, short_help
from hpu_mm.cli.vllm_syntax import split_arguments, suggestion
from hpu_mm.config import EngineConfig, flag_name
from hpu_mm.config.flags import add_settings
from hpu_mm.errors import ConfigError
from hpu_mm.utils.logs import LogSettings
from hpu_mm.utils.validation import options_of

_OPTIONS = options_of(EngineConfig)


class Parser(argparse.ArgumentParser):
    """This argument parser reports a usage error in one line, without printing the whole usage text."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=Formatter, **options)

    def error(self, message: str) -> Any:
        self.exit(2, f"{self.prog}: error: {message}; see {self.prog} --help\n")


class CommandParser(Parser):
    """A command parser reads one command's arguments, and also accepts vLLM's command-line syntax.

    Options that only vLLM has are collected in the `vllm_options` attribute of the parsed arguments.
    """

    def __init__(self, listing: Listing, **options: Any) -> None:
        super().__init__(**options)
        self._listing = listing

    def add_model(self) -> None:
        """Adds MODEL, which may be given as a positional argument or as `--model`."""
        self.add_argument(
            "model", nargs="?", metavar="MODEL", help="a Hugging Face model id or a local folder"
        )
        self.add_argument("--model", dest="model_flag", metavar="MODEL", help="the model, given as a flag")

    def add_common_options(self, takes_settings: bool) -> None:
        """Adds `--config`, the logging flags and, if `takes_settings`, a flag for each engine setting."""
        self.add_argument(
            "--config", metavar="FILE.yaml", help="read flags from a YAML file; the command line wins"
        )
        add_settings(self, "logs", options_of(LogSettings).values())
        if takes_settings:
            add_settings(self, "engine", _OPTIONS.values())

    def format_help(self) -> str:
        return short_help(self, self._listing)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._answer_help(list(takewhile(lambda word: word != "--", args)))
        actions = self._option_string_actions
        words, vllm_only = split_arguments(args, actions, self._listing.idle)
        parsed, unknown = super().parse_known_args(words, namespace)
        if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
            self.error(f"unrecognized arguments: {flag}{suggestion(flag, actions, self._listing.idle)}")
        parsed.vllm_options = vllm_only
        if "model_flag" in parsed:
            parsed.model = parsed.model or parsed.model_flag
            # `bench --url` needs no MODEL, because the server lists its models.
            if parsed.model is None and not getattr(parsed, "url", None):
                parsed.model = self._swallowed_model(parsed, words)
        return parsed, unknown

    def _answer_help(self, words: list[str]) -> None:
        """Prints the page that `--help=all` or `--help=WORD` asks for, and exits.

        argparse cannot read that value, because it would also take MODEL for one in `--help MODEL`.
        """
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if word == "--help=all" or (word, following) == ("--help", "all"):
                page = full_help(self, self._listing)
            elif word.startswith("--help="):
                topic = word.removeprefix("--help=")
                page = help_about(self, self._listing, topic) or self.error(f"no flag mentions {topic!r}")
            else:
                continue
            print(page, end="", flush=True)
            self.exit()

    def _swallowed_model(self, parsed: argparse.Namespace, words: list[str]) -> str:
        """Takes the model back from a flag with several values, which consumes it in `--api-key KEY MODEL`.

        If no such flag has a value to spare, the parser exits with the error that MODEL is missing.
        """
        for place, word in enumerate(words):
            action = self._option_string_actions.get(word)
            if action and action.nargs == "+":
                values = list(takewhile(lambda value: not value.startswith("-"), words[place + 1 :]))
                if len(values) > 1:
                    getattr(parsed, action.dest).remove(values[-1])
                    return values[-1]
        return self.error("the following arguments are required: MODEL")


def settings_of(kind: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of the settings dataclass `kind` that the command line gave, by name."""
    return {name: getattr(arguments, name) for name in options_of(kind) if name in arguments}


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the engine settings that the command line gave, without the model or any defaults."""
    return settings_of(EngineConfig, arguments)


def engine_config(arguments: argparse.Namespace) -> EngineConfig:
    return EngineConfig.from_arguments(model=arguments.model, **engine_settings(arguments))


def add_lora_modules(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--lora-modules", nargs="+", action="extend", metavar="NAME=PATH", help=purpose)


def refuse_unread(arguments: argparse.Namespace, names: Iterable[str], job: str) -> None:
    """Raises if any of the named flags was given, because `job` would silently ignore it."""
    for name in names:
        if (value := getattr(arguments, name)) is not None and value is not False and value != []:
            raise ConfigError(f"{flag_name(name)} does not go with {job}; leave out that flag")


def int_range(text: str) -> tuple[int, int]:
    """Parses a number such as "3", or a range such as "1-4", into its minimum and maximum."""
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor a range such as 1-4")
    return int(match[1]), int(match[2] or match[1])
