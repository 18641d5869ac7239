"""The cache coordinator presents all of a model's caches to the scheduler as one."""

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.scheduler.caches.manager import CacheManager
from hpu_mm.scheduler.caches.media import MediaManager
from hpu_mm.scheduler.caches.paged import PagedManager
from hpu_mm.scheduler.caches.states import StateManager
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.spec import CacheKind
from hpu_mm.step import BlockCopy, Snapshot


class CacheCoordinator:
    """The coordinator is a `CacheManager` that asks the manager of every cache, and combines the answers."""

    def __init__(self, bounds: StepBounds, prefix_caching: bool) -> None:
        self._block_size = bounds.limits.block_size
        self.paged = {cache: PagedManager(bounds, cache, prefix_caching) for cache in bounds.windows}
        self.kv = self.paged[CacheKind.KV]
        self.window = self.paged.get(CacheKind.WINDOW)
        self.media = MediaManager(bounds)
        self.states = StateManager(bounds) if bounds.has_states else None
        self._managers: list[CacheManager] = [*self.paged.values(), self.media]
        self._pools = {cache: manager.pool for cache, manager in self.paged.items()}
        if self.states:
            self._managers.append(self.states)
            self._pools[CacheKind.STATE] = self.states.pool

    def longest_hit(self, sequence: Sequence, max_tokens: int) -> int:
        """Returns the longest hit, in tokens, on which all caches agree.

        With recurrent layers, that is the latest snapshot whose keys and values are still cached too.
        """
        if not self.states:
            return self.attention_hit(sequence, max_tokens)
        hit = self.states.longest_hit(sequence, max_tokens)
        while hit and not all(manager.has_prefix(sequence, hit) for manager in self.paged.values()):
            hit = self.states.longest_hit(sequence, hit - 1)
        return hit

    def attention_hit(self, sequence: Sequence, max_tokens: int) -> int:
        """Returns the longest hit of whole blocks, in tokens, on which the self-attention caches agree.

        A window may be cached after a long prefix and not after a shorter one, so the caches are asked again
        until none shortens the hit.
        """
        max_tokens -= max_tokens % self._block_size
        while (hit := min(m.longest_hit(sequence, max_tokens) for m in self.paged.values())) < max_tokens:
            max_tokens = hit
        return max_tokens

    def can_allocate(self, sequence: Sequence, hit: int) -> bool:
        return all(manager.can_allocate(sequence, hit) for manager in self._managers)

    def allocate(self, sequence: Sequence, hit: int) -> None:
        for manager in self._managers:
            manager.allocate(sequence, hit)

    def add_snapshots(self, wanted: list[tuple[Sequence, int]]) -> dict[int, list[Snapshot]]:
        """Caches each (sequence, length) prefix, and returns the snapshots to write by the sequence's id."""
        assert self.states
        for sequence, length in wanted:
            for manager in self.paged.values():
                manager.cache_partial_block(sequence, length)
        return self.states.add_snapshots(wanted)

    def reserve(self, sequence: Sequence, length: int) -> int:
        """Gives a decoding sequence free blocks for up to `length` tokens, and returns how many then fit."""
        for manager in self.paged.values():
            length = manager.reserve(sequence, length)
        return length

    def release_spare(self, sequence: Sequence, length: int) -> None:
        for manager in self.paged.values():
            manager.release_spare(sequence, length)

    def commit(self, sequence: Sequence) -> None:
        for manager in self._managers:
            manager.commit(sequence)

    def free(self, sequence: Sequence) -> None:
        for manager in self._managers:
            manager.free(sequence)

    def take_copies(self) -> list[BlockCopy]:
        return [copy for manager in self._managers for copy in manager.take_copies()]

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix. Blocks that are in use stay with their sequences."""
        for pool in self._pools.values():
            pool.reset_prefix_cache()

    def block_counts(self) -> dict[str, int]:
        """Returns the total and the free blocks of each cache, under names such as `kv_blocks_free`."""
        counts = {}
        for cache in CacheKind:
            blocks = self.media.cache if cache is CacheKind.MEDIA else self._pools.get(cache)
            counts[f"{cache.name.lower()}_blocks_total"] = blocks.size if blocks else 0
            counts[f"{cache.name.lower()}_blocks_free"] = blocks.num_free if blocks else 0
        return counts
