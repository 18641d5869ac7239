"""How long each part of a step takes, at any size: from a table, and between its entries from a fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpu_mm.bucketing.buckets import DECODE_PHASES, Bucket, Phase, Shape

Array = NDArray[np.float64]

# Up to these, more rows cost more each: they wake further experts, or leave a CPU's kernel for few rows.
KNEES = (4, 16, 64)


def _terms(phase: Phase, shape: Any, knees: tuple[int, ...]) -> list[Any]:
    """A step's work is a sum of these. Sizes may be arrays."""
    if phase is Phase.ENCODER:
        return [1, shape[0], shape[0] ** 2]
    rows = shape[1] if phase is Phase.PREFILL else shape[0]
    by_rows = [1, rows, *(np.minimum(rows, knee) for knee in knees)]
    if phase is Phase.SAMPLER:
        return by_rows
    blocks = shape[-1]
    if phase in DECODE_PHASES or phase is Phase.CROSS_PREFILL:
        return [*by_rows, blocks, rows * blocks]
    is_masked = (shape[0] > 1) | (blocks > 0)  # or else the causal kernel skips half of the scores
    return [*by_rows, blocks, rows * blocks, rows**2, rows**2 * is_masked]


def _fit(terms: Array, seconds: Array) -> Array:
    """Least squares of the relative error, with no negative factor, so a larger step is never quicker."""
    scaled = terms / seconds[:, None]
    norms = np.maximum(np.linalg.norm(scaled, axis=0), 1e-300)
    return _nonnegative_least_squares(scaled / norms, np.ones(len(seconds))) / norms


def _nonnegative_least_squares(matrix: Array, target: Array) -> Array:
    """Returns the x >= 0 that minimizes |matrix @ x - target|, by Lawson and Hanson's active-set method."""
    solution = np.zeros(matrix.shape[1])
    for _ in range(10 * len(solution)):  # The bound ends a cycle that rounding errors could cause.
        is_free = solution > 0
        gains = np.where(is_free, 0, matrix.T @ (target - matrix @ solution))
        if gains.max() < 1e-12:
            break
        is_free[gains.argmax()] = True
        while True:
            trial = np.zeros_like(solution)
            trial[is_free] = np.linalg.lstsq(matrix[:, is_free], target, rcond=None)[0]
            if not len(negative := np.flatnonzero(trial < 0)):
                break
            # The solution moves toward the trial until one coefficient reaches 0, which is then held there.
            shares = solution[negative] / (solution - trial)[negative]
            solution = np.maximum(solution + shares.min() * (trial - solution), 0)
            is_free[negative[shares.argmin()]] = False
        solution = trial
    return solution


@dataclass(frozen=True)
class StepTimes:
    table: Mapping[Bucket, float]
    factors: Mapping[Phase, Array]
    knees: tuple[int, ...]
    scale: float = 1.0

    @classmethod
    def of(cls, table: Mapping[Bucket, float], knees: tuple[int, ...] = KNEES) -> "StepTimes":
        factors = {}
        for phase in {bucket.phase for bucket in table}:
            known = {b.shape: seconds for b, seconds in table.items() if b.phase is phase}
            if phase is Phase.SAMPLER:  # the simulation is greedy
                known = {shape: x for shape, x in known.items() if not any(shape[1:4])} or known
            terms = np.array([_terms(phase, shape, knees) for shape in known], np.float64)
            factors[phase] = _fit(terms, np.array(list(known.values())))
        return cls(table, factors, knees)

    def scaled(self, scale: float) -> "StepTimes":
        return replace(self, scale=scale)

    def seconds(self, bucket: Bucket) -> float:
        known = self.table.get(bucket)
        return self.scale * known if known else float(self.fitted(bucket.phase, bucket.shape))

    def fitted(self, phase: Phase, shape: Shape | tuple[Any, ...]) -> Any:
        terms = _terms(phase, shape, self.knees)
        return self.scale * sum(
            factor * term for factor, term in zip(self.factors[phase], terms, strict=True)
        )
