"""This module implements Qwen3.5's language model, a hybrid of linear attention and full attention.

Three layers in four are Gated DeltaNets, which keep a recurrent state of fixed size. The others have a KV
cache, and a gate on their output.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.attention import KVCache
from hpu_mm.errors import ModelError
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.attention.delta_net import GatedDeltaNet
from hpu_mm.layers.basic import GatedMlp
from hpu_mm.layers.experts import SparseMlp
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.weights import Split, Weights
from hpu_mm.models.text_config import TextConfig
from hpu_mm.spec import AttentionSpec, DeltaNetSpec, MediaSpec, ModelSpec

_LINEAR, _FULL = "linear_attention", "full_attention"


class Qwen35Config(TextConfig):
    """The Qwen3.5 config adds DeltaNet layers, partial RoPE and a shared expert to Llama's options."""

    has_partial_rope = True

    def __init__(self, config: Any, tied: bool) -> None:
        super().__init__(config, tied)
        _require_supported(config)
        self.norm_offset = 1.0
        self.num_experts = getattr(config, "num_experts", 0)
        # This spec describes a DeltaNet's heads on all ranks together.
        self.delta_net = DeltaNetSpec(
            "state",
            config.linear_num_key_heads,
            config.linear_key_head_dim,
            num_value_heads=config.linear_num_value_heads,
            value_dim=config.linear_value_head_dim,
            conv_size=config.linear_conv_kernel_dim,
        )
        self.head_counts += (config.linear_num_key_heads,)
        if self.num_experts:
            self.head_counts += (self.num_experts,)

    def spec(self, media: MediaSpec | None = None, position_axes: int = 1) -> ModelSpec:
        spec = super().spec(media, position_axes)
        kinds = zip(self._config.layer_types, spec.attention, strict=True)
        return replace(spec, attention=tuple(self.delta_net if kind == _LINEAR else x for kind, x in kinds))

    def mlp(self, weights: Weights, layer: int = 0) -> Callable[[Tensor, AdapterMask], Tensor]:
        return SharedExpertMlp(weights, self._config) if self.num_experts else super().mlp(weights)


def _require_supported(config: Any) -> None:
    """Raises `ModelError` for an option that no published model has, and that the layers do not apply."""
    kinds = set(config.layer_types)
    if _FULL not in kinds or not kinds <= {_LINEAR, _FULL}:
        raise ModelError(
            f"the config's layer_types are {', '.join(sorted(kinds))}; "
            f"use a model with {_FULL} layers, and no others but {_LINEAR}"
        )
    for key in ("hidden_act", "output_gate_type"):
        if (name := getattr(config, key, None)) not in (None, "silu", "swish"):
            raise ModelError(f"the config's {key} is {name}, which is not supported; use a model with silu")


class SharedExpertMlp(SparseMlp):
    """This mixture of experts adds a shared expert, which every token passes, scaled by a sigmoid gate.

    The ranks split the shared expert by its width, and its partial sums join the routed experts' all-reduce.
    """

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        sizes = (width, config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok)
        super().__init__(weights, *sizes, renormalizes=True)
        inner = config.shared_expert_intermediate_size
        self.shared = GatedMlp(weights.at("shared_expert"), width, inner, functional.silu, bias=False)
        gate = weights.at("shared_expert_gate")
        self.shared_gate = Linear.of(gate, gate.read("weight", 1, width))

    def __call__(self, x: Tensor, adapters: AdapterMask) -> Tensor:
        shared = self.shared_gate(x, adapters).sigmoid() * self.shared.partial_sum(x, adapters)
        return self.mix(x, *self.route(x, adapters), shared)


class GatedAttention:
    """This self-attention has QK norm and partial RoPE, and multiplies its output by a sigmoid gate."""

    def __init__(self, weights: Weights, config: TextConfig, spec: AttentionSpec) -> None:
        width = config.hidden_size
        # `q_proj` gives each head's query and then its gate, so both stay with the rank that has the head.
        queries = Split(config.num_heads, 2 * spec.head_dim)
        outputs = {"q_proj": queries, "k_proj": config.kv_axis, "v_proj": config.kv_axis}
        self.qkv_proj = Linear.load(weights, width, outputs, config.qkv_bias)
        self.q_norm = config.norm(weights.at("q_norm"), spec.head_dim)
        self.k_norm = config.norm(weights.at("k_norm"), spec.head_dim)
        self.attn = weights.backend.attention(spec)
        self.o_proj = Linear.load(weights, config.q_axis, {"o_proj": width}, config.output_bias)
        self.kernels = weights.backend.kernels
        self.num_kv_heads = spec.num_kv_heads
        self.head_dim = spec.head_dim
        self.rotary_dim = config.rotary_dim

    def __call__(self, x: Tensor, batch: ForwardBatch, cache: KVCache) -> Tensor:
        """Returns the attention output for normalized hidden states, and caches their keys and values."""
        query, key, value, gate = self.project(x, batch)
        output = self.attn(query, key, value, batch.attention, cache)
        return self.o_proj((output * gate.sigmoid()).flatten(1), batch.adapters)

    def project(self, x: Tensor, batch: ForwardBatch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the rotated queries and keys, the values and the gates, as [tokens, heads, head dim]."""
        assert batch.rope is not None
        kv_heads = self.num_kv_heads
        qkv = self.qkv_proj(x, batch.adapters).view(len(x), -1, self.head_dim)
        query, gate = qkv[:, : -2 * kv_heads].unflatten(1, (-1, 2)).unbind(2)
        key, value = qkv[:, -2 * kv_heads :].chunk(2, 1)
        qk = torch.cat((self.q_norm(query), self.k_norm(key)), 1)
        rotated = self.kernels.apply_rope(qk[..., : self.rotary_dim], *batch.rope)
        qk = torch.cat((rotated, qk[..., self.rotary_dim :]), -1)
        return qk[:, :-kv_heads], qk[:, -kv_heads:], value, gate


class Qwen35Layer:
    """A Qwen3.5 layer is a token mixer and then an MLP, each with a pre-norm and a residual."""

    def __init__(self, weights: Weights, config: Qwen35Config, spec: AttentionSpec) -> None:
        width = config.hidden_size
        self.input_layernorm = config.norm(weights.at("input_layernorm"), width)
        self.mixer: GatedDeltaNet | GatedAttention
        if isinstance(spec, DeltaNetSpec):
            self.mixer = GatedDeltaNet(weights.at("linear_attn"), width, config.delta_net, config.eps)
        else:
            self.mixer = GatedAttention(weights.at("self_attn"), config, spec)
        self.attn = self.mixer.attn
        self.post_attention_layernorm = config.norm(weights.at("post_attention_layernorm"), width)
        self.mlp = config.mlp(weights.at("mlp"))

    def forward(self, hidden: Tensor, batch: ForwardBatch, cache: Any) -> Tensor:
        hidden = hidden + self.mixer(self.input_layernorm(hidden), batch, cache)
        return hidden + self.mlp(self.post_attention_layernorm(hidden), batch.adapters)


def qwen35_layers(trunk: Weights, config: Qwen35Config, spec: ModelSpec) -> list[Qwen35Layer]:
    """Loads one layer for each entry of `spec.attention`, from the prefix that holds `layers.<index>`."""
    return [Qwen35Layer(trunk.at(f"layers.{index}"), config, x) for index, x in enumerate(spec.attention)]
