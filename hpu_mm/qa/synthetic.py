"""This module makes seeded text and media for QA and benchmarks, which are the same on every machine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from hpu_mm.media import SAMPLE_RATE

Chat = list[dict[str, Any]]

_TEXT = "describe the picture and say what is in each of them compare two colours shapes left right first"
_WORDS = _TEXT.split()


def words(rng: np.random.Generator, count: int) -> str:
    """Returns `count` random words from a small fixed vocabulary."""
    return " ".join(_WORDS[index] for index in rng.integers(len(_WORDS), size=count))


def picture(rng: np.random.Generator, size: Sequence[int]) -> Image.Image:
    """Returns an image of 6 x 6 random colour patches, which stay distinct under any resizing."""
    patches = rng.integers(0, 256, (6, 6, 3), np.uint8)
    columns, rows = (np.arange(side) * 6 // side for side in size)
    return Image.fromarray(patches[:, columns][rows])


def image_part(rng: np.random.Generator, size: Sequence[int]) -> dict[str, Any]:
    return {"type": "image_pil", "image_pil": picture(rng, size)}


def video_part(rng: np.random.Generator, size: Sequence[int], frames: int) -> dict[str, Any]:
    return {"type": "video", "video": [picture(rng, size) for _ in range(frames)]}


def audio_part(rng: np.random.Generator, seconds: float) -> dict[str, Any]:
    """Returns an audio content part: a square wave whose pitch changes ten times a second."""
    periods = rng.integers(4, 120, round(10 * seconds)).repeat(SAMPLE_RATE // 10)
    samples = np.where(np.arange(len(periods)) % periods < periods // 2, 0.25, -0.25)
    return {"type": "audio", "audio": (samples.astype(np.float32), SAMPLE_RATE)}


def user(*parts: str | dict[str, Any]) -> Chat:
    """Returns a chat of one user message with these content parts. A string becomes a text part."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]
