"""This module implements Phi-3-Vision's HD transform, which cuts an image into crops and a global view.

Each crop fills one block of the encoder cache with its 12 x 12 tokens and the two separator embeddings. The
prompt reads the tokens line by line across the crops. That order is only a list of cache slots, so no tensor
is rearranged.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field

from hpu_mm.layers.vision import PixelScale, cut_into_tiles
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import ProcessorSettings, Rules, read_preprocessor
from hpu_mm.media import Extent, Media, MediaPiece, blank_tiles, extent_of, independent_pieces
from hpu_mm.models.protocol import MediaInput
from hpu_mm.utils.numbers import cdiv
from hpu_mm.utils.validation import Integer

CROP = 336  # A crop is a square of this many pixels a side.
LINE = 12  # A crop has this many tokens a side.
CROP_TOKENS = LINE * LINE
BLOCK_SIZE = CROP_TOKENS + 2
_LINE_END = CROP_TOKENS  # This slot of a block holds the separator that ends a line of tokens.
_VIEW_START = CROP_TOKENS + 1  # This slot holds the separator between the crops and the global view.
_RULES: Rules = {"num_crops": Annotated[Integer, Field(ge=1, le=64)]}


class PhiCrops(MediaInput):
    """The Phi-3-Vision preprocessor cuts an image into at most `num_crops` square tiles, called crops.

    One more tile, the global view, shows the whole image scaled down.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        stored = read_preprocessor(checkpoint)
        self._settings = ProcessorSettings(_RULES, settings, {"num_crops": stored.get("num_crops", 1)})
        self.scale = PixelScale.of(stored)

    def largest(self) -> Media:
        """Returns the image with the most tokens.

        That image is a single column of crops, because every line of tokens ends in a separator.
        """
        crops = self._settings.merged({})["num_crops"]
        return self.prepare(Image.new("RGB", (CROP, CROP * crops)), {}, 0)

    def layout(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> Media:
        size = extent.width, extent.height
        long, short = self._scaled(max(size), min(size), settings)
        width, height = (short, long) if extent.width < extent.height else (long, short)
        rows, columns = cdiv(height, CROP), cdiv(width, CROP)
        # The tiles are float32, because the model's processor does not round the global view to bytes.
        tiles = blank_tiles(rows * columns + 1, 3, CROP, CROP, dtype=np.float32)
        slots = [*_lines(0, rows, columns), _VIEW_START, *_lines(rows * columns, 1, 1)]
        pieces = tuple(map(MediaPiece, independent_pieces(tiles)))
        return Media(pieces, slots=slots, grid=(rows, columns), seen=(width, height, 1))

    def prepare(self, content: Image.Image, settings: Mapping[str, Any], max_tokens: int) -> Media:
        layout = self.layout(extent_of(content), settings, max_tokens)
        canvas = np.array(self._canvas(content, settings))
        pixels = torch.from_numpy(canvas).permute(2, 0, 1).float()
        view = torch.nn.functional.interpolate(pixels[None], (CROP, CROP), mode="bicubic").numpy()
        del pixels
        return layout.with_tiles(independent_pieces(np.concatenate((cut_into_tiles(canvas, CROP), view))))

    def _canvas(self, image: Image.Image, settings: Mapping[str, Any]) -> Image.Image:
        """Returns the image resized, and padded with white on both ends of its short side to whole crops."""
        if image.width < image.height:
            flip = Image.Transpose.TRANSPOSE
            return self._canvas(image.transpose(flip), settings).transpose(flip)
        width, height = self._scaled(image.width, image.height, settings)
        canvas = Image.new("RGB", (width, height + -height % CROP), "white")
        canvas.paste(
            image.resize((width, height), Image.Resampling.BILINEAR), (0, (canvas.height - height) // 2)
        )
        return canvas

    def _scaled(self, long: int, short: int, settings: Mapping[str, Any]) -> tuple[int, int]:
        """Returns an image's long and short sides after scaling the long side to a whole number of crops."""
        max_crops = self._settings.merged(settings)["num_crops"]
        ratio = long / short
        scaled = CROP * max(n for n in range(1, max_crops + 1) if n * math.ceil(n / ratio) <= max_crops)
        return scaled, max(1, int(scaled / ratio))


def _lines(first_crop: int, rows: int, columns: int) -> Iterator[int]:
    """Yields the cache slots of a grid of crops in reading order, with a separator after each line."""
    for row in range(rows):
        for line in range(LINE):
            for column in range(columns):
                start = (first_crop + row * columns + column) * BLOCK_SIZE + line * LINE
                yield from range(start, start + LINE)
            yield _LINE_END
