"""The speculator adds drafts to the scheduler's decode steps, and counts how many of them are accepted.

Drafts continue a sequence's latest token, so the host must know that token first. A step with drafts
therefore cannot overlap with its neighbours, and the engine waits for a token only if drafts are likely.
"""

import time
from concurrent.futures import Future, wait
from typing import NamedTuple

from hpu_mm.bucketing.shapes import has_buckets
from hpu_mm.config.speculative import SpeculativeConfig
from hpu_mm.scheduler.drafts import make_room, with_drafts
from hpu_mm.scheduler.look_ahead import Drafts
from hpu_mm.scheduler.rows import decode_row
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.speculation.backoff import Allowance, Backoff, Outcome
from hpu_mm.speculation.proposer import DraftRequest, Proposer
from hpu_mm.step import StepOutput, StepPlan

# These count the rows that were verified, their drafts, and the drafts that were accepted.
COUNTERS = ("spec_drafts", "spec_draft_tokens", "spec_accepted_tokens")
# After a batch that no verify bucket holds, this many steps overlap before the engine waits for tokens again.
_STEPS_AFTER_OVERFLOW = 32


class _Attempt(NamedTuple):
    """An attempt records the drafting for one step, until that step's tokens arrive."""

    is_forced: dict[int, bool]  # This says where the drafts came from, by the index of each row that asked.
    proposed: int  # The proposer was asked for at most this many drafts a row.
    propose_seconds: float


class Speculator:
    """A speculator joins a proposer, the sequences' constraints and the back-off."""

    def __init__(
        self,
        config: SpeculativeConfig,
        proposer: Proposer,
        scheduler: Scheduler,
        pads: bool,
        max_tokens: int = 0,
    ) -> None:
        """Creates a speculator whose drafts fill a step up to `max_tokens` tokens, where 0 means no limit."""
        self._max_tokens = max_tokens
        self.proposer = proposer
        self._scheduler = scheduler
        self._max_drafts = config.num_speculative_tokens
        self._backoff = Backoff(self._max_drafts, pads) if config.adaptive else None
        self._attempt: _Attempt | None = None
        self._last_collected = time.perf_counter()
        self._overlaps_until = 0  # The engine waits for no token before the step with this number.
        self._verified_rows = self._draft_tokens = 0
        self._accepted_at = [0] * self._max_drafts

    def counters(self) -> dict[str, int]:
        """Returns the `COUNTERS`, and the number of accepted drafts at each position."""
        totals = self._verified_rows, self._draft_tokens, sum(self._accepted_at)
        by_position = {f"spec_accepted_tokens_at_{index}": n for index, n in enumerate(self._accepted_at)}
        return dict(zip(COUNTERS, totals, strict=True)) | by_position

    def expects_drafts(self) -> bool:
        """Returns whether the next decode step is likely to get drafts, once its tokens are known."""
        if self._scheduler.stats.steps < self._overlaps_until:
            return False
        running = self._scheduler.running.values()
        ready = [s for s in running if s.is_decoding and not s.awaits_token_mask]
        return bool(self._wanted(ready, {s for s in ready if s.sampling.expects_forced_token}))

    def add_drafts(self, step: StepPlan, mask_timeout: float | None) -> StepPlan:
        """Returns the decode step as a verify step, or unchanged if it is better off without drafts.

        No step may be in flight. A row whose drafts' token masks take over `mask_timeout` seconds gets none.
        """
        scheduler = self._scheduler
        caches = scheduler.caches
        sequences = [scheduler.running[row.sequence_id] for row in step.rows]
        forced = {sequence for sequence in sequences if sequence.sampling.has_forced_token}
        # A repeated row must not advance its recurrent state, which only a plain step can arrange.
        if any(row.state.is_repeat for row in step.rows) or not (wanted := self._wanted(sequences, forced)):
            return step
        limits = [
            make_room(sequence, caches, max(wanted[sequence])) if sequence in wanted else 0
            for sequence in sequences
        ]
        largest = with_drafts(sequences, [[0] * limit for limit in limits], caches, 1 + self._max_drafts)
        if largest.has_drafts and has_buckets(largest, scheduler.bounds, scheduler.buckets):
            self._draft(sequences, wanted, limits, mask_timeout)
        else:
            self._overlaps_until = scheduler.stats.steps + _STEPS_AFTER_OVERFLOW * largest.has_drafts
        for sequence in wanted:
            caches.release_spare(sequence, len(sequence.token_ids) + len(sequence.drafts.token_ids))
        return with_drafts(sequences, [s.drafts.token_ids for s in sequences], caches, 1 + self._max_drafts)

    def record(self, step: StepPlan, output: StepOutput) -> None:
        """Counts the accepted drafts of a step that was just collected, and gives its time to the back-off.

        A step's time runs from one collection to the next, so that it includes the host's share.
        """
        started, self._last_collected = self._last_collected, time.perf_counter()
        if not step.is_decode:
            return
        attempt, self._attempt = self._attempt or _Attempt({}, 0, 0.0), None
        kept = step.kept_tokens(output.tokens) if attempt.is_forced else []
        outcomes = [
            Outcome(len(step.rows[index].token_ids) - 1, len(kept[index]) - 1, is_forced)
            for index, is_forced in attempt.is_forced.items()
        ]
        for drafted, accepted, _ in outcomes:
            self._verified_rows += drafted > 0
            self._draft_tokens += drafted
            for position in range(accepted):
                self._accepted_at[position] += 1
        if self._backoff:
            seconds = self._last_collected - started
            self._backoff.record(len(step.rows), seconds, outcomes, attempt.proposed, attempt.propose_seconds)

    def clear(self) -> None:
        """Forgets every sequence, after a step was interrupted."""
        self._attempt = None
        self.proposer.clear()

    def _wanted(self, sequences: list[Sequence], forced: set[Sequence]) -> dict[Sequence, tuple[int, int]]:
        """Returns the sequences that should get drafts, each with its most proposed and forced tokens."""
        guessed = {s for s in sequences if s.sampling.takes_drafts and self.proposer.has_guess(s)}
        allowance = Allowance(self._max_drafts, self._max_drafts, len(sequences))
        if self._backoff:
            scheduler, rows = self._scheduler, len(sequences)
            batch = min(len(scheduler.running) + len(scheduler.waiting), scheduler.bounds.limits.max_num_seqs)
            allowance = self._backoff.allowance(rows, len(guessed - forced), len(forced), batch - rows)
        counts = {
            s: (allowance.proposed * (s in guessed), allowance.forced * (s in forced)) for s in sequences
        }
        chosen = [sequence for sequence in sequences if any(counts[sequence])][: allowance.max_rows]
        most = self._max_drafts
        if self._max_tokens and chosen:
            room = max(0, self._max_tokens - len(sequences))
            chosen, most = chosen[:room], max(1, room // len(chosen))
        return {s: (min(counts[s][0], most), min(counts[s][1], most)) for s in chosen}

    def _draft(
        self,
        sequences: list[Sequence],
        wanted: dict[Sequence, tuple[int, int]],
        limits: list[int],
        mask_timeout: float | None,
    ) -> None:
        """Sets each sequence's `drafts`: the proposer's tokens, as far as the constraint lets them pass."""
        requests = [
            DraftRequest(sequence, decode_row(sequence, self._scheduler.caches), count)
            for sequence, limit in zip(sequences, limits, strict=True)
            if limit and (count := min(limit, wanted[sequence][0]))
        ]
        started = time.perf_counter()
        proposals = self.proposer.propose(requests) if requests else []
        propose_seconds = time.perf_counter() - started
        proposed = {request.sequence: ids for request, ids in zip(requests, proposals, strict=True)}

        checked = {
            index: sequence.sampling.look_ahead(proposed.get(sequence, ()), limits[index])
            for index, sequence in enumerate(sequences)
            if limits[index]
        }
        wait([x for x in checked.values() if isinstance(x, Future)], mask_timeout)
        for index, drafts in checked.items():
            if isinstance(drafts, Drafts) or not drafts.cancel():  # Only a late future can be cancelled.
                sequences[index].drafts = drafts if isinstance(drafts, Drafts) else drafts.result()
        is_forced = {index: sequences[index].sampling.has_forced_token for index in checked}
        self._attempt = _Attempt(is_forced, max((x.limit for x in requests), default=0), propose_seconds)
