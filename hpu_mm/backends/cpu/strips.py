"""These kernels multiply float32 activations by a bfloat16 weight, as out = x @ weight + bias.

The weight is packed as [strips, inputs, STRIP], where a strip is STRIP adjacent output columns, and is
padded to whole panels. `choose` picks the kernel, so all of them take the same arguments. A `bias` address of
0 means no bias, and a block of `block_rows` rows shares one read of the weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from hpu_mm.backends.cpu.products import (
    PANEL,
    PANEL_ROWS,
    ROW_STRIPS,
    STRIP,
    STRIP_ROWS,
    multiply_panel,
    multiply_row,
    multiply_strip,
    widen_strip_row,
)
from hpu_mm.backends.cpu.simd import at, compiled, raw, scratch
from hpu_mm.utils.numbers import cdiv

_MAX_FEW_ROWS = 96  # More rows than this repay widening the weights once for all of them.
# One item of a larger matmul covers a block of rows and this many panels, and widens `_DEPTH` rows of the
# panels at a time. The widened weights take up to 384 KiB, so they stay in the L2 cache.
_PANELS = 2
_DEPTH = 768
_PARTS = 4  # A strip is prefetched in this many parts, so that the requests do not come in a burst.
# Larger blocks widen each weight less often, but smaller ones let the threads finish together.
_MIN_BLOCK_ROWS = 192
_MAX_BLOCK_ROWS = 768
_TASKS_PER_THREAD = 24
_STRIPS_PER_TASK = 6 * ROW_STRIPS  # Long tasks keep the prefetchers' streams unbroken.


class Plan(NamedTuple):
    """A plan says which kernel computes how many strips of a matmul, and how it is cut into tasks."""

    kernel: Callable[..., None]
    items: int
    items_per_task: int
    strips: int
    block_rows: int


def choose(rows: int, outputs: int, threads: int) -> Plan:
    """Returns the plan for a matmul of this size."""
    if rows <= _MAX_FEW_ROWS:
        strips = cdiv(outputs, STRIP)
        per_task = cdiv(strips, threads * cdiv(strips, threads * _STRIPS_PER_TASK))
        block_rows = cdiv(rows, cdiv(rows, STRIP_ROWS)) if rows else 1
        return Plan(one_row if rows == 1 else few_rows, strips, per_task, strips, block_rows)
    groups = cdiv(outputs, _PANELS * PANEL)
    balanced = min(rows // _MIN_BLOCK_ROWS, cdiv(_TASKS_PER_THREAD * threads, groups))
    block_rows = PANEL_ROWS * cdiv(rows, PANEL_ROWS * max(balanced, cdiv(rows, _MAX_BLOCK_ROWS)))
    strips = cdiv(outputs, PANEL) * PANEL // STRIP
    return Plan(many_rows, cdiv(rows, block_rows) * groups, 1, strips, block_rows)


def one_row(
    first: int,
    end: int,
    x: int,
    weight: int,
    bias: int,
    out: int,
    rows: int,
    strips: int,
    inputs: int,
    block_rows: int,
    threads: int,
) -> None:
    """Computes a range of strips for a single row, which is bound by the memory's bandwidth."""
    count = _even_share(end - first, ROW_STRIPS)
    for strip in range(first, end, count):
        offset = 4 * strip * STRIP
        source = at(weight, strip * inputs * STRIP)
        multiply_row(out + offset, bias + offset if bias else 0, x, source, min(count, end - strip), inputs)


def few_rows(
    first: int,
    end: int,
    x: int,
    weight: int,
    bias: int,
    out: int,
    rows: int,
    strips: int,
    inputs: int,
    block_rows: int,
    threads: int,
) -> None:
    """Computes a range of strips, and widens the weights in registers.

    The passes over one strip each prefetch a part of the next, so that arithmetic and memory overlap.
    """
    width = 4 * strips * STRIP
    share = -(-2 * STRIP // -(-rows // block_rows))
    for index in range(first, end):
        offset = 4 * index * STRIP
        strip = at(weight, index * inputs * STRIP)
        start = (bias + offset if bias else 0, 0)
        for row in range(0, rows, block_rows):
            target = (out + row * width + offset, width)
            source = (x + 4 * row * inputs, 4 * inputs)
            ahead = (at(strip, inputs * STRIP) + row // block_rows * inputs * share, share)
            multiply_strip(
                target, start, source, (strip, 2 * STRIP), min(block_rows, rows - row), inputs, ahead
            )


def many_rows(
    first: int,
    end: int,
    x: int,
    weight: int,
    bias: int,
    out: int,
    rows: int,
    strips: int,
    inputs: int,
    block_rows: int,
    threads: int,
) -> None:
    """Computes a blocked matmul. Each item is a block of rows times a few panels of PANEL outputs.

    The panels are first widened to float32, which leaves only multiply-adds in the inner loop.
    """
    width = 4 * strips * STRIP
    groups = -(-strips * STRIP // (_PANELS * PANEL))
    depth = _even_share(inputs, _DEPTH)
    widened = scratch(_PANELS * depth * PANEL)
    for item in range(first, end):
        first_row = item // groups * block_rows
        end_row = min(rows, first_row + block_rows)
        column = item % groups * _PANELS * PANEL
        panels = min(_PANELS, (strips * STRIP - column) // PANEL)
        for done in range(0, inputs, depth):
            length = min(depth, inputs - done)
            for panel in range(panels):
                weights = at(weight, (column + panel * PANEL) * inputs + done * STRIP)
                _widen(weights, inputs, length, at(widened, panel * depth * PANEL))
            # The next weights are these panels' next rows, or else probably those of item + threads.
            coming = at(weight, column * inputs + (done + depth) * STRIP)
            if done + depth >= inputs:
                coming = at(weight, (item + threads) % groups * _PANELS * PANEL * inputs)
            for row in range(first_row, end_row, PANEL_ROWS):
                # Each of the block's last passes prefetches one part of one of those strips.
                strip, part = divmod((end_row - 1 - row) // PANEL_ROWS, _PARTS)
                source = (x + 4 * (row * inputs + done), 4 * inputs)
                for panel in range(panels):
                    offset = 4 * (column + panel * PANEL)
                    target = (out + row * width + offset, width)
                    start = target if done else (bias + offset if bias else 0, 0)
                    # Each panel's pass prefetches a part of the next rows, if they are contiguous.
                    share = 4 * PANEL_ROWS // panels if length == inputs else 0
                    ahead = (source[0] + PANEL_ROWS * source[1] + panel * length * share, share)
                    if panel and strip < _PANELS * PANEL // STRIP:
                        skipped = strip * inputs + part * depth // _PARTS
                        ahead = (at(coming, skipped * STRIP), 2 * STRIP // _PARTS)
                    columns = raw(at(widened, panel * depth * PANEL))
                    multiply_panel(target, start, source, 4, columns, end_row - row, length, ahead)


@compiled()
def _widen(weights: int, inputs: int, length: int, panel: Any) -> None:
    """Copies `length` rows of adjacent strips to a float32 [length, PANEL]."""
    for row in range(length):
        for strip in range(PANEL // STRIP):
            widen_strip_row(
                at(weights, (strip * inputs + row) * STRIP), at(panel, row * PANEL + strip * STRIP)
            )


@compiled()
def _even_share(total: int, most: int) -> int:
    """Returns the size of the parts when `total` is cut evenly into the fewest parts of at most `most`."""
    return -(-total // -(-total // most))
