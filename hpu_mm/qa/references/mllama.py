"""This module holds the reference for Mllama: transformers' model, corrected to match Meta's code.

The two differ in two places. Meta's projector gets the input of each tapped vision layer, where transformers
gives it an output. And for tokens before the first image, Meta's cross-attention layers are the identity.
"""

from typing import Any

import torch
from torch import Tensor

from hpu_mm.qa.references.base import Inputs, Messages, Reference, as_text


class MllamaReference(Reference):
    """This reference is transformers' Mllama, with hooks that make it compute what Meta's code does."""

    def load(self) -> tuple[Any, Any]:
        model, processor = super().load()
        _tap_layer_inputs(model.model.vision_model)
        for index in model.config.text_config.cross_attention_layers:
            model.model.language_model.layers[index].register_forward_hook(
                _skip_tokens_without_image, with_kwargs=True
            )
        return model, processor

    def render(self, turns: Messages) -> str:
        """Applies the chat template, with each system message as a plain string.

        The published template would print a system message's list of parts verbatim.
        """
        return super().render([as_text(turn) if turn["role"] == "system" else turn for turn in turns])

    def continuation(self, prompt: Inputs, start: int, count: int) -> Inputs:
        """Extends the cross-attention mask, so that new tokens see the images that the prompt's end sees."""
        if "cross_attention_mask" not in prompt:
            return {}
        mask = prompt["cross_attention_mask"]
        extra = start + count - mask.shape[1]
        return {"cross_attention_mask": torch.cat([mask, mask[:, -1:].expand(-1, extra, -1, -1)], dim=1)}


def _tap_layer_inputs(vision: Any) -> None:
    """Hooks the vision tower so that the projector gets the tapped layers' inputs, not their outputs."""
    taps: dict[Any, Tensor] = {}

    def tap(layer: Any, args: Any, kwargs: Any) -> None:
        taps[layer] = args[0] if args else kwargs.get("hidden_states", kwargs.get("hidden_state"))

    def replace_taps(tower: Any, args: Any, output: Any) -> None:
        # The shape is [batch, image, tile, token, final + tapped channels].
        features = output.last_hidden_state
        stacked = torch.stack(list(taps.values()), dim=-1).flatten(-2)
        padded = stacked.reshape(*features.shape[:3], -1, stacked.shape[-1])
        features[..., vision.hidden_size :] = padded[..., : vision.num_patches, :]

    for index in vision.intermediate_layers_indices:
        vision.transformer.layers[index].register_forward_pre_hook(tap, with_kwargs=True)
    vision.register_forward_hook(replace_taps)


def _skip_tokens_without_image(layer: Any, args: Any, kwargs: Any, output: Any) -> None:
    """Restores a cross-attention layer's input as its output, for each token that attends to no image."""
    hidden = output[0] if isinstance(output, tuple) else output
    hidden.copy_(torch.where(kwargs["full_text_row_masked_out_mask"][:, 0].bool(), hidden, args[0]))
