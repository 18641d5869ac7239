"""Qwen3-VL, dense or with experts: interleaved M-RoPE, DeepStack, and video with timestamps."""

from collections.abc import Mapping
from typing import Any

import torch

from hpu_mm.config import Limits
from hpu_mm.layers.attention.rotary import MRope
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import read_config
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.models.llama import LlamaDecoder, llama_layers
from hpu_mm.models.prompts import Prompter
from hpu_mm.models.protocol import Decoder, Encoder, Family
from hpu_mm.models.qwen2_5_vl import Qwen25Vl
from hpu_mm.models.qwen3 import Qwen3Config
from hpu_mm.models.qwen3_vl.tower import Qwen3VlEncoder
from hpu_mm.models.qwen3_vl.video import Qwen3VlPixels, Qwen3VlPrompter
from hpu_mm.spec import ModelSpec

_SECTIONS = (24, 20, 20)


class Qwen3Vl(Family):
    media_tensors = r"^model\.visual\."
    old_prefixes = Qwen25Vl.old_prefixes  # trainers still write adapters under these names

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        self._config = config = read_config(checkpoint, since="4.57")
        stored = checkpoint.read_json("config.json")
        tied = stored.get("tie_word_embeddings", stored["text_config"].get("tie_word_embeddings", False))
        self._text = text = Qwen3Config(config.text_config, tied)
        self._pixels = Qwen3VlPixels(checkpoint, config.vision_config, processor_settings)
        self.inputs = {"image": self._pixels, "video": self._pixels}
        self.max_positions = text.max_positions
        self.has_experts = text.num_experts > 0
        self.kv_heads = text.num_kv_heads
        self.head_counts = (*text.head_counts, config.vision_config.num_heads)

    def describe(self, limits: Limits) -> ModelSpec:
        if not limits.allows_media:
            return self._text.spec(position_axes=3)
        largest = self._pixels.largest(limits)
        blocks = self._pixels.request_blocks(limits, largest)
        additions = len(self._config.vision_config.deepstack_visual_indexes)
        return self._text.spec(self._text.media_spec(self._pixels.block_size, largest, blocks, additions), 3)

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        return Qwen3VlPrompter(tokenizer, self._config)

    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, Encoder | None]:
        text = self._text
        # Row and column each take every third frequency until their section is used up. Time has the rest.
        axes = torch.zeros(text.head_dim // 2, dtype=torch.int64)
        for axis in (1, 2):
            axes[axis : 3 * text.rope.get("mrope_section", _SECTIONS)[axis] : 3] = axis
        rotary = MRope(weights.backend, text.rotary_table(weights.backend, limits.max_model_len), axes)
        trunk = weights.at("model.language_model")
        decoder = LlamaDecoder(trunk, weights.at("lm_head"), text, llama_layers(trunk, text, spec), rotary)
        if not spec.media:
            return decoder, None
        vision = self._config.vision_config
        return decoder, Qwen3VlEncoder(
            weights.at("model.visual"), vision, self._pixels.scale, limits.max_model_len
        )
