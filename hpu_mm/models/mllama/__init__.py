"""Llama 3.2 Vision, as Meta's code computes it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hpu_mm.checkpoint import Checkpoint
from hpu_mm.config import Limits
from hpu_mm.layers.vision import PixelScale
from hpu_mm.layers.weights import Weights
from hpu_mm.models.borrowed import read_config
from hpu_mm.models.llama import LlamaDecoder, LlamaLayer, TextConfig
from hpu_mm.models.mllama.cross import CrossKeyValues, MllamaCrossLayer
from hpu_mm.models.mllama.images import MllamaImages
from hpu_mm.models.mllama.tower import MllamaEncoder, tokens_per_tile
from hpu_mm.models.protocol import CrossLayer, Family, MediaSpec, Model, SelfLayer

_TOKENS_WITHOUT_LOGITS = 8  # the image token is the first


class Mllama(Family):
    images: MllamaImages

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        self._config = config = read_config(checkpoint)
        self._text = text = TextConfig(config.text_config, tied=False)
        self._cross = [i for i in range(text.layers) if i in config.text_config.cross_attention_layers]
        self.images = MllamaImages(checkpoint, config, processor_settings)
        slot_shapes = (text.spec.kv_shape,) * (2 * len(self._cross))
        self.spec = replace(
            text.spec,
            embedded_tokens=text.vocab_size + _TOKENS_WITHOUT_LOGITS,
            kv_layers=text.layers - len(self._cross),
            media=MediaSpec(True, tokens_per_tile(config.vision_config), slot_shapes, self.images.largest()),
        )

    def load(self, weights: Weights, limits: Limits) -> Model:
        text, trunk = self._text, weights.at("language_model.model", "model.language_model")
        layers: list[SelfLayer | CrossLayer] = []
        for index in range(text.layers):
            if index not in self._cross:
                layers.append(LlamaLayer(trunk.at(f"layers.{index}"), text))
            elif limits.max_images:
                layers.append(MllamaCrossLayer(trunk.at(f"layers.{index}"), text))
        head = weights.at("language_model.lm_head", "lm_head")
        decoder = LlamaDecoder(trunk, head, text, limits, layers, _TOKENS_WITHOUT_LOGITS)
        if not limits.max_images:
            return Model(replace(self.spec, media=None), decoder)
        encoder = MllamaEncoder(
            weights.at("vision_model", "model.vision_model"),
            weights.at("multi_modal_projector", "model.multi_modal_projector"),
            self._config,
            PixelScale.of(self.images.processor.reference),
            [CrossKeyValues(trunk.at(f"layers.{index}"), text) for index in self._cross],
        )
        return Model(self.spec, decoder, encoder)
