"""The default plan. Each axis is geometric in a step's time, so padding costs about the same share anywhere.

A step reads the weights whatever its size, so small sizes are few, and doubling a limit adds only a few.
"""

import math
from collections.abc import Iterator
from operator import itemgetter

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Method, Phase, Shape
from hpu_mm.sampling_params import MAX_LISTED_TOKENS, MAX_LOGPROBS
from hpu_mm.utils.numbers import cdiv

# What takes as long as that read, by the estimate for Llama 8B and 11B on a Gaudi 2.
_ROWS_PER_READ = 176  # of a decode step, or tokens of a prompt
_CACHED_TOKENS_PER_READ = 114_000
_TILES_PER_READ = 290

# By how much a step's time grows from one bucket to the next: least where most steps are.
_WHOLE_PROMPTS = 1.2
_CHUNKS_WITH_CONTEXT = 1.6
_DECODE_GROWTH = 1.05  # of rows, and of up to the usual blocks a row; and more for each slot
_DECODE_GROWTH_PER_SLOT = 0.0006
_USUAL_TILES = 1.4
_RARE_BLOCKS = 1.6
_USUAL_ROW_TOKENS = 2048

_MIN_CHUNK_TOKENS = 128
_MIN_CONTEXT_TOKENS = 1024
_MIN_DECODE_TOKENS = 1024
_MIN_CAUSAL_TOKENS = 1536  # from here on, skipping half of the scores is worth a bucket
_TOKEN_ALIGNMENT = 32
_FEW_EDITS = 32
_SCORED_AT_ONCE = 32


def default_buckets(bounds: StepBounds) -> BucketPlan:
    shapes = {Phase.PREFILL: _prefill(bounds), Phase.DECODE: _decode(bounds), Phase.SAMPLER: _sampler(bounds)}
    if bounds.piece_tiles:
        shapes[Phase.ENCODER] = (
            (n,)
            for n in {
                *ladder(1, bounds.piece_tiles),
                *ladder(3 if bounds.piece_tiles <= 4 else 12, bounds.piece_tiles),
            }
        )
    if bounds.cross_tiles_per_sequence:
        shapes[Phase.CROSS_PREFILL] = _cross_prefill(bounds)
        shapes[Phase.CROSS_DECODE] = _cross_decode(bounds)
    ordered = {phase: sorted(listed) for phase, listed in shapes.items()}
    ordered[Phase.PREFILL].sort(key=itemgetter(1, 2))  # the number of prompts costs nothing
    return BucketPlan(ordered)


def ladder(low: int, high: int, ratio: int = 2) -> list[int]:
    """`low`, its multiples by `ratio`, and `high`."""
    rungs = []
    while low < high:
        rungs.append(low)
        low *= ratio
    return [*rungs, high]


def _timed_ladder(
    low: int, high: int, fixed: float, growth: float, unit: int = 1, max_ratio: int = 2
) -> list[int]:
    """For steps whose time is as `fixed` plus their size. Other models' times differ, hence `max_ratio`."""
    rungs = []
    while low < high:
        rungs.append(low)
        low = min(max_ratio * low, unit * math.ceil((growth * (fixed + low) - fixed) / unit))
    if len(rungs) > 1 and 2 * high < 3 * rungs[-1] - rungs[-2]:  # under half a step from the top
        rungs.pop()
    return [*rungs, high]


def _prefill(bounds: StepBounds) -> Iterator[Shape]:
    limits = bounds.limits
    batch = limits.max_num_prefill_seqs
    span = (_MIN_CHUNK_TOKENS, limits.max_num_batched_tokens, _ROWS_PER_READ)
    for tokens in _timed_ladder(*span, _WHOLE_PROMPTS, _TOKEN_ALIGNMENT):
        yield batch, tokens, 0
        if _MIN_CAUSAL_TOKENS <= tokens <= limits.max_model_len:
            yield 1, tokens, 0
    # Prompts packed together attend under one dense mask, so together they get one prompt's context.
    coarse = _timed_ladder(*span, _CHUNKS_WITH_CONTEXT, _MIN_CHUNK_TOKENS)
    min_blocks = 1
    for context in ladder(cdiv(_MIN_CONTEXT_TOKENS, limits.block_size), bounds.context_blocks, ratio=4):
        longest = bounds.longest_chunk(min_blocks) + (batch - 1) * limits.max_model_len
        if context:
            yield from ((batch, min(tokens, longest), context) for tokens in coarse)
        min_blocks = context + 1


def _decode(bounds: StepBounds) -> Iterator[Shape]:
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
        # Every row reads a block, so a bucket with no more blocks than the smaller batch has rows is idle.
        yield from ((batch, blocks) for blocks in rungs if blocks > smaller or batch == batches[-1])


def _cross_prefill(bounds: StepBounds) -> Iterator[Shape]:
    for tokens in ladder(_MIN_CHUNK_TOKENS, bounds.limits.max_num_batched_tokens):
        yield from ((tokens, tiles) for tiles in ladder(bounds.item_tiles, bounds.cross_tiles_per_sequence))


def _cross_decode(bounds: StepBounds) -> Iterator[Shape]:
    """Reading the tiles is what costs here, so they get the finer axis."""
    batches = ladder(2, bounds.limits.max_num_seqs, ratio=4)
    for smaller, batch in zip([0, *batches], batches, strict=False):
        most = bounds.max_cross_decode_tiles(batch)
        rungs = _timed_ladder(max(4, batch), most, _TILES_PER_READ, _USUAL_TILES)
        yield from ((batch, tiles) for tiles in rungs if tiles > smaller or batch == batches[-1])


def _sampler(bounds: StepBounds) -> Iterator[Shape]:
    limits = bounds.limits
    logprobs = 1 + min(MAX_LOGPROBS, bounds.vocab_size)
    all_edits = min(bounds.vocab_size, MAX_LISTED_TOKENS)
    few_edits = min(_FEW_EDITS, all_edits)
    for batch in ladder(2, limits.max_num_seqs, ratio=4):
        yield from ((batch, int(method), 0, 0, 0) for method in Method)
        for method in (Method.GREEDY, Method.TOP_K):
            yield batch, int(method), 0, few_edits, 0
            yield batch, int(method), 0, few_edits, 1
            yield batch, int(method), logprobs, few_edits, 0
        if bounds.masks_every_row:
            yield from ((batch, int(method), 1, 0, 1) for method in (Method.GREEDY, Method.RANDOM))
        yield batch, int(Method.TOP_K), logprobs, all_edits, 1
    scored = min(_SCORED_AT_ONCE, bounds.longest_chunk(0))  # prompt logprobs, a slice of the chunk at a time
    if scored > limits.max_num_seqs:
        yield scored, int(Method.GREEDY), logprobs, 0, 0
