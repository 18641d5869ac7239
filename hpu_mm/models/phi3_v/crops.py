"""The HD transform: an image as a grid of crops, and a global view.

A crop's page holds its 12 x 12 tokens and the two separators. The order in which the prompt reads them,
line by line across the crops, is only a list of slots.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from hpu_mm.checkpoint import Checkpoint
from hpu_mm.checks import is_integer
from hpu_mm.layers.vision import PixelScale
from hpu_mm.models.borrowed import Rules, Settings, read_preprocessor
from hpu_mm.request import Media, independent_pieces

CROP, LINE = 336, 12
CROP_TOKENS = LINE * LINE
PAGE_SIZE = CROP_TOKENS + 2
_LINE_END, _VIEW_START = CROP_TOKENS, CROP_TOKENS + 1
_RULES: Rules = {"num_crops": (lambda count: is_integer(count) and 1 <= count <= 64, "from 1 to 64")}


class PhiCrops:
    def __init__(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        stored = read_preprocessor(checkpoint)
        self._settings = Settings(_RULES, settings, {"num_crops": stored.get("num_crops", 1)})
        self.scale = PixelScale.of(stored)

    def largest(self) -> Media:
        """Every line ends in a separator, so one column of crops has the most tokens."""
        crops = self._settings.merged({})["num_crops"]
        return self.prepare(Image.new("RGB", (CROP, CROP * crops)), b"largest", {}, 0)

    def prepare(
        self, content: Image.Image, key: bytes, settings: Mapping[str, Any], most_tokens: int
    ) -> Media:
        canvas = _canvas(content, self._settings.merged(settings)["num_crops"])
        # In floats, since the view is not rounded to bytes.
        pixels = torch.from_numpy(np.array(canvas)).permute(2, 0, 1).float()
        rows, columns = canvas.height // CROP, canvas.width // CROP
        crops = pixels.reshape(3, rows, CROP, columns, CROP).permute(1, 3, 0, 2, 4).flatten(0, 1)
        view = torch.nn.functional.interpolate(pixels[None], (CROP, CROP), mode="bicubic")
        slots = [*_lines(0, rows, columns), _VIEW_START, *_lines(rows * columns, 1, 1)]
        return Media(key, independent_pieces(torch.cat((crops, view)).numpy()), slots=slots)


def _canvas(image: Image.Image, most_crops: int) -> Image.Image:
    """The long side fills whole crops. The short one is centred on white."""
    if image.width < image.height:
        flip = Image.Transpose.TRANSPOSE
        return _canvas(image.transpose(flip), most_crops).transpose(flip)
    ratio = image.width / image.height
    width = CROP * max(n for n in range(1, most_crops + 1) if n * math.ceil(n / ratio) <= most_crops)
    height = max(1, int(width / ratio))
    canvas = Image.new("RGB", (width, height + -height % CROP), "white")
    canvas.paste(image.resize((width, height), Image.Resampling.BILINEAR), (0, (canvas.height - height) // 2))
    return canvas


def _lines(first_crop: int, rows: int, columns: int) -> Iterator[int]:
    for row in range(rows):
        for line in range(LINE):
            for column in range(columns):
                start = (first_crop + row * columns + column) * PAGE_SIZE + line * LINE
                yield from range(start, start + LINE)
            yield _LINE_END
