"""This module counts tensor memory on the CPU and the meta device, whose allocators keep no statistics."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hpu_mm.backends.base import Peak


class TensorTracker(TorchDispatchMode):
    """This dispatch mode counts the bytes of live tensors, and their peak.

    The tracker counts the tensors passed to `add`, and the results of operators that run while the mode is
    active. It cannot see the scratch memory inside a kernel.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0
        self._device = device

    def add(self, tensor: Tensor) -> Tensor:
        """Counts the storage of `tensor` until that is freed, and returns `tensor`.

        A storage counts only once.
        """
        if not hasattr(storage := tensor.untyped_storage(), "counted"):
            storage.counted = True  # type: ignore[attr-defined]
            self._take(storage, storage.nbytes())
        return tensor

    @contextmanager
    def watch_peak(self) -> Iterator[Peak]:
        peak = Peak()
        self.peak = self.live
        with self:
            yield peak
        peak.bytes = self.peak

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Runs one operator. A subclass overrides this to observe or replace the call."""
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # a composite operator is decomposed, so that its intermediate results count
            result = operator.decompose(*args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        result = self.run(operator, args, kwargs or {})
        if not operator.is_view:
            for tensor in result if isinstance(result, tuple | list) else (result,):
                if isinstance(tensor, Tensor) and tensor.device == self._device:
                    self.add(tensor)
        return result

    def _take(self, owner: object, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)
        weakref.finalize(owner, self._release, size)

    def _release(self, size: int) -> None:
        self.live -= size
