"""This module implements Mllama's vision tower.

The model pads every image to the maximum number of tiles. All of them, the unused ones included, attend to
each other as one sequence.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.static_attention import additive_mask
from hpu_mm.layers.basic import LayerNorm
from hpu_mm.layers.linear import Linear
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.vision import PatchEmbedding, PixelScale, VisionLayer, VisionStyle
from hpu_mm.layers.weights import Weights
from hpu_mm.models.mllama.cross import CrossKeyValues

logger = logging.getLogger(__name__)

# The model was trained with each tile's tokens padded to a multiple of this, and it attends to the padding.
_TILE_ALIGNMENT = 8
_NORM_EPS = 1e-5  # The tower's two outer layer norms use this epsilon, whatever the config says.


def tokens_per_tile(vision: Any) -> int:
    """Returns the number of tokens in one tile: a class token, and a token for each patch."""
    return int(1 + (vision.image_size // vision.patch_size) ** 2)


class TileEmbedding:
    """A tile embedding is a gated, learned table, indexed by an image's grid and a tile's place in it."""

    def __init__(self, weights: Weights, name: str, vision: Any, tokens: int) -> None:
        grids = vision.supported_aspect_ratios
        slots = vision.max_num_tiles
        table = weights.read(f"{name}.weight", 1 + len(grids), slots * tokens * vision.hidden_size)
        table = table.view(-1, slots, tokens, vision.hidden_size)
        unused = [table[grid, rows * columns :] for grid, (rows, columns) in enumerate(grids, 1)]
        # The published weights give all unused tiles of a grid the same embedding. A checkpoint's weights are
        # checked for that.
        self.unused_tiles_are_alike = True
        if weights.source.is_checkpoint:
            self.unused_tiles_are_alike = all(bool((x == x[:1]).all()) for x in unused)
        self.table = weights.backend.place(table, weights.backend.dtype)
        self.gate = weights.gate("gate")

    def __call__(self, grid: Tensor, tiles: int) -> Tensor:
        return self.gate * self.table.index_select(0, grid)[0, :tiles]


class MllamaEncoder:
    """The Mllama encoder turns an image's tiles into the keys and values of every cross-attention layer."""

    def __init__(
        self,
        tower: Weights,
        projector: Weights,
        config: Any,
        scale: PixelScale,
        heads: Sequence[CrossKeyValues],
    ) -> None:
        vision = config.vision_config
        backend = tower.backend
        width = vision.hidden_size
        text_width = config.text_config.hidden_size
        self.tokens = tokens_per_tile(vision)
        self.max_tiles = vision.max_num_tiles
        self.patches = PatchEmbedding(
            tower.at("patch_embedding"), scale, vision.patch_size, width, bias=False
        )
        self.class_token = tower.load("class_embedding", width)
        positional = tower.at("gated_positional_embedding")
        self.positions = positional.load("embedding", self.tokens, width)
        self.tile_positions = TileEmbedding(positional, "tile_embedding", vision, self.tokens)
        self.before = TileEmbedding(tower.at("pre_tile_positional_embedding"), "embedding", vision, 1)
        self.between = TileEmbedding(tower.at("post_tile_positional_embedding"), "embedding", vision, 1)
        self.first_norm = LayerNorm(tower.at("layernorm_pre"), width, _NORM_EPS)
        self.middle_norm = LayerNorm(tower.at("layernorm_post"), width, _NORM_EPS)
        # The projector also reads the inputs of these intermediate layers, which are called taps.
        self.taps = list(vision.intermediate_layers_indices)
        matrix = projector.read("weight", text_width, width * (1 + len(self.taps)))
        # The projector expects the taps' channels interleaved. Reordering its columns once, here, saves
        # interleaving the features of every image.
        columns = torch.arange(matrix.shape[1])
        order = torch.cat((columns[:width], columns[width:].view(width, -1).T.flatten()))
        self.projector = Linear.of(projector, matrix, projector.read("bias", text_width), order)

        tables = (self.tile_positions, self.before, self.between)
        self.merges_unused_tiles = all(table.unused_tiles_are_alike for table in tables)
        if not self.merges_unused_tiles:
            logger.info(
                "This checkpoint has a different embedding for each unused tile, "
                "so every image is encoded at the maximum number of tiles"
            )

        self._local = _layers(tower.at("transformer"), vision, vision.num_hidden_layers, gated=False)
        self._global = _layers(tower.at("global_transformer"), vision, vision.num_global_layers, gated=True)
        self._first = backend.region(self._embed)
        self._middle = backend.region(self._add_tile_embeddings)
        self._last = backend.region(self._project)
        self._heads = [backend.region(head.forward) for head in heads]

    def __call__(self, tiles: Tensor, info: Tensor, adapters: AdapterMask) -> Sequence[Tensor]:
        x, mask = self._first(tiles, info, adapters)
        tapped = {}
        for index, layer in enumerate(self._local):
            if index in self.taps:
                tapped[index] = x  # Meta's code taps the layer's input, and not its output.
            x = layer(x, mask, adapters)
        x = self._middle(x, info)
        for layer in self._global:
            x = layer(x, mask, adapters)
        features = self._last(x, [tapped[index] for index in self.taps], len(tiles), adapters)
        return [tensor for head in self._heads for tensor in head(features, adapters)]

    @property
    def _padded_tokens(self) -> int:
        return self.tokens + -self.tokens % _TILE_ALIGNMENT

    def _embed(self, tiles: Tensor, info: Tensor, adapters: AdapterMask) -> tuple[Tensor, Tensor]:
        """Returns the tiles' patch embeddings as one padded sequence, and that sequence's attention mask."""
        grid = info[:1]
        used = info[1]
        # Unused tiles that start out equal stay equal in every layer, so one of them can stand for all.
        count = min(len(tiles) + 1, self.max_tiles) if self.merges_unused_tiles else self.max_tiles
        real = torch.arange(count, device=tiles.device) < used
        x = self.patches(self.patches.normalize(tiles), adapters)
        x = functional.pad(x, (0, 0, 0, 0, 0, count - len(tiles))) * real[:, None, None]
        x = torch.cat((self.class_token.expand(count, 1, -1), x + self.before(grid, count)), 1)
        x = x + (1 - self.tile_positions.gate) * self.positions + self.tile_positions(grid, count)
        x = functional.pad(self.first_norm(x), (0, 0, 0, self._padded_tokens - self.tokens))
        return x.view(1, -1, x.shape[-1]), self._mask(real, x.dtype)

    def _mask(self, real_tiles: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the additive attention mask, which only stops padding tokens from attending to padding.

        If the last tile stands for n unused tiles, its keys get a bias of log(n). Softmax then gives them the
        weight that all n tiles would have had.
        """
        in_tile = torch.arange(self._padded_tokens, device=real_tiles.device) < self.tokens
        real = (real_tiles[:, None] & in_tile).flatten()
        mask = additive_mask(real[:, None] | real, dtype)
        if left_out := self.max_tiles - len(real_tiles):
            last_tile = torch.arange(len(real), device=real.device) >= len(real) - self._padded_tokens
            mask = torch.where(last_tile, mask + math.log(1 + left_out), mask)
        return mask[None, None]

    def _add_tile_embeddings(self, x: Tensor, info: Tensor) -> Tensor:
        """Normalizes the local layers' output and adds each tile's embedding, ahead of the global layers."""
        by_tile = self.middle_norm(x).view(-1, self._padded_tokens, x.shape[-1])
        return (by_tile + self.between(info[:1], len(by_tile))).view(x.shape)

    def _project(self, x: Tensor, tapped: list[Tensor], tiles: int, adapters: AdapterMask) -> Tensor:
        """Drops the padding, and projects the last layer's output and `tapped` together to the text width.

        `tapped` holds the inputs of the intermediate layers that the config selects.
        """
        parts = [t.view(-1, self._padded_tokens, t.shape[-1])[:tiles, : self.tokens] for t in (x, *tapped)]
        return self.projector(torch.cat(parts, -1).flatten(0, 1), adapters)


def _layers(weights: Weights, vision: Any, count: int, gated: bool) -> list[Any]:
    """Loads `count` vision layers, and returns each layer's forward as a compiled region."""
    style = VisionStyle(
        width=vision.hidden_size,
        heads=vision.attention_heads,
        mlp_width=vision.intermediate_size,
        activation=vision.hidden_act,
        eps=vision.norm_eps,
        norms=("input_layernorm", "post_attention_layernorm"),
        attention_output="o_proj",
        attention_bias=False,
    )
    layers = (VisionLayer(weights.at(f"layers.{index}"), style, gated) for index in range(count))
    return [weights.backend.region(layer.forward) for layer in layers]
