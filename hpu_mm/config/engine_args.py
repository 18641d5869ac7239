"""Defines `EngineArgs`, for vLLM scripts that collect the arguments of `LLM` in a dataclass."""

import argparse
from dataclasses import field, make_dataclass
from typing import Any

from hpu_mm.config import EngineConfig
from hpu_mm.config.flags import add_settings
from hpu_mm.config.vllm_options import vllm_options
from hpu_mm.utils.validation import options_of

_OPTIONS = options_of(EngineConfig)
_Fields: Any = make_dataclass(
    "EngineArgs",
    [
        ("model", Any, field(default=None)),
        *((name, option.type, field(default=option.default)) for name, option in _OPTIONS.items()),
        *((name, Any, field(default=None, repr=False)) for name in vllm_options()),
    ],
)


class EngineArgs(_Fields):  # type: ignore[misc]
    """This mutable dataclass holds engine settings and vLLM's options, unvalidated until `LLM` gets them."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds --model and a flag for each engine setting to `parser`, and returns the parser."""
        parser.add_argument("--model", help="the model, as a Hugging Face hub id or a folder")
        add_settings(parser, "engine", _OPTIONS.values())
        return parser

    @classmethod
    def from_cli_args(cls, arguments: argparse.Namespace) -> "EngineArgs":
        """Builds the arguments from the flags that `add_cli_args` added, and ignores any other flag."""
        return cls(**{name: getattr(arguments, name) for name in options_of(cls) if name in arguments})
