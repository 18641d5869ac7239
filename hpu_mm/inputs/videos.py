"""A video, from its frames or from a file."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image

from hpu_mm.checks import brief, is_integer, is_number
from hpu_mm.config import EngineConfig
from hpu_mm.contents import Video
from hpu_mm.errors import RequestError
from hpu_mm.inputs.containers import open_stream
from hpu_mm.inputs.fetch import file_content
from hpu_mm.inputs.images import load_image

DEFAULT_FPS = 2.0
DEFAULT_SAMPLED_FRAMES = 32
_MOST_DECODED_PIXELS = 2**37  # over 18 minutes of 1080p at 60 frames a second


def load_video(source: Any, config: EngineConfig, settings: Mapping[str, Any]) -> Video:
    """`source` is frames or a file, alone or as (source, {"fps": ...}). A file is sampled at that rate."""
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Mapping):
        source, settings = source[0], {**settings, **source[1]}
    fps, most = settings.get("fps", DEFAULT_FPS), settings.get("max_frames", DEFAULT_SAMPLED_FRAMES)
    if not (is_number(fps) and 1e-3 <= fps <= 1e3):
        raise RequestError(f"fps must be a number from 0.001 to 1000, not {brief(fps)}")
    if not (is_integer(most) and most > 0):
        raise RequestError(f"max_frames must be a positive integer, not {brief(most)}")
    if (content := file_content(source, config)) is not None:
        return _sample(content, fps, min(most, config.max_video_frames), config.max_image_pixels)
    if (
        not isinstance(source, list | tuple | np.ndarray)
        or getattr(source, "ndim", 4) != 4
        or not len(source)
    ):
        raise RequestError("it must be a file, a list of frames, or an array of [frames, height, width, 3]")
    if len(source) > config.max_video_frames:
        raise RequestError(
            f"it has {len(source)} frames, and the limit is {config.max_video_frames}; "
            "send fewer, or raise max_video_frames"
        )
    frames: list[Image] = []
    for frame in source:
        frames.append(load_image(frame, config))
        if frames[-1].size != frames[0].size:
            raise RequestError(f"frame {len(frames) - 1} differs in size from the first; resize them alike")
        if len(source) * math.prod(frames[0].size) > 4 * config.max_image_pixels:
            raise RequestError(
                "its frames have over four times max_image_pixels in all; send fewer or smaller ones"
            )
    return Video(frames, float(fps))


def _sample(content: bytes, fps: float, most: int, most_pixels: int) -> Video:
    """Evenly spaced frames, from the first to the last."""
    with open_stream(content, "video") as stream:
        # Many files state no duration or frame count, or a wrong one. Reading the packets is cheap.
        times = [packet.pts for packet in stream.container.demux(stream) if packet.size]
        known, pixels = [time for time in times if time is not None], stream.width * stream.height
        if pixels > most_pixels or pixels * len(times) > _MOST_DECODED_PIXELS:
            raise RequestError(
                f"its {len(times):,} frames of {stream.width} x {stream.height} are too much to decode; "
                "cut or resize it"
            )
        seconds = len(times) / float(stream.average_rate or 25)
        if len(set(known)) > 1:
            seconds = float((max(known) - min(known)) * stream.time_base) * len(known) / (len(known) - 1)
    count = min(max(2, round(seconds * fps)), most, len(times))
    wanted, frames = set(np.linspace(0, len(times) - 1, count).round().tolist()), []
    with open_stream(content, "video") as stream:
        stream.thread_type = "AUTO"
        shrink = min(1, math.sqrt(most_pixels / max(1, count * pixels)))
        size = {"width": max(1, int(stream.width * shrink)), "height": max(1, int(stream.height * shrink))}
        for index, frame in enumerate(stream.container.decode(stream)):
            if index in wanted:
                frames.append(frame.to_image(**size).rotate(frame.rotation, expand=True))
    if not frames:
        raise RequestError("it has no frames; send a complete video file")
    return Video(frames, count / seconds, sampled=True)
