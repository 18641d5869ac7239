import itertools

import numpy as np
import pytest
from scipy import stats

from hpu_mm.qa.labels import inference


@pytest.mark.parametrize("total", [1, 8, 100, 5000])
def test_the_interval_is_wilsons(total):
    for correct in {0, 1, total // 3, total - 1, total}:
        wanted = stats.binomtest(correct, total).proportion_ci(method="wilson")
        assert inference.wilson_interval(correct, total) == pytest.approx(tuple(wanted), abs=1e-12)


def test_mcnemars_test_is_the_exact_one():
    assert inference.mcnemar_p_value(0, 0) == 1
    for gained, lost in itertools.product((0, 1, 5, 6, 40, 20_000), (1, 6, 25, 20_500)):
        wanted = stats.binomtest(gained, gained + lost).pvalue
        assert inference.mcnemar_p_value(gained, lost) == pytest.approx(wanted, rel=1e-8, abs=1e-300)


def outcomes(total, gain, loss):
    """Each likely count of gained and lost items, with its probability."""
    counts = [
        (a, b, total - a - b) for a in range(min(total, 150) + 1) for b in range(min(total - a, 150) + 1)
    ]
    chances = stats.multinomial.pmf(counts, total, [gain, loss, 1 - gain - loss])
    assert chances.sum() == pytest.approx(1)
    return [(a, b, chances[i]) for i in np.flatnonzero(chances > 1e-9) for a, b, _ in [counts[i]]]


@pytest.mark.parametrize(
    ("total", "gain", "loss"), [(20, 0.3, 0.1), (50, 0.1, 0.1), (100, 0.12, 0.02), (400, 0.03, 0.08)]
)
def test_the_interval_of_a_difference_holds_the_truth_95_times_in_100(total, gain, loss):
    coverage = 0
    for gained, lost, chance in outcomes(total, gain, loss):
        low, high = inference.difference_interval(gained, lost, total)
        coverage += chance * (low <= gain - loss <= high)
    assert 0.94 < coverage < 0.97


@pytest.mark.parametrize(("gained", "lost", "total"), [(4, 1, 50), (2, 0, 100), (5, 9, 40), (10, 3, 200)])
def test_the_items_needed_give_the_exact_test_its_power(gained, lost, total):
    needed = inference.items_needed(gained, lost, total)

    def power(size):
        found = outcomes(size, gained / total, lost / total)
        return sum(chance for a, b, chance in found if inference.mcnemar_p_value(a, b) < 0.05)

    assert power(needed * 3 // 4) < 0.8 <= power(needed)


def test_a_set_that_is_too_small_is_told_to_grow():
    for total, gained, lost in itertools.product((1, 5, 30, 1000), range(30), range(30)):
        if gained != lost and gained + lost <= total and inference.mcnemar_p_value(gained, lost) >= 0.05:
            assert inference.items_needed(gained, lost, total) > total
