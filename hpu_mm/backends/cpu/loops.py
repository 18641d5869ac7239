"""This module holds the elementwise Numba kernels, and the decorator that compiles all CPU kernels.

Tensors are passed as raw addresses. `dtype_tag` is a float if the activations are float32, and an integer if
they are bfloat16.

Numba's disk cache does not notice a change to a helper in another file, so delete __pycache__ after such a
change. No kernel may be a generator, because Numba cannot compile another kernel against a cached generator.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from hpu_mm.backends.cpu.simd import at, largest, load, power_of_two, store

_F = np.float32
# The softmax clamps its exponents here, because smaller weights would become subnormal, and Intel's
# processors multiply subnormal numbers slowly.
_MIN_EXPONENT = _F(-60)


def compiled(parallel: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that compiles a kernel with Numba, and caches the result on disk if it can."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        options = {
            "nogil": True,
            "fastmath": {"reassoc", "contract", "nsz"},
            "error_model": "numpy",
            "parallel": parallel,
        }
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # Numba found no writable folder for its cache
            return numba.njit(**options)(function)

    return decorate


@compiled()
def rms_norm(dtype_tag: Any, x: int, weight: int, out: int, rows: int, width: int, eps: float) -> None:
    weights = at(dtype_tag, weight, 0)
    for row in range(rows):
        source = at(dtype_tag, x, row * width)
        target = at(dtype_tag, out, row * width)
        squares = _F(0)
        for i in range(width):
            squares += load(source, i) * load(source, i)
        scale = _F(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            store(target, i, load(source, i) * scale * load(weights, i))


@compiled()
def apply_rope(dtype_tag: Any, x: int, stride: int, cos: int, sin: int, out: int, shape: Any) -> None:
    tokens, heads, dim = shape
    half = dim // 2
    for token in range(tokens):
        cosines = at(dtype_tag, cos, token * dim)
        sines = at(dtype_tag, sin, token * dim)
        for head in range(heads):
            first = token * stride + head * dim
            target = at(dtype_tag, out, (token * heads + head) * dim)
            low = at(dtype_tag, x, first)
            high = at(dtype_tag, x, first + half)
            for i in range(half):
                store(target, i, load(low, i) * load(cosines, i) - load(high, i) * load(sines, i))
            for i in range(half):
                store(target, half + i, load(high, i) * load(cosines, i) + load(low, i) * load(sines, i))


@compiled()
def fast_exp(x: Any) -> Any:
    """Returns exp(x) to five digits, clamped so that it is never zero or infinite.

    Unlike the math library's exp, this one can be vectorized.
    """
    twos = min(max(x * _F(1.442695041), _F(-126)), _F(126))
    whole = np.floor(twos + _F(0.5))
    r = (twos - whole) * _F(0.693147181)
    series = _F(1) + r * (_F(1) + r * (_F(1 / 2) + r * (_F(1 / 6) + r * (_F(1 / 24) + r * _F(1 / 120)))))
    return series * power_of_two(np.int32(whole))


@compiled()
def gated_silu(dtype_tag: Any, x: int, out: int, rows: int, width: int) -> None:
    """Writes silu(gate) * up to `out`.

    Each row of `x` holds the `width` outputs of the gate projection, and then those of the up projection.
    """
    for row in range(rows):
        gates = at(dtype_tag, x, 2 * row * width)
        ups = at(dtype_tag, x, (2 * row + 1) * width)
        target = at(dtype_tag, out, row * width)
        for i in range(width):
            store(target, i, load(gates, i) / (_F(1) + fast_exp(-load(gates, i))) * load(ups, i))


@compiled()
def copy_to_slots(dtype_tag: Any, x: int, stride: int, cache: int, slot_mapping: Any, width: int) -> None:
    """Copies each row of `x` to its slot of a bfloat16 cache."""
    for row in range(len(slot_mapping)):
        source = at(dtype_tag, x, row * stride)
        target = cache + 2 * slot_mapping[row] * width
        for i in range(width):
            store(target, i, load(source, i))


@compiled()
def softmax(scores: Any, scale: Any) -> None:
    """Replaces `scores` in place with softmax(scores * scale)."""
    top = largest(scores.ctypes.data, len(scores))
    total = _F(0)
    for i in range(len(scores)):
        scores[i] = fast_exp(max((scores[i] - top) * scale, _MIN_EXPONENT))
        total += scores[i]
    for i in range(len(scores)):
        scores[i] *= _F(1) / total
