"""These guards keep one request's NaN or huge values from reaching the other requests of a padded step.

Fixed-shape attention multiplies every query with other requests' keys and with the stale slots of reused
blocks, and relies on a mask to give those no weight. But a huge score outweighs any mask, and zero times NaN
is NaN. So a cache never stores such a value: the token's slot gets the marker `POISON`, which a mask does
hide. Every query that may see a poisoned slot gets an infinite output, and the sampler then fails only that
request.
"""

from math import inf

import torch
from torch import Tensor

# This is the limit on the sum of magnitudes in one token's queries, keys, values, hidden state or logits.
# Trained models stay many orders of magnitude below it, and its square is far smaller than both the size of
# `MASKED` and the largest float32.
LIMIT = 2.0**40
POISON = 2 * LIMIT


def is_bounded(x: Tensor) -> Tensor:
    """Tells for each row of `x` whether the sum of its magnitudes is below `LIMIT`.

    A row with a NaN is not bounded. The check uses a sum because a sum propagates NaN on every device.
    """
    return x.abs().flatten(1).sum(-1) < LIMIT


def quarantine(x: Tensor) -> Tensor:
    """Returns the [tokens, heads, dim] tensor `x` with each NaN or huge token overwritten by `POISON`.

    A token is huge if its magnitudes add up to `LIMIT` or more. `POISON` is a finite marker that an attention
    mask can hide, so the result is safe to store in a cache that requests share.
    """
    return torch.where(is_bounded(x)[:, None, None], x, POISON)


def is_poisoned(keys: Tensor, values: Tensor) -> Tensor:
    """Tells for each token whether its key or value is `POISON`, the marker for a NaN or huge original.

    The marker fills the whole token, so reading one element is enough, even after FP8 rounding.
    """
    return torch.maximum(keys[:, 0, 0], values[:, 0, 0]) > 0.75 * POISON


def fail_rows(output: Tensor, is_failed: Tensor) -> Tensor:
    """Sets the rows of an attention output that `is_failed` marks to infinity, so that their requests fail.

    The marker is not NaN, because a NaN constant would split the compiled recipe on a Gaudi.
    """
    return torch.where(is_failed[:, None, None], inf, output)
