"""This package holds the draft heads for speculative decoding. `protocol.py` defines their interface.

`open_head` finds a head's family, and imports its module only then.
"""

from importlib import import_module
from typing import Any

from hpu_mm.config.speculative import SpeculativeConfig
from hpu_mm.errors import ConfigError, ModelError
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.models.drafters.protocol import HeadFamily

# This table maps each kind of head to its family, as "module.Class" within this package.
_FAMILIES = {
    "eagle3": "eagle3.Eagle3",
    "gemma4_assistant": "gemma4_assistant.Gemma4Assistant",
    "qwen3_5_mtp": "qwen3_5_mtp.Qwen35Mtp",
}
_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")
_GEMMA4 = ("gemma4", "gemma4_text", "gemma4_unified")
_QWEN3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_EAGLE3_TARGETS = ("llama", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe")


def open_head(speculation: SpeculativeConfig, target: Checkpoint, download_dir: str | None) -> HeadFamily:
    """Returns the family of the head that the method `mtp` or `eagle3` asks for, without reading weights.

    Raises `ConfigError` if the target's family has no such head, or if the drafter is another kind of model.
    """
    target_type = target.read_json("config.json").get("model_type")
    kind = _kind_for(speculation, target, target_type)
    checkpoint = target
    if speculation.model and (speculation.model != target.name or speculation.revision):
        checkpoint = Checkpoint(speculation.model, speculation.revision, download_dir)
    _require_kind(kind, checkpoint, target)
    module, name = _FAMILIES[kind].split(".")
    return getattr(import_module(f"{__name__}.{module}"), name)(checkpoint, target)


def refuse_head(checkpoint: Checkpoint) -> None:
    """Raises `ModelError` if a checkpoint that should hold a whole model holds only a head."""
    config = checkpoint.read_json("config.json")
    if config.get("model_type") in _ASSISTANTS:
        what, method = f"a {config['model_type']}", "mtp"
    elif _is_eagle3(config):
        what, method = "an EAGLE-3 head", "eagle3"
    else:
        return
    raise ModelError(
        f"{checkpoint.name} is {what}, a draft model for speculative decoding, which cannot answer by "
        "itself; use the model that it drafts for, and name the head in speculative_config, "
        f"with the method {method}"
    )


def _is_eagle3(config: dict[str, Any]) -> bool:
    """Tells whether a config describes an EAGLE-3 head. A flat one calls its model type llama."""
    if "speculators_model_type" in config:
        return config["speculators_model_type"] == "eagle3"
    is_named = "eagle3" in str(config.get("architectures")).lower()
    return is_named or (bool(config.get("draft_vocab_size")) and config.get("num_hidden_layers") == 1)


def _kind_for(speculation: SpeculativeConfig, target: Checkpoint, target_type: Any) -> str:
    """Returns the kind of head that the method means for this target, or raises if there is none."""
    has_mtp = target_type in _QWEN3_5 + _GEMMA4
    if speculation.method == "mtp" and has_mtp:
        return "qwen3_5_mtp" if target_type in _QWEN3_5 else "gemma4_assistant"
    if speculation.method == "eagle3" and target_type in _EAGLE3_TARGETS:
        return "eagle3"
    families = "Qwen3.5 and Gemma 4" if speculation.method == "mtp" else "Llama, Qwen3 and Qwen3-VL"
    others = "mtp, " * has_mtp + "eagle3, " * (target_type in _EAGLE3_TARGETS)
    raise ConfigError(
        f"the method {speculation.method} drafts for {families}, and {target.name} has the model type "
        f"{target_type}; use the method {others}draft_model or ngram"
    )


def _require_kind(kind: str, checkpoint: Checkpoint, target: Checkpoint) -> None:
    """Raises `ConfigError` unless `checkpoint` is where a head of this kind is stored."""
    config = checkpoint.read_json("config.json")
    if kind == "qwen3_5_mtp" and checkpoint.folder.resolve() != target.folder.resolve():
        raise ConfigError(
            f"Qwen3.5 drafts with the head in its own checkpoint, not with {checkpoint.name}; "
            "leave model out of speculative_config, or use the method draft_model"
        )
    if kind == "gemma4_assistant" and config.get("model_type") not in _ASSISTANTS:
        raise ConfigError(
            f"Gemma 4 drafts with its assistant, and {checkpoint.name} is not one; set model in "
            "speculative_config to the assistant of this size, such as google/gemma-4-E2B-it-assistant"
        )
    if kind == "eagle3" and not _is_eagle3(config):
        found = config.get("speculators_model_type") or config.get("model_type")
        raise ConfigError(
            f"{checkpoint.name} has the type {found}, and is no EAGLE-3 head; set model in "
            f"speculative_config to an EAGLE-3 head for {target.name}, or use the method draft_model "
            "for a whole model"
        )
