"""This module defines the interface that a model implements to run in the engine.

Start with `Family`. The engine builds a family from a checkpoint's config files, and asks it for four things:

- `describe` returns a `ModelSpec`, from which the engine sizes its caches and buckets without any weights.
- `load` builds the `Decoder` (the language model) and, if there is media, the `Encoder` (the vision tower).
- `inputs` has a `MediaInput` for each kind of media, which cuts an item into tiles for the encoder.
- `prompter` returns the `Prompter`, which writes chats and media items into a prompt's tokens.

An item is one image, one video or one window of audio. A tile is a fixed-size part of an item, and the
encoder's output for one tile fills one block of the encoder cache.
"""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hpu_mm.backends.attention import Attention
from hpu_mm.backends.delta_rule import DeltaRule
from hpu_mm.config import Limits
from hpu_mm.errors import ConfigError
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.attention.rotary import CosSin
from hpu_mm.layers.lora import AdapterMask, Adapters
from hpu_mm.layers.pooler import Pooler
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import (
    EVEN_SAMPLING,
    TILES_AT_ONCE,
    EncoderSpec,
    Extent,
    FrameSampling,
    Media,
    evenly_spaced,
)
from hpu_mm.models.prompts import Prompter
from hpu_mm.spec import MediaSpec, ModelSpec
from hpu_mm.utils.numbers import cdiv


class DecoderLayer(Protocol):
    """A decoder layer is one transformer layer of the language model, with attention of some kind."""

    @property
    def attn(self) -> Attention | DeltaRule:
        """Returns the result of `backend.attention(spec)`, or a recurrent layer's `GatedDeltaNet.attn`."""

    def forward(self, hidden: Tensor, batch: ForwardBatch, cache: Any) -> Tensor:
        """Returns the hidden states after this layer, given those before it and the layer's cache.

        `hidden` is [tokens, hidden size], with the tokens of all sequences packed end to end. `cache` is a
        `KVCache`, or a `StateCache` in a recurrent layer.
        """


class Decoder(ABC):
    """A decoder is the language model: the token embedding, the layers and the LM head.

    There is no `forward` for the whole model. The runner calls `embed`, each layer and `logits` separately,
    so that it can splice in media embeddings and capture groups of layers as graphs.
    """

    layers: Sequence[DecoderLayer]  # There is one layer for each entry of `ModelSpec.attention`.
    # Each table maps positions of shape [axes, tokens] to RoPE's cosines and sines. A layer picks its table
    # by `AttentionSpec.rope_table`.
    rotary_tables: Sequence[Callable[[Tensor], CosSin]] = ()
    # A decoder that can embed and rerank implements `final_norm`. If it was built with `Weights.label_ids`,
    # its `logits` are those of only these tokens.
    can_pool = False

    @abstractmethod
    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Returns the tokens' input embeddings, as [tokens, hidden size].

        `positions` is needed only by a model that adds learned position embeddings, such as Whisper.
        """

    def layer_inputs(
        self, token_ids: Tensor, is_media: Tensor | None, embeddings: Tensor, adapters: AdapterMask
    ) -> Tensor:
        """Returns the tokens' per-layer embeddings, as [tokens, layers, `ModelSpec.layer_input_size`].

        `embeddings` has the media spliced in at the tokens that `is_media` marks, which is None in a step
        that splices nothing. The runner calls this hook only if the spec has such a size.
        """
        raise NotImplementedError("a decoder whose spec has a layer_input_size must override layer_inputs")

    @abstractmethod
    def logits(self, hidden: Tensor, adapters: AdapterMask) -> Tensor:
        """Returns the logits for the last layer's hidden states, by the final norm and the LM head."""

    def final_norm(self, hidden: Tensor) -> Tensor:
        """Returns the last layer's hidden states after the final norm, where an embedder pools them."""
        raise NotImplementedError("a decoder that sets can_pool must override final_norm")

    def process_logits(self, logits: Tensor, arguments: Tensor) -> Tensor:
        """Applies a model-specific logits processor on the device, after the constraints' token masks.

        `arguments` is float32 [rows, `ModelSpec.num_logits_processor_args`]. A row holds its request's
        `logits_processor_args`, or zeros if it has none. The sampler skips this hook if the spec takes none.
        """
        return logits

    def logits_to_score(self, raw: Tensor, processed: Tensor, arguments: Tensor) -> Tensor:
        """Returns the logits from which logprobs are computed in a step that ran `process_logits`.

        `raw` comes from the LM head, and `processed` from `process_logits`. The default reports the raw ones.
        """
        return raw


class Encoder(ABC):
    """An encoder is the vision or audio tower with its projector, which turns tiles into features."""

    # In a cross-attention model, each head projects the encoder's one output to a layer's keys and values.
    # The heads are split over the ranks as the decoder is, even if each rank has a copy of the encoder.
    heads: Sequence[Callable[[Tensor, AdapterMask], Sequence[Tensor]]] = ()
    # A vision tower holds the model's audio tower here, if both are loaded. Each has its own buckets.
    audio_tower: "Encoder | None" = None

    @abstractmethod
    def __call__(
        self, tiles: Tensor, info: Tensor, adapters: AdapterMask, is_shared: bool
    ) -> Sequence[Tensor]:
        """Encodes tiles, and returns a tensor for each entry of `MediaSpec.features`, or the heads' input.

        Each result is [tiles x block size, *slot shape]. `tiles` may end in padding tiles that fill a bucket.
        `info` has a row for each tile: the number of its `MediaPiece` in the call, counted from 1, that
        piece's `info`, and the tile's flattened `labels`. A padding tile's row is zeros.

        Only if `is_shared` is true may the tiles come from several pieces, as the family's `EncoderSpec`
        allows. No value of one piece, not even a NaN, may then reach another.
        """


class TileEncoder(Encoder):
    """A tile encoder applies one function to tiles that do not attend to each other, and needs no `info`."""

    def __init__(self, tower: Callable[[Tensor, AdapterMask], Tensor]) -> None:
        self._tower = tower

    def __call__(
        self, tiles: Tensor, info: Tensor, adapters: AdapterMask, is_shared: bool
    ) -> Sequence[Tensor]:
        return [self._tower(tiles, adapters)]


class PausableEncoder(Encoder):
    """A pausable encoder can run a few of its layers at a time, so that other steps can come between."""

    tile_shape: tuple[int, ...]  # The hidden states of one tile have this shape.
    output_layers: Sequence[int]  # Each of the encoder's outputs is computed after this layer.

    @abstractmethod
    def run_part(
        self, tiles: Tensor | None, info: Tensor, adapters: AdapterMask, layers: range, buffer: Tensor
    ) -> Sequence[Tensor]:
        """Runs these layers on one piece, and returns the outputs that are computed after any of them.

        Only the first part gets `tiles`. Each part leaves its hidden states for the next one in `buffer`,
        which is [tiles or more, *`tile_shape`].
        """


class Model(NamedTuple):
    """A model bundles the parts that one rank has loaded with the spec that describes them."""

    spec: ModelSpec
    decoder: Decoder
    encoder: Encoder | None = None  # This is None if the model or the limits allow no media.
    adapters: Adapters | None = None  # These are the LoRA slots, which exist only with `enable_lora`.
    pooler: Pooler | None = None  # An embedder or a reranker has this, and samples no tokens.


class MediaInput(ABC):
    """A media input is a family's preprocessor for one kind of media, which cuts an item into tiles.

    In every method, `settings` are the `mm_processor_kwargs` that came with this item, which override the
    engine's. `max_tokens` is the item's budget of prompt tokens. A family may shrink or refuse an item that
    exceeds the budget.
    """

    # If this is true, the family applies `min_pixels` and `max_pixels` itself. Otherwise the engine resizes
    # an image to those limits before `prepare` gets it.
    takes_pixel_limits = False
    # A chat model's audio input takes a whole recording of at most this many seconds, whose duration is in
    # the extent that `layout` gets. With None, the `SpeechPrompter` says how to cut a recording into windows.
    max_seconds: float | None = None

    @abstractmethod
    def layout(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> Media:
        """Returns the `Media` that `prepare` would return for an item of this size, but with `blank_tiles`.

        The engine calls this with the size in a file's header, to check a request's limits before decoding.
        """

    @abstractmethod
    def prepare(self, content: Any, settings: Mapping[str, Any], max_tokens: int) -> Media:
        """Resizes a decoded PIL image, `Video` or `Audio`, and returns it cut into tiles for the encoder."""

    def fewest_tokens(self, extent: Extent, settings: Mapping[str, Any]) -> int | None:
        """Returns the fewest tokens to which the engine may shrink this item to fit it into the context.

        None means that the item is never shrunk automatically.
        """
        return None

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Raises `RequestError` if `settings` has a key that this family does not read, or a bad value."""
        self.layout(Extent(1, 1), settings, sys.maxsize)

    def video_defaults(self) -> Mapping[str, Any]:
        """Returns the default fields of `FrameSampling`, as the checkpoint's video processor sets them."""
        return EVEN_SAMPLING._asdict()

    def frame_indices(
        self, seconds: float, available: int, sampling: FrameSampling, frame_limit: int
    ) -> Sequence[int]:
        """Returns the indices of the frames that the family's processor samples from a video file.

        The file is `seconds` long and has `available` frames. At most `frame_limit` indices are returned.
        """
        return evenly_spaced(seconds, available, sampling, frame_limit)

    def frames_within(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> int:
        """Returns how many of a video's frames fit in `max_tokens` at a resolution that is still useful."""
        return extent.frames


class Family(ABC):
    """A family is one model architecture: it reads a checkpoint's config, describes the model and loads it.

    A subclass sets `max_positions`, `head_counts` and `kv_heads` in `__init__`, and implements `describe` and
    `load`. A family with media also sets `inputs`, `media_tensors` and `encoder_spec`, and overrides
    `prompter`.
    """

    max_positions: int  # This is the longest context that the model supports, in tokens.
    # The tensor-parallel size must divide each of these: the query heads of the decoder and of the encoder,
    # and the number of experts if there are any.
    head_counts: tuple[int, ...]
    # This counts the KV heads of a decoder layer, over all ranks. If the layers differ, it has each count.
    kv_heads: int | tuple[int, ...]
    has_experts = False  # This is true for a mixture-of-experts model.
    # If an image's tokens attend to each other in both directions, as in Gemma 3, a prefill step must hold at
    # least this many tokens, because no chunk may end inside an image.
    whole_item_tokens = 0
    inputs: Mapping[str, MediaInput] = {}  # The keys are "image", "video" or "audio".
    needs_media = False  # This is true for a model that cannot continue a prompt of text alone.
    encoder_spec = EncoderSpec()  # This says which pieces may share an encoder call.
    audio_encoder_spec = EncoderSpec()  # This replaces `encoder_spec` for the pieces that have `is_audio`.
    # A decoder that fills several cards leaves no memory for copies of the encoder or for stacked calls, and
    # takes so much longer than the encoder that they would gain little.
    has_large_decoder = False
    # If this is true, a `max_model_len` above `max_positions` is lowered to it, and is not an error.
    context_is_fixed = False
    default_prefill_seqs = 4  # This is the default of `max_num_prefill_seqs`.
    default_max_items: Mapping[str, int] = {}  # These counts replace the defaults of `limit_mm_per_prompt`.
    default_sampling: Mapping[str, Any] = {}  # These `SamplingParams` fields are the family's defaults.
    # This regular expression matches checkpoint tensors that no output depends on. The loader refuses a
    # checkpoint with any other tensor that `load` did not read. The default, "(?!)", matches nothing.
    unused_tensors = "(?!)"
    # This regular expression matches the tensors that only media needs. They stay on disk if the limits allow
    # no media.
    media_tensors = "(?!)"
    head_tensor = "lm_head.weight"  # This is the name of the LM head's weight.
    # Releases of transformers name the same tensor differently. This maps a regular expression for an older
    # prefix to the current prefix, and `current_name` applies it.
    old_prefixes: Mapping[str, str] = {}

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        """Reads the checkpoint's config files, and no weights.

        `processor_settings` is the engine's `mm_processor_kwargs`.
        """

    @abstractmethod
    def describe(self, limits: Limits) -> ModelSpec:
        """Returns the spec of the whole model, before it is sharded for tensor parallelism.

        The spec's `media` must be None if the limits allow no media.
        """

    @abstractmethod
    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, Encoder | None]:
        """Builds this rank's decoder and encoder from the weights.

        If the spec has no media, the encoder is None and the weights that only media needs are not read.
        """

    def encoder_copies(self, limits: Limits, ranks: int) -> int:
        """Returns `ranks` if each rank should hold a whole encoder, or 1 if the ranks should split one.

        Two cards have a single link, on which a split encoder's all-reduces take longer than the half of the
        matmuls that they save. More cards have more links, and each computes a smaller share.
        """
        return ranks if ranks == 2 and not self.has_large_decoder else 1

    def encoder_weights(self, weights: Weights, limits: Limits) -> Weights:
        """Returns the view from which `load` builds the encoder, which is whole if each rank has a copy."""
        return replace(weights, is_whole=self.encoder_copies(limits, weights.backend.group.size) > 1)

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        """Returns the `Prompter` that builds this model's prompts. The default suits a text-only model."""
        return Prompter(tokenizer, {})

    @property
    def tower_tensors(self) -> str:
        """Returns a regex for the encoder's and projector's tensors, which `quantization` leaves alone."""
        return self.media_tensors

    def idle_tower_tensors(self, limits: Limits) -> str:
        """Returns a regex for the tensors that stay on disk because the limits forbid their tower's media."""
        return "(?!)" if limits.allows_media else self.media_tensors

    def current_name(self, name: str) -> str:
        """Returns a tensor's name with an older transformers prefix replaced by the current one.

        Names are compared in this form, because a checkpoint and its LoRA adapters may have been saved by
        different releases of transformers.
        """
        for old, new in self.old_prefixes.items():
            if match := re.match(old, name):
                return new + name[match.end() :]
        return name

    @property
    def parallel_sizes(self) -> list[int]:
        """Returns the tensor-parallel sizes at which this model can run.

        A size must divide every entry of `head_counts`. It must also divide the KV heads, or be a multiple of
        their number, in which case each KV head is replicated.
        """
        kv_heads = self.kv_heads if isinstance(self.kv_heads, tuple) else (self.kv_heads,)
        return [
            size
            for size in range(1, min(self.head_counts) + 1)
            if not any(count % size for count in self.head_counts)
            and not any(count % size and size % count for count in kv_heads)
        ]

    def encoder_within(self, limits: Limits, media: MediaSpec, item: Media, ranks: int) -> EncoderSpec:
        """Returns the spec of the tower that encodes `item`, with copies and calls that suit the limits.

        A call takes no more tiles than one step's prompts have, and a large call no more than one context.
        """
        spec = self.audio_encoder_spec if item.pieces[0].is_audio else self.encoder_spec
        step_tiles = limits.max_num_prefill_seqs * media.request_blocks
        context_tiles = max(TILES_AT_ONCE, cdiv(limits.max_model_len, media.block_size))
        return replace(
            spec,
            packed_tiles=min(spec.packed_tiles, step_tiles, context_tiles),
            stacked_pieces=0 if self.has_large_decoder else min(spec.stacked_pieces, step_tiles),
            copies=self.encoder_copies(limits, ranks),
        )

    def spec(self, limits: Limits, ranks: int) -> ModelSpec:
        """Returns the spec of one rank's shard, or raises `ConfigError` if `ranks` cannot split the model."""
        if ranks not in self.parallel_sizes:
            raise ConfigError(
                f"tensor_parallel_size {ranks} does not divide this model's attention heads or experts; "
                f"these sizes do: {', '.join(map(str, self.parallel_sizes))}"
            )
        return self.describe(limits).without_unused_windows(limits.max_model_len).sharded(ranks)
