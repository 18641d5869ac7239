"""From a config to a warm engine. Whatever can be refused without the weights is refused first."""

import logging

from hpu_mm import env
from hpu_mm.backends.base import Backend
from hpu_mm.bucketing.defaults import default_plan
from hpu_mm.bucketing.plan_file import PlanFile
from hpu_mm.checkpoint import Checkpoint
from hpu_mm.config import EngineConfig
from hpu_mm.engine.core import Engine
from hpu_mm.engine.defaults import GenerationDefaults
from hpu_mm.errors import DoesNotFitError
from hpu_mm.inputs.requests import RequestBuilder
from hpu_mm.inputs.tokenizer import Tokenizer
from hpu_mm.layers.weights import TensorFiles, Weights
from hpu_mm.models import open_family
from hpu_mm.runner.memory import MemoryPlan, MemoryPlanner, largest_request, step_bounds
from hpu_mm.runner.profile import serving_peak
from hpu_mm.runner.runner import Runner, Setup
from hpu_mm.runner.warmup import WarmedBucket, warm_up
from hpu_mm.units import format_bytes

logger = logging.getLogger(__name__)


class Startup:
    """The stages are `load`, `plan_memory`, `allocate` and `warm_up`. `serve` runs them all."""

    def __init__(self, config: EngineConfig, backend: Backend) -> None:
        self.config, self.backend = config, backend
        self._skip_warmup = env.skip_warmup()
        self._plan_file = PlanFile.read(config.bucket_plan) if config.bucket_plan else None
        self._plan_for = self._plan_file.plan if self._plan_file else default_plan
        self._checkpoint = Checkpoint(config.model, config.revision)
        self._family = family = open_family(self._checkpoint, config.mm_processor_kwargs or {})
        self.limits = config.limits(family.spec.max_positions, takes_images=family.images is not None)
        self._check_room_for_one_request()
        self.tokenizer = Tokenizer(self._checkpoint)
        self.defaults = GenerationDefaults.read(self._checkpoint, self.tokenizer)
        self.requests = RequestBuilder(
            family, self.tokenizer, self.limits, self.defaults.end_ids, config.allowed_local_media_path
        )
        self.pads = backend.needs_static_shapes or self._plan_file is not None
        self.weights_bytes = 0

    def serve(self) -> Engine:
        setup = self.load(self.pads)
        memory = self.plan_memory(setup, profile=self.pads)
        runner = self.allocate(setup, memory)
        if self.pads and self._skip_warmup:
            logger.warning("VLLM_SKIP_WARMUP is set, so each bucket compiles when it is first used")
        elif self.pads:
            self.warm_up(runner, memory)
        return Engine(runner, self.tokenizer, self.config)

    def load(self, pads: bool) -> Setup:
        files, itemsize = TensorFiles(self._checkpoint.weight_files()), self.backend.dtype.itemsize
        room = self.backend.memory_budget(self.config.gpu_memory_utilization) - self.backend.memory_in_use()
        stored = files.parameters * itemsize
        too_large = DoesNotFitError(
            f"the weights of {self._checkpoint.name} take {format_bytes(stored)}, and the budget is "
            f"{format_bytes(max(room, 0))}; raise gpu_memory_utilization, "
            f"or use {'dtype bfloat16 or ' * (itemsize > 2)}a smaller model"
        )
        loads_all = self.limits.max_images or not self._family.images
        if loads_all and stored > room:
            raise too_large
        with self.backend.on_out_of_memory(lambda: too_large):
            model = self._family.load(Weights(files, self.backend), self.limits)
        self.weights_bytes = files.parameters_read * itemsize
        return Setup(model, self.backend, pads, self.config.encoder_graphs)

    def plan_memory(self, setup: Setup, profile: bool) -> MemoryPlan:
        planner = MemoryPlanner(setup, self.config, self.limits, self._plan_for)
        with self.backend.on_out_of_memory(_out_of_memory):
            memory = planner.with_profile() if profile else planner.without_profile()
        if self._plan_file:
            self._plan_file.require_coverage(step_bounds(setup.model.spec, self.limits, memory.pages))
        logger.info("The caches have %d KV pages and %d image pages", *memory.pages)
        return memory

    def allocate(self, setup: Setup, memory: MemoryPlan) -> Runner:
        bounds = step_bounds(setup.model.spec, self.limits, memory.pages)
        with self.backend.on_out_of_memory(_out_of_memory):
            return Runner(setup, bounds, self._plan_for(bounds), memory.pages)

    def warm_up(self, runner: Runner, memory: MemoryPlan) -> list[WarmedBucket]:
        with self.backend.on_out_of_memory(_out_of_memory):
            warmed = warm_up(runner)
            # Recipes take memory that no profile sees. If that is too much, fail now and not while serving.
            peak = serving_peak(runner) if self.backend.needs_static_shapes else 0
        if peak > memory.budget:
            logger.warning(
                "With every bucket warm the peak is %s over the budget; lower gpu_memory_utilization by that",
                format_bytes(peak - memory.budget),
            )
        return warmed

    def _check_room_for_one_request(self) -> None:
        spec, override = self._family.spec, self.config.num_gpu_blocks_override
        request = largest_request(spec, self.limits)
        if override and override < request.kv:
            raise DoesNotFitError(
                f"one request of max_model_len {self.limits.max_model_len} needs {request.kv} KV pages, and "
                f"num_gpu_blocks_override is {override}; raise that, or lower max_model_len"
            )
        if self._plan_file:
            self._plan_file.require_coverage(
                step_bounds(spec, self.limits, request._replace(kv=override or request.kv))
            )


def _out_of_memory() -> DoesNotFitError:
    return DoesNotFitError(
        "the device ran out of memory during start-up; lower gpu_memory_utilization, "
        "max_num_batched_tokens or max_num_seqs"
    )
