"""This module runs kernels on the CPU's threads, as a stream runs kernels on a device.

A program is a list of kernel calls, each of which is cut into tasks. All of a program runs in one parallel
region, so a replayed decode step neither returns to Python nor wakes the threads between its kernels. The
threads take tasks from a shared counter, because the cores of a shared machine differ in speed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from hpu_mm.backends.cpu.simd import FLOAT_ADDRESS, I32, I64, call, compiled, element, with_options

Kernel = Callable[..., None]

_POINTERS = {torch.float32: FLOAT_ADDRESS, torch.int64: types.CPointer(types.int64)}
_HEADER = 4  # A call starts with the kernel's address and its numbers of items, items per task and arguments.
_MAX_ARGUMENTS = 24
_SPINS_BEFORE_YIELD = 2**14
# These are the indices of two counters, which lie in different cache lines.
_TAKEN = 8
_FINISHED = 24


def encode(kernel: Kernel, items: int, items_per_task: int, arguments: Sequence[Tensor | int]) -> list[int]:
    """Returns the words of one call of a program, and compiles the kernel if it has not been compiled yet.

    Each task runs `kernel(first, end, *arguments)` on its own range of the items. A float32 or int64 tensor
    arrives there as a typed pointer, and any other tensor as its address. A kernel must not allocate on the
    heap or raise, because it is called as a C function, which cannot report an error.
    """
    dtypes = tuple([x.dtype if isinstance(x, Tensor) else None for x in arguments])
    words = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
    return [_specialized(kernel, dtypes).address, items, max(1, items_per_task), len(words), *words]


@functools.cache
def _specialized(kernel: Kernel, dtypes: tuple[Any, ...]) -> Any:
    assert len(dtypes) <= _MAX_ARGUMENTS
    signature = types.void(types.int64, types.int64, *(_POINTERS.get(x, types.int64) for x in dtypes))
    return with_options(functools.partial(numba.cfunc, signature), kernel)


@intrinsic
def _call_kernel(context: Any, words: Any, first: Any, end: Any) -> Any:
    """Runs the call whose words are at the address `words`, on the items from `first` up to `end`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def word(index: int) -> Any:
            return builder.load(element(builder, args[0], I64, I64(index)))

        given = word(_HEADER - 1)
        for count in range(_MAX_ARGUMENTS + 1):
            with builder.if_then(builder.icmp_signed("==", given, I64(count))):
                kind = ir.FunctionType(ir.VoidType(), [I64] * (2 + count))
                kernel = builder.inttoptr(word(0), kind.as_pointer())
                builder.call(kernel, [*args[1:], *(word(_HEADER + index) for index in range(count))])

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic
def _increment(context: Any, counter: Any) -> Any:
    """Atomically increments the int64 at the address `counter`, and returns its previous value."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", element(builder, args[0], I64, I64(0)), I64(1), "release")

    return types.int64(types.int64), build


@intrinsic
def _wait_for(context: Any, counter: Any, value: Any) -> Any:
    """Spins until the int64 at the address `counter` reaches `value`.

    A long wait yields the core, because the thread that it waits for may have none.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        reached = builder.append_basic_block()
        with cgutils.for_range(builder, I64(2**62)) as loop:
            current = builder.load_atomic(element(builder, args[0], I64, I64(0)), "acquire", 8)
            with builder.if_then(builder.icmp_signed(">=", current, args[1])):
                builder.branch(reached)
            with builder.if_then(builder.icmp_signed(">", loop.index, I64(_SPINS_BEFORE_YIELD))):
                call(builder, "sched_yield", I32)
        builder.branch(reached)
        builder.position_at_end(reached)

    return types.void(types.int64, types.int64), build


@compiled()
def _work(program: Any, counters: Any) -> None:
    """Takes the program's tasks in order, until none is left.

    A task starts when all the tasks of earlier calls have finished. Unlike a barrier, that rule waits only
    for threads that hold a task, so the program finishes however few threads turn up.
    """
    taken = np.int64(counters.ctypes.data) + 8 * _TAKEN
    finished = np.int64(counters.ctypes.data) + 8 * _FINISHED
    task = _increment(taken)
    position = earlier = 0
    while position < len(program):
        items, items_per_task = program[position + 1], program[position + 2]
        tasks = -(-items // items_per_task)
        while task < earlier + tasks:
            first = (task - earlier) * items_per_task
            _wait_for(finished, earlier)
            _call_kernel(
                np.int64(program.ctypes.data) + 8 * position, first, min(items, first + items_per_task)
            )
            _increment(finished)
            task = _increment(taken)
        earlier += tasks
        position += _HEADER + program[position + _HEADER - 1]


@compiled(parallel=True)
def run(program: Any, threads: int) -> None:
    """Runs a program, which is an int64 array of the words of its calls."""
    counters = np.empty(_FINISHED + 8, np.int64)  # Numba would make np.zeros a parallel loop of its own
    counters[_TAKEN] = counters[_FINISHED] = 0
    if threads == 1:
        _work(program, counters)
    else:
        for _ in prange(threads):
            _work(program, counters)
