"""The profile run: what the largest steps of each phase need, beyond weights and caches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.errors import DoesNotFitError
from hpu_mm.runner.runner import Runner
from hpu_mm.runner.sampler import output_bytes
from hpu_mm.worker.dummy_steps import DummySteps, dummy_run

LIMITS_BY_PHASE = {
    Phase.ENCODER: "the tiles of an image (mm_processor_kwargs)",
    Phase.PREFILL: "max_num_batched_tokens or max_model_len",
    Phase.DECODE: "max_num_seqs or max_model_len",
    Phase.CROSS_PREFILL: "max_num_batched_tokens or limit_mm_per_prompt",
    Phase.CROSS_DECODE: "max_num_seqs or limit_mm_per_prompt",
    Phase.SAMPLER: "max_num_seqs",
}


@dataclass
class Profile:
    resident: int = 0  # weights, tables, hidden buffer and null blocks
    step_peaks: dict[Phase, int] = field(default_factory=dict)  # above `resident`
    kept_per_output_byte: dict[Phase, float] = field(default_factory=dict)  # by a phase's graphs
    prefill_seqs: int = 0

    @property
    def activations(self) -> int:
        return max(self.step_peaks.values(), default=0)

    def graph_bytes(self, bucket: Bucket) -> int:
        """What its graphs keep, scaled from what those of the largest buckets were seen to."""
        return math.ceil(self.kept_per_output_byte.get(bucket.phase, 0) * _output_bytes(bucket))


def run_profile(runner: Runner, phases: Iterable[Phase], profile: Profile) -> None:
    """Raises the figures in `profile` to what this runner needs. Its graphs are dropped."""
    backend = runner.backend
    graphs = runner.graphs
    steps = DummySteps(runner.spec, runner.bounds)
    resident = backend.memory_in_use()
    all_max = backend.group.all_max  # so that every rank comes to the same plan
    profile.resident = max(profile.resident, all_max(resident) + runner.max_pending_bytes)
    for phase in phases:
        for bucket in graphs.buckets.largest(phase):
            step = steps.filling(bucket)
            if phase is Phase.ENCODER:
                step = step._replace(encode=[*step.encode, *steps.full_encoder_budget()[1:]])
            if phase is Phase.PREFILL:
                profile.prefill_seqs = max(profile.prefill_seqs, len(step.rows))
                step = step._replace(load_adapters=steps.loading_an_adapter().load_adapters)
            too_large = partial(_too_large, bucket)
            with backend.on_out_of_memory(too_large), backend.watch_peak() as peak:
                dummy_run(runner, bucket, step)
            with_graph = backend.memory_in_use()
            graphs.drop(phase)
            kept = with_graph - backend.memory_in_use()
            graphs.drop(*Phase)
            profile.step_peaks[phase] = max(profile.step_peaks.get(phase, 0), all_max(peak.bytes - resident))
            ratio = all_max(kept) / _output_bytes(bucket)
            profile.kept_per_output_byte[phase] = max(profile.kept_per_output_byte.get(phase, 0), ratio)


def serving_peak(runner: Runner) -> int:
    """The most memory in use during the largest steps, with the real caches and graphs."""
    steps = DummySteps(runner.spec, runner.bounds)
    with runner.backend.watch_peak() as peak:
        for phase in Phase:
            for bucket in runner.graphs.buckets.largest(phase):
                dummy_run(runner, bucket, steps.filling(bucket))
    return peak.bytes


def _output_bytes(bucket: Bucket) -> int:
    """The other phases write to buffers. Should their graphs keep anything, it follows their rows."""
    if bucket.phase is Phase.SAMPLER:
        return output_bytes(bucket.shape)
    return bucket.shape[1] if bucket.phase is Phase.PREFILL else bucket.shape[0]


def _too_large(bucket: Bucket) -> DoesNotFitError:
    return DoesNotFitError(
        f"the device ran out of memory in the step {bucket}, before it held any cache; "
        f"lower {LIMITS_BY_PHASE[bucket.phase]}"
    )
