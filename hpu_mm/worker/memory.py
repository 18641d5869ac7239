"""The memory planner decides how many blocks each cache gets, and which buckets get a captured graph."""

import copy
import gc
import logging
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

from hpu_mm import env
from hpu_mm.backends.kernels import MAX_TENSOR_BYTES
from hpu_mm.bucketing.buckets import DECODE_PHASES, Bucket, Phase
from hpu_mm.errors import DoesNotFitError
from hpu_mm.runner.caches import BlockBytes, NumBlocks
from hpu_mm.runner.runner import LoadedModel, Runner
from hpu_mm.spec import TOKEN_CACHES, CacheKind
from hpu_mm.utils.numbers import cdiv, format_bytes
from hpu_mm.worker.profile import LIMITS_BY_PHASE, Profile, run_profile
from hpu_mm.worker.resolved_config import ResolvedConfig

logger = logging.getLogger(__name__)

_MAX_RECIPE_SHARE = 0.02  # At most this fraction of the budget is set aside for compiled recipes.
# Unless VLLM_GRAPH_RESERVED_MEM is set, graphs get at most this fraction of the budget. Beyond that, cache
# blocks help more.
_MAX_GRAPH_SHARE = 0.25
# The window cache has room for this many sequences for each longest request that the KV cache holds. Most
# requests are far shorter than the limit, but still fill their window.
_WINDOWS_PER_REQUEST = 1.75
_MIN_WINDOW_SHARE = 0.5  # The window cache also has room for at least this share of `max_num_seqs`.
# Snapshots of recurrent states get this share of the caches' memory beside the running sequences' states. A
# snapshot is useless without its prefix's keys and values, so those get the larger part.
_SNAPSHOT_SHARE = 0.25
# There are at most this many snapshots for each of `max_num_seqs`, which counts as at least `_MIN_CHATS`.
_SNAPSHOTS_PER_SEQUENCE = 4
_MIN_CHATS = 8


class DrafterMemory(NamedTuple):
    """A `DrafterMemory` is a draft model's part of its target's memory plan. Sizes are bytes."""

    plan: "MemoryPlan"
    weights_bytes: int  # The target's `profile.resident` already includes these weights.
    buffer_bytes: int

    @property
    def held_bytes(self) -> int:
        """Returns the memory that the drafter holds between steps, apart from its weights."""
        return self.buffer_bytes + self.plan.recipe_bytes + self.plan.graph_bytes + sum(self.plan.cache_bytes)


@dataclass(frozen=True)
class MemoryPlan:
    """A memory plan divides one device's budget among weights, steps, graphs and caches. Sizes are bytes."""

    budget: int
    blocks: NumBlocks
    block_bytes: BlockBytes
    profile: Profile
    lora_bytes: int = 0  # This is the LoRA slots' size, which `profile.resident` already includes.
    recipe_bytes: int = 0  # This is set aside for compiled recipes, which the profile run cannot see.
    graph_bytes: int = 0
    without_graph: frozenset[Bucket] = frozenset()  # These buckets have no memory for a graph.
    snapshots: int = 0  # The state cache has this many blocks beyond those of the running sequences.
    drafter: DrafterMemory | None = None

    @property
    def cache_bytes(self) -> NumBlocks:
        """Returns the total bytes of each cache."""
        return NumBlocks(*map(operator.mul, self.blocks, self.block_bytes))

    @property
    def activations(self) -> int:
        """Returns the peak memory of the largest step. A draft model's steps take turns with the target's."""
        return max(self.profile.activations, self.drafter.plan.activations if self.drafter else 0)

    @property
    def peak(self) -> int:
        """Returns the bytes that the plan expects to be in use during the largest step."""
        compiled = self.recipe_bytes + self.graph_bytes
        drafter = self.drafter.held_bytes if self.drafter else 0
        return self.profile.resident + self.activations + compiled + sum(self.cache_bytes) + drafter

    @property
    def cache_budget(self) -> int:
        """Returns the bytes left for the caches after weights, activations, recipes and graphs."""
        return self.budget - self.peak + sum(self.cache_bytes)

    @property
    def fits(self) -> bool:
        return self.peak <= self.budget


class MemoryPlanner:
    """The memory planner profiles a loaded model, and sizes its caches to fill the memory budget.

    Every rank runs a planner. They combine their measurements in collectives, so all reach the same plan.
    """

    def __init__(self, loaded: LoadedModel, resolved: ResolvedConfig, budget: int | None = None) -> None:
        """`budget` limits the plan to a part of the device's budget, as for a draft model."""
        self._loaded = loaded
        self._resolved = resolved
        self._limits = resolved.limits
        config = resolved.config
        backend = loaded.backend
        self._override = config.num_gpu_blocks_override
        self._graph_share = env.graph_share()
        self._device_budget = backend.group.all_min(backend.memory_budget(config.gpu_memory_utilization))
        self._budget = self._device_budget if budget is None else budget
        self._drafter: DrafterMemory | None = None  # Every plan leaves room for this draft model.
        self._block_bytes = BlockBytes.of(
            resolved.spec,
            self._limits.block_size,
            backend.dtype.itemsize,
            state_itemsize=backend.state_dtype.itemsize,
        )
        self._min_blocks = resolved.min_blocks

    def without_profile(self) -> MemoryPlan:
        """Returns a plan made without a profile run, for a back end that does not pad.

        The caches get what the limits can use, up to half of the free memory, which leaves the rest for
        activations. They always hold one largest request; if that does not fit, the plan's `fits` is False.
        """
        backend = self._loaded.backend
        profile = Profile(resident=backend.group.all_max(backend.memory_in_use()))
        minimum = self.smallest(profile)
        if not minimum.fits:
            return minimum
        return self._memory_plan(self._num_blocks(minimum.cache_budget // 2), profile)

    def smallest(self, profile: Profile) -> MemoryPlan:
        """Returns the plan whose caches hold one largest request, which may not fit."""
        return self._memory_plan(self._min_blocks, profile)

    def for_one_request(self) -> MemoryPlan:
        """Profiles every phase, and returns the smallest plan that can serve, which may not fit."""
        return self.smallest(self._profile(self._min_blocks, Phase, Profile()))

    def with_profile(self) -> MemoryPlan:
        """Runs the profile, and returns the plan with the largest caches that fit, or else the smallest."""
        addressable = self._addressable_blocks()
        if self._loaded.backend.has_dedicated_memory and any(
            self._min_blocks[cache] > addressable[cache] for cache in TOKEN_CACHES
        ):
            logger.warning(
                "Past %d KV blocks or %d media blocks, a cache is too large for a card's 32-bit offsets; "
                "lower num_gpu_blocks_override, max_model_len or limit_mm_per_prompt",
                *addressable[:2],
            )
        if self._loaded.backend.has_dedicated_memory and self._min_blocks.state > addressable.state:
            logger.warning(
                "Past %d blocks, the state cache is too large for a card's 32-bit offsets; "
                "lower max_num_seqs or num_state_snapshots",
                addressable.state,
            )
        minimum = self.for_one_request()
        return self.grown(minimum) if minimum.fits else minimum

    def grown(self, smallest: MemoryPlan) -> MemoryPlan:
        """Returns the plan with the largest caches that fit, given the profiled plan for one request.

        A decode step's peak memory grows with the blocks that it reads, and so with the caches. The decode
        phases are therefore profiled a second time, at the cache sizes that the first pass allows.
        """
        max_blocks = self._num_blocks(smallest.cache_budget)
        profile = copy.deepcopy(smallest.profile)
        decodes = not self._limits.is_pooling
        if decodes and self._decode_sizes(max_blocks) != self._decode_sizes(self._min_blocks):
            self._profile(max_blocks, DECODE_PHASES, profile)
        memory = self._refitted(max_blocks, profile)
        return memory if memory.fits else smallest

    def with_profile_of(self, other: MemoryPlan) -> MemoryPlan:
        """Returns a plan for this planner's limits that reuses the profile of another plan."""
        return self._refitted(self._num_blocks(other.cache_budget), other.profile)

    def with_unprofiled_bytes(self, memory: MemoryPlan, size: int) -> MemoryPlan:
        """Returns a plan with smaller caches, after warm-up used `size` more bytes than `memory` expected.

        If possible, twice that size is set aside, because resized caches compile new recipes. If even `size`
        cannot be spared, the result is the smallest plan, and the caller must check its `fits`.
        """
        for margin in (2 * size, size):
            profile = replace(memory.profile, resident=memory.profile.resident + margin)
            if (smaller := self._refitted(memory.blocks, profile)).fits:
                return smaller
        return self.smallest(profile)

    def with_cached_recipes(self, memory: MemoryPlan) -> MemoryPlan:
        """Returns the plan with its cache sizes adjusted so that the recipe cache on disk can be reused.

        The caches' sizes are part of every recipe, so one block more would miss the whole recipe cache. The
        plan takes the sizes of an earlier start if they are at most 10% smaller. Otherwise it leaves 1% of
        the cache budget unused, so that a later start with slightly less free memory still fits the same
        sizes.
        """
        backend = self._loaded.backend
        if backend.recipe_cache is None:
            return memory
        earlier = [
            blocks
            for blocks in backend.recipe_cache.block_counts(self._resolved.is_drafter)
            if all(0.9 * most <= count <= most for count, most in zip(blocks, memory.blocks, strict=True))
            and all(map(operator.ge, blocks, self._min_blocks))
        ]
        with_margin = self._num_blocks(memory.cache_budget * 99 // 100)
        blocks = max(earlier, default=map(min, with_margin, memory.blocks))
        return self._memory_plan(NumBlocks(*map(backend.group.all_min, blocks)), memory.profile)

    def does_not_fit_error(self, memory: MemoryPlan) -> DoesNotFitError:
        """Returns the error for a plan over its budget, which lists the needs and the setting to lower."""
        profile = memory.profile
        blocks = memory.blocks
        caches = memory.cache_bytes
        needs = [
            (
                caches.kv,
                f"{blocks.kv} KV blocks",
                "num_gpu_blocks_override" if self._override else "max_model_len",
            ),
            (caches.window, f"{blocks.window} window blocks", "max_num_batched_tokens"),
            (caches.media, f"{blocks.media} media blocks", "limit_mm_per_prompt"),
            *self._state_needs(memory),
        ]
        if profile.step_peaks:
            phase = max(profile.step_peaks, key=profile.step_peaks.__getitem__)
            needs.append((profile.activations, f"the largest step ({phase.value})", LIMITS_BY_PHASE[phase]))
        fix = "raise gpu_memory_utilization"
        if drafter := memory.drafter:
            held = drafter.held_bytes + memory.activations - profile.activations
            needs.append((held, "the draft model's caches and steps", "max_model_len or max_num_seqs"))
            fix += ", or choose a smaller draft model"
        listed = ", ".join(f"{format_bytes(size)} for {what}" for size, what, _ in needs if size)
        return DoesNotFitError(
            f"serving one longest request needs {format_bytes(memory.peak)}, and the budget is "
            f"{format_bytes(memory.budget)}: {format_bytes(profile.resident)} for weights and buffers, "
            f"{listed}; lower {max(needs)[2]}, or {fix}"
        )

    def _state_needs(self, memory: MemoryPlan) -> list[tuple[int, str, str]]:
        """Returns the bytes, a description and the setting to lower, for the states and for the snapshots."""
        size = memory.block_bytes.state
        states = memory.blocks.state - memory.snapshots
        is_given = memory.snapshots == self._resolved.config.num_state_snapshots
        snapshots_limit = "num_state_snapshots" if is_given else "max_num_prefill_seqs"
        return [
            (states * size, f"{states} recurrent states", "max_num_seqs"),
            (memory.snapshots * size, f"{memory.snapshots} snapshots", snapshots_limit),
        ]

    def _profile(self, blocks: NumBlocks, phases: Iterable[Phase], profile: Profile) -> Profile:
        """Profiles the buckets that caches of `blocks` would have, and returns the updated `profile`.

        Profiling needs little memory for the caches themselves. Most phases run on the null blocks alone.
        In-place decode reads a stand-in for the caches, which is as large as one layer's part of them.
        """
        resolved = self._resolved
        bounds = resolved.bounds(blocks)
        in_place = DECODE_PHASES if bounds.decodes_in_place and self._loaded.backend.pads else ()
        for is_in_place, run in groupby(phases, in_place.__contains__):
            read = self._decode_sizes(blocks)[1] if is_in_place else NumBlocks(0, 0)
            runner = Runner(self._loaded, bounds, resolved.buckets(blocks), read, stand_in_caches=is_in_place)
            run_profile(runner, run, profile)
            del runner
            gc.collect()  # The runner's stages are in reference cycles, which keep their tensors alive.
        return profile

    def _decode_sizes(self, blocks: NumBlocks) -> tuple[list[Bucket], NumBlocks]:
        """Returns the largest decode buckets for caches of `blocks`, and the most blocks that one reads."""
        bounds = self._resolved.bounds(blocks)
        buckets = self._resolved.buckets(blocks)
        largest = buckets.largest(Phase.DECODE) + buckets.largest(Phase.VERIFY)
        read = NumBlocks(
            max(bucket.shape[-1] for bucket in largest),
            blocks.media if bounds.attends_to_media else 0,
            max(map(bounds.window_blocks_in, largest)),
        )
        return largest + buckets.largest(Phase.CROSS_DECODE) + buckets.largest(Phase.CROSS_VERIFY), read

    def _refitted(self, blocks: NumBlocks, profile: Profile) -> MemoryPlan:
        """Returns a plan whose caches fill the memory left by the recipes and graphs that `blocks` needs."""
        cache_budget = self._memory_plan(blocks, profile).cache_budget
        return self._memory_plan(self._num_blocks(cache_budget), profile)

    def _memory_plan(self, blocks: NumBlocks, profile: Profile) -> MemoryPlan:
        """Returns the plan for caches of `blocks`, with memory set aside for recipes and graphs.

        The most used buckets get graphs first. Neither recipes nor graphs may take the memory that the
        smallest caches need.
        """
        buckets = self._resolved.buckets(blocks)
        adapters = self._loaded.model.adapters
        lora_bytes = adapters.nbytes if adapters else 0
        minimum = MemoryPlan(self._budget, self._min_blocks, self._block_bytes, profile, lora_bytes)
        minimum = replace(minimum, drafter=self._drafter)
        recipe_bytes = min(
            len(buckets) * self._loaded.backend.recipe_bytes, int(_MAX_RECIPE_SHARE * self._device_budget)
        )
        minimum = replace(minimum, recipe_bytes=max(0, min(recipe_bytes, self._budget - minimum.peak)))
        graph_budget = _MAX_GRAPH_SHARE * self._device_budget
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
        snapshots = max(0, blocks.state - self._resolved.running_states)
        return replace(
            minimum,
            blocks=blocks,
            graph_bytes=used,
            without_graph=frozenset(without_graph),
            snapshots=snapshots,
        )

    def _num_blocks(self, budget: int) -> NumBlocks:
        """Divides `budget` bytes among the caches, and returns their numbers of blocks."""
        state = self._state_blocks(budget)
        return self._token_blocks(budget - state * self._block_bytes.state)._replace(state=state)

    def _state_blocks(self, budget: int) -> int:
        """Returns the state cache's part of a budget for all caches, in blocks.

        Snapshots never take the memory that one largest request needs in the other caches.
        """
        least = self._min_blocks
        config = self._resolved.config
        if not least.state or not config.enable_prefix_caching or config.num_state_snapshots:
            return least.state
        size = self._block_bytes.state
        running = self._resolved.running_states
        share = int(_SNAPSHOT_SHARE * (budget // size - running))
        wanted = running + min(share, _SNAPSHOTS_PER_SEQUENCE * max(self._limits.max_num_seqs, _MIN_CHATS))
        spare = (budget - sum(map(operator.mul, least, self._block_bytes))) // size
        return max(least.state, min(wanted, least.state + spare, self._addressable_blocks().state))

    def _token_blocks(self, budget: int) -> NumBlocks:
        """Divides `budget` bytes among the caches of keys, values and media.

        After any window cache has had its part, the other two hold the same number of largest requests, at
        least one and at most `max_num_seqs`. On a device with dedicated memory, the KV cache also gets the
        rest. `num_gpu_blocks_override` instead fixes the sizes of all but the encoder cache.
        """
        sizes = self._block_bytes
        least = self._min_blocks
        # Blocks that have left a window serve the prefix cache, so a window lowers no cache's largest size.
        limits = self._limits
        whole = limits.max_num_seqs * cdiv(limits.max_model_len, limits.block_size)
        most = NumBlocks(whole, limits.max_num_seqs * least.media, whole)
        if self._loaded.backend.has_dedicated_memory:  # The extra blocks serve the prefix cache.
            addressable = self._addressable_blocks()
            most = addressable._replace(media=min(most.media, addressable.media))

        def fitted(cache: CacheKind, available: int | Fraction) -> int:
            return max(least[cache], min(int(available // max(sizes[cache], 1)), most[cache]))

        if self._override:
            rest = budget - least.kv * sizes.kv - least.window * sizes.window
            return least._replace(media=fitted(CacheKind.MEDIA, rest))
        window = fitted(CacheKind.WINDOW, self._window_blocks(budget) * sizes.window) if least.window else 0
        requests = Fraction(budget - window * sizes.window, least.kv * sizes.kv + least.media * sizes.media)
        media = fitted(CacheKind.MEDIA, requests * least.media * sizes.media)
        budget -= media * sizes.media
        kv = fitted(CacheKind.KV, budget - window * sizes.window)
        if least.window:  # The window cache takes what is left, but could never use more than `kv` blocks.
            window = min(kv, fitted(CacheKind.WINDOW, budget - kv * sizes.kv))
        return NumBlocks(kv, media, window)

    def _window_blocks(self, budget: int) -> int:
        """Returns the window cache's part of a budget for all caches, in blocks.

        The part limits how many sequences run at once, and the rest limits their total length. No part suits
        all traffic, so `window_cache_seqs` overrides the choice.
        """
        sizes = self._block_bytes
        request = self._min_blocks._replace(state=0)
        window = self._resolved.bounds(request).blocks_read(CacheKind.WINDOW)
        chunk = request.window - window  # Only a prompt in prefill holds a chunk, so this is counted once.
        share = request._replace(window=round(_WINDOWS_PER_REQUEST * window))
        requests = (budget - chunk * sizes.window) / sum(map(operator.mul, share, sizes))
        default = max(requests * share.window, _MIN_WINDOW_SHARE * self._limits.max_num_seqs * window)
        given = self._resolved.config.window_cache_seqs
        # With more blocks than the KV cache, the window cache would hold nothing more.
        return min(chunk + int(given * window if given else default), budget // (sizes.kv + sizes.window))

    def _addressable_blocks(self) -> NumBlocks:
        """Returns how many blocks of each cache a card's 32-bit offsets reach, less the null block."""
        itemsize = self._loaded.backend.dtype.itemsize
        sizes = BlockBytes.of(self._resolved.spec, self._limits.block_size, itemsize, combine=max)
        return NumBlocks(*(MAX_TENSOR_BYTES // max(size, 1) - 1 for size in sizes))
