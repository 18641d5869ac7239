"""Llama: a family of its own, and the language model of the others."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from hpu_mm.backends.base import KeyValues, SelfAttention
from hpu_mm.checkpoint import Checkpoint
from hpu_mm.config import Limits
from hpu_mm.errors import ConfigError
from hpu_mm.layers.basic import Linear, RmsNorm, activation
from hpu_mm.layers.rotary import Angles, RotaryTable, frequencies
from hpu_mm.layers.weights import Weights
from hpu_mm.models.borrowed import read_config
from hpu_mm.models.protocol import CrossLayer, Family, Model, ModelSpec, SelfLayer


class TextConfig:
    """A Llama config of any release of transformers, with nothing left implicit."""

    def __init__(self, config: Any, tied: bool) -> None:
        self.vocab_size: int = config.vocab_size
        self.width: int = config.hidden_size
        self.mlp_width: int = config.intermediate_size
        self.layers: int = config.num_hidden_layers
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads or self.heads
        self.head_dim: int = getattr(config, "head_dim", None) or self.width // self.heads
        self.eps: float = config.rms_norm_eps
        self.max_positions: int = config.max_position_embeddings
        self.attention_bias: bool = getattr(config, "attention_bias", False)
        self.mlp_bias: bool = getattr(config, "mlp_bias", False)
        self.tied = tied
        self.activation = activation(config.hidden_act)
        rope = getattr(config, "rope_parameters", None) or config.rope_scaling or {}
        theta = rope.get("rope_theta") or config.rope_theta
        self.frequencies = frequencies({**rope, "rope_theta": theta}, self.head_dim)

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(
            vocab_size=self.vocab_size,
            embedded_tokens=self.vocab_size,
            hidden_size=self.width,
            max_positions=self.max_positions,
            kv_layers=self.layers,
            kv_shape=(self.kv_heads, self.head_dim),
        )


class FeedForward:
    """The second half of a layer, with its norm."""

    def __init__(self, layer: Weights, config: TextConfig) -> None:
        mlp, parts = layer.at("mlp"), dict.fromkeys(("gate_proj", "up_proj"), config.mlp_width)
        self.norm = RmsNorm(layer.at("post_attention_layernorm"), config.width, config.eps)
        self.gate_up = Linear.load(mlp, config.width, parts, config.mlp_bias)
        self.down = Linear.load(mlp, config.mlp_width, {"down_proj": config.width}, config.mlp_bias)
        self.activation = config.activation

    def __call__(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_up(self.norm(hidden)).chunk(2, -1)
        return self.down(self.activation(gate) * up)


class LlamaLayer(SelfLayer):
    def __init__(self, weights: Weights, config: TextConfig) -> None:
        self.kernels = weights.backend.kernels
        self.heads, self.kv_heads, self.head_dim = config.heads, config.kv_heads, config.head_dim
        query_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        attention, bias = weights.at("self_attn"), config.attention_bias
        parts = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        self.norm = RmsNorm(weights.at("input_layernorm"), config.width, config.eps)
        self.qkv = Linear.load(attention, config.width, parts, bias)
        self.output = Linear.load(attention, query_width, {"o_proj": config.width}, bias)
        self.feed_forward = FeedForward(weights, config)

    def forward(self, hidden: Tensor, angles: Angles, attention: SelfAttention, cache: KeyValues) -> Tensor:
        qkv = self.qkv(self.norm(hidden)).view(len(hidden), -1, self.head_dim)
        rotated = self.kernels.rotate(qkv[:, : -self.kv_heads], angles.cos, angles.sin)
        new = KeyValues(rotated[:, self.heads :], qkv[:, -self.kv_heads :])
        seen = attention.attend(self.kernels, rotated[:, : self.heads], new, cache)
        hidden = hidden + self.output(seen.flatten(1))
        return hidden + self.feed_forward(hidden)


class LlamaDecoder:
    def __init__(
        self,
        trunk: Weights,
        head: Weights,
        config: TextConfig,
        limits: Limits,
        layers: Sequence[SelfLayer | CrossLayer] | None = None,
        extra_tokens: int = 0,
    ) -> None:
        backend, rows = trunk.backend, config.vocab_size + extra_tokens
        self.layers: Sequence[SelfLayer | CrossLayer] = layers or [
            LlamaLayer(trunk.at(f"layers.{index}"), config) for index in range(config.layers)
        ]
        self.embeddings = trunk.load("embed_tokens.weight", rows, config.width)
        self.rotary = RotaryTable(backend, config.frequencies, limits.max_model_len)
        self.norm = RmsNorm(trunk.at("norm"), config.width, config.eps)
        self.kernels = backend.kernels
        if config.tied:
            self.head = self.embeddings[: config.vocab_size] if extra_tokens else self.embeddings
        else:
            self.head = backend.place_matrix(head.read("weight", config.vocab_size, config.width))

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embeddings.index_select(0, token_ids)

    def angles(self, positions: Tensor) -> Angles:
        return self.rotary(positions)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(self.norm(hidden), self.head, None)


class Llama(Family):
    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        if processor_settings:
            raise ConfigError(f"{checkpoint.name} takes no images; leave out mm_processor_kwargs")
        config = read_config(checkpoint)
        self._text = TextConfig(config, config.tie_word_embeddings)
        self.spec = self._text.spec

    def load(self, weights: Weights, limits: Limits) -> Model:
        return Model(self.spec, LlamaDecoder(weights.at("model"), weights.at("lm_head"), self._text, limits))
