"""This module implements FP8 (E4M3) weights for linear layers, and the quantization that experts share.

A code is a stored FP8 value, which a scale turns into the real one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.backends.kernels import FP8, FP8_MAX, MIN_SCALE
from hpu_mm.layers.quant.base import DenseWeight


class Scales(NamedTuple):
    """`Scales` holds the FP8 scales that a checkpoint stores for a layer.

    The scales assume that the largest FP8 value is 448. A scale that the checkpoint lacks is None, and is
    computed from the weights or the activations instead.
    """

    rows: Tensor | None = None  # This holds one weight scale for each output channel.
    inputs: float | None = None  # This is the calibrated scale of the input activations.


class Fp8Weight:
    """This weight runs W8A8 FP8 matmuls, with one scale for each output channel.

    Activations get a dynamic scale for each token, unless the checkpoint has a calibrated input scale. The
    scales are tensors, because a Python float would become a constant of the compiled recipe and every layer
    would compile separately.
    """

    def __init__(self, backend: Backend, matrix: Tensor, scales: Scales) -> None:
        """Quantizes `matrix`, which is on the host, and places its FP8 values and scales on the device."""
        self._kernels = backend.kernels
        codes, row_scales = quantize(matrix, scales.rows, backend.kernels.fp8_max)
        self._input_scale = None
        if scales.inputs:
            scale = torch.tensor(scales.inputs * FP8_MAX / backend.kernels.fp8_max)
            self._input_scale = backend.place(scale, torch.float32)
        self._place(backend, codes, row_scales)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        scale = self._kernels.fp8_scales(rows) if self._input_scale is None else self._input_scale
        y = self._product(self._kernels.to_fp8(rows, scale), scale, bias, x.dtype)
        return y.view(*x.shape[:-1], -1)

    def _place(self, backend: Backend, codes: Tensor, row_scales: Tensor) -> None:
        self._codes = backend.place(codes, FP8)
        self._row_scales = backend.place(row_scales.T, torch.float32)
        self.nbytes = self._codes.nbytes + self._row_scales.nbytes

    def _product(self, x: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self._kernels.fp8_linear(x, scale, self._codes, self._row_scales, bias, dtype)


class WidenedFp8Weight(Fp8Weight):
    """This weight emulates a card's FP8 rounding on a device without FP8 matmuls.

    The rounded values are stored in the model's dtype, so this form saves no memory.
    """

    def _place(self, backend: Backend, codes: Tensor, row_scales: Tensor) -> None:
        self._dense = DenseWeight(backend, backend.place(codes.float() * row_scales, backend.dtype))
        self.nbytes = self._dense.nbytes

    def _product(self, x: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self._dense.multiply(self._kernels.from_fp8(x, scale, dtype), bias)


def quantize(matrix: Tensor, stored_scales: Tensor | None, fp8_max: float) -> tuple[Tensor, Tensor]:
    """Quantizes `matrix` row by row, and returns the FP8 values and their [outputs, 1] scales.

    With a checkpoint's `stored_scales`, it recovers the checkpoint's FP8 values, rescaled from a largest
    value of 448 to the device's `fp8_max`.
    """
    if matrix.is_meta:  # Shape inference for the arithmetic would slow the planning of thousands of experts.
        return torch.empty(matrix.shape, dtype=FP8, device="meta"), torch.empty(len(matrix), 1, device="meta")
    matrix = matrix.float()
    scales = matrix.abs().amax(1) / FP8_MAX if stored_scales is None else stored_scales
    scales = scales.clamp(min=MIN_SCALE)[:, None] * (FP8_MAX / fp8_max)
    return (matrix / scales).clamp_(-fp8_max, fp8_max).to(FP8), scales
