"""This package holds the model families, and the registry that finds one by a checkpoint's `model_type`.

A family is an architecture, such as Llama or Qwen2.5-VL. The rest of the engine knows a family only through
two base classes: `Family` in `protocol.py`, and `Prompter` in `prompts.py`.

To add a model:

1. Write a subclass of `Family` in a module or folder here. `qwen2.py` is the smallest text model, which only
   adjusts `llama.py`, and `idefics3.py` is the smallest model with images.
2. Add the class to `FAMILIES` below, and its module to the import contracts in `pyproject.toml`.
3. If transformers' Auto classes cannot run the model or prepare its inputs, add a subclass of `Reference` to
   `REFERENCES` in `hpu_mm/qa/references/`. QA and the tests compare the engine with that reference.

docs/models.md has the details, and says how to add the model to the tests. Another package can supply a
family through an entry point, as docs/plugins.md shows.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from hpu_mm.errors import ModelError
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.models.drafters import refuse_head
from hpu_mm.models.protocol import Family
from hpu_mm.utils.plugins import Plugins

# This table maps the `model_type` in config.json to its family, as "module.Class" within this package. A
# module is imported only when a checkpoint needs it.
FAMILIES = {
    "gemma3": "gemma3.Gemma3",
    "gemma3_text": "gemma3.Gemma3Text",
    "gemma4": "gemma4.Gemma4",
    "gemma4_text": "gemma4.text.Gemma4Text",
    "gemma4_unified": "gemma4.Gemma4Unified",
    "idefics3": "idefics3.Idefics3",
    "llama": "llama.Llama",
    "mistral": "mistral.Mistral",
    "mllama": "mllama.Mllama",
    "phi3_v": "phi3_v.Phi3Vision",
    "qwen2": "qwen2.Qwen2",
    "qwen2_5_vl": "qwen2_5_vl.Qwen25Vl",
    "qwen2_vl": "qwen2_vl.Qwen2Vl",
    "qwen3": "qwen3.Qwen3",
    "qwen3_5": "qwen3_5.Qwen35",
    "qwen3_5_moe": "qwen3_5.Qwen35",
    "qwen3_5_moe_text": "qwen3_5.Qwen35Text",
    "qwen3_5_text": "qwen3_5.Qwen35Text",
    "qwen3_moe": "qwen3.Qwen3",
    "qwen3_vl": "qwen3_vl.Qwen3Vl",
    "qwen3_vl_moe": "qwen3_vl.Qwen3Vl",
    "smolvlm": "smolvlm.SmolVlm",
    "whisper": "whisper.Whisper",
}
_PLUGINS = Plugins("hpu_mm.families", Family)  # type: ignore[type-abstract]


def open_family(checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> Family:
    """Returns the family for the checkpoint's `model_type`, built from the config files without any weights.

    `processor_settings` is the engine's `mm_processor_kwargs`. An unknown model type raises `ModelError`.
    """
    refuse_head(checkpoint)
    model_type = checkpoint.read_json("config.json").get("model_type")
    if not (isinstance(model_type, str) and (family := _family_class(model_type))):
        supported = ", ".join(FAMILIES)
        if outside := _PLUGINS.model_types():
            supported += f", and from other packages {', '.join(outside)}"
        raise ModelError(
            f"{checkpoint.name} has the model type {model_type!r}; the supported ones are {supported}. "
            "A package can add a type, as docs/plugins.md shows"
        )
    return family(checkpoint, processor_settings)


def _family_class(model_type: str) -> type[Family] | None:
    """Imports and returns the family that hpu-mm or another package has for `model_type`, if there is one."""
    supplied = _PLUGINS.load(model_type, is_built_in=model_type in FAMILIES)
    if model_type not in FAMILIES:
        return supplied
    module, name = FAMILIES[model_type].rsplit(".", 1)
    return getattr(import_module(f"{__name__}.{module}"), name)
