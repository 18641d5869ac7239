"""Keeps a chat's stop strings out of its thinking and its tool calls, which they were not written for."""

from collections.abc import Collection

from hpu_mm.models.thinking import Stage, ThinkingReader
from hpu_mm.models.tool_calls import CallReader


class ChatStopScope:
    """Implements `StopScope`. From the start of a possible call on, text is searched when the answer ends."""

    def __init__(self, stage: Stage, tool_names: Collection[str], bare_names: bool) -> None:
        self.undecided = 0
        self._length = 0
        self._thinking = ThinkingReader(stage)
        self._calls = CallReader(dict.fromkeys(tool_names), bare_names) if tool_names else None
        self._answer_start: int | None = None

    def feed(self, text: str, is_last: bool) -> list[range]:
        self._length += len(text)
        _, answer = self._thinking.feed(text, is_last)
        if self._thinking.stage is not Stage.ANSWERS:
            self.undecided = 0 if self._thinking.stage is Stage.MAY_THINK else self._length
            return []
        if self._answer_start is None:
            self._answer_start = self._length - len(answer)
        edges = [self._answer_start]
        self.undecided = self._length
        if self._calls:
            self._calls.feed(answer)
            held_from = self._length - self._calls.held_chars
            if is_last:
                edges += (held_from + edge for found in self._calls.found() for edge in found[:2])
            else:
                self.undecided = held_from
        return list(map(range, edges[::2], [*edges[1::2], self.undecided]))
