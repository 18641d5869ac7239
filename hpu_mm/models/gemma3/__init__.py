"""This package implements Gemma 3, with images or text-only.

SigLIP encodes each image at one resolution, and pooling reduces it to a fixed number of tokens. In the
language model, an image's tokens attend to each other in both directions.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field
from torch import Tensor

from hpu_mm.config import Limits
from hpu_mm.errors import ModelError
from hpu_mm.layers.basic import RmsNorm
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.siglip import SiglipTower
from hpu_mm.layers.vision import PixelScale, cut_into_tiles, join_squares
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import ProcessorSettings, read_config, read_preprocessor
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import INDEPENDENT_TILES, Extent, Media, MediaPiece, blank_tiles
from hpu_mm.models.gemma3.text import GemmaConfig, GemmaDecoder
from hpu_mm.models.llama import Llama
from hpu_mm.models.prompts import Prompter
from hpu_mm.models.protocol import Decoder, Encoder, Family, MediaInput, TileEncoder
from hpu_mm.spec import ModelSpec
from hpu_mm.utils.numbers import cdiv

_DEFAULTS: dict[str, Any] = {
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "resample": Image.Resampling.BILINEAR,
}
_RULES = {
    "do_pan_and_scan": Annotated[Literal[False], Field(description="False, as pan and scan is not supported")]
}


class GemmaImages(MediaInput):
    """The Gemma 3 preprocessor resizes every image to a single square tile."""

    def __init__(self, checkpoint: Checkpoint, config: Any, settings: Mapping[str, Any]) -> None:
        stored = _DEFAULTS | read_preprocessor(checkpoint)
        self._settings = ProcessorSettings(_RULES, settings, stored)
        if self._settings.merged({}).get("do_pan_and_scan"):
            raise ModelError(
                "pan and scan is not supported; set do_pan_and_scan to false in mm_processor_kwargs"
            )
        self.scale = PixelScale.of(stored)
        self._resample = stored["resample"]
        self._side: int = config.vision_config.image_size
        self._tokens: int = config.mm_tokens_per_image

    def largest(self) -> Media:
        """Returns a prepared image for the profile run. Every image has the same size after resizing."""
        return self.prepare(Image.new("RGB", (1, 1)), {}, self._tokens)

    def layout(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> Media:
        self._settings.merged(settings)
        piece = MediaPiece(blank_tiles(1, 3, self._side, self._side))
        return Media((piece,), slots=range(self._tokens), seen=(self._side, self._side, 1))

    def prepare(self, content: Image.Image, settings: Mapping[str, Any], max_tokens: int) -> Media:
        pixels = np.asarray(content.resize((self._side, self._side), self._resample))
        return self.layout(Extent(), settings, max_tokens).with_tiles([cut_into_tiles(pixels, self._side)])


class GemmaPrompter(Prompter):
    """The Gemma 3 prompter writes an image as soft tokens between the begin-image and end-image tokens."""

    edges = {"image": ("\n\n", "\n\n")}

    def __init__(self, tokenizer: Tokenizer, config: Any) -> None:
        super().__init__(tokenizer, {"image": config.boi_token_index})
        self._soft_token: int = config.image_token_index
        self._end_token: int = config.eoi_token_index

    def slot_token(self, kind: str) -> int:
        return self._soft_token

    def expand_placeholder(self, item: Media) -> list[int]:
        return [self.placeholders["image"], *super().expand_placeholder(item), self._end_token]


class GemmaProjector:
    """The projector average-pools SigLIP's patches, normalizes them and projects them to the text width."""

    def __init__(self, weights: Weights, config: Any) -> None:
        vision = config.vision_config
        self.width = vision.hidden_size
        self.side = vision.image_size // vision.patch_size
        self.pool = self.side // math.isqrt(config.mm_tokens_per_image)
        self.norm = RmsNorm(weights.at("mm_soft_emb_norm"), self.width, vision.layer_norm_eps, offset=1)
        matrix = weights.read("mm_input_projection_weight", self.width, config.text_config.hidden_size)
        self.project = Linear.of(weights.at("mm_input_projection"), matrix.T)

    def forward(self, x: Tensor, adapters: AdapterMask) -> Tensor:
        pooled = join_squares(x, self.side, self.pool).reshape(-1, self.pool**2, self.width).mean(1)
        return self.project(self.norm(pooled), adapters)


class Gemma3(Family):
    """This family loads the Gemma 3 checkpoints that take images."""

    media_tensors = r"vision_tower\.|multi_modal_projector\."
    encoder_spec = INDEPENDENT_TILES
    unused_tensors = r"vision_tower\.(vision_model\.)?head\."
    old_prefixes = {
        r"language_model\.(?=lm_head)": "",
        r"language_model\.(model\.)?": "model.language_model.",
        r"(model\.)?vision_tower\.(vision_model\.)?": "model.vision_tower.",
        r"(?=multi_modal_projector)": "model.",
        # An adapter that was trained on the text model alone uses the text model's tensor names.
        r"model\.(?=layers|embed_tokens|norm)": "model.language_model.",
    }

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        self._config = config = read_config(checkpoint)
        self._text = text = GemmaConfig(config.text_config, config.tie_word_embeddings)
        self._images = GemmaImages(checkpoint, config, processor_settings)
        self.inputs = {"image": self._images}
        self.whole_item_tokens = config.mm_tokens_per_image
        self.max_positions = text.max_positions
        self.kv_heads = text.num_kv_heads
        self.head_counts = (text.num_heads, config.vision_config.num_attention_heads)

    def describe(self, limits: Limits) -> ModelSpec:
        tokens = self.whole_item_tokens
        blocks = min(limits.max_items["image"], cdiv(limits.max_model_len, tokens))
        return self._text.spec(self._text.media_spec(tokens, self._images.largest(), blocks))

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        return GemmaPrompter(tokenizer, self._config)

    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, Encoder | None]:
        trunk = weights.at("language_model.model", "model.language_model", "language_model")
        head = weights.at("language_model.lm_head", "lm_head")
        decoder = GemmaDecoder(trunk, head, self._text, spec, limits.max_model_len)
        if not spec.media:
            return decoder, None
        weights = self.encoder_weights(weights, limits)
        projector = GemmaProjector(
            weights.at("multi_modal_projector", "model.multi_modal_projector"), self._config
        )
        tower = weights.at(
            "vision_tower.vision_model",
            "model.vision_tower.vision_model",
            "vision_tower",
            "model.vision_tower",
        )
        return decoder, TileEncoder(
            SiglipTower(tower, self._config.vision_config, self._images.scale, projector.forward)
        )


class Gemma3Text(Llama):
    """This family loads the text-only Gemma 3 checkpoints."""

    _text: GemmaConfig

    def text_config(self, config: Any) -> GemmaConfig:
        return GemmaConfig(config, config.tie_word_embeddings)

    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, None]:
        return GemmaDecoder(
            weights.at("model"), weights.at("lm_head"), self._text, spec, limits.max_model_len
        ), None
