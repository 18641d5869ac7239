"""This module defines the interface of a draft head, a small network that reads its target's hidden states.

A head turns a pair, of the target's state at token i and the embedding of token i + 1, into logits for token
i + 2. It also returns a state of its own, which stands in for the target's in the pair of the next draft.

`HeadFamily` reads config files, as `Family` does for a model, and loads the `DraftHead`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hpu_mm.backends.attention import Attention, KVCache
from hpu_mm.config import Limits
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.attention.rotary import CosSin
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.models.protocol import Decoder
from hpu_mm.spec import AttentionSpec, ModelSpec


@dataclass(frozen=True)
class HeadSpec:
    """A `HeadSpec` holds all that the runner and the memory planner know about one rank's part of a head."""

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

    @property
    def has_cache(self) -> bool:
        """Tells whether the head keeps keys and values of its own, which decides its positions too.

        With a cache, the pair of state i has the target's position i and cache slot i, and each further draft
        moves on by one. Without one, every draft has the position of the sequence's last token, and attends
        to the tokens before that one, whose keys and values the target has written.
        """
        return self.attention[0].kv_layer is None


class DraftHead(ABC):
    """A draft head is one rank's part of the loaded network. Its tensors are [tokens, width]."""

    attention: Sequence[Attention]  # There is one for each entry of `HeadSpec.attention`.
    # Each table takes the target's positions, as [`ModelSpec.position_axes`, tokens].
    rotary_tables: Sequence[Callable[[Tensor], CosSin]]

    @abstractmethod
    def states(self, tapped: Sequence[Tensor]) -> Tensor:
        """Returns the tokens' states, given the target's hidden states at each of `HeadSpec.taps`."""

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """Returns the embeddings of tokens, whose ids are the target's."""

    def keys_and_values(self, states: Tensor, embeddings: Tensor, rope: CosSin) -> tuple[Tensor, Tensor]:
        """Returns what `forward` would write to the cache for these pairs, as [tokens, KV heads, head dim].

        The head has one layer, so a pair's key and value depend on no other pair, and need no attention.
        """
        raise NotImplementedError("a head whose spec has a cache must override keys_and_values")

    @abstractmethod
    def forward(
        self, states: Tensor, embeddings: Tensor, batches: Sequence[ForwardBatch], caches: Sequence[KVCache]
    ) -> tuple[Tensor, Tensor]:
        """Runs the head on pairs, and returns the input of `logits` and the states for the next draft.

        `batches` and `caches` have an entry for each layer. A layer that owns its cache writes to it.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Returns logits for the target's whole vocabulary, with -inf for tokens that the head leaves out."""


class HeadFamily(ABC):
    """A head family is one kind of head. Its constructor raises if the head does not fit the target."""

    # This regular expression matches the tensors of a head's own checkpoint that `load` may leave unread.
    unused_tensors = "(?!)"

    @abstractmethod
    def describe(self, target: ModelSpec, ranks: int) -> HeadSpec:
        """Returns the spec of one rank's part, or raises `ConfigError` if `ranks` cannot split the head.

        `target` describes one rank's part of the target alone. If its caches are FP8, so is the head's.
        """

    def tensor_files(self, widened_dtype: torch.dtype) -> TensorSource | None:
        """Opens the head's own weights, or returns None if they are in the target's checkpoint."""
        return None

    @abstractmethod
    def load(self, weights: Weights, target: Decoder, spec: HeadSpec, limits: Limits) -> DraftHead:
        """Builds this rank's part, which may share the embedding, LM head and RoPE tables of `target`.

        `weights` has no prefix. It reads `tensor_files`, or the target's checkpoint if there are none.
        """
