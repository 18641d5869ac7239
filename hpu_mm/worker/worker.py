"""The worker starts up one tensor-parallel rank, and then serves the executor's calls on that rank.

Start-up loads the weights, profiles the largest steps, sizes the caches and warms up every bucket. A
draft model passes through each of those stages beside its target, and gets a runner of its own.
"""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import profiler

from hpu_mm import env
from hpu_mm.backends.base import Backend
from hpu_mm.backends.cost import Rates
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Phase
from hpu_mm.errors import DoesNotFitError
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.runner.head.drafter import DraftRow
from hpu_mm.runner.runner import LoadedModel, Runner
from hpu_mm.step import SamplingRow, StepOutput, StepPlan
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.utils.progress import Progress
from hpu_mm.worker.drafter_checks import check_drafter
from hpu_mm.worker.drafter_config import DrafterConfig, blaming_the_drafter
from hpu_mm.worker.drafter_memory import LoadedDrafter, memory_planner, require_room_for_weights
from hpu_mm.worker.memory import MemoryPlan
from hpu_mm.worker.model_loader import load_within_budget
from hpu_mm.worker.profile import serving_peak
from hpu_mm.worker.resolved_config import ResolvedConfig
from hpu_mm.worker.timing import bucket_seconds, device_rates, step_seconds
from hpu_mm.worker.warmup import WarmedBucket, record_drafting, warm_up

logger = logging.getLogger(__name__)

_WARM_UP_ATTEMPTS = 3


class DrafterReport(NamedTuple):
    """A drafter report tells the engine what it needs to schedule a draft model's steps."""

    bounds: StepBounds
    buckets: BucketPlan
    foreign_ids: frozenset[int]  # The drafter lacks these tokens of the target, or knows them as others.
    num_logits_processor_args: int


class StartupReport(NamedTuple):
    """A start-up report tells the engine about the device, the memory plan and the buckets of a worker."""

    device: str
    dtype: str
    activation_dtype: str
    pads: bool  # The back end pads every step to a bucket.
    overlaps_steps: bool  # The host can schedule the next step while the device runs this one.
    weights_bytes: int
    memory: MemoryPlan
    bounds: StepBounds
    buckets: BucketPlan
    warmed: list[WarmedBucket]  # This is empty if there was no warm-up.
    drafter: DrafterReport | None = None
    # An unpadded decode step of more tokens than this takes other kernels, which round differently and are
    # bound by arithmetic. Drafts therefore never make a step larger. The value is 0 if there is no such size.
    max_thin_tokens: int = 0
    pooling_task: Literal["embed", "score"] | None = None  # This is None for a model that generates.


class Worker:
    """A worker owns one rank's device and runner. The engine calls its methods through an executor."""

    runner: Runner
    draft_runner: Runner  # Only the method `draft_model` has this runner.

    def __init__(self, resolved: ResolvedConfig, backend: Backend) -> None:
        self._resolved = resolved
        self._backend = backend
        self._drafter: LoadedDrafter | None = None
        self._foreign_ids: frozenset[int] = frozenset()
        backend.pads |= resolved.given_buckets is not None

    def profile(self) -> StartupReport:
        """Loads the model and runs the profile, and returns the memory plan without allocating the caches."""
        loaded = self._load()
        return self._report(loaded, self._plan_memory(loaded, profile=True), [])

    def start(self, force_warm_up: bool = False) -> StartupReport:
        """Loads the model, plans its memory and warms up, which leaves the worker ready to serve.

        `force_warm_up` pads and warms up even on the CPU, and even if VLLM_SKIP_WARMUP is set.
        """
        self._backend.pads |= force_warm_up
        pads = self._backend.pads
        skips_warm_up = env.skip_warmup() and not force_warm_up
        loaded = self._load()
        memory = self._plan_memory(loaded, profile=pads)
        warmed: list[WarmedBucket] = []
        with self._backend.on_out_of_memory(_out_of_memory):
            if pads and not skips_warm_up:
                memory, warmed = self._warm_up_within_budget(loaded, memory)
            else:
                self._build_runners(loaded, memory)
            if not (pads or skips_warm_up):
                record_drafting(self.runner, self.draft_runner if self._drafter else None)
        if pads and skips_warm_up:
            logger.warning("VLLM_SKIP_WARMUP is set, so each bucket compiles when it is first used")
        if self._backend.recipe_cache:
            self._backend.recipe_cache.add_block_counts(memory.blocks)
            if warmed:
                self._backend.recipe_cache.mark_warm()
            if memory.drafter:
                self._backend.recipe_cache.add_block_counts(memory.drafter.plan.blocks, of_drafter=True)
        for runner in self._runners:
            runner.start_serving()
        return self._report(loaded, memory, warmed)

    def start_cold(self) -> tuple[StartupReport, Rates]:
        """Starts without warm-up, to time a few steps, and returns the report and the device's peak rates.

        The rates are measured before the model is loaded, while the device's memory is still free.
        """
        backend = self._backend
        budget = backend.memory_budget(self._resolved.config.gpu_memory_utilization)
        with backend.on_out_of_memory(_out_of_memory):
            rates = device_rates(backend, backend.group.all_min(budget - backend.memory_in_use()))
        loaded = self._load()
        memory = self._plan_memory(loaded, profile=backend.pads)
        self._build_runners(loaded, memory)
        return self._report(loaded, memory, []), rates

    def time_steps(self, sizes: Sequence[Bucket]) -> list[float]:
        """Returns the median seconds of each size's phase of a dummy step. This overwrites cache blocks."""
        return [step_seconds(self.runner, size) for size in sizes]

    def time_buckets(self) -> dict[Bucket, float]:
        """Returns the median seconds of each bucket of the plan. This overwrites cache blocks."""
        return bucket_seconds(self.runner)

    def time_drafter_buckets(self) -> dict[Bucket, float]:
        """Returns the median seconds of each of the draft model's buckets, or nothing without that model."""
        return bucket_seconds(self.draft_runner) if self._drafter else {}

    def forward(self, step: StepPlan) -> dict[bytes, str]:
        """Launches the step's encoder and forward pass, and returns the encoder's errors by media key."""
        return self.runner.forward(step)

    def sample(self, rows: Sequence[SamplingRow]) -> None:
        """Launches sampling for the last forwarded step, with one entry of `rows` for each sampled row."""
        self.runner.sample(rows)

    def pool(self) -> None:
        """Launches the pooler for the last forwarded step, in a model that has no sampler."""
        self.runner.pool()

    def collect(self) -> StepOutput:
        """Waits for the last sampled or pooled step, and returns its tokens and logprobs, or its vectors."""
        return self.runner.collect()

    def draft_forward(self, step: StepPlan) -> dict[bytes, str]:
        """Launches the draft model's encoder and forward pass, and returns its errors by media key."""
        return self.draft_runner.forward(step)

    def draft_sample(self, rows: Sequence[SamplingRow]) -> None:
        """Launches sampling for the draft model's last forwarded step."""
        self.draft_runner.sample(rows)

    def draft_collect(self) -> StepOutput:
        """Waits for the draft model's last sampled step, and returns its tokens."""
        return self.draft_runner.collect()

    def draft_with_head(self, rows: Sequence[DraftRow]) -> list[list[int]]:
        """Returns the drafts that the target's draft head makes for each row."""
        assert self.runner.head_drafter is not None
        return self.runner.head_drafter(rows)

    def stats(self) -> dict[str, Any]:
        """Returns the runner's compilation and padding statistics, and the device memory in use."""
        stats = self.runner.stats()
        if self._drafter:
            drafter = self.draft_runner.stats()
            stats["late_buckets"] += [f"drafter {bucket}" for bucket in drafter["late_buckets"]]
            # The card's counter covers both models, but each runner lists only its own late buckets.
            stats["late_compilations"] = max(stats["late_compilations"], len(stats["late_buckets"]))
            stats["drafter"] = {name: drafter[name] for name in ("padding", "buckets")}
        return stats | {"device_memory_bytes": self._backend.memory_allocated()}

    def start_profile(self, folder: str) -> None:
        """Starts torch's profiler, which writes this rank's trace to `folder` at `stop_profile`."""
        name = f"rank{self._backend.group.rank}"
        write = profiler.tensorboard_trace_handler(str(Path(folder).expanduser()), name, use_gzip=True)
        # The activities are looked up by name at this point, because Intel's stack replaces
        # `ProfilerActivity` when it is imported, and `supported_activities` omits the card.
        activities = [getattr(profiler.ProfilerActivity, name) for name in self._backend.profiled_devices]
        self._profiler = profiler.profile(activities=activities, on_trace_ready=write)
        self._profiler.start()

    def stop_profile(self) -> None:
        """Waits for the device, stops torch's profiler and writes the trace."""
        self._backend.synchronize()
        self._profiler.stop()
        del self._profiler

    @property
    def _runners(self) -> list[Runner]:
        return [self.runner, self.draft_runner] if self._drafter else [self.runner]

    def _report(self, loaded: LoadedModel, memory: MemoryPlan, warmed: list[WarmedBucket]) -> StartupReport:
        backend = self._backend
        drafter = None
        if self._drafter and memory.drafter:
            resolved, blocks = self._drafter.resolved, memory.drafter.plan.blocks
            drafter = DrafterReport(
                self._scheduler_bounds(resolved, blocks),
                resolved.buckets(blocks),
                self._foreign_ids,
                resolved.spec.num_logits_processor_args,
            )
        return StartupReport(
            device=backend.name,
            dtype=str(backend.dtype).removeprefix("torch."),
            activation_dtype=str(backend.activation_dtype).removeprefix("torch."),
            pads=backend.pads,
            overlaps_steps=backend.overlaps_steps,
            weights_bytes=loaded.weights_bytes,
            memory=memory,
            bounds=self._scheduler_bounds(self._resolved, memory.blocks),
            buckets=self._resolved.buckets(memory.blocks),
            warmed=warmed,
            max_thin_tokens=0 if backend.pads else backend.max_replayed_rows,
            drafter=drafter,
            pooling_task=self._resolved.pooling.task if self._resolved.pooling else None,
        )

    def _scheduler_bounds(self, resolved: ResolvedConfig, blocks: NumBlocks) -> StepBounds:
        bounds = resolved.bounds(blocks)
        # Unpadded attention follows each row's block table, so its sequences can share blocks.
        return bounds if self._backend.pads else replace(bounds, decodes_in_place=False)

    def _load(self) -> LoadedModel:
        """Loads and returns the target. Any draft model is checked before that, and loaded afterwards."""
        if drafter := DrafterConfig.of(self._resolved):
            self._foreign_ids = check_drafter(drafter)
            require_room_for_weights(drafter, self._backend)
        loaded = load_within_budget(self._resolved, self._backend)
        if drafter:
            with blaming_the_drafter(drafter.checkpoint.name):
                self._drafter = LoadedDrafter(load_within_budget(drafter, self._backend), drafter)
        return loaded

    def _plan_memory(self, loaded: LoadedModel, profile: bool) -> MemoryPlan:
        """Returns the memory plan, made with or without a profile run, and raises if no plan fits."""
        planner = memory_planner(loaded, self._resolved, self._drafter)
        progress = Progress("Profiling the memory", is_shown=profile and self._backend.group.rank == 0)
        with self._backend.on_out_of_memory(_out_of_memory), progress:
            memory = planner.with_profile() if profile else planner.without_profile()
        if not memory.fits:
            raise planner.does_not_fit_error(memory)
        memory = planner.with_cached_recipes(memory)
        self._resolved.require_coverage(memory.blocks)
        kv, media, window, state = memory.blocks
        windows = f", {window} window blocks" if window else ""
        logger.info("The caches have %d KV blocks%s and %d media blocks", kv, windows, media)
        if state:
            logger.info("The state cache has %d blocks, %d of them for snapshots", state, memory.snapshots)
        if memory.drafter:
            logger.info("The draft model's caches have %d KV blocks", memory.drafter.plan.blocks.kv)
        left_out = [*memory.without_graph, *(memory.drafter.plan.without_graph if memory.drafter else ())]
        if left_out:
            logger.warning(
                "The graphs of %d buckets do not fit in memory. These buckets are the least used; they are "
                "still compiled ahead, but run without a graph",
                len(left_out),
            )
        elif env.graph_share() is not None and not memory.graph_bytes:
            logger.warning("VLLM_GRAPH_RESERVED_MEM has no effect: %s keeps no graphs", self._backend.name)
        return memory

    def _build_runners(self, loaded: LoadedModel, memory: MemoryPlan) -> None:
        self.runner = _runner(loaded, self._resolved, memory)
        if self._drafter and memory.drafter:
            self.draft_runner = _runner(*self._drafter, memory.drafter.plan)

    def _free_runners(self) -> None:
        self.runner.graphs.drop(*Phase)
        del self.runner
        if self._drafter:
            self.draft_runner.graphs.drop(*Phase)
            del self.draft_runner
        gc.collect()

    def _warm_up_within_budget(
        self, loaded: LoadedModel, memory: MemoryPlan
    ) -> tuple[MemoryPlan, list[WarmedBucket]]:
        """Builds the runners and warms them up, and returns the final memory plan and the warmed buckets.

        Compiled recipes take memory that the profile run cannot see. If the peak after warm-up exceeds the
        budget, the caches shrink and warm-up is repeated.
        """
        backend = self._backend
        planner = memory_planner(loaded, self._resolved, self._drafter)
        for _ in range(_WARM_UP_ATTEMPTS):
            self._build_runners(loaded, memory)
            warmed = warm_up(self.runner)
            warmed += warm_up(self.draft_runner, is_drafter=True) if self._drafter else []
            peak = 0
            if backend.has_dedicated_memory:
                peak = backend.group.all_max(max(map(serving_peak, self._runners)))
            if peak <= memory.budget:
                return memory, warmed
            excess = format_bytes(peak - memory.budget)
            self._free_runners()
            memory = planner.with_unprofiled_bytes(memory, peak - memory.peak)
            if not memory.fits:
                raise planner.does_not_fit_error(memory)
            self._resolved.require_coverage(memory.blocks)
            logger.warning(
                "Peak memory after warm-up is %s over the budget, so the caches shrink and warm up again",
                excess,
            )
        raise DoesNotFitError(
            f"peak memory after warm-up stays {excess} over the budget; set num_gpu_blocks_override "
            f"below {memory.blocks.kv}, or lower max_num_seqs"
        )


def _runner(loaded: LoadedModel, resolved: ResolvedConfig, memory: MemoryPlan) -> Runner:
    blocks = memory.blocks
    runner = Runner(loaded, resolved.bounds(blocks), resolved.buckets(blocks), blocks)
    runner.graphs.without_graph = memory.without_graph
    return runner


def _out_of_memory() -> DoesNotFitError:
    return DoesNotFitError(
        "the device ran out of memory during start-up; lower gpu_memory_utilization, "
        "max_num_batched_tokens or max_num_seqs"
    )
