"""These functions measure a step's unpadded size on the axes of each phase.

The scheduler and the runner both measure with them, so the two always agree on which bucket a step takes.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import MAX_SMALL_K, Bucket, BucketPlan, Method, Phase
from hpu_mm.spec import TOKEN_CACHES, CacheKind
from hpu_mm.step import NULL_BLOCK, Row, SamplingRow, StepPlan
from hpu_mm.utils.numbers import cdiv

# The next two numbers estimate the time of a cross-attention prefill call, in units of one token's pass
# through the linear layers. They come from the cost model for Llama 3.2 11B Vision on a Gaudi 2.
_TOKENS_PER_CALL = 176  # Each call reads the layers' weights, which takes as long as this many tokens.
_TOKENS_PER_TILE = 0.06  # A token's attention to one tile takes this long.


def self_attention_shape(rows: Sequence[Row], is_decode: bool, bounds: StepBounds) -> Bucket:
    """Returns the size of the rows in the prefill phase, or in the decode phase if `is_decode`."""
    size = bounds.limits.block_size
    # A decode row writes its token to the cache first, so that token's block counts too.
    blocks = sum([row.start // size + 1 if is_decode else cdiv(row.start, size) for row in rows])
    blocks -= _blocks_before_windows(rows, bounds)
    if is_decode:
        return Bucket(Phase.DECODE, (len(rows), blocks))
    if bounds.shares_within_step:
        blocks -= sum(shared_context_blocks(rows, size))
    return Bucket(Phase.PREFILL, (len(rows), sum(len(row.token_ids) for row in rows), blocks))


def shared_context_blocks(rows: Sequence[Row], block_size: int) -> list[int]:
    """Returns, for each prefill row, how many leading blocks of its context the row before it also reads.

    One entry of the block table serves such a block for a whole run of rows, such as a query's documents.
    """
    counts = [0]
    for before, row in pairwise(rows):
        most = min(before.start, row.start) // block_size
        pairs = zip(before.block_table[:most], row.block_table, strict=False)
        # The rows of a dummy step have only null blocks, which stand for distinct ones.
        counts.append(next((i for i, (a, b) in enumerate(pairs) if a != b or a == NULL_BLOCK), most))
    return counts


def _blocks_before_windows(rows: Sequence[Row], bounds: StepBounds) -> int:
    """Returns how many of the rows' KV blocks have left a sliding window, and so are not read."""
    if not bounds.windows[CacheKind.KV]:
        return 0
    return sum([bounds.first_visible_block(CacheKind.KV, row.start) for row in rows])


def cross_attention_shape(rows: Sequence[Row], is_decode: bool) -> Bucket | None:
    """Returns the size of the rows in the cross-attention phase, or None if no token attends to media."""
    with_media = [row for row in rows if row.cross]
    if not with_media:
        return None
    tokens = len(with_media) if is_decode else sum(len(row.token_ids) - row.cross_start for row in with_media)
    blocks = sum([len(view.blocks) for row in with_media for view in row.cross])
    return Bucket(Phase.CROSS_DECODE if is_decode else Phase.CROSS_PREFILL, (tokens, blocks))


def cross_attention_calls(
    rows: Sequence[Row], is_decode: bool, buckets: BucketPlan
) -> dict[int | None, Bucket]:
    """Returns the size of each call of the cross-attention layers, by the index of the row that it serves.

    The key None stands for one call that serves all rows. In such a call every prefill token is multiplied
    with every prompt's tiles, so long prompts are cheaper with a call each, although each reads the weights.
    """
    if (together := cross_attention_shape(rows, is_decode)) is None:
        return {}
    sizes = () if is_decode else (cross_attention_shape([row], is_decode) for row in rows)
    apart: dict[int | None, Bucket] = {index: size for index, size in enumerate(sizes) if size}

    def time(size: Bucket) -> float:
        tokens, tiles = buckets.find(*size) or size.shape
        return _TOKENS_PER_CALL + tokens * (1 + tiles * _TOKENS_PER_TILE)

    return apart if len(apart) > 1 and sum(map(time, apart.values())) < time(together) else {None: together}


def verify_shapes(rows: Sequence[Row], bounds: StepBounds) -> list[Bucket]:
    """Returns the size of a verify step's rows in the verify phase, and then in any cross-attention phase.

    A row counts each of its blocks once, however many drafts read it.
    """
    size = bounds.limits.block_size
    blocks = sum([cdiv(row.start + len(row.token_ids), size) for row in rows])
    blocks -= _blocks_before_windows(rows, bounds)
    shapes = [Bucket(Phase.VERIFY, (len(rows), blocks))]
    if bounds.cross_tiles_per_sequence and (cross := cross_attention_shape(rows, is_decode=True)):
        shapes.append(cross._replace(phase=Phase.CROSS_VERIFY))
    return shapes


def has_buckets(step: StepPlan, bounds: StepBounds, buckets: BucketPlan) -> bool:
    """Returns whether the plan holds a verify step. If it does not, the rows must decode without drafts.

    The sampler's buckets hold the tokens of every verify bucket, so they need no check.
    """
    return all(buckets.find(*shape) for shape in verify_shapes(step.rows, bounds))


def copy_shape(cache: CacheKind, blocks: int) -> Bucket:
    """Returns the size of a call that copies this many blocks within one cache."""
    return Bucket(Phase.COPY, tuple(blocks * (kind is cache) for kind in TOKEN_CACHES))


def sampler_shape(rows: Sequence[SamplingRow], vocab_size: int) -> Bucket:
    """Returns the size of the rows in the sampler phase: their number, and the features that any needs.

    The features are the rows' method, the most logprobs, the most biased tokens ("edits"), and whether
    any row has a token mask or arguments for the family's logits processor, which share their buckets.
    """
    # This transposes the rows, so that each field holds a tuple of all the rows' values.
    columns: Any = SamplingRow._make(zip(*rows, strict=True))
    method = _method(columns.top_k, columns.top_p) if any(columns.temperature) else Method.GREEDY
    # The sampled token's logprob counts as one, so that `logprobs=0` differs from None.
    logprobs = max(0 if count is None else 1 + min(count, vocab_size) for count in set(columns.logprobs))
    # Every bucket with edits also applies penalties, so a row with only penalties asks for one edit.
    edits = max((len(bias.token_ids) for bias in columns.bias if bias), default=int(any(columns.slot)))
    masked = any(columns.mask) or any(columns.logits_processor_args)
    return Bucket(Phase.SAMPLER, (len(rows), int(method), logprobs, edits, int(masked)))


def _method(top_ks: Sequence[int], top_ps: Sequence[float]) -> Method:
    """Returns the cheapest method that draws random tokens for rows with these settings."""
    if max(top_ks) > MAX_SMALL_K:
        return Method.TOP_K
    if any(top_p < 1 and not top_k for top_k, top_p in zip(top_ks, top_ps, strict=True)):
        return Method.TOP_P_AND_SMALL_K if any(top_ks) else Method.TOP_P
    return Method.SMALL_K if any(top_ks) else Method.RANDOM
