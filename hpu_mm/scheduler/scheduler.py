"""The scheduler implements continuous batching with chunked prefill, prefix caching and preemption.

A step is either prefill or decode, and the two kinds alternate while both have work. Every step is cut to fit
a bucket, so the device never meets a shape that was not warmed up.

Scheduling is asynchronous. `schedule` plans a step and counts it as computed at once, with a placeholder for
each token that the step will sample. The next step can therefore be planned while this one runs. `update`
later replaces the placeholders with the sampled tokens.

`admission.py` starts and preempts the sequences, and `fitting.py` says how much of a step fits a bucket.

A pooling model's sequences end with their prefill, and `update_pooled` takes the place of `update`.
"""

from collections import abc
from itertools import islice
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Phase
from hpu_mm.scheduler.admission import Admission
from hpu_mm.scheduler.drafts import accept_drafts
from hpu_mm.scheduler.encoder_work import EncoderScheduler
from hpu_mm.scheduler.rows import decode_row, prefill_row
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.spec import CacheKind
from hpu_mm.step import NO_TOKEN, EncodeWork, Row, SampledToken, SamplingRow, StepOutput, StepPlan

# While other sequences decode, a step computes prompt logprobs for at most this many tokens. Each such token
# takes a row of the sampler, so a longer chunk would stall the decoding sequences.
_MAX_SCORED_TOKENS = 512
_UNUSED_ROW = SamplingRow()

AddDrafts = abc.Callable[[StepPlan], StepPlan]  # Such a function may turn a decode step into a verify step.


class Scheduler(Admission):
    """The scheduler plans each step, admitting sequences as it goes, and applies its sampled tokens."""

    def __init__(
        self,
        bounds: StepBounds,
        buckets: BucketPlan,
        prefix_caching: bool,
        runner_bounds: StepBounds | None = None,
    ) -> None:
        """If `bounds` are narrower than the runner's, `runner_bounds` keeps the encoder's calls the same."""
        super().__init__(bounds, buckets, prefix_caching)
        self._encoder = EncoderScheduler(runner_bounds or bounds, buckets)
        self._max_scored_tokens = max(_MAX_SCORED_TOKENS, self._block_size, bounds.whole_item_tokens)

    def clear(self) -> None:
        super().clear()
        self._decode_is_due = False

    def schedule(self, add_drafts: AddDrafts | None = None) -> StepPlan | None:
        """Plans the next step and counts it as computed.

        Returns None if nothing can run until a result in flight or a late token mask arrives. Pass
        `add_drafts` only if no step is in flight, and `update` a verify step before scheduling the next.
        """
        step = self._schedule_decode() if self._decode_is_due else None
        step = step or self._schedule_prefill() or self._schedule_decode()
        self._decode_is_due = not (step and step.is_decode)
        # The caches always have room for one request of the maximum length, so only a pending token, token
        # mask or vector can keep every sequence from running.
        assert step or any(
            s.num_placeholders or s.awaits_token_mask or s.awaits_vector for s in self._unfinished.values()
        )
        if step and step.is_decode and add_drafts:
            step = add_drafts(step)
        return step and self._advance(step)

    def sampling_rows(self, step: StepPlan) -> list[SamplingRow]:
        """Returns the sampling parameters for each row of the step that samples a token.

        Call this after the previous step's `update`, because penalties and token masks depend on every
        earlier token. A sequence that has left, or whose mask is late, gets a dummy row. A verify step also
        gets a row for the token after each draft.
        """
        if step.has_drafts:
            # A row's sequence is no longer running if `_advance` has requeued it to be recomputed.
            verified = (self._unfinished[row.sequence_id] for row in step.rows)
            return [row for sequence in verified for row in sequence.sampling.next_rows(sequence.drafts)]
        sequences = [self._unfinished.get(step.rows[index].sequence_id) for index in step.sampled_rows]
        return [s.sampling.next_row() if s and not s.awaits_token_mask else _UNUSED_ROW for s in sequences]

    def update(self, step: StepPlan, output: StepOutput) -> list[tuple[Sequence, abc.Sequence[SampledToken]]]:
        """Fills in the tokens that the step sampled, and returns each sequence with its new tokens.

        Those are any accepted drafts, and then one more token, which replaces the placeholder that `schedule`
        appended. Sequences that have finished or failed get their `finish_reason` and are removed. A token is
        dropped if its sequence has already left, or if its token mask was late, in which case a later step
        samples it again.
        """
        updated = []
        for index, tokens in zip(step.sampled_rows, step.kept_tokens(output.tokens), strict=True):
            sequence = self._unfinished.get(step.rows[index].sequence_id)
            if sequence is None:  # The sequence ended or was aborted after this step was scheduled.
                continue
            token_ids = [token.token_id for token in tokens]
            if token_ids[-1] == NO_TOKEN:
                sequence.finish_reason = "error"
                self.remove(sequence)
                updated.append((sequence, tokens))
                continue
            if sequence.drafts.token_ids:
                accept_drafts(sequence, self.caches, len(tokens) - 1)
            position = sequence.num_known_tokens
            sequence.num_placeholders -= 1
            if not sequence.num_placeholders:
                sequence.pending_token_index = 0
            # The token was sampled without its mask, so it is discarded and a later step repeats the row.
            if sequence.awaits_token_mask:
                sequence.token_ids.pop()
                sequence.num_computed_tokens = min(sequence.num_computed_tokens, position - 1)
                continue

            sequence.token_ids[position] = token_ids[-1]
            updated.append((sequence, tokens))
            if (position + 1) % self._block_size == 0 and sequence.id in self.running:
                self.caches.commit(sequence)  # The token completes a block, which can now be hashed.
            # No draft is a stop token or reaches the length limit, so only the last token can end a sequence.
            if token_ids[-1] in sequence.request.stop_ids:
                sequence.finish_reason = "stop"
            elif position + 1 == sequence.max_length:
                sequence.finish_reason = "length"
            if sequence.finish_reason:
                self.remove(sequence)
            else:
                sequence.sampling.accept_tokens(token_ids)
        self.stats.generated_tokens += sum(len(tokens) for _, tokens in updated)
        return updated

    def update_pooled(
        self, step: StepPlan, output: StepOutput
    ) -> list[tuple[Sequence, NDArray[np.float32] | None]]:
        """Removes the sequences that the step pooled, and returns each with its vector or with None."""
        ended = []
        for index, vector in zip(step.sampled_rows, output.pooled, strict=True):
            if sequence := self._unfinished.get(step.rows[index].sequence_id):
                sequence.finish_reason = "error" if vector is None else "stop"
                self.remove(sequence)
                ended.append((sequence, vector))
        return ended

    def fail_media(self, step: StepPlan, key: bytes) -> list[Sequence]:
        """Removes and returns the admitted sequences that read a media item on which the encoder failed.

        `step` is the step that was just scheduled, and `key` is the item's content hash. The item is evicted
        and the whole prefix cache is reset, because the step's KV blocks may hold wrong values.
        """
        in_step = {row.sequence_id for row in step.rows}
        if self.bounds.shares_within_step:  # A sequence without a row may have hit the step's blocks.
            in_step |= self.running.keys()
        readers = []
        for sequence in self._unfinished.values():
            # `_advance` has already dropped the spans that end in this step from `active_spans`.
            spans = sequence.request.spans if sequence.id in in_step else sequence.active_spans
            if any(span.media.key == key for span in spans):
                readers.append(sequence)
        for sequence in readers:
            self.remove(sequence)
        self.encoder_cache.discard(key)
        # The step's KV blocks entered the prefix cache when it was scheduled, and may hold wrong values.
        self.caches.reset_prefix_cache()
        return readers

    def _schedule_prefill(self) -> StepPlan | None:
        """Plans a prefill step, which first continues unfinished prompts and then admits new ones.

        The step has no rows if the first prompt's media needs more encoding than one step allows. Returns
        None if there is nothing to prefill or encode.
        """
        prefilling = [s for s in self.running.values() if not (s.is_decoding or s.awaits_vector)]
        rows: list[Row] = []
        encode: list[EncodeWork] = []
        token_budget = self._limits.max_num_batched_tokens
        while token_budget and len(rows) < self._limits.max_num_prefill_seqs:
            if len(rows) == len(prefilling):
                if (admitted := self._admit_next(prefilling)) is None:
                    break
                prefilling.append(admitted)
            sequence = prefilling[len(rows)]
            others_decode = len(prefilling) < len(self.running)
            if sequence.scores_prompt and others_decode:
                token_budget = min(token_budget, self._max_scored_tokens)
            num_tokens = self._fitter.chunk_length(sequence, token_budget)
            row = prefill_row(sequence, num_tokens, self.caches, self.bounds.media_block_size)
            if not num_tokens or not self._fitter.has_buckets([*rows, row]):
                break
            if not self._encoder.schedule(sequence, self.encoder_cache, encode):
                break
            rows.append(row)
            token_budget -= num_tokens
            if self.bounds.shares_within_step:
                self.caches.kv.cache_prefix(sequence, row.start + num_tokens)
        if self._snapshots and rows:
            next_up = list(islice(self.waiting, self._limits.max_num_prefill_seqs))
            rows = self._snapshots.added_to(rows, next_up)
        return StepPlan(is_decode=False, rows=rows, encode=encode) if rows or encode else None

    def _schedule_decode(self) -> StepPlan | None:
        """Plans a decode step for the running sequences that are ready, or returns None if none is.

        A sequence whose last KV block is full gets a new one, which may preempt it or other sequences. If no
        bucket holds all the rows' blocks, the sequences that ran most recently sit this step out.
        """
        ready = [
            sequence
            for sequence in self.running.values()
            if sequence.is_decoding
            and not sequence.awaits_token_mask
            and len(sequence.token_ids) < sequence.max_length
        ]
        for sequence in ready:
            if sequence.num_computed_tokens % self._block_size == 0:
                self._append_block(sequence)
        # Some sequences may have been preempted.
        ready = [sequence for sequence in ready if sequence.is_decoding]

        # The gather lists a shared block once for each row, so the rows together can list more blocks than
        # any bucket holds. The rows that ran longest ago then go first.
        ready.sort(key=attrgetter("last_step"))
        block_budget = self._fitter.block_budget(Phase.DECODE, len(ready))
        tile_budget = self._fitter.block_budget(Phase.CROSS_DECODE, len(ready))
        rows = []
        for sequence in ready:
            row = decode_row(sequence, self.caches)
            block_budget -= row.start // self._block_size + 1
            block_budget += self.bounds.first_visible_block(CacheKind.KV, row.start)
            for view in row.cross if self._fitter.has_cross_phases else ():
                tile_budget -= len(view.blocks)
            if block_budget < 0 or tile_budget < 0:
                break
            rows.append(row)
        return StepPlan(is_decode=True, rows=rows) if rows else None

    def _append_block(self, sequence: Sequence) -> None:
        """Gives a sequence one more block in each cache where its last is full.

        If a cache has no free block, this preempts other sequences or the sequence itself.
        """
        for manager in self.caches.paged.values():
            while sequence.is_decoding and manager.is_full(sequence):
                if manager.pool.num_free:
                    manager.append_block(sequence)
                else:
                    self.preempt(self.waiting.victim_for_decode(self.running.values()))

    def _advance(self, step: StepPlan) -> StepPlan:
        """Counts the step as computed, and returns it with its sampled rows, adapters and block copies.

        Full KV blocks enter the prefix cache, and blocks that no later token reads are freed. Each row that
        reaches the end of its sequence gets a placeholder for the token that it will sample. A sequence whose
        position encoding changes at that length is requeued, to be recomputed. Drafts do not count yet.
        """
        stats = self.stats
        stats.steps += 1
        stats.encoded_items += sum(map(self.encoder_cache.record, step.encode))
        if not step.is_decode:
            stats.peak_prefill_seqs = max(stats.peak_prefill_seqs, len(step.rows))
            stats.prefill_tokens += sum(len(row.token_ids) for row in step.rows)
            stats.snapshots += sum(len(row.state.snapshots) for row in step.rows)

        block_copies = self.caches.take_copies()
        sampled_rows = []
        for index, row in enumerate(step.rows):
            sequence = self.running[row.sequence_id]
            computed = row.start + (1 if step.is_decode else len(row.token_ids))
            sequence.num_computed_tokens = computed
            sequence.last_step = stats.steps
            self.caches.commit(sequence)
            if computed < len(sequence.token_ids):
                continue

            sampled_rows.append(index)
            if self._limits.is_pooling:
                sequence.awaits_vector = True
                # The device runs steps in order, so the next step may already use the sequence's blocks. A
                # sequence with snapshots keeps running, so that they can still be dropped if it fails.
                if not self._snapshots:
                    self._stop_running(sequence)
                continue
            sequence.token_ids.append(0)
            sequence.num_placeholders += 1
            sequence.pending_token_index = len(sampled_rows)  # The index starts at 1; 0 means a known token.
            sequence.is_decoding = True
            sequence.scores_prompt = False
            positions = sequence.request.positions
            if positions and positions.version(computed + 1) != positions.version(computed):
                # Every cached key of the sequence is stale, as when LongRoPE switches to its long factors.
                self._requeue(sequence)
        loads = self.adapter_slots.take_loads()
        return step._replace(sampled_rows=sampled_rows, load_adapters=loads, block_copies=block_copies)
