"""Keeps the usual run short. `scripts/test --all` runs every case."""

from itertools import product

import pytest


def cases(*axes, usual):
    """Returns every combination of the axes as pytest parameters, marked slow where `usual` returns false."""
    return [pytest.param(*case, marks=[pytest.mark.slow] * (not usual(*case))) for case in product(*axes)]
