"""What the families take from transformers: config classes and image processors."""

from collections.abc import Callable, Mapping
from typing import Any

import transformers
from PIL.Image import Image

from hpu_mm.checkpoint import Checkpoint
from hpu_mm.checks import brief
from hpu_mm.errors import ConfigError, HpuMmError, ModelError, RequestError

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


class ImageProcessor:
    """Resizes and cuts as the reference does, but leaves the pixels as bytes."""

    def __init__(self, checkpoint: Checkpoint, name: str, rules: Rules, settings: Mapping[str, Any]) -> None:
        # transformers 5 gave the plain name to a class that needs torchvision.
        kind = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
        try:
            self.reference = kind.from_pretrained(checkpoint.folder)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{checkpoint.name} has no usable preprocessor_config.json; restore it"
            ) from error
        self._rules = rules
        self._settings = self._checked(settings, ConfigError)

    def setting(self, name: str, overrides: Mapping[str, Any]) -> Any:
        return overrides.get(name, self._settings.get(name, getattr(self.reference, name)))

    def __call__(self, image: Image, overrides: Mapping[str, Any], **fixed: Any) -> Any:
        settings = self._settings | self._checked(overrides, RequestError) | fixed
        return self.reference([[image]], do_rescale=False, do_normalize=False, **settings)

    def _checked(self, settings: Mapping[str, Any], error: type[HpuMmError]) -> dict[str, Any]:
        for name, value in settings.items():
            if name not in self._rules:
                raise error(
                    f"mm_processor_kwargs has {brief(name)}; this model takes {', '.join(self._rules)}"
                )
            passes, expected = self._rules[name]
            if not passes(value):
                raise error(f"{name} in mm_processor_kwargs must be {expected}, not {brief(value)}")
        return dict(settings)
