"""These helpers sort a test's cases into the quick set, the lengthy tests and the slow ones."""

from itertools import product

import pytest


def cases(*axes, usual=lambda *case: True, quick=lambda *case: True):
    """Returns every combination of the axes as a parameter set.

    A case is marked `slow` if `usual` returns False for it, and `lengthy` if `quick` does.
    """
    return [
        pytest.param(
            *case, marks=[pytest.mark.slow] * (not usual(*case)) + [pytest.mark.lengthy] * (not quick(*case))
        )
        for case in product(*axes)
    ]
