"""This module runs Idefics3 and the first SmolVLM in transformers, to give QA's reference answers."""

from typing import Any

import torch
import transformers

from hpu_mm.qa.references.base import FLOAT32, Reference, load_processor


class Idefics3Reference(Reference):
    """This reference is transformers' Idefics3, with the patch positions of transformers 4.55 corrected."""

    def load(self) -> tuple[Any, Any]:
        """Loads the model with a hook that numbers each tile's patches 0, 1, 2 and so on.

        That is the right order for a whole tile, and transformers 4.55 rounds the positions down by one.
        """
        model = transformers.AutoModelForImageTextToText.from_pretrained(self.folder, **FLOAT32)
        processor = self.load_processor()
        # The processor would not pass this setting on to its image processor.
        if "do_image_splitting" in self.settings:
            processor.image_processor.do_image_splitting = self.settings["do_image_splitting"]
        model.model.vision_model.embeddings.position_embedding.register_forward_pre_hook(
            lambda _, args: torch.arange(args[0].shape[1], device=args[0].device).expand_as(args[0])
        )
        return model, processor

    def load_processor(self) -> Any:
        return load_processor(self.folder)
