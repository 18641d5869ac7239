"""The flags that every command takes, derived from `EngineConfig`."""

import argparse
import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from hpu_mm.cli.vllm_syntax import split_arguments, suggestion
from hpu_mm.config import EngineConfig, flag_name
from hpu_mm.config.flags import add_settings
from hpu_mm.config.vllm_options import vllm_options
from hpu_mm.errors import ConfigError
from hpu_mm.utils.logs import LogSettings
from hpu_mm.utils.validation import options_of

_OPTIONS = options_of(EngineConfig)


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def error(self, message: str) -> Any:
        self.exit(2, f"{self.prog}: error: {message}; see {self.prog} --help\n")


class CommandParser(Parser):
    """Also takes vLLM's syntax. It leaves the options that only vLLM has in `vllm_options`."""

    def add_model(self) -> None:
        self.add_argument("model", nargs="?", metavar="MODEL", help="a hub id or a folder")
        self.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same, as a flag")

    def add_common_options(self) -> None:
        self.add_argument("--config", metavar="FILE.yaml", help="flags as keys; the command line wins")
        add_settings(self, "logs", options_of(LogSettings).values())
        add_settings(self, "engine", _OPTIONS.values())

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        actions = self._option_string_actions
        words, foreign = split_arguments(args, actions)
        parsed, unknown = super().parse_known_args(words, namespace)
        if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
            self.error(f"unrecognized arguments: {flag}{suggestion(flag, actions)}")
        parsed.vllm_options = foreign
        if "model_flag" in parsed:
            parsed.model = parsed.model or parsed.model_flag
            if parsed.model is None and not getattr(parsed, "url", None):  # a server names its own
                parsed.model = self._swallowed_model(parsed, words)
        return parsed, unknown

    def _swallowed_model(self, parsed: argparse.Namespace, words: list[str]) -> str:
        """In `--api-key KEY MODEL`, a flag that takes several values has taken the model too."""
        for place, word in enumerate(words):
            action = self._option_string_actions.get(word)
            if action and action.nargs == "+":
                values = list(takewhile(lambda value: not value.startswith("-"), words[place + 1 :]))
                if len(values) > 1:
                    getattr(parsed, action.dest).remove(values[-1])
                    return values[-1]
        return self.error("the following arguments are required: MODEL")


def with_flag_names(message: str) -> str:
    """An error message with `LLM`'s argument names spelled as flags."""
    names = "|".join(name for name in (*_OPTIONS, *vllm_options()) if "_" in name)
    return re.sub(rf"(?<![\w/.-])({names})(?![\w/-]|\.\w)", lambda match: flag_name(match[0]), message)


def settings_of(kind: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of that dataclass that were given."""
    return {name: getattr(arguments, name) for name in options_of(kind) if name in arguments}


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return settings_of(EngineConfig, arguments)


def engine_config(arguments: argparse.Namespace) -> EngineConfig:
    return EngineConfig(model=arguments.model, **engine_settings(arguments))


def add_lora_modules(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--lora-modules", nargs="+", action="extend", metavar="NAME=PATH", help=purpose)


def refuse_unread(arguments: argparse.Namespace, names: Iterable[str], job: str) -> None:
    """Refuses the first of these flags that was given, since that job would not read it."""
    for name in names:
        if (value := getattr(arguments, name)) is not None and value is not False and value != []:
            raise ConfigError(f"{flag_name(name)} does not go with {job}; leave it out")


def span(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor a range such as 1-4")
    return int(match[1]), int(match[2] or match[1])
