"""This module implements Mllama's cross-attention layer in two halves.

`CrossKeyValues` runs once for each image, in the encoder. `MllamaCrossLayer` runs at every step.
"""

from torch import Tensor

from hpu_mm.backends.attention import KVCache
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.basic import RmsNorm
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.weights import Weights
from hpu_mm.models.text_config import TextConfig
from hpu_mm.spec import AttentionSpec


class CrossKeyValues:
    """This class projects an image's features to the keys and values of one cross-attention layer."""

    def __init__(self, layer: Weights, config: TextConfig) -> None:
        attention = layer.at("cross_attn")
        parts = dict.fromkeys(("k_proj", "v_proj"), config.kv_axis)
        self.project = Linear.load(attention, config.hidden_size, parts)
        self.key_norm = RmsNorm(attention.at("k_norm"), config.head_dim, config.eps)
        self.head_dim = config.head_dim

    def forward(self, features: Tensor, adapters: AdapterMask) -> tuple[Tensor, Tensor]:
        keys, values = self.project(features, adapters).view(len(features), -1, self.head_dim).chunk(2, 1)
        return self.key_norm(keys), values.contiguous()


class MllamaCrossLayer:
    """A cross-attention layer attends from text to images' cached keys and values, with gated residuals."""

    def __init__(self, weights: Weights, config: TextConfig, spec: AttentionSpec) -> None:
        hidden_size = config.hidden_size
        attention = weights.at("cross_attn")
        self.input_layernorm = RmsNorm(weights.at("input_layernorm"), hidden_size, config.eps)
        self.q_proj = Linear.load(attention, hidden_size, {"q_proj": config.q_axis})
        self.q_norm = RmsNorm(attention.at("q_norm"), config.head_dim, config.eps)
        self.attn = weights.backend.attention(spec)
        self.o_proj = Linear.load(attention, config.q_axis, {"o_proj": hidden_size})
        self.post_attention_layernorm = RmsNorm(
            weights.at("post_attention_layernorm"), hidden_size, config.eps
        )
        self.mlp = config.mlp(weights.at("mlp"))
        self.attn_gate = weights.gate("cross_attn_attn_gate")
        self.mlp_gate = weights.gate("cross_attn_mlp_gate")
        self.head_dim = spec.head_dim

    def forward(self, hidden: Tensor, batch: ForwardBatch, cache: KVCache) -> Tensor:
        query = self.q_proj(self.input_layernorm(hidden), batch.adapters).view(len(hidden), -1, self.head_dim)
        attn_output = self.attn(self.q_norm(query), None, None, batch.attention, cache)
        hidden = hidden + self.attn_gate * self.o_proj(attn_output.flatten(1), batch.adapters)
        return hidden + self.mlp_gate * self.mlp(self.post_attention_layernorm(hidden), batch.adapters)
