"""These helpers load media for a script's prompts exactly as the engine would, under vLLM's names.

They open any path and download from any address, so they must not be given untrusted URLs.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from hpu_mm.config import EngineConfig
from hpu_mm.config.setting_types import video_sampling
from hpu_mm.errors import RequestError
from hpu_mm.media import EVEN_SAMPLING, SAMPLE_RATE
from hpu_mm.multimodal.audio import Recording
from hpu_mm.multimodal.download import download
from hpu_mm.multimodal.images import OpenedImage
from hpu_mm.multimodal.pixels import encode_image_url
from hpu_mm.multimodal.sources import Origin, is_remote
from hpu_mm.multimodal.videos import open_video
from hpu_mm.utils.concurrency import BackgroundLoop

__all__ = ["encode_image_url", "fetch_audio", "fetch_image", "fetch_video"]

_CONFIG = EngineConfig(model="-", allowed_local_media_path="/")


def fetch_image(image_url: Any) -> Image:
    """Returns the image at a URL or a path, or in a file's bytes, as an upright RGB picture."""
    return OpenedImage(_source(image_url), _CONFIG).decode()


def fetch_video(
    video_url: Any, video_io_kwargs: Mapping[str, Any] | None = None
) -> tuple[NDArray[np.uint8], dict[str, Any]]:
    """Returns a video's sampled frames as an array of [frames, height, width, 3], and vLLM's metadata.

    The metadata gives the frames' positions in the file. `num_frames` in `video_io_kwargs` is 32 by default.
    """
    sampling = video_sampling(
        {"video": {"num_frames": EVEN_SAMPLING.max_frames, **(video_io_kwargs or {})}}, RequestError
    )
    video = open_video(_source(video_url), {}, sampling, _CONFIG)
    extent = video.extent
    total = video.num_stored_frames
    duration = extent.duration or total / (extent.fps or 1)
    fps = total / duration
    metadata = {
        "fps": fps,
        "duration": duration,
        "total_num_frames": total,
        "frames_indices": [round(time * fps) for time in extent.frame_times],
        "do_sample_frames": False,
    }
    return np.stack(list(map(np.asarray, video.decode().frames))), metadata


def fetch_audio(audio_url: Any) -> tuple[NDArray[np.float32], int]:
    """Returns a recording's mono samples and their sample rate, which is always 16,000."""
    windows = Recording(_source(audio_url), _CONFIG).windows(60 * SAMPLE_RATE)
    return np.concatenate([window.samples for window in windows]), SAMPLE_RATE


def _source(given: Any) -> Any:
    """Returns the content of an http: or https: URL, or any other source in the form that decoders take."""
    source = Origin.CALLER.typed(given)
    if not is_remote(source):
        return source
    with BackgroundLoop() as background:  # The caller's thread may already run an event loop.
        return background.start(download(source, _CONFIG, lambda size: None)).result()
