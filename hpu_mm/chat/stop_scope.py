"""This module keeps a chat's stop strings from ending the model's thinking or a tool call.

A caller chooses stop strings for the visible answer, and they could occur in those parts by accident.
"""

from collections.abc import Collection
from typing import NamedTuple

from hpu_mm.chat.thinking import ThinkingPhase, ThinkingReader
from hpu_mm.chat.tool_calls import CallReader

_RESCAN_GROWTH = 1.1  # the factor by which the held text must grow before it is scanned for calls again


class ChatStopScopeSpec(NamedTuple):
    """This spec is the picklable form of the rule that stop strings skip a chat's thinking and tool calls.

    A request carries it, and `start` makes the `ChatStopScope` that follows one generated text.
    """

    first_phase: ThinkingPhase  # the phase in which the prompt leaves the model
    tool_names: tuple[str, ...]
    has_bare_names: bool  # True if the model may write a call as name{arguments}
    stops: tuple[str, ...]

    def start(self) -> "ChatStopScope":
        return ChatStopScope(*self)


class ChatStopScope:
    """This reader of streamed text finds the ranges in which stop strings count: outside thinking and calls.

    Once a tool call may have started, the text is parsed for calls only if it contains a stop string, or when
    it ends.
    """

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
        # This is True while the text has a stop string that no scan has placed inside or outside of a call.
        self._has_unplaced_stop = False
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
        # Each scan reads all of the held text. Spacing the scans geometrically keeps their total cost linear.
        if not (is_last or (self._has_unplaced_stop and held > _RESCAN_GROWTH * self._scanned_chars)):
            return [range(self._answer_start, held_from)]
        found, incomplete_from = self._calls.scan()
        end = held if is_last else incomplete_from
        self._scanned_chars = held
        self._has_unplaced_stop = end < held
        calls = (held_from + edge for group in found if group.end <= end for edge in group[:2])
        edges = [self._answer_start, *calls, held_from + end]
        return list(map(range, edges[::2], edges[1::2]))
