"""This module holds what vision transformers (ViTs) share, from pixel scaling and tiling to their layers."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from hpu_mm.backends.cost import ON_CHIP_BYTES
from hpu_mm.layers.basic import LayerNorm, Mlp, activation
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.weights import Split, Weights

# An encoder function is a part of an encoder, such as its embedding or its projector. The function takes a
# tensor and the LoRA mask.
EncoderFunction = Callable[[Tensor, AdapterMask], Tensor]


class PixelScale(NamedTuple):
    """A pixel scale is the per-channel factor and offset that turn a byte into the model's normalized input.

    The device applies them, so images are uploaded as bytes.
    """

    factor: Tensor
    offset: Tensor

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "PixelScale":
        """Returns the rescaling and normalization that an image processor with these settings applies.

        Settings that `stored` lacks take CLIP's defaults.
        """
        factor = torch.full(
            (3,), stored.get("rescale_factor", 1 / 255) if stored.get("do_rescale", True) else 1.0
        )
        if not stored.get("do_normalize", True):
            return cls(factor, torch.zeros(3))
        mean = torch.tensor(stored.get("image_mean") or (0.48145466, 0.4578275, 0.40821073))
        std = torch.tensor(stored.get("image_std") or (0.26862954, 0.26130258, 0.27577711))
        return cls(factor / std, (-mean / std).expand(3))


def cut_into_tiles(pixels: NDArray[Any], side: int) -> NDArray[Any]:
    """Cuts a [height, width, 3] image into [tiles, 3, side, side], with the tiles in row-major order."""
    by_tile = pixels.reshape(len(pixels) // side, side, -1, side, 3)
    return by_tile.transpose(0, 2, 4, 1, 3).reshape(-1, 3, side, side)


def join_squares(x: Tensor, side: int, merge: int) -> Tensor:
    """Concatenates each square of `merge` x `merge` patches into one wider token (a pixel shuffle).

    `x` is [tiles, side x side, width].
    """
    squares = side // merge
    return x.reshape(len(x), squares, merge, squares, -1).transpose(2, 3).flatten(3).flatten(1, 2)


def on_chip_slices(x: Tensor) -> list[Tensor]:
    """Splits a batch of hidden states into the largest slices that fit in a card's SRAM.

    A larger slice would pass through memory between operators, and lose more than batching gains.
    """
    return list(x.split(max(1, ON_CHIP_BYTES // (x[0].numel() * x.element_size()))))


class PatchEmbedding:
    """The patch embedding of a ViT projects each patch of pixels to a vector.

    Its convolution's stride equals the kernel's size, so it runs as a matmul. The call does not normalize
    pixels, so raw tiles go through `normalize` first.
    """

    def __init__(self, weights: Weights, scale: PixelScale, patch: int, width: int, bias: bool) -> None:
        backend = weights.backend
        kernel = weights.read("weight", width, 3, patch, patch).flatten(1)
        self.project = Linear.of(weights, kernel, weights.read("bias", width) if bias else None)
        self.factor, self.offset = (backend.place(x.reshape(3, 1, 1), torch.float32) for x in scale)
        self.patch = patch
        self.dtype = backend.activation_dtype

    def normalize(self, tiles: Tensor) -> Tensor:
        """Converts tiles of raw pixel values, 0 to 255, to normalized pixels in the activations' dtype."""
        return (tiles * self.factor + self.offset).to(self.dtype)

    def __call__(self, pixels: Tensor, adapters: AdapterMask) -> Tensor:
        """Embeds [tiles, 3, side, side] normalized pixels as [tiles, patches, width]."""
        side = pixels.shape[-1] // self.patch
        covered = pixels[:, :, : side * self.patch, : side * self.patch]
        patches = covered.reshape(-1, 3, side, self.patch, side, self.patch).permute(0, 2, 4, 1, 3, 5)
        return self.project(patches.reshape(len(pixels), side * side, -1), adapters)


class VisionStyle(NamedTuple):
    """A vision style gives the sizes of an encoder's layers, and its checkpoint's module names and biases."""

    width: int
    heads: int
    mlp_width: int
    activation: str
    eps: float
    norms: tuple[str, str]
    attention_output: str
    attention_bias: bool | Container[str]
    # This is the MLP's module name, or None if fc1 and fc2 lie directly under the layer.
    mlp: str | None = "mlp"


class VisionLayer:
    """A vision layer is a pre-norm transformer encoder layer.

    With `gated`, tanh gates scale both residual branches.
    """

    def __init__(self, weights: Weights, style: VisionStyle, gated: bool = False) -> None:
        width = style.width
        attention = weights.at("self_attn")
        bias = style.attention_bias
        heads = Split(style.heads, width // style.heads)
        self.kernels = weights.backend.kernels
        self.heads = weights.units_per_rank(heads)
        self.attention_norm, self.mlp_norm = (LayerNorm(weights.at(n), width, style.eps) for n in style.norms)
        self.qkv = Linear.load(attention, width, dict.fromkeys(("q_proj", "k_proj", "v_proj"), heads), bias)
        self.output = Linear.load(attention, heads, {style.attention_output: width}, bool(bias))
        mlp = weights.at(style.mlp) if style.mlp else weights
        self.mlp = Mlp(mlp, width, style.mlp_width, activation(style.activation))
        self.gates = (weights.gate("gate_attn"), weights.gate("gate_ffn")) if gated else None

    def forward_slices(
        self, slices: Sequence[Tensor], masks: Sequence[Tensor | None], adapters: AdapterMask
    ) -> list[Tensor]:
        """Runs the layer on each slice of a batch. As one region, all the slices take a single launch."""
        return [self.forward(x, mask, adapters) for x, mask in zip(slices, masks, strict=True)]

    def forward(self, x: Tensor, mask: Tensor | None, adapters: AdapterMask) -> Tensor:
        """Runs bidirectional attention and the MLP on `x`, which is [batch, tokens, width]."""
        qkv = self.qkv(self.attention_norm(x), adapters)
        query, keys, values = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attn_output = self.output(self.attend(query, keys, values, mask).transpose(1, 2).flatten(2), adapters)
        x = x + (attn_output if self.gates is None else self.gates[0] * attn_output)
        update = self.mlp(self.mlp_norm(x), adapters)
        return x + (update if self.gates is None else self.gates[1] * update)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """Returns attention over [batch, heads, tokens, dim]. A family may give `mask` another meaning."""
        return self.kernels.attention(query, keys, values, mask)


class Stack:
    """A stack runs an encoder: the embedding `first`, `count` unmasked `VisionLayer`s, and then `last`.

    `last` is usually the final norm and the projector. The two functions and each layer are compiled as
    separate regions.
    """

    def __init__(
        self, first: EncoderFunction, layers: Weights, count: int, style: VisionStyle, last: EncoderFunction
    ) -> None:
        region = layers.backend.region
        self._first = region(lambda tiles, adapters: on_chip_slices(first(tiles, adapters)))
        self._last = region(lambda slices, adapters: last(torch.cat(slices), adapters))
        self._layers = [region(VisionLayer(layers.at(str(i)), style).forward_slices) for i in range(count)]

    def __call__(self, tiles: Tensor, adapters: AdapterMask) -> Tensor:
        slices = self._first(tiles, adapters)
        for layer in self._layers:
            slices = layer(slices, [None] * len(slices), adapters)
        return self._last(slices, adapters)
