"""The engine's own memory planner, run on a card on paper."""

from dataclasses import dataclass, replace

from hpu_mm import env
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.planning.cost_model.devices import DeviceSpec
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.runner.runner import LoadedModel
from hpu_mm.worker.memory import MemoryPlan, MemoryPlanner
from hpu_mm.worker.model_loader import load_model
from hpu_mm.worker.resolved_config import ResolvedConfig

# vllm-gaudi's manual shows 72 buckets of a 32-layer model warmed up in 49 s, and the recipe cache
# cutting a warm-up from 66 s to 23 s.
_SECONDS_PER_BUCKET_AND_LAYER = 49 / 72 / 32
CACHED_SHARE = 23 / 66

LEFT_OUT = "Gaudi's shared workspace and the buffers of collectives"


@dataclass(frozen=True)
class Estimate:
    resolved: ResolvedConfig
    device: DeviceSpec
    memory: MemoryPlan
    loaded: LoadedModel

    @property
    def bounds(self) -> StepBounds:
        return self.resolved.bounds(self.memory.blocks)

    def roughly_with(self, resolved: ResolvedConfig) -> "Estimate":
        """For other limits, as if their steps took no more memory. It needs no profile run."""
        memory = MemoryPlanner(self.loaded, resolved).with_profile_of(self.memory)
        return replace(self, resolved=resolved, memory=memory)

    @property
    def weights_bytes(self) -> int:
        return self.loaded.weights_bytes

    @property
    def buckets(self) -> BucketPlan:
        return self.resolved.buckets(self.memory.blocks)

    @property
    def warmup_seconds(self) -> float:
        return (
            len(self.buckets)
            * max(32, len(self.resolved.spec.self_attention))
            * _SECONDS_PER_BUCKET_AND_LAYER
        )

    def at_once(self, request: NumBlocks) -> int:
        """How many such requests the caches hold. Spliced media leaves them once its prompt is through."""
        blocks = self.memory.blocks
        counts = [blocks.kv // request.kv]
        if self.resolved.spec.has_cross_attention and request.media:
            counts.append(blocks.media // request.media)
        return min(counts) if self.memory.fits else 0


def estimate(resolved: ResolvedConfig, device: DeviceSpec) -> Estimate:
    loaded = _load(resolved, device)
    return Estimate(resolved, device, MemoryPlanner(loaded, resolved).with_profile(), loaded)


def fits(resolved: ResolvedConfig, device: DeviceSpec) -> bool:
    planner = MemoryPlanner(_load(resolved, device), resolved)
    return planner.without_profile().fits and planner.for_one_request().fits


def _load(resolved: ResolvedConfig, device: DeviceSpec) -> LoadedModel:
    config = resolved.config
    graphs = not config.enforce_eager and env.lazy_mode() != "0"
    backend = MetaBackend(config.card_dtype, device.memory, config.tensor_parallel_size, graphs)
    return load_model(resolved, backend, TensorSource())
