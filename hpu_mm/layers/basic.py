"""Linear maps, norms and activations."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.base import Backend
from hpu_mm.errors import ModelError
from hpu_mm.layers.weights import Weights

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


class Linear:
    def __init__(self, backend: Backend, weight: Tensor, bias: Tensor | None = None) -> None:
        self.kernels = backend.kernels
        self.weight = backend.place_matrix(weight)
        self.bias = None if bias is None else backend.place(bias)

    @classmethod
    def load(cls, weights: Weights, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> "Linear":
        """The named maps of one input, merged into one product."""
        matrices = [weights.read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [weights.read(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return cls(weights.backend, torch.cat(matrices), torch.cat(biases) if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight, self.bias)


class RmsNorm:
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        self.kernels = weights.backend.kernels
        self.weight = weights.load("weight", size)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class LayerNorm:
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        self.weight = weights.load("weight", size)
        self.bias = weights.load("bias", size)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
