"""This module resizes images and video for Qwen's vision models, and cuts them into patches.

A media piece is an image or a pair of frames. Its tokens are sorted by attention window, and cut into
tiles the size of one full window. The encoder's shapes therefore depend only on the number of tiles, and not
on the image's aspect ratio.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, StrictBool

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
from hpu_mm.utils.validation import Number

# transformers refuses an image whose long side is more than this many times its short side.
_MAX_ASPECT = 200
# Fitting the context never shrinks an image below this many pixels, which is a page at about 90 dpi.
_LEGIBLE_PIXELS = 750_000
# qwen-vl-utils gives a pair of frames at least this many tokens. A video file that would need smaller frames
# to fit the context gets fewer frames instead.
_LEGIBLE_PAIR_TOKENS = 128
_SIZING = ("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width")
# A user who gives one of these settings has chosen the size, so the item is not shrunk to fit the context.
_EXPLICIT_SIZE_SETTINGS = {*_SIZING, "size", "do_resize"} - {"min_pixels"}
_Pixels = Annotated[Number, Field(ge=1, le=2**53, description="a number of pixels, at least 1")]
_RULES: Rules = {
    **dict.fromkeys(_SIZING, _Pixels),
    **VIDEO_RULES,
    "size": Annotated[
        dict[Literal["shortest_edge", "longest_edge"], _Pixels],
        Field(description="pixels by shortest_edge and longest_edge"),
    ],
    "do_resize": StrictBool,
}
_SAMPLING = {"fps": 2, "min_frames": 4, "max_frames": 768}
# An attention window has this many tokens a side. A tower without windows gets tiles of that size too.
_WINDOW = 4

_STILL = Extent()
_PAIR = Extent(frames=2, fps=1)

Grid = tuple[int, int]  # A grid is the number of rows and columns of tokens.


def _kind_of(extent: Extent) -> str:
    return "video" if extent.fps else "image"


def _from_size(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the settings with the two entries of `size` also spelled as `min_pixels` and `max_pixels`."""
    size = settings.get("size", {})
    names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    return {**{names[edge]: pixels for edge, pixels in size.items()}, **settings}


def _stored_limits(stored: Mapping[str, Any], min_pixels: int, max_pixels: int) -> dict[str, int]:
    """Returns `min_pixels` and `max_pixels` from a preprocessor config, with the arguments as defaults."""
    size = stored.get("size") or {}
    return {
        "min_pixels": stored.get("min_pixels") or size.get("shortest_edge", min_pixels),
        "max_pixels": stored.get("max_pixels") or size.get("longest_edge", max_pixels),
    }


class QwenPixels(MediaInput):
    """The Qwen preprocessor resizes an image or a video to a grid of tokens, within limits on its pixels."""

    takes_pixel_limits = True

    def __init__(self, checkpoint: Checkpoint, vision: Any, settings: Mapping[str, Any]) -> None:
        stored = read_preprocessor(checkpoint)
        defaults = _stored_limits(stored, 56 * 56, 28 * 28 * 1280)
        self._settings = ProcessorSettings(_RULES, settings, defaults, _from_size)
        self._engine_settings = settings
        self._stored_video = read_video_preprocessor(checkpoint)
        self._video_defaults = _stored_limits(self._stored_video, *defaults.values())
        self.scale = PixelScale.of(stored)
        self._user_set_the_size = any(name in settings for name in _EXPLICIT_SIZE_SETTINGS)
        self._patch = vision.patch_size
        self._merge = vision.spatial_merge_size
        self._frames_per_patch = vision.temporal_patch_size
        # A token covers a square of this many pixels a side.
        self._token_side: int = self._patch * self._merge
        self._window: int = getattr(vision, "window_size", _WINDOW * self._token_side) // self._token_side
        self.block_size = self._window**2
        min_pixels, max_pixels = self._limits({}, {})
        if settings.get("min_pixels", 0) > max_pixels:
            raise ConfigError(
                f"min_pixels in mm_processor_kwargs must be at most max_pixels, which is {max_pixels}"
            )
        self._min_tokens = max(1, min(min_pixels, self._video_defaults["min_pixels"]) // self._token_side**2)
        self._max_tokens = self._most_tokens(_STILL)

    @property
    def most_image_tokens(self) -> int:
        """Returns the most tokens that an image can have under the engine's settings, in any context."""
        return self._max_tokens

    def largest(self, limits: Limits) -> Media:
        """Returns a blank prepared image with as many tokens as any image or pair of video frames can have.

        It is the largest piece, for the profile run.
        """
        tokens = max(self._max_tokens, self._most_tokens(_PAIR) if limits.max_items["video"] else 0)
        rows, columns = _fullest_grid(min(limits.max_model_len - 1, tokens))
        frame = Image.new("RGB", (columns * self._token_side, rows * self._token_side))
        return self._fill(self._layout_of((rows, columns), _STILL), iter([frame]))

    def request_blocks(self, limits: Limits, largest: Media) -> int:
        """Returns the most encoder-cache blocks that the media of one request can fill.

        The count allows for a partly empty last block in each image and in each pair of frames.
        """
        tokens = limits.max_model_len - 1
        pieces = limits.max_items["image"] + limits.max_items["video"] * cdiv(limits.max_video_frames, 2)
        blocks = cdiv(tokens, self.block_size) + min(pieces, cdiv(tokens, self._min_tokens))
        return min(blocks, pieces * largest.num_blocks)

    def layout(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> Media:
        pairs = cdiv(extent.frames, self._frames_per_patch)
        grid = self._processor_grid(extent, settings)
        if pairs * math.prod(grid) > max_tokens and (least := self._smallest_grid(extent, settings)):
            grid = max(self._shrunk_grid(extent, max(1, max_tokens // pairs)), least, key=math.prod)
        if (tokens := pairs * math.prod(grid)) > max_tokens:
            fix = "lower max_pixels in mm_processor_kwargs"
            size = f"the {_kind_of(extent)} alone makes {tokens} tokens"
            raise prompt_too_long(size, tokens, max_tokens + 1, fix, room=0)
        return self._layout_of(grid, extent)

    def prepare(self, content: Image.Image | Video, settings: Mapping[str, Any], max_tokens: int) -> Media:
        layout = self.layout(extent_of(content), settings, max_tokens)
        return self._fill(layout, content.frames if isinstance(content, Video) else iter([content]))

    def fewest_tokens(self, extent: Extent, settings: Mapping[str, Any]) -> int | None:
        grid = self._smallest_grid(extent, settings)
        return grid and cdiv(extent.frames, self._frames_per_patch) * math.prod(grid)

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        self._settings.merged(settings)

    def video_defaults(self) -> Mapping[str, Any]:
        stored = self._stored_video
        sampling = {name: stored.get(name) or default for name, default in _SAMPLING.items()}
        return sampling | {"nframes": stored.get("num_frames")}

    def frame_indices(
        self, seconds: float, available: int, sampling: FrameSampling, frame_limit: int
    ) -> Sequence[int]:
        """Samples whole pairs of frames, evenly from the first frame to the last, as qwen-vl-utils does.

        If the checkpoint sets `do_sample_frames`, the frames are taken at transformers' fixed strides
        instead. transformers does not sample at all without that setting.
        """
        count = int(min(sampling.wanted(seconds, available), frame_limit))
        count = count - count % self._frames_per_patch or count
        if self._stored_video.get("do_sample_frames"):
            return [index * available // count for index in range(count)]
        return evenly_spaced(seconds, available, sampling, count)

    def frames_within(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> int:
        tokens = math.prod(self._processor_grid(extent, settings))
        if least := self._smallest_grid(extent, settings):
            tokens = min(tokens, max(math.prod(least), _LEGIBLE_PAIR_TOKENS))
        return self._frames_per_patch * max(1, max_tokens // tokens)

    def _processor_grid(self, extent: Extent, settings: Mapping[str, Any]) -> Grid:
        """Returns the rows and columns of tokens that Qwen's processor would give an image or a video frame.

        The context's length plays no part. Size settings that cannot be applied raise `RequestError`.
        """
        width, height = extent[:2]
        merged = self._settings.merged(settings)
        if len(sides := merged.keys() & {"resized_height", "resized_width"}) == 1:
            raise RequestError(
                f"the {_kind_of(extent)} has {min(sides)} alone; give both resized_height and resized_width"
            )
        if sides:
            height = int(merged["resized_height"])
            width = int(merged["resized_width"])
        # Callers of qwen-vl-utils turn resizing off, because that library has resized the media already.
        if merged.get("do_resize") is False:
            if height % self._token_side or width % self._token_side:
                raise RequestError(
                    f"the {_kind_of(extent)}'s sides must be multiples of {self._token_side}; "
                    f"resize the {_kind_of(extent)}, or leave do_resize on"
                )
            return height // self._token_side, width // self._token_side
        extent = extent._replace(width=width, height=height)
        min_pixels, max_pixels = limits = self._limits_for(extent, settings)
        if "total_pixels" in merged:
            share = int(merged["total_pixels"] / cdiv(extent.frames, self._frames_per_patch))
            max_pixels = min(max_pixels, max(self._token_side**2, share))
        grid = self._resized(extent, min(min_pixels, max_pixels), max_pixels)
        if math.prod(grid) > self._max_tokens and limits == self._limits_for(extent, {}):
            # Enlarging to `min_pixels` rounds up, which would pass the largest item that the spec declares.
            grid = self._resized(extent, 0, max_pixels)
        return grid

    def _smallest_grid(self, extent: Extent, settings: Mapping[str, Any]) -> Grid | None:
        """Returns the fewest rows and columns of tokens to which the item may be shrunk to fit the context.

        Returns None if the user chose the item's size, which forbids shrinking.
        """
        if self._user_set_the_size or any(name in settings for name in _EXPLICIT_SIZE_SETTINGS):
            return None
        asked = {**self._engine_settings, **settings}.get("min_pixels", 0)
        if not (least := max(asked, 0 if extent.fps else _LEGIBLE_PIXELS)):
            return 1, 1
        rows, columns = full = self._processor_grid(extent, settings)
        scale = math.sqrt(least / (rows * columns * self._token_side**2))
        return (math.ceil(rows * scale), math.ceil(columns * scale)) if scale < 1 else full

    def _resized(self, extent: Extent, min_pixels: float, max_pixels: float) -> Grid:
        """Returns the grid of an item resized to within the pixel limits.

        Qwen3-VL overrides this for video.
        """
        return self._grid(extent.height, extent.width, min_pixels, max_pixels)

    def _shrunk_grid(self, extent: Extent, max_tokens: int) -> Grid:
        """Returns the item's grid scaled down to at most `max_tokens` tokens.

        A thin strip stays one token across, so its length is capped separately.
        """
        rows, columns = self._grid(extent.height, extent.width, 0, max_tokens * self._token_side**2)
        return min(rows, max_tokens), min(columns, max_tokens)

    def _timing(self, extent: Extent) -> Any:
        """Returns the timing that the prompter needs, which here is the seconds between pairs of frames."""
        return self._frames_per_patch / extent.fps if extent.fps else 0.0

    def _limits_for(self, extent: Extent, settings: Mapping[str, Any]) -> tuple[float, float]:
        """Returns the minimum and maximum pixels of an image, or of each frame of a video."""
        return self._limits(settings, self._video_defaults if extent.fps else {})

    def _limits(self, settings: Mapping[str, Any], defaults: Mapping[str, int]) -> tuple[int, int]:
        """Returns `min_pixels` and `max_pixels`: the user's, else `defaults`, else the image processor's."""
        merged = self._settings.merged(settings)
        given = {*_from_size(self._engine_settings), *_from_size(settings)}
        merged |= {name: pixels for name, pixels in defaults.items() if name not in given}
        return int(min(merged["min_pixels"], merged["max_pixels"])), int(merged["max_pixels"])

    def _grid(self, height: int, width: int, min_pixels: float, max_pixels: float) -> Grid:
        """Returns the grid for an image of this size, rounded as transformers' `smart_resize` rounds.

        transformers refuses a strip thinner than 1 to 200. Such a strip is stretched to that ratio here.
        """
        height = max(height, cdiv(width, _MAX_ASPECT))
        width = max(width, cdiv(height, _MAX_ASPECT))
        side = self._token_side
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
        """Returns the most tokens that an image or a pair of frames can have under the engine's settings.

        Rounding can take a thin image, or a tiny image that is enlarged, past `max_pixels`, so those are
        tried too.
        """
        limits = self._limits_for(kind, {})
        rows, columns = _fullest_grid(max(1, int(limits[1]) // self._token_side**2))
        sizes = [(rows * self._token_side, columns * self._token_side), (2**16, _MAX_ASPECT * 2**16)]
        sizes += ((height, width) for height in range(1, 5) for width in range(1, _MAX_ASPECT * height + 1))
        return max(math.prod(self._grid(*size, *limits)) for size in sizes)

    def _window_order(self, grid: Grid) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the order that sorts a grid's tokens by attention window, and their labels in that order.

        A token's label is its window's number, its row and its column.
        """
        rows, columns = np.indices(grid).reshape(2, -1)
        # Windows count from 1, because 0 marks padding.
        windows = 1 + rows // self._window * grid[1] + columns // self._window
        order = np.argsort(windows, kind="stable")
        return order, np.stack((windows, rows, columns), 1)[order]

    def _layout_of(self, grid: Grid, extent: Extent) -> Media:
        """Returns the `Media` for an item with this grid, with blank tiles."""
        pairs = cdiv(extent.frames, self._frames_per_patch)
        order, labels = self._window_order(grid)
        labels = self._in_tiles(labels)
        tiles = blank_tiles(
            len(labels), self.block_size, self._merge**2, 3, self._frames_per_patch * self._patch**2
        )
        slots = np.arange(pairs)[:, None] * len(labels) * self.block_size + np.argsort(order)
        pieces = (MediaPiece(tiles, grid, labels),) * pairs
        return Media(
            pieces,
            _kind_of(extent),
            slots.flatten().tolist(),
            (pairs, *grid, self._timing(extent)),
            seen=(grid[1] * self._token_side, grid[0] * self._token_side, extent.frames),
        )

    def _fill(self, layout: Media, frames: Iterator[Image.Image]) -> Media:
        """Resizes the frames and fills the layout's tiles with their patches.

        An unpaired frame is repeated.
        """
        _, rows, columns, _ = layout.grid
        order, _ = self._window_order((rows, columns))
        size = (columns * self._token_side, rows * self._token_side)
        resized = (np.asarray(frame.resize(size, Image.Resampling.BICUBIC)) for frame in frames)
        pieces = []
        while pair := list(islice(resized, self._frames_per_patch)):
            pixels = np.stack(pair + pair[-1:] * (self._frames_per_patch - len(pair)))
            pixels = pixels.reshape(
                self._frames_per_patch, rows, self._merge, self._patch, columns, self._merge, self._patch, 3
            )
            # Each token gets its patches, and each patch is laid out as channel, time, y, x.
            tokens = pixels.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(len(order), self._merge**2, 3, -1)
            pieces.append(self._in_tiles(tokens[order]))
        return layout.with_tiles(pieces)

    def _in_tiles(self, tokens: NDArray[Any]) -> NDArray[Any]:
        """Pads per-token data with zeros to whole tiles, and returns it as [tiles, block size, ...]."""
        padding = np.zeros((-len(tokens) % self.block_size, *tokens.shape[1:]), tokens.dtype)
        return np.concatenate((tokens, padding)).reshape(-1, self.block_size, *tokens.shape[1:])


def _fullest_grid(tokens: int) -> Grid:
    """Returns the grid with the most tokens, up to `tokens`, among those with an allowed aspect ratio."""
    grids = ((rows, min(tokens // rows, _MAX_ASPECT * rows)) for rows in range(math.isqrt(tokens), 0, -1))
    return max(grids, key=math.prod)
