"""This module runs SmolVLM2 (Idefics3 with video) in transformers, to give QA's reference answers."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import transformers

from hpu_mm.models.smolvlm import number_in_words
from hpu_mm.qa.references.base import Inputs, SplitChat
from hpu_mm.qa.references.idefics3 import Idefics3Reference


class SmolVlmReference(Idefics3Reference):
    """This reference is transformers' SmolVLM2, with Idefics3's processor for its images and frames.

    SmolVLM2's processor needs torchvision, and Idefics3's treats an image in the same way.
    """

    def load_processor(self) -> Any:
        kind = getattr(transformers, "Idefics3ImageProcessorPil", None) or transformers.Idefics3ImageProcessor
        stored = kind.get_image_processor_dict(self.folder)[0]
        stored.pop("video_sampling", None)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        settings = transformers.Idefics3Processor.get_processor_dict(self.folder)[0]
        options = {name: settings[name] for name in ("image_seq_len", "chat_template") if name in settings}
        return transformers.Idefics3Processor(kind.from_dict(stored), tokenizer, **options)

    def render(self, turns: Any) -> str:
        def as_text(part: Mapping[str, Any]) -> Mapping[str, Any]:
            return {"type": "text", "text": "<video>"} if part["type"] == "video" else part

        return super().render([{**turn, "content": list(map(as_text, turn["content"]))} for turn in turns])

    def prompt(self, chat: SplitChat) -> Inputs:
        tiles = []
        pending = {kind: iter(parts) for kind, parts in chat.media.items()}

        def still(image: Any, splits: bool) -> str:
            pixels = self.processor.image_processor
            original = pixels.do_image_splitting
            pixels.do_image_splitting = original and splits
            size = {"size": self.settings["size"]} if "size" in self.settings else {}
            inputs = self.processor(
                text="<image>", images=[[image]], add_special_tokens=False, return_tensors="pt", **size
            )
            pixels.do_image_splitting = original
            tiles.append(inputs["pixel_values"])
            return self.processor.tokenizer.decode(inputs["input_ids"][0])

        def expanded(placeholder: re.Match[str]) -> str:
            part = next(pending[placeholder[1]])
            if placeholder[1] == "image":
                return still(part["image_pil"], splits=True)
            frames = part["video"]
            fps = part.get("fps", 1)
            text = f"You are provided the following series of {number_in_words(len(frames))} frames from a "
            text += f"{timedelta(seconds=int(len(frames) / fps))} [H:MM:SS] video.\n"
            for index, frame in enumerate(frames):
                minutes, seconds = divmod(int(index / fps), 60)
                text += f"\nFrame from {minutes:02}:{seconds:02}:{still(frame, splits=False)}"
            return text + "\n\n"

        text = re.sub("<(image|video)>", expanded, self.render(chat.turns))
        ids = self.processor.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        return {"input_ids": ids, **({"pixel_values": torch.cat(tiles, 1)} if tiles else {})}
