"""This module works out the largest steps that the scheduler may ask for, which a bucket plan must cover."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hpu_mm.bucketing.buckets import DECODE_PHASES, Bucket, BucketPlan, Phase
from hpu_mm.config import Limits
from hpu_mm.media import EncoderSpec, MediaPiece
from hpu_mm.spec import CacheKind
from hpu_mm.utils.numbers import cdiv


class TowerBounds(NamedTuple):
    """`TowerBounds` limits the calls of one tower of the encoder."""

    spec: EncoderSpec
    piece_tiles: int  # The tower's largest piece has this many tiles.
    item_tiles: int  # The tower's largest item has this many tiles.


@dataclass(frozen=True)
class StepBounds:
    """`StepBounds` limits a step's size, by the engine's limits, the model's spec and the caches' sizes."""

    limits: Limits
    vocab_size: int
    kv_blocks: int  # The KV cache has this many blocks.
    media_blocks: int = 0  # The encoder cache has this many blocks.
    piece_tiles: int = 0  # The largest media piece has this many tiles.
    item_tiles: int = 0  # The largest media item has this many tiles.
    # One sequence cross-attends to at most this many tiles, or 0 in a model without cross-attention phases.
    cross_tiles_per_sequence: int = 0
    media_block_size: int = 0  # One encoder cache block has this many slots.
    attends_to_media: bool = False  # The model reads media by cross-attention, not as spliced-in embeddings.
    # The model has a logits processor, which runs only in sampler buckets with token masks. Nearly every step
    # then needs such a bucket, so the default plan adds cheaper ones.
    masks_every_row: bool = False
    # An image or a video frame with bidirectional attention has at most this many tokens, or 0 if the model
    # has none. Neither a prefill chunk nor a prefix cache hit may end inside one.
    whole_item_tokens: int = 0
    window_blocks: int = 0  # The window cache has this many blocks.
    # This says how many of a sequence's latest tokens each self-attention cache keeps, or None for all.
    windows: Mapping[CacheKind, int | None] = field(default_factory=lambda: {CacheKind.KV: None})
    # Decode attention reads the start of each cache as it lies, and does not gather its blocks first.
    decodes_in_place: bool = False
    encoder: EncoderSpec = field(default_factory=EncoderSpec)  # This says which pieces may share a call.
    # If an audio tower is loaded beside a vision tower, `encoder` and the tile counts describe the latter.
    audio_tower: TowerBounds | None = None
    has_states: bool = False  # The model has recurrent layers.
    state_blocks: int = 0  # The state cache has this many blocks, for running sequences and for snapshots.
    resumes_prefill: bool = False  # A sequence may return from decode to prefill, as a draft model's does.
    max_cached_tokens: int | None = None  # Past this many idle tokens, a cache evicts before it grows.

    @property
    def towers(self) -> dict[Phase, TowerBounds]:
        """Returns the bounds of each loaded tower, by the phase that runs it."""
        if not self.piece_tiles:
            return {}
        first = {Phase.ENCODER: TowerBounds(self.encoder, self.piece_tiles, self.item_tiles)}
        return first | ({Phase.AUDIO_ENCODER: self.audio_tower} if self.audio_tower else {})

    def max_idle_blocks(self, block_size: int) -> float:
        """Returns how many idle blocks of this size a cache keeps while it still has empty ones."""
        return self.max_cached_tokens / block_size if self.max_cached_tokens and block_size else math.inf

    def phase_of(self, piece: MediaPiece) -> Phase:
        """Returns the phase that encodes the piece."""
        return Phase.AUDIO_ENCODER if piece.is_audio and self.audio_tower else Phase.ENCODER

    def cache_size(self, cache: CacheKind) -> int:
        """Returns the number of blocks that the cache has, without its null block."""
        return (self.kv_blocks, self.media_blocks, self.window_blocks, self.state_blocks)[cache]

    def is_private(self, cache: CacheKind) -> bool:
        """Returns whether running sequences get copies of this cache's blocks instead of sharing them.

        In-place decode pairs each block with one query. A sequence with a sliding window must own its blocks,
        so that freeing an old one always makes room for the next.
        """
        if cache is CacheKind.MEDIA:
            return self.decodes_in_place and self.attends_to_media
        return cache in self.windows and (self.decodes_in_place or bool(self.windows[cache]))

    def has_copies(self, cache: CacheKind) -> bool:
        """Returns whether a step may copy this cache's blocks.

        Besides the hits in a private cache, a hit on a snapshot copies the block in which its prefix ends.
        """
        return self.is_private(cache) or (self.has_states and cache in self.windows)

    @property
    def shares_within_step(self) -> bool:
        """Returns whether a prefill row may read the KV blocks that an earlier row of its own step writes.

        Every layer writes a step's keys and values before it reads any context, so that is safe unless a hit
        needs a copy, which runs before the step. Only a pooling model's hits never do.
        """
        return self.limits.is_pooling and not any(map(self.has_copies, self.windows))

    def first_visible_block(self, cache: CacheKind, position: int) -> int:
        """Returns the index, in a sequence's block table, of the first block that a token attends to."""
        window = self.windows[cache]
        return max(0, position + 1 - window) // self.limits.block_size if window else 0

    def blocks_read(self, cache: CacheKind) -> int:
        """Returns the most blocks of a self-attention cache that one token attends to."""
        return self._blocks_spanned(cache, 1)

    @property
    def query_len(self) -> int:
        """Returns the most tokens of one row of a verify step: its last token and its drafts."""
        return 1 + self.limits.num_speculative_tokens

    def blocks_held(self, cache: CacheKind) -> int:
        """Returns the most blocks of a self-attention cache that one sequence holds at any time.

        With a sliding window, that is the window before a prefill chunk together with the chunk.
        """
        return self._blocks_spanned(cache, self.limits.max_num_batched_tokens + 1)

    def _blocks_spanned(self, cache: CacheKind, tokens: int) -> int:
        """Returns the most blocks that `tokens` consecutive tokens and the window before them can touch."""
        size = self.limits.block_size
        whole = cdiv(self.limits.max_model_len, size)
        window = self.windows[cache]
        return min(whole, cdiv(window + tokens - 2, size) + 1) if window else whole

    @property
    def blocks_per_sequence(self) -> int:
        """Returns the most KV blocks that one row of a decode step reads."""
        return self.blocks_read(CacheKind.KV)

    @property
    def context_blocks(self) -> int:
        """Returns the largest number of cached KV blocks that a prefill chunk can attend to."""
        return min(cdiv(self._last_chunk_start, self.limits.block_size), self.blocks_per_sequence)

    def window_blocks_in(self, bucket: Bucket) -> int:
        """Returns how many blocks of the window cache a prefill, decode or verify bucket reads.

        The number follows from the bucket's rows, so the window cache adds no axis to the buckets.
        """
        if CacheKind.WINDOW not in self.windows:
            return 0
        tokens = self.query_len if bucket.phase is Phase.VERIFY else 1
        blocks = min(bucket.shape[-1], bucket.shape[0] * self._blocks_spanned(CacheKind.WINDOW, tokens))
        return min(blocks, self.window_blocks) if bucket.phase in DECODE_PHASES else blocks

    @property
    def _last_chunk_start(self) -> int:
        """Returns the last position at which a chunk can start."""
        last_token = self.limits.max_prompt_len - 1
        return last_token - last_token % self.chunk_alignment

    @property
    def chunk_alignment(self) -> int:
        """Returns the number of tokens to which the start of a prefill chunk is aligned.

        Chunks start on block boundaries, unless the token budget is smaller than a block, a chunk must hold
        whole media items, or prefill may resume from a snapshot or from decode. Then a chunk can start at any
        token.
        """
        limits = self.limits
        resumes = self.has_states or self.resumes_prefill
        if self.whole_item_tokens or resumes or limits.max_num_batched_tokens < limits.block_size:
            return 1
        return limits.block_size

    def longest_chunk(self, context_blocks: int) -> int:
        """Returns the most tokens that one prompt's chunk can have after `context_blocks` cached blocks."""
        start = (
            max(0, (context_blocks - 1) * self.limits.block_size + self.chunk_alignment)
            if context_blocks
            else 0
        )
        return min(self.limits.max_num_batched_tokens, self.limits.max_prompt_len - start)

    def max_decode_blocks(self, batch: int) -> int:
        """Returns the most KV blocks that a decode bucket of `batch` rows has to hold."""
        return min(self.kv_blocks, batch * self.blocks_per_sequence)

    def max_verify_blocks(self, batch: int) -> int:
        """Returns the most KV blocks that a verify bucket of `batch` rows has to hold."""
        return min(self.kv_blocks, batch * self._blocks_spanned(CacheKind.KV, self.query_len))

    def max_cross_decode_tiles(self, batch: int) -> int:
        """Returns the most tiles that a cross-attention decode bucket of `batch` rows has to hold."""
        return min(self.media_blocks, batch * self.cross_tiles_per_sequence)

    def extreme_steps(self) -> Iterator[Bucket]:
        """Yields the step sizes that every bucket plan must hold.

        The scheduler can cut any larger step down to one of these, so a plan that holds them never stalls.
        """
        batch = self.limits.max_num_seqs
        decodes = not self.limits.is_pooling
        for context in range(self.context_blocks + 1):
            yield Bucket(Phase.PREFILL, (1, self.longest_chunk(context), context))
        if decodes:
            yield Bucket(Phase.DECODE, (batch, self.max_decode_blocks(batch)))
        for phase, tower in self.towers.items():
            yield Bucket(phase, (tower.piece_tiles,))
        if self.cross_tiles_per_sequence:
            yield Bucket(Phase.CROSS_PREFILL, (self.longest_chunk(0), self.cross_tiles_per_sequence))
        if self.cross_tiles_per_sequence and decodes:
            yield Bucket(Phase.CROSS_DECODE, (batch, self.max_cross_decode_tiles(batch)))

    def uncovered_step(self, buckets: BucketPlan) -> Bucket | None:
        """Returns the first of the `extreme_steps` that no bucket holds, or None if the plan covers all."""
        return next((step for step in self.extreme_steps() if buckets.find(*step) is None), None)
