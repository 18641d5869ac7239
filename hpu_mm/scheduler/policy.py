"""The queue policy decides which waiting sequence runs next, and which running sequence is preempted.

Three rules set the order of admission. Each outranks the next.

1. LoRA slots: a sequence whose adapter cannot be loaded yet may be overtaken, but only a bounded number of
   times by sequences of other adapters.
2. Client quotas: each client's quota is an eighth of `max_num_seqs`. A client that has reached its quota is
   served only if no client with fewer running sequences waits (max-min fairness).
3. Priority: the lowest `Request.priority` goes first, and equal priorities are first come, first served.
   One client's sequences for one adapter always keep their order of arrival.
"""

import heapq
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Reversible
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from hpu_mm.scheduler.caches.adapter_slots import AdapterSlots
from hpu_mm.scheduler.sequence import Sequence

# A client's quota is `max_num_seqs` divided by this number. A smaller quota would split up an ordinary
# request with n > 1, whose sequences share the prompt's blocks when they run together.
_QUOTA_DIVISOR = 8
_BASE_MODEL = b""  # This is the adapter key of a request without LoRA.
_SORT_KEY = attrgetter("sort_key")


@dataclass(eq=False)
class _ClientQueue:
    """A client queue holds the sequences that one client submitted for one LoRA adapter, oldest first."""

    client: int
    adapter_key: bytes
    turn: int  # Among queues of equal priority, the lowest turn goes first. No two queues share a turn.
    sequences: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)
    num_admitted: int = 0  # This counts the sequences admitted in the queue's current turn.
    sort_key: tuple[int, ...] = ()  # The queue is sorted by its head's priority and then by its turn.

    @property
    def head(self) -> Sequence:
        return next(iter(self.sequences.values()))


class QueuePolicy:
    """The queue policy holds the waiting sequences, and sets the order of admission and of preemption.

    The policy only chooses sequences. The scheduler checks that they fit, allocates their blocks, and reports
    back through `on_admitted` and `on_stopped`. The clients' queues are kept sorted, and only a few clients
    can be at their quota at once, so no choice has to scan all waiting sequences.
    """

    def __init__(self, max_num_seqs: int, adapter_slots: AdapterSlots) -> None:
        self._quota = max(1, max_num_seqs // _QUOTA_DIVISOR)
        self._max_overtakes = max_num_seqs
        self._adapter_slots = adapter_slots
        self._queues: dict[tuple[int, bytes], _ClientQueue] = {}
        self._sorted: list[_ClientQueue] = []
        self._sorted_by_adapter: dict[bytes, list[_ClientQueue]] = {}
        self._turns = count(1)
        self._running_by_client: Counter[int] = Counter()
        self._num_waiting = 0

    def __len__(self) -> int:
        return self._num_waiting

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for queue in self._sorted for sequence in queue.sequences.values())

    def add(self, sequence: Sequence) -> None:
        """Queues a new sequence behind the earlier sequences of its client."""
        self._reposition(self._enqueue(sequence))

    def requeue(self, sequence: Sequence) -> None:
        """Queues a preempted sequence ahead of all waiting sequences of the same priority."""
        queue = self._enqueue(sequence)
        queue.sequences.move_to_end(sequence.id, last=False)
        queue.turn = -next(self._turns)
        self._reposition(queue)

    def remove(self, sequence: Sequence) -> None:
        """Takes a waiting sequence out of the queue."""
        queue = self._queues[_queue_key(sequence)]
        del queue.sequences[sequence.id]
        self._num_waiting -= 1
        if not queue.sequences:
            del self._queues[_queue_key(sequence)]
        self._reposition(queue)

    def next_to_admit(self) -> Sequence | None:
        """Returns the waiting sequence that should run next, or None if there is none that may run.

        The first sequence is blocked while running sequences use every LoRA slot for other adapters. Requests
        for the base model may always overtake a blocked sequence. Requests with a loaded adapter may overtake
        it at most `max_num_seqs` times, so that a slot falls idle in the end.
        """
        first = self._first_of(self._sorted)
        if first is None or self._adapter_slots.can_hold(first.request.adapter):
            return first
        adapter_keys = [_BASE_MODEL]
        if first.times_overtaken < self._max_overtakes:
            adapter_keys += self._adapter_slots.loaded_keys
        candidates = (self._sorted_by_adapter.get(key, []) for key in adapter_keys)
        return self._first_of(heapq.merge(*candidates, key=_SORT_KEY))

    def on_admitted(self, sequence: Sequence) -> None:
        """Takes an admitted sequence out of the queue, and counts it against its client's quota.

        After a quota's worth of admissions, the client's queue moves behind the others (round robin).
        """
        if sequence.request.adapter and (first := self._first_of(self._sorted)) and first is not sequence:
            first.times_overtaken += 1
        self._running_by_client[sequence.client] += 1
        queue = self._queues[_queue_key(sequence)]
        queue.num_admitted = (queue.num_admitted + 1) % self._quota
        if not queue.num_admitted:
            queue.turn = next(self._turns)
        self.remove(sequence)

    def on_stopped(self, sequence: Sequence) -> None:
        """Stops counting a sequence against its client's quota, because it ended or was preempted."""
        self._running_by_client[sequence.client] -= 1
        if not self._running_by_client[sequence.client]:
            del self._running_by_client[sequence.client]

    def victim_for_admission(self, sequence: Sequence, running: Reversible[Sequence]) -> Sequence | None:
        """Returns the running sequence to preempt so that `sequence` can be admitted, or None to let it wait.

        The victim is the newest decoding sequence of the client that runs the most sequences. That client
        must be over its quota and at least two sequences ahead, or the two clients would only trade places.
        `running` lists the oldest sequence first.
        """
        counts = self._running_by_client
        client = max(counts, key=counts.__getitem__, default=sequence.client)
        if counts[client] <= max(self._quota, counts[sequence.client] + 1):
            return None
        return next((s for s in reversed(running) if s.client == client and s.is_decoding), None)

    def victim_for_decode(self, running: Reversible[Sequence]) -> Sequence:
        """Returns the running sequence to preempt when a decode step finds no free KV block.

        The victim is the newest of the least urgent sequences, so the oldest of the most urgent always
        advances. `running` lists the oldest sequence first.
        """
        return max(reversed(running), key=attrgetter("request.priority"))

    def _first_of(self, queues: Iterable[_ClientQueue]) -> Sequence | None:
        """Returns the head of the first queue whose client is under its quota.

        If every client has reached its quota, the client with the fewest running sequences goes first. So no
        priority lets a client exceed its quota at another's expense.
        """
        at_quota = []
        for queue in queues:
            if self._running_by_client[queue.client] < self._quota:
                return queue.head
            at_quota.append(queue.head)
        return min(at_quota, key=lambda head: self._running_by_client[head.client], default=None)

    def _enqueue(self, sequence: Sequence) -> _ClientQueue:
        """Appends the sequence to the queue for its client and adapter, and returns that queue."""
        key = _queue_key(sequence)
        if key not in self._queues:
            self._queues[key] = _ClientQueue(*key, next(self._turns))
        self._queues[key].sequences[sequence.id] = sequence
        self._num_waiting += 1
        return self._queues[key]

    def _reposition(self, queue: _ClientQueue) -> None:
        """Re-sorts a client's queue by its first sequence's priority and its round-robin turn.

        The queue is in two sorted lists, one of all queues and one for its adapter. An empty queue leaves
        both.
        """
        same_adapter = self._sorted_by_adapter.setdefault(queue.adapter_key, [])
        if queue.sort_key:  # A new queue has no key, and is in neither list yet.
            for queues in (self._sorted, same_adapter):
                del queues[bisect_left(queues, queue.sort_key, key=_SORT_KEY)]
        if queue.sequences:
            queue.sort_key = (queue.head.request.priority, queue.turn)
            for queues in (self._sorted, same_adapter):
                insort(queues, queue, key=_SORT_KEY)
        elif not same_adapter:
            del self._sorted_by_adapter[queue.adapter_key]


def _queue_key(sequence: Sequence) -> tuple[int, bytes]:
    return sequence.client, sequence.request.adapter_key
