"""This module lets all the forks of a constraint share one llguidance matcher, which rollback moves about.

Copying a matcher takes time in proportion to the answer so far, and a rollback does not. A fork therefore
holds only a `Prefix`, and the matcher moves to that prefix whenever the fork reads a token.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import LLMatcher

from hpu_mm.errors import RequestError


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Prefix:
    """A prefix holds the tokens that a matcher has read, as a linked list whose start the forks share."""

    before: "Prefix | None" = None
    token_id: int = 0
    length: int = 0

    def last(self, count: int) -> list[int]:
        """Returns the last `count` tokens in order, or all the tokens if there are fewer."""
        token_ids: list[int] = []
        while self.before and len(token_ids) < count:
            token_ids.append(self.token_id)
            self = self.before
        return token_ids[::-1]


EMPTY = Prefix()


class SharedMatcher:
    """A shared matcher follows one grammar definition for one sequence and its drafts. One thread uses it."""

    def __init__(self, start: LLMatcher, eos_id: int) -> None:
        """`start` is a matcher in its initial state, which is copied and never changed."""
        # This turns False when the matcher had to read the whole answer again, and the drafts then end for
        # good. That happens after an error at a draft, and for Lark rules with `stop` or `max_tokens`.
        self.can_roll_back = True
        self._start = start
        self._eos_id = eos_id
        self._matcher = start.deep_copy()
        self._prefix = EMPTY  # The matcher has read these tokens.
        self._has_read_rejected = False

    def read(self, prefix: Prefix, token_id: int) -> Prefix:
        """Reads a token after `prefix`, unless the match has ended, and returns the resulting prefix."""
        self._move_to(prefix)
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)
            self._record([token_id])
        return self._prefix

    def read_unfinished(self, prefix: Prefix, token_ids: list[int]) -> Prefix | None:
        """Reads tokens after `prefix` like `read`, but returns None if they break or complete the match."""
        self._move_to(prefix)
        count = self._matcher.try_consume_tokens(token_ids)
        self._record(token_ids[:count])
        return None if count < len(token_ids) or self._matcher.is_accepting() else self._prefix

    def next_bits(self) -> bytes:
        """Returns the bitmask of the token after the latest read, or raises `RequestError`."""
        try:
            return bits_of(self._matcher, "cannot go on")
        except RequestError:
            if not self._has_read_rejected:
                raise
        # Rejected drafts count towards llguidance's limit on lexer states, and must not fail the answer.
        self._replay(self._prefix)
        return self.next_bits()

    def _record(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            self._prefix = Prefix(self._prefix, token_id, self._prefix.length + 1)

    def _move_to(self, target: Prefix) -> None:
        shared = _shared_start(self._prefix, target)
        if self._matcher.is_error() or (shared is not self._prefix and not self._roll_back(shared)):
            self._replay(target)
        elif target is not self._prefix:
            self._matcher.consume_tokens(target.last(target.length - self._prefix.length))
            self._prefix = target

    def _roll_back(self, target: Prefix) -> bool:
        """Rolls the matcher back to `target` or a little further, and returns False if llguidance cannot.

        llguidance caches its latest mask by the number of the Earley row, and keeps it through a rollback.
        Other tokens that reach the same row would get that stale mask. Computing a mask at a shared position
        replaces it, but only where no bytes are forced, so the rollback goes on to such a position.
        """
        self._has_read_rejected = True
        while True:
            dropped = self._prefix.last(self._prefix.length - target.length)
            # llguidance drops no bytes for an end token, which is wrong if the grammar names that token.
            if self._eos_id in dropped or not self._matcher.rollback(len(dropped)):
                return False
            self._prefix = target
            if not self._matcher.compute_ff_bytes():
                self._matcher.compute_bitmask()
                return not self._matcher.is_error()
            if target.before is None:
                self._matcher = self._start.deep_copy()
                return True
            target = target.before

    def _replay(self, target: Prefix) -> None:
        """Brings a new matcher to `target`, with the very calls that it would get without drafts."""
        self.can_roll_back = self._has_read_rejected = False
        self._matcher = self._start.deep_copy()
        for index, token_id in enumerate(target.last(target.length)):
            if index:
                self._matcher.compute_bitmask()
            self._matcher.consume_token(token_id)
        self._prefix = target


def _shared_start(one: Prefix, other: Prefix) -> Prefix:
    """Returns the longest prefix from which both were grown."""
    while one is not other:
        one, other = (one, other) if one.length >= other.length else (other, one)
        assert one.before
        one = one.before
    return one


def bits_of(matcher: LLMatcher, problem: str) -> bytes:
    """Returns a matcher's bitmask for the next token, or raises "the structured output <problem>: ..."."""
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        raise RequestError(f"the structured output {problem}: {short_message(matcher.get_error())}")
    return bits


def short_message(message: str) -> str:
    """Returns an error message as one short line, without llguidance's dump of its parser state."""
    return " ".join(message.partition("<state>")[0].split())[:300]
