"""This package implements Phi-3-Vision and Phi-3.5-Vision, without running their remote code."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from hpu_mm.backends.base import Backend
from hpu_mm.config import Limits
from hpu_mm.errors import ModelError
from hpu_mm.layers.attention.rotary import RotaryTable, plain_frequencies
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import INDEPENDENT_TILES
from hpu_mm.models.llama import LlamaDecoder, llama_layers
from hpu_mm.models.phi3_v.crops import BLOCK_SIZE, CROP_TOKENS, PhiCrops
from hpu_mm.models.phi3_v.tags import LongRopePositions, PhiPrompter
from hpu_mm.models.phi3_v.tower import CLIP, PhiEncoder
from hpu_mm.models.prompts import Prompter
from hpu_mm.models.protocol import Decoder, Encoder, Family
from hpu_mm.models.text_config import TextConfig
from hpu_mm.spec import ModelSpec
from hpu_mm.utils.numbers import cdiv

_DEFAULTS = {"num_key_value_heads": None, "hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 10_000.0}


class Phi3Vision(Family):
    """This family loads Phi-3-Vision checkpoints: a CLIP tower, and a Llama-like decoder with LongRoPE."""

    media_tensors = r"^model\.vision_embed_tokens\."
    encoder_spec = INDEPENDENT_TILES

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        stored: dict[str, Any] = _DEFAULTS | checkpoint.read_json("config.json")
        try:
            self._text = text = TextConfig(
                SimpleNamespace(**stored), stored.get("tie_word_embeddings", False), stacked=True
            )
            self._short_context: int = stored["original_max_position_embeddings"]
            self._factors = [
                torch.tensor(text.rope[f"{name}_factor"]).view(text.head_dim // 2)
                for name in ("short", "long")
            ]
        except (AttributeError, KeyError, TypeError, RuntimeError) as error:
            raise ModelError(
                f"the config.json of {checkpoint.name} is not complete ({error}); restore the published file"
            ) from error
        self._vision = CLIP | stored.get("vision_config", {})
        # The projector reads the second-to-last layer, so CLIP's last layer is unused.
        last_layer = self._vision["num_hidden_layers"] - 1
        self.unused_tensors = (
            rf"vision_model\.(encoder\.layers\.{last_layer}|post_layernorm)\.|\.wte\.weight$"
        )
        self._crops = PhiCrops(checkpoint, processor_settings)
        self.inputs = {"image": self._crops}
        self.max_positions = min(text.max_positions, stored.get("sliding_window") or text.max_positions)
        self.kv_heads = text.num_kv_heads
        self.head_counts = (text.num_heads, self._vision["num_attention_heads"])

    def describe(self, limits: Limits) -> ModelSpec:
        largest = self._crops.largest()
        blocks = min(limits.max_items["image"] * largest.num_blocks, cdiv(limits.max_model_len, CROP_TOKENS))
        return self._text.spec(self._text.media_spec(BLOCK_SIZE, largest, blocks))

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        return PhiPrompter(tokenizer, LongRopePositions(self._short_context))

    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, Encoder | None]:
        rotary = self._long_rope(weights.backend, limits.max_model_len)
        trunk = weights.at("model")
        layers = llama_layers(trunk, self._text, spec)
        decoder = LlamaDecoder(trunk, weights.at("lm_head"), self._text, layers, rotary)
        if not spec.media:
            return decoder, None
        tower = self.encoder_weights(weights, limits).at("model.vision_embed_tokens")
        return decoder, PhiEncoder(tower, self._vision, self._text.hidden_size, self._crops.scale)

    def _long_rope(self, backend: Backend, positions: int) -> RotaryTable:
        """Returns the LongRoPE table: rows with the short factors, then any rows with the long factors."""
        text = self._text
        short = self._short_context
        plain = plain_frequencies(text.rope["rope_theta"], text.head_dim)
        runs = [(plain / self._factors[0], min(short, positions))]
        if positions > short:
            runs.append((plain / self._factors[1], positions))
        stretch = max(1, text.max_positions / short)
        return RotaryTable(backend, runs, math.sqrt(1 + math.log(stretch) / math.log(short)))
