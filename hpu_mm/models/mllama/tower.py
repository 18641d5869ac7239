"""This module implements Mllama's vision tower.

The model pads every image to the maximum number of tiles. All of them, the unused ones included, attend to
each other as one sequence. That sequence lists every tile's tokens, and then every tile's alignment padding.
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
from hpu_mm.layers.vision import PatchEmbedding, PixelScale, VisionLayer, VisionStyle, on_chip_slices
from hpu_mm.layers.weights import Weights
from hpu_mm.models.mllama.cross import CrossKeyValues
from hpu_mm.models.protocol import Encoder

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

    def __call__(self, grids: Tensor, tiles: int) -> Tensor:
        """Returns the embeddings of each image's first tiles, as [images, tiles, tokens or 1, width]."""
        return self.gate * self.table.index_select(0, grids)[:, :tiles]


class MllamaVisionLayer(VisionLayer):
    """Mllama's vision layer lets real tokens attend to every token, and padding only to real tokens.

    A dense mask for that rule would have an entry for each pair of tokens. But the queries of one tile are
    all real or all padding, so each tile's queries attend in a call of their own, under a mask over the keys.
    """

    def __init__(self, weights: Weights, style: VisionStyle, gated: bool, tile_tokens: int) -> None:
        super().__init__(weights, style, gated)
        self.tile_tokens = tile_tokens
        if not gated:  # Gates of 1 change nothing, and let local and global layers share one recipe.
            self.gates = (weights.backend.place(torch.ones(1)), weights.backend.place(torch.ones(1)))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """`mask` is [tiles + 1, images, 1, 1, keys], and its last entry is for the alignment padding."""
        assert mask is not None
        lengths = [self.tile_tokens] * (len(mask) - 1)
        runs = query.split([*lengths, query.shape[2] - sum(lengths)], 2)
        outputs = [self.kernels.attention(run, keys, values, mask[index]) for index, run in enumerate(runs)]
        return torch.cat(outputs, 2)


class MllamaEncoder(Encoder):
    """The Mllama encoder turns tiles into features, which its heads project to keys and values.

    A call takes one image, or a stack of images of one tile each.
    """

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
        self.padding = -self.tokens % _TILE_ALIGNMENT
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
        self.heads = [backend.region(head.forward) for head in heads]

    def __call__(
        self, tiles: Tensor, info: Tensor, adapters: AdapterMask, is_shared: bool
    ) -> Sequence[Tensor]:
        images = len(tiles) if is_shared else 1
        x, masks = self._first(tiles, info, images, adapters)
        tapped = {}
        for index, layer in enumerate(self._local):
            if index in self.taps:
                tapped[index] = x  # Meta's code taps the layer's input, and not its output.
            x = layer(x, masks, adapters)
        x = self._middle(x, info)
        for layer in self._global:
            x = layer(x, masks, adapters)
        return [self._last(x, [tapped[index] for index in self.taps], len(tiles) // images, adapters)]

    def _embed(
        self, tiles: Tensor, info: Tensor, images: int, adapters: AdapterMask
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns each image's patch embeddings as one sequence, and its masks, in slices of images."""
        _, grids, used = info[:images].unbind(1)
        x = self.patches(self.patches.normalize(tiles), adapters).unflatten(0, (images, -1))
        # Unused tiles that start out equal stay equal in every layer, so one of them can stand for all.
        count = min(x.shape[1] + 1, self.max_tiles) if self.merges_unused_tiles else self.max_tiles
        real = torch.arange(count, device=tiles.device) < used[:, None]
        x = functional.pad(x, (0, 0, 0, 0, 0, count - x.shape[1])) * real[:, :, None, None]
        x = torch.cat((self.class_token.expand(images, count, 1, -1), x + self.before(grids, count)), 2)
        x = x + (1 - self.tile_positions.gate) * self.positions + self.tile_positions(grids, count)
        x = functional.pad(self.first_norm(x).flatten(1, 2), (0, 0, 0, count * self.padding))
        slices = on_chip_slices(x)
        return slices, [self._masks(part, x.dtype) for part in real.split(len(slices[0]))]

    def _masks(self, real_tiles: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the additive masks over the keys, for each tile's queries and for the padding's queries.

        `real_tiles` is [images, tiles]. If the last tile stands for n unused tiles, its keys get a bias of
        log(n). Softmax then gives them the weight that all n tiles would have had.
        """
        count = real_tiles.shape[1]
        device = real_tiles.device
        is_token = torch.arange(count * (self.tokens + self.padding), device=device) < count * self.tokens
        real_keys = self._by_token(real_tiles[:, :, None])[:, :, 0] & is_token
        real_queries = torch.cat((real_tiles.T, real_tiles.new_zeros(1, len(real_tiles))))
        masks = additive_mask(real_queries[:, :, None] | real_keys, dtype)
        if left_out := self.max_tiles - count:
            in_last_tile = self._by_token(torch.arange(count, device=device).view(1, -1, 1) == count - 1)
            masks = torch.where(in_last_tile[:, :, 0], masks + math.log(1 + left_out), masks)
        return masks[:, :, None, None]

    def _by_token(self, by_tile: Tensor) -> Tensor:
        """Repeats [images, tiles, width] for each tile's tokens and padding, in the order of the sequence."""
        runs = (by_tile[:, :, None].expand(-1, -1, n, -1).flatten(1, 2) for n in (self.tokens, self.padding))
        return torch.cat(tuple(runs), 1)

    def _add_tile_embeddings(self, slices: list[Tensor], info: Tensor) -> list[Tensor]:
        """Normalizes the local layers' output and adds each tile's embedding, ahead of the global layers."""
        x = torch.cat(slices)
        count = x.shape[1] // (self.tokens + self.padding)
        by_tile = self.between(info[: len(x), 1], count)[:, :, 0]
        return on_chip_slices(self.middle_norm(x) + self._by_token(by_tile))

    def _project(
        self, x: list[Tensor], tapped: list[list[Tensor]], tiles: int, adapters: AdapterMask
    ) -> Tensor:
        """Projects the last layer's output and `tapped` together, for each image's first `tiles` tiles.

        `tapped` holds the inputs of the intermediate layers that the config selects.
        """
        parts = [torch.cat(slices)[:, : tiles * self.tokens] for slices in (x, *tapped)]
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
    tokens = tokens_per_tile(vision)
    layers = (MllamaVisionLayer(weights.at(f"layers.{i}"), style, gated, tokens) for i in range(count))
    return [weights.backend.region(layer.forward_slices) for layer in layers]
