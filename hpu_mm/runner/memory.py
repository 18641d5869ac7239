"""Decides how many pages each cache gets."""

import copy
import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.plan import BucketPlan, Phase
from hpu_mm.config import EngineConfig, Limits
from hpu_mm.errors import DoesNotFitError
from hpu_mm.models.protocol import ModelSpec
from hpu_mm.runner.caches import Pools, page_bytes
from hpu_mm.runner.profile import LIMITS_THAT_SIZE, Profile, run_profile
from hpu_mm.runner.runner import Runner, Setup
from hpu_mm.step import pages_for
from hpu_mm.units import format_bytes

_MOST_SLOTS = 2**31  # lazy mode computes indices in 32 bits


def largest_request(spec: ModelSpec, limits: Limits) -> Pools:
    """The pages that one request can need."""
    tiles = limits.max_images * spec.media.largest.num_pages if spec.media else 0
    if spec.media and not spec.media.cross_attention:  # each spliced slot is also a token of the prompt
        tiles = min(tiles, pages_for(limits.max_model_len, spec.media.page_size))
    return Pools(pages_for(limits.max_model_len, limits.block_size), tiles)


def step_bounds(spec: ModelSpec, limits: Limits, pages: Pools) -> StepBounds:
    most_tiles = largest_request(spec, limits).media
    if not (spec.media and most_tiles):
        return StepBounds(limits, spec.vocab_size, pages.kv)
    largest = spec.media.largest
    return StepBounds(
        limits,
        spec.vocab_size,
        pages.kv,
        pages.media,
        piece_tiles=min(most_tiles, max(len(piece.tiles) for piece in largest.pieces)),
        item_tiles=min(most_tiles, largest.num_pages),
        cross_attention=spec.media.cross_attention,
    )


@dataclass(frozen=True)
class MemoryPlan:
    budget: int
    pages: Pools
    page_bytes: Pools
    profile: Profile
    graph_bytes: int

    @property
    def peak(self) -> int:
        caches = _bytes(self.pages, self.page_bytes)
        return self.profile.resident + self.profile.activations + self.graph_bytes + caches


def _bytes(pages: Pools, page_bytes: Pools) -> int:
    return pages.kv * page_bytes.kv + pages.media * page_bytes.media


class MemoryPlanner:
    def __init__(
        self, setup: Setup, config: EngineConfig, limits: Limits, plan_for: Callable[[StepBounds], BucketPlan]
    ) -> None:
        self._setup, self._limits, self._plan_for = setup, limits, plan_for
        self._spec, self._override = setup.model.spec, config.num_gpu_blocks_override
        self._budget = setup.backend.memory_budget(config.gpu_memory_utilization)
        self._page_bytes = page_bytes(self._spec, limits.block_size, setup.backend.dtype.itemsize)
        self._request = largest_request(self._spec, limits)
        self._fewest = Pools(self._override or self._request.kv, self._request.media)

    def without_profile(self) -> MemoryPlan:
        """What the limits can use, but at most half of the free memory: the rest is for the steps."""
        profile = Profile(resident=self._setup.backend.memory_in_use())
        self._require_fit(self._memory_plan(self._fewest, profile))
        return self._memory_plan(self._split((self._budget - profile.resident) // 2), profile)

    def with_profile(self) -> MemoryPlan:
        """A decode step gathers pages, so its peak grows with the caches. Hence the second pass."""
        small = Profile()
        self._profile(self._fewest, Phase, small)
        fewest = self._require_fit(self._memory_plan(self._fewest, small))

        hoped = self._split(self._budget - small.total(self._plan(self._fewest)))
        large = copy.deepcopy(small)
        if self._plan(hoped).shapes != self._plan(self._fewest).shapes:
            self._profile(hoped, (Phase.DECODE, Phase.CROSS_DECODE), large)
        plan = self._memory_plan(self._split(self._budget - large.total(self._plan(hoped))), large)
        return plan if plan.peak <= self._budget else fewest

    def _plan(self, pages: Pools) -> BucketPlan:
        return self._plan_for(step_bounds(self._spec, self._limits, pages))

    def _profile(self, pages: Pools, phases: Iterable[Phase], profile: Profile) -> None:
        """Runs the shapes of caches that large, on the spare pages alone."""
        bounds = step_bounds(self._spec, self._limits, pages)
        run_profile(Runner(self._setup, bounds, self._plan_for(bounds), Pools(0, 0)), phases, profile)
        gc.collect()  # the runner's stages refer to themselves

    def _memory_plan(self, pages: Pools, profile: Profile) -> MemoryPlan:
        return MemoryPlan(self._budget, pages, self._page_bytes, profile, profile.graphs(self._plan(pages)))

    def _split(self, room: int) -> Pools:
        """Both caches hold the same number of largest requests, up to `max_num_seqs`; KV gets the rest."""
        sizes, request, sequences = self._page_bytes, self._request, self._limits.max_num_seqs
        if self._override:
            media = (room - self._override * sizes.kv) // max(sizes.media, 1)
        else:
            media = room * request.media // _bytes(request, sizes)
        media = max(request.media, min(media, sequences * request.media))
        usable = _MOST_SLOTS // self._limits.block_size - 1
        if not self._setup.backend.owns_its_memory:
            usable = sequences * request.kv
        kv = min((room - media * sizes.media) // sizes.kv, usable)
        return Pools(self._override or max(request.kv, kv), media)

    def _require_fit(self, plan: MemoryPlan) -> MemoryPlan:
        if plan.peak <= plan.budget:
            return plan
        profile, pages, sizes = plan.profile, plan.pages, plan.page_bytes
        kv_limit = "num_gpu_blocks_override" if self._override else "max_model_len"
        needs = [
            (pages.kv * sizes.kv, f"{pages.kv} KV pages", kv_limit),
            (pages.media * sizes.media, f"{pages.media} image pages", "limit_mm_per_prompt"),
            (plan.graph_bytes, "graphs", "the number of buckets, or set enforce_eager"),
        ]
        if profile.step_peaks:
            phase = max(profile.step_peaks, key=profile.step_peaks.__getitem__)
            needs.append((profile.activations, f"the largest step ({phase.value})", LIMITS_THAT_SIZE[phase]))
        listed = ", ".join(f"{format_bytes(size)} for {what}" for size, what, _ in needs if size)
        raise DoesNotFitError(
            f"serving one longest request needs {format_bytes(plan.peak)}, and the budget is "
            f"{format_bytes(plan.budget)}: {format_bytes(profile.resident)} for weights and buffers, "
            f"{listed}; lower {max(needs)[2]}, or raise gpu_memory_utilization"
        )
