"""A command-line flag for each setting."""

import argparse
import json
import re
from collections.abc import Iterable
from dataclasses import Field
from decimal import Decimal
from typing import Any

from hpu_mm.config import flag_name

_SCALES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # vLLM's


def add_settings(parser: argparse.ArgumentParser, title: str, options: Iterable[Field[Any]]) -> None:
    """One that is not given stays out of the parsed arguments."""
    group = parser.add_argument_group(title)
    for option in options:
        kind = option.metadata["rule"].kind
        text = option.metadata["help"]
        if option.default not in (None, ()):
            text += f" (default: {option.default})"
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is tuple:
            how = {"nargs": "+", "action": "extend", "metavar": "TEXT"}
        elif kind is not bool:
            placeholder = {int: "N", float: "X", dict: "JSON", list: "JSON"}.get(kind, "TEXT")
            how = {
                "type": {int: _count, dict: _mapping, list: _listed}.get(kind, kind),
                "metavar": placeholder,
                "action": _Merge if kind is dict else "store",
            }
        group.add_argument(flag_name(option.name), help=text, default=argparse.SUPPRESS, **how)


def merged(earlier: Any, later: Any) -> Any:
    """Returns `later`, with those keys of `earlier` that it does not set, at every depth."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: merged(earlier.get(key), value) for key, value in later.items()}


class _Merge(argparse.Action):
    """Lets a flag that is given twice, or whole and by dotted keys, keep the keys of both."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, merged(getattr(namespace, self.dest, None), values))


def _count(text: str) -> int:
    if scaled := re.fullmatch(r"\s*(\d+(?:\.\d+)?)([kmgKMG])\s*", text):
        return int(Decimal(scaled[1]) * _SCALES[scaled[2]])
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 8000, 8k or 8K") from None


def _mapping(text: str) -> Any:
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        pairs = (pair.split("=") for pair in text.split(","))
        return {key.strip(): json.loads(value if '"' in value else value.lower()) for key, value in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a JSON object nor a list of key=value"
        ) from None


def _listed(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("[") else text.replace(",", " ").split()
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a JSON list nor a list with commas") from None
