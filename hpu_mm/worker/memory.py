"""Decides how many blocks each cache gets, and which buckets get a graph."""

import copy
import gc
import logging
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace

from hpu_mm import env
from hpu_mm.backends.kernels import MAX_TENSOR_BYTES
from hpu_mm.bucketing.buckets import DECODE_PHASES, Bucket, Phase
from hpu_mm.errors import DoesNotFitError
from hpu_mm.runner.caches import BlockBytes, NumBlocks
from hpu_mm.runner.runner import LoadedModel, Runner
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.worker.profile import LIMITS_BY_PHASE, Profile, run_profile
from hpu_mm.worker.resolved_config import ResolvedConfig

logger = logging.getLogger(__name__)

_MAX_RECIPE_SHARE = 0.02  # of the budget
_MAX_GRAPH_SHARE = 0.25  # of the budget: beyond that, blocks serve better


@dataclass(frozen=True)
class MemoryPlan:
    budget: int
    blocks: NumBlocks
    block_bytes: BlockBytes
    profile: Profile
    lora_bytes: int = 0  # part of the profile's `resident`
    recipe_bytes: int = 0  # set aside: no profile sees them
    graph_bytes: int = 0
    without_graph: frozenset[Bucket] = frozenset()

    @property
    def cache_bytes(self) -> NumBlocks:
        return NumBlocks(self.blocks.kv * self.block_bytes.kv, self.blocks.media * self.block_bytes.media)

    @property
    def peak(self) -> int:
        compiled = self.recipe_bytes + self.graph_bytes
        return self.profile.resident + self.profile.activations + compiled + sum(self.cache_bytes)

    @property
    def cache_budget(self) -> int:
        """What weights, steps and graphs leave."""
        return self.budget - self.peak + sum(self.cache_bytes)

    @property
    def fits(self) -> bool:
        return self.peak <= self.budget


class MemoryPlanner:
    """Every rank runs one, and all come to the same plan."""

    def __init__(self, loaded: LoadedModel, resolved: ResolvedConfig) -> None:
        self._loaded = loaded
        self._resolved = resolved
        self._limits = resolved.limits
        config = resolved.config
        backend = loaded.backend
        self._override = config.num_gpu_blocks_override
        self._graph_share = env.graph_share()
        self._budget = backend.group.all_min(backend.memory_budget(config.gpu_memory_utilization))
        self._block_bytes = BlockBytes.of(resolved.spec, self._limits.block_size, backend.dtype.itemsize)
        self._request = resolved.largest_request
        self._min_blocks = resolved.min_blocks

    def without_profile(self) -> MemoryPlan:
        """What the limits can use, but at most half of the free memory: the rest is for the steps."""
        backend = self._loaded.backend
        profile = Profile(resident=backend.group.all_max(backend.memory_in_use()))
        minimum = self._memory_plan(self._min_blocks, profile)
        if not minimum.fits:
            return minimum
        return self._memory_plan(self._num_blocks((self._budget - profile.resident) // 2), profile)

    def for_one_request(self) -> MemoryPlan:
        """The least that can serve. It may not fit."""
        return self._memory_plan(self._min_blocks, self._profile(self._min_blocks, Phase, Profile()))

    def with_profile(self) -> MemoryPlan:
        """A decode step gathers blocks, so its peak grows with the caches. Hence the second pass."""
        addressable = self._addressable_blocks()
        if self._loaded.backend.has_dedicated_memory and any(map(operator.gt, self._min_blocks, addressable)):
            logger.warning(
                "Past %d KV blocks or %d media blocks, a cache is too large for a card's 32-bit offsets; "
                "lower num_gpu_blocks_override, max_model_len or limit_mm_per_prompt",
                *addressable,
            )
        minimum = self.for_one_request()
        if not minimum.fits:
            return minimum
        max_blocks = self._num_blocks(minimum.cache_budget)
        profile = copy.deepcopy(minimum.profile)
        if self._resolved.buckets(max_blocks).shapes != self._resolved.buckets(self._min_blocks).shapes:
            self._profile(max_blocks, DECODE_PHASES, profile)
        memory = self._refitted(max_blocks, profile)
        return memory if memory.fits else minimum

    def with_profile_of(self, other: MemoryPlan) -> MemoryPlan:
        return self._refitted(self._num_blocks(other.cache_budget), other.profile)

    def with_unprofiled_bytes(self, memory: MemoryPlan, size: int) -> MemoryPlan:
        """For `size` more bytes than `memory` foresaw. It sets twice that aside, for new recipes."""
        for margin in (2 * size, size):
            profile = replace(memory.profile, resident=memory.profile.resident + margin)
            if (smaller := self._refitted(memory.blocks, profile)).fits:
                return smaller
        return self._memory_plan(self._min_blocks, profile)

    def with_cached_recipes(self, memory: MemoryPlan) -> MemoryPlan:
        """The caches' sizes are part of every recipe, so one block more would miss the whole recipe cache.

        It takes those of an earlier start if they are close. A first start leaves a margin for the noise.
        """
        backend = self._loaded.backend
        if backend.recipe_cache is None:
            return memory
        earlier = [
            blocks
            for blocks in backend.recipe_cache.block_counts()
            if all(0.9 * own <= count <= own for count, own in zip(blocks, memory.blocks, strict=True))
            and all(map(operator.ge, blocks, self._min_blocks))
        ]
        with_margin = self._num_blocks(memory.cache_budget * 99 // 100)
        blocks = max(earlier, default=map(min, with_margin, memory.blocks))
        return self._memory_plan(NumBlocks(*map(backend.group.all_min, blocks)), memory.profile)

    def does_not_fit_error(self, memory: MemoryPlan) -> DoesNotFitError:
        profile = memory.profile
        blocks = memory.blocks
        caches = memory.cache_bytes
        needs = [
            (
                caches.kv,
                f"{blocks.kv} KV blocks",
                "num_gpu_blocks_override" if self._override else "max_model_len",
            ),
            (caches.media, f"{blocks.media} media blocks", "limit_mm_per_prompt"),
        ]
        if profile.step_peaks:
            phase = max(profile.step_peaks, key=profile.step_peaks.__getitem__)
            needs.append((profile.activations, f"the largest step ({phase.value})", LIMITS_BY_PHASE[phase]))
        listed = ", ".join(f"{format_bytes(size)} for {what}" for size, what, _ in needs if size)
        return DoesNotFitError(
            f"serving one longest request needs {format_bytes(memory.peak)}, and the budget is "
            f"{format_bytes(memory.budget)}: {format_bytes(profile.resident)} for weights and buffers, "
            f"{listed}; lower {max(needs)[2]}, or raise gpu_memory_utilization"
        )

    def _profile(self, blocks: NumBlocks, phases: Iterable[Phase], profile: Profile) -> Profile:
        """Runs the shapes of caches that large, on the null blocks alone."""
        resolved = self._resolved
        run_profile(
            Runner(self._loaded, resolved.bounds(blocks), resolved.buckets(blocks), NumBlocks(0, 0)),
            phases,
            profile,
        )
        gc.collect()  # the runner's stages refer to themselves
        return profile

    def _refitted(self, blocks: NumBlocks, profile: Profile) -> MemoryPlan:
        """With the caches that fit beside the steps and graphs of `blocks`."""
        cache_budget = self._memory_plan(blocks, profile).cache_budget
        return self._memory_plan(self._num_blocks(cache_budget), profile)

    def _memory_plan(self, blocks: NumBlocks, profile: Profile) -> MemoryPlan:
        """The most used buckets get graphs first."""
        buckets = self._resolved.buckets(blocks)
        adapters = self._loaded.model.adapters
        lora_bytes = adapters.nbytes if adapters else 0
        minimum = MemoryPlan(self._budget, self._min_blocks, self._block_bytes, profile, lora_bytes)
        recipe_bytes = min(
            len(buckets) * self._loaded.backend.recipe_bytes, int(_MAX_RECIPE_SHARE * self._budget)
        )
        minimum = replace(minimum, recipe_bytes=max(0, min(recipe_bytes, self._budget - minimum.peak)))
        graph_budget = _MAX_GRAPH_SHARE * self._budget
        if self._graph_share is not None:
            graph_budget = self._graph_share * minimum.cache_budget
        graph_budget = min(graph_budget, self._budget - minimum.peak)
        used = 0
        without_graph = set()
        for bucket in buckets.most_used_first():
            size = profile.graph_bytes(bucket)
            if size and used + size > graph_budget:
                without_graph.add(bucket)
            else:
                used += size
        return replace(minimum, blocks=blocks, graph_bytes=used, without_graph=frozenset(without_graph))

    def _num_blocks(self, budget: int) -> NumBlocks:
        """Both caches hold the same number of largest requests, up to `max_num_seqs`; KV gets the rest."""
        sizes = self._block_bytes
        request = self._request
        sequences = self._limits.max_num_seqs
        if self._override:
            media = (budget - self._override * sizes.kv) // max(sizes.media, 1)
        else:
            media = budget * request.media // (request.kv * sizes.kv + request.media * sizes.media)
        max_blocks = NumBlocks(sequences * request.kv, sequences * request.media)
        if self._loaded.backend.has_dedicated_memory:  # further KV blocks keep prefixes
            addressable = self._addressable_blocks()
            max_blocks = NumBlocks(addressable.kv, min(max_blocks.media, addressable.media))
        media = max(request.media, min(media, max_blocks.media))
        kv = min((budget - media * sizes.media) // sizes.kv, max_blocks.kv)
        return NumBlocks(self._override or max(request.kv, kv), media)

    def _addressable_blocks(self) -> NumBlocks:
        """Without the null block."""
        itemsize = self._loaded.backend.dtype.itemsize
        sizes = BlockBytes.of(self._resolved.spec, self._limits.block_size, itemsize, combine=max)
        return NumBlocks(*(MAX_TENSOR_BYTES // max(size, 1) - 1 for size in sizes))
