"""This module implements Llama, which is a text model and also the language model inside most other families.

Read it from the bottom up: `Llama` is the family that the engine opens, `LlamaDecoder` is the network, and
`LlamaLayer` is one layer. A similar model subclasses `Llama` and overrides `text_config`, as `qwen2.py` does.

The classes are not `nn.Module`s. Each constructor reads its tensors from a `Weights`, which is a view of the
checkpoint under a name prefix, and keeps only this rank's shard. `Linear` handles tensor parallelism, FP8 and
LoRA, so the code here has no branch for any of them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hpu_mm.backends.attention import KVCache
from hpu_mm.config import Limits
from hpu_mm.errors import ConfigError
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.attention.rotary import CosSin
from hpu_mm.layers.embedding import Embedding, Head, LabelHead
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.weights import Axis, Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import read_config
from hpu_mm.models.protocol import Decoder, DecoderLayer, Family
from hpu_mm.models.text_config import TextConfig
from hpu_mm.spec import AttentionSpec, ModelSpec


class LlamaLayer:
    """A Llama layer is self-attention with RoPE and then an MLP, each with a pre-norm and a residual."""

    attention_inputs = 1  # The attention reads this many vectors of the hidden size, joined end to end.

    def __init__(self, weights: Weights, config: TextConfig, spec: AttentionSpec, index: int = 0) -> None:
        """Loads the layer from the weights under `layers.<index>`.

        The index decides if the MLP has experts.
        """
        hidden_size = config.hidden_size
        attention = weights.at("self_attn")
        qkv: dict[str, Axis] = {"q_proj": config.q_axis, "k_proj": config.kv_axis, "v_proj": config.kv_axis}
        if config.stacked:
            qkv = {"qkv_proj": (config.q_axis, config.kv_axis, config.kv_axis)}
        self.input_layernorm = config.norm(weights.at("input_layernorm"), hidden_size)
        self.qkv_proj = Linear.load(attention, self.attention_inputs * hidden_size, qkv, config.qkv_bias)
        self.qk_norms = None
        if config.qk_norm:
            q_norm = config.norm(attention.at("q_norm"), spec.head_dim, config.query_gain)
            self.qk_norms = (q_norm, config.norm(attention.at("k_norm"), spec.head_dim))
        self.attn = weights.backend.attention(spec)
        self.o_proj = Linear.load(attention, config.q_axis, {"o_proj": hidden_size}, config.output_bias)
        self.post_attention_layernorm = config.norm(weights.at("post_attention_layernorm"), hidden_size)
        self.mlp = config.mlp(weights.at("mlp"), index)
        self.kernels = weights.backend.kernels
        self.num_kv_heads = spec.num_kv_heads
        self.head_dim = spec.head_dim

    def forward(self, hidden: Tensor, batch: ForwardBatch, cache: KVCache) -> Tensor:
        hidden = hidden + self.self_attention(self.input_layernorm(hidden), batch, cache)
        return hidden + self.mlp(self.post_attention_layernorm(hidden), batch.adapters)

    def self_attention(self, x: Tensor, batch: ForwardBatch, cache: KVCache) -> Tensor:
        """Returns the attention output for normalized hidden states, and caches their keys and values."""
        query, key, value = self.project(x, batch)
        return self.o_proj(self.attn(query, key, value, batch.attention, cache).flatten(1), batch.adapters)

    def project(self, x: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the rotated queries and keys, and the values, each as [tokens, heads, head dim]."""
        assert batch.rope is not None
        # The fused projection gives [tokens, query heads + key heads + value heads, head_dim].
        qkv = self.qkv_proj(x, batch.adapters).view(len(x), -1, self.head_dim)
        qk = qkv[:, : -self.num_kv_heads]
        if self.qk_norms:
            q_norm, k_norm = self.qk_norms
            qk = torch.cat((q_norm(qk[:, : -self.num_kv_heads]), k_norm(qk[:, -self.num_kv_heads :])), 1)
        qk = self.kernels.apply_rope(qk, *batch.rope)  # One kernel call rotates queries and keys.
        return qk[:, : -self.num_kv_heads], qk[:, -self.num_kv_heads :], qkv[:, -self.num_kv_heads :]


def llama_layers(
    trunk: Weights, config: TextConfig, spec: ModelSpec, layer_class: type[LlamaLayer] = LlamaLayer
) -> list[LlamaLayer]:
    """Loads one layer for each entry of `spec.attention`.

    `trunk` is the prefix that holds `layers.<index>`.
    """
    return [
        layer_class(trunk.at(f"layers.{index}"), config, attention, index)
        for index, attention in enumerate(spec.attention)
    ]


class LlamaDecoder(Decoder):
    """A Llama decoder is the token embedding, the given layers, the final RMSNorm and the LM head."""

    can_pool = True

    def __init__(
        self,
        trunk: Weights,
        head: Weights,
        config: TextConfig,
        layers: Sequence[DecoderLayer],
        *rotary_tables: Callable[[Tensor], CosSin],
    ) -> None:
        """Loads the embedding and the final norm from `trunk`, and the LM head from `head`."""
        self.layers = layers
        self.rotary_tables = rotary_tables
        self.embed_tokens = Embedding(trunk.at("embed_tokens"), config.embedded_tokens, config.hidden_size)
        self.norm = config.norm(trunk.at("norm"), config.hidden_size)
        # An LM head with different values in the checkpoint wins over `tie_word_embeddings`.
        is_tied = config.tied and not head.is_untied_from(trunk.at("embed_tokens"))
        sizes = config.vocab_size, config.hidden_size
        if head.label_ids is None:
            self.lm_head = Head(head, *sizes, self.embed_tokens if is_tied else None)
        else:
            self.lm_head = LabelHead(trunk.at("embed_tokens") if is_tied else head, *sizes)

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        return self.embed_tokens(token_ids)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)

    def logits(self, hidden: Tensor, adapters: AdapterMask) -> Tensor:
        return self.lm_head(self.norm(hidden), adapters)


class Llama(Family):
    """This family loads text-only Llama checkpoints, and is the base class of the other text models."""

    since = "0"  # This is the first release of transformers that knows the model.
    # An embedder's adapter was trained on the bare network, whose tensors have no prefix.
    old_prefixes: Mapping[str, str] = {r"(?=(layers|embed_tokens|norm)\b)": "model."}

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        if processor_settings:
            raise ConfigError(f"{checkpoint.name} takes no images; leave out mm_processor_kwargs")
        self._text = text = self.text_config(read_config(checkpoint, self.since))
        self.max_positions = text.max_positions
        self.head_counts = text.head_counts
        self.has_experts = text.num_experts > 0
        self.kv_heads = text.num_kv_heads

    def text_config(self, config: Any) -> TextConfig:
        """Returns the `TextConfig` for a transformers config. A subclass overrides this to change options."""
        return TextConfig(config, config.tie_word_embeddings)

    def describe(self, limits: Limits) -> ModelSpec:
        return self._text.spec()

    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, None]:
        trunk = weights.at("model")
        layers = llama_layers(trunk, self._text, spec)
        rotary = self._text.rotary_table(weights.backend, limits.max_model_len)
        return LlamaDecoder(trunk, weights.at("lm_head"), self._text, layers, rotary), None
