"""Draws traffic from ranges of sizes, with each image laid out by the model's own preprocessor."""

import sys
from typing import NamedTuple

import numpy as np

from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.media import Extent, Media
from hpu_mm.planning.traffic.workload import MIN_ENDLESS_ROWS, ImageSizes, IntRange, Traffic
from hpu_mm.traces.trace_file import Arrival
from hpu_mm.worker.resolved_config import ResolvedConfig

# If the user gives no size, every image is the one of these for which the model needs more tiles. The page
# is A4, as the engine renders a PDF.
_USUAL_IMAGES = {"a phone's photo": Extent(4032, 3024), "a page": Extent(1191, 1684)}


class RequestSizes(NamedTuple):
    """Request sizes are the ranges from which each request's sizes are drawn uniformly."""

    words: IntRange = (32, 256)
    output_tokens: IntRange = (64, 256)
    images: IntRange | None = None  # By default, a request has one media item if the model takes any.
    image_side: IntRange | None = None


def synthetic_traffic(
    resolved: ResolvedConfig, sizes: RequestSizes, rate: float | None, count: int | None = None
) -> Traffic:
    """Returns `count` requests with Poisson arrivals at `rate`, or all at once if there is no rate.

    Without a count, traffic with a rate goes on forever. A model that takes no images gets its largest media
    items in their place.
    """
    limits = resolved.limits
    max_items = limits.max_items.get("image") or max(limits.max_items.values(), default=0)
    items = sizes.images or (min(1, max_items),) * 2
    if items[1] > max_items:
        raise ConfigError(
            f"--images goes up to {items[1]}, and the limit is {max_items}; "
            "lower --images, or raise --limit-mm-per-prompt"
        )
    images = _image_sizes(resolved, sizes.image_side) if items[1] else None
    if sizes.image_side and not images:
        raise ConfigError("the requests have no images; leave out --image-side")
    rng = np.random.default_rng(0)

    def draw(span: IntRange) -> int:
        return int(rng.integers(span[0], span[1] + 1))

    def item(max_tokens: int) -> Media:
        if images:
            return _layout(resolved, Extent(draw(images.width), draw(images.height)), max_tokens)
        assert resolved.spec.media is not None
        return resolved.spec.media.largest

    rows = []
    for _ in range(min(count or MIN_ENDLESS_ROWS, MIN_ENDLESS_ROWS)):
        words, output, number = draw(sizes.words), draw(sizes.output_tokens), draw(items)
        # The engine shrinks images, where it can, until the answer has its room.
        spare = limits.max_model_len - words - min(output, limits.max_model_len // 2)
        media = [item(spare // number) for _ in range(number)]
        tokens = tuple(len(x.slots) or 1 for x in media)
        rows.append(Arrival(0.0, words, tokens, output, tuple(x.num_blocks for x in media)))
    if count:
        rows = [rows[index % len(rows)] for index in range(count)]
    return Traffic(rows, rate, is_endless=bool(rate and not count), images=images)


def _image_sizes(resolved: ResolvedConfig, side: IntRange | None) -> ImageSizes | None:
    """Returns the sizes of the images, given or assumed, or None if the limits allow no image."""
    if not resolved.limits.max_items.get("image"):
        return None
    if side:
        return ImageSizes(side, side)
    name = max(_USUAL_IMAGES, key=lambda name: _layout(resolved, _USUAL_IMAGES[name], sys.maxsize).num_blocks)
    width, height = _USUAL_IMAGES[name][:2]
    return ImageSizes((width, width), (height, height), assumed=name)


def _layout(resolved: ResolvedConfig, extent: Extent, max_tokens: int) -> Media:
    """Returns an image's layout, shrunk toward `max_tokens` as far as the engine would shrink it."""
    preprocessor = resolved.family.inputs["image"]
    try:
        fewest = preprocessor.fewest_tokens(extent, {})
        return preprocessor.layout(extent, {}, max(max_tokens, fewest or sys.maxsize))
    except RequestError as error:
        size = f"{extent.width:,} x {extent.height:,} pixels"
        raise ConfigError(f"the model refuses an image of {size} ({error}); change --image-side") from None
