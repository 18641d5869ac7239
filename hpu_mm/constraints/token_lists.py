"""`allowed_token_ids` and `bad_words` as token masks, which are inputs of one shape."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, Request, TokenMask
from hpu_mm.sampling_params import SamplingParams

_NOTHING_LEFT = "allowed_token_ids and bad_words leave no token that the answer may take; allow more"


class TokenLists:
    """As in vLLM, a word is banned by its last token, once the answer ends with its other tokens."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.params = params
        self._bans: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens before
        for word in params.bad_words or ():
            for spelling in (word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,):
                if (token_ids := tokenizer.encode(spelling)) and token_ids[-1] < vocab_size:
                    self._bans[tuple(token_ids[:-1])].append(token_ids[-1])
        allowed = np.full(vocab_size, params.allowed_token_ids is None)
        allowed[list(params.allowed_token_ids or ())] = True
        allowed[self._bans.pop((), [])] = False
        self._bits = np.packbits(allowed, bitorder="little")
        self._lengths = sorted(set(map(len, self._bans)))
        self._allowed = allowed

    def on_top_of(self, request: Request) -> Callable[[], Constraint]:
        """The request's own constraint, narrowed."""
        stops = sum(self._allowed[token] for token in request.stop_ids if token < len(self._allowed))
        if request.params.min_tokens and stops == self._allowed.sum():
            raise RequestError("min_tokens bans all of allowed_token_ids; allow more")
        constraint = partial(_Narrowed, self, request.constraint)
        if isinstance(first := constraint().allowed(), Future):
            first.result()
        return constraint

    def bits_after(self, answer: list[int]) -> NDArray[np.uint8]:
        bits = self._bits.copy()
        for length in self._lengths:
            for token in self._bans.get(tuple(answer[-length:]), ()):
                bits[token // 8] &= 0xFF ^ (1 << token % 8)
        return bits


class _Narrowed:
    def __init__(self, lists: TokenLists, constraint: Callable[[], Constraint] | None) -> None:
        self._lists = lists
        self._inner = constraint() if constraint else None
        self._answer: list[int] = []

    def accept_token(self, token_id: int) -> None:
        self._answer.append(token_id)
        if self._inner:
            self._inner.accept_token(token_id)

    def allowed(self) -> TokenMask | Future[TokenMask]:
        """Only a future may fail, as this runs inside the step loop."""
        bits = self._lists.bits_after(self._answer)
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
    both = bits & np.frombuffer(mask.bits, np.uint8, len(bits))
    return mask._replace(bits=both.tobytes()) if both.any() else None
