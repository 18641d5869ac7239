"""This module turns a sequence's sampling parameters and history into its next token's `SamplingRow`."""

import hashlib
import math
from array import array
from collections.abc import Mapping
from concurrent.futures import Future, wait

from hpu_mm.request import Constraint, Request, TokenMask
from hpu_mm.step import NO_TOKEN, History, LogitBias, SamplingRow

_MIN_TOP_P = 1e-9  # A lower top_p also keeps just one token, but could round to 0 in the device's float32.
_MIN_TEMPERATURE = 1e-5  # A lower temperature means greedy decoding.


class SamplingState:
    """A sampling state builds the sampler's inputs for each of one sequence's tokens.

    It derives the random draws from the seed, tracks what the penalties count, and advances the constraint
    that supplies the token masks.
    """

    def __init__(self, request: Request, seed: str, constraint: Constraint | None) -> None:
        assert (constraint is None) == (request.constraint is None)
        params = request.params
        self._request = request
        self._seed_hash = hashlib.blake2b(f"{seed}/".encode(), digest_size=3)
        self._output_ids: list[int] = []
        self._constraint = constraint
        self._mask: TokenMask | None = None
        self.pending_mask: Future[TokenMask] | None = None
        self._ask_for_mask()

        self._is_greedy = params.temperature < _MIN_TEMPERATURE
        penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        self._has_penalties = penalties != (1, 0, 0)
        self._is_constant = self._is_greedy and not (
            self._has_penalties or params.min_tokens or self._constraint
        )
        self._row = SamplingRow()  # This holds the fields that stay the same while the sequence runs.
        # This is the logit bias with the stop tokens banned too, which applies until `min_tokens` is reached.
        self._bias_with_bans: LogitBias | None = None
        # The penalty counts on the device include this many output tokens.
        self._num_counted: int | None = None

    def assign_slot(self, slot: int, vocab_size: int) -> None:
        """Builds the fixed part of the sampling row. The scheduler calls this at every admission.

        `slot` is the sequence's row in the device's token counts, which the penalties read. That row still
        holds an earlier sequence's counts, so the next sampling row sends the whole token history.
        """
        params = self._request.params
        bias = {token: shift for token, shift in (params.logit_bias or {}).items() if token < vocab_size}
        self._row = SamplingRow(
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            slot=slot if self._has_penalties else 0,
            bias=_logit_bias(bias),
            logprobs=params.logprobs,
            logits_processor_args=self._request.logits_processor_args,
            returns_cross_attention=self._request.returns_cross_attention,
        )
        if not self._is_greedy:
            top_k = params.top_k if 0 < params.top_k < vocab_size else 0
            self._row = self._row._replace(
                temperature=params.temperature,
                top_k=top_k,
                top_p=max(params.top_p, _MIN_TOP_P),
                min_p=params.min_p,
            )
        if params.min_tokens:
            bans = {token: -math.inf for token in self._request.stop_ids if token < vocab_size}
            self._bias_with_bans = _logit_bias(bias | bans)
        self._num_counted = None

    def accept_token(self, token_id: int) -> None:
        """Records a sampled token that did not end the sequence, and requests the next token mask."""
        self._output_ids.append(token_id)
        if self._constraint:
            self._constraint.accept_token(token_id)
            self._ask_for_mask()

    def await_mask(self, seconds: float | None) -> bool:
        """Waits up to `seconds` for a pending token mask, and returns whether the mask is ready.

        None waits without a limit. Raises the constraint's `RequestError` if the answer cannot continue.
        """
        if self.pending_mask and wait([self.pending_mask], seconds).done:
            self._mask = self.pending_mask.result()
            self.pending_mask = None
        return self.pending_mask is None

    def _ask_for_mask(self) -> None:
        mask = self._constraint.allowed() if self._constraint else None
        if isinstance(mask, Future):
            self.pending_mask = mask
        else:
            self._mask = mask

    def next_row(self) -> SamplingRow:
        """Returns the sampler's inputs for the sequence's next token.

        The row must reach the sampler: it carries tokens for the device's penalty counts, and no later row
        repeats them.
        """
        row = self._row
        if self._is_constant:
            return row
        num_generated = len(self._output_ids)
        new_token_id = NO_TOKEN
        history = None
        if self._has_penalties:
            if self._num_counted is None:
                history = History(self._request.token_ids, tuple(self._output_ids))
            elif self._num_counted < num_generated:
                new_token_id = self._output_ids[-1]
            self._num_counted = num_generated
        return row._replace(
            uniform=0.0 if self._is_greedy else self._uniform(num_generated),
            new_token_id=new_token_id,
            history=history,
            bias=self._bias_with_bans if num_generated < self._request.params.min_tokens else row.bias,
            mask=self._mask,
        )

    def _uniform(self, position: int) -> float:
        """Returns the random number in [0, 1) for the output token at `position`.

        The number is a hash of only the seed and the position, so batching and preemption cannot change it.
        """
        digest = self._seed_hash.copy()
        digest.update(b"%d" % position)
        return int.from_bytes(digest.digest(), "little") / 2**24


def _logit_bias(shifts: Mapping[int, float]) -> LogitBias | None:
    return LogitBias(array("q", shifts), array("d", shifts.values())) if shifts else None
