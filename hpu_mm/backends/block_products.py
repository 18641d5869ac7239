"""These functions compute decode attention's two products, which read the cache's blocks as they are stored.

An FP8 cache is never widened. Its codes are multiplied as they are, the keys' scales go on the scores, and
the values' scales go on the weights. A card multiplies FP8 only with FP8, so the small operand is split into
several FP8 terms whose sum keeps all its precision. The terms become more rows of one product, and so the
cache is still read only once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.attention import Slots
from hpu_mm.backends.kernels import MIN_SCALE, Kernels

_SIGNIFICANT_BITS = {torch.bfloat16: 8, torch.float32: 24, torch.float64: 52}
_TERM_BITS = 4  # An FP8 code has this many significant bits.
_TERM_RANGE = 128  # A row is scaled to at most this magnitude, which is within the FP8 range of every card.


def num_terms(dtype: torch.dtype) -> int:
    """Returns how many FP8 terms hold all the significant bits of this dtype."""
    return _SIGNIFICANT_BITS[dtype] // _TERM_BITS


class _Terms(NamedTuple):
    """`_Terms` holds a [batch, heads, rows, width] tensor as FP8 terms, each finer than the one before."""

    codes: Tensor  # The terms follow each other along the axis of the rows.
    scales: Tensor  # These are the [batch, heads, rows, 1] scales of the first term.

    @classmethod
    def of(cls, kernels: Kernels, x: Tensor) -> "_Terms":
        rest = x.flatten(0, 2)
        # The scales are powers of two, so that dividing by them rounds nothing.
        largest = rest.abs().amax(-1, keepdim=True).float().clamp(min=MIN_SCALE)
        scales = largest.log2().ceil().exp2() / _TERM_RANGE
        terms = [kernels.to_fp8(rest, scales)]
        for index in range(1, num_terms(x.dtype)):
            rest = rest - kernels.from_fp8(terms[-1], scales / 2 ** (_TERM_BITS * (index - 1)), x.dtype)
            terms.append(kernels.to_fp8(rest, scales / 2 ** (_TERM_BITS * index)))
        return cls(torch.cat([term.view(x.shape) for term in terms], 2), scales.view(*x.shape[:-1], 1))

    def times(self, kernels: Kernels, codes: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the product of the whole tensor with the FP8 `codes`, which is the sum over the terms."""
        *coarser, total = kernels.fp8_matmul(self.codes, codes, dtype).split(self.scales.shape[2], 2)
        for part in reversed(coarser):
            total = part + total / 2**_TERM_BITS
        return total * self.scales.to(dtype)


def block_scores(kernels: Kernels, query: Tensor, rows: Tensor, keys: Slots, in_float32: bool) -> Tensor:
    """Multiplies each block's keys with the query in `rows` that reads the block.

    `query` is [queries, heads, dim], and the result is [blocks, KV heads, heads of a KV head, block size].
    """
    by_head = keys.data.unflatten(0, (len(rows), -1)).permute(0, 2, 3, 1)
    grouped = query.unflatten(1, (by_head.shape[1], -1))
    if keys.scales is None:
        matmul = kernels.float32_matmul if in_float32 else torch.matmul
        return matmul(grouped.index_select(0, rows), by_head.to(query.dtype))
    terms = _Terms(*[x.index_select(0, rows) for x in _Terms.of(kernels, grouped)])
    scores = terms.times(kernels, by_head, torch.float32 if in_float32 else query.dtype)
    return scores * keys.scales.view(len(rows), 1, 1, -1)


def block_outputs(kernels: Kernels, weights: Tensor, values: Slots) -> Tensor:
    """Returns each block's values summed under `weights`, which has the shape of `block_scores`."""
    by_head = values.data.unflatten(0, (len(weights), -1)).transpose(1, 2)
    if values.scales is None:
        return weights @ by_head.to(weights.dtype)
    scaled = weights * values.scales.view(len(weights), 1, 1, -1)
    return _Terms.of(kernels, scaled).times(kernels, by_head, weights.dtype)
