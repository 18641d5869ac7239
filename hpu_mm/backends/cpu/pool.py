"""This module recycles the memory of activations, as a device's caching allocator does."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Pool:
    """A pool hands out tensors, and takes a tensor's buffer back once it and all its views have died."""

    def __init__(self, unit: int = 1, max_free_bytes: float = math.inf) -> None:
        """Makes a pool that rounds sizes up to a multiple of `unit` bytes, so that similar sizes match.

        Each allocation drops the oldest free buffers until at most `max_free_bytes` are left.
        """
        self._unit = unit
        self._max_free_bytes = max_free_bytes
        self._free: list[Any] = []  # The buffer that came back last is at the end.
        self.allocated_bytes = 0  # This counts every buffer that the pool has ever made.

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns an uninitialized tensor in the latest free buffer of its size, or else in a new one."""
        count = math.prod(shape)
        size = count * dtype.itemsize + -count * dtype.itemsize % self._unit
        matches = [index for index, buffer in enumerate(self._free) if len(buffer) == size]
        if matches:
            buffer = self._free.pop(matches[-1])
        else:
            buffer = torch.empty(size, dtype=torch.uint8).numpy()
            self.allocated_bytes += size
        while sum(map(len, self._free)) > self._max_free_bytes:
            del self._free[0]
        lease = buffer.view()  # torch holds this array for exactly as long as the tensor's storage lives
        weakref.finalize(lease, self._free.append, buffer).atexit = False
        return torch.frombuffer(lease, dtype=dtype, count=count).view(tuple(shape))
