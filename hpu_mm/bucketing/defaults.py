"""This module builds the default bucket plan, which applies when the user gives no buckets.

Along each axis, the estimated time of a step grows by a constant factor from one bucket to the next, so
padding wastes about the same fraction of time at any size. Every step reads all the weights whatever its
size, so small steps need few buckets, and doubling a limit adds only a few.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Method, Phase, Shape
from hpu_mm.bucketing.encoder_calls import encoder_shapes
from hpu_mm.bucketing.shapes import copy_shape
from hpu_mm.sampling_params import MAX_LISTED_TOKENS, MAX_LOGPROBS
from hpu_mm.spec import CacheKind
from hpu_mm.utils.numbers import cdiv

# Each of these amounts of work takes as long as one read of the weights, according to the cost model for
# Llama 8B and 11B on a Gaudi 2.
_ROWS_PER_READ = 176  # This counts rows of a decode step, or tokens of a prefill step.
_CACHED_TOKENS_PER_READ = 114_000  # This counts tokens that a decode step reads from the KV cache.
_TILES_PER_READ = 290  # This counts tiles that a decode step cross-attends to.
# A prefill token's attention to this many keys takes as long as its pass through the linear layers.
_KEYS_PER_TOKEN = 26_600

# A step's time grows by these factors from one bucket to the next. They are smallest for the commonest steps.
_WHOLE_PROMPTS = 1.2  # This applies to prefill steps without cached context.
_CHUNKS_WITH_CONTEXT = 1.6  # This applies to prefill steps with cached context.
_FULL_CHUNKS = 1.2  # This applies to the context of the largest chunks, of which a long prompt consists.
_DECODE_GROWTH = 1.05  # This applies to decode rows, and to blocks up to `_USUAL_ROW_TOKENS` a row.
# This is added to `_DECODE_GROWTH` once for each sequence in `max_num_seqs`.
_DECODE_GROWTH_PER_SLOT = 0.0006
_USUAL_TILES = 1.2  # This applies to the tiles of a cross-attention decode step.
_RARE_BLOCKS = 1.22  # This applies to decode blocks beyond `_USUAL_ROW_TOKENS` for each row.
_USUAL_ROW_TOKENS = 2048  # Most sequences are assumed to be at most this many tokens long.

# A verify step has at most this many tokens. Beyond that, arithmetic bounds the step, and drafts rarely pay.
_MAX_VERIFY_TOKENS = 256
# This many rows can verify together, however many drafts each has. Drafts pay best in batches up to this
# size, so the verify buckets of larger batches lie further apart, in proportion to their rows.
_FINE_VERIFY_ROWS = 8
# Verify buckets lie this many times as far apart for unusually long rows, and for rows with several images.
_LONG_ROWS_WIDTH = 5
_MANY_IMAGES_WIDTH = 2
_VERIFY_SHARE = 0.5  # A verify phase has at most this many buckets for each bucket of its decode phase.

_MIN_CHUNK_TOKENS = 128
_MIN_CONTEXT_TOKENS = 1024
_MIN_POOLED_CONTEXT_TOKENS = 256  # A pooling step's context is often only one instruction or query.
_MIN_DECODE_TOKENS = 1024
# From this prompt length on, a single prompt gets a separate bucket, whose causal attention skips half of the
# scores.
_MIN_CAUSAL_TOKENS = 1536
# Each prompt of a bucket costs a recurrent model the reads and writes of its states, which show in steps of
# up to this many tokens. A single prompt gets separate buckets for those.
_MAX_STATE_BOUND_TOKENS = 512
_TOKEN_ALIGNMENT = 32
# One call copies this many blocks of self-attention, or of cross-attention, whose blocks are far larger.
_COPIED_BLOCKS = (2, 16)
_COPIED_TILES = (2, 8)
_FEW_EDITS = 32  # The cheaper sampler buckets hold this many biased tokens for each row.
_MANY_SAMPLED_ROWS = 32  # From this batch size on, the common sampler buckets double and do not quadruple.
_SCORED_AT_ONCE = 32  # Some sampler bucket computes prompt logprobs for at least this many tokens per call.


def default_buckets(bounds: StepBounds) -> BucketPlan:
    """Returns the default bucket plan, which covers every step that the bounds allow."""
    shapes = {Phase.PREFILL: _prefill(bounds), Phase.COPY: _copy(bounds)}
    shapes |= {phase: iter(encoder_shapes(tower)) for phase, tower in bounds.towers.items()}
    if bounds.cross_tiles_per_sequence:
        shapes[Phase.CROSS_PREFILL] = _cross_prefill(bounds)
    ordered = {phase: sorted(listed) for phase, listed in shapes.items()}
    # Prompts are packed, so their number costs little: prefill buckets are ordered by tokens and context.
    ordered[Phase.PREFILL].sort(key=itemgetter(1, 2))
    if bounds.limits.is_pooling:  # The pooler's padding rows cost almost nothing, so one bucket is enough.
        return BucketPlan(ordered | {Phase.POOLER: [(bounds.limits.max_num_prefill_seqs,)]})
    ordered[Phase.DECODE] = sorted(_decode(bounds))
    if bounds.cross_tiles_per_sequence:
        ordered[Phase.CROSS_DECODE] = sorted(_cross_decode(bounds))
    plan = BucketPlan(ordered | {Phase.SAMPLER: list(_sampler(bounds))})
    plan.shapes |= verify_buckets(bounds, plan.shapes)
    return plan


def verify_buckets(bounds: StepBounds, shapes: Mapping[Phase, Sequence[Shape]]) -> dict[Phase, list[Shape]]:
    """Returns the verify phases' shapes that go with a plan's decode `shapes`, or nothing without drafts.

    Each phase gets up to half as many buckets as its decode phase has, and at least one. They hold every
    step of up to `max_verify_rows` rows.
    """
    if not (rows := max_verify_rows(bounds)):
        return {}
    size = bounds.limits.block_size
    verify = {
        Phase.VERIFY: _verify(
            bounds,
            len(shapes[Phase.DECODE]),
            sorted({min(2, rows), *ladder(_FINE_VERIFY_ROWS, rows)}),
            _Reads(
                _CACHED_TOKENS_PER_READ / size,
                cdiv(_USUAL_ROW_TOKENS + bounds.query_len - 1, size),
                bounds.max_verify_blocks,
                _LONG_ROWS_WIDTH,
            ),
        )
    }
    if cross_buckets := len(shapes[Phase.CROSS_DECODE]):
        # Few layers cross-attend, so padding rows cost little, and the batch sizes are far apart.
        tiles = _Reads(_TILES_PER_READ, bounds.item_tiles, bounds.max_cross_decode_tiles, _MANY_IMAGES_WIDTH)
        verify[Phase.CROSS_VERIFY] = _verify(bounds, cross_buckets, ladder(_FINE_VERIFY_ROWS, rows, 8), tiles)
    return verify


def max_verify_rows(bounds: StepBounds) -> int:
    """Returns the most rows of a verify step, or 0 if the engine makes no drafts."""
    limits = bounds.limits
    if not limits.num_speculative_tokens:
        return 0
    return min(limits.max_num_seqs, max(_FINE_VERIFY_ROWS, _MAX_VERIFY_TOKENS // bounds.query_len))


def ladder(low: int, high: int, ratio: int = 2) -> list[int]:
    """Returns the geometric series from `low` with the given ratio, ending with `high` itself."""
    rungs = []
    while low < high:
        rungs.append(low)
        low *= ratio
    return [*rungs, high]


def _timed_ladder(
    low: int, high: int, fixed: float, growth: float, unit: int = 1, max_ratio: int = 2
) -> list[int]:
    """Returns sizes from `low` to `high` such that a step's time grows by `growth` from each to the next.

    A step's time is modelled as proportional to `fixed` plus its size. Sizes are rounded up to `unit`. No
    size exceeds `max_ratio` times the previous one, because other models' times differ from this estimate.
    """
    rungs = []
    while low < high:
        rungs.append(low)
        low = min(max_ratio * low, unit * math.ceil((growth * (fixed + low) - fixed) / unit))
    # The last size is dropped if it is less than half an interval below `high`.
    if len(rungs) > 1 and 2 * high < 3 * rungs[-1] - rungs[-2]:
        rungs.pop()
    return [*rungs, high]


def _prefill(bounds: StepBounds) -> Iterator[Shape]:
    """Yields the default prefill shapes: finely spaced without cached context, and coarsely with it."""
    limits = bounds.limits
    batch = limits.max_num_prefill_seqs
    span = (_MIN_CHUNK_TOKENS, limits.max_num_batched_tokens, _ROWS_PER_READ)
    state_bound = _MAX_STATE_BOUND_TOKENS if bounds.has_states else 0
    for tokens in _timed_ladder(*span, _WHOLE_PROMPTS, _TOKEN_ALIGNMENT):
        yield batch, tokens, 0
        if tokens <= limits.max_model_len and not state_bound < tokens < _MIN_CAUSAL_TOKENS:
            yield 1, tokens, 0
    # Packed prompts attend under one dense mask, whose cost grows with their total context. So all the
    # prompts of a step together get only as much context as one prompt can have.
    coarse = _timed_ladder(*span, _CHUNKS_WITH_CONTEXT, _MIN_CHUNK_TOKENS)
    least = cdiv(_MIN_POOLED_CONTEXT_TOKENS if limits.is_pooling else _MIN_CONTEXT_TOKENS, limits.block_size)
    for tokens in coarse:
        is_full = tokens == limits.max_num_batched_tokens
        fixed = (1 + _ROWS_PER_READ / tokens) * _KEYS_PER_TOKEN / limits.block_size
        growth = _FULL_CHUNKS if is_full else _CHUNKS_WITH_CONTEXT
        # A long prompt's context grows by whole chunks, so its buckets are multiples of a chunk.
        unit = cdiv(tokens, limits.block_size) if is_full else 1
        contexts = _timed_ladder(least, bounds.context_blocks, fixed, growth, unit, max_ratio=4)
        for smaller, context in zip([0, *contexts], filter(None, contexts), strict=False):
            longest = bounds.longest_chunk(smaller + 1)
            yield batch, min(tokens, longest + (batch - 1) * limits.max_model_len), context
            # A bucket reads a window for each of its prompts, so a long prompt gets buckets for one.
            if tokens <= state_bound or (
                is_full
                and CacheKind.WINDOW in bounds.windows
                and context > bounds.blocks_read(CacheKind.WINDOW)
            ):
                yield 1, min(tokens, longest), context


def _decode(bounds: StepBounds) -> Iterator[Shape]:
    """Yields the default decode shapes, with block counts that are finely spaced for usual lengths."""
    size = bounds.limits.block_size
    slots = bounds.limits.max_num_seqs
    growth = _DECODE_GROWTH + _DECODE_GROWTH_PER_SLOT * slots
    batches = _timed_ladder(1, slots, _ROWS_PER_READ, growth, unit=4, max_ratio=4)
    for smaller, batch in zip([0, *batches], batches, strict=False):
        fixed = (1 + batch / _ROWS_PER_READ) * _CACHED_TOKENS_PER_READ / size
        most = bounds.max_decode_blocks(batch)
        usual = min(most, batch * cdiv(_USUAL_ROW_TOKENS, size))
        least = max(cdiv(_MIN_DECODE_TOKENS, size), 2 * batch)
        rungs = _timed_ladder(least, usual, fixed, growth) + _timed_ladder(
            usual, most, fixed, _RARE_BLOCKS, max_ratio=4
        )
        # Every row reads at least one block. A bucket with no more blocks than the next smaller batch has
        # rows would never be used, because that smaller batch holds all its steps.
        yield from ((batch, blocks) for blocks in rungs if blocks > smaller or batch == batches[-1])


class _Reads(NamedTuple):
    """`_Reads` describes the second axis of a verify phase, which counts blocks or tiles."""

    per_read: float  # Reading this many takes as long as one read of the weights.
    usual: int  # Most rows read at most this many.
    most: Callable[[int], int]  # A batch of the given size reads at most this many.
    rare_width: float  # Beyond the usual size, the buckets lie this many times as far apart.


def _verify(bounds: StepBounds, decode_buckets: int, batches: Sequence[int], reads: _Reads) -> list[Shape]:
    """Returns a verify phase's shapes, fastest first, spaced as finely as its share of buckets allows.

    Each batch size has buckets for rows of usual length. Longer rows take the buckets of a larger batch.
    """
    # Each span has a batch size, the range of its blocks, and how many times wider its spacing is.
    spans = []
    for batch in batches:
        most = reads.most(batch)
        usual = min(most, batch * reads.usual)
        width = max(1, batch / _FINE_VERIFY_ROWS)
        spans.append((batch, 0, usual, width))
        if batch == batches[-1]:
            spans.append((batch, usual, most, max(width, reads.rare_width)))
        elif batch == _FINE_VERIFY_ROWS:  # A few very long rows would pay too much for a batch that large.
            spans.append((batch, min(most, 4 * usual), most, reads.rare_width))
    spans = [span for span in spans if span[1] < span[2]]

    # The next bucket always goes to the span whose buckets lie the furthest apart in time.
    count = max(1, int(_VERIFY_SHARE * decode_buckets))
    ratios = [(reads.per_read + high) / (reads.per_read + low) for _, low, high, _ in spans]
    parts = [1] * len(spans)
    for _ in range(count - len(spans)):
        parts[max(range(len(spans)), key=lambda i: math.log(ratios[i]) / (parts[i] * spans[i][3]))] += 1
    shapes: set[Shape] = set()
    for (batch, _, high, _), ratio, total in zip(spans, ratios, parts, strict=True):
        for part in range(total):
            size = (reads.per_read + high) / ratio ** (part / total) - reads.per_read
            shapes.add((batch, min(high, batch * math.ceil(size / batch))))  # Like rows then fill a bucket.
    row_time = bounds.query_len / _ROWS_PER_READ
    return sorted(shapes, key=lambda shape: (shape[0] * row_time + shape[1] / reads.per_read, shape))[-count:]


def _cross_prefill(bounds: StepBounds) -> Iterator[Shape]:
    for tokens in ladder(_MIN_CHUNK_TOKENS, bounds.limits.max_num_batched_tokens):
        yield from ((tokens, tiles) for tiles in ladder(bounds.item_tiles, bounds.cross_tiles_per_sequence))


def _cross_decode(bounds: StepBounds) -> Iterator[Shape]:
    """Yields the default cross-attention decode shapes.

    Reading the tiles dominates the time of this phase, so the tiles are spaced more finely than the rows.
    """
    batches = ladder(2, bounds.limits.max_num_seqs, ratio=4)
    for smaller, batch in zip([0, *batches], batches, strict=False):
        most = bounds.max_cross_decode_tiles(batch)
        rungs = _timed_ladder(max(4, batch), most, _TILES_PER_READ, _USUAL_TILES)
        yield from ((batch, tiles) for tiles in rungs if tiles > smaller or batch == batches[-1])


def _copy(bounds: StepBounds) -> Iterator[Shape]:
    """Yields the shapes that copy blocks. Any number of blocks can be copied by repeating them."""
    for cache in filter(bounds.has_copies, CacheKind):
        counts = _COPIED_TILES if cache is CacheKind.MEDIA else _COPIED_BLOCKS
        yield from (copy_shape(cache, count).shape for count in counts)


def _sampler(bounds: StepBounds) -> Iterator[Shape]:
    """Yields the default sampler shapes, from the cheapest set of features to one that has them all.

    A padding row costs only its passes over the logits, which are small beside the LM head at first. So rare
    sets have few batch sizes, and the sizes are close only for large batches of the common sets that draw.
    """
    limits = bounds.limits
    logprobs = 1 + min(MAX_LOGPROBS, bounds.vocab_size)
    all_edits = min(bounds.vocab_size, MAX_LISTED_TOKENS)
    few_edits = min(_FEW_EDITS, all_edits)
    coarse = ladder(2, limits.max_num_seqs, ratio=4)
    if (verified := max_verify_rows(bounds) * bounds.query_len) > limits.max_num_seqs:
        coarse += ladder(4 * limits.max_num_seqs, verified, ratio=4)  # A verify step samples at every draft.
    common = sorted({*coarse, *ladder(_MANY_SAMPLED_ROWS, limits.max_num_seqs)})
    rare = coarse[1:] or coarse
    # Whisper's graph for cross-attention weights is warmed up with the last set, at that set's batch sizes.
    if bounds.masks_every_row:
        common = rare = coarse
    # Each entry has the batch sizes, and then the method, logprobs, edits and masked of one set of features.
    sets = [
        (coarse, Method.GREEDY, 0, 0, 0),
        (rare, Method.GREEDY, 0, few_edits, 0),
        *[(coarse, Method.GREEDY, 1, 0, 1)] * bounds.masks_every_row,
        (rare, Method.GREEDY, 0, few_edits, 1),
        (rare, Method.GREEDY, logprobs, few_edits, 0),
        (common, Method.RANDOM, 0, 0, 0),
        *[(coarse, Method.RANDOM, 1, 0, 1)] * bounds.masks_every_row,
        (common, Method.SMALL_K, 0, 0, 0),
        (rare, Method.SMALL_K, 0, few_edits, 0),
        (common, Method.TOP_P, 0, 0, 0),
        (rare, Method.TOP_K, 0, 0, 0),
        (common, Method.TOP_P_AND_SMALL_K, 0, few_edits, 0),
        (rare, Method.TOP_P_AND_SMALL_K, 0, few_edits, 1),
        (rare, Method.TOP_P_AND_SMALL_K, logprobs, few_edits, 0),
        (rare, Method.TOP_K, logprobs, all_edits, 1),
    ]
    for batches, method, *features in sets:
        yield from ((batch, int(method), *features) for batch in batches)
    # Prompt logprobs are computed a slice of a chunk at a time, which may need more rows than `max_num_seqs`.
    scored = min(_SCORED_AT_ONCE, bounds.longest_chunk(0))
    if scored > coarse[-1]:
        yield scored, int(Method.GREEDY), logprobs, 0, 0
