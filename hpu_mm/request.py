"""A validated request: token ids, preprocessed media and sampling parameters. It never changes."""

import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hpu_mm.media import Media
from hpu_mm.sampling_params import SamplingParams

UNTIL_THE_END = sys.maxsize


@dataclass(frozen=True)
class MediaSpan:
    """The tokens `start` to `end` read `media`: by cross-attention, or spliced in at `positions`."""

    media: Media
    start: int
    end: int
    positions: tuple[int, ...] = ()


class TokenMask(NamedTuple):
    bits: bytes  # one for each token that is allowed, lowest first
    argument: int = 0  # for `Decoder.process_logits`

    @classmethod
    def of(cls, allowed: NDArray[np.bool_], argument: int = 0) -> "TokenMask":
        return cls(np.packbits(allowed, bitorder="little").tobytes(), argument)


class Constraint(Protocol):
    """Follows one answer."""

    def allowed(self) -> TokenMask | Future[TokenMask]:
        """A mask that may be costly is computed in another thread. Its `RequestError` ends the answer."""

    def accept_token(self, token_id: int) -> None: ...


class StopScope(Protocol):
    """Follows one answer's text, and tells where stop strings count: not in thinking, nor in a tool call."""

    undecided: int  # the index from which the text may yet turn out either way

    def feed(self, text: str, is_last: bool) -> list[range]:
        """Takes the next text. Returns the stretches of the whole text in which stop strings count so far."""


class ForcedTokens:
    """A constraint that makes the engine decode, and so score, the given tokens."""

    def __init__(self, token_ids: Sequence[int], vocab_size: int) -> None:
        self._left = list(token_ids)
        self._vocab_size = vocab_size

    def allowed(self) -> TokenMask:
        return TokenMask.of(np.arange(self._vocab_size) == self._left[0])

    def accept_token(self, token_id: int) -> None:
        self._left.pop(0)


class Positions(Protocol):
    """Where a sequence's tokens stand in the rotary table, for a family in which that is not their index."""

    def get(self, start: int, end: int, length: int) -> Sequence[Sequence[int]]:
        """[axes, tokens], for those tokens of a sequence that has `length`. Empty for their indices."""

    def version(self, length: int) -> int:
        """If this changes as a sequence grows, its earlier tokens have moved, and are computed again."""


class Conventions(NamedTuple):
    """How an adapter's prompts and answers looked in training, where its own files say so."""

    chat_templates: tuple[str, ...] = ()
    end_ids: frozenset[int] = frozenset()  # they end an answer, beside those of the base model
    preprocessing: Mapping[str, Any] = {}  # defaults for `mm_processor_kwargs`


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter on the host, checked against the model."""

    key: bytes  # of its content: equal keys give equal results
    factors: Mapping[str, tuple[Any, Any]]  # the tensors A and B, by module
    conventions: Conventions = field(default_factory=Conventions)


class RequestOptions(NamedTuple):
    """What a caller asks for, beside the prompt and its sampling."""

    adapter: Adapter | None = None
    cache_salt: str | None = None
    priority: int = 0


@dataclass(frozen=True, eq=False)
class Request:
    token_ids: tuple[int, ...]
    params: SamplingParams
    spans: tuple[MediaSpan, ...] = ()
    stop_ids: frozenset[int] = frozenset()  # the request's own, and the model's unless it ignores them
    prompt: str | None = None
    constraint: Callable[[], Constraint] | None = None
    stop_scope: Callable[[], StopScope] | None = None  # by default, stop strings count everywhere
    is_shrunk_to_fit: bool = False  # its media would be larger in a longer context
    is_probe: bool = False  # it only serves another request, so the metrics leave it out
    masked_logprobs: bool = False  # among the tokens that the constraint allows
    returns_cross_attention: bool = False  # each token comes with the weights of the alignment heads
    positions: Positions | None = None
    adapter: Adapter | None = None
    cache_salt: bytes = b""  # hashed
    priority: int = 0  # lower goes first

    @property
    def adapter_key(self) -> bytes:
        return self.adapter.key if self.adapter else b""

    @property
    def cache_scope(self) -> bytes:
        """Requests share cached blocks and media only within one scope."""
        return self.adapter_key + self.cache_salt

    @property
    def media_bytes(self) -> int:
        return sum(span.media.nbytes for span in self.spans)
