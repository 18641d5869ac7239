"""The router sends each request to the engine that has cached most of it, unless that engine is much busier.

The engines never report what they have cached. The router predicts it, by passing the requests that it has
sent through LRU caches of the same sizes. A wrong prediction costs a prefill, and never changes an answer.
"""

import itertools
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from hpu_mm.request import Request

# An engine's lead is how many more open sequences it has than the least busy engine.
MIN_LEAD = 2  # Any cache hit is worth this lead.
TOKENS_PER_LEAD = 512  # A hit is worth a lead of one more for each time that it saves this many tokens.
TOKENS_PER_TILE = 512  # Encoding a tile of media counts as prefilling this many tokens.
# A prefix is common, as a system prompt is, once this many requests have branched off at its end.
COMMON_BRANCHES = 2
BRANCHES_PER_COPY = 4  # A common prefix spreads to one more engine after this many branches, even when idle.
MAX_KEYS = 1 << 16  # No table of the router holds more keys, however large an engine's caches are.


class _Lru:
    """An `_Lru` holds the keys that a cache of `capacity` units would hold, but none of their values."""

    def __init__(self, capacity: int = MAX_KEYS) -> None:
        self.capacity = capacity
        self.used = 0
        self.sizes: OrderedDict[Hashable, int] = OrderedDict()

    def touch(self, entries: Iterable[tuple[Hashable, int]]) -> None:
        """Makes these keys, each with its size, the most recently used, and evicts what no longer fits."""
        for key, size in entries:
            self.used += size - self.sizes.pop(key, 0)
            self.sizes[key] = size
        while self.used > min(self.capacity, MAX_KEYS):
            self.used -= self.sizes.popitem(last=False)[1]


@dataclass
class _Engine:
    """This is the router's prediction of what one engine has cached."""

    blocks: _Lru = field(default_factory=_Lru)
    media: _Lru = field(default_factory=_Lru)
    adapters: _Lru = field(default_factory=_Lru)
    last_turn: int = 0  # This numbers the latest request that the engine got.

    def cached_blocks(self, keys: list[int]) -> int:
        """Returns the length of the prefix hit. A prompt is evicted from its end, so the hit has no gaps."""
        return bisect_left(keys, True, key=lambda key: key not in self.blocks.sizes)

    def cached_tiles(self, media: Mapping[bytes, int]) -> int:
        return sum(tiles for key, tiles in media.items() if key in self.media.sizes)

    def must_evict_for(self, adapter: bytes) -> bool:
        slots = self.adapters
        return bool(adapter) and adapter not in slots.sizes and slots.used >= slots.capacity


class Router:
    """A router chooses the engine for each request. It takes no lock, so only one thread may call it."""

    def __init__(self, num_engines: int, block_size: int, max_num_seqs: int) -> None:
        self._engines = [_Engine() for _ in range(num_engines)]
        self._block_size = block_size
        self._max_num_seqs = max_num_seqs
        self._turns = itertools.count(1)
        # For each block at which a prefix hit ended, this holds the branches there and their longest prompt.
        self._branches: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def set_capacity(
        self, engine: int, kv_tokens: int, media_blocks: int = MAX_KEYS, adapters: int = MAX_KEYS
    ) -> None:
        """Tells the router the sizes of an engine's caches. Without prefix caching, `kv_tokens` is 0."""
        caches = self._engines[engine]
        caches.blocks.capacity = kv_tokens // self._block_size
        caches.media.capacity = media_blocks
        caches.adapters.capacity = adapters

    def forget(self, engine: int) -> None:
        """Empties the prediction for an engine that has restarted, and keeps the sizes of its caches."""
        old = self._engines[engine]
        blocks, media, adapters = (_Lru(lru.capacity) for lru in (old.blocks, old.media, old.adapters))
        self._engines[engine] = _Engine(blocks, media, adapters)

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        """Returns the engine for a request, and records that this engine will cache it.

        `loads` maps each engine that is ready to its number of open sequences. Equal engines take turns.
        """
        if len(self._engines) == 1:
            return 0
        keys = self._block_keys(request)
        media = {span.media.key: span.media.num_blocks for span in request.spans}
        saved = self._saved_by_prefix(keys, len(request.token_ids), loads)
        for index in loads:
            engine = self._engines[index]
            saved[index] += TOKENS_PER_TILE * engine.cached_tiles(media)
            saved[index] -= engine.must_evict_for(request.adapter_key)

        def by_load(index: int) -> tuple[int, int]:
            return loads[index], self._engines[index].last_turn

        idlest = min(loads, key=by_load)
        affordable = (i for i in loads if self._is_worth(saved[i] - saved[idlest], loads[i], loads[idlest]))
        chosen = min(affordable, key=lambda index: (-saved[index], by_load(index)), default=idlest)

        engine = self._engines[chosen]
        engine.last_turn = next(self._turns)
        engine.blocks.touch((key, 1) for key in reversed(keys))
        engine.media.touch(media.items())
        engine.adapters.touch([(request.adapter_key, 1)] if request.adapter else [])
        return chosen

    def _is_worth(self, saved_tokens: int, load: int, least_load: int) -> bool:
        """Returns whether saving these tokens is worth joining `load` sequences in place of `least_load`."""
        if saved_tokens <= 0 or load >= self._max_num_seqs > least_load:
            return False  # In the second case, the request would queue while another engine has a free slot.
        max_lead = max(MIN_LEAD, max(self._max_num_seqs, least_load) // 4)
        return load - least_load <= min(MIN_LEAD + saved_tokens // TOKENS_PER_LEAD, max_lead)

    def _saved_by_prefix(self, keys: list[int], length: int, engines: Iterable[int]) -> dict[int, int]:
        """Returns how many tokens of prefill each engine's prefix cache saves.

        A common prefix counts as one token, because an engine that computes it once serves many later
        requests from it. At its full length, a system prompt would draw every new chat to one engine.
        """
        hits = {index: self._engines[index].cached_blocks(keys) for index in engines}
        longest = max(hits.values())
        branches = self._count_branch(keys[longest - 1], length) if longest else 0
        if branches < COMMON_BRANCHES:
            return {index: blocks * self._block_size for index, blocks in hits.items()}
        holders = {index for index, blocks in hits.items() if blocks == longest}
        needs_copy = branches >= BRANCHES_PER_COPY * len(holders)
        return {index: int(index in holders and not needs_copy) for index in hits}

    def _count_branch(self, key: int, length: int) -> int:
        """Records that a prompt's longest hit ends at the block `key`, and returns the branches there.

        A prompt that is longer than all the earlier ones is no branch, since it may be one chat's next turn.
        """
        branches, longest = self._branches.pop(key, (0, 0))
        branches += length <= longest
        self._branches[key] = branches, max(length, longest)
        if len(self._branches) > MAX_KEYS:
            self._branches.popitem(last=False)
        return branches

    def _block_keys(self, request: Request) -> list[int]:
        """Returns a chained hash for each full block of the prompt, which covers its scope, tokens and media.

        Python's own hash is enough here, since a collision can only send a request to a worse engine.
        """
        size, tokens = self._block_size, request.token_ids
        media: defaultdict[int, bytes] = defaultdict(bytes)
        for span in request.spans:
            media[span.start // size] += span.media.key
        key, keys = hash(request.cache_scope), []
        for block in range(len(tokens) // size):
            key = hash((key, tokens[block * size : (block + 1) * size], media.get(block)))
            keys.append(key)
        return keys
