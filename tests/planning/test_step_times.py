"""Tests the fit that predicts step times between the measured sizes."""

import numpy as np
import pytest

from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.planning.cost_model.step_times import StepTimes, _nonnegative_least_squares


def test_times_that_follow_a_polynomial_are_predicted_at_other_sizes():
    def seconds(rows, blocks):
        return 0.01 + 2e-4 * rows + 3e-4 * min(rows, 16) + 1e-5 * blocks

    shapes = [(rows, rows * each) for rows in (1, 2, 4, 8, 16, 64, 128) for each in (1, 30)]
    times = StepTimes.of({Bucket(Phase.DECODE, shape): seconds(*shape) for shape in shapes})
    assert times.seconds(Bucket(Phase.DECODE, (200, 900))) == pytest.approx(seconds(200, 900))


@pytest.mark.parametrize("rows", [1, 4, 30])
def test_the_fit_is_the_best_one_without_negative_coefficients(rows):
    """Checks the Karush-Kuhn-Tucker conditions, on matrices that have a repeated and an empty column."""
    rng = np.random.default_rng(rows)
    for _ in range(100):
        matrix, target = rng.random((rows, 9)), rng.random(rows)
        matrix[:, 1], matrix[:, 2] = matrix[:, 0], 0
        solution = _nonnegative_least_squares(matrix, target)
        gains = matrix.T @ (target - matrix @ solution)
        assert solution.min() >= 0
        assert gains.max() < 1e-9
        assert gains[solution > 0] == pytest.approx(0, abs=1e-9)
