"""This module adds what Numba lacks for the CPU's kernels: bfloat16, raw addresses and vector operations.

An address that is a plain integer points to bfloat16. Activations may be float32 instead, and then their
address is a typed pointer, which `at`, `load` and `store` recognize.

Numba's disk cache does not notice a change to a helper in another file, so delete __pycache__ after such a
change. No kernel may be a generator, because Numba cannot compile another kernel against a cached generator.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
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
CACHE_LINE = 64


def with_options(decorator: Any, function: Callable[..., Any]) -> Any:
    """Applies one of Numba's decorators with the kernels' options, and caches the code on disk if it can."""
    options = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
    try:
        return decorator(cache=True, **options)(function)
    except RuntimeError:  # Numba found no writable folder for its cache
        return decorator(**options)(function)


def compiled(parallel: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that compiles a function with Numba when it is first called.

    The function is inlined into each kernel that calls it. A call could reach either of two copies, which sum
    in different orders, depending on whether the kernel was just compiled or was read from the disk cache.
    """
    njit = functools.partial(numba.njit, nogil=True, parallel=parallel, forceinline=not parallel)
    return functools.partial(with_options, njit)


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


def _prefer_whole_vectors(function: Any) -> None:
    """Lets LLVM vectorize the function's loops with all of a register. On Intel, it would use 256 bits."""
    # The call bypasses llvmlite's own `add`, which knows only the attributes that have no value.
    set.add(function.attributes, f'"prefer-vector-width"="{32 * LANES}"')


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emits a call of an LLVM intrinsic, or of a function of the C library."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def emit_prefetch(builder: Any, address: Any, level: int) -> None:
    """Emits a prefetch of the cache line at `address` into the L1 or L2 cache. Any address is allowed."""
    line = pointer(builder, address, ir.IntType(8))
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - level), I32(1))


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Starts to load the cache line at `address` into the L2 cache."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0], 2)

    return types.void(types.int64), build


@intrinsic
def scratch(context: Any, count: Any) -> Any:
    """Returns a pointer to `count` float32 values on the caller's stack, aligned to a cache line."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.alloca(F32, args[0])
        values.align = CACHE_LINE
        return values

    return FLOAT_ADDRESS(types.int64), build


@intrinsic
def at(context: Any, address: Any, index: Any) -> Any:
    """Returns the address of element `index` of the bfloat16 or float32 array at `address`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if address == FLOAT_ADDRESS:
            return builder.gep(args[0], [args[1]])
        return builder.add(args[0], builder.mul(args[1], I64(2)))

    return address_type(address)(address_type(address), types.int64), build


@intrinsic
def raw(context: Any, address: Any) -> Any:
    """Returns an address as a plain integer, which is how the matmul micro-kernels take it."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], I64) if address == FLOAT_ADDRESS else args[0]

    return types.int64(address_type(address)), build


@intrinsic
def load(context: Any, address: Any, index: Any) -> Any:
    """Returns element `index` of the bfloat16 or float32 array at `address`, as a float32."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _prefer_whole_vectors(builder.function)
        if address == FLOAT_ADDRESS:
            return builder.load(builder.gep(args[0], [args[1]]))
        bits = builder.load(element(builder, args[0], I16, args[1]))
        return builder.bitcast(builder.shl(builder.zext(bits, I32), I32(16)), F32)

    return types.float32(address_type(address), types.int64), build


@intrinsic
def load_word(context: Any, address: Any, index: Any) -> Any:
    """Returns the 4 bytes at `address` + 4 * `index` as a float32, even if they are a pair of bfloat16."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(element(builder, args[0], F32, args[1]), align=2)

    return types.float32(types.int64, types.int64), build


@intrinsic
def element_size(context: Any, address: Any) -> Any:
    """Returns the bytes of one element at `address`, as a constant that removes the branches on it."""
    return types.int64(address), lambda *_: I64(4 if address == FLOAT_ADDRESS else 2)


def rounded(builder: Any, value: Any) -> Any:
    """Emits the bits of the bfloat16 that is nearest to a float32 or to each lane, with ties to even."""
    kind = PAIRS if value.type == FLOATS else I32
    bits = builder.bitcast(value, kind)
    odd = builder.and_(builder.lshr(bits, kind(16)), kind(1))
    return builder.lshr(builder.add(bits, builder.add(odd, kind(0x7FFF))), kind(16))


@intrinsic
def store(context: Any, address: Any, index: Any, value: Any) -> Any:
    """Writes a float32 `value` to element `index` at `address`, rounded if the array is bfloat16."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if address == FLOAT_ADDRESS:
            builder.store(args[2], builder.gep(args[0], [args[1]]))
        else:
            target = element(builder, args[0], I16, args[1])
            builder.store(builder.trunc(rounded(builder, args[2]), I16), target)

    return types.void(address_type(address), types.int64, types.float32), build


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
