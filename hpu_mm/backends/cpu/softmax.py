"""This module emits the online softmax of flash attention in LLVM IR, with one query in each vector lane."""

import math
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hpu_mm.backends.cpu.products import PANEL
from hpu_mm.backends.cpu.simd import FLOAT_ADDRESS, FLOATS, I64, LANES, PAIRS, rounded, splat

LOWEST = (
    -3e38
)  # A running maximum starts here. It is finite, so that subtracting it from itself gives no NaN.
# The softmax clamps its exponents here, because smaller weights would become subnormal, and Intel's
# processors multiply subnormal numbers slowly.
MIN_EXPONENT = -60.0
_VECTORS = PANEL // LANES


def _larger(builder: Any, a: Any, b: Any) -> Any:
    """Emits the maximum of each lane, which is `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _exp2(builder: Any, x: Any) -> Any:
    """Emits 2 ** x to five digits for lanes that are at most 0, as a power of two times a Taylor series."""
    x = _larger(builder, FLOATS(MIN_EXPONENT / math.log(2)), x)
    whole = builder.fptosi(builder.fsub(x, FLOATS(0.5)), PAIRS)
    rest = builder.fsub(x, builder.sitofp(whole, FLOATS))
    series, *lower = (FLOATS(math.log(2) ** n / math.factorial(n)) for n in range(5, -1, -1))
    for coefficient in lower:
        series = builder.fadd(builder.fmul(series, rest), coefficient)
    return builder.bitcast(builder.add(builder.bitcast(series, PAIRS), builder.shl(whole, PAIRS(23))), FLOATS)


def _online_softmax(keys_per_element: int) -> Any:
    """Returns an intrinsic that leaves its weights as float32, or as pairs of bfloat16 for two keys."""

    @intrinsic
    def step(
        context: Any, scores: Any, count: Any, scale: Any, state: Any, attn_output: Any, dim: Any
    ) -> Any:
        """Replaces the [count, PANEL] scores in place with the unnormalized weights 2 ** (scale * score).

        The two rows of `state` hold the running maximum of the scores and the running sum of the weights. The
        step updates both, and rescales the [dim, PANEL] `attn_output` to the new maximum.
        """

        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            def row(matrix: Any, index: Any) -> list[Any]:
                first = builder.gep(
                    builder.bitcast(matrix, FLOATS.as_pointer()), [builder.mul(index, I64(_VECTORS))]
                )
                return [builder.gep(first, [I64(i)]) for i in range(_VECTORS)]

            def weight(score: Any, top: Any) -> Any:
                return _exp2(builder, builder.fmul(builder.fsub(score, builder.load(top)), scale))

            scores, count, scale, state, attn_output, dim = args
            scale = splat(builder, scale)
            kept = row(state, I64(0)) + row(state, I64(1))
            running = [cgutils.alloca_once_value(builder, builder.load(x)) for x in kept]
            tops, totals = running[:_VECTORS], running[_VECTORS:]
            with cgutils.for_range(builder, count) as loop:
                for top, score in zip(tops, row(scores, loop.index), strict=True):
                    builder.store(_larger(builder, builder.load(score), builder.load(top)), top)
            rescales = [weight(builder.load(old), top) for old, top in zip(kept, tops, strict=False)]

            def rescale(places: list[Any]) -> None:
                for place, factor in zip(places, rescales, strict=True):
                    builder.store(builder.fmul(builder.load(place), factor), place)

            rescale(totals)
            with cgutils.for_range(builder, dim) as loop:
                rescale(row(attn_output, loop.index))
            with cgutils.for_range(builder, builder.sdiv(count, I64(keys_per_element))) as loop:
                first = builder.mul(loop.index, I64(keys_per_element))
                sources = [row(scores, builder.add(first, I64(i))) for i in range(keys_per_element)]
                for top, total, target, *keys in zip(
                    tops, totals, row(scores, loop.index), *sources, strict=True
                ):
                    weights = [weight(builder.load(key), top) for key in keys]
                    for x in weights:
                        builder.store(builder.fadd(builder.load(total), x), total)
                    builder.store(_packed(builder, weights), target)
            for value, place in zip(running, kept, strict=True):
                builder.store(builder.load(value), place)

        address, size = FLOAT_ADDRESS, types.int64
        return types.void(address, size, types.float32, address, address, size), build

    return step


def _packed(builder: Any, vectors: list[Any]) -> Any:
    """Emits one vector as it is, or two as pairs of bfloat16 with the first in the low halves."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = (rounded(builder, vector) for vector in vectors)
    return builder.bitcast(builder.or_(low, builder.shl(high, PAIRS(16))), FLOATS)


online_softmax = _online_softmax(1)
online_softmax_to_pairs = _online_softmax(2)  # The count of keys must be even.
