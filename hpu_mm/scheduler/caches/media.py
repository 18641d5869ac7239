"""The media manager holds each running sequence's media in the encoder cache while its tokens read them.

Sequences share an item's blocks in prefill. In-place decode pairs each block with one query, so only one
sequence decodes from the item's own blocks, and every other reader decodes from a copy.
"""

from dataclasses import dataclass, field

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.request import MediaSpan
from hpu_mm.scheduler.caches.encoder_cache import EncoderCache
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.spec import CacheKind
from hpu_mm.step import BlockCopy, CrossView


@dataclass
class _Reader:
    """A reader records which blocks one sequence's decode steps cross-attend to."""

    claims: set[bytes] = field(default_factory=set)  # The sequence decodes from these items' own blocks.
    # For every other item, this has the blocks of the sequence's copy, by the start of the item's span.
    copies: dict[int, tuple[int, ...]] = field(default_factory=dict)
    views: list[CrossView] | None = None  # The views are built for the first decode step.


class MediaManager:
    """This `CacheManager` allocates the blocks of the encoder cache, and keeps `Sequence.active_spans`."""

    def __init__(self, bounds: StepBounds) -> None:
        self.cache = EncoderCache(bounds.media_blocks, bounds.max_idle_blocks(bounds.media_block_size))
        self._is_private = bounds.is_private(CacheKind.MEDIA)
        self._readers: dict[int, _Reader] = {}  # The keys are the ids of the running sequences.
        self._claimed: set[bytes] = set()  # This is the union of the readers' claims.
        self._copies: list[BlockCopy] = []

    def longest_hit(self, sequence: Sequence, max_tokens: int) -> int:
        """Returns `max_tokens`, because any item that the cache lacks can be encoded again."""
        return max_tokens

    def can_allocate(self, sequence: Sequence, hit: int) -> bool:
        spans = self._spans_after(sequence, hit)
        _, copied = self._claims_and_copies(sequence, spans)
        return self.cache.can_hold([s.media for s in spans], sum(s.media.num_blocks for s in copied))

    def allocate(self, sequence: Sequence, hit: int) -> None:
        sequence.active_spans = spans = self._spans_after(sequence, hit)
        claims, copied = self._claims_and_copies(sequence, spans)
        self._claimed |= claims
        self.cache.hold([span.media for span in spans])
        copies = {span.start: self.cache.allocate(span.media.num_blocks) for span in copied}
        self._readers[sequence.id] = _Reader(claims, copies)

    def num_missing(self, sequence: Sequence, hit: int) -> int:
        """Returns how many of the sequence's items must be encoded after a hit of `hit` tokens."""
        return len({s.media.key for s in self._spans_after(sequence, hit) if s.media not in self.cache})

    def decode_views(self, sequence: Sequence) -> list[CrossView]:
        """Returns the blocks that a decode row cross-attends to. The first call schedules their copies."""
        reader = self._readers[sequence.id]
        if reader.views is None:
            reader.views = []
            for span in sequence.active_spans:
                blocks = self.cache.blocks(span.media)
                if copy := reader.copies.get(span.start):
                    self._copies += (BlockCopy(CacheKind.MEDIA, *x) for x in zip(blocks, copy, strict=True))
                reader.views.append(CrossView(copy or blocks, 0, 1))
        return reader.views

    def commit(self, sequence: Sequence) -> None:
        spans = sequence.active_spans
        while spans and spans[0].end <= sequence.num_computed_tokens:
            self.cache.release(spans.pop(0).media)
            self._readers[sequence.id].views = None

    def free(self, sequence: Sequence) -> None:
        reader = self._readers.pop(sequence.id)
        self._claimed -= reader.claims
        for blocks in reader.copies.values():
            self.cache.free(blocks)
        for span in sequence.active_spans:
            self.cache.release(span.media)
        sequence.active_spans = []

    def take_copies(self) -> list[BlockCopy]:
        copies, self._copies = self._copies, []
        return copies

    def _spans_after(self, sequence: Sequence, hit: int) -> list[MediaSpan]:
        return [span for span in sequence.request.spans if span.end > hit]

    def _claims_and_copies(
        self, sequence: Sequence, spans: list[MediaSpan]
    ) -> tuple[set[bytes], list[MediaSpan]]:
        """Returns the items whose own blocks the sequence can decode from, and the spans that need a copy."""
        claims: set[bytes] = set()
        copied = []
        for span in spans if self._is_private else ():
            if span.end <= len(sequence.token_ids):  # No decode step reads this item.
                continue
            if span.media.key in self._claimed or span.media.key in claims:
                copied.append(span)
            else:
                claims.add(span.media.key)
        return claims, copied
