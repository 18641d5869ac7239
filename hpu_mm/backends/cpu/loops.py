"""This module holds the elementwise Numba kernels.

Each kernel handles the rows or the elements from `first` up to `end`, as a task of `tasks.py`. Activations
may be float32 or bfloat16.
"""

from typing import Any

import numpy as np

from hpu_mm.backends.cpu.simd import at, compiled, load, power_of_two, store

_F = np.float32


def add(first: int, end: int, a: Any, b: Any, out: Any) -> None:
    for i in range(first, end):
        store(out, i, load(a, i) + load(b, i))


def rms_norm(first: int, end: int, x: Any, weight: Any, out: Any, width: int, eps: Any) -> None:
    for row in range(first, end):
        source = at(x, row * width)
        target = at(out, row * width)
        squares = _F(0)
        for i in range(width):
            squares += load(source, i) * load(source, i)
        scale = _F(1 / np.sqrt(squares / width + eps[0]))
        for i in range(width):
            store(target, i, load(source, i) * scale * load(weight, i))


def apply_rope(
    first: int, end: int, x: Any, stride: int, cos: Any, sin: Any, out: Any, heads: int, dim: int
) -> None:
    half = dim // 2
    for token in range(first, end):
        cosines = at(cos, token * dim)
        sines = at(sin, token * dim)
        for head in range(heads):
            target = at(out, (token * heads + head) * dim)
            low = at(x, token * stride + head * dim)
            high = at(low, half)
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


def gated_silu(first: int, end: int, x: Any, out: Any, width: int) -> None:
    """Writes silu(gate) * up to `out`.

    Each row of `x` holds the `width` outputs of the gate projection, and then those of the up projection.
    """
    for row in range(first, end):
        gates = at(x, 2 * row * width)
        ups = at(gates, width)
        target = at(out, row * width)
        for i in range(width):
            store(target, i, load(gates, i) / (_F(1) + fast_exp(-load(gates, i))) * load(ups, i))


def times_sigmoid(first: int, end: int, x: Any, factors: Any) -> None:
    """Replaces x in place with x * sigmoid(slope * x + cubic * x**3), which is quick or tanh GELU."""
    slope, cubic = factors[0], factors[1]
    for i in range(first, end):
        value = load(x, i)
        store(x, i, value / (_F(1) + fast_exp(-value * (slope + cubic * value * value))))


def gelu(first: int, end: int, x: Any) -> None:
    """Applies the erf form of GELU in place, with erfc from Abramowitz and Stegun's formula 7.1.26."""
    for i in range(first, end):
        value = load(x, i)
        t = _F(1) / (_F(1) + _F(0.3275911 * 0.5**0.5) * abs(value))
        series = _F(1.421413741) + t * (_F(-1.453152027) + t * _F(1.061405429))
        erfc = (
            t * (_F(0.254829592) + t * (_F(-0.284496736) + t * series)) * fast_exp(_F(-0.5) * value * value)
        )
        store(x, i, _F(0.5) * (value + abs(value) * (_F(1) - erfc)))


def copy_to_slots(
    first: int, end: int, x: Any, stride: int, cache: int, slot_mapping: Any, width: int
) -> None:
    """Copies each row of `x` to its slot of a bfloat16 cache."""
    for row in range(first, end):
        source = at(x, row * stride)
        target = at(cache, slot_mapping[row] * width)
        for i in range(width):
            store(target, i, load(source, i))
