"""Reads `speculative_config`, which says how the engine drafts tokens for speculative decoding."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, StrictStr

from hpu_mm.config.setting_types import OptionalPath
from hpu_mm.errors import ConfigError
from hpu_mm.utils.validation import PositiveInteger, brief, validate

MAX_SPECULATIVE_TOKENS = 16
MAX_PROMPT_LOOKUP = 32
_DEFAULT_LOOKUP = (3, 5)
# A lookup's drafts cost nothing to make, so it gets more by default. This many span most keys of a form.
_DEFAULT_NGRAM_TOKENS = 7
# These keys of vLLM cannot change an answer, so they get a warning with this reason, and not an error.
_KEYS_WITHOUT_EFFECT = {
    "draft_tensor_parallel_size": "the drafter is split over the same cards as the target",
    "max_model_len": "the drafter follows the engine's max_model_len",
    "enforce_eager": "the drafter follows the engine's enforce_eager",
    "disable_by_batch_size": "the engine stops drafting by itself when that is faster",
    "disable_padded_drafter_batch": "a card pads every step",
}

_LookupLength = Annotated[PositiveInteger, Field(le=MAX_PROMPT_LOOKUP)]


@dataclass(frozen=True)
class SpeculativeConfig:
    """A `SpeculativeConfig` holds the keys of `speculative_config`, with every default resolved."""

    method: Literal["ngram", "draft_model", "mtp", "eagle3"]
    model: OptionalPath = None  # This is the drafter's checkpoint. Qwen3.5's `mtp` head is in the target's.
    revision: StrictStr | None = None
    num_speculative_tokens: Annotated[PositiveInteger, Field(le=MAX_SPECULATIVE_TOKENS)] = 4
    prompt_lookup_min: _LookupLength = _DEFAULT_LOOKUP[0]
    prompt_lookup_max: _LookupLength = _DEFAULT_LOOKUP[1]
    adaptive: StrictBool = True  # If this is false, the engine drafts even when plain steps are faster.

    @classmethod
    def of(cls, given: Mapping[Any, Any]) -> "SpeculativeConfig":
        """Validates the keys of `speculative_config`, and raises `ConfigError` for the first wrong one."""
        types = {setting.name: setting.type for setting in fields(cls)}
        keys = _with_implied_keys({key: value for key, value in given.items() if value is not None})
        for key in [key for key in keys if key not in types]:
            if key not in _KEYS_WITHOUT_EFFECT:
                raise ConfigError(
                    f"speculative_config has no key {brief(key)}; its keys are {', '.join(types)}"
                )
            del keys[key]
        return cls(
            **{
                key: validate(f"in speculative_config, {key}", x, types[key], ConfigError)
                for key, x in keys.items()
            }
        )

    def __post_init__(self) -> None:
        if self.method in ("draft_model", "eagle3") and not self.model:
            raise ConfigError(
                f"the method {self.method} needs a drafter; set model in speculative_config to its hub id "
                "or folder"
            )
        if self.method == "ngram" and self.model:
            raise ConfigError("the method ngram takes no drafter; leave model out of speculative_config")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ConfigError(
                f"prompt_lookup_min is {self.prompt_lookup_min}, which exceeds prompt_lookup_max "
                f"{self.prompt_lookup_max}; lower prompt_lookup_min"
            )


def notices_of_ignored_keys(given: Mapping[Any, Any] | None) -> list[str]:
    """Returns a sentence for each key of a `speculative_config` that is accepted but has no effect."""
    return [
        f"{key} in speculative_config has no effect in hpu-mm: {reason}"
        for key, reason in _KEYS_WITHOUT_EFFECT.items()
        if given and given.get(key) is not None
    ]


def _with_implied_keys(keys: dict[Any, Any]) -> dict[Any, Any]:
    """Fills in the keys that follow from others, such as the method from the model, as vLLM does."""
    if keys.get("model") in ("ngram", "[ngram]"):
        del keys["model"]
        keys.setdefault("method", "ngram")
    if "method" not in keys and "model" not in keys:
        raise ConfigError(
            'speculative_config needs a method: ngram, draft_model, mtp or eagle3, as in {"method": "ngram"}'
        )
    if str(keys.setdefault("method", "draft_model")).endswith("_mtp"):  # vLLM has a name for each family.
        keys["method"] = "mtp"
    if keys["method"] == "ngram":
        keys.setdefault("num_speculative_tokens", _DEFAULT_NGRAM_TOKENS)
    names = ("prompt_lookup_min", "prompt_lookup_max")
    for name, other in (names, names[::-1]):
        if other in keys:
            keys.setdefault(name, keys[other])
    return keys
