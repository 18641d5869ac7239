"""These functions measure a step's unpadded size on the axes of each phase.

The scheduler and the runner both measure with them, so the two always agree on which bucket a step takes.
"""

from collections.abc import Sequence
from typing import Any

from hpu_mm.bucketing.buckets import Bucket, Method, Phase
from hpu_mm.step import Row, SamplingRow
from hpu_mm.utils.numbers import cdiv


def self_attention_shape(rows: Sequence[Row], is_decode: bool, block_size: int) -> Bucket:
    """Returns the size of the rows in the prefill phase, or in the decode phase if `is_decode`."""
    if is_decode:  # A decode row writes its token to the cache first, so that token's block counts too.
        return Bucket(Phase.DECODE, (len(rows), sum([row.start // block_size + 1 for row in rows])))
    tokens = sum(len(row.token_ids) for row in rows)
    return Bucket(Phase.PREFILL, (len(rows), tokens, sum(cdiv(row.start, block_size) for row in rows)))


def cross_attention_shape(rows: Sequence[Row], is_decode: bool) -> Bucket | None:
    """Returns the size of the rows in the cross-attention phase, or None if no token attends to media."""
    with_media = [row for row in rows if row.cross]
    if not with_media:
        return None
    tokens = len(with_media) if is_decode else sum(len(row.token_ids) - row.cross_start for row in with_media)
    blocks = sum([len(view.blocks) for row in with_media for view in row.cross])
    return Bucket(Phase.CROSS_DECODE if is_decode else Phase.CROSS_PREFILL, (tokens, blocks))


def sampler_shape(rows: Sequence[SamplingRow], vocab_size: int) -> Bucket:
    """Returns the size of the rows in the sampler phase: their number, and the features that any needs.

    The features are the costliest method, the most logprobs, the most biased tokens ("edits"), and whether
    any row has a token mask or arguments for the family's logits processor, which share their buckets.
    """
    # This transposes the rows, so that each field holds a tuple of all the rows' values.
    columns: Any = SamplingRow._make(zip(*rows, strict=True))
    method = Method.GREEDY
    if any(columns.temperature):
        method = (
            Method.TOP_K if any(columns.top_k) else Method.TOP_P if min(columns.top_p) < 1 else Method.RANDOM
        )
    # The sampled token's logprob counts as one, so that `logprobs=0` differs from None.
    logprobs = max(0 if count is None else 1 + min(count, vocab_size) for count in set(columns.logprobs))
    # Every bucket with edits also applies penalties, so a row with only penalties asks for one edit.
    edits = max((len(bias.token_ids) for bias in columns.bias if bias), default=int(any(columns.slot)))
    masked = any(columns.mask) or any(columns.logits_processor_args)
    return Bucket(Phase.SAMPLER, (len(rows), int(method), logprobs, edits, int(masked)))
