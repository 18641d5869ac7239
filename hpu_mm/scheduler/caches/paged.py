"""The paged manager keeps each sequence's block table in one self-attention cache, with or without a window.

A hit in the prefix cache normally shares the cached blocks. In a private cache (`StepBounds.is_private`), a
block that another sequence is using is copied instead, which still saves its computation.

A hit on a recurrent state's snapshot may end inside a block. That block is always copied, because the
sequence writes its own tokens to the rest of it.
"""

from dataclasses import dataclass

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.scheduler.caches.block_pool import BlockPool
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.spec import CacheKind
from hpu_mm.step import NULL_BLOCK, BlockCopy
from hpu_mm.utils.numbers import cdiv


@dataclass
class _Table:
    """A table lists one sequence's blocks in token order."""

    blocks: tuple[int, ...]
    first: int  # The blocks before this index have left the window, and are the null block.
    hashed: int  # This many leading blocks were already offered to the prefix cache.


class PagedManager:
    """This `CacheManager` allocates the blocks of the KV cache or of the window cache.

    A block that leaves a sliding window is freed, but stays in the prefix cache until it is evicted.
    """

    def __init__(self, bounds: StepBounds, cache: CacheKind, prefix_caching: bool) -> None:
        self.pool = BlockPool(bounds.cache_size(cache), bounds.max_idle_blocks(bounds.limits.block_size))
        self._bounds = bounds
        self._cache = cache
        self._prefix_caching = prefix_caching
        self._block_size = bounds.limits.block_size
        self._has_window = bounds.windows[cache] is not None
        self._tables: dict[int, _Table] = {}  # The keys are the ids of the running sequences.
        self._copies: dict[int, int] = {}  # This maps the target of each pending copy to its source.

    def block_table(self, sequence: Sequence) -> tuple[int, ...]:
        return self._tables[sequence.id].blocks

    def longest_hit(self, sequence: Sequence, max_tokens: int) -> int:
        """Returns the longest prefix of whole blocks after which the next token sees only cached blocks.

        With a sliding window, that prefix may have lost its earlier blocks.
        """
        longest = run_start = 0
        for index in range(max_tokens // self._block_size):
            if self._cached(sequence, index) is None:
                if not self._has_window:
                    break
                run_start = index + 1
            elif self._first_visible((index + 1) * self._block_size) >= run_start:
                longest = index + 1
        return longest * self._block_size

    def has_prefix(self, sequence: Sequence, length: int) -> bool:
        """Returns whether the token after a prefix of any length finds all that it sees cached."""
        size = self._block_size
        ends = (min(length, (x + 1) * size) for x in range(self._first_visible(length), cdiv(length, size)))
        return all(self.pool.lookup(sequence.prefix_hash(end, size)) for end in ends)

    def cache_partial_block(self, sequence: Sequence, length: int) -> None:
        """Adds the block in which a snapshot's prefix ends to the prefix cache, under that prefix's hash.

        The sequence goes on filling the block, which leaves the prefix's slots as they are.
        """
        if length % self._block_size:
            block = self.block_table(sequence)[length // self._block_size]
            self.pool.cache_block(block, sequence.prefix_hash(length, self._block_size))

    def can_allocate(self, sequence: Sequence, hit: int) -> bool:
        _, reused, num_new = self._needs(sequence, hit)
        return self.pool.can_allocate(num_new, reused)

    def allocate(self, sequence: Sequence, hit: int) -> None:
        hit_blocks, rest = divmod(hit, self._block_size)
        if partial := rest and self.pool.lookup(sequence.prefix_hash(hit, self._block_size)):
            self.pool.touch(partial)
        hits, reused, num_new = self._needs(sequence, hit)
        new = iter(self.pool.allocate(num_new, reused)[len(reused) :])
        is_reused = set(reused).__contains__
        blocks = [cached if is_reused(cached) else next(new) for cached in hits]
        first = hit_blocks - len(hits)
        table = self._tables[sequence.id] = _Table((*[NULL_BLOCK] * first, *blocks, *new), first, hit_blocks)
        # The partial block is copied first, because a full pool may just have evicted it for this table.
        copies = [(table.blocks[hit_blocks], partial)] if partial else []
        copies += zip(blocks, hits, strict=True)
        self._copies |= {target: source for target, source in copies if target != source}

    def is_full(self, sequence: Sequence) -> bool:
        """Returns whether the sequence needs another block for its next token."""
        return sequence.num_computed_tokens == len(self._tables[sequence.id].blocks) * self._block_size

    def append_block(self, sequence: Sequence) -> None:
        """Gives the sequence one more block. Call this only if the pool has a free one."""
        self._tables[sequence.id].blocks += self.pool.allocate(1)

    def reserve(self, sequence: Sequence, length: int) -> int:
        """Appends free blocks until the table holds `length` tokens, and returns how many then fit."""
        table = self._tables[sequence.id]
        if (missing := cdiv(length, self._block_size) - len(table.blocks)) > 0:
            table.blocks += self.pool.allocate(min(missing, self.pool.num_free))
        return min(length, len(table.blocks) * self._block_size)

    def release_spare(self, sequence: Sequence, length: int) -> None:
        """Frees the blocks that were reserved beyond the sequence's first `length` tokens."""
        table = self._tables[sequence.id]
        needed = cdiv(length, self._block_size)
        self.pool.free(table.blocks[needed:])
        table.blocks = table.blocks[:needed]

    def commit(self, sequence: Sequence) -> None:
        # A block waits while any of its tokens is still being sampled, because its hash needs the token ids.
        self.cache_prefix(sequence, min(sequence.num_computed_tokens, sequence.num_known_tokens))
        if self._has_window:
            self._slide(sequence, self._tables[sequence.id])

    def cache_prefix(self, sequence: Sequence, length: int) -> None:
        """Adds the full blocks among the sequence's first `length` tokens to the prefix cache."""
        table = self._tables[sequence.id]
        full_blocks = length // self._block_size
        if full_blocks > table.hashed:
            for index in range(table.hashed, full_blocks) if self._prefix_caching else ():
                self.pool.cache_block(table.blocks[index], sequence.block_hash(index, self._block_size))
            table.hashed = full_blocks

    def free(self, sequence: Sequence) -> None:
        table = self._tables.pop(sequence.id)
        for block in table.blocks if self._copies else ():
            self._copies.pop(block, None)
        self.pool.free(table.blocks[table.first :])

    def take_copies(self) -> list[BlockCopy]:
        copies, self._copies = self._copies, {}
        return [BlockCopy(self._cache, source, target) for target, source in copies.items()]

    def _slide(self, sequence: Sequence, table: _Table) -> None:
        """Frees the blocks that have left the window, and gives a prompt as many for its next chunks."""
        # The last known token is computed again if its successor's token mask is late, so its window stays.
        first = self._first_visible(min(sequence.num_computed_tokens, sequence.num_known_tokens - 1))
        if first <= table.first:
            return
        for block in table.blocks[table.first : first]:  # The oldest block is to be evicted first.
            self.pool.free([block])
        missing = 0 if sequence.is_decoding else self._prefill_end(sequence, first) - len(table.blocks)
        table.blocks = (*[NULL_BLOCK] * first, *table.blocks[first:], *self.pool.allocate(missing))
        table.first = first

    def _needs(self, sequence: Sequence, hit: int) -> tuple[list[int], list[int], int]:
        """Returns a hit's visible full blocks, those that need no copy, and the number of new blocks."""
        first = self._first_visible(hit)
        hits = [block for x in range(first, hit // self._block_size) if (block := self._cached(sequence, x))]
        reused = hits
        if self._bounds.is_private(self._cache):
            reused = [block for block in hits if not self.pool.is_in_use(block)]
        return hits, reused, self._prefill_end(sequence, first) - first - len(reused)

    def _prefill_end(self, sequence: Sequence, first: int) -> int:
        """Returns the length of the table of a prompt in prefill, whose window starts in block `first`."""
        whole = cdiv(len(sequence.token_ids), self._block_size)
        return min(whole, first + self._bounds.blocks_held(self._cache))

    def _cached(self, sequence: Sequence, index: int) -> int | None:
        return self.pool.lookup(sequence.block_hash(index, self._block_size))

    def _first_visible(self, position: int) -> int:
        return self._bounds.first_visible_block(self._cache, position)
