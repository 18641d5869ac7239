"""Models that think before they answer, between <think> and </think>."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import numpy as np

from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, Request, TokenMask

_OPENING = "<think>"
_CLOSING = "</think>"


class ThinkingPhase(Enum):
    MAY_THINK = auto()
    THINKS = auto()
    HAS_THOUGHT = auto()  # and only the gap before the answer has come since
    ANSWERS = auto()


class Thinking(NamedTuple):
    opening_id: int
    closing_id: int
    gap_id: int  # the blank line after the thinking
    turn_ids: frozenset[int]  # the special tokens, some of which part the turns

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Thinking | None":
        """If the tags are tokens of this model."""
        opening, closing, gap = map(tokenizer.encode, (_OPENING, _CLOSING, "\n\n"))
        if not len(opening) == len(closing) == 1:
            return None
        special = (key for key, token in tokenizer.reference.added_tokens_decoder.items() if token.special)
        return cls(opening[0], closing[0], gap[-1], frozenset(special))

    def phase_after(self, prompt_ids: Sequence[int]) -> ThinkingPhase:
        """The last turn may have opened the thinking, or closed it, as a template does to switch it off."""
        for token in reversed(prompt_ids):
            if token in (self.opening_id, self.closing_id):
                return ThinkingPhase.THINKS if token == self.opening_id else ThinkingPhase.ANSWERS
            if token in self.turn_ids:
                break
        return ThinkingPhase.MAY_THINK

    def before(
        self, request: Request, vocab_size: int, budget: int | None, ends_call: Callable[[int], bool] | None
    ) -> Callable[[], Constraint]:
        """Returns a constraint that ends the thinking after `budget` tokens, and binds only the answer.

        A constrained answer must follow the thinking, unless `ends_call` finds a call in its place.
        """
        every = np.ones(vocab_size, bool)
        free = every.copy()
        if request.constraint:
            free[[token for token in request.stop_ids if token < vocab_size]] = False
        masks = _Masks(*map(TokenMask.of, (free, every, np.arange(vocab_size) == self.closing_id)))
        answer = request.constraint or partial(_Unconstrained, masks.free)
        phase = self.phase_after(request.token_ids)
        return partial(_AfterThinking, self, phase, masks, budget, ends_call, answer)


class _Masks(NamedTuple):
    """The tokens that may come next while the model thinks."""

    free: TokenMask
    after_call: TokenMask
    closing: TokenMask  # once the budget is spent


class _Unconstrained(NamedTuple):
    mask: TokenMask

    def allowed(self) -> TokenMask:
        return self.mask

    def accept_token(self, token_id: int) -> None:
        pass


class _AfterThinking:
    def __init__(
        self,
        thinking: Thinking,
        phase: ThinkingPhase,
        masks: _Masks,
        budget: int | None,
        ends_call: Callable[[int], bool] | None,
        constraint: Callable[[], Constraint],
    ) -> None:
        self._thinking = thinking
        self._phase = phase
        self._masks = masks
        self._free = masks.free
        self._ends_call = ends_call
        self._tokens_left = math.inf if budget is None else budget
        self._answer = constraint()

    def allowed(self) -> TokenMask | Future[TokenMask]:
        if self._phase is ThinkingPhase.THINKS:
            return self._free if self._tokens_left > 0 else self._masks.closing
        mask = self._answer.allowed()
        if self._phase is ThinkingPhase.ANSWERS:
            return mask
        assert isinstance(mask, TokenMask)  # a grammar's first is at hand
        extra = self._thinking.opening_id if self._phase is ThinkingPhase.MAY_THINK else self._thinking.gap_id
        bits = bytearray(mask.bits)
        bits[extra // 8] |= 1 << extra % 8
        return TokenMask(bytes(bits))

    def accept_token(self, token_id: int) -> None:
        phase = self._phase
        if phase is ThinkingPhase.THINKS:
            self._tokens_left -= 1
            has_called = self._ends_call and self._ends_call(token_id)
            self._free = self._masks.after_call if has_called else self._masks.free
            self._phase = ThinkingPhase.HAS_THOUGHT if token_id == self._thinking.closing_id else phase
        elif phase is ThinkingPhase.MAY_THINK and token_id == self._thinking.opening_id:
            self._phase = ThinkingPhase.THINKS
        else:
            self._phase = ThinkingPhase.ANSWERS
            if not (phase is ThinkingPhase.HAS_THOUGHT and token_id == self._thinking.gap_id):
                self._answer.accept_token(token_id)


class ThinkingReader:
    """Parts a stream of text into thinking and answer, without the tags and the newlines around them."""

    def __init__(self, phase: ThinkingPhase) -> None:
        self.phase = phase
        self._held = ""
        self._has_thinking = False

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        text = self._held + text
        self._held = ""
        thinking = ""
        if self.phase is ThinkingPhase.MAY_THINK:
            start = text.lstrip()
            if start.startswith(_OPENING):
                self.phase = ThinkingPhase.THINKS
                text = start.removeprefix(_OPENING)
            elif _OPENING.startswith(start) and not is_last:
                self._held = text
                return "", ""
            else:
                self.phase = ThinkingPhase.ANSWERS
        if self.phase is ThinkingPhase.THINKS:
            thinking, closing, text = text.partition(_CLOSING)
            if closing:
                self.phase = ThinkingPhase.HAS_THOUGHT
            thinking = self._certain(thinking, is_whole=bool(closing) or is_last)
        if self.phase is ThinkingPhase.HAS_THOUGHT and (text := text.lstrip("\n")):
            self.phase = ThinkingPhase.ANSWERS
        return thinking, text

    def _certain(self, thinking: str, is_whole: bool) -> str:
        """It holds back what may yet turn out to end the thinking."""
        if not self._has_thinking:
            thinking = thinking.lstrip("\n")
        tag_start = 0 if is_whole else max(n for n in range(len(_CLOSING)) if thinking.endswith(_CLOSING[:n]))
        certain = thinking[: len(thinking) - tag_start].rstrip("\n")
        self._held = "" if is_whole else thinking[len(certain) :]
        self._has_thinking |= bool(certain)
        return certain
