"""This module runs Whisper in transformers, to give the answers that QA compares the engine with."""

from typing import Any

import torch
import transformers

from hpu_mm.qa.references.base import FLOAT32, Inputs, Reference, SplitChat


class WhisperReference(Reference):
    """This reference is transformers' Whisper, on a single window of audio at 16 kHz.

    The chat's text is the decoder's prompt, which must ask for no timestamps.
    """

    def load(self) -> tuple[Any, Any]:
        model = transformers.WhisperForConditionalGeneration.from_pretrained(self.folder, **FLOAT32)
        self._extractor = transformers.WhisperFeatureExtractor.from_pretrained(self.folder)
        return model, transformers.AutoTokenizer.from_pretrained(self.folder)

    def prompt(self, chat: SplitChat) -> Inputs:
        ((samples, rate),) = (part["audio"] for part in chat.media["audio"])
        text = "".join(part.get("text", "") for turn in chat.turns for part in turn["content"])
        with torch.autocast("cpu", enabled=False):
            features = self._extractor(samples, sampling_rate=rate, return_tensors="pt")["input_features"]
        ids = self.processor(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        return {"input_ids": ids, "encoder_outputs": self.model.model.encoder(features)}

    def continuation(self, prompt: Inputs, start: int, count: int) -> Inputs:
        return {"encoder_outputs": prompt["encoder_outputs"]}

    def forward(self, inputs: Inputs, logits_to_keep: int) -> Any:
        return self.model(decoder_input_ids=inputs.pop("input_ids"), **inputs, use_cache=True)

    def banned(self, step: int) -> list[int]:
        settings = self.model.generation_config
        return [*(settings.suppress_tokens or []), *([] if step else settings.begin_suppress_tokens or [])]
