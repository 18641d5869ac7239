"""This module implements Idefics3 and SmolVLM: a SigLIP tower whose embeddings go into a Llama prompt."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field, StrictBool
from torch import Tensor

from hpu_mm.config import Limits
from hpu_mm.errors import ModelError
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.siglip import SiglipTower
from hpu_mm.layers.vision import PixelScale, cut_into_tiles, join_squares
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import ProcessorSettings, Rules, read_config, read_preprocessor
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import (
    INDEPENDENT_TILES,
    Extent,
    Media,
    MediaPiece,
    blank_tiles,
    extent_of,
    independent_pieces,
)
from hpu_mm.models.llama import LlamaDecoder, llama_layers
from hpu_mm.models.prompts import Prompter
from hpu_mm.models.protocol import Decoder, Encoder, Family, MediaInput, TileEncoder
from hpu_mm.models.text_config import TextConfig
from hpu_mm.spec import ModelSpec
from hpu_mm.utils.numbers import cdiv
from hpu_mm.utils.validation import Integer

_LONGEST_EDGE = 4096  # transformers' processor never resizes an image beyond this many pixels.
_SEPARATOR = "<fake_token_around_image>"
_DEFAULTS: dict[str, Any] = {
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"longest_edge": 1456},
    "do_image_splitting": True,
    "resample": 1,
}

Size = tuple[int, int]  # A size is a width and a height, in pixels.


def _edge_rule(low: int, high: int) -> Any:
    """Returns the type for a setting of the form `{"longest_edge": n}`, with n from `low` to `high`."""
    pixels: Any = Annotated[Integer, Field(ge=low, le=high)]
    expected = f'{{"longest_edge": {low if low == high else f"{low} to {high}"}}}'
    return Annotated[dict[Literal["longest_edge"], pixels], Field(min_length=1, description=expected)]


class Idefics3Images(MediaInput):
    """The Idefics3 preprocessor cuts an image into square tiles, and adds one tile of the whole image."""

    def __init__(self, checkpoint: Checkpoint, config: Any, settings: Mapping[str, Any]) -> None:
        vision = config.vision_config
        rules: Rules = {
            "size": _edge_rule(1, _LONGEST_EDGE),
            "do_image_splitting": StrictBool,
            # The tower's tile size is fixed.
            "max_image_size": _edge_rule(vision.image_size, vision.image_size),
        }
        stored = _DEFAULTS | read_preprocessor(checkpoint)
        self.scale = PixelScale.of(stored)
        self.tokens_per_tile: int = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        self._settings = ProcessorSettings(rules, settings, stored)
        self._resample = stored["resample"]
        self._side: int = vision.image_size

    def largest(self) -> Media:
        """Returns an image with the most tiles.

        Every image's longest side is scaled to the same length, so any square image will do.
        """
        return self.prepare(Image.new("RGB", (64, 64)), {}, 1)

    def layout(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> Media:
        """Returns a `Media` with blank tiles: the image's grid of tiles, then one tile of the whole image.

        An image that is resized to a single tile has only that last tile.
        """
        width, height = self._sizes((extent.width, extent.height), settings)[-1]
        grid = (height // self._side, width // self._side) if width * height > self._side**2 else (0, 0)
        tiles = blank_tiles(math.prod(grid) + 1, 3, self._side, self._side)
        pieces = tuple(map(MediaPiece, independent_pieces(tiles)))
        return Media(
            pieces, slots=range(len(tiles) * self.tokens_per_tile), grid=grid, seen=(width, height, 1)
        )

    def prepare(self, content: Image.Image, settings: Mapping[str, Any], max_tokens: int) -> Media:
        layout = self.layout(extent_of(content), settings, max_tokens)
        for size in self._sizes(content.size, settings):
            content = content.resize(size, self._resample)
        views = [content, content.resize((self._side, self._side), self._resample)][: layout.num_blocks]
        tiles = np.concatenate([cut_into_tiles(np.asarray(view), self._side) for view in views])
        return layout.with_tiles(independent_pieces(tiles))

    def _sizes(self, size: Size, settings: Mapping[str, Any]) -> list[Size]:
        """Returns the two sizes through which transformers' processor resizes an image.

        The first has the configured longest edge. The second is a whole number of tiles, or one tile if image
        splitting is off.
        """
        merged = self._settings.merged(settings)
        side = self._side
        edge = min(merged["size"]["longest_edge"], _LONGEST_EDGE)
        scaled = _with_long_side(size, edge, lambda short: max(1, short + short % 2))
        if not merged["do_image_splitting"]:
            return [scaled, (side, side)]

        def whole_tiles(length: int) -> int:
            return cdiv(max(1, length), side) * side

        return [scaled, _with_long_side(scaled, whole_tiles(max(scaled)), whole_tiles)]


def _with_long_side(size: Size, long: int, round_short: Callable[[int], int]) -> Size:
    """Returns `size` scaled so that its long side is `long`, with the short side rounded by `round_short`."""
    aspect = size[0] / size[1]
    if aspect >= 1:
        return long, round_short(int(long / aspect))
    return round_short(int(long * aspect)), long


class Idefics3Prompter(Prompter):
    """The Idefics3 prompter writes an image as tiles labelled by row and column, and then the global view."""

    def expand_placeholder(self, item: Media) -> list[int]:
        tile = "<image>" * (len(item.slots) // item.num_blocks)
        rows, columns = item.grid
        lines = [
            "".join(f"{_SEPARATOR}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return self.tokenizer.encode(grid + self.overview(len(item.slots) // item.num_blocks))

    def overview(self, tokens: int) -> str:
        """Returns the prompt text for the global view, which is the tile that shows a whole image."""
        return f"{_SEPARATOR}<global-img>{'<image>' * tokens}{_SEPARATOR}"


class PixelShuffleConnector:
    """The connector merges each square of patches into one token, and projects it to the text width."""

    def __init__(self, weights: Weights, config: Any) -> None:
        vision = config.vision_config
        self.side = vision.image_size // vision.patch_size
        self.merge = config.scale_factor
        outputs = {"modality_projection.proj": config.text_config.hidden_size}
        self.project = Linear.load(weights, vision.hidden_size * self.merge**2, outputs)

    def forward(self, x: Tensor, adapters: AdapterMask) -> Tensor:
        return self.project(join_squares(x, self.side, self.merge).flatten(0, 1), adapters)


class Idefics3(Family):
    """This family loads Idefics3 and first-generation SmolVLM checkpoints, which take images."""

    media_tensors = r"^model\.(vision_model|connector)\."
    encoder_spec = INDEPENDENT_TILES
    # An adapter that was trained on the text model alone uses the text model's tensor names.
    old_prefixes = {r"model\.(?=layers|embed_tokens|norm)": "model.text_model."}

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        self._config = config = read_config(checkpoint)
        if config.text_config.model_type != "llama":
            raise ModelError(
                f"{checkpoint.name} has a language model of type {config.text_config.model_type}; "
                "only llama is supported"
            )
        self._text = text = TextConfig(config.text_config, config.tie_word_embeddings)
        self._images = Idefics3Images(checkpoint, config, processor_settings)
        self.inputs = {"image": self._images}
        self.max_positions = text.max_positions
        self.kv_heads = text.num_kv_heads
        self.head_counts = (text.num_heads, config.vision_config.num_attention_heads)

    def largest(self, limits: Limits) -> Media:
        """Returns the media item with the most tiles, which the profile run uses as its worst case."""
        return self._images.largest()

    def describe(self, limits: Limits) -> ModelSpec:
        largest = self.largest(limits)
        block_size = self._images.tokens_per_tile
        frames = limits.max_items.get("video", 0) * limits.max_video_frames
        tiles = limits.max_items["image"] * largest.num_blocks + frames
        blocks = min(tiles, cdiv(limits.max_model_len, block_size))
        return self._text.spec(self._text.media_spec(block_size, largest, blocks))

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        return Idefics3Prompter(tokenizer, {"image": self._config.image_token_id})

    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, Encoder | None]:
        rotary = self._text.rotary_table(weights.backend, limits.max_model_len)
        trunk = weights.at("model.text_model")
        layers = llama_layers(trunk, self._text, spec)
        decoder = LlamaDecoder(trunk, weights.at("lm_head"), self._text, layers, rotary)
        if not spec.media:
            return decoder, None
        weights = self.encoder_weights(weights, limits)
        connector = PixelShuffleConnector(weights.at("model.connector"), self._config)
        tower = weights.at("model.vision_model")
        return decoder, TileEncoder(
            SiglipTower(tower, self._config.vision_config, self._images.scale, connector.forward)
        )
