"""The weight of a linear map, in each of its forms. Each knows its bytes, and how to multiply."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.backends.kernels import FP8, FP8_MAX, MIN_SCALE
from hpu_mm.layers.quant.base import DenseWeight


class Scales(NamedTuple):
    """A checkpoint's, for codes that end at 448. Those that it lacks follow from the values."""

    rows: Tensor | None = None
    inputs: float | None = None


class Fp8Weight:
    """W8A8: a scale for each output channel, and for each token unless the activations were calibrated.

    The scales are tensors, since a float would be a constant of the recipe, and every layer would compile.
    """

    def __init__(self, backend: Backend, matrix: Tensor, scales: Scales) -> None:
        """`matrix` is on the host."""
        self._kernels = backend.kernels
        codes, row_scales = _rounded(matrix, scales.rows, backend.kernels.fp8_max)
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
    """A card's rounding, on a device without FP8 arithmetic. It saves no memory."""

    def _place(self, backend: Backend, codes: Tensor, row_scales: Tensor) -> None:
        self._dense = DenseWeight(backend, backend.place(codes.float() * row_scales, backend.dtype))
        self.nbytes = self._dense.nbytes

    def _product(self, x: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self._dense.multiply(self._kernels.from_fp8(x, scale, dtype), bias)


def _rounded(matrix: Tensor, stored_scales: Tensor | None, fp8_max: float) -> tuple[Tensor, Tensor]:
    """Codes, and [outputs, 1] scales. With a checkpoint's scales it finds the checkpoint's codes again."""
    matrix = matrix.float()
    scales = matrix.abs().amax(1) / FP8_MAX if stored_scales is None else stored_scales
    scales = scales.clamp(min=MIN_SCALE)[:, None] * (FP8_MAX / fp8_max)
    return (matrix / scales).clamp_(-fp8_max, fp8_max).to(FP8), scales
