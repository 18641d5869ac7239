"""Decoded video and audio, as the families get them. An image is a PIL image."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

SAMPLE_RATE = 16_000


class Video(NamedTuple):
    frames: list[Image]  # RGB, all of one size
    fps: float
    sampled: bool = False  # we chose the frames, so we may also choose their resolution


class Audio(NamedTuple):
    samples: NDArray[np.float32]  # mono, at SAMPLE_RATE
    start: float = 0.0  # seconds into the recording

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE
