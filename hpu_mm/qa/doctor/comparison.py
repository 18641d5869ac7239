"""This module runs a function on the device and on the CPU, and compares the two results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.backends.kernels import Kernels

TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.08}


def random_tensor(*shape: int) -> Tensor:
    """Returns a random float32 tensor whose values bfloat16 can hold exactly."""
    return torch.randn(shape).bfloat16().float()


def compare_with_cpu(
    backend: Backend, function: Callable[..., Tensor], *inputs: Any, exact: bool = False
) -> None:
    """Runs `function(kernels, *inputs)` on the device and on the CPU, and raises if the results differ.

    The device runs it as a captured graph, in float32 and in bfloat16, or with `exact` only in float32. An
    operator that falls back to the host is a failure too.
    """

    def moved(x: Any, dtype: torch.dtype) -> Any:
        is_tensor = isinstance(x, Tensor)
        return backend.place(x, dtype if x.is_floating_point() else x.dtype) if is_tensor else x

    wanted = function(Kernels(), *inputs)
    backend.synchronize()
    fallbacks = backend.fallbacks()
    for dtype in [torch.float32] if exact else TOLERANCE:
        run = backend.graph(backend.region(partial(function, backend.kernels)))
        found = backend.download(run(*(moved(x, dtype) for x in inputs))).float()
        tolerance = TOLERANCE[dtype]
        if not torch.allclose(found, wanted.float(), tolerance, tolerance):
            raise AssertionError(
                f"in {dtype}, the result differs from the CPU's by {float((found - wanted).abs().max()):.3g}"
            )
    if backend.fallbacks() > fallbacks:
        raise AssertionError("an operator fell back to the host")
