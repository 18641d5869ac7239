"""This module divides a device's memory between a target and its draft model."""

import operator
from dataclasses import replace
from typing import NamedTuple

from hpu_mm.backends.base import Backend
from hpu_mm.errors import DoesNotFitError
from hpu_mm.runner.runner import LoadedModel
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.worker.drafter_config import DrafterConfig, blaming_the_drafter
from hpu_mm.worker.memory import DrafterMemory, MemoryPlan, MemoryPlanner
from hpu_mm.worker.model_loader import estimated_bytes
from hpu_mm.worker.resolved_config import ResolvedConfig


class LoadedDrafter(NamedTuple):
    """A `LoadedDrafter` is a draft model with its weights on the target's device."""

    loaded: LoadedModel
    resolved: DrafterConfig


def require_room_for_weights(drafter: DrafterConfig, backend: Backend) -> None:
    """Raises `DoesNotFitError` if the target's weights fit, but not together with the drafter's."""
    budget = backend.memory_budget(drafter.config.gpu_memory_utilization) - backend.memory_in_use()
    target_bytes = estimated_bytes(drafter.target, backend)
    with blaming_the_drafter(drafter.checkpoint.name):
        if (size := estimated_bytes(drafter, backend)) > budget - target_bytes >= 0:
            raise DoesNotFitError(
                f"its weights take {format_bytes(size)} a device, and the target's leave "
                f"{format_bytes(budget - target_bytes)} of the budget; choose a smaller drafter, use the "
                "method ngram, or raise tensor_parallel_size or gpu_memory_utilization"
            )


def memory_planner(
    loaded: LoadedModel, resolved: ResolvedConfig, drafter: LoadedDrafter | None
) -> MemoryPlanner:
    """Returns the planner for a loaded model, and for its draft model if it has one."""
    return _PairPlanner(loaded, resolved, drafter) if drafter else MemoryPlanner(loaded, resolved)


class _PairPlanner(MemoryPlanner):
    """This planner plans the drafter within a part of the budget, and then the target in the rest.

    The memory that the two smallest plans leave is divided by the bytes that one longest request takes in
    each model, so both hold about the same number of tokens.
    """

    def __init__(self, loaded: LoadedModel, resolved: ResolvedConfig, drafter: LoadedDrafter) -> None:
        super().__init__(loaded, resolved)
        self._model = drafter
        self._in_use = loaded.backend.group.all_max(loaded.backend.memory_in_use())

    def without_profile(self) -> MemoryPlan:
        wanted = self._drafter_planner(0).without_profile()
        self._adopt(wanted)
        if not (smallest := self.smallest(wanted.profile)).fits:
            return smallest
        self._adopt(self._drafter_planner(self._drafter_budget(wanted, smallest)).without_profile())
        return super().without_profile()

    def for_one_request(self) -> MemoryPlan:
        with blaming_the_drafter(self._model.resolved.checkpoint.name):
            self._adopt(self._drafter_planner(0).for_one_request())
        return super().for_one_request()

    def grown(self, smallest: MemoryPlan) -> MemoryPlan:
        assert smallest.drafter is not None
        wanted = self._drafter_planner(self._budget).smallest(smallest.drafter.plan.profile)
        planner = self._drafter_planner(self._drafter_budget(wanted, smallest))
        with blaming_the_drafter(self._model.resolved.checkpoint.name):
            self._adopt(planner.grown(planner.smallest(wanted.profile)))
        return super().grown(self.smallest(smallest.profile))

    def with_profile_of(self, other: MemoryPlan) -> MemoryPlan:
        assert other.drafter is not None
        self._adopt(self._drafter_planner(other.drafter.plan.budget).with_profile_of(other.drafter.plan))
        return super().with_profile_of(other)

    def with_unprofiled_bytes(self, memory: MemoryPlan, size: int) -> MemoryPlan:
        """Takes the bytes from the target's caches, and if they have too few, from the drafter's as well."""
        assert memory.drafter is not None
        self._drafter = memory.drafter
        if (smaller := super().with_unprofiled_bytes(memory, size)).fits:
            return smaller
        smallest = self._drafter_planner(0).smallest(memory.drafter.plan.profile)
        self._drafter = memory.drafter._replace(plan=smallest)
        return super().with_unprofiled_bytes(memory, size)

    def with_cached_recipes(self, memory: MemoryPlan) -> MemoryPlan:
        assert memory.drafter is not None
        if self._loaded.backend.recipe_cache is None:
            return memory
        plan = memory.drafter.plan
        self._adopt(self._drafter_planner(plan.budget).with_cached_recipes(plan))
        # The target's sizes still follow from `memory`, so they stay the same whatever the drafter gave back.
        return super().with_cached_recipes(memory)

    def _drafter_planner(self, budget: int) -> MemoryPlanner:
        """Returns the drafter's planner. With no budget, it makes the smallest plan, which has no graphs."""
        return MemoryPlanner(*self._model, budget=budget)

    def _adopt(self, plan: MemoryPlan) -> None:
        """Makes this the drafter's plan, for which the target's plans then leave room."""
        buffer_bytes = max(0, plan.profile.resident - self._in_use)
        self._drafter = DrafterMemory(plan, self._model.loaded.weights_bytes, buffer_bytes)

    def _drafter_budget(self, wanted: MemoryPlan, smallest: MemoryPlan) -> int:
        """Returns the budget of the drafter's planner, which also counts the weights of both models.

        `smallest` is the pair's smallest plan. The drafter's recipes and graphs in `wanted` come before the
        caches of either model.
        """
        spare = self._budget - smallest.peak
        compiled = min(spare, wanted.recipe_bytes + wanted.graph_bytes)
        own = _request_bytes(self._model.resolved, wanted)
        share = (spare - compiled) * own // (own + _request_bytes(self._resolved, smallest))
        return replace(wanted, recipe_bytes=compiled, graph_bytes=0).peak + share


def _request_bytes(resolved: ResolvedConfig, memory: MemoryPlan) -> int:
    return sum(map(operator.mul, resolved.largest_request, memory.block_bytes))
