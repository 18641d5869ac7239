"""This module implements the SigLIP vision encoder, which several families share."""

from typing import Any

from torch import Tensor

from hpu_mm.layers.basic import LayerNorm
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.vision import EncoderFunction, PatchEmbedding, PixelScale, Stack, VisionStyle
from hpu_mm.layers.weights import Weights


class SiglipTower:
    """This class runs the SigLIP vision tower without its pooling head, and then a family's projector."""

    def __init__(self, tower: Weights, vision: Any, scale: PixelScale, projector: EncoderFunction) -> None:
        """Loads the tower that the config `vision` describes.

        `projector` takes the tower's [tiles, patches, width] output, and returns the tokens of all the tiles
        one after another.
        """
        width = vision.hidden_size
        patch = vision.patch_size
        style = VisionStyle(
            width=width,
            heads=vision.num_attention_heads,
            mlp_width=vision.intermediate_size,
            activation=vision.hidden_act,
            eps=vision.layer_norm_eps,
            norms=("layer_norm1", "layer_norm2"),
            attention_output="out_proj",
            attention_bias=True,
        )
        self.patches = PatchEmbedding(tower.at("embeddings.patch_embedding"), scale, patch, width, bias=True)
        self.positions = tower.load(
            "embeddings.position_embedding.weight", (vision.image_size // patch) ** 2, width
        )
        self.norm = LayerNorm(tower.at("post_layernorm"), width, style.eps)
        self.projector = projector
        self._stack = Stack(
            self._embed, tower.at("encoder.layers"), vision.num_hidden_layers, style, self._project
        )

    def __call__(self, tiles: Tensor, adapters: AdapterMask) -> Tensor:
        return self._stack(tiles, adapters)

    def _embed(self, tiles: Tensor, adapters: AdapterMask) -> Tensor:
        return self.patches(self.patches.normalize(tiles), adapters) + self.positions

    def _project(self, x: Tensor, adapters: AdapterMask) -> Tensor:
        return self.projector(self.norm(x), adapters)
