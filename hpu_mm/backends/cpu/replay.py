"""This module replays recorded kernel calls on the CPU, as a device replays a graph.

A replay skips the Python code that takes a third of a small decode step's time. Consecutive Numba kernels
become one program, so the layers of a Llama run without returning to Python at all.
"""

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_mm.backends.cpu.kernels import CompiledKernels
from hpu_mm.backends.cpu.tape import Tape

# These operators are replayed with `out=`, which is faster than computing a new result and copying it.
_WITH_OUT: dict[Any, Any] = {
    torch.ops.aten.add.Tensor: torch.add,
    torch.ops.aten.index_select.default: torch.index_select,
}
# The pool makes its buffers with this operator, which a replay need not repeat.
_ALLOCATE = torch.ops.aten.empty.memory_format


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
        for call in self._tape.calls:
            if isinstance(call, array):
                self._kernels.run(call)
            else:
                call()
        return self._result

    def _record(self, args: tuple[Any, ...]) -> Any:
        tape = Tape()
        with _Recorder(self._kernels, tape), self._kernels.recording(tape):
            self._result = self._function(*args)
        self._args = args
        self._tape = tape if tape.is_replayable else Tape(is_replayable=False)
        return self._result


class _Recorder(TorchDispatchMode):
    """This dispatch mode appends each torch operator call to a `Tape`.

    Numba kernel calls do not pass through the dispatcher, and are appended where they are launched.
    """

    def __init__(self, kernels: CompiledKernels, tape: Tape) -> None:
        super().__init__()
        self._kernels = kernels
        self._tape = tape

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keeps torch from hiding this mode from Dynamo, whose import would stall the first decode step."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.add.Tensor and not kwargs and self._are_alike(*args):
            return self._kernels.add(*args)  # torch's add would end the program at each residual
        if operator is _ALLOCATE:
            return operator(*args, **kwargs)
        # An operator such as `reshape` may return a copy after all, which must wait for the deferred kernels.
        if operator.is_view and _is_view(result := operator(*args, **kwargs), args[0]):
            return result
        self._kernels.flush()
        result = operator(*args, **kwargs)
        calls = self._tape.calls
        if operator._schema.is_mutable:
            calls.append(partial(operator, *args, **kwargs))
            return result
        if _is_view(result, args[0]):
            return result
        if operator in _WITH_OUT:
            calls.append(partial(_WITH_OUT[operator], *args, **kwargs, out=result))
        else:
            calls.append(lambda: result.copy_(operator(*args, **kwargs)))
        self._tape.keep(result)
        return result

    def _are_alike(self, a: Tensor, b: Any) -> bool:
        """Tells whether two operands are contiguous activations of one shape."""
        return all(
            isinstance(x, Tensor) and x.dtype is self._kernels.activation_dtype and x.is_contiguous()
            for x in (a, b)
        ) and (a.dim() > 1 and a.shape == b.shape)


def _is_view(result: Any, source: Any) -> bool:
    first = result[0] if isinstance(result, tuple | list) else result
    return (
        isinstance(source, Tensor)
        and first.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    )
