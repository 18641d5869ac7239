"""The encoder cache keeps the encoder's outputs for media items, keyed by content hash, in fixed blocks.

A block holds the output for one tile: embeddings that replace placeholder tokens or, in a cross-attention
model, keys and values. This module only allocates block ids; the tensors are in `runner/caches.py`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hpu_mm.media import Media
from hpu_mm.step import NULL_BLOCK, EncodeWork


@dataclass
class _Entry:
    """An entry holds one media item's blocks, how many of them are encoded, and its reference count."""

    blocks: tuple[int, ...]
    encoded_blocks: int = 0
    encoded_parts: int = 0  # The piece after those blocks has had this many of its parts.
    users: int = 0

    @property
    def complete(self) -> bool:
        return self.encoded_blocks == len(self.blocks)


class EncoderCache:
    """The encoder cache allocates blocks to media items, and evicts whole unused items in LRU order."""

    def __init__(self, size: int, max_idle: float = math.inf) -> None:
        """Past `max_idle` blocks, idle items are evicted even while other blocks are still empty."""
        self.size = size
        self._max_idle = max_idle
        self.num_free = size  # This counts the blocks that are empty or belong to an idle item.
        self._empty = list(range(NULL_BLOCK + size, NULL_BLOCK, -1))
        self._entries: dict[bytes, _Entry] = {}
        # These are the keys of the items without users, least recently used first.
        self._idle: dict[bytes, None] = {}
        # This counts how often each item occurs in the waiting sequences.
        self._expected: Counter[bytes] = Counter()

    def __contains__(self, item: Media) -> bool:
        return item.key in self._entries

    def expect(self, items: Iterable[Media]) -> None:
        """Marks the items as needed by a waiting sequence, so that other idle items are evicted first."""
        self._expected.update(item.key for item in items)

    def stop_expecting(self, items: Iterable[Media]) -> None:
        """Drops the marks that `expect` put on the items of a sequence that has left the waiting queue.

        An idle item is evicted last only while at least one waiting sequence needs it.
        """
        for item in items:
            self._expected[item.key] -= 1
            if not self._expected[item.key]:
                del self._expected[item.key]

    def can_hold(self, items: Iterable[Media], spare_blocks: int = 0) -> bool:
        """Returns whether these items and `spare_blocks` more blocks fit beside the items that are in use."""
        unheld = {i.key: i.num_blocks for i in items if i.key in self._idle or i.key not in self._entries}
        return sum(unheld.values()) + spare_blocks <= self.num_free

    def hold(self, items: list[Media]) -> None:
        """Reserves blocks for the items until `release`."""
        # Cached items are reserved first, so that making room for the new items cannot evict them.
        for item in sorted(items, key=lambda item: item.key not in self._entries):
            if item.key not in self._entries:
                self._entries[item.key] = _Entry(self._take(item.num_blocks))
            entry = self._entries[item.key]
            if not entry.users:
                self._idle.pop(item.key, None)
                self.num_free -= len(entry.blocks)
            entry.users += 1

    def release(self, item: Media) -> None:
        """Drops one reference to the item. An unused item stays cached only if it was fully encoded."""
        entry = self._entries[item.key]
        entry.users -= 1
        if entry.users:
            return
        self.num_free += len(entry.blocks)
        if entry.complete:
            self._idle[item.key] = None
        else:
            self._empty += self._entries.pop(item.key).blocks

    def allocate(self, count: int) -> tuple[int, ...]:
        """Reserves blocks that belong to no item, such as those for a copy of one, until `free`."""
        blocks = self._take(count)
        self.num_free -= count
        return blocks

    def free(self, blocks: tuple[int, ...]) -> None:
        self.num_free += len(blocks)
        self._empty += blocks

    def discard(self, key: bytes) -> None:
        """Evicts an idle item whose encoder outputs are invalid, so that no later request reuses them."""
        if key in self._idle:
            del self._idle[key]
            self._empty += self._entries.pop(key).blocks

    def blocks(self, item: Media) -> tuple[int, ...]:
        return self._entries[item.key].blocks

    def pending_work(self, item: Media) -> Iterator[EncodeWork]:
        """Yields the encoder calls that a held item still needs, each for one group of its tiles.

        A call is yielded again until `record` counts it as done.
        """
        entry = self._entries[item.key]
        first = 0
        for piece in item.pieces:
            end = first + len(piece.tiles)
            if end > entry.encoded_blocks:
                part = entry.encoded_parts if first == entry.encoded_blocks else 0
                yield EncodeWork(item.key, piece, entry.blocks[first:end], part=part)
            first = end

    def record(self, work: EncodeWork) -> bool:
        """Counts an encoder call as done, and returns whether that completes its media item."""
        entry = self._entries[work.key]
        entry.encoded_parts = (work.part + 1) % work.parts
        if not entry.encoded_parts:
            entry.encoded_blocks += len(work.blocks)
        return entry.complete

    def _take(self, count: int) -> tuple[int, ...]:
        """Returns `count` empty blocks, evicting idle items as needed. Expected items are evicted last."""
        while len(self._empty) < count or self.num_free - len(self._empty) > self._max_idle:
            key = next((key for key in self._idle if key not in self._expected), next(iter(self._idle)))
            del self._idle[key]
            self._empty += reversed(self._entries.pop(key).blocks)
        return tuple(self._empty.pop() for _ in range(count))
