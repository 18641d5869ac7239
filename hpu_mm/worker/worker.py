"""One rank: its way from a config to a warm runner, and the calls that an executor makes on it."""

import gc
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import profiler

from hpu_mm import env
from hpu_mm.backends.base import Backend
from hpu_mm.backends.cost import Rates
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Phase
from hpu_mm.errors import DoesNotFitError
from hpu_mm.runner.runner import LoadedModel, Runner
from hpu_mm.step import SamplingRow, StepOutput, StepPlan
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.worker.memory import MemoryPlan, MemoryPlanner
from hpu_mm.worker.model_loader import load_within_budget
from hpu_mm.worker.profile import serving_peak
from hpu_mm.worker.resolved_config import ResolvedConfig
from hpu_mm.worker.timing import bucket_seconds, device_rates, step_seconds
from hpu_mm.worker.warmup import WarmedBucket, warm_up

logger = logging.getLogger(__name__)

_WARM_UP_ATTEMPTS = 3


class StartupReport(NamedTuple):
    """What start-up found."""

    device: str
    dtype: str
    activation_dtype: str
    pads: bool
    overlaps_steps: bool
    weights_bytes: int
    memory: MemoryPlan
    bounds: StepBounds
    buckets: BucketPlan
    warmed: list[WarmedBucket]


class Worker:
    runner: Runner

    def __init__(self, resolved: ResolvedConfig, backend: Backend) -> None:
        self._resolved = resolved
        self._backend = backend
        backend.pads |= resolved.given_buckets is not None

    def profile(self) -> StartupReport:
        loaded = self._load()
        return self._report(loaded, self._plan_memory(loaded, profile=True), [])

    def start(self, force_warm_up: bool = False) -> StartupReport:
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
                self._build_runner(loaded, memory)
        if pads and skips_warm_up:
            logger.warning("VLLM_SKIP_WARMUP is set, so each bucket compiles when it is first used")
        if self._backend.recipe_cache:
            self._backend.recipe_cache.add_block_counts(memory.blocks)
        self.runner.start_serving()
        return self._report(loaded, memory, warmed)

    def start_cold(self) -> tuple[StartupReport, Rates]:
        """For timing a few steps: nothing is warmed up. The device's rates are measured while it is empty."""
        backend = self._backend
        budget = backend.memory_budget(self._resolved.config.gpu_memory_utilization)
        with backend.on_out_of_memory(_out_of_memory):
            rates = device_rates(backend, backend.group.all_min(budget - backend.memory_in_use()))
        loaded = self._load()
        memory = self._plan_memory(loaded, profile=backend.pads)
        self._build_runner(loaded, memory)
        return self._report(loaded, memory, []), rates

    def time_steps(self, sizes: Sequence[Bucket]) -> list[float]:
        return [step_seconds(self.runner, size) for size in sizes]

    def time_buckets(self) -> dict[Bucket, float]:
        return bucket_seconds(self.runner)

    def forward(self, step: StepPlan) -> dict[bytes, str]:
        return self.runner.forward(step)

    def sample(self, rows: Sequence[SamplingRow]) -> None:
        self.runner.sample(rows)

    def collect(self) -> StepOutput:
        return self.runner.collect()

    def stats(self) -> dict[str, Any]:
        return self.runner.stats() | {"device_memory_bytes": self._backend.memory_allocated()}

    def start_profile(self, folder: str) -> None:
        name = f"rank{self._backend.group.rank}"
        write = profiler.tensorboard_trace_handler(str(Path(folder).expanduser()), name, use_gzip=True)
        # Intel's stack replaces `ProfilerActivity` on import, and `supported_activities` omits the card.
        activities = [getattr(profiler.ProfilerActivity, name) for name in self._backend.profiled_devices]
        self._profiler = profiler.profile(activities=activities, on_trace_ready=write)
        self._profiler.start()

    def stop_profile(self) -> None:
        self._backend.synchronize()
        self._profiler.stop()
        del self._profiler

    def _report(self, loaded: LoadedModel, memory: MemoryPlan, warmed: list[WarmedBucket]) -> StartupReport:
        backend = self._backend
        return StartupReport(
            device=backend.name,
            dtype=str(backend.dtype).removeprefix("torch."),
            activation_dtype=str(backend.activation_dtype).removeprefix("torch."),
            pads=backend.pads,
            overlaps_steps=backend.overlaps_steps,
            weights_bytes=loaded.weights_bytes,
            memory=memory,
            bounds=self._resolved.bounds(memory.blocks),
            buckets=self._resolved.buckets(memory.blocks),
            warmed=warmed,
        )

    def _load(self) -> LoadedModel:
        return load_within_budget(self._resolved, self._backend)

    def _plan_memory(self, loaded: LoadedModel, profile: bool) -> MemoryPlan:
        planner = MemoryPlanner(loaded, self._resolved)
        with self._backend.on_out_of_memory(_out_of_memory):
            memory = planner.with_profile() if profile else planner.without_profile()
        if not memory.fits:
            raise planner.does_not_fit_error(memory)
        memory = planner.with_cached_recipes(memory)
        self._resolved.require_coverage(memory.blocks)
        logger.info("The caches have %d KV blocks and %d media blocks", *memory.blocks)
        if memory.without_graph:
            logger.warning(
                "The graphs of %d buckets do not fit. These are the least used, and are still compiled ahead",
                len(memory.without_graph),
            )
        elif env.graph_share() is not None and not memory.graph_bytes:
            logger.warning("VLLM_GRAPH_RESERVED_MEM has no effect: %s keeps no graphs", self._backend.name)
        return memory

    def _build_runner(self, loaded: LoadedModel, memory: MemoryPlan) -> None:
        resolved = self._resolved
        blocks = memory.blocks
        self.runner = Runner(loaded, resolved.bounds(blocks), resolved.buckets(blocks), blocks)
        self.runner.graphs.without_graph = memory.without_graph

    def _warm_up_within_budget(
        self, loaded: LoadedModel, memory: MemoryPlan
    ) -> tuple[MemoryPlan, list[WarmedBucket]]:
        """Recipes take memory that no profile sees. If the warm peak is too high, the caches shrink."""
        backend = self._backend
        planner = MemoryPlanner(loaded, self._resolved)
        for _ in range(_WARM_UP_ATTEMPTS):
            self._build_runner(loaded, memory)
            warmed = warm_up(self.runner)
            peak = backend.group.all_max(serving_peak(self.runner)) if backend.has_dedicated_memory else 0
            if peak <= memory.budget:
                return memory, warmed
            excess = format_bytes(peak - memory.budget)
            self.runner.graphs.drop(*Phase)
            del self.runner
            gc.collect()
            memory = planner.with_unprofiled_bytes(memory, peak - memory.peak)
            if not memory.fits:
                raise planner.does_not_fit_error(memory)
            self._resolved.require_coverage(memory.blocks)
            logger.warning(
                "The warm peak is %s over the budget, so the caches shrink and warm up again", excess
            )
        raise DoesNotFitError(
            f"with every bucket warm the peak stays {excess} over the budget; set num_gpu_blocks_override "
            f"below {memory.blocks.kv}, or lower max_num_seqs"
        )


def _out_of_memory() -> DoesNotFitError:
    return DoesNotFitError(
        "the device ran out of memory during start-up; lower gpu_memory_utilization, "
        "max_num_batched_tokens or max_num_seqs"
    )
