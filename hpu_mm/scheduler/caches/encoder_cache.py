"""The encoder cache: results by content hash, in a bounded number of blocks.

A block holds one tile's embeddings for a spliced model, or its keys and values for a cross-attention one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hpu_mm.media import Media
from hpu_mm.step import NULL_BLOCK, EncodeWork


@dataclass
class _Entry:
    blocks: tuple[int, ...]
    encoded_blocks: int = 0
    users: int = 0

    @property
    def complete(self) -> bool:
        return self.encoded_blocks == len(self.blocks)


class EncoderCache:
    def __init__(self, size: int) -> None:
        self.size = size
        self.num_free = size  # blocks that are empty or evictable
        self._empty = list(range(NULL_BLOCK + size, NULL_BLOCK, -1))
        self._entries: dict[bytes, _Entry] = {}
        self._idle: dict[bytes, None] = {}  # least recently used first
        self._expected: Counter[bytes] = Counter()

    def expect(self, items: Iterable[Media]) -> None:
        """A queued request will need these, so evict others first."""
        self._expected.update(item.key for item in items)

    def stop_expecting(self, items: Iterable[Media]) -> None:
        for item in items:
            self._expected[item.key] -= 1
            if not self._expected[item.key]:
                del self._expected[item.key]

    def can_hold(self, items: Iterable[Media]) -> bool:
        unheld = {i.key: i.num_blocks for i in items if i.key in self._idle or i.key not in self._entries}
        return sum(unheld.values()) <= self.num_free

    def hold(self, items: list[Media]) -> int:
        """Returns how many were not there yet."""
        missing = len({item.key for item in items} - self._entries.keys())
        # Those present go first, so that making room for the others cannot evict them.
        for item in sorted(items, key=lambda item: item.key not in self._entries):
            if item.key not in self._entries:
                self._entries[item.key] = _Entry(self._take(item.num_blocks))
            entry = self._entries[item.key]
            if not entry.users:
                self._idle.pop(item.key, None)
                self.num_free -= len(entry.blocks)
            entry.users += 1
        return missing

    def release(self, item: Media) -> None:
        entry = self._entries[item.key]
        entry.users -= 1
        if entry.users:
            return
        self.num_free += len(entry.blocks)
        if entry.complete:
            self._idle[item.key] = None
        else:
            self._empty += self._entries.pop(item.key).blocks

    def discard(self, key: bytes) -> None:
        """An item that nobody holds, and whose results are wrong."""
        if key in self._idle:
            del self._idle[key]
            self._empty += self._entries.pop(key).blocks

    def blocks(self, item: Media) -> tuple[int, ...]:
        return self._entries[item.key].blocks

    def pending_work(self, item: Media) -> Iterator[EncodeWork]:
        entry = self._entries[item.key]
        first = 0
        for piece in item.pieces:
            end = first + len(piece.tiles)
            if end > entry.encoded_blocks:
                yield EncodeWork(item.key, piece, entry.blocks[first:end])
            first = end

    def record(self, work: EncodeWork) -> bool:
        """Counts `work` as done. True if that completes its item."""
        entry = self._entries[work.key]
        entry.encoded_blocks += len(work.blocks)
        return entry.complete

    def _take(self, count: int) -> tuple[int, ...]:
        while len(self._empty) < count:
            key = next((key for key in self._idle if key not in self._expected), next(iter(self._idle)))
            del self._idle[key]
            self._empty += reversed(self._entries.pop(key).blocks)
        return tuple(self._empty.pop() for _ in range(count))
