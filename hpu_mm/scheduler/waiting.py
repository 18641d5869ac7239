"""The waiting queue: by priority, then first come, first served, with max-min fairness between clients."""

import heapq
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from hpu_mm.scheduler.sequence import Sequence

_SHARES = 8  # finer ones would split up ordinary requests, whose answers share blocks
_RANK = attrgetter("rank")


def priority_of(sequence: Sequence) -> int:
    return sequence.request.priority


@dataclass(eq=False)
class _Line:
    """The sequences that one client has queued for one adapter, in their order of arrival."""

    client: int
    adapter_key: bytes
    turn: int  # no two lines have the same, and the lowest goes first among lines of one priority
    sequences: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)
    admitted: int = 0  # in the current turn
    rank: tuple[int, ...] = ()  # its head's priority and its turn, while it is in the sorted lists

    @property
    def head(self) -> Sequence:
        return next(iter(self.sequences.values()))


class WaitingQueue:
    """A client with more than its share of `max_num_seqs` is served only if no client with fewer waits.

    The lines are kept sorted, and only a few clients can be over their share, so no call scans the queue.
    """

    def __init__(self, slots: int) -> None:
        self._share = max(1, slots // _SHARES)
        self._lines: dict[tuple[int, bytes], _Line] = {}
        self._sorted: list[_Line] = []
        self._sorted_by_adapter: dict[bytes, list[_Line]] = {}
        self._turns = count(1)
        self._num_running: Counter[int] = Counter()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for line in self._sorted for sequence in line.sequences.values())

    def append(self, sequence: Sequence) -> None:
        self._sort(self._join_line(sequence))

    def put_back(self, sequence: Sequence) -> None:
        """A preempted sequence goes first."""
        line = self._join_line(sequence)
        line.sequences.move_to_end(sequence.id, last=False)
        line.turn = -next(self._turns)
        self._sort(line)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[_line_key(sequence)]
        del line.sequences[sequence.id]
        self._length -= 1
        if not line.sequences:
            del self._lines[_line_key(sequence)]
        self._sort(line)

    def peek(self) -> Sequence:
        """Returns the sequence to admit next. No priority gives a client more than its share."""
        sequence = self._first_of(self._sorted)
        assert sequence is not None
        return sequence

    def peek_among(self, adapter_keys: Iterable[bytes]) -> Sequence | None:
        """Returns the sequence to admit next if only the users of these adapters may run."""
        lists = (self._sorted_by_adapter.get(key, []) for key in adapter_keys)
        return self._first_of(heapq.merge(*lists, key=_RANK))

    def admit(self, sequence: Sequence) -> None:
        """Takes an admitted sequence out. After a share of admissions, its line goes to the back."""
        self._num_running[sequence.client] += 1
        line = self._lines[_line_key(sequence)]
        line.admitted = (line.admitted + 1) % self._share
        if not line.admitted:
            line.turn = next(self._turns)
        self.remove(sequence)

    def release(self, sequence: Sequence) -> None:
        self._num_running[sequence.client] -= 1
        if not self._num_running[sequence.client]:
            del self._num_running[sequence.client]

    def client_over_its_share(self, sequence: Sequence) -> int | None:
        """Returns the client with the most slots, if it can give one up to the client of `sequence`."""
        client = max(self._num_running, key=self._num_running.__getitem__, default=sequence.client)
        return (
            client
            if self._num_running[client] > max(self._share, self._num_running[sequence.client] + 1)
            else None
        )

    def _first_of(self, lines: Iterable[_Line]) -> Sequence | None:
        over_their_share = []
        for line in lines:
            if self._num_running[line.client] < self._share:
                return line.head
            over_their_share.append(line.head)
        return min(over_their_share, key=lambda head: self._num_running[head.client], default=None)

    def _join_line(self, sequence: Sequence) -> _Line:
        key = _line_key(sequence)
        if key not in self._lines:
            self._lines[key] = _Line(*key, next(self._turns))
        self._lines[key].sequences[sequence.id] = sequence
        self._length += 1
        return self._lines[key]

    def _sort(self, line: _Line) -> None:
        """Moves a line whose head or turn has changed to its place, or drops it if it is empty."""
        lists = (self._sorted, self._sorted_by_adapter.setdefault(line.adapter_key, []))
        for lines in lists if line.rank else ():
            del lines[bisect_left(lines, line.rank, key=_RANK)]
        if line.sequences:
            line.rank = (priority_of(line.head), line.turn)
            for lines in lists:
                insort(lines, line, key=_RANK)
        elif not lists[1]:
            del self._sorted_by_adapter[line.adapter_key]


def _line_key(sequence: Sequence) -> tuple[int, bytes]:
    return sequence.client, sequence.request.adapter_key
