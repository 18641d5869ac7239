"""The profile run measures the memory that each phase's largest steps need, beyond weights and caches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from hpu_mm.bucketing.buckets import ENCODER_PHASES, Bucket, Phase
from hpu_mm.bucketing.encoder_calls import EncoderCalls
from hpu_mm.errors import DoesNotFitError
from hpu_mm.runner.runner import Runner
from hpu_mm.runner.sampler import output_bytes
from hpu_mm.worker.dummy_media import DummyMedia
from hpu_mm.worker.dummy_steps import DummySteps, full_dummy_run

# Error messages tell the user to lower these settings when a phase needs too much memory.
LIMITS_BY_PHASE = {
    Phase.ENCODER: "the tiles of an image (mm_processor_kwargs)",
    Phase.AUDIO_ENCODER: "max_num_prefill_seqs, or the audio in limit_mm_per_prompt to 0",
    Phase.PREFILL: "max_num_batched_tokens or max_model_len",
    Phase.DECODE: "max_num_seqs or max_model_len",
    Phase.VERIFY: "num_speculative_tokens, max_num_seqs or max_model_len",
    Phase.CROSS_PREFILL: "max_num_batched_tokens or limit_mm_per_prompt",
    Phase.CROSS_DECODE: "max_num_seqs or limit_mm_per_prompt",
    Phase.CROSS_VERIFY: "num_speculative_tokens, max_num_seqs or limit_mm_per_prompt",
    Phase.SAMPLER: "max_num_seqs",
    Phase.POOLER: "max_num_prefill_seqs",
    Phase.COPY: "block_size",
}


@dataclass
class Profile:
    """A profile holds the memory measurements of the profile run, in bytes."""

    resident: int = 0  # This memory is held between steps: weights, rotary tables, buffers and null blocks.
    step_peaks: dict[Phase, int] = field(default_factory=dict)  # This is each phase's peak above `resident`.
    # For each phase, this is the memory that a captured graph keeps, per unit of `_output_bytes`.
    kept_per_output_byte: dict[Phase, float] = field(default_factory=dict)
    prefill_seqs: int = 0  # This is the most prompts in any profiled prefill step.

    @property
    def activations(self) -> int:
        """Returns the peak memory above `resident` of the costliest phase."""
        return max(self.step_peaks.values(), default=0)

    def graph_bytes(self, bucket: Bucket) -> int:
        """Estimates the memory that a bucket's graphs keep, by scaling from the profiled buckets."""
        return math.ceil(self.kept_per_output_byte.get(bucket.phase, 0) * _output_bytes(bucket))


def run_profile(runner: Runner, phases: Iterable[Phase], profile: Profile) -> None:
    """Runs the largest buckets of these phases, and records their memory use in `profile`.

    A figure that is already in `profile` can only grow. The runner's graphs are freed after each bucket.
    Raises `DoesNotFitError` if a bucket runs out of device memory.
    """
    backend = runner.backend
    graphs = runner.graphs
    steps = DummySteps(runner.spec, runner.bounds)
    resident = backend.memory_in_use()
    all_max = backend.group.all_max  # Taking the maximum over ranks gives every rank the same plan.
    held = all_max(resident - runner.caches.stand_in_bytes) + runner.max_pending_bytes
    profile.resident = max(profile.resident, held)
    for phase in phases:
        for bucket in _peak_buckets(runner, phase):
            step = steps.filling(bucket)
            if phase in ENCODER_PHASES:
                step = step._replace(
                    encode=DummyMedia(runner.spec, runner.bounds, phase).fullest_step(*bucket.shape)
                )
            if phase is Phase.PREFILL:
                profile.prefill_seqs = max(profile.prefill_seqs, len(step.rows))
                step = step._replace(load_adapters=steps.loading_an_adapter().load_adapters)
            too_large = partial(_too_large, bucket)
            with backend.on_out_of_memory(too_large), backend.watch_peak() as peak:
                full_dummy_run(runner, bucket, step)
            with_graph = backend.memory_in_use()
            graphs.drop(phase)
            kept = with_graph - backend.memory_in_use()
            graphs.drop(*Phase)
            profile.step_peaks[phase] = max(profile.step_peaks.get(phase, 0), all_max(peak.bytes - resident))
            ratio = all_max(kept) / _output_bytes(bucket)
            profile.kept_per_output_byte[phase] = max(profile.kept_per_output_byte.get(phase, 0), ratio)


def serving_peak(runner: Runner) -> int:
    """Runs each phase's largest buckets with the real caches and graphs, and returns the peak bytes."""
    steps = DummySteps(runner.spec, runner.bounds)
    with runner.backend.watch_peak() as peak:
        for phase in Phase:
            for bucket in _peak_buckets(runner, phase):
                full_dummy_run(runner, bucket, steps.filling(bucket))
    return peak.bytes


def _peak_buckets(runner: Runner, phase: Phase) -> list[Bucket]:
    """Returns the buckets among which one has the phase's peak memory."""
    plan = runner.graphs.buckets
    if phase in runner.bounds.towers:
        return EncoderCalls(runner.bounds, plan, phase).peak_buckets()
    return plan.largest(phase)


def _output_bytes(bucket: Bucket) -> int:
    """Returns the size to which the memory that a bucket's graphs keep is assumed to be proportional.

    For the sampler, this is the bytes of its output. The other phases write to shared buffers, so their
    graphs should keep nothing; anything that they do keep is assumed to grow with their tokens, rows,
    tiles or blocks.
    """
    if bucket.phase is Phase.SAMPLER:
        return output_bytes(bucket.shape)
    if bucket.phase is Phase.COPY:
        return sum(bucket.shape)
    return bucket.shape[1] if bucket.phase is Phase.PREFILL else bucket.shape[0]


def _too_large(bucket: Bucket) -> DoesNotFitError:
    return DoesNotFitError(
        f"the device ran out of memory in the step {bucket}, before any cache was allocated; "
        f"lower {LIMITS_BY_PHASE[bucket.phase]}"
    )
