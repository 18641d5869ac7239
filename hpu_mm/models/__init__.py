"""The model families, by the `model_type` of their config. No code outside this package names one."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from hpu_mm.errors import ModelError
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.models.protocol import Family

# The module and the class of each.
FAMILIES = {
    "gemma3": "gemma3.Gemma3",
    "gemma3_text": "gemma3.Gemma3Text",
    "idefics3": "idefics3.Idefics3",
    "llama": "llama.Llama",
    "mistral": "mistral.Mistral",
    "mllama": "mllama.Mllama",
    "phi3_v": "phi3_v.Phi3Vision",
    "qwen2": "qwen2.Qwen2",
    "qwen2_5_vl": "qwen2_5_vl.Qwen25Vl",
    "qwen3": "qwen3.Qwen3",
    "qwen3_moe": "qwen3.Qwen3",
    "qwen3_vl": "qwen3_vl.Qwen3Vl",
    "qwen3_vl_moe": "qwen3_vl.Qwen3Vl",
    "smolvlm": "smolvlm.SmolVlm",
    "whisper": "whisper.Whisper",
}


def open_family(checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> Family:
    config = checkpoint.read_json("config.json")
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(
            f"{checkpoint.name} has the model type {model_type!r}; "
            f"the supported ones are {', '.join(FAMILIES)}"
        )
    module, name = FAMILIES[model_type].split(".")
    family = getattr(import_module(f"{__name__}.{module}"), name)
    return family(checkpoint, processor_settings)
