"""The step loop: schedule, run, and hand the tokens to their requests."""

import itertools
import secrets
import time
from typing import Any, NamedTuple

from hpu_mm import env
from hpu_mm.engine.completion import Completion, add_prompt_logprobs
from hpu_mm.engine.frontend import Frontend
from hpu_mm.errors import ComputeError, ConfigError, RequestError
from hpu_mm.executors.base import Executor
from hpu_mm.outputs import RequestMetrics, RequestOutput, SeenMedia
from hpu_mm.request import Request
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import NO_TOKEN, StepPlan
from hpu_mm.traces.recorder import TraceRecorder, arrival_of
from hpu_mm.utils import files
from hpu_mm.worker.worker import Worker


class SequenceState(NamedTuple):
    """One of a request's `n` answers."""

    sequence: Sequence
    completion: Completion
    result: RequestOutput


class Engine:
    """Warm once it is built. One thread drives it."""

    def __init__(self, frontend: Frontend, executor: Executor, recorder: TraceRecorder | None) -> None:
        config = frontend.config
        self.frontend = frontend
        self.executor = executor
        self.compiler = frontend.requests.compiler
        self.report = report = executor.start()
        self.scheduler = Scheduler(report.bounds, report.buckets, config.enable_prefix_caching)
        self.mask_timeout: float | None = None  # the seconds that a step waits for token masks
        self.recorder = recorder
        self._seed = secrets.randbits(64) if config.seed is None else config.seed
        self._request_ids = itertools.count()
        self._sequence_ids = itertools.count()
        self._states: dict[int, SequenceState] = {}  # unfinished, by sequence id
        self._by_request: dict[str, set[int]] = {}
        self._awaiting_masks: dict[int, SequenceState] = {}
        self._in_flight: StepPlan | None = None  # launched, and not yet collected
        self._is_profiling = False

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._awaiting_masks)

    def add(self, request: Request, arrival_time: float | None = None, client: int = 0) -> RequestOutput:
        """The result, which later steps fill in. Different clients share the seats fairly."""
        params = request.params
        request_id = str(next(self._request_ids))
        is_scored = params.prompt_logprobs is not None
        result = RequestOutput(
            request_id, request.prompt, list(request.token_ids), [None] if is_scored else None, []
        )
        result.metrics = RequestMetrics(arrival_time or time.time())
        result.media = [SeenMedia(span.media.kind, *span.media.seen) for span in request.spans]
        seed = f"{self._seed}:{request_id}" if params.seed is None else str(params.seed)
        tokens_left = self.frontend.limits.max_model_len - len(request.token_ids)
        max_tokens = min(params.max_tokens or tokens_left, tokens_left)
        for index in range(params.n):
            sequence_id = next(self._sequence_ids)
            constraint = self.compiler.start(request.constraint)
            sequence = Sequence(
                sequence_id,
                request,
                f"{seed}/{index}",
                max_tokens,
                client,
                is_scored and index == 0,
                constraint,
            )
            completion = Completion(index, request, self.frontend.tokenizer)
            result.outputs.append(completion.output)
            self._states[sequence_id] = SequenceState(sequence, completion, result)
            self._by_request.setdefault(request_id, set()).add(sequence_id)
            if sequence.sampling.pending_mask:  # It joins the queue once its first mask is ready.
                sequence.awaits_token_mask = True
                self._awaiting_masks[sequence_id] = self._states[sequence_id]
            else:
                self.scheduler.add(sequence)
        return result

    def step(self) -> list[SequenceState]:
        """Launches one step, and returns the answers that got a token or ended.

        Where steps overlap, those are the previous step's, read while the device runs this one.
        """
        started = time.time()
        step = self.scheduler.schedule() if self.scheduler.has_work else None
        changed = self._forward(step, started) if step else []
        changed += self._collect()
        changed += self._await_masks(is_idle=step is None)
        if step and self.has_work:
            self.executor.call(Worker.sample, self.scheduler.sampling_rows(step))
            self._in_flight = step
        return changed if self.report.overlaps_steps else changed + self._collect()

    def abort(self, request_id: str) -> list[SequenceState]:
        states = [self._states[sequence_id] for sequence_id in self._by_request.get(request_id, ())]
        for state in states:
            state.completion.finish("abort")
            self._retire(state)
        return states

    def abort_all(self) -> None:
        """Also right after a step was interrupted at any point, so nothing cached is trusted."""
        for state in self._states.values():
            state.completion.finish("abort")
        self._states.clear()
        self._by_request.clear()
        self._awaiting_masks.clear()
        self._in_flight = None
        self.scheduler.clear()

    def counters(self) -> dict[str, int]:
        """The part of `stats` that any thread may read at any time."""
        scheduler = self.scheduler
        return vars(scheduler.stats) | {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "kv_blocks_total": scheduler.block_pool.size,
            "kv_blocks_free": scheduler.block_pool.num_free,
            "media_blocks_total": scheduler.encoder_cache.size,
            "media_blocks_free": scheduler.encoder_cache.num_free,
        }

    def stats(self) -> dict[str, Any]:
        budget = {"device_memory_budget_bytes": self.report.memory.budget}
        return self.counters() | budget | self.executor.call(Worker.stats)

    def start_profile(self) -> None:
        if not (folder := self.frontend.config.profile_dir or env.profile_dir()):
            raise ConfigError("a profile needs a folder; set profile_dir or VLLM_TORCH_PROFILER_DIR")
        if not self._is_profiling:
            files.require_folder(folder)
            self.executor.call(Worker.start_profile, folder)
            self._is_profiling = True

    def stop_profile(self) -> None:
        if self._is_profiling:
            self._is_profiling = False
            self.executor.call(Worker.stop_profile)

    def close(self) -> None:
        self.executor.close()

    def _forward(self, step: StepPlan, started: float) -> list[SequenceState]:
        """Returns the answers whose media the encoder failed on."""
        for row in () if step.is_decode else step.rows:
            metrics = self._states[row.sequence_id].result.metrics
            metrics.first_scheduled_time = metrics.first_scheduled_time or started
        failed = []
        for key, cause in self.executor.call(Worker.forward, step).items():
            for sequence in self.scheduler.fail_media(step, key):
                failed.append(self._fail(self._states[sequence.id], ComputeError(cause)))
        return failed

    def _collect(self) -> list[SequenceState]:
        if (step := self._in_flight) is None:
            return []
        self._in_flight = None
        output = self.executor.call(Worker.collect)
        changed = []
        for index, tokens in output.prompt_logprobs.items():
            row = step.rows[index]
            if (state := self._states.get(row.sequence_id)) is None:
                continue
            request = state.sequence.request
            if any(token.token_id == NO_TOKEN for token in tokens):
                changed.append(self._fail(state, _diverged(request)))
            else:
                add_prompt_logprobs(state.result, request, row.start + 1, tokens, self.frontend)

        for sequence, token in self.scheduler.update(step, output):
            state = self._states[sequence.id]
            if sequence.finish_reason == "error":
                changed.append(self._fail(state, _diverged(sequence.request)))
                continue
            _, completion, result = state
            completion.add(token, sequence.finish_reason)
            if result.metrics.first_token_time is None:
                result.metrics.first_token_time = time.time()
                result.num_cached_tokens = sequence.num_cached_tokens or 0
            if completion.output.finish_reason:
                self._retire(state)
            elif sequence.sampling.pending_mask:
                self._awaiting_masks[sequence.id] = state
            changed.append(state)
        return changed

    def _await_masks(self, is_idle: bool) -> list[SequenceState]:
        """A sequence whose mask is late stalls, and the others go on. Returns those that failed."""
        started = time.monotonic()
        failed = []
        for state in list(self._awaiting_masks.values()):
            sequence = state.sequence
            seconds = self.mask_timeout
            if seconds is not None:
                is_worth_waiting = is_idle or not sequence.awaits_token_mask
                seconds = max(0.0, started + seconds - time.monotonic()) if is_worth_waiting else 0.0
            try:
                sequence.awaits_token_mask = not sequence.sampling.await_mask(seconds)
            except RequestError as error:
                failed.append(self._fail(state, error))
            else:
                if not sequence.awaits_token_mask:
                    del self._awaiting_masks[sequence.id]
                    if not sequence.num_output_tokens:  # This was its first mask.
                        self.scheduler.add(sequence)
        return failed

    def _fail(self, state: SequenceState, error: RequestError) -> SequenceState:
        state.completion.fail(error)
        self._retire(state)
        return state

    def _retire(self, state: SequenceState) -> None:
        sequence, _, result = state
        self.scheduler.remove(sequence)
        del self._states[sequence.id]
        self._awaiting_masks.pop(sequence.id, None)
        if sequence.sampling.pending_mask:
            sequence.sampling.pending_mask.cancel()
        self._by_request[result.request_id].remove(sequence.id)
        if not self._by_request[result.request_id]:
            del self._by_request[result.request_id]
            result.metrics.finished_time = time.time()
        if self.recorder and sequence.num_output_tokens:
            self.recorder.add(arrival_of(sequence, result.metrics.arrival_time))


def _diverged(request: Request) -> ComputeError:
    fix = (
        "its adapter has probably diverged, so use a checkpoint from earlier in its training"
        if request.adapter
        else "check the checkpoint's weights and any merged adapter, and run hpu-mm doctor"
    )
    return ComputeError(f"the model computed NaN or overflowing values for this request; {fix}")
