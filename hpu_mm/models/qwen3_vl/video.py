"""This module holds Qwen3-VL's preprocessor and prompter, which treat video unlike Qwen2.5-VL's.

All frames of a video share one budget of pixels, and the frames' times are written into the prompt as text.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import Extent, FrameSampling, Media, evenly_spaced
from hpu_mm.models.prompts import Items
from hpu_mm.models.qwen2_5_vl.pixels import Grid, QwenPixels
from hpu_mm.models.qwen2_5_vl.positions import MRopePrompter
from hpu_mm.request import MediaSpan
from hpu_mm.utils.numbers import cdiv

# These are the published limits on the pixels of all of a video's frames together.
_VIDEO_SIZE = {"shortest_edge": 4096, "longest_edge": 25_165_824}
_WRAPPED = "<|vision_start|><|video_pad|><|vision_end|>"


class Qwen3VlPixels(QwenPixels):
    """The Qwen3-VL preprocessor is Qwen2.5-VL's, but with one pixel budget for a whole video."""

    def __init__(self, checkpoint: Checkpoint, vision: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, vision, settings)
        self._min_tokens = 1

    def frame_indices(
        self, seconds: float, available: int, sampling: FrameSampling, frame_limit: int
    ) -> Sequence[int]:
        """Samples frames evenly.

        An odd count is kept, and its last frame is later repeated to make a pair.
        """
        return evenly_spaced(seconds, available, sampling, frame_limit)

    def _timing(self, extent: Extent) -> tuple[float, ...]:
        """Returns a timestamp in seconds for each pair of frames: the midpoint of the two frames' times."""
        times = extent.frame_times
        starts = range(0, len(times), self._frames_per_patch)
        return tuple(
            (times[start] + times[start : start + self._frames_per_patch][-1]) / 2 for start in starts
        )

    def _limits_for(self, extent: Extent, settings: Mapping[str, Any]) -> tuple[float, float]:
        """Returns the minimum and maximum pixels of an image, or of each frame of a video.

        For a video, the `size` setting counts the pixels of all frames together, while `min_pixels` and
        `max_pixels` bound each frame.
        """
        if not extent.fps:
            return self._limits(settings, {})
        self._settings.merged(settings)
        stored = self._stored_video
        size = _VIDEO_SIZE | (stored.get("size") or {})
        size |= {**self._engine_settings.get("size", {}), **settings.get("size", {})}
        total = size["longest_edge"]
        if stored.get("cap_pixels_per_frame"):
            each = min(stored.get("max_video_tokens", 768) * self._token_side**2, total // extent.frames)
            total = max(each, int(size["shortest_edge"] * 1.05)) * extent.frames
        frames = cdiv(extent.frames, self._frames_per_patch) * self._frames_per_patch
        given = {**self._engine_settings, **settings}
        return (
            given.get("min_pixels", size["shortest_edge"] / frames),
            min(given.get("max_pixels", math.inf), total / frames),
        )

    def _resized(self, extent: Extent, min_pixels: float, max_pixels: float) -> Grid:
        """Returns the rows and columns of tokens of an image or a frame, resized to within the pixel limits.

        Like transformers, this first enlarges a frame that is under one token across.
        """
        scale = max(1, self._token_side / min(extent[:2])) if extent.fps else 1
        return self._grid(int(extent.height * scale), int(extent.width * scale), min_pixels, max_pixels)


class Qwen3VlPrompter(MRopePrompter):
    """The Qwen3-VL prompter writes a pair of frames as a timestamp and then tokens in vision markers."""

    edges = {"video": ("<", "")}

    def __init__(self, tokenizer: Tokenizer, config: Any) -> None:
        super().__init__(tokenizer, config)
        self._markers: tuple[int, int] = (config.vision_start_token_id, config.vision_end_token_id)

    def encode(self, text: str, add_start: bool) -> list[int]:
        return super().encode(text.replace(_WRAPPED, "<|video_pad|>"), add_start)

    def expand_placeholder(self, item: Media) -> list[int]:
        if item.kind == "image":
            return super().expand_placeholder(item)
        _, rows, columns, times = item.grid
        picture = [self._markers[0], *[self.placeholders["video"]] * (rows * columns), self._markers[1]]
        stamps = [f"{'<' if pair else ''}{time:.1f} seconds>" for pair, time in enumerate(times)]
        return [token for stamp in stamps for token in (*self.tokenizer.encode(stamp), *picture)]

    def with_items(self, token_ids: Sequence[int], items: Items) -> list[int | Media]:
        """Replaces placeholders by their items, and removes the vision markers around each video.

        `encode` removes those markers from text, but a prompt that was given as token ids still has them.
        """
        entries = super().with_items(token_ids, items)
        videos = [i for i, entry in enumerate(entries) if isinstance(entry, Media) and entry.kind == "video"]
        for index in reversed(videos):
            if tuple(entries[index - 1 : index + 2 : 2]) == self._markers:
                entries[index - 1 : index + 2] = [*self.tokenizer.encode("<"), entries[index]]
        return entries

    def grids(self, span: MediaSpan) -> Iterator[tuple[int, NDArray[np.int64]]]:
        _, rows, columns, _ = span.media.grid
        grid = np.indices((1, rows, columns)).reshape(3, -1)
        return ((start, grid) for start in span.positions[:: rows * columns])
