"""The true size of a step on each phase's axes. The scheduler and the runner both measure with this."""

from collections.abc import Sequence
from typing import Any

from hpu_mm.bucketing.buckets import Bucket, Method, Phase
from hpu_mm.step import Row, SamplingRow
from hpu_mm.utils.numbers import cdiv


def self_attention_shape(rows: Sequence[Row], is_decode: bool, block_size: int) -> Bucket:
    if is_decode:  # the new token is written to its block first, and read from there
        return Bucket(Phase.DECODE, (len(rows), sum([row.start // block_size + 1 for row in rows])))
    tokens = sum(len(row.token_ids) for row in rows)
    return Bucket(Phase.PREFILL, (len(rows), tokens, sum(cdiv(row.start, block_size) for row in rows)))


def cross_attention_shape(rows: Sequence[Row], is_decode: bool) -> Bucket | None:
    """None if no token of the step attends to media."""
    with_media = [row for row in rows if row.cross]
    if not with_media:
        return None
    tokens = len(with_media) if is_decode else sum(len(row.token_ids) - row.cross_start for row in with_media)
    blocks = sum([len(view.blocks) for row in with_media for view in row.cross])
    return Bucket(Phase.CROSS_DECODE if is_decode else Phase.CROSS_PREFILL, (tokens, blocks))


def sampler_shape(rows: Sequence[SamplingRow], vocab_size: int) -> Bucket:
    columns: Any = SamplingRow._make(zip(*rows, strict=True))  # each field has all the rows' values
    method = Method.GREEDY
    if any(columns.temperature):
        method = (
            Method.TOP_K if any(columns.top_k) else Method.TOP_P if min(columns.top_p) < 1 else Method.RANDOM
        )
    # The sampled token counts as one, so that `logprobs=0` differs from None.
    logprobs = max(0 if count is None else 1 + min(count, vocab_size) for count in set(columns.logprobs))
    # Any bucket with edits applies penalties.
    edits = max((len(bias.token_ids) for bias in columns.bias if bias), default=int(any(columns.slot)))
    return Bucket(Phase.SAMPLER, (len(rows), int(method), logprobs, edits, int(any(columns.mask))))
