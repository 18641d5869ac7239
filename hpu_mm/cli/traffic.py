"""Defines the flags that describe traffic, which `bench` sends and `plan` simulates."""

import argparse

from hpu_mm.cli.options import int_range
from hpu_mm.config import flag_name
from hpu_mm.errors import ConfigError

SIZE_FLAGS = ("images", "image_side", "words", "output_tokens")
_MAX_SIZE = 10**9


def add_traffic_options(parser: argparse.ArgumentParser, **defaults: str) -> None:
    """Adds the flags. `defaults` has the help's words for the default of each flag except `--trace`."""

    def add(name: str, kind: object, metavar: str, text: str, *aliases: str) -> None:
        described = f"{text} (default: {defaults[name]})"
        parser.add_argument(flag_name(name), *aliases, type=kind, metavar=metavar, help=described)  # type: ignore[arg-type]

    add("requests", int, "N", "the number of requests")
    add("rate", float, "X", "requests a second")
    add("images", int_range, "A-B", "images in each request")
    add("image_side", int_range, "A-B", "an image's width and height in pixels")
    add("words", int_range, "A-B", "words in each prompt, a token each", "--text-tokens", "--prompt-tokens")
    add("output_tokens", int_range, "A-B", "tokens in each answer")
    parser.add_argument("--trace", metavar="CSV", help="take arrival times, lengths and images from a trace")


def check_traffic(arguments: argparse.Namespace) -> None:
    """Raises if a flag of the traffic is out of range."""
    for name in ("requests", "rate", *SIZE_FLAGS):
        if (value := getattr(arguments, name)) is None:
            continue
        low, high = value if name in SIZE_FLAGS else (value, value)
        if not (low > 1 / _MAX_SIZE or name in ("images", "words")):
            raise ConfigError(f"{flag_name(name)} must be above 0, not {low:g}")
        if name != "rate" and high > _MAX_SIZE:
            raise ConfigError(f"{flag_name(name)} must be at most {_MAX_SIZE:,}")
