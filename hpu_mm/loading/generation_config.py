"""This module reads default sampling parameters and end-of-sequence tokens from a generation config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError, ModelError, RequestError
from hpu_mm.loading.checkpoint import Checkpoint, Repository
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.utils.validation import brief, is_integer

_FILE = "generation_config.json"
_PARAMS = {  # This maps each key that is read from generation_config.json to its `SamplingParams` field.
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}


class GenerationDefaults(NamedTuple):
    """`GenerationDefaults` holds a model's end tokens, default sampling parameters and any output cap."""

    end_ids: frozenset[int]
    params: SamplingParams
    max_new_tokens: int | None  # `override_generation_config` caps every answer at this many tokens.

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        family_defaults: Mapping[str, Any],
        config: EngineConfig,
    ) -> "GenerationDefaults":
        """Reads a checkpoint's end tokens and default sampling parameters, and raises if one is invalid.

        `override_generation_config` takes precedence over generation_config.json, which takes precedence over
        `family_defaults`, except that a family's `max_tokens` wins over the file's. If the
        `generation_config` setting is "vllm", the file gives only the end tokens.
        """
        source = _source(checkpoint, config)
        generation = source.read_json(_FILE)
        model = checkpoint.read_json("config.json")
        ends = (checkpoint.read_json(_FILE) | generation).get(
            "eos_token_id", model.get("text_config", model).get("eos_token_id")
        )
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.reference.eos_token_id]
        try:
            stored = {} if config.generation_config == "vllm" else _as_params(generation)
            length = {"max_tokens": stored.pop("max_tokens", None) or 16}
            params = SamplingParams(**{**length, **family_defaults, **stored})
        except RequestError as error:
            raise ModelError(f"in the {_FILE} of {source.name}, {error}") from error

        overrides = config.override_generation_config or {}
        if unknown := [name for name in overrides if name not in _PARAMS]:
            raise ConfigError(
                f"override_generation_config has {brief(unknown[0])}; use only {', '.join(_PARAMS)}"
            )
        try:
            params = replace(params, **_as_params(overrides))
        except RequestError as error:
            raise ConfigError(f"in override_generation_config, {error}") from None
        return cls(frozenset(filter(is_integer, ends)), params, overrides.get("max_new_tokens"))


def _source(checkpoint: Checkpoint, config: EngineConfig) -> Repository:
    """Returns the repository that holds the generation_config.json which the config selects."""
    if config.generation_config in ("auto", "vllm", None):
        return checkpoint
    source = Repository(config.generation_config, download_dir=config.download_dir)
    if not source.has(_FILE):
        raise ConfigError(
            f"{source.name} has no {_FILE}; set generation_config to auto, vllm or a folder with that file"
        )
    return source


def _as_params(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {param: settings[name] for name, param in _PARAMS.items() if settings.get(name) is not None}
