"""This module implements the bfloat16 matmul for a few rows, as in decode.

The kernel reads the weights once, in their stored order.
"""

import numpy as np

from hpu_mm.backends.cpu.products import (
    TILE,
    WIDE,
    dots_with_one,
    dots_with_several,
)
from hpu_mm.backends.cpu.simd import load, store

_F = np.float32


def linear(
    first: int, end: int, x: int, weight: int, bias: int, out: int, rows: int, outputs: int, inputs: int
) -> None:
    """Computes a range of the columns of out = x @ weight.T + bias. A `bias` address of 0 means no bias."""
    stride = 2 * inputs
    for column in range(first, end, TILE):
        tile = weight + column * stride
        count = min(TILE, end - column)
        if rows == 1:
            sums = dots_with_one(tile, stride, count, x, inputs, 1, inputs)
            for i in range(count):
                store(out, column + i, sums[i] + (load(bias, column + i) if bias else _F(0)))
            continue
        for row in range(0, rows, WIDE):
            wide = dots_with_several(tile, stride, count, x + row * stride, inputs, rows - row, inputs)
            for j in range(min(WIDE, rows - row)):
                for i in range(count):
                    added = load(bias, column + i) if bias else _F(0)
                    store(out, (row + j) * outputs + column + i, wide[j * TILE + i] + added)
