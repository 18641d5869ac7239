"""This module defines the interface that every method of drafting implements."""

from abc import ABC, abstractmethod
from collections import abc
from typing import NamedTuple

from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import Row


class DraftRequest(NamedTuple):
    """A `DraftRequest` asks for the tokens that are likely to follow a sequence, whose own are all known."""

    sequence: Sequence
    row: Row  # This is the sequence's plain decode row. Its block tables have room for the drafts too.
    limit: int  # The sequence takes at most this many drafts, and at least one.


class Proposer(ABC):
    """A proposer guesses the next tokens of running sequences.

    The target verifies every guess, so a wrong one costs only time. The engine may go any number of steps
    without asking, and may ask for only some sequences.
    """

    @abstractmethod
    def propose(self, requests: abc.Sequence[DraftRequest]) -> abc.Sequence[abc.Sequence[int]]:
        """Returns the drafts for each request, which may be none. No step is in flight during the call."""

    def has_guess(self, sequence: Sequence) -> bool:
        """Returns whether drafts are likely, judging by the known tokens. The engine asks at every step."""
        return True

    def forget(self, sequence: Sequence) -> None:  # noqa: B027 - a proposer may keep nothing on the host
        """Frees what the proposer holds for a sequence that has ended, and that it may never have seen."""

    def clear(self) -> None:  # noqa: B027 - a proposer may keep nothing on the host
        """Forgets every sequence, after a step was interrupted."""
