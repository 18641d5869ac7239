"""Unlike in Qwen2.5-VL, a video has one budget of pixels, and its time is written as text."""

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

_VIDEO_SIZE = {"shortest_edge": 4096, "longest_edge": 25_165_824}  # pixels in all its frames, as published
_WRAPPED = "<|vision_start|><|video_pad|><|vision_end|>"


class Qwen3VlPixels(QwenPixels):
    def __init__(self, checkpoint: Checkpoint, vision: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, vision, settings)
        self._min_tokens = 1

    def frame_indices(
        self, seconds: float, available: int, sampling: FrameSampling, frame_limit: int
    ) -> Sequence[int]:
        """An odd count stays, and its last frame is repeated."""
        return evenly_spaced(seconds, available, sampling, frame_limit)

    def _timing(self, extent: Extent) -> tuple[float, ...]:
        """The middle of each step's frames."""
        times = extent.frame_times
        starts = range(0, len(times), self._depth)
        return tuple((times[start] + times[start : start + self._depth][-1]) / 2 for start in starts)

    def _limits_for(self, extent: Extent, settings: Mapping[str, Any]) -> tuple[float, float]:
        """A video's `size` counts the pixels of all its frames.

        `min_pixels` and `max_pixels` bound each frame.
        """
        if not extent.fps:
            return self._limits(settings, {})
        self._settings.merged(settings)
        stored = self._stored_video
        size = _VIDEO_SIZE | (stored.get("size") or {})
        size |= {**self._engine_settings.get("size", {}), **settings.get("size", {})}
        total = size["longest_edge"]
        if stored.get("cap_pixels_per_frame"):
            each = min(stored.get("max_video_tokens", 768) * self._side**2, total // extent.frames)
            total = max(each, int(size["shortest_edge"] * 1.05)) * extent.frames
        frames = cdiv(extent.frames, self._depth) * self._depth
        given = {**self._engine_settings, **settings}
        return (
            given.get("min_pixels", size["shortest_edge"] / frames),
            min(given.get("max_pixels", math.inf), total / frames),
        )

    def _resized(self, extent: Extent, min_pixels: float, max_pixels: float) -> Grid:
        """The video processor first enlarges a frame that is less than a token across."""
        scale = max(1, self._side / min(extent[:2])) if extent.fps else 1
        return self._grid(int(extent.height * scale), int(extent.width * scale), min_pixels, max_pixels)


class Qwen3VlPrompter(MRopePrompter):
    """Each step of a video is a timestamp, and then a picture with markers of its own."""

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
        stamps = [f"{'<' if step else ''}{time:.1f} seconds>" for step, time in enumerate(times)]
        return [token for stamp in stamps for token in (*self.tokenizer.encode(stamp), *picture)]

    def with_items(self, token_ids: Sequence[int], items: Items) -> list[int | Media]:
        """A prompt that was given as ids still has the template's markers around each video."""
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
