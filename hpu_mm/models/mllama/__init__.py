"""This package implements Llama 3.2 Vision (Mllama), whose language model sees images by cross-attention.

Where transformers differs from Meta's code, this package follows Meta's.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hpu_mm.config import Limits
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import read_config
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import EncoderSpec
from hpu_mm.models.llama import LlamaDecoder, LlamaLayer
from hpu_mm.models.mllama.cross import CrossKeyValues, MllamaCrossLayer
from hpu_mm.models.mllama.images import MllamaImages, MllamaPrompter
from hpu_mm.models.mllama.tower import MllamaEncoder, tokens_per_tile
from hpu_mm.models.prompts import Prompter
from hpu_mm.models.protocol import Decoder, DecoderLayer, Encoder, Family
from hpu_mm.models.text_config import TextConfig
from hpu_mm.spec import AttentionSpec, MediaSpec, ModelSpec, cross_kv_features

# The embedding has this many rows beyond the LM head's vocabulary. The image token is the first of them.
_TOKENS_WITHOUT_LOGITS = 8


class Mllama(Family):
    """This family loads Llama 3.2 Vision checkpoints.

    If the limits allow no images, the cross-attention layers are dropped.
    """

    tower_tensors = r"vision_model\.|multi_modal_projector\."
    encoder_spec = EncoderSpec(stacked_pieces=4)
    old_prefixes = {
        r"language_model\.model\.": "model.language_model.",
        r"language_model\.(?=lm_head)": "",
        # An adapter that was trained on the text model alone uses the text model's tensor names.
        r"model\.(?=layers|embed_tokens|norm)": "model.language_model.",
        r"(?=vision_model|multi_modal_projector)": "model.",
    }

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        self._config = config = read_config(checkpoint)
        self._text = text = TextConfig(config.text_config, tied=False, extra_tokens=_TOKENS_WITHOUT_LOGITS)
        self.has_large_decoder = text.is_large
        self._cross = [i for i in range(text.num_layers) if i in config.text_config.cross_attention_layers]
        cross = "|".join(map(str, self._cross))
        self.media_tensors = rf"{self.tower_tensors}|\.layers\.({cross})\."
        self._images = MllamaImages(checkpoint, config, processor_settings)
        self.inputs = {"image": self._images}
        self.max_positions = text.max_positions
        self.kv_heads = text.num_kv_heads
        self.head_counts = (text.num_heads, config.vision_config.attention_heads)

    def describe(self, limits: Limits) -> ModelSpec:
        largest = self._images.largest()
        block_size = tokens_per_tile(self._config.vision_config)
        blocks = limits.max_items["image"] * largest.num_blocks
        spec = self._text.spec()
        cross = AttentionSpec("media", self._text.num_kv_heads, self._text.head_dim)
        layers = tuple(
            cross if index in self._cross else attention for index, attention in enumerate(spec.attention)
        )
        if not blocks:
            return replace(spec, attention=tuple(layer for layer in layers if layer.source == "self"))
        return replace(
            spec, attention=layers, media=MediaSpec(block_size, largest, blocks, cross_kv_features(layers))
        )

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        return MllamaPrompter(tokenizer, {"image": self._config.image_token_index})

    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, Encoder | None]:
        text = self._text
        trunk = weights.at("language_model.model", "model.language_model")
        indices = [index for index in range(text.num_layers) if spec.media or index not in self._cross]
        layers: list[DecoderLayer] = [
            (MllamaCrossLayer if index in self._cross else LlamaLayer)(
                trunk.at(f"layers.{index}"), text, attention
            )
            for index, attention in zip(indices, spec.attention, strict=True)
        ]
        head = weights.at("language_model.lm_head", "lm_head")
        decoder = LlamaDecoder(
            trunk, head, text, layers, text.rotary_table(weights.backend, limits.max_model_len)
        )
        if not spec.media:
            return decoder, None
        return decoder, MllamaEncoder(
            self.encoder_weights(weights, limits).at("vision_model", "model.vision_model"),
            weights.at("multi_modal_projector", "model.multi_modal_projector"),
            self._config,
            self._images.scale,
            [CrossKeyValues(trunk.at(f"layers.{index}"), text) for index in self._cross],
        )
