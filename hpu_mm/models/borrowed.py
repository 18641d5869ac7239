"""What the families take from transformers and from a checkpoint's files: configs and preprocessing."""

from collections.abc import Callable, Mapping
from typing import Any

import transformers
from PIL.Image import Image

from hpu_mm.checkpoint import Checkpoint
from hpu_mm.checks import brief
from hpu_mm.errors import ConfigError, HpuMmError, ModelError, RequestError
from hpu_mm.layers.vision import PixelScale

Rules = Mapping[str, tuple[Callable[[Any], bool], str]]  # by setting: its test, and what passes it


def read_config(checkpoint: Checkpoint) -> Any:
    """config.json, with the defaults that it leaves out."""
    try:
        return transformers.AutoConfig.from_pretrained(checkpoint.folder)
    except Exception as error:  # the type depends on the field and on the release
        reason = " ".join(str(error).split())
        raise ModelError(
            f"the config.json of {checkpoint.name} is not valid ({reason}); correct it"
        ) from error


def read_preprocessor(checkpoint: Checkpoint) -> dict[str, Any]:
    nested = checkpoint.read_json("processor_config.json")  # where transformers 5 saves it
    stored = checkpoint.read_json("preprocessor_config.json")
    if not (stored := stored or nested.get("image_processor") or nested.get("feature_extractor") or {}):
        raise ModelError(f"{checkpoint.name} has no usable preprocessor_config.json; restore it")
    return stored


class Settings:
    """`mm_processor_kwargs`: a request's over the engine's, over the checkpoint's."""

    def __init__(self, rules: Rules, given: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
        self._rules = rules
        self._engines = {**stored, **self._checked(given, ConfigError)}

    def merged(self, own: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._engines, **self._checked(own, RequestError)}

    def _checked(self, settings: Mapping[str, Any], error: type[HpuMmError]) -> Mapping[str, Any]:
        for name, value in settings.items():
            if name not in self._rules:
                raise error(
                    f"mm_processor_kwargs has {brief(name)}; "
                    f"this model takes {', '.join(self._rules) or 'none'}"
                )
            passes, expected = self._rules[name]
            if not passes(value):
                raise error(f"{name} in mm_processor_kwargs must be {expected}, not {brief(value)}")
        return settings


class ImageProcessor:
    """Resizes and cuts as the reference does, but leaves the pixels as bytes."""

    def __init__(self, checkpoint: Checkpoint, name: str, rules: Rules, settings: Mapping[str, Any]) -> None:
        # transformers 5 gave the plain name to a class that needs torchvision.
        kind = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
        self._reference = kind.from_dict(read_preprocessor(checkpoint))
        self._settings = Settings(rules, settings, {})
        self.scale = PixelScale.of(self._reference.to_dict())

    def setting(self, name: str, own: Mapping[str, Any]) -> Any:
        return self._settings.merged(own).get(name, getattr(self._reference, name))

    def __call__(self, image: Image, own: Mapping[str, Any], **fixed: Any) -> Any:
        if transformers.__version__.startswith("4."):  # it would take a height of 1 or 3 for the channels
            fixed["input_data_format"] = "channels_last"
        return self._reference(
            [[image]], do_rescale=False, do_normalize=False, **self._settings.merged(own) | fixed
        )
