"""What a checkpoint says about generating from it."""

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
_PARAMS = {  # by their names in that file
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}


class GenerationDefaults(NamedTuple):
    end_ids: frozenset[int]
    params: SamplingParams
    max_new_tokens: int | None  # the cap on every answer

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, tokenizer: Tokenizer, of_family: Mapping[str, Any], config: EngineConfig
    ) -> "GenerationDefaults":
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
            params = SamplingParams(**{**length, **of_family, **stored})
        except RequestError as error:
            raise ModelError(f"in the {_FILE} of {source.name}, {error}") from error

        overrides = config.override_generation_config or {}
        if unknown := [name for name in overrides if name not in _PARAMS]:
            raise ConfigError(
                f"override_generation_config has {brief(unknown[0])}; it takes {', '.join(_PARAMS)}"
            )
        try:
            params = replace(params, **_as_params(overrides))
        except RequestError as error:
            raise ConfigError(f"in override_generation_config, {error}") from None
        return cls(frozenset(filter(is_integer, ends)), params, overrides.get("max_new_tokens"))


def _source(checkpoint: Checkpoint, config: EngineConfig) -> Repository:
    if config.generation_config in ("auto", "vllm", None):
        return checkpoint
    source = Repository(config.generation_config, download_dir=config.download_dir)
    if not source.has(_FILE):
        raise ConfigError(
            f"{source.name} has no {_FILE}; set generation_config to auto, vllm or such a folder"
        )
    return source


def _as_params(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {ours: settings[name] for name, ours in _PARAMS.items() if settings.get(name) is not None}
