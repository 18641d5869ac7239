"""A `Request` holds one validated prompt: its token ids, preprocessed media and sampling parameters.

A request is immutable plain data, so it can be pickled into the engine's process. Rules that keep state while
an answer is generated appear here as specs, from which each sequence starts its own running object.
"""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hpu_mm.media import Media
from hpu_mm.outputs import DroppedMedia
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.sampling_params import SamplingParams

UNTIL_THE_END = sys.maxsize  # the `MediaSpan.end` of media that every generated token attends to


@dataclass(frozen=True)
class MediaSpan:
    """A media span ties one media item to the tokens from `start` up to `end`, which read the item.

    The tokens read it through cross-attention, or its embeddings replace the placeholders at `positions`.
    """

    media: Media
    start: int
    end: int
    positions: tuple[int, ...] = ()

    @cached_property
    def bidirectional_runs(self) -> list[range]:
        """Returns the runs of adjacent placeholders, such as an image or each frame of a video.

        In a layer with `bidirectional_media`, the tokens of one run all attend to each other.
        """
        if self.media.is_causal or not self.positions:
            return []
        positions = self.positions
        breaks = (i for i in range(1, len(positions)) if positions[i] != positions[i - 1] + 1)
        return [range(positions[a], positions[b - 1] + 1) for a, b in pairwise((0, *breaks, len(positions)))]


class TokenMask(NamedTuple):
    """A token mask tells the sampler which tokens of the vocabulary may come next."""

    bits: bytes  # one bit per token id, least significant bit first; a set bit allows the token

    @classmethod
    def of(cls, allowed: NDArray[np.bool_]) -> "TokenMask":
        """Packs an array with one boolean per token id into a mask."""
        return cls(np.packbits(allowed, bitorder="little").tobytes())

    def allows(self, token_id: int) -> bool:
        return bool(self.bits[token_id // 8] >> token_id % 8 & 1)

    def only_token(self) -> int | None:
        """Returns the token that the mask forces, or None if the mask leaves a choice."""
        bits = np.frombuffer(self.bits, np.uint8)
        if np.count_nonzero(bits) != 1:
            return None
        index = int(bits.argmax())
        byte = self.bits[index]
        return 8 * index + byte.bit_length() - 1 if byte.bit_count() == 1 else None


class Constraint(Protocol):
    """A constraint follows the tokens of one sequence, and gives the token mask for each decoding step.

    Two more methods are optional, and serve speculative decoding. Without `fork`, the sequence gets no
    drafts. `fork_of` and `guess_of` describe them.
    """

    def allowed(self) -> TokenMask | Future[TokenMask]:
        """Returns the mask for the next token, or a future if a worker thread computes the mask.

        A `RequestError` from the future ends this sequence with an error.
        """

    def accept_token(self, token_id: int) -> None:
        """Advances the constraint past the token that was just sampled."""


def fork_of(constraint: Constraint) -> Constraint | None:
    """Returns the result of the constraint's optional method `fork`, or None if it cannot be forked.

    A fork is a copy that advances on its own. It is made for each draft, once the constraint's mask is ready,
    so its cost must not grow with the answer. The fork replaces the constraint if the draft is accepted.
    """
    fork = getattr(constraint, "fork", None)
    return fork() if fork else None


def guess_of(constraint: Constraint | None, mask: TokenMask) -> int | None:
    """Returns the result of the constraint's optional method `guess`, or None if it has no guess.

    A guess is a likely token among those that `mask` allows next. It is drafted if no proposer has a draft.
    """
    guess = getattr(constraint, "guess", None)
    return guess(mask) if guess else None


@dataclass(frozen=True)
class ConstraintSpec:
    """A constraint spec describes a constraint as hashable, picklable data.

    `ConstraintCompiler.start` turns a spec into a running `Constraint` for each sequence.
    """


@dataclass(frozen=True)
class SelfContainedSpec(ConstraintSpec, ABC):
    """A self-contained spec starts its constraint without a tokenizer, a grammar or any slow work.

    A model family subclasses it to give its answers decoding rules.
    """

    @abstractmethod
    def start(self) -> Constraint:
        """Returns a new constraint for one sequence. The step loop calls this, so it must be fast."""


@dataclass(frozen=True)
class ForcedTokens(SelfContainedSpec):
    """This spec forces the generated tokens to be `token_ids` (teacher forcing), so the engine scores them.

    The spec does not end the sequence, so the request's `max_tokens` must not exceed `len(token_ids)`.
    """

    token_ids: tuple[int, ...]
    vocab_size: int

    def start(self) -> Constraint:
        return _ForcedTokensConstraint(self)


class _ForcedTokensConstraint:
    def __init__(self, spec: ForcedTokens) -> None:
        self._spec = spec
        self._num_accepted = 0

    def allowed(self) -> TokenMask:
        return TokenMask.of(np.arange(self._spec.vocab_size) == self._spec.token_ids[self._num_accepted])

    def accept_token(self, token_id: int) -> None:
        self._num_accepted += 1

    def fork(self) -> Constraint:
        return copy.copy(self)


class StopScope(Protocol):
    """A stop scope reads one answer's text, and tells in which parts of it a stop string ends the answer.

    Stop strings do not count inside the model's thinking or inside a tool call.
    """

    undecided: int  # the character index from which it is not known yet whether stop strings count

    def feed(self, text: str, is_last: bool) -> list[range]:
        """Reads newly generated text, and returns the character ranges in which stop strings count.

        The ranges index all the text that was fed so far, and not only `text`.
        """


class StopScopeSpec(Protocol):
    """A stop scope spec describes a `StopScope` as picklable data."""

    def start(self) -> StopScope:
        """Returns a new stop scope for one answer."""


class Positions(Protocol):
    """A `Positions` object gives the rotary (RoPE) position ids of tokens, where they are not their indices.

    An implementation must be immutable and picklable, because it is a part of the request.
    """

    def get(self, start: int, end: int, length: int) -> Sequence[Sequence[int]]:
        """Returns the position ids, as [axes, tokens], of tokens `start` to `end` in a sequence of `length`.

        An empty result means that the position ids equal the tokens' indices.
        """

    def version(self, length: int) -> int:
        """Returns the id, from 0 to 255, of the position encoding that a sequence of `length` tokens uses.

        LongRoPE, for example, rescales every position past a certain length. When the id changes, the
        scheduler recomputes the sequence's KV cache.
        """


class Conventions(NamedTuple):
    """Conventions record the prompt and answer format that a LoRA adapter's files say it was trained on."""

    chat_templates: tuple[str, ...] = ()
    end_ids: frozenset[int] = frozenset()  # end-of-sequence tokens, in addition to the base model's
    preprocessing: Mapping[str, Any] = {}  # default values for `mm_processor_kwargs`


@dataclass(frozen=True, eq=False)
class Adapter:
    """An `Adapter` is a LoRA adapter in host memory that has been checked against the model."""

    key: bytes  # a hash of the content, so adapters with equal keys give equal results
    factors: Mapping[str, tuple[Any, Any]]  # the low-rank tensors A and B, by module name
    conventions: Conventions = field(default_factory=Conventions)


class RequestOptions(NamedTuple):
    """Request options hold what a caller sets for a request besides its prompt and sampling parameters."""

    adapter: Adapter | None = None
    cache_salt: str | None = None
    priority: int = 0


@dataclass(frozen=True, eq=False)
class Request:
    """A request is a validated prompt with all that the step loop needs to generate its answers."""

    token_ids: tuple[int, ...]
    params: SamplingParams
    spans: tuple[MediaSpan, ...] = ()
    stop_ids: frozenset[int] = frozenset()  # `stop_token_ids`, plus the end tokens unless `ignore_eos` is set
    prompt: str | None = None  # the prompt's text, which is only echoed in the output
    constraint: ConstraintSpec | None = None
    stop_scope: StopScopeSpec | None = None  # None means that stop strings count in the whole answer
    # The text keeps these tokens even with `skip_special_tokens`, since they mark thinking and tool calls.
    marker_ids: frozenset[int] = frozenset()
    is_shrunk_to_fit: bool = False  # True if the media was scaled down to fit into the context
    dropped_media: tuple[DroppedMedia, ...] = ()  # what `truncation` took out of the chat
    is_probe: bool = False  # True for an internal request on behalf of another; the metrics leave it out
    # The family's prompter sets these numbers, and only the family's `Decoder.process_logits` reads them.
    logits_processor_args: tuple[float, ...] = ()
    returns_cross_attention: bool = False  # True if each token comes with the alignment heads' weights
    positions: Positions | None = None
    adapter: Adapter | None = None
    cache_salt: bytes = b""  # the hash of the caller's salt, or empty without one
    priority: int = 0  # a request with a lower value is scheduled first
    # A model with recurrent layers keeps a snapshot of its state before this token, for a chat's next turn.
    last_turn_start: int = 0
    # A request with these parameters ends after its prefill, with a vector or a score in place of tokens.
    pooling: PoolingParams | None = None

    @property
    def adapter_key(self) -> bytes:
        return self.adapter.key if self.adapter else b""

    @property
    def cache_scope(self) -> bytes:
        """Returns the key that requests must have in common to share cached KV blocks and encoded media."""
        return self.adapter_key + self.cache_salt

    @property
    def media_bytes(self) -> int:
        return sum(span.media.nbytes for span in self.spans)
