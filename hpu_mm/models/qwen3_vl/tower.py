"""This module implements Qwen3-VL's vision tower.

Every layer attends over the whole image. DeepStack also passes the outputs of a few inner layers to the
decoder.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from hpu_mm.layers.attention.rotary import CosSin
from hpu_mm.layers.basic import LayerNorm, Mlp, activation
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.vision import PixelScale
from hpu_mm.layers.weights import Weights
from hpu_mm.models.qwen2_5_vl.tower import EPS, QwenPatchEmbedding, QwenVisionLayer

_MLP_NAMES = ("linear_fc1", "linear_fc2")


class PatchMerger:
    """A patch merger joins each square of patches into one token, and projects it to the text width."""

    def __init__(self, weights: Weights, vision: Any, norms_after_joining: bool) -> None:
        self.joined = vision.hidden_size * vision.spatial_merge_size**2
        self.norm_width = self.joined if norms_after_joining else vision.hidden_size
        self.norm = LayerNorm(weights.at("norm"), self.norm_width, EPS)
        self.mlp = Mlp(weights, self.joined, self.joined, functional.gelu, _MLP_NAMES, vision.out_hidden_size)

    def forward(self, x: Tensor, adapters: AdapterMask) -> Tensor:
        return self.mlp(self.norm(x.view(-1, self.norm_width)).view(-1, self.joined), adapters)


class Qwen3VlEncoder:
    """The Qwen3-VL encoder returns the tokens' embeddings, and then a tensor for each DeepStack layer."""

    def __init__(self, tower: Weights, vision: Any, scale: PixelScale, max_tokens: int) -> None:
        region = tower.backend.region
        width = vision.hidden_size
        self.patches = QwenPatchEmbedding(tower, vision, scale, max_tokens, bias=True)
        self.positions = tower.load("pos_embed.weight", vision.num_position_embeddings, width)
        self.side = math.isqrt(vision.num_position_embeddings)
        self._first = region(self._embed)
        self._layers = []
        for index in range(vision.depth):
            block = tower.at(f"blocks.{index}")
            mlp = Mlp(
                block.at("mlp"), width, vision.intermediate_size, activation(vision.hidden_act), _MLP_NAMES
            )
            self._layers.append(
                region(QwenVisionLayer(block, vision, LayerNorm, mlp, float32_scores=False).forward)
            )
        self._taps = {
            layer: region(PatchMerger(tower.at(f"deepstack_merger_list.{index}"), vision, True).forward)
            for index, layer in enumerate(vision.deepstack_visual_indexes)
        }
        self._last = region(PatchMerger(tower.at("merger"), vision, False).forward)

    def __call__(self, tiles: Tensor, info: Tensor, adapters: AdapterMask) -> Sequence[Tensor]:
        x, rope, key_mask = self._first(tiles, info, adapters)
        tapped = []
        for index, layer in enumerate(self._layers):
            x = layer(x, rope, key_mask, False, adapters)
            if index in self._taps:
                tapped.append(self._taps[index](x, adapters))
        return [self._last(x, adapters), *tapped]

    def _embed(self, tiles: Tensor, info: Tensor, adapters: AdapterMask) -> tuple[Tensor, CosSin, Tensor]:
        """Embeds the patches, and adds the learned position embeddings resized to the image.

        The resizing is bilinear interpolation with aligned corners.
        """
        patches = self.patches(tiles, info, adapters)
        height, width = (info[:2] * self.patches.merge).split(1)
        positions = sum(
            self.positions.index_select(0, row * self.side + column) * (row_share * column_share)[:, None]
            for row, row_share in self._neighbours(patches.rows, height)
            for column, column_share in self._neighbours(patches.columns, width)
        )
        return (patches.x + positions).to(patches.x.dtype), patches.rope, patches.key_mask

    def _neighbours(self, indices: Tensor, length: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Returns the two nearest indices of the position table on one axis, with their bilinear weights."""
        exact = indices.float() * (self.side - 1) / (length - 1).clamp(min=1).float()
        below = exact.floor()
        above = (below + 1).clamp(max=self.side - 1)
        return [(below.long(), 1 - (exact - below)), (above.long(), exact - below)]
