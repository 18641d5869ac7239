"""This module limits how long a reasoning model thinks, and delays a structured output until the answer."""

import copy
import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from hpu_mm.chat.thinking import Thinking, ThinkingPhase
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, ConstraintSpec, TokenMask, fork_of, guess_of


@dataclass(frozen=True)
class ThinkingSpec(ConstraintSpec):
    """This spec closes the thinking after `budget` tokens of it, and applies `answer` to what follows.

    If there is an `answer` constraint, the model may not stop while it thinks, unless it has just written
    `call_closing`: a tool call then takes the place of the constrained answer.
    """

    thinking: Thinking
    first_phase: ThinkingPhase  # the phase in which the prompt leaves the model
    budget: int | None  # the most tokens of thinking, or None for no limit
    stop_ids: frozenset[int]
    call_closing: str  # the tag that ends a tool call, or empty if no call may replace the answer
    answer: ConstraintSpec | None


class _ThinkingMasks(NamedTuple):
    """These masks give the tokens that may come next while the model thinks."""

    within_budget: TokenMask
    after_call: TokenMask  # also allows the stop tokens
    budget_spent: TokenMask  # allows only the closing tag


def compile_thinking(
    spec: ThinkingSpec, new_answer: Callable[[], Constraint] | None, tokenizer: Tokenizer, vocab_size: int
) -> Callable[[], Constraint]:
    """Builds the masks for the thinking, and returns a function that makes one sequence's constraint.

    `new_answer` makes the constraint for the text after the thinking, or is None if that text is free.
    """
    any_token = np.ones(vocab_size, bool)
    within_budget = any_token.copy()
    if new_answer:
        within_budget[[token for token in spec.stop_ids if token < vocab_size]] = False
    only_closing = np.arange(vocab_size) == spec.thinking.closing_id
    masks = _ThinkingMasks(*map(TokenMask.of, (within_budget, any_token, only_closing)))
    new_answer = new_answer or partial(_FixedMask, masks.within_budget)
    return partial(_ThinkingConstraint, spec, masks, tokenizer, new_answer)


class _FixedMask(NamedTuple):
    """This constraint gives the same mask at every step."""

    mask: TokenMask

    def allowed(self) -> TokenMask:
        return self.mask

    def accept_token(self, token_id: int) -> None:
        pass

    def fork(self) -> Constraint:
        return self


class _ThinkingConstraint:
    """This constraint counts one sequence's thinking tokens, then hands over to the answer's constraint."""

    def __init__(
        self,
        spec: ThinkingSpec,
        masks: _ThinkingMasks,
        tokenizer: Tokenizer,
        new_answer: Callable[[], Constraint],
    ) -> None:
        self._spec = spec
        self._masks = masks
        self._tokenizer = tokenizer
        self._phase = spec.first_phase
        self._thinking_mask = masks.within_budget
        self._tokens_left = math.inf if spec.budget is None else spec.budget
        self._answer = new_answer()

    def allowed(self) -> TokenMask | Future[TokenMask]:
        if self._phase is ThinkingPhase.THINKS:
            return self._thinking_mask if self._tokens_left > 0 else self._masks.budget_spent
        mask = self._answer.allowed()
        if self._phase is ThinkingPhase.ANSWERS:
            return mask
        assert isinstance(mask, TokenMask)  # A compiled grammar's first mask is never a future.
        thinking = self._spec.thinking
        extra = thinking.opening_id if self._phase is ThinkingPhase.MAY_THINK else thinking.gap_id
        bits = bytearray(mask.bits)
        bits[extra // 8] |= 1 << extra % 8
        return TokenMask(bytes(bits))

    def accept_token(self, token_id: int) -> None:
        thinking, masks, phase = self._spec.thinking, self._masks, self._phase
        if phase is ThinkingPhase.THINKS:
            self._tokens_left -= 1
            self._thinking_mask = masks.after_call if self._ends_call(token_id) else masks.within_budget
            self._phase = ThinkingPhase.HAS_THOUGHT if token_id == thinking.closing_id else phase
        elif thinking.opens(token_id, phase):
            self._phase = ThinkingPhase.THINKS
            self._tokens_left = max(0, self._tokens_left) + thinking.label_tokens
        else:
            self._phase = ThinkingPhase.ANSWERS
            if not (phase is ThinkingPhase.HAS_THOUGHT and token_id == thinking.gap_id):
                self._answer.accept_token(token_id)

    def guess(self, mask: TokenMask) -> int | None:
        return None if self._phase is ThinkingPhase.THINKS else guess_of(self._answer, mask)

    def fork(self) -> Constraint | None:
        if (answer := fork_of(self._answer)) is None:
            return None
        fork = copy.copy(self)
        fork._answer = answer
        return fork

    def _ends_call(self, token_id: int) -> bool:
        closing = self._spec.call_closing.encode()
        return bool(closing) and self._tokenizer.token_bytes(token_id, False).rstrip().endswith(closing)
