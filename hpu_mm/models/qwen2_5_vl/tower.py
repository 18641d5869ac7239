"""This module implements Qwen2.5-VL's vision tower.

Most layers attend within windows, and a few attend over the whole image.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.static_attention import additive_mask
from hpu_mm.layers.attention.rotary import CosSin, RotaryTable, plain_frequencies
from hpu_mm.layers.basic import GatedMlp, LayerNorm, Mlp, RmsNorm, activation
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.vision import EncoderFunction, PixelScale
from hpu_mm.layers.weights import Split, Weights

EPS = 1e-6
_ROPE_THETA = 10_000.0


def _with_neighbours(tiles: Tensor) -> Tensor:
    """Returns each tile joined with the tile before it and the tile after it, along the patch axis.

    An attention window is never larger than a tile, so those three tiles hold every key that the tile needs.
    """
    edge = tiles.new_zeros(1, *tiles.shape[1:])
    padded = torch.cat((edge, tiles, edge))
    return torch.cat((padded[:-2], tiles, padded[2:]), 1)


class QwenVisionLayer:
    """A Qwen vision layer is a pre-norm transformer layer with 2D RoPE, and windowed or full attention."""

    def __init__(
        self,
        weights: Weights,
        vision: Any,
        norm: type[RmsNorm | LayerNorm],
        mlp: EncoderFunction,
        float32_scores: bool,
    ) -> None:
        width = vision.hidden_size
        heads = Split(vision.num_heads, vision.hidden_size // vision.num_heads)
        self.kernels = weights.backend.kernels
        self.heads = weights.units_per_rank(heads)
        self.attention_norm, self.mlp_norm = (norm(weights.at(n), width, EPS) for n in ("norm1", "norm2"))
        self.qkv = Linear.load(weights.at("attn"), width, {"qkv": (heads,) * 3}, bias=True)
        self.output = Linear.load(weights.at("attn"), heads, {"proj": width}, bias=True)
        self.mlp = mlp
        self.float32_scores = float32_scores

    def forward(self, x: Tensor, rope: CosSin, mask: Tensor, windowed: bool, adapters: AdapterMask) -> Tensor:
        """Applies the layer to `x`, which is [patches, width].

        The mask's first axis has an entry for each tile if `windowed` is true, and one entry otherwise.
        """
        qkv = self.qkv(self.attention_norm(x), adapters).view(len(x), 3 * self.heads, -1)
        rotated = self.kernels.apply_rope(qkv[:, : -self.heads], rope.cos, rope.sin)
        query, keys, values = (
            t.unflatten(0, (len(mask), -1)) for t in (*rotated.chunk(2, 1), qkv[:, -self.heads :])
        )
        if windowed:
            keys = _with_neighbours(keys)
            values = _with_neighbours(values)
        attn_output = self.kernels.attention(
            query.transpose(1, 2),
            keys.transpose(1, 2),
            values.transpose(1, 2),
            mask,
            False,
            self.float32_scores,
        )
        x = x + self.output(attn_output.transpose(1, 2).reshape(len(x), -1), adapters)
        return x + self.mlp(self.mlp_norm(x), adapters)


class Patches(NamedTuple):
    """This tuple holds the embedded patches of one image or pair of frames, padded to whole tiles."""

    x: Tensor  # The embeddings are [patches, width].
    windows: Tensor  # This has each patch's window as [tiles, patches of a tile], and 0 for padding.
    rows: Tensor  # `rows` and `columns` give each patch's place in the image.
    columns: Tensor
    rope: CosSin
    # This mask hides padding, and has only a key axis. A dense query-by-key mask of a large image would
    # exceed the fused attention kernel's size limit.
    key_mask: Tensor


class QwenPatchEmbedding:
    """The patch embedding normalizes pixels, and projects each patch to a vector.

    It also gives the tower's attention each patch's window and 2D RoPE, and a mask that hides the padding.
    """

    def __init__(self, tower: Weights, vision: Any, scale: PixelScale, max_tokens: int, bias: bool) -> None:
        backend = tower.backend
        width = vision.hidden_size
        patch = vision.patch_size
        projection = tower.at("patch_embed.proj")
        kernel = projection.read("weight", width, 3, vision.temporal_patch_size, patch, patch)
        self.project = Linear.of(
            projection, kernel.flatten(1), projection.read("bias", width) if bias else None
        )
        self.factor, self.offset = (backend.place(x.reshape(3, 1), torch.float32) for x in scale)
        self.merge = vision.spatial_merge_size
        self.dtype = backend.activation_dtype
        rates = plain_frequencies(_ROPE_THETA, width // vision.num_heads // 2)
        self.rotary = RotaryTable(backend, [(rates, self.merge * max_tokens)])

    def __call__(self, tiles: Tensor, info: Tensor, adapters: AdapterMask) -> Patches:
        """Embeds the patches of one image or pair of frames.

        `info` holds the number of rows and columns of tokens, and then each token's window, row and column.
        """
        pixels = (tiles * self.factor + self.offset).to(self.dtype).flatten(0, 2).flatten(1)
        windows, rows, columns = info[2:].view(-1, 3, 1).unbind(1)
        inner = torch.arange(self.merge**2, device=info.device)
        rows = rows * self.merge + inner // self.merge
        columns = columns * self.merge + inner % self.merge
        # Half of the RoPE frequencies rotate with the row, and half with the column.
        cos, sin = (
            torch.cat([by_row.chunk(2, -1)[0], by_column.chunk(2, -1)[0]] * 2, -1)
            for by_row, by_column in zip(self.rotary(rows), self.rotary(columns), strict=True)
        )
        windows = windows.expand(-1, self.merge**2).reshape(len(tiles), -1)
        key_mask = additive_mask(windows.view(1, 1, 1, -1) > 0, self.dtype)
        x = self.project(pixels, adapters)
        return Patches(x, windows, rows.flatten(), columns.flatten(), CosSin(cos, sin), key_mask)


class QwenEncoder:
    """The Qwen2.5-VL encoder runs the vision layers, and merges each square of patches into one token."""

    def __init__(self, tower: Weights, vision: Any, scale: PixelScale, max_tokens: int) -> None:
        region = tower.backend.region
        width = vision.hidden_size
        self.patches = QwenPatchEmbedding(tower, vision, scale, max_tokens, bias=False)
        self.joined = joined = width * vision.spatial_merge_size**2
        self.norm = RmsNorm(tower.at("merger.ln_q"), width, EPS)
        self.merger = Mlp(
            tower.at("merger.mlp"), joined, joined, functional.gelu, ("0", "2"), vision.out_hidden_size
        )
        self._layers = []
        for index in range(vision.depth):
            block = tower.at(f"blocks.{index}")
            mlp = GatedMlp(
                block.at("mlp"), width, vision.intermediate_size, activation(vision.hidden_act), True
            )
            layer = QwenVisionLayer(block, vision, RmsNorm, mlp, float32_scores=True)
            self._layers.append((region(layer.forward), index not in vision.fullatt_block_indexes))
        self._first = region(self._embed)
        self._last = region(self._merge_patches)

    def __call__(self, tiles: Tensor, info: Tensor, adapters: AdapterMask) -> Sequence[Tensor]:
        x, rope, window_mask, key_mask = self._first(tiles, info, adapters)
        for layer, windowed in self._layers:
            x = layer(x, rope, window_mask if windowed else key_mask, windowed, adapters)
        return [self._last(x, adapters)]

    def _embed(
        self, tiles: Tensor, info: Tensor, adapters: AdapterMask
    ) -> tuple[Tensor, CosSin, Tensor, Tensor]:
        x, windows, _, _, rope, key_mask = self.patches(tiles, info, adapters)
        window_mask = additive_mask(windows[:, :, None] == _with_neighbours(windows)[:, None], x.dtype)
        return x, rope, window_mask[:, None], key_mask

    def _merge_patches(self, x: Tensor, adapters: AdapterMask) -> Tensor:
        return self.merger(self.norm(x).view(-1, self.joined), adapters)
