"""This module turns a sequence's sampling parameters and history into its next token's `SamplingRow`."""

import hashlib
import math
from array import array
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from itertools import takewhile

from hpu_mm.request import Constraint, Request, SelfContainedSpec, TokenMask
from hpu_mm.scheduler.look_ahead import Drafts, LookAhead, own_draft
from hpu_mm.step import NO_TOKEN, History, LogitBias, SamplingRow

_MIN_TOP_P = 1e-9  # A lower top_p also keeps just one token, but could round to 0 in the device's float32.
_MIN_TEMPERATURE = 1e-5  # A lower temperature means greedy decoding.
_MAX_PAUSE = 255  # A constraint whose drafts' masks were late gets drafts again within this many tokens.


class SamplingState:
    """A sampling state builds the sampler's inputs for each of one sequence's tokens.

    It derives the random draws from the seed, tracks what the penalties count, and advances the constraint
    that supplies the token masks. With speculative decoding, it gives each position after a draft the inputs
    that the position would get without drafts.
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
        self._look_ahead: LookAhead | None = None  # This is the walk that began at the next position.
        self._pause = 0  # The latest late walk paused the drafts for this many tokens.
        self._drafts_from: float = 0  # The sequence gets no drafts until its answer has this many tokens.
        self._has_own_draft: bool | None = None  # This caches `has_forced_token` for the next position.
        self._had_own_draft = constraint is not None  # This is its value before the latest step.
        self._vocab_size = 0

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
        self._vocab_size = vocab_size
        bias = {token: shift for token, shift in (params.logit_bias or {}).items() if token < vocab_size}
        self._row = SamplingRow(
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            slot=slot if self._has_penalties else 0,
            bias=_logit_bias(bias),
            logprobs=params.logprobs,
            logprob_token_ids=params.logprob_token_ids or (),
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

    def accept_tokens(self, token_ids: Sequence[int]) -> None:
        """Records one step's tokens, none of which ended the sequence, and requests the next token mask.

        All but the last must be the leading drafts of the latest `look_ahead`.
        """
        self._output_ids += token_ids
        if not self._constraint:
            return
        walk, self._look_ahead = self._look_ahead, None
        assert walk or len(token_ids) == 1
        if walk:
            # A step waits a while for each walk, so one that keeps being late is tried ever more rarely.
            self._pause = min(2 * self._pause + 1, _MAX_PAUSE) if walk.drafts.cancel() else 0
            self._drafts_from = len(self._output_ids) + self._pause if walk.can_fork else math.inf
            self._constraint = walk.constraint_after(token_ids[:-1])
        self._constraint.accept_token(token_ids[-1])
        self._had_own_draft, self._has_own_draft = bool(self._has_own_draft), None
        self._ask_for_mask()

    @property
    def takes_drafts(self) -> bool:
        """Returns False while the constraint is too slow for drafts, and for good if it cannot fork."""
        return len(self._output_ids) >= self._drafts_from

    @property
    def has_forced_token(self) -> bool:
        """Returns whether the constraint forces or guesses the next token, and so has a draft."""
        if not (self._constraint and self._mask and self.takes_drafts) or self.pending_mask:
            return False
        if self._has_own_draft is None:
            token_id = own_draft(self._constraint, self._mask)
            self._has_own_draft = token_id is not None and self._can_draft(token_id)
        return self._has_own_draft

    @property
    def expects_forced_token(self) -> bool:
        """Returns whether `has_forced_token` is likely to hold after a token that is still in flight.

        A value that follows the constraint's drafts is often one token long, and then more drafts follow.
        """
        return self.has_forced_token or (self._had_own_draft and self.takes_drafts)

    def look_ahead(self, proposed: Sequence[int], limit: int) -> Drafts | Future[Drafts]:
        """Returns up to `limit` drafts, from the `proposed` tokens and those that the constraint supplies.

        The drafts end before a token that is masked, stops the sequence or is not in the vocabulary. The next
        token's mask must be ready. The result is a future while a worker thread computes the drafts' masks.
        That future never fails, and the caller cancels it to go on without drafts.
        """
        assert not self.pending_mask
        if not self.takes_drafts:
            return Drafts()
        usable = list(takewhile(self._can_draft, proposed[:limit]))
        if not (self._constraint and self._mask):
            return Drafts(usable)
        if self._look_ahead:
            self._look_ahead.drafts.cancel()
        self._look_ahead = LookAhead(self._constraint, self._mask, usable, limit, self._can_draft)
        drafts = self._look_ahead.drafts
        return drafts.result() if drafts.done() else drafts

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
        if self._is_constant:
            return self._row
        num_generated = len(self._output_ids)
        uncounted: list[int] = []
        history = None
        if self._has_penalties:
            if self._num_counted is None:
                history = History(self._request.token_ids, tuple(self._output_ids))
            else:
                uncounted = self._output_ids[self._num_counted :]
            self._num_counted = num_generated
        return self._row._replace(
            uniform=self._uniform(num_generated),
            new_token_id=uncounted.pop() if uncounted else NO_TOKEN,
            accepted_ids=uncounted or (),
            history=history,
            bias=self._bias(num_generated),
            mask=self._mask,
        )

    def next_rows(self, drafts: Drafts) -> list[SamplingRow]:
        """Returns the sampler's inputs for the next token, and for the token after each draft.

        The rows take the place of `next_row`, so they too must reach the sampler.
        """
        first = self.next_row()
        if self._is_constant:
            return [first] * (1 + len(drafts.token_ids))
        positions = range(len(self._output_ids) + 1, len(self._output_ids) + 1 + len(drafts.token_ids))
        return [first] + [
            first._replace(
                uniform=self._uniform(position),
                history=None,
                bias=self._bias(position),
                mask=drafts.masks[index] if self._constraint else None,
                draft_ids=drafts.token_ids[: index + 1] if self._has_penalties else (),
            )
            for index, position in enumerate(positions)
        ]

    def draft_rows(self, count: int) -> list[SamplingRow]:
        """Returns the sampler's inputs with which a drafter samples the next `count` tokens.

        The rows have the target's temperature, cut-offs and uniform numbers, so that the two agree more
        often. They have no penalties, logit bias, masks or logprobs, and the call changes no state.
        """
        row, start = self._row, len(self._output_ids)
        return [
            SamplingRow(row.temperature, row.top_k, row.top_p, row.min_p, self._uniform(position))
            for position in range(start, start + count)
        ]

    def draft_model_row(self, draft_ids: Sequence[int]) -> SamplingRow:
        """Returns the inputs with which a draft model samples the token after these drafts of its own.

        Unlike `draft_rows`, this row has the logit bias, the logits processor's arguments and a token mask.
        A grammar's masks take a worker thread's time, so a grammar gives only the mask that is ready.
        """
        mask = None if draft_ids else self._mask
        if draft_ids and isinstance(self._request.constraint, SelfContainedSpec):
            drafts = self.look_ahead(draft_ids, len(draft_ids))
            if isinstance(drafts, Drafts) and len(drafts.masks) == len(draft_ids):
                mask = drafts.masks[-1]
        return self.draft_rows(1 + len(draft_ids))[-1]._replace(
            bias=self._bias(len(self._output_ids) + len(draft_ids)),
            mask=mask,
            logits_processor_args=self._row.logits_processor_args,
        )

    def _can_draft(self, token_id: int) -> bool:
        """Returns False for a stop token, and for a token without a logit, which a grammar may still name."""
        return 0 <= token_id < self._vocab_size and token_id not in self._request.stop_ids

    def _bias(self, position: int) -> LogitBias | None:
        return self._bias_with_bans if position < self._request.params.min_tokens else self._row.bias

    def _uniform(self, position: int) -> float:
        """Returns the random number in [0, 1) for the output token at `position`.

        The number is a hash of only the seed and the position, so batching and preemption cannot change it.
        """
        if self._is_greedy:
            return 0.0
        digest = self._seed_hash.copy()
        digest.update(b"%d" % position)
        return int.from_bytes(digest.digest(), "little") / 2**24


def _logit_bias(shifts: Mapping[int, float]) -> LogitBias | None:
    return LogitBias(array("q", shifts), array("d", shifts.values())) if shifts else None
