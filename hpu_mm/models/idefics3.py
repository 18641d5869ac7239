"""SmolVLM and Idefics3: a SigLIP tower whose embeddings are spliced into a Llama prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from hpu_mm.checkpoint import Checkpoint
from hpu_mm.checks import is_integer
from hpu_mm.config import Limits
from hpu_mm.errors import ModelError
from hpu_mm.layers.basic import LayerNorm, Linear
from hpu_mm.layers.vision import PatchEmbedding, PixelScale, VisionLayer, VisionStyle
from hpu_mm.layers.weights import Weights
from hpu_mm.models.borrowed import ImageProcessor, Rules, read_config
from hpu_mm.models.llama import LlamaDecoder, TextConfig
from hpu_mm.models.protocol import Family, MediaSpec, Model, Part, Tokenize
from hpu_mm.request import Media, MediaPiece, MediaSpan

_TILES_AT_ONCE = 4  # tiles are independent, so this bounds the encoder's memory and buckets
_LONGEST_EDGE = 4096  # the processor never goes beyond it
_FENCE = "<fake_token_around_image>"


def _is_edge(size: Any) -> bool:
    if not isinstance(size, dict) or list(size) != ["longest_edge"]:
        return False
    return is_integer(size["longest_edge"]) and 0 < size["longest_edge"] <= _LONGEST_EDGE


class Idefics3Images:
    def __init__(self, checkpoint: Checkpoint, config: Any, settings: Mapping[str, Any]) -> None:
        vision = config.vision_config
        tile = {"longest_edge": vision.image_size}
        rules: Rules = {
            "size": (_is_edge, f'{{"longest_edge": pixels}}, with up to {_LONGEST_EDGE} pixels'),
            "do_image_splitting": (lambda value: isinstance(value, bool), "true or false"),
            "max_image_size": (lambda value: value == tile, f"the tower's tile, {tile}"),
        }
        self.processor = ImageProcessor(checkpoint, "Idefics3ImageProcessor", rules, settings)
        self.token_id: int = config.image_token_id
        self.tokens_per_tile: int = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        self._tile = tile

    def largest(self) -> Media:
        """The longest side is scaled to a fixed length, so any square has the most tiles."""
        return self.prepare(Image.new("RGB", (64, 64)), b"largest", {})

    def prepare(self, image: Image.Image, key: bytes, settings: Mapping[str, Any]) -> Media:
        cut = self.processor(
            image, settings, max_image_size=self._tile, do_resize=True, do_pad=False, return_row_col_info=True
        )
        tiles = np.asarray(cut["pixel_values"][0], np.uint8)
        starts = range(0, len(tiles), _TILES_AT_ONCE)
        pieces = tuple(MediaPiece(tiles[start : start + _TILES_AT_ONCE]) for start in starts)
        return Media(key, pieces, self._placeholder(cut["rows"][0][0], cut["cols"][0][0]))

    def _placeholder(self, rows: int, columns: int) -> str:
        tile = "<image>" * self.tokens_per_tile
        lines = [
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return f"{grid}{_FENCE}<global-img>{tile}{_FENCE}"

    def place(
        self, token_ids: list[int], items: Sequence[Media], tokenize: Tokenize
    ) -> tuple[list[int], list[MediaSpan]]:
        placed: list[int] = []
        spans: list[MediaSpan] = []
        for token in token_ids:
            if token != self.token_id:
                placed.append(token)
                continue
            item = items[len(spans)]
            block = tokenize(item.placeholder)
            positions = tuple(len(placed) + i for i, token in enumerate(block) if token == self.token_id)
            if len(positions) != item.num_pages * self.tokens_per_tile:
                raise ModelError("the tokenizer's <image> is not the config's image_token_id; correct one")
            spans.append(MediaSpan(item, positions[0], positions[-1] + 1, positions))
            placed += block
        return placed, spans


class Idefics3Encoder:
    def __init__(self, weights: Weights, config: Any, scale: PixelScale) -> None:
        vision, tower, region = config.vision_config, weights.at("vision_model"), weights.backend.region
        width, patch = vision.hidden_size, vision.patch_size
        style = VisionStyle(
            width=width,
            heads=vision.num_attention_heads,
            mlp_width=vision.intermediate_size,
            activation=vision.hidden_act,
            eps=vision.layer_norm_eps,
            norms=("layer_norm1", "layer_norm2"),
            attention_output="out_proj",
            attention_bias=True,
        )
        self.side, self.merge = vision.image_size // patch, config.scale_factor
        self.patches = PatchEmbedding(tower.at("embeddings.patch_embedding"), scale, patch, width, bias=True)
        self.positions = tower.load("embeddings.position_embedding.weight", self.side**2, width)
        self.norm = LayerNorm(tower.at("post_layernorm"), width, style.eps)
        outputs = {"connector.modality_projection.proj": config.text_config.hidden_size}
        self.connector = Linear.load(weights, width * self.merge**2, outputs)
        self._layers = [
            region(VisionLayer(tower.at(f"encoder.layers.{index}"), style).forward)
            for index in range(vision.num_hidden_layers)
        ]
        self._first, self._last = region(self._embed), region(self._connect)

    def __call__(self, tiles: Tensor, info: Tensor) -> Sequence[Tensor]:
        x = self._first(tiles)
        for layer in self._layers:
            x = layer(x, None)
        return [self._last(x)]

    def _embed(self, tiles: Tensor) -> Tensor:
        return self.patches(self.patches.normalize(tiles)) + self.positions

    def _connect(self, x: Tensor) -> Tensor:
        """Each square of `merge` x `merge` patches becomes one token."""
        squares = self.side // self.merge
        x = self.norm(x).view(-1, squares, self.merge, squares, self.merge * x.shape[-1])
        return self.connector(x.transpose(2, 3).flatten(3).flatten(0, 2))


class Idefics3(Family):
    images: Idefics3Images

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        self._config = config = read_config(checkpoint)
        if config.text_config.model_type != "llama":
            raise ModelError(
                f"{checkpoint.name} is built on {config.text_config.model_type}; only llama runs"
            )
        self._text = TextConfig(config.text_config, config.tie_word_embeddings)
        self.images = Idefics3Images(checkpoint, config, processor_settings)
        media = MediaSpec(False, self.images.tokens_per_tile, ((self._text.width,),), self.images.largest())
        self.spec = replace(self._text.spec, media=media)

    def load(self, weights: Weights, limits: Limits) -> Model:
        decoder = LlamaDecoder(weights.at("model.text_model"), weights.at("lm_head"), self._text, limits)
        if not limits.max_images:
            return Model(replace(self.spec, media=None), decoder)
        scale = PixelScale.of(self.images.processor.reference)
        return Model(self.spec, decoder, Idefics3Encoder(weights.at("model"), self._config, scale))

    def message_content(self, parts: list[Part]) -> list[Part]:
        return parts
