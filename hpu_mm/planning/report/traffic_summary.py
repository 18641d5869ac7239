"""Says which sizes of requests and images a forecast rests on, for the terminal, JSON and the HTML report."""

from collections.abc import Iterable
from typing import Any

from hpu_mm.planning.traffic.workload import IntRange, Traffic


def traffic_fields(traffic: Traffic) -> dict[str, Any]:
    """Returns the smallest and the largest value of each size, or None for a size that is not known."""
    rows = traffic.rows
    images = traffic.images
    return {
        "text_tokens": _span(row.text_tokens for row in rows),
        "output_tokens": _span(row.output_tokens for row in rows),
        "images": _span(len(row.image_tokens) for row in rows),
        "image_width": images and images.width,
        "image_height": images and images.height,
        "assumed_image": images and images.assumed,
        "image_tiles": _span(tiles for row in rows for tiles in row.image_tiles),
        "image_tokens": _span(tokens for row in rows for tokens in row.image_tokens),
    }


def traffic_facts(traffic: Traffic) -> list[tuple[str, str]]:
    """Returns a labelled line on the sizes of the requests, and another on their media, if they have any."""
    sizes = traffic_fields(traffic)
    text, output = _count(sizes["text_tokens"], "token"), _count(sizes["output_tokens"], "token")
    facts = [("Requests", f"{text} of text, and {output} of output")]
    if not sizes["image_tokens"]:
        return facts
    takes = _count(sizes["image_tokens"], "prompt token")
    if sizes["image_tiles"]:
        takes = f"{_count(sizes['image_tiles'], 'tile')} and {takes}"
    line = f"{_range(sizes['images'])} in a request, each of {takes}"
    if not (images := traffic.images):
        return [*facts, ("Media items", line)]
    line += f", from {_range(images.width)} by {_range(images.height)} pixels"
    if images.assumed:
        line += f" (assumed to be {images.assumed}; --image-side sets another size)"
    return [*facts, ("Images", line)]


def _span(values: Iterable[int]) -> IntRange | None:
    distinct = set(values)
    return (min(distinct), max(distinct)) if distinct else None


def _range(span: IntRange) -> str:
    return " to ".join(f"{end:,}" for end in dict.fromkeys(span))


def _count(span: IntRange, unit: str) -> str:
    return f"{_range(span)} {unit}{'s' * (span != (1, 1))}"
