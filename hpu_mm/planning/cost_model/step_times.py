"""Predicts the duration of each phase of a step at any size, from a table of known times and a fit to it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import ENCODER_PHASES, Bucket, Phase, Shape
from hpu_mm.spec import TOKEN_CACHES, CacheKind

Array = NDArray[np.float64]

# A step's time may change its slope at these row counts. Below them an extra row costs more, because it
# activates more experts of an MoE layer, or outgrows the CPU's kernel for few rows.
KNEES = (4, 16, 64)


def _terms(
    phase: Phase, shape: Any, knees: tuple[int, ...], window_blocks: int, has_states: bool
) -> list[Any]:
    """Returns the terms of the polynomial that models a phase's time. The sizes in `shape` may be arrays."""
    if phase in ENCODER_PHASES:
        return [1, shape[0], shape[0] ** 2]
    if phase is Phase.COPY:
        return [1, *shape]
    rows = shape[1] if phase is Phase.PREFILL else shape[0]
    terms = [1, rows, *(np.minimum(rows, knee) for knee in knees)]
    if phase is Phase.SAMPLER:
        return terms
    blocks = shape[-1]
    terms += [blocks, rows * blocks]
    if window_blocks and phase in (Phase.PREFILL, Phase.DECODE, Phase.VERIFY):
        in_windows = np.minimum(blocks, shape[0] * window_blocks)
        terms += [in_windows, rows * in_windows]
    if phase is Phase.PREFILL:
        # A single prompt without context needs no mask, and the causal kernel skips half of its scores.
        terms += [rows**2, rows**2 * ((shape[0] > 1) | (blocks > 0))]
        terms += [shape[0]] * has_states  # Each prompt has a recurrent state to read and to write.
    return terms


def _fit(terms: Array, seconds: Array) -> Array:
    """Returns the coefficients of `terms` that minimize the squared relative error of the times.

    No coefficient is negative, so a larger step is never predicted to be faster.
    """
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
    """Step times give the seconds that a phase takes: from a table if it has the size, or else from a fit."""

    table: Mapping[Bucket, float]
    coefficients: Mapping[Phase, Array]
    knees: tuple[int, ...]
    window_blocks: int  # A sequence reads at most this many blocks of the window cache, if there is one.
    has_states: bool = False
    scale: float = 1.0
    # Estimated times come with the slow and the fast end of their range. Measured times have no range.
    ends: tuple["StepTimes", ...] = ()

    @classmethod
    def of(
        cls, table: Mapping[Bucket, float], knees: tuple[int, ...] = KNEES, bounds: StepBounds | None = None
    ) -> "StepTimes":
        """Fits a polynomial to each phase of `table`, which maps step sizes to seconds.

        A model with a window cache needs its `bounds`, because its times bend where the windows are full.
        So does a model with recurrent states, whose prefill takes longer with each prompt.
        """
        window = bounds.blocks_read(CacheKind.WINDOW) if bounds and CacheKind.WINDOW in bounds.windows else 0
        has_states = bool(bounds and bounds.has_states)
        # Copies are free unless they were timed.
        coefficients = {Phase.COPY: np.zeros(1 + len(TOKEN_CACHES))}
        for phase in {bucket.phase for bucket in table}:
            known = {b.shape: seconds for b, seconds in table.items() if b.phase is phase}
            # The simulation samples greedily, so only plain greedy buckets are fitted.
            if phase is Phase.SAMPLER:
                known = {shape: x for shape, x in known.items() if not any(shape[1:4])} or known
            terms = np.array([_terms(phase, shape, knees, window, has_states) for shape in known], np.float64)
            coefficients[phase] = _fit(terms, np.array(list(known.values())))
        return cls(table, coefficients, knees, window, has_states)

    def scaled(self, scale: float) -> "StepTimes":
        """Returns a copy whose times are `scale` times the unscaled ones."""
        return replace(self, scale=scale)

    def seconds(self, bucket: Bucket) -> float:
        """Returns the bucket's time from the table, or from the fit if the table has no such entry."""
        known = self.table.get(bucket)
        return self.scale * known if known else float(self.fitted(bucket.phase, bucket.shape))

    def fitted(self, phase: Phase, shape: Shape | tuple[Any, ...]) -> Any:
        """Returns the seconds that the fit predicts, ignoring the table. `shape` may hold arrays of sizes."""
        terms = _terms(phase, shape, self.knees, self.window_blocks, self.has_states)
        return self.scale * sum(
            coefficient * term for coefficient, term in zip(self.coefficients[phase], terms, strict=True)
        )
