"""Chooses the buckets with which likely traffic loses the least time to padding.

Each phase is a grid of sizes, with the traffic as weights on it and a time for each cell. Buckets are added
where they save most, and then moved while that helps. A share of the weight is spread over all legal sizes,
so that a step which the trace never had still finds a bucket nearby.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import BucketPlan, Phase, Shape
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.planning.cost_model.step_times import Array, StepTimes
from hpu_mm.planning.simulation.prediction import Predictor
from hpu_mm.planning.simulation.simulator import Steps

BUDGETED = (Phase.PREFILL, Phase.DECODE)

# Tomorrow is not today. Each is a share of the replica's capacity, a factor on lengths, and a weight.
_DAYS = [(0.7, 1.0, 3), (0.4, 1.0, 1), (0.9, 1.0, 2), (0.7, 0.7, 1), (0.5, 1.4, 1), (math.inf, 1.0, 1)]
_OWN_DAY_WEIGHT = 3
_DAY_ROWS = 400
_PRIOR_SHARE = 0.005
_GRID_RATIO = 1.04  # finer than that, sizes are noise
_TOKEN_ALIGNMENT = 16
_ROUNDS_OF_MOVES = 3
_TIE_BREAK = 1e-6  # a fit may give an axis no time at all, and a smaller bucket still takes less memory

Cell = tuple[int, int]
Days = Sequence[tuple[Steps, float]]


def likely_days(predictor: Predictor) -> Days:
    """The steps of the traffic at several loads and lengths, each from other rows, with their weights."""
    replica = predictor.replica
    traffic = predictor.traffic
    if traffic.rate:
        rates = [(load * predictor.capacity, scale, weight) for load, scale, weight in _DAYS]
        rates.append((traffic.rate, 1.0, _OWN_DAY_WEIGHT))
    else:
        rates = [(math.inf, scale, weight) for scale, weight in ((1.0, 3), (0.7, 1), (1.4, 1))]
    return [
        (
            replica.run(
                traffic.sample(replica.bounds, _DAY_ROWS, number / (len(rates) - 1), scale), rate
            ).steps,
            weight,
        )
        for number, (rate, scale, weight) in enumerate(rates)
    ]


def _sizes_up_to(max_size: int, lowest: int = 1, unit: int = 1) -> NDArray[np.int64]:
    rungs = np.geomspace(1, max(max_size, 1), 2 + int(math.log(max(max_size, 1), _GRID_RATIO)))
    sizes = np.minimum(np.ceil(np.append(rungs.round(), lowest) / unit) * unit, max_size)
    return np.unique(sizes).astype(np.int64)


class _Grid:
    """One phase. Its last cell is always a bucket, so every legal step has one.

    A weight times a time is a share of all the phases' time, so that their savings can be compared.
    """

    def __init__(self, phase: Phase, bounds: StepBounds, times: StepTimes, days: Days) -> None:
        """A day's weight is for each second of its steps."""
        self.phase = phase
        self._batch = bounds.limits.max_num_prefill_seqs
        self._axes, is_legal = _axes(phase, bounds)
        self._sizes = first, second = np.meshgrid(*self._axes, indexing="ij")
        seconds = times.fitted(phase, self._shape(first, second))
        self._cost: Array = seconds * (1 + _TIE_BREAK * np.log((first + 1.0) * (second + 1.0)))
        spacing = [np.diff(np.log(axis + 1.0), prepend=-0.5) for axis in self._axes]
        prior = np.outer(*spacing) * is_legal(first, second)
        self._weights = _PRIOR_SHARE * prior / (prior * seconds).sum()
        for steps, weight in days:
            self._weights += weight * self._counts(steps)
        self.chosen: list[Cell] = [(len(self._axes[0]) - 1, len(self._axes[1]) - 1)]

    def best_addition(self) -> tuple[float, Cell]:
        """What it would save, and where."""
        savings = np.zeros(self._cost.shape)
        untaken = np.array(self._weights)
        for row, column in sorted(self.chosen, key=self._cost.__getitem__):
            taken = np.zeros(self._cost.shape)
            taken[: row + 1, : column + 1] = untaken[: row + 1, : column + 1]
            untaken[: row + 1, : column + 1] = 0
            savings += taken.cumsum(0).cumsum(1) * np.maximum(self._cost[row, column] - self._cost, 0)
        row, column = divmod(int(savings.argmax()), len(self._axes[1]))
        return float(savings[row, column]), (row, column)

    def settle(self) -> None:
        """Takes out each bucket in turn, and puts it back where it saves most."""
        for _ in range(_ROUNDS_OF_MOVES):
            before = set(self.chosen)
            for cell in self.chosen[1:]:
                self.chosen.remove(cell)
                self.chosen.append(self.best_addition()[1])
            if set(self.chosen) == before:
                return

    def shapes(self) -> list[Shape]:
        """Cheapest first, as a step takes the first that holds it."""
        cells = sorted(self.chosen, key=lambda cell: (self._cost[cell], cell))
        return [tuple(map(int, self._shape(*(axis[cell] for axis in self._sizes)))) for cell in cells]

    def _shape(self, first: Any, second: Any) -> tuple[Any, ...]:
        if self.phase is Phase.PREFILL:
            return np.minimum(self._batch, first), first, second
        return (first,) if self.phase is Phase.ENCODER else (first, second)

    def _counts(self, steps: Steps) -> Array:
        counts = np.zeros(self._sizes[0].shape)
        if seen := steps[self.phase]:
            columns = np.array([(*step, 1) if len(step) == 1 else step[-2:] for step in seen]).T
            cells = (np.searchsorted(a[:-1], c) for a, c in zip(self._axes, columns, strict=True))
            np.add.at(counts, tuple(cells), list(seen.values()))
        return counts


def _axes(phase: Phase, bounds: StepBounds) -> tuple[tuple[NDArray[np.int64], ...], Callable[..., Array]]:
    """The grid's two axes, and which of its cells are sizes that a step can have."""
    limits = bounds.limits
    tokens = _sizes_up_to(limits.max_num_batched_tokens, unit=_TOKEN_ALIGNMENT)
    if phase is Phase.PREFILL:
        max_tokens = limits.max_num_prefill_seqs * limits.max_model_len + _TOKEN_ALIGNMENT
        axes = tokens, _sizes_up_to(bounds.context_blocks, lowest=0)
        return axes, lambda new, context: new + context * limits.block_size <= max_tokens
    if phase is Phase.ENCODER:
        return (_sizes_up_to(bounds.piece_tiles), _sizes_up_to(1)), np.minimum
    if phase is Phase.CROSS_PREFILL:
        return (tokens, _sizes_up_to(bounds.cross_tiles_per_sequence)), lambda _, tiles: tiles > 0
    max_size = bounds.max_decode_blocks(limits.max_num_seqs)
    each = bounds.blocks_per_sequence
    if phase is Phase.CROSS_DECODE:
        max_size = bounds.max_cross_decode_tiles(limits.max_num_seqs)
        each = bounds.cross_tiles_per_sequence
    axes = _sizes_up_to(limits.max_num_seqs), _sizes_up_to(max_size)
    return axes, lambda batch, blocks: (batch <= blocks) & (blocks <= batch * each)


def _grow(grids: Sequence[_Grid], buckets: int) -> None:
    offers = {grid: grid.best_addition() for grid in grids}
    while grids and sum(len(grid.chosen) for grid in grids) < buckets:
        grid = max(offers, key=lambda grid: offers[grid][0])
        if offers[grid][0] <= 0:
            break
        grid.chosen.append(offers[grid][1])
        offers[grid] = grid.best_addition()
    for grid in grids:
        grid.settle()


def fit_plan(days: Days, bounds: StepBounds, times: StepTimes, max_graphs: int | None) -> BucketPlan:
    """All phases share as many buckets as the default plan has, unless `max_graphs` sets those of two."""
    shapes = default_buckets(bounds).shapes
    total = sum(weight for _, weight in days)
    days = [(steps, weight / total / _true_seconds(steps, times)) for steps, weight in days]
    grids = [
        _Grid(phase, bounds, times, days) for phase in Phase if shapes[phase] and phase is not Phase.SAMPLER
    ]
    shared = [grid for grid in grids if max_graphs is None or grid.phase not in BUDGETED]
    _grow(shared, sum(len(shapes[grid.phase]) for grid in shared))
    _grow([grid for grid in grids if grid not in shared], max_graphs or 0)
    return BucketPlan(shapes | {grid.phase: grid.shapes() for grid in grids})


def _true_seconds(steps: Steps, times: StepTimes) -> float:
    return sum(
        float(times.fitted(phase, tuple(np.array(list(counts)).T)) @ list(counts.values()))
        for phase, counts in steps.items()
        if counts
    )
