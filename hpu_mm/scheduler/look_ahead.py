"""A look-ahead chooses a constrained sequence's drafts, and computes the token mask that follows each one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from hpu_mm.request import Constraint, TokenMask, fork_of, guess_of


class Drafts(NamedTuple):
    """Drafts are the tokens that a verify step checks after a sequence's last token."""

    token_ids: Sequence[int] = ()
    masks: Sequence[TokenMask] = ()  # A constrained sequence has the mask of the token after each draft.
    num_forced: int = 0  # The masks allow no alternative to this many leading drafts, so they are certain.


def own_draft(constraint: Constraint, mask: TokenMask) -> int | None:
    """Returns the token that the constraint's mask forces, or else its guess, or None."""
    forced = mask.only_token()
    return guess_of(constraint, mask) if forced is None else forced


class LookAhead:
    """A look-ahead walks through the drafts on forks of a constraint, and leaves the constraint unchanged.

    At each position it takes the proposed token if the mask allows that, and otherwise the constraint's own
    draft. The walk never blocks: after a mask that is a future, it goes on in the thread that
    computed the mask. Cancelling `drafts` abandons the walk.
    """

    def __init__(
        self,
        constraint: Constraint,
        mask: TokenMask,
        proposed: Sequence[int],
        limit: int,
        can_draft: Callable[[int], bool],
    ) -> None:
        """Starts the walk at the next token's `mask`. It ends before a token that `can_draft` refuses."""
        self.drafts: Future[Drafts] = Future()
        self.can_fork = True  # This turns False if the constraint does not support drafts.
        self._proposed = proposed
        self._limit = limit
        self._can_draft = can_draft
        self._token_ids: list[int] = []
        # Entry i of these two lists holds the state after i drafts.
        self._constraints = [constraint]
        self._masks = [mask]
        self._draft_next()

    def constraint_after(self, accepted: Sequence[int]) -> Constraint:
        """Returns the fork that has taken these leading drafts, so that no mask is computed twice."""
        assert list(accepted) == self._token_ids[: len(accepted)]
        return self._constraints[len(accepted)]

    def _draft_next(self) -> None:
        """Gives the next draft to a new fork and asks for the following mask, or ends the walk."""
        try:
            token_id = self._choose() if len(self._token_ids) < self._limit else None
            if token_id is None or not self._can_draft(token_id) or self.drafts.cancelled():
                return self._finish()
            if (fork := fork_of(self._constraints[-1])) is None:
                self.can_fork = False
                return self._finish()
            fork.accept_token(token_id)
            mask = fork.allowed()
        except Exception:  # The answer may never reach this position, so an error only ends the drafts.
            return self._finish()
        if isinstance(mask, Future):
            return mask.add_done_callback(partial(self._resume, token_id, fork))
        return self._keep(token_id, fork, mask)

    def _choose(self) -> int | None:
        """Returns the draft for the next position, or None if there is none that the mask allows."""
        mask, count = self._masks[-1], len(self._token_ids)
        # The proposed tokens continue one another, so they are useless once a draft has differed from them.
        is_on_track = list(self._proposed[:count]) == self._token_ids
        if is_on_track and count < len(self._proposed) and mask.allows(self._proposed[count]):
            return self._proposed[count]
        return own_draft(self._constraints[-1], mask)

    def _resume(self, token_id: int, fork: Constraint, mask: Future[TokenMask]) -> None:
        if mask.cancelled() or mask.exception():
            self._finish()
        else:
            self._keep(token_id, fork, mask.result())

    def _keep(self, token_id: int, fork: Constraint, mask: TokenMask) -> None:
        self._token_ids.append(token_id)
        self._constraints.append(fork)
        self._masks.append(mask)
        self._draft_next()

    def _finish(self) -> None:
        count = len(self._token_ids)
        num_forced = next((i for i in range(count) if self._masks[i].only_token() is None), count)
        if self.drafts.set_running_or_notify_cancel():
            self.drafts.set_result(Drafts(self._token_ids, self._masks[1:], num_forced))
