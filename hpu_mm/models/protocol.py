"""What a model family gives the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from PIL.Image import Image
from torch import Tensor

from hpu_mm.backends.base import CrossAttention, KeyValues, SelfAttention
from hpu_mm.checkpoint import Checkpoint
from hpu_mm.config import Limits
from hpu_mm.layers.rotary import Angles
from hpu_mm.layers.weights import Weights
from hpu_mm.request import Media, MediaSpan

Part = dict[str, str]  # of a message, as chat templates take it: {"type": "text", "text": ...} or an image
Tokenize = Callable[[str], list[int]]


@dataclass(frozen=True)
class MediaSpec:
    cross_attention: bool  # or else the results are spliced in as the embeddings of tokens
    page_size: int  # slots that one tile fills
    slot_shapes: tuple[tuple[int, ...], ...]  # one for each tensor that the encoder returns
    largest: Media  # both the declared worst case and the profile run's dummy data


@dataclass(frozen=True)
class ModelSpec:
    """All that can be known from the config files alone."""

    vocab_size: int  # tokens that have a logit
    embedded_tokens: int
    hidden_size: int
    max_positions: int
    kv_layers: int
    kv_shape: tuple[int, int]  # heads, dim
    media: MediaSpec | None = None


class SelfLayer(ABC):
    @abstractmethod
    def forward(
        self, hidden: Tensor, angles: Angles, attention: SelfAttention, cache: KeyValues
    ) -> Tensor: ...


class CrossLayer(ABC):
    """Gets only the tokens that see media. For all others the layer is the identity."""

    @abstractmethod
    def forward(self, hidden: Tensor, attention: CrossAttention, cache: KeyValues) -> Tensor: ...


class Decoder(Protocol):
    """Tokens are packed: `hidden` is [tokens, width], whichever sequences they belong to."""

    layers: Sequence[SelfLayer | CrossLayer]

    def embed(self, token_ids: Tensor) -> Tensor: ...

    def angles(self, positions: Tensor) -> Angles: ...

    def logits(self, hidden: Tensor) -> Tensor: ...


class Encoder(Protocol):
    def __call__(self, tiles: Tensor, info: Tensor) -> Sequence[Tensor]:
        """From a `MediaPiece`, perhaps with padding tiles, to [tiles x page size, *slot shape] tensors.

        These are the embeddings to splice in, or the keys and values of each cross layer in turn.
        """


class Model(NamedTuple):
    spec: ModelSpec
    decoder: Decoder
    encoder: Encoder | None = None


class ImageInput(Protocol):
    """How images become tiles, and where they stand in a prompt."""

    token_id: int

    def prepare(self, image: Image, key: bytes, settings: Mapping[str, Any]) -> Media:
        """`settings` are a request's own `mm_processor_kwargs`."""

    def place(
        self, token_ids: list[int], items: Sequence[Media], tokenize: Tokenize
    ) -> tuple[list[int], list[MediaSpan]]:
        """The final prompt, from one that has a `token_id` for each item."""


class Family(ABC):
    spec: ModelSpec
    images: ImageInput | None = None

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        """Reads the config files, and no weights."""

    @abstractmethod
    def load(self, weights: Weights, limits: Limits) -> Model:
        """If the limits allow no images, the weights that only images need stay on disk."""

    def message_content(self, parts: list[Part]) -> str | list[Part]:
        """A message's parts in the form that the family's chat templates expect."""
        if all(part["type"] == "text" for part in parts):
            return "\n".join(part["text"] for part in parts)
        return parts
