"""What a model declares from its config files alone. Caches, buckets and the memory plan follow from it."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from hpu_mm.media import Media
from hpu_mm.utils.numbers import cdiv


@dataclass(frozen=True)
class AttentionSpec:
    """Of one decoder layer."""

    source: Literal["self", "media"]  # a cross-attention layer gets only the tokens that see media
    num_kv_heads: int
    head_dim: int
    rope_table: int | None = None  # which of the decoder's rotary tables
    float32_scores: bool = False  # for a model whose scores are too large for bfloat16's 8 bits
    window: int | None = None  # the latest tokens that a query sees, its own included. It is only a mask.
    bidirectional_media: bool = False  # an item's tokens all see each other, so no step may cut one
    fp8_cache: bool = False


class FeatureSpec(NamedTuple):
    """Of one output of the encoder. The encoder cache has a tensor for each."""

    layer: int
    use: Literal[
        "replace",  # the embeddings of its placeholder tokens
        "add",  # to those tokens' hidden states after the layer, as in DeepStack
        "cross_kv",  # the layer's keys, and then its values
    ]
    shape: tuple[int, ...]  # of one slot


@dataclass(frozen=True)
class MediaSpec:
    block_size: int  # slots that one tile fills
    largest: Media  # both the declared worst case and the profile run's dummy data
    request_blocks: int  # the most that the media of one prompt can fill
    features: tuple[FeatureSpec, ...]
    seen_by_every_token: bool = False  # each prompt has one tile, as in an encoder-decoder model


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int  # tokens that have a logit
    embedded_tokens: int
    hidden_size: int
    attention: tuple[AttentionSpec, ...]  # for each layer
    position_axes: int = 1
    media: MediaSpec | None = None
    constrains_every_answer: bool = False  # so that token masks are usual, and get cheaper buckets
    # The cross-attention heads that follow the media in time: each one's layer, and its index over all ranks.
    alignment_heads: tuple[tuple[int, int], ...] = ()

    @property
    def self_attention(self) -> list[AttentionSpec]:
        return [layer for layer in self.attention if layer.source == "self"]

    @property
    def has_cross_attention(self) -> bool:
        return any(layer.source == "media" for layer in self.attention)

    @property
    def has_windows(self) -> bool:
        return any(layer.window for layer in self.attention)

    @property
    def has_bidirectional_media(self) -> bool:
        return any(layer.bidirectional_media for layer in self.attention)

    @property
    def fuses_cross_attention(self) -> bool:
        """If no token ever skips those layers, they need no graphs or buckets of their own."""
        return bool(self.media and self.media.seen_by_every_token)

    def without_unused_windows(self, max_model_len: int) -> "ModelSpec":
        """Without the windows that no sequence can outgrow."""
        layers = (replace(x, window=None) if (x.window or 0) >= max_model_len else x for x in self.attention)
        return replace(self, attention=tuple(layers))

    def with_fp8_caches(self) -> "ModelSpec":
        return replace(self, attention=tuple(replace(layer, fp8_cache=True) for layer in self.attention))

    def is_fp8(self, feature: FeatureSpec) -> bool:
        return feature.use == "cross_kv" and self.attention[feature.layer].fp8_cache

    def sharded(self, ranks: int) -> "ModelSpec":
        """One rank's share. With fewer KV heads than ranks, each has a copy of one."""
        layers = tuple(replace(x, num_kv_heads=cdiv(x.num_kv_heads, ranks)) for x in self.attention)
        media = self.media
        if media and self.has_cross_attention:
            media = replace(media, features=cross_kv_features(layers))
        return replace(self, attention=layers, media=media)


def cross_kv_features(layers: tuple[AttentionSpec, ...]) -> tuple[FeatureSpec, ...]:
    return tuple(
        FeatureSpec(index, "cross_kv", (layer.num_kv_heads, layer.head_dim))
        for index, layer in enumerate(layers)
        if layer.source == "media"
        for _ in ("keys", "values")
    )
