"""Estimates a model's memory by running the engine's memory planner on meta tensors, which hold no data."""

from dataclasses import dataclass, replace

from hpu_mm import env
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan
from hpu_mm.errors import ConfigError
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.planning.cost_model.devices import DeviceSpec
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.runner.runner import LoadedModel
from hpu_mm.spec import ModelSpec
from hpu_mm.worker.drafter_config import DrafterConfig
from hpu_mm.worker.drafter_memory import LoadedDrafter, memory_planner
from hpu_mm.worker.memory import MemoryPlan
from hpu_mm.worker.model_loader import load_model
from hpu_mm.worker.resolved_config import ResolvedConfig

# In vllm-gaudi's manual, a 32-layer model warms up 72 buckets in 49 s.
_SECONDS_PER_BUCKET_AND_LAYER = 49 / 72 / 32
CACHED_SHARE = 23 / 66  # In the same manual, a full recipe cache cuts a warm-up from 66 s to 23 s.

# Reports name this memory as not counted by the estimate.
LEFT_OUT = "Gaudi's shared workspace and the buffers of collectives"


@dataclass(frozen=True)
class MemoryEstimate:
    """A memory estimate holds the memory plan that the engine would make for a model on a given card."""

    resolved: ResolvedConfig
    device: DeviceSpec
    memory: MemoryPlan
    loaded: LoadedModel
    drafter: LoadedDrafter | None = None

    @property
    def bounds(self) -> StepBounds:
        return self.resolved.bounds(self.memory.blocks)

    def with_same_profile(self, resolved: ResolvedConfig) -> "MemoryEstimate":
        """Returns a quick estimate for other limits, which reuses this estimate's profile run.

        The result is rough, because it assumes that steps under the other limits have the same peak memory.
        """
        drafter = self.drafter and self.drafter._replace(resolved=self.drafter.resolved.following(resolved))
        memory = memory_planner(self.loaded, resolved, drafter).with_profile_of(self.memory)
        return replace(self, resolved=resolved, memory=memory, drafter=drafter)

    @property
    def weights_bytes(self) -> int:
        return self.loaded.weights_bytes

    @property
    def buckets(self) -> BucketPlan:
        return self.resolved.buckets(self.memory.blocks)

    @property
    def drafter_buckets(self) -> BucketPlan:
        """Returns the draft model's buckets, or an empty plan if there is no draft model."""
        if not (self.drafter and self.memory.drafter):
            return BucketPlan({})
        return self.drafter.resolved.buckets(self.memory.drafter.plan.blocks)

    @property
    def warmup_seconds(self) -> float:
        """Estimates the warm-up time of the model and of any draft model."""
        drafter = _warmup_seconds(self.drafter.resolved.spec, self.drafter_buckets) if self.drafter else 0
        return _warmup_seconds(self.resolved.spec, self.buckets) + drafter

    def max_concurrent(self, request: NumBlocks) -> int:
        """Returns how many requests of `request` blocks fit in the caches, or 0 if the model does not fit.

        A sliding window holds a prefill chunk's blocks for only one request at a time. The encoder cache
        limits only cross-attention models, because other models free a request's media after its prefill.
        Recurrent states are counted as sharing the KV cache's memory, since a larger `max_num_seqs` takes
        them from there.
        """
        blocks = self.memory.blocks
        bounds = self.bounds
        counts = [
            1 + (blocks[cache] - request[cache]) // min(request[cache], bounds.blocks_read(cache))
            for cache in bounds.windows
        ]
        if self.resolved.spec.has_cross_attention and request.media:
            counts.append(blocks.media // request.media)
        if request.state:
            sizes = self.memory.block_bytes
            shared = blocks.kv * sizes.kv + (blocks.state - self.memory.snapshots) * sizes.state
            counts.append(shared // (request.kv * sizes.kv + request.state * sizes.state))
        return min(counts) if self.memory.fits else 0


def estimate_memory(resolved: ResolvedConfig, device: DeviceSpec) -> MemoryEstimate:
    """Profiles the model on meta tensors, and returns the resulting memory plan for `device`."""
    loaded, drafter = _load(resolved, device)
    memory = memory_planner(loaded, resolved, drafter).with_profile()
    return MemoryEstimate(resolved, device, memory, loaded, drafter)


def fits(resolved: ResolvedConfig, device: DeviceSpec) -> bool:
    """Returns whether the weights, the largest steps and the caches for one request fit on `device`."""
    loaded, drafter = _load(resolved, device)
    planner = memory_planner(loaded, resolved, drafter)
    return planner.without_profile().fits and planner.for_one_request().fits


def parallel_sizes(resolved: ResolvedConfig) -> list[int]:
    """Returns the tensor-parallel sizes that can split both the model and its drafter, if it has one."""

    def splits(size: int) -> bool:
        split = resolved.with_settings(tensor_parallel_size=size)
        try:
            _ = split.spec, DrafterConfig.of(split)
        except ConfigError:
            return False
        return True

    sizes = resolved.family.parallel_sizes
    return list(filter(splits, sizes)) if resolved.config.speculation else sizes


def _warmup_seconds(spec: ModelSpec, buckets: BucketPlan) -> float:
    """Estimates a warm-up time from the numbers of buckets and layers, counting at least 32 layers."""
    layers = len(spec.self_attention) + len(spec.recurrent_layers)
    return len(buckets) * max(32, layers) * _SECONDS_PER_BUCKET_AND_LAYER


def _load(resolved: ResolvedConfig, device: DeviceSpec) -> tuple[LoadedModel, LoadedDrafter | None]:
    """Builds one rank's part of the model and of any draft model on meta tensors, reading no weights."""
    config = resolved.config
    graphs = not config.enforce_eager and env.lazy_mode() != "0"
    backend = MetaBackend(config.card_dtype, device.memory, config.tensor_parallel_size, graphs)
    loaded = load_model(resolved, backend, TensorSource())
    drafter = DrafterConfig.of(resolved)
    return loaded, LoadedDrafter(load_model(drafter, backend, TensorSource()), drafter) if drafter else None
