"""This module defines the interface of a draft head, a small network that reads its target's hidden states.

A head turns a pair, of the target's state at token i and the embedding of token i + 1, into logits for token
i + 2. It also returns a state of its own, which stands in for the target's in the pair of the next draft.

`HeadFamily` reads config files, as `Family` does for a model, and loads the `DraftHead`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hpu_mm.backends.attention import Attention, KVCache
from hpu_mm.config import Limits
from hpu_mm.layers.attention.batch import ForwardBatch
from hpu_mm.layers.attention.rotary import CosSin
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.models.protocol import Decoder
from hpu_mm.spec import HeadSpec, ModelSpec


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
