"""This module holds the statistics of an accuracy, and of two accuracies measured on the same items.

Of those items, only the discordant ones tell two runs apart: `gained` counts those that only the second run
got right, and `lost` those that only the first did.
"""

import math
from statistics import NormalDist

CONFIDENCE = 0.95
POWER = 0.8  # A set of the recommended size shows a true difference with this probability.
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """Returns Wilson's score interval for a share, which stays sound for few items and near 0 or 1."""
    centre = (correct + _Z**2 / 2) / (total + _Z**2)
    margin = _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4) / (total + _Z**2)
    # Rounding must not leave a share of exactly 0 or 1 outside its own interval.
    return (centre - margin if correct else 0.0), (centre + margin if correct < total else 1.0)


def mcnemar_p_value(gained: int, lost: int) -> float:
    """Returns the two-sided p-value of McNemar's exact test, a binomial test of the discordant items."""
    changed = gained + lost
    log_scale = math.lgamma(changed + 1) - changed * math.log(2)
    tail = math.fsum(
        math.exp(log_scale - math.lgamma(count + 1) - math.lgamma(changed - count + 1))
        for count in range(min(gained, lost) + 1)
    )
    return min(1.0, 2 * tail)


def difference_interval(gained: int, lost: int, total: int) -> tuple[float, float]:
    """Returns Bonett and Price's interval for the change in accuracy between two runs on `total` items.

    It is Wald's interval after adding one gained and one lost item, so it has a width even if none changed.
    """
    up, down = (gained + 1) / (total + 2), (lost + 1) / (total + 2)
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    return max(-1.0, up - down - margin), min(1.0, up - down + margin)


def items_needed(gained: float, lost: int, total: int) -> int | None:
    """Returns about how many items McNemar's test needs to show a difference like this one, or None for none.

    This is Connor's formula, with a continuity correction because the exact test is conservative.
    """
    if gained == lost:
        return None
    changed, difference = (gained + lost) / total, abs(gained - lost) / total
    spread = _Z * math.sqrt(changed) + NormalDist().inv_cdf(POWER) * math.sqrt(changed - difference**2)
    return math.ceil((spread / difference) ** 2 + 2 / difference)
