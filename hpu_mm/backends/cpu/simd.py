"""This module adds the bfloat16 intrinsics that Numba lacks: addressing, conversion and vector operations.

An address that is a plain integer points to bfloat16. Activations may be float32 instead, and then `at`
returns a typed pointer, which `load` and `store` recognize.
"""

import functools
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.config import CPU_NAME
from numba.extending import intrinsic

# The host's features do not apply if Numba was told to target another CPU.
_FEATURES = {} if CPU_NAME else binding.get_host_cpu_features()
HAS_DOT = bool(_FEATURES.get("avx512bf16"))  # If true, the processor has a bfloat16 dot-product instruction.
LANES = 16 if _FEATURES.get("avx512f") else 8  # One vector register holds this many float32 values.

I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
_ZERO = I64(0)
PAIRS = ir.VectorType(I32, LANES)  # each lane packs two bfloat16 values
FLOATS = ir.VectorType(F32, LANES)


FLOAT_ADDRESS = types.CPointer(types.float32)


def address_type(given: Any) -> Any:
    return FLOAT_ADDRESS if given == FLOAT_ADDRESS else types.int64


def pointer(builder: Any, address: Any, kind: Any, offset: Any = _ZERO) -> Any:
    """Emits a pointer to a value of type `kind`, at `offset` bytes past `address`."""
    return builder.inttoptr(builder.add(address, offset), kind.as_pointer())


def element(builder: Any, address: Any, kind: Any, index: Any) -> Any:
    """Emits a pointer to element `index` of the array of `kind` at `address`."""
    return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])


def splat(builder: Any, value: Any) -> Any:
    """Emits a vector that has `value` in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return builder.shuffle_vector(first, first, PAIRS([0] * LANES))


@intrinsic
def at(context: Any, dtype_tag: Any, address: Any, index: Any) -> Any:
    """Returns the address of element `index`: of float32 if `dtype_tag` is a float, else of bfloat16."""
    is_float = isinstance(dtype_tag, types.Float)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        offset = builder.mul(args[2], I64(4 if is_float else 2))
        return pointer(builder, args[1], F32, offset) if is_float else builder.add(args[1], offset)

    return (FLOAT_ADDRESS if is_float else types.int64)(dtype_tag, types.int64, types.int64), build


@intrinsic
def load(context: Any, address: Any, index: Any) -> Any:
    """Returns element `index` of the bfloat16 or float32 array at `address`, as a float32."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if address == FLOAT_ADDRESS:
            return builder.load(builder.gep(args[0], [args[1]]))
        bits = builder.load(element(builder, args[0], I16, args[1]))
        return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), F32)

    return types.float32(address_type(address), types.int64), build


@intrinsic
def load_pair(context: Any, address: Any, index: Any) -> Any:
    """Returns pair `index` of the bfloat16 array at `address`, as two values packed in an int32."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(element(builder, args[0], I32, args[1]), align=2)

    return types.int32(types.int64, types.int64), build


def _rounded(builder: Any, value: Any) -> Any:
    """Emits the bits of the bfloat16 that is nearest to a float32 `value`, with ties rounded to even."""
    bits = builder.bitcast(value, I32)
    odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
    return builder.lshr(builder.add(bits, builder.add(odd, I32(0x7FFF))), I32(16))


@intrinsic
def pair_of(context: Any, first: Any, second: Any) -> Any:
    """Rounds two float32 values to bfloat16, and packs them in an int32 with `first` in the low half."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.or_(_rounded(builder, args[0]), builder.shl(_rounded(builder, args[1]), I32(16)))

    return types.int32(types.float32, types.float32), build


@intrinsic
def store(context: Any, address: Any, index: Any, value: Any) -> Any:
    """Writes a float32 `value` to element `index` at `address`, rounded if the array is bfloat16."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if address == FLOAT_ADDRESS:
            builder.store(args[2], builder.gep(args[0], [args[1]]))
        else:
            target = element(builder, args[0], I16, args[1])
            builder.store(builder.trunc(_rounded(builder, args[2]), I16), target)

    return types.void(address_type(address), types.int64, types.float32), build


@intrinsic
def take_task(context: Any, counter: Any) -> Any:
    """Atomically increments `counter`, an array of one int64, and returns its previous value."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(
            "add", context.make_array(counter)(context, builder, args[0]).data, I64(1), "monotonic"
        )

    return types.int64(counter), build


@intrinsic
def power_of_two(context: Any, exponent: Any) -> Any:
    """Returns 2 ** `exponent` as a float32, by building the float's bits."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.add(args[0], I32(127)), I32(23)), F32)

    return types.float32(types.int32), build


@intrinsic
def largest(context: Any, address: Any, count: Any) -> Any:
    """Returns the maximum of the `count` float32 values at `address`. `count` must be at least 1.

    The SIMD loop is written in LLVM IR. Numba would not vectorize a plain loop, because reordering the
    comparisons could change the result when a value is NaN.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def fold(first: Any, kind: Any, start: Any, end: Any) -> Any:
            top = cgutils.alloca_once_value(builder, first)
            size = I64(4 * getattr(kind, "count", 1))
            with cgutils.for_range(builder, end, start) as loop:
                new = builder.load(pointer(builder, args[0], kind, builder.mul(loop.index, size)), align=4)
                builder.store(larger(new, builder.load(top)), top)
            return builder.load(top)

        def larger(a: Any, b: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", a, b), a, b)

        vectors = builder.sdiv(args[1], I64(LANES))
        lanes = fold(splat(builder, builder.load(pointer(builder, args[0], F32))), FLOATS, I64(0), vectors)
        top = functools.reduce(larger, (builder.extract_element(lanes, I32(i)) for i in range(LANES)))
        return fold(top, F32, builder.mul(vectors, I64(LANES)), args[1])

    return types.float32(types.int64, types.int64), build
