"""The kernels in torch's own operators, which every device has."""

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.base import Activation

QUICK_GELU_SLOPE = 1.702


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(QUICK_GELU_SLOPE * x)


def tanh_gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


class PlainKernels:
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activation(x)

    def gate(self, x: Tensor, activate: Activation) -> Tensor:
        gate, up = x.chunk(2, -1)
        return activate(gate) * up

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return torch.addcmul(x * cos, torch.cat((-high, low), -1), sin)

    def attention(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """Spelled out, since a device may map torch's own attention to the kernel that this replaces."""
        grouped = (query * query.shape[-1] ** -0.5).unflatten(1, (keys.shape[1], -1))
        scores = grouped @ keys[:, :, None].transpose(-1, -2)
        weights = (scores if mask is None else scores + mask[:, :, None]).softmax(-1)
        return (weights @ values[:, :, None]).flatten(1, 2)
