"""The host's processors, where shapes are free."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.base import Backend, Peak
from hpu_mm.backends.plain import PlainKernels
from hpu_mm.backends.tensor_tracker import TensorTracker

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class TorchKernels(PlainKernels):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return functional.linear(x, weight, bias)

    def attention(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        return functional.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)


class CpuBackend(Backend):
    name = "CPU"
    needs_static_shapes = False
    owns_its_memory = False

    def __init__(self, dtype: str, ranks: int = 1) -> None:
        self._ranks = ranks  # at worst, they all share this host
        self.device = torch.device("cpu")
        self.dtype = _fastest_dtype() if dtype == "auto" else getattr(torch, dtype)
        self.kernels = TorchKernels()
        self._prepacks = torch.backends.mkldnn.is_available() and (
            self.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
        self._tracker = TensorTracker(self.device)
        self._available = psutil.virtual_memory().available

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._tracker.add(super().place(tensor, dtype))

    def place_matrix(self, weight: Tensor) -> Tensor:
        if not self._prepacks:
            return self.place(weight)
        return self._tracker.add(
            torch.ops.mkldnn._reorder_linear_weight(weight.to(self.dtype).contiguous(), None)
        )

    def zeros(self, *shape: int) -> Tensor:
        # Unlike torch's, numpy's zeros take no memory until they are written.
        untouched = np.zeros(math.prod(shape) * self.dtype.itemsize, np.uint8)
        return self._tracker.add(torch.from_numpy(untouched).view(self.dtype).view(shape))

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or "can't allocate memory" in str(error)

    def memory_budget(self, utilization: float) -> int:
        total = psutil.virtual_memory().total
        for path in _CONTAINER_LIMITS:
            with suppress(OSError, ValueError):
                total = min(total, int(Path(path).read_text()))
        return min(int(utilization * total), self._available) // self._ranks

    def memory_in_use(self) -> int:
        return self._tracker.live

    @contextmanager
    def watch_peak(self) -> Iterator[Peak]:
        peak, self._tracker.peak = Peak(), self._tracker.live
        with self._tracker:
            yield peak
        peak.bytes = self._tracker.peak


def _fastest_dtype() -> torch.dtype:
    """Without instructions for it, bfloat16 is emulated, and slower than float32."""
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    native = any(getattr(torch.cpu, probe, bool)() for probe in probes)
    return torch.bfloat16 if native else torch.float32
