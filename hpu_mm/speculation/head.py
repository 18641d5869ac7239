"""This module proposes the drafts of a head that runs in the workers, for the methods `mtp` and `eagle3`."""

from collections import abc

from hpu_mm.executors.base import Executor
from hpu_mm.runner.head.drafter import DraftRow
from hpu_mm.speculation.proposer import DraftRequest, Proposer
from hpu_mm.worker.worker import Worker


class HeadProposer(Proposer):
    """This proposer keeps nothing, because a head follows every step of its target in the workers."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def propose(self, requests: abc.Sequence[DraftRequest]) -> list[list[int]]:
        rows = [DraftRow(x.row, x.sequence.sampling.draft_rows(x.limit)) for x in requests]
        return self._executor.call(Worker.draft_with_head, rows) if rows else []
