"""The interface of a linear layer's weight, and its unquantized form."""

from typing import Protocol

from torch import Tensor

from hpu_mm.backends.base import Backend


class Weight(Protocol):
    nbytes: int

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor: ...


class DenseWeight:
    def __init__(self, backend: Backend, matrix: Tensor) -> None:
        """`matrix` is [outputs, inputs], on the device."""
        self.nbytes = matrix.nbytes
        self._kernels = backend.kernels
        self._packed = backend.pack_weight(matrix)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._kernels.linear(x, self._packed, bias)
