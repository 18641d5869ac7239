"""Cuts an image into tiles, and says which tokens see it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from hpu_mm.checkpoint import Checkpoint
from hpu_mm.checks import is_integer
from hpu_mm.models.borrowed import ImageProcessor, Rules
from hpu_mm.models.prompts import Items, Prompter
from hpu_mm.request import UNTIL_THE_END, Media, MediaPiece, MediaSpan, Request


def _grids(max_tiles: int) -> list[tuple[int, int]]:
    """(rows, columns), in the order in which the processor numbers them from 1."""
    return [
        (rows, columns) for rows in range(1, max_tiles + 1) for columns in range(1, max_tiles // rows + 1)
    ]


class MllamaImages:
    def __init__(self, checkpoint: Checkpoint, config: Any, settings: Mapping[str, Any]) -> None:
        vision = config.vision_config
        most = vision.max_num_tiles
        rules: Rules = {"max_image_tiles": (lambda n: is_integer(n) and 1 <= n <= most, f"from 1 to {most}")}
        self.processor = ImageProcessor(checkpoint, "MllamaImageProcessor", rules, settings)
        self._side: int = vision.image_size
        self._grid_ids = {tuple(grid): i for i, grid in enumerate(vision.supported_aspect_ratios, 1)}

    def largest(self) -> Media:
        tiles = self.processor.setting("max_image_tiles", {})
        return self.prepare(Image.new("RGB", (self._side * tiles, self._side)), b"largest", {}, 1)

    def prepare(
        self, content: Image.Image, key: bytes, settings: Mapping[str, Any], most_tokens: int
    ) -> Media:
        cut = self.processor(content, settings, size={"height": self._side, "width": self._side})
        # With fewer tiles allowed, the processor's grid numbers are not those of the model's tables.
        grids = _grids(self.processor.setting("max_image_tiles", settings))
        rows, columns = grids[int(cut["aspect_ratio_ids"][0][0]) - 1]
        tiles = np.array(cut["pixel_values"][0][0][: rows * columns], np.uint8)
        return Media(key, (MediaPiece(tiles, (self._grid_ids[rows, columns], len(tiles))),))


class MllamaPrompter(Prompter):
    def request(self, token_ids: list[int], items: Items, **fields: Any) -> Request:
        """An image is seen from its own token until the next run of adjacent image tokens."""
        entries = self.with_items(token_ids, items)
        images = {index: entry for index, entry in enumerate(entries) if isinstance(entry, Media)}
        runs = [start for start in images if start - 1 not in images]
        spans = [
            MediaSpan(image, start, next((run for run in runs if run > start), UNTIL_THE_END))
            for start, image in images.items()
        ]
        return Request(tuple(token_ids), spans=tuple(spans), **fields)
