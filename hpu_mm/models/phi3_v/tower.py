"""This module implements Phi-3-Vision's encoder, which is CLIP without its last layer, and a projector."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.layers.basic import LayerNorm, Mlp
from hpu_mm.layers.lora import AdapterMask
from hpu_mm.layers.vision import PatchEmbedding, PixelScale, Stack, VisionStyle, join_squares
from hpu_mm.layers.weights import Weights
from hpu_mm.models.phi3_v.crops import CROP, LINE
from hpu_mm.models.protocol import TileEncoder

# These are the sizes of CLIP ViT-L/14. The published configs name that model but do not give its sizes.
CLIP = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}
_SIDE = 2 * LINE  # A crop has this many patches a side, and each 2 x 2 of them become one token.


class PhiEncoder(TileEncoder):
    """The Phi encoder turns each crop into 12 x 12 token embeddings and the two separator embeddings."""

    def __init__(
        self, weights: Weights, vision: Mapping[str, Any], text_width: int, scale: PixelScale
    ) -> None:
        tower = weights.at("img_processor.vision_model")
        width = vision["hidden_size"]
        style = VisionStyle(
            width=width,
            heads=vision["num_attention_heads"],
            mlp_width=vision["intermediate_size"],
            activation="quick_gelu",
            eps=1e-5,
            norms=("layer_norm1", "layer_norm2"),
            attention_output="out_proj",
            attention_bias=True,
        )
        self.patches = PatchEmbedding(
            tower.at("embeddings.patch_embedding"), scale, CROP // _SIDE, width, bias=False
        )
        self.class_token = tower.load("embeddings.class_embedding", width)
        self.positions = tower.load("embeddings.position_embedding.weight", 1 + _SIDE**2, width)
        self.norm = LayerNorm(tower.at("pre_layrnorm"), width, style.eps)
        separators = (weights.read("sub_GN", 1, 1, 1, 4 * width)[0], weights.read("glb_GN", 1, 1, 4 * width))
        self.separators = weights.backend.place(torch.cat(separators, 1))
        self.projection = Mlp(
            weights.at("img_projection"), 4 * width, text_width, functional.gelu, ("0", "2"), text_width
        )
        layers = vision["num_hidden_layers"] - 1
        super().__init__(Stack(self._embed, tower.at("encoder.layers"), layers, style, self._project))

    def _embed(self, tiles: Tensor, adapters: AdapterMask) -> Tensor:
        x = self.patches(self.patches.normalize(tiles), adapters)
        return self.norm(torch.cat((self.class_token.expand(len(x), 1, -1), x), 1) + self.positions)

    def _project(self, x: Tensor, adapters: AdapterMask) -> Tensor:
        tokens = torch.cat((join_squares(x[:, 1:], _SIDE, 2), self.separators.expand(len(x), -1, -1)), 1)
        return self.projection(tokens.flatten(0, 1), adapters)
