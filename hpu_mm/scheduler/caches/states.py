"""The state manager gives each running sequence its recurrent state, and keeps snapshots for prefix hits.

States and snapshots are blocks of one pool. A snapshot is an idle block, so it is evicted in LRU order when
a sequence or a newer snapshot needs its place. The pool has a block for every sequence that may run, and more
for the snapshots of one step (`ResolvedConfig.min_blocks`), so a snapshot never makes a sequence wait.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.scheduler.caches.block_pool import BlockPool
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import NULL_BLOCK, BlockCopy, RowState, Snapshot


@dataclass
class _State:
    """This class records where one running sequence's recurrent state is, and how far it has advanced."""

    block: int
    # The next row starts from this block. Before the first chunk, it is a snapshot or the null block.
    source: int
    num_tokens: int  # The state includes this many tokens, counting the steps that are only scheduled.
    written: list[bytes] = field(default_factory=list)  # These are the keys of the sequence's snapshots.


class _Kept(NamedTuple):
    """This tuple says where in its prompt a snapshot was taken."""

    length: int
    starts_last_turn: bool


class StateManager:
    """This `CacheManager` allocates the blocks of the state cache."""

    def __init__(self, bounds: StepBounds) -> None:
        self.pool = BlockPool(bounds.state_blocks)
        self._block_size = bounds.limits.block_size
        self._states: dict[int, _State] = {}  # The keys are the ids of the running sequences.
        # This has each block's latest snapshot, which may have been evicted, in order of last use.
        self._kept: dict[int, _Kept] = {}

    def row_state(self, sequence: Sequence) -> RowState:
        """Returns the blocks that the sequence's next row reads and writes, without any snapshots.

        After a late token mask, the row repeats a token that the state already includes.
        """
        state = self._states[sequence.id]
        return RowState(state.source, state.block, is_repeat=sequence.num_computed_tokens < state.num_tokens)

    def longest_hit(self, sequence: Sequence, max_tokens: int) -> int:
        """Returns the length of the longest prefix, up to `max_tokens`, that has a snapshot."""
        lengths = sorted({x.length for x in self._kept.values() if x.length <= max_tokens}, reverse=True)
        return next((length for length in lengths if self._snapshot(sequence, length)), 0)

    def can_allocate(self, sequence: Sequence, hit: int) -> bool:
        return self.pool.can_allocate(1, self._sources(sequence, hit))

    def allocate(self, sequence: Sequence, hit: int) -> None:
        """Gives the sequence a block, and holds the hit's snapshot until the first chunk is scheduled.

        A hit by a chat's next turn does not count as a use, because that turn leaves a later snapshot. Every
        open chat would otherwise keep two snapshots from eviction.
        """
        *sources, block = self.pool.allocate(1, self._sources(sequence, hit))
        for source in sources:
            if not (self._kept[source].starts_last_turn and sequence.request.last_turn_start > hit):
                self._kept[source] = self._kept.pop(source)
        self._states[sequence.id] = _State(block, sources[0] if sources else NULL_BLOCK, hit)

    def add_snapshots(self, wanted: Iterable[tuple[Sequence, int]]) -> dict[int, list[Snapshot]]:
        """Caches a snapshot for each (sequence, length) in turn, and returns them by the sequence's id.

        The step that is being scheduled must write them. A prefix that has a snapshot already gets no second
        one, and the last entries get none if the pool runs out.
        """
        snapshots: dict[int, list[Snapshot]] = {}
        held: list[int] = []  # These blocks stay in use for now, so that no later entry evicts them.
        for sequence, length in wanted:
            if block := self._snapshot(sequence, length):
                held += self.pool.allocate(0, [block])
                self._kept[block] = self._kept.pop(block)
            elif self.pool.num_free:
                held.append(self._new_snapshot(sequence, length))
                snapshot = Snapshot(length - sequence.num_computed_tokens, held[-1])
                snapshots.setdefault(sequence.id, []).append(snapshot)
        self.pool.free(held)
        return snapshots

    def replace_block(self, sequence: Sequence, block: int) -> None:
        """Makes an allocated block the state of a decoding sequence, and frees the sequence's old block."""
        state = self._states[sequence.id]
        self.pool.free([state.block])
        state.block = state.source = block

    def commit(self, sequence: Sequence) -> None:
        state = self._states[sequence.id]
        state.num_tokens = sequence.num_computed_tokens
        if state.source != state.block:
            self._release_source(state)
            state.source = state.block

    def free(self, sequence: Sequence) -> None:
        """Frees the sequence's state. If the sequence failed, its snapshots go too, as they may hold NaN."""
        state = self._states.pop(sequence.id)
        if state.source != state.block:
            self._release_source(state)
        self.pool.free([state.block])
        for key in state.written if sequence.finish_reason == "error" else ():
            self.pool.forget(key)

    def take_copies(self) -> list[BlockCopy]:
        """Returns no copies, because a row reads a snapshot where it lies."""
        return []

    def _new_snapshot(self, sequence: Sequence, length: int) -> int:
        (block,) = self.pool.allocate(1)
        key = sequence.prefix_hash(length, self._block_size)
        self.pool.cache_block(block, key)
        self._states[sequence.id].written.append(key)
        self._kept.pop(block, None)
        self._kept[block] = _Kept(length, length == sequence.request.last_turn_start)
        return block

    def _release_source(self, state: _State) -> None:
        """Lets the snapshot that the state started from be evicted again, in the order of `_kept`."""
        if state.source != NULL_BLOCK:
            self.pool.free([state.source])
            for block in self._kept:
                self.pool.touch(block)

    def _sources(self, sequence: Sequence, hit: int) -> list[int]:
        """Returns the snapshot that a hit starts from, in a list that is empty without a hit."""
        return [block] if hit and (block := self._snapshot(sequence, hit)) else []

    def _snapshot(self, sequence: Sequence, length: int) -> int | None:
        return self.pool.lookup(sequence.prefix_hash(length, self._block_size))
