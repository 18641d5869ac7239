"""What a model family gives the engine."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hpu_mm.backends.attention import Attention, KVCache
from hpu_mm.config import Limits
from hpu_mm.errors import ConfigError
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.attention.rotary import CosSin
from hpu_mm.layers.lora import AdapterMask, Adapters
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import EVEN_SAMPLING, Extent, FrameSampling, Media, evenly_spaced
from hpu_mm.models.prompts import Prompter
from hpu_mm.spec import ModelSpec


class DecoderLayer(Protocol):
    attn: Attention

    def forward(self, hidden: Tensor, batch: ForwardBatch, cache: KVCache) -> Tensor:
        """`hidden` is [tokens, hidden size], with the tokens of all sequences packed end to end."""


class Decoder(ABC):
    layers: Sequence[DecoderLayer]  # one for each of the spec's `attention`
    rotary_tables: Sequence[Callable[[Tensor], CosSin]] = ()  # from positions of [axes, tokens]

    @abstractmethod
    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor: ...

    @abstractmethod
    def logits(self, hidden: Tensor, adapters: AdapterMask) -> Tensor: ...

    def process_logits(self, logits: Tensor, arguments: Tensor) -> Tensor:
        """A family's own logits processor, after the token masks. `arguments` has each mask's, or 0."""
        return logits


class Encoder(Protocol):
    def __call__(self, tiles: Tensor, info: Tensor, adapters: AdapterMask) -> Sequence[Tensor]:
        """From a `MediaPiece`, perhaps with padding tiles, to [tiles x block size, *slot shape] tensors.

        `info` is the piece's `info`, then its `labels`, which are zeros for padding. The results are
        those of the spec's `features`.
        """


class Model(NamedTuple):
    spec: ModelSpec
    decoder: Decoder
    encoder: Encoder | None = None
    adapters: Adapters | None = None


class MediaInput(ABC):
    """`settings` are an item's own. An item of more than `max_tokens` may be shrunk, or refused."""

    takes_pixel_limits = False  # or else an image is resized to them before `prepare` gets it

    @abstractmethod
    def layout(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> Media:
        """What `prepare` gives for an item of that size, but with `blank_tiles`."""

    @abstractmethod
    def prepare(self, content: Any, settings: Mapping[str, Any], max_tokens: int) -> Media:
        """Cuts a PIL image, a `Video` or an `Audio` into tiles."""

    def fewest_tokens(self, extent: Extent, settings: Mapping[str, Any]) -> int | None:
        """Returns the lowest `max_tokens` to which the item is scaled unasked, or None if it never is."""
        return None

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Raises `RequestError` for a setting that this family does not read."""
        self.layout(Extent(1, 1), settings, sys.maxsize)

    def video_defaults(self) -> Mapping[str, Any]:
        """Returns the fields of `FrameSampling` that the checkpoint's video processor has."""
        return EVEN_SAMPLING._asdict()

    def frame_indices(
        self, seconds: float, available: int, sampling: FrameSampling, frame_limit: int
    ) -> Sequence[int]:
        """Returns the frames of a file that the family's processor takes, but no more than `most`."""
        return evenly_spaced(seconds, available, sampling, frame_limit)

    def frames_within(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> int:
        """Returns how many frames of that video are still worth seeing in `max_tokens`."""
        return extent.frames


class Family(ABC):
    max_positions: int
    head_counts: tuple[
        int, ...
    ]  # what ranks must divide: the query heads of each transformer, and any experts
    kv_heads: int
    has_experts = False
    whole_item_tokens = 0  # of an item whose tokens see each other, and so must share a step
    inputs: Mapping[str, MediaInput] = {}  # by kind of media
    context_is_fixed = False  # so a larger `max_model_len` is cut to `max_positions`, and is no mistake
    default_sampling: Mapping[str, Any] = {}
    # Patterns for the tensors that no answer depends on, and for those that only media needs.
    unused_tensors = "(?!)"
    media_tensors = "(?!)"
    head_tensor = "lm_head.weight"
    old_prefixes: Mapping[str, str] = {}  # patterns of earlier releases of transformers, and today's for each

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        """Reads the config files, and no weights."""

    @abstractmethod
    def describe(self, limits: Limits) -> ModelSpec:
        """Of the whole model. If the limits allow no media, it has none."""

    @abstractmethod
    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, Encoder | None]:
        """If the spec has no media, the weights that only media need stay on disk."""

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        return Prompter(tokenizer, {})

    @property
    def tower_tensors(self) -> str:
        """The pattern for the encoder and its projector, which are not quantized."""
        return self.media_tensors

    def current_name(self, name: str) -> str:
        """A checkpoint and its adapters need not come from the same release of transformers."""
        for old, new in self.old_prefixes.items():
            if match := re.match(old, name):
                return new + name[match.end() :]
        return name

    @property
    def parallel_sizes(self) -> list[int]:
        return [
            size
            for size in range(1, min(self.head_counts) + 1)
            if not any(count % size for count in self.head_counts)
            and not (self.kv_heads % size and size % self.kv_heads)
        ]

    def spec(self, limits: Limits, ranks: int) -> ModelSpec:
        """Of one rank's share."""
        if ranks not in self.parallel_sizes:
            raise ConfigError(
                f"tensor_parallel_size {ranks} does not divide this model's attention heads or experts; "
                f"these sizes do: {', '.join(map(str, self.parallel_sizes))}"
            )
        return self.describe(limits).without_unused_windows(limits.max_model_len).sharded(ranks)
