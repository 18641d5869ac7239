"""What Numba lacks for bfloat16: addresses, conversions, and tiles of products in vector registers.

A bare integer is the address of bfloat16. Activations may be float32 instead, so `at` gives theirs a type.
"""

import functools
import itertools
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.config import CPU_NAME
from numba.extending import intrinsic

_FEATURES = {} if CPU_NAME else binding.get_host_cpu_features()  # Numba may be told to target another CPU
HAS_DOT = bool(_FEATURES.get("avx512bf16"))
_LANES = 16 if _FEATURES.get("avx512f") else 8
STEP = 32  # a row's length must be a multiple of this
TILE = 4
WIDE = 4 if _LANES == 16 else 2  # with fewer registers, a wider tile would spill
PANEL = 4 * _LANES
STRIP = 2 * _LANES  # the columns of `multiply_strip`: one vector of bfloat16
STRIP_ROWS = 6  # their sums fill 12 of AVX2's 16 registers
_PREFETCH_ROWS = 2 * TILE
_PREFETCH_STRIP_ROWS = 64

binding.initialize_native_asmparser()  # the dot product's intrinsic differs between releases of LLVM

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_ZERO = _I64(0)
_PAIRS, _FLOATS = ir.VectorType(_I32, _LANES), ir.VectorType(_F32, _LANES)


_FLOAT_ADDRESS = types.CPointer(types.float32)


def _address_type(given: Any) -> Any:
    return _FLOAT_ADDRESS if given == _FLOAT_ADDRESS else types.int64


def _pointer(builder: Any, address: Any, kind: Any, offset: Any = _ZERO) -> Any:
    """`offset` is in bytes."""
    return builder.inttoptr(builder.add(address, offset), kind.as_pointer())


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, _LANES)(None), value, _I32(0))
    return builder.shuffle_vector(first, first, _PAIRS([0] * _LANES))


@intrinsic
def at(context: Any, like: Any, address: Any, index: Any) -> Any:
    """The address of that element: of float32 if `like` is a float, and otherwise of bfloat16."""
    is_float = isinstance(like, types.Float)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        offset = builder.mul(args[2], _I64(4 if is_float else 2))
        return _pointer(builder, args[1], _F32, offset) if is_float else builder.add(args[1], offset)

    return (_FLOAT_ADDRESS if is_float else types.int64)(like, types.int64, types.int64), build


@intrinsic
def load(context: Any, address: Any, index: Any) -> Any:
    """The element at that index, as a float32."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if address == _FLOAT_ADDRESS:
            return builder.load(builder.gep(args[0], [args[1]]))
        bits = builder.load(builder.gep(builder.inttoptr(args[0], _I16.as_pointer()), [args[1]]))
        return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)

    return types.float32(_address_type(address), types.int64), build


@intrinsic
def load_pair(context: Any, address: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], _I32.as_pointer()), [args[1]]), align=2)

    return types.int32(types.int64, types.int64), build


def _rounded(builder: Any, value: Any) -> Any:
    """The bits of the nearest bfloat16, ties to even."""
    bits = builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    return builder.lshr(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(16))


@intrinsic
def pair_of(context: Any, first: Any, second: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.or_(_rounded(builder, args[0]), builder.shl(_rounded(builder, args[1]), _I32(16)))

    return types.int32(types.float32, types.float32), build


@intrinsic
def store(context: Any, address: Any, index: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if address == _FLOAT_ADDRESS:
            builder.store(args[2], builder.gep(args[0], [args[1]]))
        else:
            target = builder.gep(builder.inttoptr(args[0], _I16.as_pointer()), [args[1]])
            builder.store(builder.trunc(_rounded(builder, args[2]), _I16), target)

    return types.void(_address_type(address), types.int64, types.float32), build


@intrinsic
def power_of_two(context: Any, exponent: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.add(args[0], _I32(127)), _I32(23)), _F32)

    return types.float32(types.int32), build


@intrinsic
def largest(context: Any, address: Any, count: Any) -> Any:
    """Of at least one float32. Numba's own loop would not be vectorized, for the sake of NaN."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(first: Any, kind: Any, start: Any, end: Any) -> Any:
            top, size = cgutils.alloca_once_value(builder, first), _I64(4 * getattr(kind, "count", 1))
            with cgutils.for_range(builder, end, start) as loop:
                new = builder.load(_pointer(builder, args[0], kind, builder.mul(loop.index, size)), align=4)
                builder.store(larger(new, builder.load(top)), top)
            return builder.load(top)

        def larger(a: Any, b: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", a, b), a, b)

        vectors = builder.sdiv(args[1], _I64(_LANES))
        lanes = fold(
            _splat(builder, builder.load(_pointer(builder, args[0], _F32))), _FLOATS, _I64(0), vectors
        )
        top = functools.reduce(larger, (builder.extract_element(lanes, _I32(i)) for i in range(_LANES)))
        return fold(top, _F32, builder.mul(vectors, _I64(_LANES)), args[1])

    return types.float32(types.int64, types.int64), build


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _prefetch(builder: Any, address: Any, offset: Any) -> None:
    soon = _pointer(builder, address, ir.IntType(8), offset)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), soon, _I32(0), _I32(3), _I32(1))


def _add_product(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{_LANES}f32", _FLOATS, a, b, total)


def _halves(builder: Any, pairs: Any) -> list[Any]:
    """The first bfloat16 of each lane, and the second, as float32."""
    halves = builder.shl(pairs, _PAIRS([16] * _LANES)), builder.and_(pairs, _PAIRS([-65536] * _LANES))
    return [builder.bitcast(half, _FLOATS) for half in halves]


def _add_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Each lane of `a` and `b` holds two bfloat16."""
    if HAS_DOT:
        kind = ir.FunctionType(_FLOATS, [_FLOATS, _PAIRS, _PAIRS])
        return builder.asm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [total, a, b], side_effect=False)
    for x, y in zip(_halves(builder, a), _halves(builder, b), strict=True):
        total = _add_product(builder, total, x, y)
    return total


def _sum_each(builder: Any, vectors: list[Any]) -> list[Any]:
    """Folds pairs of vectors into one, which takes far fewer shuffles than summing each alone."""
    count, evens = len(vectors), list(range(0, 2 * _LANES, 2))
    for _ in range(_LANES.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [
            builder.fadd(*(builder.shuffle_vector(a, b, _PAIRS([i + odd for i in evens])) for odd in (0, 1)))
            for a, b in pairs
        ]
    return [builder.extract_element(vectors[i // _LANES], _I32(i % _LANES)) for i in range(count)]


def _rows(builder: Any, count: int, start: Any, stride: Any, left: Any) -> list[Any]:
    """Their addresses. Where fewer are left, the last one is repeated."""
    last = builder.sub(left, _I64(1))
    indices = (builder.select(builder.icmp_signed("<", _I64(i), last), _I64(i), last) for i in range(count))
    return [builder.add(start, builder.mul(stride, index)) for index in indices]


def _dot_tile(columns: int) -> Any:
    @intrinsic
    def dots(
        context: Any, a: Any, a_stride: Any, a_rows: Any, b: Any, b_stride: Any, b_rows: Any, length: Any
    ) -> Any:
        """Of TILE rows of bfloat16 at `a` with `columns` rows at `b`, the first fastest.

        `a_stride` is in bytes, and `b_stride` in elements.
        """
        result, widens = types.UniTuple(types.float32, TILE * columns), b == _FLOAT_ADDRESS
        step, b_size = (_LANES, 4) if widens else (2 * _LANES, 2)

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def vector(row: Any, kind: Any, size: int) -> Any:
                offset = builder.mul(loop.index, _I64(step * size))
                return builder.load(_pointer(builder, row, kind, offset), align=2)

            def widened(row: Any) -> Any:
                bits = builder.zext(vector(row, ir.VectorType(_I16, _LANES), 2), _PAIRS)
                return _halves(builder, bits)[0]

            first_b = builder.ptrtoint(args[3], _I64) if widens else args[3]
            streamed = _rows(builder, TILE, *args[:3])
            reused = _rows(builder, columns, first_b, builder.mul(args[4], _I64(b_size)), args[5])
            totals = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(TILE * columns)]
            ahead = builder.mul(args[1], _I64(_PREFETCH_ROWS))
            with cgutils.for_range(builder, builder.sdiv(args[6], _I64(step))) as loop:
                for row in streamed:  # rows are too short for the processor's own prefetcher
                    _prefetch(builder, row, builder.add(builder.mul(loop.index, _I64(2 * step)), ahead))
                xs = [widened(row) if widens else vector(row, _PAIRS, 2) for row in streamed]
                ys = [vector(row, _FLOATS if widens else _PAIRS, b_size) for row in reused]
                add = _add_product if widens else _add_products
                for total, (y, x) in zip(totals, itertools.product(ys, xs), strict=True):
                    builder.store(add(builder, builder.load(total), x, y), total)
            return context.make_tuple(builder, result, _sum_each(builder, list(map(builder.load, totals))))

        return result(*[types.int64] * 3, _address_type(b), *[types.int64] * 3), build

    return dots


dots_with_one, dots_with_several = _dot_tile(1), _dot_tile(WIDE)


@intrinsic
def add_panel(context: Any, sums: Any, a: Any, a_stride: Any, a_rows: Any, panel: Any, pairs: Any) -> Any:
    """Adds to the float32 [TILE, PANEL] at `sums` the rows at `a` times the [pairs, PANEL] at `panel`."""
    vectors = PANEL // _LANES

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def element(address: Any, kind: Any, index: Any) -> Any:
            return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])

        targets = [element(args[0], _FLOATS, _I64(index)) for index in range(TILE * vectors)]
        totals = [cgutils.alloca_once_value(builder, builder.load(target, align=4)) for target in targets]
        rows = _rows(builder, TILE, *args[1:4])
        with cgutils.for_range(builder, args[5]) as loop:
            first = builder.mul(loop.index, _I64(vectors))
            columns = [
                builder.load(element(args[4], _PAIRS, builder.add(first, _I64(i))), align=4)
                for i in range(vectors)
            ]
            for row, address in enumerate(rows):
                spread = _splat(builder, builder.load(element(address, _I32, loop.index), align=2))
                for total, column in zip(totals[row * vectors :], columns, strict=False):
                    builder.store(_add_products(builder, builder.load(total), spread, column), total)
        for target, total in zip(targets, totals, strict=True):
            builder.store(builder.load(total), target, align=4)

    return types.void(types.uint64, types.int64, types.int64, types.int64, types.uint64, types.int64), build


@intrinsic
def multiply_strip(context: Any, out: Any, start: Any, x: Any, strip: Any, rows: Any, length: Any) -> Any:
    """out = start + x @ strip, for up to STRIP_ROWS rows. Each matrix is its address and its stride in bytes.

    `strip` is bfloat16 [length, STRIP], and the others are float32. A `start` at 0 stands for zeros.
    """

    def build_for(builder: Any, count: int, matrices: list[Any], length: Any) -> None:
        def row(matrix: Any, index: Any) -> Any:
            return builder.add(matrix[0], builder.mul(matrix[1], index))

        out, start, x, strip = matrices
        totals = [[cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(2)] for _ in range(count)]
        with cgutils.for_range(builder, length) as loop:
            _prefetch(builder, row(strip, loop.index), builder.mul(strip[1], _I64(_PREFETCH_STRIP_ROWS)))
            halves = _halves(
                builder, builder.load(_pointer(builder, row(strip, loop.index), _PAIRS), align=2)
            )
            for index, pair in enumerate(totals):
                factor = _pointer(builder, row(x, _I64(index)), _F32, builder.mul(loop.index, _I64(4)))
                spread = _splat(builder, builder.load(factor))
                for total, half in zip(pair, halves, strict=True):
                    builder.store(_add_product(builder, builder.load(total), spread, half), total)
        whole = ir.VectorType(_F32, STRIP)
        interleaved = ir.VectorType(_I32, STRIP)([i // 2 + i % 2 * _LANES for i in range(STRIP)])
        for index, pair in enumerate(totals):
            sums = builder.shuffle_vector(*map(builder.load, pair), interleaved)
            result = cgutils.alloca_once_value(builder, sums)
            with builder.if_then(builder.icmp_signed("!=", start[0], _I64(0))):
                earlier = builder.load(_pointer(builder, row(start, _I64(index)), whole), align=4)
                builder.store(builder.fadd(sums, earlier), result)
            builder.store(builder.load(result), _pointer(builder, row(out, _I64(index)), whole), align=4)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrices = [cgutils.unpack_tuple(builder, matrix) for matrix in args[:4]]
        for count in range(1, STRIP_ROWS + 1):
            with builder.if_then(
                builder.icmp_signed(">=" if count == STRIP_ROWS else "==", args[4], _I64(count))
            ):
                build_for(builder, count, matrices, args[5])

    return types.void(*[types.UniTuple(types.int64, 2)] * 4, types.int64, types.int64), build
