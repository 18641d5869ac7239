"""This module builds and runs dummy steps for the profile run and warm-up.

A dummy step reads and writes only the null blocks, so it needs no allocated cache and corrupts none.
"""

from functools import partial

import numpy as np

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Method, Phase
from hpu_mm.bucketing.defaults import max_verify_rows
from hpu_mm.request import Adapter, TokenMask
from hpu_mm.runner.head.drafter import METHODS
from hpu_mm.runner.runner import Runner
from hpu_mm.spec import TOKEN_CACHES, CacheKind, ModelSpec
from hpu_mm.step import (
    MAX_ROW_SNAPSHOTS,
    NULL_BLOCK,
    BlockCopy,
    CrossView,
    History,
    LogitBias,
    Row,
    RowState,
    SamplingRow,
    Snapshot,
    StepPlan,
)
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.dummy_media import DummyMedia


def serve_step(runner: Runner, size: Bucket, step: StepPlan) -> None:
    """Runs a dummy step as serving would, and waits for the device to finish.

    `size` is the size that the step was built for. Only if its phase is the sampler does the step also
    sample, with the method, logprobs, logit bias and token masks that `size` names.
    """
    if size.phase is Phase.SAMPLER:
        runner.forward(step._replace(sampled_rows=range(len(step.rows))))
        row = _costliest_row(size, runner.spec.vocab_size)
        others = sum(len(x.token_ids) for x in step.rows) - 1
        runner.sample([row._replace(history=History((), ()) if row.bias else None), *[row] * others])
        runner.collect()
    elif size.phase is Phase.POOLER:
        runner.forward(step)
        runner.pool()
        runner.collect()
    else:
        if runner.head_drafter and size.phase is Phase.VERIFY:
            runner.head_drafter.dummy_run(size, step, [Method.GREEDY] * (runner.bounds.query_len - 1))
        runner.forward(step)
        if step.has_drafts:
            runner.commit([len(row.token_ids) for row in step.rows])
    runner.backend.synchronize()


def dummy_run(runner: Runner, bucket: Bucket, step: StepPlan) -> None:
    """Runs only the bucket's phase of a dummy step, padded to exactly that bucket, and waits for it."""
    with runner.graphs.pinned(bucket):
        serve_step(runner, bucket, step)


def full_dummy_run(runner: Runner, bucket: Bucket, step: StepPlan) -> None:
    """Runs every graph of a bucket: those of `dummy_run`, and a draft head's with each sampling method."""
    if runner.head_drafter and bucket.phase is Phase.VERIFY:
        runner.head_drafter.dummy_run(bucket, step, METHODS)
    dummy_run(runner, bucket, step)


class DummySteps:
    """`DummySteps` builds a step of any size in any phase, within the engine's limits."""

    def __init__(self, spec: ModelSpec, bounds: StepBounds, buckets: BucketPlan | None = None) -> None:
        """`buckets` is needed for steps that are smaller than the bucket to which they will be padded."""
        self._spec = spec
        self._buckets = buckets
        self._bounds = bounds
        self._limits = bounds.limits

    def filling(self, bucket: Bucket) -> StepPlan:
        """Returns a step that fills the bucket as far as the limits allow, and keeps other phases small."""
        builders = {
            Phase.ENCODER: partial(self._encoder, Phase.ENCODER),
            Phase.AUDIO_ENCODER: partial(self._encoder, Phase.AUDIO_ENCODER),
            Phase.PREFILL: self._prefill,
            Phase.DECODE: self._decode,
            Phase.VERIFY: self._verify,
            Phase.CROSS_PREFILL: self._cross_prefill,
            Phase.CROSS_DECODE: self._cross_decode,
            Phase.CROSS_VERIFY: self._cross_verify,
            Phase.SAMPLER: self._sampler,
            Phase.POOLER: self._pooler,
            Phase.COPY: self._copy,
        }
        return builders[bucket.phase](*bucket.shape)  # type: ignore[operator]

    def _encoder(self, phase: Phase, tiles: int) -> StepPlan:
        return StepPlan(False, [], DummyMedia(self._spec, self._bounds, phase, self._buckets).filling(tiles))

    def _prefill(self, batch: int, tokens: int, context_blocks: int) -> StepPlan:
        rows = []
        for index, (count, blocks) in enumerate(
            zip(_shares(tokens, batch), _shares(context_blocks, batch), strict=True)
        ):
            count = min(count, self._limits.max_prompt_len)
            start = min(blocks * self._limits.block_size, self._limits.max_prompt_len - count)
            state = RowState(snapshots=[Snapshot(count, NULL_BLOCK)] * MAX_ROW_SNAPSHOTS)
            rows.append(self._row(index, count, start)._replace(state=state))
        return StepPlan(False, rows)

    def loading_an_adapter(self) -> StepPlan:
        """Returns a step that only loads an empty LoRA adapter, or does nothing if LoRA is not enabled.

        The step overwrites slot 1, so it may run only before the scheduler has put an adapter there.
        """
        return StepPlan(False, [], load_adapters=[(1, Adapter(b"", {}))] if self._limits.max_loras else [])

    def _decode(self, batch: int, blocks: int) -> StepPlan:
        size = self._limits.block_size
        longest = self._limits.max_model_len - 1
        bounds = self._bounds
        rows = min(batch, blocks)
        if 0 < bounds.window_blocks < blocks:  # The window cache must hold every row's window.
            rows = min(rows, bounds.window_blocks // bounds.blocks_read(CacheKind.WINDOW))
        lengths = [min(share * size, longest) for share in _shares(blocks, rows)]
        return StepPlan(True, [self._row(index, 1, length - 1) for index, length in enumerate(lengths)])

    def one_row(self, tokens: int) -> StepPlan:
        """Returns a decode step of one row without context, which verifies drafts if `tokens` is above 1."""
        query_len = self._bounds.query_len if tokens > 1 else 1
        return StepPlan(True, [self._row(0, tokens, 0)], query_len=query_len)

    def _verify(self, batch: int, blocks: int) -> StepPlan:
        """Returns a verify step that reads the same blocks as the decode step of this size.

        Each row starts earlier to make room for its drafts, as far as no window then reaches another block.
        """
        bounds = self._bounds
        rows = []
        for row in self._decode(batch, blocks).rows:
            end = row.start + 1
            start = next(
                start
                for start in range(max(0, end - bounds.query_len), end)
                if all(
                    bounds.first_visible_block(cache, start) == bounds.first_visible_block(cache, row.start)
                    for cache in bounds.windows
                )
            )
            cross = [view._replace(end=end - start) for view in row.cross]
            rows.append(row._replace(token_ids=[0] * (end - start), start=start, cross=cross))
        return StepPlan(True, rows, query_len=bounds.query_len)

    def _cross_verify(self, batch: int, tiles: int) -> StepPlan:
        step = self._short_verify(min(batch, tiles) * self._short_query_len)
        return step._replace(rows=list(map(_with_media, step.rows, _shares(tiles, len(step.rows)))))

    def _cross_prefill(self, tokens: int, tiles: int) -> StepPlan:
        count = min(tokens, self._bounds.longest_chunk(0))
        return StepPlan(False, [_with_media(self._row(0, count, 0), tiles)])

    def _cross_decode(self, batch: int, tiles: int) -> StepPlan:
        rows = self._short_rows(min(batch, tiles))
        return StepPlan(True, list(map(_with_media, rows, _shares(tiles, len(rows)))))

    def _sampler(self, batch: int, *features: int) -> StepPlan:
        """Returns a step with up to `batch` tokens to sample. Only drafts make those outnumber the rows."""
        if batch <= self._limits.max_num_seqs or self._bounds.query_len == 1:
            return StepPlan(True, self._short_rows(batch))
        return self._short_verify(batch)

    def _pooler(self, batch: int) -> StepPlan:
        """Returns a step that pools one row `batch` times, as a user's prefill buckets may hold no more."""
        return StepPlan(False, [self._row(0, 1, 0)], sampled_rows=[0] * batch)

    def _copy(self, *counts: int) -> StepPlan:
        copies = [
            BlockCopy(cache, NULL_BLOCK, NULL_BLOCK) for cache in TOKEN_CACHES for _ in range(counts[cache])
        ]
        return StepPlan(False, [], block_copies=copies)

    def _short_rows(self, max_rows: int) -> list[Row]:
        """Returns up to `max_rows` decode rows without context, as many as the limits allow."""
        count = min(max_rows, self._limits.max_num_seqs, *map(self._bounds.cache_size, self._bounds.windows))
        return [self._row(index, 1, 0) for index in range(count)]

    @property
    def _short_query_len(self) -> int:
        """Returns the most tokens of a verify row that has no context and only one block."""
        return min(self._bounds.query_len, self._limits.block_size, self._limits.max_model_len - 1)

    def _short_verify(self, max_tokens: int) -> StepPlan:
        """Returns a verify step of up to `max_tokens` tokens without context, as many as the limits allow."""
        count = self._short_query_len
        batch = len(self._short_rows(min(cdiv(max_tokens, count), max_verify_rows(self._bounds))))
        counts = _shares(min(max_tokens, batch * count), batch)
        rows = [self._row(index, tokens, 0) for index, tokens in enumerate(counts)]
        return StepPlan(True, rows, query_len=self._bounds.query_len)

    def _row(self, index: int, count: int, start: int) -> Row:
        """Returns a row of `count` tokens that follow `start` cached tokens, all in the null block."""
        table = [NULL_BLOCK] * cdiv(start + count, self._limits.block_size)
        row = Row(index, [0] * count, start, table, window_table=table)
        return _with_media(row, 1) if self._spec.fuses_cross_attention else row


def _costliest_row(bucket: Bucket, vocab_size: int) -> SamplingRow:
    """Returns a sampling row that uses every feature of the sampler bucket to its full size."""
    _, method, logprobs, edits, masked = bucket.shape
    return SamplingRow(
        temperature=float(method >= Method.RANDOM),
        top_k=vocab_size - 1 if method == Method.TOP_K else int(method == Method.SMALL_K),
        top_p=0.99 if method >= Method.TOP_P else 1.0,
        bias=LogitBias(range(edits), [0.0] * edits) if edits else None,
        logprobs=logprobs - 1 if logprobs else None,
        mask=TokenMask.of(np.ones(vocab_size, bool)) if masked else None,
        # One bucket of each batch size has logprobs, edits and masks together. Its graph for the
        # cross-attention weights serves the other buckets too.
        returns_cross_attention=bool(logprobs and edits and masked),
    )


def _with_media(row: Row, tiles: int) -> Row:
    """Returns the row with all its tokens cross-attending to `tiles` null blocks."""
    return row._replace(cross=[CrossView([NULL_BLOCK] * tiles, 0, len(row.token_ids))])


def _shares(total: int, parts: int) -> list[int]:
    """Splits `total` into `parts` integers that differ by at most one."""
    return [(total + index) // parts for index in range(parts)]
