"""The scheduler implements continuous batching with chunked prefill, prefix caching and preemption.

A step is either prefill or decode, and the two kinds alternate while both have work. Every step is cut to fit
a bucket, so the device never meets a shape that was not warmed up.

Scheduling is asynchronous. `schedule` plans a step and counts it as computed at once, with a placeholder for
each token that the step will sample. The next step can therefore be planned while this one runs. `update`
later replaces the placeholders with the sampled tokens.

A sequence is admitted with all the cache blocks that its prefill needs, so only decoding can run out of
blocks. When it does, a sequence is preempted and later recomputed. `policy.py` chooses which sequence is
admitted next and which is preempted, and `caches/` has a manager for each kind of cache.

A pooling model's sequences end with their prefill, and `update_pooled` takes the place of `update`.
"""

from collections import abc
from itertools import islice
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Phase
from hpu_mm.bucketing.shapes import cross_attention_shape, self_attention_shape
from hpu_mm.scheduler.caches.adapter_slots import AdapterSlots
from hpu_mm.scheduler.caches.coordinator import CacheCoordinator
from hpu_mm.scheduler.drafts import accept_drafts
from hpu_mm.scheduler.encoder_work import EncoderScheduler
from hpu_mm.scheduler.policy import QueuePolicy
from hpu_mm.scheduler.rows import decode_row, prefill_row
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.scheduler.snapshots import SnapshotScheduler
from hpu_mm.scheduler.stats import SchedulerStats
from hpu_mm.spec import CacheKind
from hpu_mm.step import NO_TOKEN, EncodeWork, Row, SampledToken, SamplingRow, StepOutput, StepPlan

# While other sequences decode, a step computes prompt logprobs for at most this many tokens. Each such token
# takes a row of the sampler, so a longer chunk would stall the decoding sequences.
_MAX_SCORED_TOKENS = 512
_UNUSED_ROW = SamplingRow()

AddDrafts = abc.Callable[[StepPlan], StepPlan]  # Such a function may turn a decode step into a verify step.


class Scheduler:
    """The scheduler admits waiting sequences, plans each step, and applies the step's sampled tokens."""

    def __init__(
        self,
        bounds: StepBounds,
        buckets: BucketPlan,
        prefix_caching: bool,
        runner_bounds: StepBounds | None = None,
    ) -> None:
        """If `bounds` are narrower than the runner's, `runner_bounds` keeps the encoder's calls the same."""
        self.bounds = bounds
        self.buckets = buckets
        self.stats = SchedulerStats()
        self._limits = bounds.limits
        self._block_size = bounds.limits.block_size
        self._prefix_caching = prefix_caching
        self._encoder = EncoderScheduler(runner_bounds or bounds, buckets)
        self._max_scored_tokens = max(_MAX_SCORED_TOKENS, self._block_size, bounds.whole_item_tokens)
        self._has_cross_phases = bounds.cross_tiles_per_sequence > 0
        self._block_budgets: dict[tuple[Phase, int], int] = {}  # This memoizes `_block_budget`.
        self.clear()

    def clear(self) -> None:
        """Drops every sequence, and empties the prefix cache, the encoder cache and the LoRA slots."""
        self.caches = CacheCoordinator(self.bounds, self._prefix_caching)
        self.encoder_cache = self.caches.media.cache
        takes_snapshots = self.bounds.has_states and self._prefix_caching
        self._snapshots = SnapshotScheduler(self.caches, self._block_size) if takes_snapshots else None
        self.adapter_slots = AdapterSlots(self._limits.max_loras)
        self.waiting = QueuePolicy(self._limits.max_num_seqs, self.adapter_slots)
        self.running: dict[int, Sequence] = {}  # The keys are sequence ids, in order of admission.
        self._unfinished: dict[int, Sequence] = {}  # This holds both the waiting and the running sequences.
        self._free_slots = list(range(self._limits.max_num_seqs, 0, -1))
        self._decode_is_due = False

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished)

    def add(self, sequence: Sequence) -> None:
        """Queues a new sequence for admission."""
        self._unfinished[sequence.id] = sequence
        self.waiting.add(sequence)
        self.encoder_cache.expect(sequence.media)

    def remove(self, sequence: Sequence) -> None:
        """Removes a sequence that finished, failed or was aborted, and frees everything that it holds.

        Every sequence leaves the scheduler through this method. Removing a sequence twice does nothing.
        """
        if not self._unfinished.pop(sequence.id, None):
            return
        if sequence.id in self.running:
            self._stop_running(sequence)
        elif not sequence.awaits_vector:
            self.waiting.remove(sequence)
            self.encoder_cache.stop_expecting(sequence.media)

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

    def preempt(self, sequence: Sequence) -> None:
        """Frees a running sequence's blocks and requeues it. The sequence is recomputed when readmitted."""
        self._requeue(sequence)
        self.stats.preemptions += 1
        sequence.num_preemptions += 1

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
            num_tokens = self._chunk_length(sequence, token_budget)
            row = prefill_row(sequence, num_tokens, self.caches, self.bounds.media_block_size)
            if not num_tokens or not self._has_buckets([*rows, row]):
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

    def _chunk_length(self, sequence: Sequence, token_budget: int) -> int:
        """Returns how many of the sequence's remaining tokens to prefill within the token budget, maybe none.

        A chunk that does not finish the prompt normally ends on a block boundary, so that the next chunk's
        context has no partly filled block. It never ends inside a media item with bidirectional attention.
        """
        start = sequence.num_computed_tokens
        if len(sequence.token_ids) - start <= token_budget:
            return len(sequence.token_ids) - start
        end = start + token_budget - token_budget % self.bounds.chunk_alignment
        return self._cut_before_item(sequence, end) - start

    def _cut_before_item(self, sequence: Sequence, end: int) -> int:
        """Returns `end`, moved back to the start of any image or video frame that a cut there would split.

        This applies only to models whose media tokens attend to each other bidirectionally.
        """
        spans = sequence.request.spans if self.bounds.whole_item_tokens else ()
        runs = (run for span in spans if span.start < end < span.end for run in span.bidirectional_runs)
        return next((run.start for run in runs if end in run), end)

    def _has_buckets(self, rows: list[Row]) -> bool:
        """Returns whether a prefill step of these rows fits a bucket in each phase that it runs."""
        shapes = (
            self_attention_shape(rows, is_decode=False, bounds=self.bounds),
            cross_attention_shape(rows, is_decode=False) if self._has_cross_phases else None,
        )
        return all(shape is None or self.buckets.find(*shape) for shape in shapes)

    def _admit_next(self, prefilling: list[Sequence]) -> Sequence | None:
        """Admits and returns the sequence that the queue policy names, or returns None if it has to wait.

        To make room, this may preempt sequences of a client that is over its quota.
        """
        while sequence := self.waiting.next_to_admit():
            # A sequence that was preempted with a token in flight must wait until that token is known.
            if sequence.num_placeholders or self._awaits_prefix(sequence, prefilling):
                return None
            if self._admit(sequence):
                return sequence
            if (victim := self.waiting.victim_for_admission(sequence, self.running.values())) is None:
                return None
            self.preempt(victim)
        return None

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a waiting sequence, with its prefix cache hits, new blocks in every cache and a LoRA slot.

        Returns False, and changes nothing, if `max_num_seqs` sequences run already or any cache lacks
        room. The queue policy has already checked that a LoRA slot is available.
        """
        if not self._free_slots:
            return False
        hit = self._longest_hit(sequence)
        if not self.caches.can_allocate(sequence, hit):
            return False

        self.waiting.on_admitted(sequence)
        self.running[sequence.id] = sequence
        sequence.slot = self._free_slots.pop()
        sequence.adapter_slot = self.adapter_slots.hold(sequence.request.adapter)
        sequence.sampling.assign_slot(sequence.slot, self.bounds.vocab_size)
        self.encoder_cache.stop_expecting(sequence.media)
        num_new_items = self.caches.media.num_missing(sequence, hit)
        missed = self._snapshots.plan(sequence, hit) if self._snapshots else 0
        self.caches.allocate(sequence, hit)
        sequence.num_computed_tokens = hit
        if sequence.num_cached_tokens is None:  # A readmission after preemption is not counted again.
            sequence.num_cached_tokens = hit
            self.stats.cached_tokens += hit
            self.stats.snapshot_miss_tokens += missed
            self.stats.prompt_tokens += len(sequence.token_ids)
            self.stats.media_items += len(sequence.media)
            self.stats.cached_items += len(sequence.media) - num_new_items
        return True

    def _cacheable_tokens(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's leading tokens may come from the prefix cache.

        Prompt logprobs need the logits of every token, so a sequence that asks for them reuses none.
        """
        if not self._prefix_caching or sequence.scores_prompt:
            return 0
        # The last token is always computed, because its hidden state gives the next token or the vector.
        return len(sequence.token_ids) - 1

    def _longest_hit(self, sequence: Sequence) -> int:
        """Returns how many of its leading tokens the prefix cache lets the sequence skip.

        The hit is cut short if it would end inside a media item whose tokens attend to each other
        bidirectionally, because such an item must be computed in one chunk.
        """
        hit = self.caches.longest_hit(sequence, self._cacheable_tokens(sequence))
        while (end := self._cut_before_item(sequence, hit)) < hit:
            hit = self.caches.longest_hit(sequence, end)
        return hit

    def _awaits_prefix(self, sequence: Sequence, prefilling: list[Sequence]) -> bool:
        """Returns whether a sequence in `prefilling` is about to compute this sequence's next uncached block.

        If so, the sequence waits and then takes the block from the prefix cache instead of computing it too.
        With recurrent layers, it waits only for a snapshot that saves it at least a block of tokens.
        """
        if not prefilling:
            return False
        hit = self._longest_hit(sequence)
        if hit + self._block_size > self._cacheable_tokens(sequence):
            return False
        if self._snapshots:
            return self._snapshots.coming_hit(sequence, prefilling) >= hit + self._block_size
        index = hit // self._block_size
        wanted = sequence.block_hash(index, self._block_size)
        return any(
            other.num_computed_tokens < (index + 1) * self._block_size <= len(other.token_ids)
            and other.block_hash(index, self._block_size) == wanted
            for other in prefilling
        )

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
        block_budget = self._block_budget(Phase.DECODE, len(ready))
        tile_budget = self._block_budget(Phase.CROSS_DECODE, len(ready))
        rows = []
        for sequence in ready:
            row = decode_row(sequence, self.caches)
            block_budget -= row.start // self._block_size + 1
            block_budget += self.bounds.first_visible_block(CacheKind.KV, row.start)
            for view in row.cross if self._has_cross_phases else ():
                tile_budget -= len(view.blocks)
            if block_budget < 0 or tile_budget < 0:
                break
            rows.append(row)
        return StepPlan(is_decode=True, rows=rows) if rows else None

    def _block_budget(self, phase: Phase, num_rows: int) -> int:
        """Returns the most cache blocks that any bucket of this decode phase holds for `num_rows` rows."""
        if (budget := self._block_budgets.get((phase, num_rows))) is None:
            budget = max(
                (blocks for rows, blocks in self.buckets.shapes[phase] if rows >= num_rows), default=0
            )
            self._block_budgets[phase, num_rows] = budget
        return budget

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

    def _requeue(self, sequence: Sequence) -> None:
        """Moves a running sequence back to the waiting queue, to be recomputed."""
        self._stop_running(sequence)
        self.waiting.requeue(sequence)
        self.encoder_cache.expect(sequence.media)

    def _stop_running(self, sequence: Sequence) -> None:
        """Takes a sequence out of `running`, frees its slots and cache blocks, and resets its progress.

        The sequence keeps its tokens, so that it can be recomputed if it is queued again.
        """
        del self.running[sequence.id]
        self.waiting.on_stopped(sequence)
        self._free_slots.append(sequence.slot)
        self.adapter_slots.release(sequence.adapter_slot)
        self.caches.free(sequence)
        if self._snapshots:
            self._snapshots.forget(sequence)
        sequence.num_computed_tokens = 0
        sequence.is_decoding = False
