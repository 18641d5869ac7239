"""This module holds Whisper's audio encoder and text decoder.

Each of the checkpoint's decoder layers becomes two layers here: one for self-attention, and one for
cross-attention with the MLP.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.attention import KVCache
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.basic import LayerNorm, Mlp, activation
from hpu_mm.layers.embedding import Embedding, Head
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.sampler import NOT_ALLOWED
from hpu_mm.layers.vision import Stack, VisionStyle
from hpu_mm.layers.weights import Split, Weights
from hpu_mm.models.protocol import Decoder, DecoderLayer, TileEncoder
from hpu_mm.models.whisper.tokens import LogitsArguments
from hpu_mm.spec import AttentionSpec, ModelSpec

_EPS = 1e-5
_BIASED = ("q_proj", "v_proj")  # These projections have a bias; the key projection has none.


class _Projection:
    """This fused linear layer computes the named projections, each as [tokens, heads, head size]."""

    def __init__(self, attention: Weights, config: Any, *names: str) -> None:
        self.parts = len(names)
        self.head_dim = _heads(config).width
        self.linear = Linear.load(attention, config.d_model, dict.fromkeys(names, _heads(config)), _BIASED)

    def forward(self, x: Tensor, adapters: AdapterMask) -> Sequence[Tensor]:
        return self.linear(x, adapters).view(len(x), -1, self.head_dim).chunk(self.parts, 1)


def _heads(config: Any) -> Split:
    return Split(config.decoder_attention_heads, config.d_model // config.decoder_attention_heads)


class _SelfAttentionLayer:
    """This layer is the first half of a Whisper decoder layer: causal self-attention."""

    def __init__(self, layer: Weights, config: Any, spec: AttentionSpec) -> None:
        self.norm = LayerNorm(layer.at("self_attn_layer_norm"), config.d_model, _EPS)
        self.qkv_proj = _Projection(layer.at("self_attn"), config, "q_proj", "k_proj", "v_proj")
        self.attn = layer.backend.attention(spec)
        self.out_proj = Linear.load(layer.at("self_attn"), _heads(config), {"out_proj": config.d_model}, True)

    def forward(self, hidden: Tensor, batch: ForwardBatch, cache: KVCache) -> Tensor:
        query, key, value = self.qkv_proj.forward(self.norm(hidden), batch.adapters)
        return hidden + self.out_proj(
            self.attn(query, key, value, batch.attention, cache).flatten(1), batch.adapters
        )


class _CrossAttentionLayer:
    """This layer is the second half of a Whisper decoder layer: attention to the audio, and the MLP."""

    def __init__(self, layer: Weights, config: Any, spec: AttentionSpec) -> None:
        width = config.d_model
        self.norm = LayerNorm(layer.at("encoder_attn_layer_norm"), width, _EPS)
        self.q_proj = _Projection(layer.at("encoder_attn"), config, "q_proj")
        self.attn = layer.backend.attention(spec)
        self.out_proj = Linear.load(layer.at("encoder_attn"), _heads(config), {"out_proj": width}, True)
        self.mlp_norm = LayerNorm(layer.at("final_layer_norm"), width, _EPS)
        self.mlp = Mlp(layer, width, config.decoder_ffn_dim, activation(config.activation_function))

    def forward(self, hidden: Tensor, batch: ForwardBatch, cache: KVCache) -> Tensor:
        (query,) = self.q_proj.forward(self.norm(hidden), batch.adapters)
        if batch.query_buffer is not None:  # `AlignmentStage` reads the queries for word timestamps.
            batch.query_buffer.index_copy_(0, torch.arange(len(query), device=query.device), query)
        hidden = hidden + self.out_proj(
            self.attn(query, None, None, batch.attention, cache).flatten(1), batch.adapters
        )
        return hidden + self.mlp(self.mlp_norm(hidden), batch.adapters)


class WhisperDecoder(Decoder):
    """Whisper's text decoder has learned position embeddings, and applies a timestamp rule to its logits."""

    def __init__(self, weights: Weights, head: Weights, config: Any, spec: ModelSpec) -> None:
        layers: list[DecoderLayer] = []
        for index, attention in enumerate(spec.attention):
            kind = _SelfAttentionLayer if attention.source == "self" else _CrossAttentionLayer
            layers.append(kind(weights.at(f"layers.{index // 2}"), config, attention))
        self.layers = layers
        self.embed_tokens = Embedding(weights.at("embed_tokens"), config.vocab_size, config.d_model)
        self.positions = weights.load("embed_positions.weight", config.max_target_positions, config.d_model)
        self.norm = LayerNorm(weights.at("layer_norm"), config.d_model, _EPS)
        is_tied = not head.is_untied_from(weights.at("embed_tokens"))
        self.head = Head(head, config.vocab_size, config.d_model, self.embed_tokens if is_tied else None)

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        return self.embed_tokens(token_ids) + self.positions.index_select(0, positions[0])

    def logits(self, hidden: Tensor, adapters: AdapterMask) -> Tensor:
        return self.head(self.norm(hidden), adapters)

    def process_logits(self, logits: Tensor, arguments: Tensor) -> Tensor:
        """Forces a timestamp if all timestamps together are likelier than any single text token."""
        first_timestamp = LogitsArguments(*arguments.split(1, 1)).first_timestamp
        weights = (logits - logits.amax(-1, keepdim=True).float()).exp()
        token_ids = torch.arange(logits.shape[1], dtype=torch.float32, device=logits.device)
        is_timestamp = token_ids >= first_timestamp
        timestamps = (weights * is_timestamp).sum(-1, keepdim=True)
        best_text = (weights * ~is_timestamp).amax(-1, keepdim=True)
        return torch.where((timestamps > best_text) & ~is_timestamp, NOT_ALLOWED, logits)

    def logits_to_score(self, raw: Tensor, processed: Tensor, arguments: Tensor) -> Tensor:
        """Returns the logits after Whisper's rules for the rows that ask for those, and else the raw ones."""
        return torch.where(LogitsArguments(*arguments.split(1, 1)).scores_after_rules > 0, processed, raw)


class WhisperEncoder(TileEncoder):
    """Whisper's encoder turns a spectrogram into each decoder layer's cross-attention keys and values."""

    def __init__(self, weights: Weights, decoder: Weights, config: Any) -> None:
        width = config.d_model
        region = weights.backend.region
        style = VisionStyle(
            width=width,
            heads=config.encoder_attention_heads,
            mlp_width=config.encoder_ffn_dim,
            activation=config.activation_function,
            eps=_EPS,
            norms=("self_attn_layer_norm", "final_layer_norm"),
            attention_output="out_proj",
            attention_bias=_BIASED,
            mlp=None,
        )
        self.convolutions = [
            (weights.load(f"{name}.weight", width, inputs, 3), weights.load(f"{name}.bias", width), stride)
            for name, inputs, stride in (("conv1", config.num_mel_bins, 1), ("conv2", width, 2))
        ]
        self.positions = weights.load("embed_positions.weight", config.max_source_positions, width)
        self.norm = LayerNorm(weights.at("layer_norm"), width, _EPS)
        super().__init__(Stack(self._embed, weights.at("layers"), config.encoder_layers, style, self._finish))
        crosses = (decoder.at(f"layers.{index}.encoder_attn") for index in range(config.decoder_layers))
        self.heads = [region(_Projection(cross, config, "k_proj", "v_proj").forward) for cross in crosses]

    def _embed(self, tiles: Tensor, adapters: AdapterMask) -> Tensor:
        x = tiles.to(self.positions.dtype)
        for weight, bias, stride in self.convolutions:
            x = functional.gelu(functional.conv1d(x, weight, bias, stride, padding=1))
        return x.transpose(1, 2).contiguous() + self.positions

    def _finish(self, x: Tensor, adapters: AdapterMask) -> Tensor:
        return self.norm(x).flatten(0, 1)
