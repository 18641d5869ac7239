"""This module defines the interface of a linear layer's weight, and its unquantized form."""

from typing import Protocol

from torch import Tensor

from hpu_mm.backends.base import Backend


class Weight(Protocol):
    """A `Weight` is a linear layer's matrix in any form, quantized or not.

    A weight reports its size in bytes, and computes x @ weight.T + bias.
    """

    nbytes: int

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor: ...


class DenseWeight:
    """A dense weight is unquantized, and is kept in the layout that the back end's matmul reads."""

    def __init__(self, backend: Backend, matrix: Tensor) -> None:
        """Packs `matrix`, which is [outputs, inputs] and already on the device."""
        self.nbytes = matrix.nbytes
        self._kernels = backend.kernels
        self._packed = backend.pack_weight(matrix)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._kernels.linear(x, self._packed, bias)
