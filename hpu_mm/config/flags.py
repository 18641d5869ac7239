"""Generates an argparse flag for each field of a dataclass of settings."""

import argparse
import json
import re
from collections.abc import Iterable
from dataclasses import Field
from decimal import Decimal
from typing import Any

from hpu_mm.config import EngineConfig, flag_name
from hpu_mm.utils.validation import options_of, plain_type

# As in vLLM, a lower-case suffix is a power of 1000, and an upper-case one a power of 1024.
_SCALES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def with_flag_names(message: str, given: Iterable[str] = ()) -> str:
    """Returns the message with setting names such as `max_num_seqs` spelled as command-line flags.

    An option of vLLM is spelled so only if it is in `given`, because keys of config.json have such names too.
    A name after "did you mean" is a key of a file or of a JSON object, and stays as it is.
    """
    names = "|".join(name for name in (*options_of(EngineConfig), *given) if "_" in name)
    pattern = rf"(?<![\w/.-])(?<!did you mean )({names})(?![\w/-]|\.\w)"
    return re.sub(pattern, lambda match: flag_name(match[0]), message)


def add_settings(parser: argparse.ArgumentParser, title: str, options: Iterable[Field[Any]]) -> None:
    """Adds a group of flags to `parser`, one for each of the dataclass fields in `options`.

    A flag that is not given stays out of the parsed arguments, so the field's default applies.
    """
    group = parser.add_argument_group(title)
    for option in options:
        kind = plain_type(option.type)
        text = option.metadata["help"]
        if option.default not in (None, ()):
            text += f" (default: {option.default})"
        how: dict[str, Any]
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif kind is list and not option.metadata["one_argument"]:
            how = {"nargs": "+", "action": "extend", "metavar": "TEXT"}
        else:
            how = {
                "type": {int: _parse_count, dict: _parse_dict, list: _parse_list}.get(kind, kind),
                "metavar": {int: "N", float: "X", dict: "JSON", list: "JSON"}.get(kind, "TEXT"),
                "action": _Merge if kind is dict else "store",
            }
        group.add_argument(flag_name(option.name), help=text, default=argparse.SUPPRESS, **how)


def merged(earlier: Any, later: Any) -> Any:
    """Merges two nested dicts key by key. Where both set a value, `later` wins."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: merged(earlier.get(key), value) for key, value in later.items()}


class _Merge(argparse.Action):
    """This argparse action merges the dicts of a repeated flag, so that its dotted keys add up."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, merged(getattr(namespace, self.dest, None), values))


def _parse_count(text: str) -> int:
    if scaled := re.fullmatch(r"\s*(\d+(?:\.\d+)?)([kmgKMG])\s*", text):
        return int(Decimal(scaled[1]) * _SCALES[scaled[2]])
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 8000, 8k or 8K") from None


def _parse_dict(text: str) -> Any:
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        pairs = (pair.split("=") for pair in text.split(","))
        return {key.strip(): json.loads(value if '"' in value else value.lower()) for key, value in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a JSON object nor a list of key=value with numbers, true or false; "
            """text needs JSON, as in '{"key": "text"}'"""
        ) from None


def _parse_list(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("[") else text.replace(",", " ").split()
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a JSON list nor a list with commas") from None
