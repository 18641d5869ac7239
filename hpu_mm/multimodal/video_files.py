"""This module samples a video file by decoding the frames that a player shows at the chosen moments."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.media import Extent, FrameSampling, Video
from hpu_mm.multimodal.colour import frame_as_srgb
from hpu_mm.multimodal.containers import (
    JUMP_SECONDS,
    MAX_FRAME_PIXELS,
    frames_of,
    may_restart_its_clock,
    open_stream,
    packets,
)
from hpu_mm.multimodal.opened import DecodableMedia
from hpu_mm.multimodal.pixels import as_rgb
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.multimodal.sources import FileContent, file_digest

# A function of this type, such as `MediaInput.frame_indices`, chooses the frames to sample from a file.
FrameIndices = Callable[[float, int, FrameSampling, int], Sequence[int]]

# A stream's resolution may grow midway, as in recorded calls, up to this many pixels or to twice its first.
_GROWN_PIXELS = 4096 * 2304
_MAX_DECODED_PIXELS = 2**37  # This allows over 18 minutes of 1080p at 60 frames a second.
_MAX_STRETCH = 4  # A more extreme pixel aspect ratio is ignored.
_DECODER_THREADS = 4
_FRAMES_HELD = 6  # This estimates the memory of a decoder's reference frames, in decoded images.
_PIXELS_PER_WORK = 8  # A frame that is not sampled decodes this many times faster than an image.


class _Timeline(NamedTuple):
    """A timeline holds the time at which each frame appears and at which the video ends, in ticks."""

    starts: NDArray[np.int64]
    end: int
    tick: Fraction  # This is the length of one tick in seconds.
    by_index: bool  # This is true if the file's timestamps are unusable, so a frame's time is its index.

    @classmethod
    def read(cls, stream: Any) -> "_Timeline":
        """Builds the timeline from a stream's packets, without decoding them.

        Many headers give no duration or frame count, or a wrong one, and reading the packets is cheap.
        """
        # Players skip the frames that an MP4 edit list marks for discarding.
        listed = [(p.pts, p.duration, p.size, p.dts) for p in packets(stream) if not p.is_discard]
        shown = [(pts, duration) for pts, duration, size, _ in listed if size]
        if not shown:
            raise _no_frames()
        durations = dict(shown)
        jumps = _clock_jumps(stream, [dts for *_, dts in listed if dts is not None])
        if None in durations or len(durations) < max(2, len(shown) // 2) or jumps:
            rate = stream.average_rate or stream.guessed_rate or 25
            return cls(np.arange(len(shown)), len(shown), 1 / Fraction(rate), by_index=True)
        starts = np.unique(list(durations))
        end = starts[-1] + (durations[starts[-1]] or starts[-1] - starts[-2])
        repeats = (pts + (duration or 0) for pts, duration, size, _ in listed if not size and pts is not None)
        end = max(end, max(repeats, default=end))
        if "mov" in stream.container.format.name and stream.duration:  # The edit list gives the true end.
            end = max(starts[-1] + 1, starts[0] + stream.duration)
        return cls(starts, int(end), stream.time_base, by_index=False)

    @property
    def seconds(self) -> float:
        return float((self.end - int(self.starts[0])) * self.tick)

    @property
    def shortest_frame(self) -> int:
        return int(np.diff(self.starts, append=self.end).min())

    @property
    def max_samples(self) -> int:
        """Returns into how many equal intervals the video is divided, so that each can be sampled once.

        At a constant rate, that is the frame count. At a variable rate, an interval is as long as the
        shortest frame, so a long frame may be sampled repeatedly.
        """
        typical = np.diff(self.starts, append=self.end).mean()
        is_steady = typical - self.shortest_frame <= 1
        return len(self.starts) if is_steady else (self.end - int(self.starts[0])) // self.shortest_frame

    def starts_at(self, indices: Sequence[int]) -> list[int]:
        """Returns the start time, in ticks, of the frame on screen in the middle of each listed interval.

        `indices` count among the `max_samples` equal intervals of the video.
        """
        part = (self.end - int(self.starts[0])) / self.max_samples
        moments = self.starts[0] + (np.asarray(indices) + 0.5) * part
        return self.starts[np.searchsorted(self.starts, moments, side="right") - 1].tolist()


def _clock_jumps(stream: Any, decoding_times: list[int]) -> bool:
    """Returns whether a stream's timestamps are discontinuous, as where recordings were joined."""
    if not may_restart_its_clock(stream):
        return False
    steps = np.diff(decoding_times) * float(stream.time_base)
    return bool(((steps > JUMP_SECONDS) | (steps <= 0)).any())


class VideoFile(DecodableMedia):
    """A video file is an opened video whose frames have been chosen from its timestamps, but not decoded."""

    kind = "video"
    is_resampled = True

    def __init__(
        self, file: FileContent, sampling: FrameSampling, frame_indices: FrameIndices, config: EngineConfig
    ) -> None:
        self._file = file
        with open_stream(file, "video") as stream:
            self._timeline = timeline = _Timeline.read(stream)
            width = stream.width
            height = stream.height
            stretch = stream.sample_aspect_ratio or 1
        self._pixels = width * height
        self.num_stored_frames = frames = len(timeline.starts)
        max_pixels = min(config.max_image_pixels, MAX_FRAME_PIXELS)
        if not 0 < self._pixels <= max_pixels:
            raise RequestError(
                f"the video's frames must have from 1 to {max_pixels:,} pixels; resize the video"
            )
        if self._pixels * frames > _MAX_DECODED_PIXELS:
            raise RequestError(
                f"the video's {frames:,} frames of {width} x {height} are too much to decode; "
                "cut or resize the video"
            )
        if 1 / _MAX_STRETCH <= stretch <= _MAX_STRETCH:  # The stored pixels may not be square.
            width = max(1, round(width * stretch))
        self._frame_indices = partial(frame_indices, timeline.seconds, timeline.max_samples, sampling)
        self.extent = Extent(width, height, duration=timeline.seconds)
        self.min_frames = 1  # This keeps a frame count that the user asked for, even in a short context.
        self._sample(config.max_video_frames)
        self.cost = JobCost(_FRAMES_HELD * self._pixels, self._pixels * frames // _PIXELS_PER_WORK)

    def limit_frames(self, frames: int) -> None:
        """Lowers the number of sampled frames, but not below `min_frames`. They still span the whole file."""
        if (frames := max(frames, self.min_frames)) < self.extent.frames:
            self._sample(frames)

    def _sample(self, most: int) -> None:
        """Chooses at most `most` frames, and records their number and times in `extent`."""
        timeline = self._timeline
        self._starts = timeline.starts_at(self._frame_indices(most))
        times = tuple(float((start - int(timeline.starts[0])) * timeline.tick) for start in self._starts)
        self.extent = self.extent._replace(frames=len(times), fps=len(times) / timeline.seconds, times=times)

    def identity(self) -> Iterator[bytes]:
        yield file_digest(self._file)

    def decode(self) -> Video:
        """Starts decoding the sampled frames. The first is decoded at once, to learn the rotated size."""
        frames = self._sampled()
        first = next(frames)
        return Video(self.extent._replace(width=first.width, height=first.height), chain([first], frames))

    def _sampled(self) -> Iterator[Image.Image]:
        """Yields the picture that is on screen at each sampled time, even if a damaged frame is missing."""
        wanted = Counter(self._starts)
        pending = sorted(wanted, reverse=True)
        on_screen = None
        for start, frame in chain(self._decoded(), [(np.inf, None)]):
            while pending and pending[-1] < start:
                if (shown := on_screen or frame) is None:
                    raise _no_frames()
                yield from [self._picture(shown)] * wanted[pending.pop()]
            if not pending:
                return
            on_screen = frame

    def _decoded(self) -> Iterator[tuple[float, av.VideoFrame]]:
        """Yields every decodable frame with its start time in ticks."""
        # The pixels are counted again here, because the check at opening cannot see hidden frames or a
        # resolution that grows.
        budget = 2 * _MAX_DECODED_PIXELS
        with open_stream(self._file, "video") as stream:
            stream.thread_type = "AUTO"
            stream.thread_count = _DECODER_THREADS
            stream.codec_context.options = {"max_pixels": str(max(2 * self._pixels, _GROWN_PIXELS))}
            index = 0
            for packet in chain(packets(stream), [None]):
                if (budget := budget - stream.width * stream.height) < 0:
                    raise RequestError("the video is too much to decode; cut or resize it")
                for frame in frames_of(packet, stream):
                    by_index = self._timeline.by_index or frame.pts is None
                    starts = self._timeline.starts
                    yield starts[min(index, len(starts) - 1)] if by_index else frame.pts, frame
                    index += 1

    def _picture(self, frame: av.VideoFrame) -> Image.Image:
        """Converts a frame to sRGB, and rotates or mirrors it as its display matrix says."""
        width, height = self.extent[:2]
        if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
            picture = as_rgb(Image.fromarray(frame.to_ndarray(width=width, height=height, format="rgba")))
        else:
            picture = frame_as_srgb(frame, width, height)
        if (display := frame.side_data.get("DISPLAYMATRIX")) is None:
            return picture
        a, b, _, c, d = np.frombuffer(bytes(display), np.int32)[:5].tolist()
        if a * d < b * c:  # A negative determinant means that the picture is mirrored.
            picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return picture.rotate(-round(math.degrees(math.atan2(b, a))), expand=True)


def _no_frames() -> RequestError:
    return RequestError("the video has no frames; send a complete video file")
