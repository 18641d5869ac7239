"""This module cuts an image into Mllama's tiles, and decides which prompt tokens attend to each image."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import Field

from hpu_mm.layers.vision import PixelScale, cut_into_tiles
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import ProcessorSettings, Rules, read_preprocessor
from hpu_mm.media import Extent, Media, MediaPiece, blank_tiles, extent_of
from hpu_mm.models.prompts import Items, Prompter
from hpu_mm.models.protocol import MediaInput
from hpu_mm.request import UNTIL_THE_END, MediaSpan, Request
from hpu_mm.utils.validation import Integer

_DEFAULTS: dict[str, Any] = {
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "max_image_tiles": 4,
    "resample": 2,
}


class MllamaImages(MediaInput):
    """The Mllama preprocessor fits an image onto a canvas of at most `max_image_tiles` square tiles."""

    def __init__(self, checkpoint: Checkpoint, config: Any, settings: Mapping[str, Any]) -> None:
        vision = config.vision_config
        stored = _DEFAULTS | read_preprocessor(checkpoint)
        max_tiles = vision.max_num_tiles
        rules: Rules = {"max_image_tiles": Annotated[Integer, Field(ge=1, le=max_tiles)]}
        self.scale = PixelScale.of(stored)
        self._settings = ProcessorSettings(rules, settings, stored)
        self._resample = stored["resample"]
        self._side: int = vision.image_size
        self._grid_ids = {tuple(grid): i for i, grid in enumerate(vision.supported_aspect_ratios, 1)}

    def largest(self) -> Media:
        """Returns an image with the most tiles that the engine's settings allow."""
        tiles = self._settings.merged({})["max_image_tiles"]
        return self.prepare(Image.new("RGB", (self._side * tiles, self._side)), {}, 1)

    def layout(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> Media:
        rows, columns = grid = self._grid(extent, self._settings.merged(settings)["max_image_tiles"])
        tiles = blank_tiles(rows * columns, 3, self._side, self._side)
        size = self._fitted(extent[:2], (columns * self._side, rows * self._side))
        return Media((MediaPiece(tiles, (self._grid_ids[grid], len(tiles))),), grid=grid, seen=(*size, 1))

    def prepare(self, content: Image.Image, settings: Mapping[str, Any], max_tokens: int) -> Media:
        """Scales the image, pastes it at the top left of a black canvas, and cuts the canvas into tiles."""
        layout = self.layout(extent_of(content), settings, max_tokens)
        rows, columns = layout.grid
        canvas = Image.new("RGB", (columns * self._side, rows * self._side))
        canvas.paste(content.resize(layout.seen[:2], self._resample))
        return layout.with_tiles([cut_into_tiles(np.asarray(canvas), self._side)])

    def _grid(self, extent: Extent, max_tiles: int) -> tuple[int, int]:
        """Returns the rows and columns of tiles that suit the image best, by the rule of Mllama's processor.

        The best grid enlarges the image least or, if every grid shrinks it, shrinks it least. A tie goes to
        the grid with the fewest tiles.
        """
        scales = {
            (rows, columns): min(rows * self._side / extent.height, columns * self._side / extent.width)
            for rows in range(1, max_tiles + 1)
            for columns in range(1, max_tiles // rows + 1)
        }
        best = min((scale for scale in scales.values() if scale >= 1), default=max(scales.values()))
        return min((grid for grid, scale in scales.items() if scale == best), key=math.prod)

    def _fitted(self, size: tuple[int, int], canvas: tuple[int, int]) -> tuple[int, int]:
        """Returns the image's size on the canvas.

        A small image is enlarged only up to the size of one tile.
        """
        width, height = size
        max_width, max_height = (
            min(max(length, self._side), end) for length, end in zip(size, canvas, strict=True)
        )
        if max_width / width < max_height / height:
            return max_width, min(max(1, math.floor(height * (max_width / width))), max_height)
        return min(max(1, math.floor(width * (max_height / height))), max_width), max_height


class MllamaPrompter(Prompter):
    """The Mllama prompter keeps one token for each image, and marks which tokens attend to the image."""

    def place(self, bare: Request, items: Items) -> Request:
        """Returns the request with a span for each image, from its token to the next run of image tokens.

        Adjacent image tokens form one run, and the generated tokens see the images of the last run.
        """
        entries = self.with_items(bare.token_ids, items)
        images = {index: entry for index, entry in enumerate(entries) if isinstance(entry, Media)}
        runs = [start for start in images if start - 1 not in images]
        spans = [
            MediaSpan(image, start, next((run for run in runs if run > start), UNTIL_THE_END))
            for start, image in images.items()
        ]
        return replace(bare, spans=tuple(spans))
