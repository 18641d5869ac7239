"""This package implements the CPU back end.

The CPU compiles nothing for a new shape, so steps run unpadded by default.
"""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import cast

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hpu_mm import env
from hpu_mm.backends.attention import Attention
from hpu_mm.backends.base import Backend, Function, Peak
from hpu_mm.backends.cpu.attention import ExactAttention
from hpu_mm.backends.cpu.kernels import CompiledKernels, Float64Kernels, TorchKernels
from hpu_mm.backends.cpu.replay import Replay
from hpu_mm.backends.delta_rule import DeltaRule
from hpu_mm.backends.kernels import Matrix
from hpu_mm.backends.tensor_tracker import TensorTracker
from hpu_mm.spec import AttentionSpec, DeltaNetSpec

# Only decode steps of up to this many rows are replayed, because each batch size needs a recording.
_MAX_REPLAYED_ROWS = 32


def bfloat16_kernels() -> TorchKernels:
    """Returns the bfloat16 kernels that suit this processor's instruction set."""
    # The import is late so that float32 engines do not load Numba.
    from hpu_mm.backends.cpu import native, simd, widening

    return native.NativeKernels() if simd.HAS_DOT else widening.WideningKernels()


class CpuBackend(Backend):
    """The CPU back end runs the model on the host's processors."""

    name = "CPU"
    kernels: TorchKernels
    pads = False  # a bucket plan or a forced warm-up turns padding on
    compiles_regions = False
    has_fp8 = False
    overlaps_steps = False
    has_dedicated_memory = False
    recipe_bytes = 0

    def __init__(self, dtype: str, ranks: int = 1, rounds_to_fp8: bool = False) -> None:
        self._ranks = ranks  # the memory budget assumes that all the ranks share this host
        self.device = torch.device("cpu")
        # bfloat16 halves the bytes to read.
        self.dtype = torch.float32 if dtype == "float32" else torch.bfloat16
        if dtype == "float32":
            self.kernels = Float64Kernels() if rounds_to_fp8 else TorchKernels()
        else:
            self.kernels = bfloat16_kernels()
        if isinstance(self.kernels, CompiledKernels) and ranks == 1:
            self.max_replayed_rows = _MAX_REPLAYED_ROWS
        self._tracker = TensorTracker(self.device)
        self._available = psutil.virtual_memory().available

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.kernels.activation_dtype

    def pack_weight(self, weight: Tensor) -> Matrix:
        return tree_map_only(Tensor, self._tracker.add, self.kernels.pack_weight(weight))

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._tracker.add(super().place(tensor, dtype))

    def attention(self, spec: AttentionSpec) -> Attention:
        return super().attention(spec) if self.pads else ExactAttention(spec, self.kernels)

    def delta_rule(self, spec: DeltaNetSpec, taps: Tensor) -> DeltaRule:
        if self.pads or not isinstance(self.kernels, CompiledKernels):
            return super().delta_rule(spec, taps)
        # The import is late so that float32 engines do not load Numba.
        from hpu_mm.backends.cpu.recurrence import ExactDeltaRule

        return ExactDeltaRule(spec, self.kernels, partial(self.place, dtype=self.state_dtype), taps)

    def graph(self, function: Function) -> Function:
        if self.pads or not isinstance(self.kernels, CompiledKernels):
            return function
        return cast(Function, Replay(self.kernels, function))

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        # NumPy's zeros take no physical memory until they are written, unlike torch's.
        untouched = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
        return self._tracker.add(torch.from_numpy(untouched).view(dtype).view(shape))

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or "can't allocate memory" in str(error)

    def memory_budget(self, utilization: float) -> int:
        """Returns this rank's share of the host's memory.

        The total is `utilization` times the host's memory or its container's limit, and no more than was
        available when the back end started.
        """
        return min(int(utilization * env.host_memory()), self._available) // self._ranks

    def memory_in_use(self) -> int:
        return self._tracker.live

    def watch_peak(self) -> AbstractContextManager[Peak]:
        return self._tracker.watch_peak()
