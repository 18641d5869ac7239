"""Keeps a chat's stop strings out of its thinking and its tool calls, which they were not written for."""

from collections.abc import Collection
from typing import NamedTuple

from hpu_mm.chat.thinking import ThinkingPhase, ThinkingReader
from hpu_mm.chat.tool_calls import CallReader

_GROWTH = 1.1


class ChatStopScopeSpec(NamedTuple):
    """This spec holds the arguments of a `ChatStopScope` as the plain data that a request carries."""

    first_phase: ThinkingPhase  # the phase in which the prompt leaves the model
    tool_names: tuple[str, ...]
    has_bare_names: bool  # True if the model may write a call as name{arguments}
    stops: tuple[str, ...]

    def start(self) -> "ChatStopScope":
        return ChatStopScope(*self)


class ChatStopScope:
    """Implements `StopScope`. After a call's start, the text is scanned only once it has a stop string."""

    def __init__(
        self, phase: ThinkingPhase, tool_names: Collection[str], bare_names: bool, stops: Collection[str]
    ) -> None:
        self.undecided = 0
        self._length = 0
        self._thinking = ThinkingReader(phase)
        self._calls = CallReader(dict.fromkeys(tool_names), bare_names) if tool_names else None
        self._answer_start: int | None = None
        self._stops = stops
        self._overlap = max(map(len, stops))
        self._tail = ""
        self._has_unplaced_stop = False  # no scan has yet shown whether it lies inside a call
        self._scanned_chars = 0

    def feed(self, text: str, is_last: bool) -> list[range]:
        self._length += len(text)
        _, answer = self._thinking.feed(text, is_last)
        if self._thinking.phase is not ThinkingPhase.ANSWERS:
            self.undecided = 0 if self._thinking.phase is ThinkingPhase.MAY_THINK else self._length
            return []
        if self._answer_start is None:
            self._answer_start = self._length - len(answer)
        self.undecided = self._length
        if not self._calls:
            return [range(self._answer_start, self._length)]
        self._calls.feed(answer)
        held = self._calls.held_chars
        self.undecided = held_from = self._length - held
        self._tail = self._tail[-self._overlap :] + answer
        self._has_unplaced_stop |= any(stop in self._tail for stop in self._stops)
        # Each scan reads all that is held, so they grow rarer with its length, and cost in proportion to it.
        if not (is_last or (self._has_unplaced_stop and held > _GROWTH * self._scanned_chars)):
            return [range(self._answer_start, held_from)]
        found, unsettled = self._calls.scan()
        end = held if is_last else unsettled
        self._scanned_chars = held
        self._has_unplaced_stop = end < held
        calls = (held_from + edge for own in found if own.end <= end for edge in own[:2])
        edges = [self._answer_start, *calls, held_from + end]
        return list(map(range, edges[::2], edges[1::2]))
