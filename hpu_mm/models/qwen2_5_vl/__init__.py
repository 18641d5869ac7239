"""This package implements Qwen2.5-VL, which takes images at any resolution and video.

Media embeddings replace placeholder tokens, and M-RoPE gives each token a position in time, row and column.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from hpu_mm.config import Limits
from hpu_mm.errors import ModelError
from hpu_mm.layers.attention.rotary import MRope, RotaryTable, plain_frequencies
from hpu_mm.layers.vision import PixelScale
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import read_config
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import EncoderSpec
from hpu_mm.models.llama import LlamaDecoder, llama_layers
from hpu_mm.models.prompts import Prompter
from hpu_mm.models.protocol import Decoder, Encoder, Family
from hpu_mm.models.qwen2_5_vl.pixels import QwenPixels
from hpu_mm.models.qwen2_5_vl.positions import Qwen25VlPrompter
from hpu_mm.models.qwen2_5_vl.tower import QwenEncoder, describe_tower
from hpu_mm.models.text_config import TextConfig
from hpu_mm.spec import ModelSpec

# A shared call has at most this many tiles. Its dense mask then takes 32 MiB.
_PACKED_TILES = 64
_VIDEO_POSITIONS = 8192  # This covers over an hour of video, at the published rate of two positions a second.


class Qwen25Vl(Family):
    """This family loads Qwen2.5-VL checkpoints: a windowed vision tower, and a Qwen2 decoder with M-RoPE."""

    media_tensors = r"^(model\.)?visual\."
    old_prefixes = {
        r"(?=visual|language_model\.(layers|embed_tokens|norm))": "model.",
        r"language_model\.(?=lm_head)": "",
        r"(language_model\.)?model\.(?=layers|embed_tokens|norm)": "model.language_model.",
    }
    tower_class: Callable[[Weights, Any, PixelScale, int, int], Encoder] = QwenEncoder

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        self._config = config = read_config(checkpoint)
        # Releases of transformers store `tie_word_embeddings` either at the top level or in `text_config`.
        stored = checkpoint.read_json("config.json")
        tied = any(part.get("tie_word_embeddings") for part in (stored, stored.get("text_config") or {}))
        self._text = text = TextConfig(config.text_config, tied)
        self.has_large_decoder = text.is_large
        text.qkv_bias = True
        # The key biases push attention scores to several hundred, where bfloat16 is too coarse.
        text.float32_scores = True
        if text.rope.get("rope_type", text.rope.get("type")) not in ("default", "mrope", None):
            raise ModelError(f"{checkpoint.name} uses RoPE scaling; only plain M-RoPE is supported")
        if "sliding_attention" in (getattr(config.text_config, "layer_types", None) or ()):
            raise ModelError(f"{checkpoint.name} has a sliding window; only full attention is supported")
        self._vision = vision = self.tower_config(config.vision_config)
        self._pixels = QwenPixels(checkpoint, vision, processor_settings)
        self.encoder_spec = self.tower_spec()
        self.inputs = {"image": self._pixels, "video": self._pixels}
        self.max_positions = text.max_positions
        self.kv_heads = text.num_kv_heads
        self.head_counts = (text.num_heads, vision.num_heads)

    def tower_config(self, vision: Any) -> Any:
        """Returns the tower's config under Qwen2.5-VL's names. A subclass translates another spelling."""
        return vision

    def tower_spec(self) -> EncoderSpec:
        full_layers = len(self._vision.fullatt_block_indexes)
        return describe_tower(self._vision, self._pixels.block_size, 3, full_layers, _PACKED_TILES)

    def spare_positions(self, limits: Limits) -> int:
        """Returns how many RoPE positions beyond `max_model_len` are reserved for video.

        Frames that are far apart in time use more positions than they have tokens.
        """
        return _VIDEO_POSITIONS if limits.max_items["video"] else 0

    def describe(self, limits: Limits) -> ModelSpec:
        if not limits.allows_media:
            return self._text.spec(position_axes=3)
        largest = self._pixels.largest(limits)
        blocks = self._pixels.request_blocks(limits, largest)
        return self._text.spec(self._text.media_spec(self._pixels.block_size, largest, blocks), 3)

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        return Qwen25VlPrompter(tokenizer, self._config, self.spare_positions(limits))

    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, Encoder | None]:
        rates = plain_frequencies(self._text.rope["rope_theta"], self._text.head_dim)
        table = RotaryTable(weights.backend, [(rates, limits.max_model_len + self.spare_positions(limits))])
        axes = torch.arange(3).repeat_interleave(torch.tensor(self._text.rope["mrope_section"]))
        rotary = MRope(weights.backend, table, axes)
        trunk = weights.at("model.language_model", "model")
        decoder = LlamaDecoder(
            trunk, weights.at("lm_head"), self._text, llama_layers(trunk, self._text, spec), rotary
        )
        if not spec.media:
            return decoder, None
        tower = self.encoder_weights(weights, limits).at("visual", "model.visual")
        return decoder, self.tower_class(
            tower, self._vision, self._pixels.scale, self._pixels.block_size, limits.max_model_len
        )
