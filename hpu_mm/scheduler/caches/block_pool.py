"""The blocks of the self-attention cache, and the prefix cache over them."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from hpu_mm.step import NULL_BLOCK


class BlockPool:
    """A block is in use, empty, or idle: unused but still holding a prefix that may come again."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._empty = list(range(NULL_BLOCK + size, NULL_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._users: Counter[int] = Counter()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def cached_prefix(self, keys: Iterable[bytes]) -> list[int]:
        blocks = []
        for key in keys:
            if key not in self._block_of:
                break
            blocks.append(self._block_of[key])
        return blocks

    def can_allocate(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count + sum(block in self._idle for block in shared) <= self.num_free

    def allocate(self, count: int, shared: Sequence[int] = ()) -> tuple[int, ...]:
        """The `shared` blocks, followed by `count` blocks to write to."""
        for block in shared:
            self._idle.pop(block, None)
        blocks = (*shared, *(self._empty.pop() if self._empty else self._evict() for _ in range(count)))
        self._users.update(blocks)
        return blocks

    def cache_block(self, block: int, key: bytes) -> None:
        """Offer a full block to later prompts."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def reset_prefix_cache(self) -> None:
        self._empty += self._idle
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()

    def free(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's end is evicted first: it is no use without its start
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block
