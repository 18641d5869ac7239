"""This module picks the form of a weight, by one rule for linear layers and experts, and builds it."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hpu_mm.layers.lora import Part
from hpu_mm.layers.quant.base import DenseWeight, Weight
from hpu_mm.layers.quant.fp8 import Fp8Weight, Scales, WidenedFp8Weight
from hpu_mm.layers.weights import Weights, read_shard


def takes_fp8(weights: Weights, names: Iterable[str]) -> bool:
    """Tells whether the named tensors, which one operator multiplies together, are kept in FP8.

    They are only if every one qualifies: `weights.quantizes` selects it, or the checkpoint stores it in FP8
    and the device has FP8 matmuls.
    """
    has_fp8 = weights.backend.has_fp8
    return all(weights.quantizes(name) or (has_fp8 and weights.source.is_fp8(name)) for name in names)


def make_weight(weights: Weights, parts: Sequence[Part], matrix: Tensor) -> Weight:
    """Returns a fused layer's `matrix` as an FP8 or an unquantized weight on the device.

    A device without FP8 matmuls emulates the FP8 rounding.
    """
    backend = weights.backend
    if takes_fp8(weights, (f"{part.name}.weight" for part in parts)):
        kind = Fp8Weight if backend.has_fp8 else WidenedFp8Weight
        return kind(backend, matrix, stored_scales(weights, parts))
    return DenseWeight(backend, backend.place(matrix, backend.dtype))


def stored_scales(weights: Weights, parts: Sequence[Part]) -> Scales:
    """Returns the checkpoint's FP8 scales for a fused layer.

    Each fused module keeps its per-row weight scales, and all share the largest of their input scales. Either
    kind of scale is None unless every module has it.
    """
    rows = []
    inputs = []
    for part in parts:
        if (scales := weights.source.row_scales(f"{part.name}.weight")) is not None:
            rows.append(read_shard(scales.__getitem__, [part.outputs], weights.backend.group))
        if scale := weights.source.input_scale(f"{part.name}.weight"):
            inputs.append(scale)
    return Scales(
        torch.cat(rows) if len(rows) == len(parts) else None,
        max(inputs) if len(inputs) == len(parts) else None,
    )
