"""This module turns `allowed_token_ids` and `bad_words` into token masks.

A mask has the same shape however long the lists are, so the lists cause no recompilation on the device.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, ConstraintSpec, Request, TokenMask, fork_of, guess_of

_NOTHING_LEFT = "allowed_token_ids and bad_words leave no token that the answer may take; allow more"


@dataclass(frozen=True)
class TokenListsSpec(ConstraintSpec):
    """This spec limits an answer to the allowed tokens and bans the bad words, on top of `inner`."""

    allowed_ids: bytes  # int32 token ids, which hash and unpickle quickly as bytes; empty allows all
    bad_words: tuple[str, ...]
    min_tokens_bans: frozenset[int] | None  # the stop tokens that `min_tokens` bans, or None if it is 0
    inner: ConstraintSpec | None

    @classmethod
    def of(cls, request: Request) -> "TokenListsSpec":
        """Returns the spec that narrows the request's constraint by the lists in its sampling parameters."""
        params = request.params
        return cls(
            np.array(params.allowed_token_ids or (), np.int32).tobytes(),
            tuple(map(str.__str__, params.bad_words or ())),  # The core cannot load a subclass of `str`.
            request.stop_ids if params.min_tokens else None,
            request.constraint,
        )


class _TokenLists:
    """This class computes the bitmask of the tokens that `allowed_token_ids` and `bad_words` permit next.

    As in vLLM, a bad word's last token is banned whenever the answer ends with the word's other tokens. The
    constructor raises `RequestError` if `min_tokens` would ban every allowed token.
    """

    def __init__(self, spec: TokenListsSpec, tokenizer: Tokenizer, vocab_size: int) -> None:
        # This maps the leading tokens of a bad word to the last tokens that are banned after them.
        self._bans: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in spec.bad_words:
            for spelling in (word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,):
                if (token_ids := tokenizer.encode(spelling)) and token_ids[-1] < vocab_size:
                    self._bans[tuple(token_ids[:-1])].append(token_ids[-1])
        allowed = np.full(vocab_size, not spec.allowed_ids)
        allowed[np.frombuffer(spec.allowed_ids, np.int32)] = True
        allowed[self._bans.pop((), [])] = False
        if spec.min_tokens_bans is not None:
            allowed_stops = sum(allowed[token] for token in spec.min_tokens_bans if token < vocab_size)
            if allowed_stops == allowed.sum():
                raise RequestError("min_tokens bans all of allowed_token_ids; allow more")
        self._bits = np.packbits(allowed, bitorder="little")
        self._prefix_lengths = sorted(set(map(len, self._bans)))
        self.tail_length = max(self._prefix_lengths, default=1)  # No earlier token affects the bans.

    def bits_after(self, tail: tuple[int, ...]) -> NDArray[np.uint8]:
        """Returns the bitmask of the tokens that the lists allow after an answer that ends with `tail`."""
        bits = self._bits.copy()
        for length in self._prefix_lengths:
            for token in self._bans.get(tail[-length:], ()):
                bits[token // 8] &= 0xFF ^ (1 << token % 8)
        return bits


def compile_token_lists(
    spec: TokenListsSpec, new_inner: Callable[[], Constraint] | None, tokenizer: Tokenizer, vocab_size: int
) -> Callable[[], Constraint]:
    """Tokenizes the bad words, and returns a function that makes one sequence's constraint."""
    return partial(_TokenListsConstraint, _TokenLists(spec, tokenizer, vocab_size), new_inner)


class _TokenListsConstraint:
    """This constraint intersects the token lists' mask with the mask of an inner constraint, if any."""

    def __init__(self, lists: _TokenLists, new_inner: Callable[[], Constraint] | None) -> None:
        self._lists = lists
        self._inner = new_inner() if new_inner else None
        self._tail: tuple[int, ...] = ()  # the answer's last tokens

    def accept_token(self, token_id: int) -> None:
        self._tail = (*self._tail, token_id)[-self._lists.tail_length :]
        if self._inner:
            self._inner.accept_token(token_id)

    def guess(self, mask: TokenMask) -> int | None:
        return guess_of(self._inner, mask)

    def fork(self) -> Constraint | None:
        fork = copy.copy(self)
        fork._inner = self._inner and fork_of(self._inner)
        return None if self._inner and not fork._inner else fork

    def allowed(self) -> TokenMask | Future[TokenMask]:
        """Returns the next mask. An empty mask gives a failed future, as raising would stop the step loop."""
        bits = self._lists.bits_after(self._tail)
        inner = self._inner.allowed() if self._inner else TokenMask(bits.tobytes())
        if isinstance(inner, TokenMask) and (mask := _intersection(bits, inner)):
            return mask
        result: Future[TokenMask] = Future()
        result.set_running_or_notify_cancel()

        def finish(done: Future[TokenMask]) -> None:
            if not (error := done.exception()) and (mask := _intersection(bits, done.result())):
                result.set_result(mask)
            else:
                result.set_exception(error or RequestError(_NOTHING_LEFT))

        if isinstance(inner, Future):
            inner.add_done_callback(finish)
        else:
            result.set_exception(RequestError(_NOTHING_LEFT))
        return result


def _intersection(bits: NDArray[np.uint8], mask: TokenMask) -> TokenMask | None:
    """Returns the mask of the tokens that both allow, or None if there are no such tokens."""
    both = bits & np.frombuffer(mask.bits, np.uint8, len(bits))
    return TokenMask(both.tobytes()) if both.any() else None
