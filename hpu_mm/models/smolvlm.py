"""This module implements SmolVLM2, which is Idefics3's network with video input.

The prompt for a video has an introductory sentence, and then a timestamp and one tile for each frame.
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from PIL import Image

from hpu_mm.config import Limits
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import VIDEO_RULES, ProcessorSettings, read_preprocessor, read_video_preprocessor
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import (
    TILES_AT_ONCE,
    Extent,
    FrameSampling,
    Media,
    MediaPiece,
    Video,
    blank_tiles,
    independent_pieces,
)
from hpu_mm.models.idefics3 import Idefics3, Idefics3Images, Idefics3Prompter
from hpu_mm.models.prompts import STAND_IN, Prompter
from hpu_mm.models.protocol import MediaInput

_ONE_TILE = {"do_image_splitting": False}
_SKIPPED_SECONDS = 1  # The processor skips this many seconds at each end of a long video file.

_BELOW_TWENTY = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten",
    "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
)  # fmt: skip
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_SCALES = ((10**9, "billion"), (10**6, "million"), (1000, "thousand"), (100, "hundred"))


def number_in_words(number: int) -> str:
    """Spells a whole number below 10**12 in English, as SmolVLM2's processor spells a video's frame count."""
    if number < 20:
        return _BELOW_TWENTY[number]
    if number < 100:
        tens, ones = divmod(number, 10)
        return _TENS[tens - 2] + (f"-{_BELOW_TWENTY[ones]}" if ones else "")
    scale, name = next(pair for pair in _SCALES if number >= pair[0])
    count, rest = divmod(number, scale)
    words = f"{number_in_words(count)} {name}"
    return words + (" and " if rest < 100 else ", ") + number_in_words(rest) if rest else words


class SmolVlmVideos(MediaInput):
    """The SmolVLM2 video preprocessor samples frames, and resizes each frame to a single image tile."""

    def __init__(self, checkpoint: Checkpoint, images: Idefics3Images) -> None:
        self._images = images
        stored = read_video_preprocessor(checkpoint) or read_preprocessor(checkpoint)
        self._stored = stored.get("video_sampling") or stored

    def video_defaults(self) -> Mapping[str, Any]:
        stored = self._stored
        max_frames = stored.get("max_frames") or stored.get("num_frames") or 64
        return {"fps": stored.get("fps") or 1, "min_frames": 1, "max_frames": max_frames}

    def frame_indices(
        self, seconds: float, available: int, sampling: FrameSampling, frame_limit: int
    ) -> Sequence[int]:
        wanted = sampling.nframes or max(sampling.min_frames, round(seconds * sampling.fps))
        first, last = 0, available - 1
        # transformers' processor uses this same test for a long file.
        if seconds - 2 * _SKIPPED_SECONDS > sampling.max_frames * sampling.fps:
            skipped = _SKIPPED_SECONDS * available / seconds
            first, last = int(skipped + 1e-6), min(last, int(available - skipped + 1e-6))
        count = min(wanted, sampling.max_frames, frame_limit)
        return np.unique(np.linspace(first, last, count, dtype=int)).tolist()

    def frames_within(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> int:
        return max(1, max_tokens // self._images.tokens_per_tile)

    def layout(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> Media:
        still = self._images.layout(extent, {**settings, **_ONE_TILE}, max_tokens)
        (tile,) = still.pieces
        tiles = blank_tiles(extent.frames, *tile.tiles.shape[1:])
        duration = extent.duration or extent.frames / (extent.fps or 1)
        return Media(
            pieces=tuple(map(MediaPiece, independent_pieces(tiles))),
            kind="video",
            slots=range(extent.frames * self._images.tokens_per_tile),
            # The prompt gives the duration and the frames' times in whole seconds.
            grid=(int(duration), *map(int, extent.frame_times)),
            seen=(*still.seen[:2], extent.frames),
        )

    def prepare(self, content: Video, settings: Mapping[str, Any], max_tokens: int) -> Media:
        stills = (
            self._images.prepare(frame, {**settings, **_ONE_TILE}, max_tokens) for frame in content.frames
        )
        tiles = np.concatenate([still.pieces[0].tiles for still in stills])
        return self.layout(content.extent, settings, max_tokens).with_tiles(independent_pieces(tiles))


class SmolVlmPrompter(Idefics3Prompter):
    """The SmolVLM2 prompter writes a video as an introduction, then a timestamp and a tile per frame."""

    edges = {"video": ("You", "\n\n")}

    def slot_token(self, kind: str) -> int:
        return self.placeholders["image"]

    def expand_placeholder(self, item: Media) -> list[int]:
        if item.kind == "image":
            return super().expand_placeholder(item)
        duration, *times = item.grid
        text = (
            f" are provided the following series of {number_in_words(len(times))} frames "
            f"from a {timedelta(seconds=duration)} [H:MM:SS] video.\n"
        )
        tile = self.overview(len(item.slots) // len(times))
        text += "".join(f"\nFrame from {time // 60:02}:{time % 60:02}:{tile}" for time in times)
        return self.tokenizer.encode(text)


class SmolVlm(Idefics3):
    """This family loads SmolVLM2 checkpoints, which take images and video."""

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        sampling = {name: value for name, value in processor_settings.items() if name in VIDEO_RULES}
        ProcessorSettings(VIDEO_RULES, sampling, {})  # The constructor raises if a value is invalid.
        super().__init__(
            checkpoint, {name: processor_settings[name] for name in processor_settings.keys() - sampling}
        )
        self.inputs = {"image": self._images, "video": SmolVlmVideos(checkpoint, self._images)}

    def largest(self, limits: Limits) -> Media:
        """Returns the largest image, or a few video frames if those make a larger encoder call.

        The frames are larger when image splitting is off, because an image is then a single tile.
        """
        image = super().largest(limits)
        frame = Image.new("RGB", (64, 64))
        video = Video(Extent(*frame.size, TILES_AT_ONCE, 1), iter([frame] * TILES_AT_ONCE))
        if image.num_blocks >= TILES_AT_ONCE or not limits.max_items["video"]:
            return image
        return self.inputs["video"].prepare(video, {}, limits.max_model_len)

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        placeholders = {"video": STAND_IN, "image": self._config.image_token_id}
        return SmolVlmPrompter(tokenizer, placeholders, {"video": "<video>"})
