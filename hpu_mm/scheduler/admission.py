"""Moves sequences between waiting and running, and gives each the blocks and slots that it runs in.

A sequence is admitted with all the cache blocks that its prefill needs, so only decoding can run out of
blocks. When it does, a sequence is preempted and later recomputed. `policy.py` chooses which sequence is
admitted next and which is preempted, and `caches/` has a manager for each kind of cache.
"""

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan
from hpu_mm.scheduler.caches.adapter_slots import AdapterSlots
from hpu_mm.scheduler.caches.coordinator import CacheCoordinator
from hpu_mm.scheduler.fitting import StepFitter
from hpu_mm.scheduler.policy import QueuePolicy
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.scheduler.snapshots import SnapshotScheduler
from hpu_mm.scheduler.stats import SchedulerStats


class Admission:
    """This base of the scheduler owns the sequences and all that they hold. It knows nothing of steps."""

    def __init__(self, bounds: StepBounds, buckets: BucketPlan, prefix_caching: bool) -> None:
        self.bounds = bounds
        self.buckets = buckets
        self.stats = SchedulerStats()
        self._limits = bounds.limits
        self._block_size = bounds.limits.block_size
        self._prefix_caching = prefix_caching
        self._fitter = StepFitter(bounds, buckets)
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

    def preempt(self, sequence: Sequence) -> None:
        """Frees a running sequence's blocks and requeues it. The sequence is recomputed when readmitted."""
        self._requeue(sequence)
        self.stats.preemptions += 1
        sequence.num_preemptions += 1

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
        while (end := self._fitter.cut_before_item(sequence, hit)) < hit:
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
