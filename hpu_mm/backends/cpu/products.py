"""This module emits matmul micro-kernels in LLVM IR, whose accumulators stay in vector registers.

The CPU's matmul and attention kernels are built from these.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hpu_mm.backends.cpu.simd import (
    F32,
    FLOAT_ADDRESS,
    FLOATS,
    HAS_DOT,
    I16,
    I32,
    I64,
    LANES,
    PAIRS,
    address_type,
    call,
    element,
    emit_prefetch,
    pointer,
    splat,
)

STEP = 32  # the length of a row in a dot product must be a multiple of this
TILE = 4  # One tile has this many rows of the first operand.
# One tile has this many rows of the second operand. AVX2 has fewer registers, so a wider tile would spill
# there.
WIDE = 4 if LANES == 16 else 2
# `multiply_panel` computes this many rows and columns. Their sums fill 24 of AVX-512's 32 registers, or 12 of
# AVX2's 16.
PANEL_ROWS = 6
PANEL = 4 * LANES if LANES == 16 else 2 * LANES
STRIP = 2 * LANES  # `multiply_strip` computes this many columns, which fill one vector of bfloat16.
STRIP_ROWS = 8 if LANES == 16 else 6  # `multiply_strip` computes up to this many rows.
ROW_STRIPS = 9 if LANES == 16 else 6  # `multiply_row` reads up to this many strips side by side.
_PREFETCH_ROWS = 2 * TILE
_PREFETCH_BYTES = 512
_MATRIX = types.UniTuple(types.int64, 2)  # A matrix is passed as its address and its row stride in bytes.

# The bfloat16 dot product is inline assembly, because its intrinsic differs between releases of LLVM.
binding.initialize_native_asmparser()


def _add_product(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, total)


def _halves(builder: Any, pairs: Any) -> list[Any]:
    """Unpacks lanes that each hold two bfloat16 values into two float32 vectors, low halves first."""
    halves = builder.shl(pairs, PAIRS([16] * LANES)), builder.and_(pairs, PAIRS([-65536] * LANES))
    return [builder.bitcast(half, FLOATS) for half in halves]


def _add_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Returns `total` plus each lane's dot product of `a` and `b`, whose lanes hold two bfloat16 values."""
    if HAS_DOT:
        kind = ir.FunctionType(FLOATS, [FLOATS, PAIRS, PAIRS])
        return builder.asm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [total, a, b], side_effect=False)
    for x, y in zip(_halves(builder, a), _halves(builder, b), strict=True):
        total = _add_product(builder, total, x, y)
    return total


def _sum_each(builder: Any, vectors: list[Any]) -> list[Any]:
    """Returns the sum of each vector's lanes.

    It folds pairs of vectors into one, which takes far fewer shuffles than summing each vector alone.
    """
    count = len(vectors)
    evens = list(range(0, 2 * LANES, 2))
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [
            builder.fadd(*(builder.shuffle_vector(a, b, PAIRS([i + odd for i in evens])) for odd in (0, 1)))
            for a, b in pairs
        ]
    return [builder.extract_element(vectors[i // LANES], I32(i % LANES)) for i in range(count)]


def _row(builder: Any, matrix: Any, index: Any) -> Any:
    """Returns the address of row `index` of a matrix."""
    return builder.add(matrix[0], builder.mul(matrix[1], index))


def _each_count(builder: Any, given: Any, most: int) -> Iterator[int]:
    """Yields each count from 1 to `most`, inside a branch that runs if that is the minimum of `given` and
    `most`.
    """
    for count in range(1, most + 1):
        with builder.if_then(builder.icmp_signed(">=" if count == most else "==", given, I64(count))):
            yield count


def _rows(builder: Any, count: int, start: Any, stride: Any, left: Any) -> list[Any]:
    """Returns the addresses of `count` rows. If only `left` rows remain, the last address is repeated."""
    last = builder.sub(left, I64(1))
    indices = (builder.select(builder.icmp_signed("<", I64(i), last), I64(i), last) for i in range(count))
    return [builder.add(start, builder.mul(stride, index)) for index in indices]


def _dot_tile(columns: int) -> Any:
    """Returns an intrinsic that computes a TILE x `columns` tile of dot products."""

    @intrinsic
    def dots(
        context: Any, a: Any, a_stride: Any, a_rows: Any, b: Any, b_stride: Any, b_rows: Any, length: Any
    ) -> Any:
        """Returns the dot products of TILE bfloat16 rows at `a` with `columns` rows at `b`.

        The product of row i of `a` and row j of `b` is at index j * TILE + i. `a_stride` is in bytes, and
        `b_stride` is in elements.
        """
        result = types.UniTuple(types.float32, TILE * columns)
        widens = b == FLOAT_ADDRESS
        step, b_size = (LANES, 4) if widens else (2 * LANES, 2)

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def vector(row: Any, kind: Any, size: int) -> Any:
                offset = builder.mul(loop.index, I64(step * size))
                return builder.load(pointer(builder, row, kind, offset), align=2)

            def widened(row: Any) -> Any:
                bits = builder.zext(vector(row, ir.VectorType(I16, LANES), 2), PAIRS)
                return _halves(builder, bits)[0]

            first_b = builder.ptrtoint(args[3], I64) if widens else args[3]
            streamed = _rows(builder, TILE, *args[:3])
            reused = _rows(builder, columns, first_b, builder.mul(args[4], I64(b_size)), args[5])
            totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(TILE * columns)]
            ahead = builder.mul(args[1], I64(_PREFETCH_ROWS))
            with cgutils.for_range(builder, builder.sdiv(args[6], I64(step))) as loop:
                for row in streamed:  # the rows are too short for the hardware prefetcher
                    emit_prefetch(
                        builder, _row(builder, (builder.add(row, ahead), I64(2 * step)), loop.index), 1
                    )
                xs = [widened(row) if widens else vector(row, PAIRS, 2) for row in streamed]
                ys = [vector(row, FLOATS if widens else PAIRS, b_size) for row in reused]
                add = _add_product if widens else _add_products
                for total, (y, x) in zip(totals, itertools.product(ys, xs), strict=True):
                    builder.store(add(builder, builder.load(total), x, y), total)
            return context.make_tuple(builder, result, _sum_each(builder, list(map(builder.load, totals))))

        return result(*[types.int64] * 3, address_type(b), *[types.int64] * 3), build

    return dots


dots_with_one = _dot_tile(1)
dots_with_several = _dot_tile(WIDE)


def _panel_product(kind: Any, add: Any) -> Any:
    """Returns an intrinsic that multiplies a few rows by a panel whose vectors are of type `kind`."""
    vectors = PANEL // LANES

    @intrinsic
    def multiply(
        context: Any, out: Any, start: Any, x: Any, step: Any, panel: Any, rows: Any, length: Any, ahead: Any
    ) -> Any:
        """Computes out = start + x @ panel, for up to PANEL_ROWS rows.

        `panel` is the address of [length, PANEL] elements of 4 bytes, and the elements of a row of `x` lie
        `step` bytes apart. `out` and `start` are float32, and a `start` with address 0 stands for zeros. The
        first `length` rows of the matrix `ahead` are prefetched meanwhile, one cache line of each.
        """

        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            def vector(matrix: Any, row: int, index: int) -> Any:
                return element(builder, _row(builder, matrix, I64(row)), FLOATS, I64(index))

            out, start, x, ahead = (cgutils.unpack_tuple(builder, args[i]) for i in (0, 1, 2, 7))
            for count in _each_count(builder, args[5], PANEL_ROWS):
                places = itertools.product(range(count), range(vectors))
                totals = {place: cgutils.alloca_once_value(builder, FLOATS(None)) for place in places}
                with builder.if_then(builder.icmp_signed("!=", start[0], I64(0))):
                    for place, total in totals.items():
                        builder.store(builder.load(vector(start, *place), align=4), total)
                with cgutils.for_range(builder, args[6]) as loop:
                    emit_prefetch(builder, _row(builder, ahead, loop.index), 2)
                    line = _row(builder, (args[4], I64(4 * PANEL)), loop.index)
                    columns = [
                        builder.load(element(builder, line, kind, I64(i)), align=4) for i in range(vectors)
                    ]
                    offset = builder.mul(loop.index, args[3])
                    for row in range(count):
                        factor = pointer(builder, _row(builder, x, I64(row)), kind.element, offset)
                        spread = splat(builder, builder.load(factor, align=2))
                        for index, column in enumerate(columns):
                            total = totals[row, index]
                            builder.store(add(builder, builder.load(total), spread, column), total)
                for place, total in totals.items():
                    builder.store(builder.load(total), vector(out, *place), align=4)

        return types.void(*[_MATRIX] * 3, *[types.int64] * 4, _MATRIX), build

    return multiply


multiply_panel = _panel_product(FLOATS, _add_product)
multiply_panel_of_pairs = _panel_product(PAIRS, _add_products)  # Each element packs two bfloat16 values.


def _strip_product(
    builder: Any, matrices: list[Any], length: Any, rows: int, strips: list[Any], ahead: list[Any], level: int
) -> None:
    """Emits out = start + x @ strips, where `matrices` holds out, start and x.

    Each step of the loop prefetches the next row of each matrix in `ahead`, into the cache of that `level`.
    """
    out, start, x = matrices
    places = itertools.product(range(rows), range(len(strips)))
    totals = {place: [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2)] for place in places}
    with cgutils.for_range(builder, length) as loop:
        for matrix in ahead:
            emit_prefetch(builder, _row(builder, matrix, loop.index), level)
        for index, strip in enumerate(strips):
            pairs = builder.load(pointer(builder, _row(builder, strip, loop.index), PAIRS), align=2)
            halves = _halves(builder, pairs)
            for row in range(rows):
                spread = splat(
                    builder, builder.load(element(builder, _row(builder, x, I64(row)), F32, loop.index))
                )
                for total, half in zip(totals[row, index], halves, strict=True):
                    builder.store(_add_product(builder, builder.load(total), spread, half), total)
    whole = ir.VectorType(F32, STRIP)
    interleaved = ir.VectorType(I32, STRIP)([i // 2 + i % 2 * LANES for i in range(STRIP)])
    for (row, index), pair in totals.items():
        source, target = (
            element(builder, _row(builder, m, I64(row)), whole, I64(index)) for m in (start, out)
        )
        sums = builder.shuffle_vector(*map(builder.load, pair), interleaved)
        result = cgutils.alloca_once_value(builder, sums)
        with builder.if_then(builder.icmp_signed("!=", start[0], I64(0))):
            builder.store(builder.fadd(sums, builder.load(source, align=4)), result)
        builder.store(builder.load(result), target, align=4)


@intrinsic
def multiply_strip(
    context: Any, out: Any, start: Any, x: Any, strip: Any, rows: Any, length: Any, ahead: Any
) -> Any:
    """Computes out = start + x @ strip, for up to STRIP_ROWS rows.

    `strip` is bfloat16 [length, STRIP], and the other matrices are float32. A `start` with address 0 stands
    for zeros. The first `length` rows of the matrix `ahead` are prefetched meanwhile, one cache line of each.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        *matrices, strip, ahead = (cgutils.unpack_tuple(builder, args[i]) for i in (0, 1, 2, 3, 6))
        for count in _each_count(builder, args[4], STRIP_ROWS):
            _strip_product(builder, matrices, args[5], count, [strip], [ahead], 2)

    return types.void(*[_MATRIX] * 4, types.int64, types.int64, _MATRIX), build


@intrinsic
def multiply_row(context: Any, out: Any, start: Any, x: Any, weight: Any, strips: Any, length: Any) -> Any:
    """Computes out = start + x @ weight, for one float32 row and up to ROW_STRIPS consecutive strips.

    The strips are read side by side, because a core's hardware prefetcher keeps more loads in flight for
    several streams than for one.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stride = I64(2 * STRIP)
        weight = args[3], builder.mul(args[5], stride)
        for count in _each_count(builder, args[4], ROW_STRIPS):
            strips = [(_row(builder, weight, I64(index)), stride) for index in range(count)]
            ahead = [(builder.add(address, I64(_PREFETCH_BYTES)), stride) for address, _ in strips]
            _strip_product(builder, [(address, I64(0)) for address in args[:3]], args[5], 1, strips, ahead, 1)

    return types.void(*[types.int64] * 6), build


@intrinsic
def widen_strip_row(context: Any, source: Any, target: Any) -> Any:
    """Copies STRIP bfloat16 values to float32."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        words = ir.VectorType(I32, STRIP)
        bits = builder.zext(
            builder.load(pointer(builder, args[0], ir.VectorType(I16, STRIP)), align=2), words
        )
        builder.store(builder.shl(bits, words(16)), builder.bitcast(args[1], words.as_pointer()), align=4)

    return types.void(types.int64, FLOAT_ADDRESS), build
