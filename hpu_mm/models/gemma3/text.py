"""This module implements Gemma 3's language model.

The model mixes sliding-window layers with global ones, has a RoPE table for each of the two kinds, and has
four norms in each layer.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hpu_mm.backends.attention import KVCache
from hpu_mm.backends.base import Backend
from hpu_mm.errors import ModelError
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.attention.rotary import RotaryTable, plain_frequencies
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.weights import Weights
from hpu_mm.models.llama import LlamaDecoder, LlamaLayer, llama_layers
from hpu_mm.models.text_config import TextConfig
from hpu_mm.spec import AttentionSpec, MediaSpec, ModelSpec


class GemmaConfig(TextConfig):
    """The Gemma 3 config adds QK norm, a query scale, sliding windows and logit soft-capping to Llama's."""

    def __init__(self, config: Any, tied: bool) -> None:
        super().__init__(config, tied)
        if getattr(config, "use_bidirectional_attention", False):
            raise ModelError(
                "the config sets use_bidirectional_attention, so this is an embedding model, "
                "which cannot generate; use a generative Gemma 3 checkpoint"
            )
        self.qk_norm = True
        self.query_gain = (self.head_dim / config.query_pre_attn_scalar) ** 0.5
        self.norm_offset = 1.0
        self.logit_cap: float | None = config.final_logit_softcapping
        self.enable_sliding_windows()

    def spec(self, media: MediaSpec | None = None, position_axes: int = 1) -> ModelSpec:
        spec = super().spec(media)
        layers = (
            replace(x, rope_table=int(bool(x.window)), bidirectional_media=bool(media))
            for x in spec.attention
        )
        return replace(spec, attention=tuple(layers))

    def rotary_tables(self, backend: Backend, positions: int) -> list[RotaryTable]:
        """Returns two RoPE tables: the first for the global layers, and the second for the sliding layers."""
        # transformers 5 nests the RoPE parameters by the kind of layer.
        global_rope = self.rope.get("full_attention", self.rope)
        sliding_rope = self.rope.get("sliding_attention") or {"rope_theta": self._config.rope_local_base_freq}
        tables = []
        for rope in (global_rope, sliding_rope):
            if (kind := rope.get("rope_type", rope.get("type", "default"))) not in ("default", "linear"):
                raise ModelError(
                    f"the rope type {kind} is not supported; the supported types are default and linear"
                )
            stretch = rope["factor"] if kind == "linear" else 1
            tables.append(
                RotaryTable(
                    backend, [(plain_frequencies(rope["rope_theta"], self.head_dim) / stretch, positions)]
                )
            )
        return tables


class GemmaLayer(LlamaLayer):
    """A Gemma layer is a Llama layer that also normalizes the outputs of its attention and of its MLP."""

    def __init__(self, weights: Weights, config: TextConfig, spec: AttentionSpec, index: int = 0) -> None:
        super().__init__(weights, config, spec, index)
        self.pre_mlp_norm = config.norm(weights.at("pre_feedforward_layernorm"), config.hidden_size)
        self.post_mlp_norm = config.norm(weights.at("post_feedforward_layernorm"), config.hidden_size)

    def forward(self, hidden: Tensor, batch: ForwardBatch, cache: KVCache) -> Tensor:
        attn_output = self.self_attention(self.input_layernorm(hidden), batch, cache)
        hidden = hidden + self.post_attention_layernorm(attn_output)
        return hidden + self.post_mlp_norm(self.mlp(self.pre_mlp_norm(hidden), batch.adapters))


class GemmaDecoder(LlamaDecoder):
    """The Gemma decoder scales token embeddings by sqrt(hidden size), and may soft-cap its logits."""

    def __init__(
        self, trunk: Weights, head: Weights, config: GemmaConfig, spec: ModelSpec, positions: int
    ) -> None:
        layers = llama_layers(trunk, config, spec, GemmaLayer)
        super().__init__(trunk, head, config, layers, *config.rotary_tables(trunk.backend, positions))
        self.embedding_scale = config.hidden_size**0.5
        self.logit_cap = config.logit_cap

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        return super().embed(token_ids, positions) * self.embedding_scale

    def logits(self, hidden: Tensor, adapters: AdapterMask) -> Tensor:
        logits = super().logits(hidden, adapters)
        return torch.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap else logits
