"""Keeps one request's NaN or huge values away from the other requests of a padded step.

Static attention multiplies every query with its neighbours' keys and with the stale slots of reused blocks,
and relies on a mask to give them no weight. A huge score outweighs any mask, and zero times NaN is NaN. So
a cache never stores such a value: the token's slot gets `POISON`, which a mask does hide. Every query that
may see a poisoned slot gets an infinite output, and the sampler then fails that request alone.
"""

from math import inf

import torch
from torch import Tensor

# The largest sum of magnitudes in one token's queries, keys, values, hidden state or logits. Trained models
# stay many orders of magnitude below it, and its square is far from `MASKED` and from float32's end.
LIMIT = 2.0**40
POISON = 2 * LIMIT


def is_bounded(x: Tensor) -> Tensor:
    """Tells for each row of `x` whether it is within `LIMIT`. A sum keeps a NaN on any device."""
    return x.abs().flatten(1).sum(-1) < LIMIT


def quarantine(x: Tensor) -> Tensor:
    """Returns [tokens, heads, dim] with `POISON` throughout each token that is not bounded."""
    return torch.where(is_bounded(x)[:, None, None], x, POISON)


def is_poisoned(keys: Tensor, values: Tensor) -> Tensor:
    """Tells for each token whether it was quarantined. One element shows that, even after FP8 rounding."""
    return torch.maximum(keys[:, 0, 0], values[:, 0, 0]) > 0.75 * POISON


def fail_rows(output: Tensor, is_failed: Tensor) -> Tensor:
    """Makes those rows of an attention output infinite. A NaN constant would split a Gaudi's recipe."""
    return torch.where(is_failed[:, None, None], inf, output)
