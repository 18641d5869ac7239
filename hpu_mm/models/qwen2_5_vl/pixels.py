"""From an image or video to patches.

A piece is an image or a pair of frames. Its tokens are put in the order of their attention windows and cut
into tiles of one full window's size, so the encoder's shapes depend on their number alone.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hpu_mm.config import Limits
from hpu_mm.errors import ConfigError, RequestError, prompt_too_long
from hpu_mm.layers.vision import PixelScale
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import (
    VIDEO_RULES,
    ProcessorSettings,
    Rules,
    read_preprocessor,
    read_video_preprocessor,
)
from hpu_mm.media import (
    Extent,
    FrameSampling,
    Media,
    MediaPiece,
    Video,
    blank_tiles,
    evenly_spaced,
    extent_of,
)
from hpu_mm.models.protocol import MediaInput
from hpu_mm.utils.numbers import cdiv
from hpu_mm.utils.validation import FLAG, Rule, number

_MAX_ASPECT = 200
_LEGIBLE_PIXELS = 750_000  # a page at about 90 dpi. No image is scaled below this unasked.
# qwen-vl-utils gives a pair of frames no fewer tokens. Below that, a file loses frames instead.
_LEGIBLE_STEP_TOKENS = 128
_SIZING = ("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width")
_CHOOSE_THE_SIZE = {*_SIZING, "size", "do_resize"} - {"min_pixels"}
_Pixels: Any = number(1, 2**53).annotation
_RULES: Rules = {
    **dict.fromkeys(_SIZING, Rule(float, _Pixels, "a number of pixels, at least 1")),
    **VIDEO_RULES,
    "size": Rule(
        dict,
        dict[Literal["shortest_edge", "longest_edge"], _Pixels],
        "pixels by shortest_edge and longest_edge",
    ),
    "do_resize": FLAG,
}
_SAMPLING = {"fps": 2, "min_frames": 4, "max_frames": 768}
_WINDOW = 4  # tokens a side. A tower without windows gets tiles of that size too.

_STILL = Extent()
_PAIR = Extent(frames=2, fps=1)

Grid = tuple[int, int]  # rows and columns of tokens


def _from_size(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    size = settings.get("size", {})
    names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    return {**{names[edge]: pixels for edge, pixels in size.items()}, **settings}


def _stored_limits(stored: Mapping[str, Any], min_pixels: int, max_pixels: int) -> dict[str, int]:
    size = stored.get("size") or {}
    return {
        "min_pixels": stored.get("min_pixels") or size.get("shortest_edge", min_pixels),
        "max_pixels": stored.get("max_pixels") or size.get("longest_edge", max_pixels),
    }


class QwenPixels(MediaInput):
    takes_pixel_limits = True

    def __init__(self, checkpoint: Checkpoint, vision: Any, settings: Mapping[str, Any]) -> None:
        stored = read_preprocessor(checkpoint)
        defaults = _stored_limits(stored, 56 * 56, 28 * 28 * 1280)
        self._settings = ProcessorSettings(_RULES, settings, defaults, _from_size)
        self._engine_settings = settings
        self._stored_video = read_video_preprocessor(checkpoint)
        self._video_defaults = _stored_limits(self._stored_video, *defaults.values())
        self.scale = PixelScale.of(stored)
        self._user_set_the_size = any(name in settings for name in _CHOOSE_THE_SIZE)
        self._patch = vision.patch_size
        self._merge = vision.spatial_merge_size
        self._depth = vision.temporal_patch_size
        self._side: int = self._patch * self._merge
        self._window: int = getattr(vision, "window_size", _WINDOW * self._side) // self._side
        self.block_size = self._window**2
        min_pixels, max_pixels = self._limits({}, {})
        if settings.get("min_pixels", 0) > max_pixels:
            raise ConfigError(
                f"min_pixels in mm_processor_kwargs must be at most max_pixels, which is {max_pixels}"
            )
        self._min_tokens = max(1, min(min_pixels, self._video_defaults["min_pixels"]) // self._side**2)
        self._max_tokens = self._most_tokens(_STILL)

    def largest(self, limits: Limits) -> Media:
        """Returns the largest image, or the largest pair of frames if those may have more pixels."""
        tokens = max(self._max_tokens, self._most_tokens(_PAIR) if limits.max_items["video"] else 0)
        rows, columns = _fullest_grid(min(limits.max_model_len - 1, tokens))
        frame = Image.new("RGB", (columns * self._side, rows * self._side))
        return self._fill(self._layout_of((rows, columns), _STILL), iter([frame]))

    def request_blocks(self, limits: Limits, largest: Media) -> int:
        """The last block of each image, and of each pair of frames, is partly empty."""
        tokens = limits.max_model_len - 1
        pieces = limits.max_items["image"] + limits.max_items["video"] * cdiv(limits.max_video_frames, 2)
        blocks = cdiv(tokens, self.block_size) + min(pieces, cdiv(tokens, self._min_tokens))
        return min(blocks, pieces * largest.num_blocks)

    def layout(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> Media:
        steps = cdiv(extent.frames, self._depth)
        grid = self._own_grid(extent, settings)
        if steps * math.prod(grid) > max_tokens and (least := self._least_grid(extent, settings)):
            grid = max(self._shrunk_grid(extent, max(1, max_tokens // steps)), least, key=math.prod)
        if (tokens := steps * math.prod(grid)) > max_tokens:
            fix = "lower max_pixels in mm_processor_kwargs"
            raise prompt_too_long(f"it makes {tokens} tokens", max_tokens + 1, fix)
        return self._layout_of(grid, extent)

    def prepare(self, content: Image.Image | Video, settings: Mapping[str, Any], max_tokens: int) -> Media:
        layout = self.layout(extent_of(content), settings, max_tokens)
        return self._fill(layout, content.frames if isinstance(content, Video) else iter([content]))

    def fewest_tokens(self, extent: Extent, settings: Mapping[str, Any]) -> int | None:
        grid = self._least_grid(extent, settings)
        return grid and cdiv(extent.frames, self._depth) * math.prod(grid)

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        self._settings.merged(settings)

    def video_defaults(self) -> Mapping[str, Any]:
        stored = self._stored_video
        sampling = {name: stored.get(name) or default for name, default in _SAMPLING.items()}
        return sampling | {"nframes": stored.get("num_frames")}

    def frame_indices(
        self, seconds: float, available: int, sampling: FrameSampling, frame_limit: int
    ) -> Sequence[int]:
        """Takes whole pairs, from the first frame to the last, as Qwen's own qwen-vl-utils does.

        transformers samples only for a checkpoint that sets `do_sample_frames`, and then at even strides.
        """
        count = int(min(sampling.wanted(seconds, available), frame_limit))
        count = count - count % self._depth or count
        if self._stored_video.get("do_sample_frames"):
            return [index * available // count for index in range(count)]
        return evenly_spaced(seconds, available, sampling, count)

    def frames_within(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> int:
        tokens = math.prod(self._own_grid(extent, settings))
        if least := self._least_grid(extent, settings):
            tokens = min(tokens, max(math.prod(least), _LEGIBLE_STEP_TOKENS))
        return self._depth * max(1, max_tokens // tokens)

    def _own_grid(self, extent: Extent, settings: Mapping[str, Any]) -> Grid:
        """Returns the grid that the family's processor gives, whatever the context."""
        width, height = extent[:2]
        merged = self._settings.merged(settings)
        if len(sides := merged.keys() & {"resized_height", "resized_width"}) == 1:
            raise RequestError(f"it has {min(sides)} alone; give both resized_height and resized_width")
        if sides:
            height = int(merged["resized_height"])
            width = int(merged["resized_width"])
        if merged.get("do_resize") is False:  # as after qwen-vl-utils, which has resized already
            if height % self._side or width % self._side:
                raise RequestError(
                    f"its sides must be multiples of {self._side}; resize it, or leave do_resize on"
                )
            return height // self._side, width // self._side
        extent = extent._replace(width=width, height=height)
        min_pixels, max_pixels = limits = self._limits_for(extent, settings)
        if "total_pixels" in merged:
            share = int(merged["total_pixels"] / cdiv(extent.frames, self._depth))
            max_pixels = min(max_pixels, max(self._side**2, share))
        grid = self._resized(extent, min(min_pixels, max_pixels), max_pixels)
        if math.prod(grid) > self._max_tokens and limits == self._limits_for(extent, {}):
            grid = self._resized(extent, 0, max_pixels)  # enlarging rounds up, past the declared largest item
        return grid

    def _least_grid(self, extent: Extent, settings: Mapping[str, Any]) -> Grid | None:
        """Returns the smallest grid to which the item is scaled unasked, or None if the user sized it."""
        if self._user_set_the_size or any(name in settings for name in _CHOOSE_THE_SIZE):
            return None
        asked = {**self._engine_settings, **settings}.get("min_pixels", 0)
        if not (least := max(asked, 0 if extent.fps else _LEGIBLE_PIXELS)):
            return 1, 1
        rows, columns = own = self._own_grid(extent, settings)
        scale = math.sqrt(least / (rows * columns * self._side**2))
        return (math.ceil(rows * scale), math.ceil(columns * scale)) if scale < 1 else own

    def _resized(self, extent: Extent, min_pixels: float, max_pixels: float) -> Grid:
        return self._grid(extent.height, extent.width, min_pixels, max_pixels)

    def _shrunk_grid(self, extent: Extent, max_tokens: int) -> Grid:
        """A thin strip keeps one token across, and so must be cut down along its length."""
        rows, columns = self._grid(extent.height, extent.width, 0, max_tokens * self._side**2)
        return min(rows, max_tokens), min(columns, max_tokens)

    def _timing(self, extent: Extent) -> Any:
        """What the prompt needs of it: here, the seconds between steps."""
        return self._depth / extent.fps if extent.fps else 0.0

    def _limits_for(self, extent: Extent, settings: Mapping[str, Any]) -> tuple[float, float]:
        """Returns the least and the most pixels of an image, or of each frame of a video."""
        return self._limits(settings, self._video_defaults if extent.fps else {})

    def _limits(self, settings: Mapping[str, Any], defaults: Mapping[str, int]) -> tuple[int, int]:
        """`defaults` take the place of the image processor's, but not of any that the user gave."""
        merged = self._settings.merged(settings)
        given = {*_from_size(self._engine_settings), *_from_size(settings)}
        merged |= {name: pixels for name, pixels in defaults.items() if name not in given}
        return int(min(merged["min_pixels"], merged["max_pixels"])), int(merged["max_pixels"])

    def _grid(self, height: int, width: int, min_pixels: float, max_pixels: float) -> Grid:
        """The reference's rounding. Where it refuses a thin strip, we stretch it to the thinnest allowed."""
        height = max(height, cdiv(width, _MAX_ASPECT))
        width = max(width, cdiv(height, _MAX_ASPECT))
        side = self._side
        rows = round(height / side)
        columns = round(width / side)
        if rows * columns * side**2 > max_pixels:
            factor = math.sqrt(height * width / max_pixels)
            return max(1, math.floor(height / factor / side)), max(1, math.floor(width / factor / side))
        if rows * columns * side**2 < min_pixels:
            factor = math.sqrt(min_pixels / (height * width))
            return math.ceil(height * factor / side), math.ceil(width * factor / side)
        return max(1, rows), max(1, columns)

    def _most_tokens(self, kind: Extent) -> int:
        """Rounding lets a thin image, and a tiny one that is enlarged, pass `max_pixels`."""
        limits = self._limits_for(kind, {})
        rows, columns = _fullest_grid(max(1, int(limits[1]) // self._side**2))
        sizes = [(rows * self._side, columns * self._side), (2**16, _MAX_ASPECT * 2**16)]
        sizes += ((height, width) for height in range(1, 5) for width in range(1, _MAX_ASPECT * height + 1))
        return max(math.prod(self._grid(*size, *limits)) for size in sizes)

    def _window_order(self, grid: Grid) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The tokens in the order of their windows, and the window, row and column of each."""
        rows, columns = np.indices(grid).reshape(2, -1)
        windows = 1 + rows // self._window * grid[1] + columns // self._window  # 0 is left for padding
        order = np.argsort(windows, kind="stable")
        return order, np.stack((windows, rows, columns), 1)[order]

    def _layout_of(self, grid: Grid, extent: Extent) -> Media:
        steps = cdiv(extent.frames, self._depth)
        order, labels = self._window_order(grid)
        labels = self._in_tiles(labels)
        tiles = blank_tiles(len(labels), self.block_size, self._merge**2, 3, self._depth * self._patch**2)
        slots = np.arange(steps)[:, None] * len(labels) * self.block_size + np.argsort(order)
        pieces = (MediaPiece(tiles, grid, labels),) * steps
        return Media(
            pieces,
            "video" if extent.fps else "image",
            slots.flatten().tolist(),
            (steps, *grid, self._timing(extent)),
            seen=(grid[1] * self._side, grid[0] * self._side, extent.frames),
        )

    def _fill(self, layout: Media, frames: Iterator[Image.Image]) -> Media:
        _, rows, columns, _ = layout.grid
        order, _ = self._window_order((rows, columns))
        size = (columns * self._side, rows * self._side)
        resized = (np.asarray(frame.resize(size, Image.Resampling.BICUBIC)) for frame in frames)
        pieces = []
        while step := list(islice(resized, self._depth)):
            pixels = np.stack(step + step[-1:] * (self._depth - len(step)))
            pixels = pixels.reshape(
                self._depth, rows, self._merge, self._patch, columns, self._merge, self._patch, 3
            )
            # By token: its patches, each as channel, time, y, x.
            tokens = pixels.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(len(order), self._merge**2, 3, -1)
            pieces.append(self._in_tiles(tokens[order]))
        return layout.with_tiles(pieces)

    def _in_tiles(self, tokens: NDArray[Any]) -> NDArray[Any]:
        padding = np.zeros((-len(tokens) % self.block_size, *tokens.shape[1:]), tokens.dtype)
        return np.concatenate((tokens, padding)).reshape(-1, self.block_size, *tokens.shape[1:])


def _fullest_grid(tokens: int) -> Grid:
    """The one with the most tokens, up to that many, that an image can have."""
    grids = ((rows, min(tokens // rows, _MAX_ASPECT * rows)) for rows in range(math.isqrt(tokens), 0, -1))
    return max(grids, key=math.prod)
