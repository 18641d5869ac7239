"""The block pool allocates the blocks of one cache, and keeps the prefix cache over them."""

import math
from collections import Counter, OrderedDict
from collections.abc import Sequence

from hpu_mm.step import NULL_BLOCK


class BlockPool:
    """The block pool allocates cache blocks by reference count, so that sequences can share a prefix.

    A block is in use, empty or idle. An idle block has no user, but still holds a cached prefix that a later
    prompt may hit. Idle blocks count as free, and are evicted in LRU order once no empty block is left, or
    once there are more than `max_idle`. On the CPU, a block takes memory only from its first use on.
    """

    def __init__(self, size: int, max_idle: float = math.inf) -> None:
        self.size = size
        self._max_idle = max_idle
        self._empty = list(range(NULL_BLOCK + size, NULL_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # The first block is the next to be evicted.
        self._users: Counter[int] = Counter()
        self._block_of: dict[bytes, int] = {}
        # A KV block has a key for its end, and one for each snapshot that was taken inside it.
        self._keys_of: dict[int, list[bytes]] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def lookup(self, key: bytes) -> int | None:
        """Returns the cached block that has this hash, or None."""
        return self._block_of.get(key)

    def is_in_use(self, block: int) -> bool:
        return block in self._users

    def can_allocate(self, count: int, shared: Sequence[int] = ()) -> bool:
        """Returns whether `count` new blocks are available beside the prefix cache hits in `shared`."""
        return count + sum(block in self._idle for block in shared) <= self.num_free

    def allocate(self, count: int, shared: Sequence[int] = ()) -> tuple[int, ...]:
        """Reserves and returns the cached blocks in `shared`, followed by `count` new blocks to write to.

        New blocks may evict unused prefixes from the cache. Call this only if `can_allocate` is true.
        """
        for block in shared:
            self._idle.pop(block, None)
        blocks = (*shared, *(self._take() for _ in range(count)))
        self._users.update(blocks)
        return blocks

    def cache_block(self, block: int, key: bytes) -> None:
        """Adds a block to the prefix cache under a prefix's hash, unless that hash is cached already."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._keys_of.setdefault(block, []).append(key)

    def touch(self, block: int) -> None:
        """Makes a cached block the last to be evicted."""
        if block in self._idle:
            self._idle.move_to_end(block)

    def forget(self, key: bytes) -> None:
        """Takes the block that has this hash out of the prefix cache, if there is one."""
        if block := self.lookup(key):
            self._uncache(block)
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix. Blocks that are in use stay with their sequences."""
        self._empty += self._idle
        self._idle.clear()
        self._block_of.clear()
        self._keys_of.clear()

    def free(self, blocks: Sequence[int]) -> None:
        """Drops one reference to each block. An unused block turns idle if cached, and otherwise empty."""
        # Reverse order evicts a prefix's end first, since the end is useless without the start.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._keys_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def _take(self) -> int:
        if self._empty and len(self._idle) <= self._max_idle:
            return self._empty.pop()
        block, _ = self._idle.popitem(last=False)
        self._uncache(block)
        return block

    def _uncache(self, block: int) -> None:
        for key in self._keys_of.pop(block):
            del self._block_of[key]
