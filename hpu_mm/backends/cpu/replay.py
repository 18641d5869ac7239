"""This module replays recorded kernel calls on the CPU, as a device replays a graph.

A replay skips the Python code that takes a third of a small decode step's time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_mm.backends.cpu.kernels import CompiledKernels, Tape

# These operators are replayed with `out=`, which is faster than computing a new result and copying it.
_WITH_OUT: dict[Any, Any] = {
    torch.ops.aten.add.Tensor: torch.add,
    torch.ops.aten.index_select.default: torch.index_select,
}


class Replay:
    """A `Replay` records a function's kernel calls on the first call, and replays them on later calls.

    As with a CUDA graph, a later call copies its arguments into the first call's tensors, and returns the
    same result tensors. If the recording cannot be replayed, the function runs as usual.
    """

    def __init__(self, kernels: CompiledKernels, function: Callable[..., Any]) -> None:
        self._kernels = kernels
        self._function = function
        self._tape: Tape | None = None

    def __call__(self, *args: Any) -> Any:
        if self._tape is None:
            return self._record(args)
        if not self._tape.is_replayable:
            return self._function(*args)
        for static, given in zip(self._args, args, strict=True):
            if given is not static:
                static.copy_(given)
        for function, arguments in self._tape.calls:
            function(*arguments)
        return self._result

    def _record(self, args: tuple[Any, ...]) -> Any:
        tape = Tape()
        with _Recorder(tape), self._kernels.recording(tape):
            self._result = self._function(*args)
        self._args = args
        self._tape = tape if tape.is_replayable else Tape(is_replayable=False)
        return self._result


class _Recorder(TorchDispatchMode):
    """This dispatch mode appends each torch operator call to a `Tape`.

    Numba kernel calls do not pass through the dispatcher, and are appended where they are launched.
    """

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        self._tape.tensors.append(result)
        calls = self._tape.calls
        if operator._schema.is_mutable:
            calls.append((partial(operator, **kwargs), args))
        elif operator in _WITH_OUT:
            calls.append((partial(_WITH_OUT[operator], **kwargs, out=result), args))
        elif not (_is_view(result, args[0]) or operator is torch.ops.aten.new_empty.default):
            calls.append((lambda: result.copy_(operator(*args, **kwargs)), ()))
        return result


def _is_view(result: Any, source: Any) -> bool:
    first = result[0] if isinstance(result, tuple | list) else result
    return (
        isinstance(source, Tensor)
        and first.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    )
