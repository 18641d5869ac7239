"""This module holds the reference for Phi-3-Vision.

transformers has no class for that model, so the reference joins transformers' Phi-3 and CLIP classes.
"""

import itertools
import json
import math
import re
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from hpu_mm.models.phi3_v.crops import CROP
from hpu_mm.models.phi3_v.tower import CLIP
from hpu_mm.qa.references.base import Inputs, Reference, SplitChat


def _hd_pixels(image: Image.Image, settings: dict[str, Any]) -> Tensor:
    """Returns the image resized, padded to whole crops and normalized, as [3, height, width]."""
    tall = image.width < image.height
    limit = settings["num_crops"]
    image = image.transpose(Image.Transpose.TRANSPOSE) if tall else image
    ratio = image.width / image.height
    across = next(n for n in range(limit, 0, -1) if n * math.ceil(n / ratio) <= limit)
    resized = image.resize((CROP * across, int(CROP * across / ratio)), Image.Resampling.BILINEAR)
    missing = -resized.height % CROP
    padded = np.pad(
        np.array(resized), ((missing // 2, missing - missing // 2), (0, 0), (0, 0)), constant_values=255
    )
    pixels = (torch.from_numpy(padded) / 255 - torch.tensor(settings["image_mean"])) / torch.tensor(
        settings["image_std"]
    )
    return pixels.permute(2, 1, 0) if tall else pixels.permute(2, 0, 1)


class _ImageEmbedding(nn.Module):
    """This module embeds an image with CLIP and the projector, under the checkpoint's tensor names."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = {
            "hidden_act": "quick_gelu",
            "image_size": CROP,
            "patch_size": 14,
            **CLIP,
            **config.get("vision_config", {}),
        }
        clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes))
        joined = 4 * clip.config.hidden_size
        hidden = config["hidden_size"]
        self.img_processor = nn.ModuleDict({"vision_model": getattr(clip, "vision_model", clip)})
        self.glb_GN = nn.Parameter(torch.zeros(1, 1, joined))
        self.sub_GN = nn.Parameter(torch.zeros(1, 1, 1, joined))
        self.img_projection = nn.Sequential(nn.Linear(joined, hidden), nn.GELU(), nn.Linear(hidden, hidden))

    def forward(self, pixels: Tensor) -> Tensor:
        overview = nn.functional.interpolate(pixels[None], size=(CROP, CROP), mode="bicubic")[0]
        return self.img_projection(torch.cat([self._lines(pixels), self.glb_GN[0], self._lines(overview)]))

    def _lines(self, pixels: Tensor) -> Tensor:
        """Encodes each crop alone, merges 2 x 2 patches, and returns the picture's embeddings row by row.

        Each row ends in the learned separator `sub_GN`.
        """
        strips = pixels.split(CROP, dim=1)
        grid = torch.cat(
            [torch.cat([self._patches(crop) for crop in strip.split(CROP, dim=2)], 1) for strip in strips]
        )
        merged = torch.cat([grid[y::2, x::2] for y in (0, 1) for x in (0, 1)], dim=-1)
        return torch.cat([merged, self.sub_GN[0].expand(len(merged), 1, -1)], dim=1).flatten(0, 1)

    def _patches(self, crop: Tensor) -> Tensor:
        states = self.img_processor["vision_model"](crop[None], output_hidden_states=True).hidden_states
        return states[-2][0, 1:].unflatten(0, (24, 24))


def assemble(config: dict[str, Any]) -> Any:
    """Returns an untrained model with the published tensor names, given the content of config.json."""
    text = {
        key: value for key, value in config.items() if key not in ("model_type", "vision_config", "auto_map")
    }
    text |= {"rope_scaling": config["rope_scaling"] | {"type": "longrope"}, "_attn_implementation": "sdpa"}
    model = transformers.Phi3ForCausalLM(transformers.Phi3Config(**text))
    model.model.vision_embed_tokens = _ImageEmbedding(config)
    return model


class PhiReference(Reference):
    """This reference embeds the images itself, and gives transformers' Phi-3 the prompt as embeddings."""

    def load(self) -> tuple[Any, Any]:
        model = assemble(json.loads((self.folder / "config.json").read_text())).float().eval()
        tensors = {
            name: t for file in self.folder.glob("*.safetensors") for name, t in load_file(file).items()
        }
        model.load_state_dict({name: tensors[name] for name in model.state_dict()})
        return model, transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)

    def prompt(self, chat: SplitChat) -> Inputs:
        settings = json.loads((self.folder / "preprocessor_config.json").read_text()) | dict(self.settings)
        trunk = self.model.model
        image_id = self.processor.convert_tokens_to_ids("<|image|>")
        features = [trunk.vision_embed_tokens(_hd_pixels(image, settings)) for image in chat.images]
        tags = (f"<|image_{number}|>\n" for number in itertools.count(1))
        turns = [
            turn
            | {"content": "".join(part["text"] if "text" in part else next(tags) for part in turn["content"])}
            for turn in chat.turns
        ]
        first, *rest = (
            self.processor.encode(text) for text in re.split(r"<\|image_\d+\|>", self.render(turns))
        )
        for rows, piece in zip(features, rest, strict=True):
            first += [image_id] * len(rows) + piece
        ids = torch.tensor([first])
        embeddings = trunk.embed_tokens(ids)
        if features:
            embeddings[ids == image_id] = torch.cat(features)
        return {"input_ids": ids, "inputs_embeds": embeddings}
