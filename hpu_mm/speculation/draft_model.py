"""The draft model proposer drafts with a smaller model, which every worker runs beside the target.

A round of drafting is a few decode steps of the drafter. It samples each draft with the target's settings and
uniform number for that position, so two models with similar distributions draw the same token. The drafter
does nothing between rounds: it catches up on prompts and on undrafted tokens when it is next asked.
"""

import logging
from collections import abc
from dataclasses import dataclass, field
from itertools import count

from hpu_mm.executors.base import Executor
from hpu_mm.request import TokenMask
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.speculation.proposer import DraftRequest, Proposer
from hpu_mm.speculation.shadows import Shadow, ShadowScheduler
from hpu_mm.step import NO_TOKEN, LogitBias, Row, SamplingRow, StepOutput, StepPlan
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.worker import StartupReport, Worker

logger = logging.getLogger(__name__)

# A round catches up with at most this many prefill steps. It starts no further one after a step that encodes
# media, or once it has computed `max_num_batched_tokens` tokens, so other requests never wait long.
_MAX_CATCH_UP_STEPS = 4


@dataclass
class _Chain:
    """A chain is one shadow's part of a round: a row for each step, and the drafts that it has sampled."""

    shadow: Shadow
    rows: list[Row]
    drafts: list[int] = field(default_factory=list)
    is_ended: bool = False  # The latest sample can start no further draft.

    def row_at(self, index: int, pending_token_index: int) -> Row:
        """Returns the row for step `index`, whose draft is read on the device if it has a pending index."""
        if index < self.shadow.lag:
            return self.rows[index]
        token_ids = [0] if pending_token_index else self.drafts[-1:]
        return self.rows[index]._replace(token_ids=token_ids, pending_token_index=pending_token_index)


class DraftModelProposer(Proposer):
    """This proposer keeps a shadow of each sequence in the drafter's caches, and decodes drafts from it."""

    def __init__(self, executor: Executor, report: StartupReport, prefix_caching: bool) -> None:
        assert report.drafter is not None
        self.scheduler = ShadowScheduler(report.drafter, prefix_caching)
        self._executor = executor
        self._drafter = report.drafter
        self._overlaps_steps = report.overlaps_steps
        self._vocab_size = report.drafter.bounds.vocab_size
        self._target_vocab_size = report.bounds.vocab_size
        # The drafter failed on the sequences with these ids, or they outgrew its context.
        self._abandoned: set[int] = set()

    def propose(self, requests: abc.Sequence[DraftRequest]) -> list[list[int]]:
        scheduler = self.scheduler
        targets = [request.sequence for request in requests if self.has_guess(request.sequence)]
        scheduler.follow(targets)
        self._abandoned.update(target.id for target in targets if target.id not in scheduler.shadows)
        self._catch_up()
        chains = {}
        for sequence, _, limit in requests:
            if (shadow := scheduler.shadows.get(sequence.id)) and scheduler.is_caught_up(shadow):
                chains[sequence.id] = _Chain(shadow, scheduler.rows_for_drafts(shadow, limit))
        self._decode(list(chains.values()))
        return [chain.drafts if (chain := chains.get(x.sequence.id)) else [] for x in requests]

    def has_guess(self, sequence: Sequence) -> bool:
        return sequence.id not in self._abandoned

    def forget(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._abandoned.discard(sequence.id)

    def clear(self) -> None:
        self.scheduler.clear()
        self._abandoned.clear()

    def _catch_up(self) -> None:
        """Runs a bounded amount of prefill for the shadows that are new or have fallen behind."""
        token_budget = self._drafter.bounds.limits.max_num_batched_tokens
        for _ in range(_MAX_CATCH_UP_STEPS):
            if token_budget <= 0 or (step := self.scheduler.catch_up_step()) is None:
                return
            media_errors = self._executor.submit(Worker.draft_forward, step)
            if step.encode:
                for key, cause in media_errors().items():
                    logger.warning("A request gets no drafts, because in the draft model %s", cause)
                    self._abandoned.update(shadow.id for shadow in self.scheduler.fail_media(step, key))
                return
            token_budget -= sum(len(row.token_ids) for row in step.rows)

    def _decode(self, chains: list[_Chain]) -> None:
        """Runs the round's decode steps, and leaves the drafts in the chains.

        On a back end that overlaps steps, a step is launched before the tokens of the last one are collected,
        as the engine does for the target.
        """
        executor, scheduler = self._executor, self.scheduler
        in_flight: list[_Chain] = []  # The latest step samples for these chains, and is not collected yet.
        all_chains = chains
        for index in count():
            chains = [chain for chain in chains if index < len(chain.rows) and not chain.is_ended]
            pending = {chain.shadow.id: number for number, chain in enumerate(in_flight, 1)}
            rows = [chain.row_at(index, pending.get(chain.shadow.id, 0)) for chain in chains]
            del rows[scheduler.num_fitting(rows) :], chains[len(rows) :]
            sampled = [number for number, chain in enumerate(chains) if index + 1 >= chain.shadow.lag]
            if rows:
                copies = scheduler.caches.take_copies()
                step = StepPlan(is_decode=True, rows=rows, sampled_rows=sampled, block_copies=copies)
                executor.submit(Worker.draft_forward, step)
            self._collect(in_flight)
            if not rows:
                break
            for chain in chains:
                if not chain.is_ended:
                    chain.shadow.fed_ids += chain.row_at(index, 0).token_ids
            in_flight = [chains[number] for number in sampled]
            if in_flight:
                executor.submit(Worker.draft_sample, list(map(self._sampling_row, in_flight)))
            if not self._overlaps_steps:
                self._collect(in_flight)
                in_flight = []
        for chain in all_chains:
            if chain.shadow.finish_reason:
                scheduler.remove(chain.shadow)
                self._abandoned.add(chain.shadow.id)

    def _collect(self, chains: list[_Chain]) -> None:
        """Waits for the tokens that were sampled for these chains, and adds those that the target can use."""
        output = self._executor.call(Worker.draft_collect) if chains else StepOutput((), {})
        for chain, (token_id, *_) in zip(chains, output.tokens, strict=True):
            if chain.is_ended:
                continue
            shadow = chain.shadow
            if token_id == NO_TOKEN and not chain.drafts:  # The accepted tokens give NaN, and always will.
                shadow.finish_reason = "error"
            chain.is_ended = (
                not 0 <= token_id < self._target_vocab_size
                or token_id in self._drafter.foreign_ids
                or token_id in shadow.request.stop_ids
            )
            if not chain.is_ended:
                chain.drafts.append(token_id)

    def _sampling_row(self, chain: _Chain) -> SamplingRow:
        """Returns the target's sampling row for the chain's next draft, cut to the drafter's vocabulary."""
        row = chain.shadow.target.sampling.draft_model_row(chain.drafts)
        if len(row.logits_processor_args) != self._drafter.num_logits_processor_args:
            row = row._replace(logits_processor_args=())
        size = self._vocab_size
        if size == self._target_vocab_size:
            return row
        shifts = {token: shift for token, shift in zip(*row.bias or (), strict=True) if token < size}
        return row._replace(
            top_k=row.top_k if row.top_k < size else 0,
            bias=LogitBias(list(shifts), list(shifts.values())) if shifts else None,
            mask=row.mask and TokenMask(row.mask.bits.ljust(cdiv(size, 8), b"\0")),
        )
