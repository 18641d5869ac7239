"""The engine core runs the step loop: it schedules sequences, runs the model and reports the new tokens."""

import itertools
import secrets
import time
from collections import abc
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpu_mm import env
from hpu_mm.config import EngineConfig
from hpu_mm.constraints.compiler import ConstraintCompiler
from hpu_mm.engine.pooling.vectors import finished_vector
from hpu_mm.engine.protocol import AdaptersInUse, PromptScores, SequenceUpdate
from hpu_mm.errors import ComputeError, ConfigError, RequestError
from hpu_mm.executors.base import Executor
from hpu_mm.outputs import FinishReason
from hpu_mm.request import Request
from hpu_mm.scheduler.scheduler import AddDrafts, Scheduler
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.speculation.methods import make_proposer
from hpu_mm.speculation.speculator import COUNTERS, Speculator
from hpu_mm.step import NO_TOKEN, SampledToken, StepOutput, StepPlan
from hpu_mm.traces.recorder import TraceRecorder, arrival_of
from hpu_mm.utils import files
from hpu_mm.worker.worker import Worker


@dataclass
class _Tracked:
    """A tracked sequence carries the facts about its request that the scheduler does not need."""

    sequence: Sequence
    request_id: str
    index: int  # which of the request's `n` answers this sequence generates
    arrival_time: float
    scheduled_time: float | None = None  # when the sequence's first prefill step began

    def update(
        self,
        token: SampledToken | None = None,
        finish_reason: FinishReason | None = None,
        error: RequestError | None = None,
        prompt_scores: PromptScores | None = None,
        pooled: NDArray[np.float32] | None = None,
    ) -> SequenceUpdate:
        sequence = self.sequence
        progress = self.scheduled_time, sequence.num_cached_tokens or 0, sequence.num_preemptions
        return SequenceUpdate(
            self.request_id, self.index, token, finish_reason, error, prompt_scores, *progress, pooled
        )


class EngineCore:
    """The core owns the scheduler and the executor, and works on token ids only. One thread drives it."""

    def __init__(
        self,
        config: EngineConfig,
        executor: Executor,
        constraints: ConstraintCompiler,
        recorder: TraceRecorder | None,
    ) -> None:
        """Loads the model, plans its memory and warms up every bucket."""
        self.executor = executor
        self.report = report = executor.start()
        self.scheduler = Scheduler(report.bounds, report.buckets, config.enable_prefix_caching)
        self.speculator = None
        if speculation := config.speculation:
            proposer = make_proposer(config, executor, report)
            self.speculator = Speculator(
                speculation, proposer, self.scheduler, report.pads, report.max_thin_tokens
            )
        self.recorder = recorder
        # A step waits this many seconds for token masks. With None it waits until they are ready, so that the
        # batches do not depend on timing.
        self.mask_timeout: float | None = None
        self._config = config
        self._constraints = constraints
        self._seed = secrets.randbits(64) if config.seed is None else config.seed
        self._sequence_ids = itertools.count()
        self._tracked: dict[int, _Tracked] = {}  # the unfinished sequences, by sequence id
        self._by_request: dict[str, dict[int, _Tracked]] = {}  # the same, by request id and answer index
        self._awaiting_masks: dict[int, _Tracked] = {}
        self._in_flight: StepPlan | None = None  # the step that was launched and is not collected yet
        self._is_profiling = False

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._awaiting_masks)

    def add(self, request_id: str, request: Request, arrival_time: float, client: int) -> None:
        """Queues one sequence for each of the request's `n` answers.

        Requests with the same `client` number share one quota of the running sequences.
        """
        params = request.params
        seed = f"{self._seed}:{request_id}" if params.seed is None else str(params.seed)
        tokens_left = self.report.bounds.limits.max_model_len - len(request.token_ids)
        max_tokens = min(params.max_tokens or tokens_left, tokens_left)
        for index in range(params.n):
            scores_prompt = params.prompt_logprobs is not None and index == 0
            constraint = self._constraints.start(request.constraint)
            sequence = Sequence(
                next(self._sequence_ids),
                request,
                f"{seed}/{index}",
                max_tokens,
                client,
                scores_prompt,
                constraint,
            )
            tracked = self._tracked[sequence.id] = _Tracked(sequence, request_id, index, arrival_time)
            self._by_request.setdefault(request_id, {})[index] = tracked
            if sequence.sampling.pending_mask:  # The sequence joins the queue once its grammar is compiled.
                sequence.awaits_token_mask = True
                self._awaiting_masks[sequence.id] = tracked
            else:
                self.scheduler.add(sequence)

    def abort(self, request_id: str, index: int) -> None:
        """Stops one answer of a request and frees its blocks. An answer that has ended is ignored."""
        if tracked := self._by_request.get(request_id, {}).get(index):
            self._retire(tracked)

    def abort_all(self) -> None:
        """Drops every sequence and empties the caches, which an interrupted step may have half written."""
        self._tracked.clear()
        self._by_request.clear()
        self._awaiting_masks.clear()
        self._in_flight = None
        self.scheduler.clear()
        if self.speculator:
            self.speculator.clear()

    def step(self) -> list[SequenceUpdate]:
        """Launches one step, and returns an update for each token, vector, chunk of logprobs or failure.

        On a back end that overlaps steps, the tokens are those of the previous step, which the host reads
        while the device runs this one. Ranks in other processes then get one message a step: the previous
        step's `sample`, this step's `forward` and the previous step's `collect`. That `sample` comes in time,
        because the device is still running the forward pass before it. A step that verifies drafts does not
        overlap, and may return several tokens for a sequence.
        """
        updates, add_drafts = self._prepare_drafting(self.speculator) if self.speculator else ([], None)
        started = time.time()
        step = self.scheduler.schedule(add_drafts) if self.scheduler.has_work else None
        updates += self._forward_and_collect(step, started) if step else self._collect()
        updates += self._await_masks(is_idle=step is None)
        if step and self.has_work:
            if self.report.pooling_task:
                self.executor.submit(Worker.pool)
            else:
                self.executor.submit(Worker.sample, self.scheduler.sampling_rows(step))
            self._in_flight = step
        overlaps = self.report.overlaps_steps and not (step and step.has_drafts)
        return updates if overlaps else updates + self._collect()

    def counters(self) -> dict[str, int]:
        """Returns the scheduler's totals, queue lengths and block counts. It asks no rank, so it is cheap."""
        scheduler = self.scheduler
        # A pooled sequence frees its blocks while its last step is still in flight.
        pooling = self._in_flight.rows if self._in_flight and self.report.pooling_task else ()
        running = len(
            scheduler.running.keys() | {x.sequence_id for x in pooling if x.sequence_id in self._tracked}
        )
        queues = {"running": running, "waiting": len(self._tracked) - running}
        drafts = self.speculator.counters() if self.speculator else dict.fromkeys(COUNTERS, 0)
        return vars(scheduler.stats) | queues | drafts | scheduler.caches.block_counts()

    def stats(self) -> dict[str, Any]:
        """Returns the scheduler's counters, and the first rank's figures on memory, buckets and padding."""
        budget = {"device_memory_budget_bytes": self.report.memory.budget}
        return self.counters() | budget | self.executor.call(Worker.stats)

    def adapters_in_use(self) -> AdaptersInUse:
        if not self._config.enable_lora:
            return AdaptersInUse()
        running, waiting = set[bytes](), set[bytes]()
        for sequence_id, tracked in self._tracked.items():
            if adapter := tracked.sequence.request.adapter:
                (running if sequence_id in self.scheduler.running else waiting).add(adapter.key)
        return AdaptersInUse(frozenset(running), frozenset(waiting))

    def start_profile(self) -> None:
        """Starts torch's profiler on every rank, unless it is running. Raises if no profile folder is set."""
        if not (folder := self._config.profile_dir or env.profile_dir()):
            raise ConfigError("a profile needs a folder; set profile_dir or VLLM_TORCH_PROFILER_DIR")
        if not self._is_profiling:
            files.require_folder(folder)
            self.executor.call(Worker.start_profile, folder)
            self._is_profiling = True

    def stop_profile(self) -> None:
        """Stops torch's profiler if it is running, which makes every rank write its trace."""
        if self._is_profiling:
            self._is_profiling = False
            self.executor.call(Worker.stop_profile)

    def close(self) -> None:
        self.executor.close()

    def _prepare_drafting(self, speculator: Speculator) -> tuple[list[SequenceUpdate], AddDrafts | None]:
        """Waits for the latest tokens and their masks, which drafts need, unless drafts are unlikely.

        Returns the updates that arrived meanwhile, and the function that adds drafts if there may be any.
        """
        if self._in_flight and not speculator.expects_drafts():
            return [], None
        updates = self._collect() + self._await_masks(is_idle=False)
        return updates, partial(speculator.add_drafts, mask_timeout=self.mask_timeout)

    def _forward_and_collect(self, step: StepPlan, started: float) -> list[SequenceUpdate]:
        """Launches the encoder and forward pass, and then collects the step in flight in the same message.

        Returns error updates for the sequences with bad media, and the updates of the collected step.
        """
        for row in () if step.is_decode else step.rows:
            tracked = self._tracked[row.sequence_id]
            tracked.scheduled_time = tracked.scheduled_time or started
        media_errors = self.executor.submit(Worker.forward, step)
        output = self.executor.submit(Worker.collect) if self._in_flight else None
        # Without media, a forward pass has no errors to report, so it may travel with later calls. It does
        # not wait for them if token masks are due, which the host computes meanwhile.
        errors = media_errors() if step.encode or self._awaiting_masks else {}
        failures = [
            self._fail(self._tracked[sequence.id], ComputeError(cause))
            for key, cause in errors.items()
            for sequence in self.scheduler.fail_media(step, key)
        ]
        return failures + (self._update(output()) if output else [])

    def _collect(self) -> list[SequenceUpdate]:
        """Waits for the step in flight if there is one, and returns its updates."""
        return self._update(self.executor.call(Worker.collect)) if self._in_flight else []

    def _update(self, output: StepOutput) -> list[SequenceUpdate]:
        """Hands the tokens of the step in flight to the scheduler, and returns that step's updates."""
        step, self._in_flight = self._in_flight, None
        assert step is not None
        if self.report.pooling_task:
            return [self._pooled_update(*ended) for ended in self.scheduler.update_pooled(step, output)]
        if self.speculator:
            self.speculator.record(step, output)
        updates = [
            self._prompt_update(tracked, step.rows[index].start + 1, tokens)
            for index, tokens in output.prompt_logprobs.items()
            if (tracked := self._tracked.get(step.rows[index].sequence_id))
        ]
        for sequence, (*accepted_drafts, token) in self.scheduler.update(step, output):
            tracked = self._tracked[sequence.id]
            updates += map(tracked.update, accepted_drafts)
            if sequence.finish_reason == "error":
                updates.append(self._fail(tracked, _divergence_error(sequence.request)))
                continue
            updates.append(tracked.update(token, sequence.finish_reason))
            if sequence.finish_reason:
                self._retire(tracked)
            elif sequence.sampling.pending_mask:
                self._awaiting_masks[sequence.id] = tracked
        return updates

    def _pooled_update(self, sequence: Sequence, vector: NDArray[np.float32] | None) -> SequenceUpdate:
        """Retires a pooled sequence, and returns its only update, which has its result or its failure."""
        tracked, request = self._tracked[sequence.id], sequence.request
        if vector is None:
            return self._fail(tracked, _divergence_error(request))
        self._retire(tracked)
        assert request.pooling is not None
        pooled = finished_vector(vector, request.pooling, is_score=self.report.pooling_task == "score")
        return tracked.update(finish_reason="stop", pooled=pooled)

    def _prompt_update(
        self, tracked: _Tracked, start: int, tokens: abc.Sequence[SampledToken]
    ) -> SequenceUpdate:
        if any(token.token_id == NO_TOKEN for token in tokens):
            tracked.sequence.finish_reason = "error"  # The scheduler drops a failed sequence's snapshots.
            return self._fail(tracked, _divergence_error(tracked.sequence.request))
        return tracked.update(prompt_scores=PromptScores(start, tokens))

    def _await_masks(self, is_idle: bool) -> list[SequenceUpdate]:
        """Waits up to `mask_timeout` for token masks, and returns an error update for each that failed.

        A new sequence joins the scheduler's queue once its first mask is ready. A sequence whose mask is late
        sits out the following steps, so that it delays no other.
        """
        started = time.monotonic()
        failures = []
        for tracked in list(self._awaiting_masks.values()):
            sequence = tracked.sequence
            seconds = self.mask_timeout
            if seconds is not None:
                is_worth_waiting = is_idle or not sequence.awaits_token_mask
                seconds = max(0.0, started + seconds - time.monotonic()) if is_worth_waiting else 0.0
            try:
                sequence.awaits_token_mask = not sequence.sampling.await_mask(seconds)
            except RequestError as error:
                failures.append(self._fail(tracked, error))
            else:
                if not sequence.awaits_token_mask:
                    del self._awaiting_masks[sequence.id]
                    if not sequence.num_output_tokens:  # This was the sequence's first mask.
                        self.scheduler.add(sequence)
        return failures

    def _fail(self, tracked: _Tracked, error: RequestError) -> SequenceUpdate:
        self._retire(tracked)
        return tracked.update(finish_reason="error", error=error)

    def _retire(self, tracked: _Tracked) -> None:
        """Removes a sequence from the scheduler and from the core's tables, and adds its row to the trace."""
        sequence = tracked.sequence
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.proposer.forget(sequence)
        del self._tracked[sequence.id]
        self._awaiting_masks.pop(sequence.id, None)
        if sequence.sampling.pending_mask:
            sequence.sampling.pending_mask.cancel()
        siblings = self._by_request[tracked.request_id]
        del siblings[tracked.index]
        if not siblings:
            del self._by_request[tracked.request_id]
        if self.recorder and (sequence.num_output_tokens or sequence.awaits_vector):
            self.recorder.add(arrival_of(sequence, tracked.arrival_time))


def _divergence_error(request: Request) -> ComputeError:
    fix = (
        "the request's adapter has probably diverged, so use a checkpoint from earlier in its training"
        if request.adapter
        else "check the checkpoint's weights and any merged adapter, and run hpu-mm doctor"
    )
    return ComputeError(f"the model computed NaN or overflowing values for this request; {fix}")
