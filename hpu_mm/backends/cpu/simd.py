"""What Numba lacks for bfloat16: addresses, conversions, and a tile of dot products in vector registers."""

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
_PREFETCH_ROWS = 2 * TILE

binding.initialize_native_asmparser()  # the dot product's intrinsic differs between releases of LLVM

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_PAIRS, _FLOATS = ir.VectorType(_I32, _LANES), ir.VectorType(_F32, _LANES)


@intrinsic
def load(context: Any, address: Any, index: Any) -> Any:
    """The bfloat16 at that index, as a float32."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.load(builder.gep(builder.inttoptr(args[0], _I16.as_pointer()), [args[1]]))
        return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)

    return types.float32(types.int64, types.int64), build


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
        target = builder.gep(builder.inttoptr(args[0], _I16.as_pointer()), [args[1]])
        builder.store(builder.trunc(_rounded(builder, args[2]), _I16), target)

    return types.void(types.int64, types.int64, types.float32), build


@intrinsic
def power_of_two(context: Any, exponent: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.add(args[0], _I32(127)), _I32(23)), _F32)

    return types.float32(types.int32), build


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _add_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Each lane of `a` and `b` holds two bfloat16."""
    if HAS_DOT:
        kind = ir.FunctionType(_FLOATS, [_FLOATS, _PAIRS, _PAIRS])
        return builder.asm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [total, a, b], side_effect=False)
    for half in (
        lambda x: builder.shl(x, _PAIRS([16] * _LANES)),
        lambda x: builder.and_(x, _PAIRS([-65536] * _LANES)),
    ):
        factors = (builder.bitcast(half(x), _FLOATS) for x in (a, b))
        total = _call(builder, f"llvm.fmuladd.v{_LANES}f32", _FLOATS, *factors, total)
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
        """Of TILE rows at `a` with `columns` rows at `b`, the first fastest. Strides are in bytes."""
        result = types.UniTuple(types.float32, TILE * columns)

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def vector(address: Any) -> Any:
                return builder.load(
                    builder.inttoptr(builder.add(address, offset), _PAIRS.as_pointer()), align=2
                )

            streamed, reused = _rows(builder, TILE, *args[:3]), _rows(builder, columns, *args[3:6])
            totals = [cgutils.alloca_once(builder, _FLOATS) for _ in range(TILE * columns)]
            for total in totals:
                builder.store(_FLOATS([0.0] * _LANES), total)
            ahead = builder.mul(args[1], _I64(_PREFETCH_ROWS))
            with cgutils.for_range(builder, builder.sdiv(args[6], _I64(2 * _LANES))) as loop:
                offset = builder.mul(loop.index, _I64(4 * _LANES))
                for row in streamed:  # rows are too short for the processor's own prefetcher
                    soon = builder.inttoptr(builder.add(builder.add(row, offset), ahead), cgutils.voidptr_t)
                    _call(builder, "llvm.prefetch.p0", ir.VoidType(), soon, _I32(0), _I32(3), _I32(1))
                pairs = itertools.product(map(vector, reused), map(vector, streamed))
                for total, (y, x) in zip(totals, pairs, strict=True):
                    builder.store(_add_products(builder, builder.load(total), x, y), total)
            return context.make_tuple(builder, result, _sum_each(builder, list(map(builder.load, totals))))

        return result(*[types.int64] * 7), build

    return dots


dots_with_one, dots_with_several = _dot_tile(1), _dot_tile(WIDE)


@intrinsic
def add_panel(context: Any, sums: Any, a: Any, a_stride: Any, a_rows: Any, panel: Any, pairs: Any) -> Any:
    """Adds to the float32 [TILE, PANEL] at `sums` the rows at `a` times the [pairs, PANEL] at `panel`."""
    vectors = PANEL // _LANES

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def at(address: Any, kind: Any, index: Any) -> Any:
            return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])

        targets = [at(args[0], _FLOATS, _I64(index)) for index in range(TILE * vectors)]
        totals = [cgutils.alloca_once_value(builder, builder.load(target, align=4)) for target in targets]
        rows = _rows(builder, TILE, *args[1:4])
        with cgutils.for_range(builder, args[5]) as loop:
            first = builder.mul(loop.index, _I64(vectors))
            columns = [
                builder.load(at(args[4], _PAIRS, builder.add(first, _I64(i))), align=4)
                for i in range(vectors)
            ]
            for row, address in enumerate(rows):
                one = builder.insert_element(
                    _PAIRS(None), builder.load(at(address, _I32, loop.index), align=2), _I32(0)
                )
                spread = builder.shuffle_vector(one, one, _PAIRS([0] * _LANES))
                for total, column in zip(totals[row * vectors :], columns, strict=False):
                    builder.store(_add_products(builder, builder.load(total), spread, column), total)
        for target, total in zip(targets, totals, strict=True):
            builder.store(builder.load(total), target, align=4)

    return types.void(types.uint64, types.int64, types.int64, types.int64, types.uint64, types.int64), build
