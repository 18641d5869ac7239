"""This module emits matmul micro-kernels in LLVM IR, whose accumulators stay in vector registers.

The CPU's matmul and attention kernels are built from these.
"""

import itertools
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
    element,
    pointer,
    splat,
)

STEP = 32  # the length of a row in a dot product must be a multiple of this
TILE = 4  # One tile has this many rows of the first operand.
# One tile has this many rows of the second operand. AVX2 has fewer registers, so a wider tile would spill
# there.
WIDE = 4 if LANES == 16 else 2
PANEL = 4 * LANES  # `add_panel` computes this many columns, which fill four vectors of float32.
STRIP = 2 * LANES  # `multiply_strip` computes this many columns, which fill one vector of bfloat16.
STRIP_ROWS = 6  # `multiply_strip` computes this many rows, whose sums fill 12 of AVX2's 16 registers.
_PREFETCH_ROWS = 2 * TILE
_PREFETCH_STRIP_ROWS = 32

# The bfloat16 dot product is inline assembly, because its intrinsic differs between releases of LLVM.
binding.initialize_native_asmparser()


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _prefetch(builder: Any, address: Any, offset: Any) -> None:
    soon = pointer(builder, address, ir.IntType(8), offset)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), soon, I32(0), I32(3), I32(1))


def _add_product(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, total)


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
                    _prefetch(builder, row, builder.add(builder.mul(loop.index, I64(2 * step)), ahead))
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


@intrinsic
def add_panel(context: Any, sums: Any, a: Any, a_stride: Any, a_rows: Any, panel: Any, pairs: Any) -> Any:
    """Multiplies TILE rows at `a` by a panel, and adds the product to the float32 [TILE, PANEL] at `sums`.

    `panel` is the address of [pairs, PANEL] elements, each of which packs two bfloat16 values.
    """
    vectors = PANEL // LANES

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        targets = [element(builder, args[0], FLOATS, I64(index)) for index in range(TILE * vectors)]
        totals = [cgutils.alloca_once_value(builder, builder.load(target, align=4)) for target in targets]
        rows = _rows(builder, TILE, *args[1:4])
        with cgutils.for_range(builder, args[5]) as loop:
            first = builder.mul(loop.index, I64(vectors))
            columns = [
                builder.load(element(builder, args[4], PAIRS, builder.add(first, I64(i))), align=4)
                for i in range(vectors)
            ]
            for row, address in enumerate(rows):
                spread = splat(builder, builder.load(element(builder, address, I32, loop.index), align=2))
                for total, column in zip(totals[row * vectors :], columns, strict=False):
                    builder.store(_add_products(builder, builder.load(total), spread, column), total)
        for target, total in zip(targets, totals, strict=True):
            builder.store(builder.load(total), target, align=4)

    return types.void(types.uint64, types.int64, types.int64, types.int64, types.uint64, types.int64), build


@intrinsic
def multiply_strip(context: Any, out: Any, start: Any, x: Any, strip: Any, rows: Any, length: Any) -> Any:
    """Computes out = start + x @ strip, for up to STRIP_ROWS rows.

    Each matrix is passed as its address and its row stride in bytes. `strip` is bfloat16 [length, STRIP], and
    the others are float32. A `start` with address 0 stands for zeros.
    """

    def build_for(builder: Any, count: int, matrices: list[Any], length: Any) -> None:
        def row(matrix: Any, index: Any) -> Any:
            return builder.add(matrix[0], builder.mul(matrix[1], index))

        out, start, x, strip = matrices
        totals = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(2)] for _ in range(count)]
        with cgutils.for_range(builder, length) as loop:
            _prefetch(builder, row(strip, loop.index), builder.mul(strip[1], I64(_PREFETCH_STRIP_ROWS)))
            halves = _halves(builder, builder.load(pointer(builder, row(strip, loop.index), PAIRS), align=2))
            for index, pair in enumerate(totals):
                factor = pointer(builder, row(x, I64(index)), F32, builder.mul(loop.index, I64(4)))
                spread = splat(builder, builder.load(factor))
                for total, half in zip(pair, halves, strict=True):
                    builder.store(_add_product(builder, builder.load(total), spread, half), total)
        whole = ir.VectorType(F32, STRIP)
        interleaved = ir.VectorType(I32, STRIP)([i // 2 + i % 2 * LANES for i in range(STRIP)])
        for index, pair in enumerate(totals):
            sums = builder.shuffle_vector(*map(builder.load, pair), interleaved)
            result = cgutils.alloca_once_value(builder, sums)
            with builder.if_then(builder.icmp_signed("!=", start[0], I64(0))):
                earlier = builder.load(pointer(builder, row(start, I64(index)), whole), align=4)
                builder.store(builder.fadd(sums, earlier), result)
            builder.store(builder.load(result), pointer(builder, row(out, I64(index)), whole), align=4)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrices = [cgutils.unpack_tuple(builder, matrix) for matrix in args[:4]]
        for count in range(1, STRIP_ROWS + 1):
            with builder.if_then(
                builder.icmp_signed(">=" if count == STRIP_ROWS else "==", args[4], I64(count))
            ):
                build_for(builder, count, matrices, args[5])

    return types.void(*[types.UniTuple(types.int64, 2)] * 4, types.int64, types.int64), build
