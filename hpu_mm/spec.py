"""A `ModelSpec` describes a model to the rest of the engine, from the model's config files alone.

The caches, the buckets and the memory plan all follow from the spec, so they need no code for any one family.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, NamedTuple

from hpu_mm.media import Media
from hpu_mm.utils.numbers import cdiv


class CacheKind(IntEnum):
    """A cache kind names a group of layers whose entries live equally long, and so share one set of blocks.

    Each kind has its own manager in the scheduler, its own tensors in the runner and its own block table.
    """

    KV = 0  # The KV cache serves the self-attention layers that see furthest back.
    MEDIA = 1  # The encoder cache holds the encoder's outputs for media.
    WINDOW = 2  # The window cache serves the sliding-window layers of a model that also has full layers.
    STATE = 3  # A block of the state cache holds one sequence's recurrent state, in all recurrent layers.


# These caches have a slot for each token. A step reads them through block tables, and may copy their blocks.
TOKEN_CACHES = (CacheKind.KV, CacheKind.MEDIA, CacheKind.WINDOW)


@dataclass(frozen=True)
class AttentionSpec:
    """An `AttentionSpec` gives the kind and the sizes of one decoder layer's attention."""

    # The layer attends to the sequence's tokens ("self"), or cross-attends to encoder outputs ("media"). A
    # cross-attention layer runs only on the tokens that see media. A `DeltaNetSpec` reads a "state".
    source: Literal["self", "media", "state"]
    num_kv_heads: int
    head_dim: int
    # The index of the layer's rotary table in the decoder, or None for no RoPE.
    rope_table: int | None = None
    # This keeps attention scores in float32, for a model whose scores need more than bfloat16's 8 bits.
    float32_scores: bool = False
    # A query sees this many of the latest tokens, itself included. Blocks that leave the window are freed.
    window: int | None = None
    # The tokens of one image or video frame all attend to each other, so no prefill chunk may split them.
    bidirectional_media: bool = False
    fp8_cache: bool = False  # The layer's keys and values are cached in FP8.
    # With cross-layer KV sharing, the layer owns no cache, and attends to the keys and values of the earlier
    # layer with this index. Both layers must have the same heads and window.
    kv_layer: int | None = None

    def sharded(self, ranks: int) -> "AttentionSpec":
        """Returns one rank's part. With fewer KV heads than ranks, each rank holds a copy of one head."""
        return replace(self, num_kv_heads=cdiv(self.num_kv_heads, ranks))


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(AttentionSpec):
    """A `DeltaNetSpec` describes linear attention by the gated delta rule, whose `source` is "state".

    `num_kv_heads` and `head_dim` describe the keys and the queries. Adjacent value heads share a key head.
    """

    num_value_heads: int
    value_dim: int
    conv_size: int  # The causal convolution before the rule spans this many tokens.

    @property
    def channels(self) -> int:
        """Returns the width of one token's queries, keys and values together."""
        return 2 * self.num_kv_heads * self.head_dim + self.num_value_heads * self.value_dim

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Returns the shapes of one sequence's state: the heads' matrices, and the convolution's history."""
        return (self.num_value_heads, self.head_dim, self.value_dim), (self.conv_size, self.channels)

    def sharded(self, ranks: int) -> "DeltaNetSpec":
        """Returns one rank's part. `ranks` must divide the key heads."""
        return replace(
            self, num_kv_heads=self.num_kv_heads // ranks, num_value_heads=self.num_value_heads // ranks
        )


class FeatureSpec(NamedTuple):
    """A feature is an encoder output that the decoder uses. The encoder cache has a tensor for each."""

    layer: int  # The index of the decoder layer that uses the feature.
    use: Literal[
        "replace",  # The feature replaces the embeddings of the item's placeholder tokens.
        "add",  # The feature is added to those tokens' hidden states after the layer, as in DeepStack.
        "cross_kv",  # The feature holds the layer's cross-attention keys or values; the keys come first.
    ]
    shape: tuple[int, ...]  # The shape of one slot of the encoder cache.


@dataclass(frozen=True)
class MediaSpec:
    """A `MediaSpec` gives the sizes of a model's media, from which the encoder cache and buckets follow."""

    block_size: int  # The number of encoder cache slots that one tile fills.
    largest: Media  # The largest possible item, which is also the profile run's dummy input.
    request_blocks: int  # The most encoder cache blocks that the media of one prompt can fill.
    features: tuple[FeatureSpec, ...]
    # Every prompt has exactly one tile and all its tokens attend to it, as in an encoder-decoder model.
    seen_by_every_token: bool = False
    # If an audio tower is loaded beside a vision tower, this is its largest item, and `largest` is an image.
    largest_audio: Media | None = None


@dataclass(frozen=True)
class HeadSpec:
    """A `HeadSpec` holds all that the runner and the memory planner know about one rank's draft head."""

    # The head reads the hidden states that enter these layers of the target, after any media features were
    # added. The number of the target's layers stands for the last layer's output, before the final norm.
    taps: tuple[int, ...]
    state_size: int  # This is the width of a state.
    # A head has either one layer, which owns a KV cache, or layers whose `kv_layer` names the target's layer
    # whose cache they read. `rope_table` indexes `DraftHead.rotary_tables`.
    attention: tuple[AttentionSpec, ...]
    # If this is true, a pair whose token is a media placeholder takes the media's embedding, as the target
    # does. Otherwise it takes the embedding of the placeholder's id.
    embeds_media: bool = False
    output_size: int | None = None  # This is the width of the LM head's input, if it is not that of a state.
    # A block keeps the states of this many of its latest tokens. `ModelSpec.with_head` sets the number.
    states_per_block: int = 0

    @property
    def has_cache(self) -> bool:
        """Tells whether the head keeps keys and values of its own, which decides its positions too.

        With a cache, the pair of state i has the target's position i, and each further draft moves on by one.
        Without one, every draft has the position of the sequence's last token, and attends to the tokens
        before that one, whose keys and values the target has written.
        """
        return self.attention[0].kv_layer is None


@dataclass(frozen=True)
class ModelSpec:
    """A `ModelSpec` holds all that the scheduler, the runner and the memory planner know about a model."""

    vocab_size: int  # The number of tokens that have a logit.
    embedded_tokens: int  # The number of tokens that have an embedding, which may include extra image tokens.
    hidden_size: int
    attention: tuple[AttentionSpec, ...]  # One spec for each decoder layer, in order.
    position_axes: int = 1  # The number of position ids for each token, which is 3 for M-RoPE.
    media: MediaSpec | None = None
    # The layers repeat in groups of this many. A back end that compiles makes each group one region, so that
    # all groups share one compiled recipe.
    layers_per_region: int = 1
    # A family that overrides `Decoder.process_logits` declares how many numbers it takes from each request.
    # That hook runs only in sampler buckets with token masks, so such a model gets extra, cheaper ones.
    num_logits_processor_args: int = 0
    # The cross-attention heads that follow the media in time: each one's layer, and its index over all ranks.
    alignment_heads: tuple[tuple[int, int], ...] = ()
    # With per-layer embeddings, `Decoder.layer_inputs` gives every layer this many values for each token.
    layer_input_size: int = 0
    head: HeadSpec | None = None  # The engine adds this if a draft head runs beside the model.

    @property
    def self_attention(self) -> list[AttentionSpec]:
        return [layer for layer in self.attention if layer.source == "self"]

    @property
    def recurrent_layers(self) -> list[DeltaNetSpec]:
        return [layer for layer in self.attention if isinstance(layer, DeltaNetSpec)]

    @property
    def has_states(self) -> bool:
        return bool(self.recurrent_layers)

    @property
    def has_cross_attention(self) -> bool:
        return any(layer.source == "media" for layer in self.attention)

    @property
    def windows(self) -> dict[CacheKind, int | None]:
        """Returns how many of a sequence's latest tokens each self-attention cache keeps, or None for all.

        If the layers have windows of several lengths, they share one cache that keeps the longest.
        """
        windows = [layer.window for layer in self.self_attention if layer.window]
        if len(windows) == len(self.self_attention):
            return {CacheKind.KV: max(windows)}
        return {CacheKind.KV: None} | ({CacheKind.WINDOW: max(windows)} if windows else {})

    def cache_of(self, layer: AttentionSpec) -> CacheKind:
        """Returns the kind of cache that one of this model's layers attends to."""
        if layer.source == "media":
            return CacheKind.MEDIA
        if layer.source == "state":
            return CacheKind.STATE
        return CacheKind.WINDOW if layer.window and CacheKind.WINDOW in self.windows else CacheKind.KV

    @property
    def has_bidirectional_media(self) -> bool:
        return any(layer.bidirectional_media for layer in self.attention)

    @property
    def fuses_cross_attention(self) -> bool:
        """Returns whether the cross-attention layers share the graphs and buckets of the other layers.

        They can if every token attends to media, because then no token ever skips them.
        """
        return bool(self.media and self.media.seen_by_every_token)

    def without_unused_windows(self, max_model_len: int) -> "ModelSpec":
        """Returns a copy without the sliding windows that are at least `max_model_len` tokens long."""
        layers = (replace(x, window=None) if (x.window or 0) >= max_model_len else x for x in self.attention)
        return replace(self, attention=tuple(layers))

    def with_fp8_caches(self) -> "ModelSpec":
        return replace(self, attention=tuple(replace(layer, fp8_cache=True) for layer in self.attention))

    def with_head(self, head: HeadSpec, num_drafts: int) -> "ModelSpec":
        """Returns a copy whose caches also serve a draft head, which makes up to `num_drafts` drafts.

        A head without a cache sees what the sequence's last token will see, less that token's own key. Its
        windows are therefore one token shorter than the target's.
        """
        layers = head.attention
        if not head.has_cache:
            layers = tuple(replace(x, window=x.window and x.window - 1) for x in layers)
        return replace(self, head=replace(head, attention=layers, states_per_block=num_drafts + 1))

    @property
    def head_state_cache(self) -> CacheKind:
        """Returns the cache that keeps a draft head's states, as its blocks are where prefix hits end."""
        return CacheKind.STATE if self.has_states else CacheKind.KV

    def is_fp8(self, feature: FeatureSpec) -> bool:
        """Returns whether the encoder cache stores this feature in FP8."""
        return feature.use == "cross_kv" and self.attention[feature.layer].fp8_cache

    def sharded(self, ranks: int) -> "ModelSpec":
        """Returns the spec of one rank under tensor parallelism, with the heads divided among the ranks."""
        layers = tuple(layer.sharded(ranks) for layer in self.attention)
        media = self.media
        if media and self.has_cross_attention:
            media = replace(media, features=cross_kv_features(layers))
        return replace(self, attention=layers, media=media)


def cross_kv_features(layers: tuple[AttentionSpec, ...]) -> tuple[FeatureSpec, ...]:
    """Returns the encoder's features for these layers: keys, then values, for each cross-attention layer."""
    return tuple(
        FeatureSpec(index, "cross_kv", (layer.num_kv_heads, layer.head_dim))
        for index, layer in enumerate(layers)
        if layer.source == "media"
        for _ in ("keys", "values")
    )
