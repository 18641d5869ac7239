"""Translates, ignores or refuses each vLLM option that is not a setting here, as vllm_options.yaml lists."""

import difflib
import logging
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib import resources
from typing import Any, Literal, NamedTuple

import yaml

from hpu_mm.errors import ConfigError
from hpu_mm.utils.validation import brief

logger = logging.getLogger(__name__)

_MISSPELLED = 0.85  # A name that is this similar to an option of vLLM counts as a misspelling of it.


class VllmOption(NamedTuple):
    """This class holds one entry of vllm_options.yaml, which says how hpu-mm treats an option of vLLM."""

    fate: Literal["renamed", "accepted", "refused"]
    note: str  # The note is the setting's name here, why the option has no effect, or what to use instead.
    noop_values: list[Any]  # These values ask for nothing, or for what the engine does anyway.

    @property
    def is_switch(self) -> bool:
        """Returns whether the option's flag takes no value."""
        return self.noop_values[0] is False

    def is_noop(self, value: Any) -> bool:
        """Returns whether `value` is empty, or asks only for what the engine does anyway."""
        return value in (None, "", [], (), {}) or value in self.noop_values


def _profile_dir(config: Any) -> dict[str, Any]:
    """Converts vLLM's `profiler_config` to the setting `profile_dir`."""
    rest = dict(config) if isinstance(config, Mapping) else {}
    if not rest.pop("torch_profiler_dir", None) or rest not in ({}, {"profiler": "torch"}):
        raise ConfigError("profiler_config takes only the profiler torch and a torch_profiler_dir")
    return {"profile_dir": config.get("torch_profiler_dir")}


def _pooling_task(task: Any) -> dict[str, Any]:
    """Converts vLLM's `task` or `convert` to the setting `runner`."""
    if task not in ("embed", "embedding", "score"):
        raise ConfigError(
            f"the task {brief(task)} is not supported; a model generates, embeds or scores. "
            "A reranker needs neither task nor convert, so leave both out"
        )
    return {"runner": "pooling"}


def _pooler_config(config: Any) -> dict[str, Any]:
    """Converts vLLM's `pooler_config` to the setting `runner`, if it asks only for last-token pooling."""
    given = config if isinstance(config, Mapping) else getattr(config, "__dict__", {"the value": config})
    usual = {"pooling_type": "LAST", "seq_pooling_type": "LAST", "task": "embed"}
    for key, value in given.items():
        if value not in (None, usual.get(key)):
            raise ConfigError(
                f"pooler_config has {key} {brief(value)}, but takes only the pooling_type LAST. "
                "The checkpoint declares the rest, and a request can set dimensions and use_activation"
            )
    return {"runner": "pooling"}


def _speculative_key(key: str) -> tuple[str, Callable[[Any], dict[str, Any]]]:
    """Returns the entry of `RENAMED` for an option that is vLLM's shorthand for a key of a setting."""
    return "speculative_config", lambda value: {"speculative_config": {key: value}}


# Each renamed vLLM option maps to the setting that replaces it, and to a function that converts its value.
RENAMED: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "language_model_only": (
        "limit_mm_per_prompt",
        lambda _: {"limit_mm_per_prompt": dict.fromkeys(("image", "video", "audio"), 0)},
    ),
    "shutdown_timeout": ("drain_seconds", lambda seconds: {"drain_seconds": seconds}),
    "profiler_config": ("profile_dir", _profile_dir),
    "task": ("runner", _pooling_task),
    "convert": ("runner", _pooling_task),
    "pooler_config": ("runner", _pooler_config),
    "override_pooler_config": ("runner", _pooler_config),
    "spec_method": _speculative_key("method"),
    "spec_model": _speculative_key("model"),
    "spec_tokens": _speculative_key("num_speculative_tokens"),
    # Earlier releases of vLLM had these options in place of `speculative_config`.
    "speculative_model": _speculative_key("model"),
    "num_speculative_tokens": _speculative_key("num_speculative_tokens"),
    "ngram_prompt_lookup_min": _speculative_key("prompt_lookup_min"),
    "ngram_prompt_lookup_max": _speculative_key("prompt_lookup_max"),
}


@cache
def vllm_options() -> dict[str, VllmOption]:
    """Loads vllm_options.yaml, and returns its entries by option name."""
    text = resources.files(__package__).joinpath("vllm_options.yaml").read_text("utf-8")
    table = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    renamed, table["renamed"] = table["renamed"], {}
    for name, value in renamed.items():
        table["renamed"].setdefault(RENAMED[name][0], {})[name] = value
    return {
        name: VllmOption(fate, note, values if isinstance(values, list) else [values])
        for fate, groups in table.items()
        for note, options in groups.items()
        for name, values in options.items()
    }


def advice_for_unknown(
    name: str, working: Collection[str], cutoff: float = 0.6, spelled: Callable[[str], str] = str
) -> str | None:
    """Returns what to do about an unknown name, or None if no known name is as similar as `cutoff`.

    Only a name in `working` is suggested, as `spelled` writes it. A misspelling of an option that is ignored
    or refused gets that option's own advice, since correcting it would not help.
    """
    options = {known: option for known, option in vllm_options().items() if known not in working}
    for known in difflib.get_close_matches(name, [*working, *options], 1, max(cutoff, _MISSPELLED)):
        if (option := options.get(known)) and option.fate != "renamed":
            return option.note if option.fate == "refused" else f"leave it out, as {option.note}"
        if option and option.note in working:
            return f"did you mean {spelled(option.note)}?"
    close = difflib.get_close_matches(name, working, 1, cutoff)
    return f"did you mean {spelled(close[0])}?" if close else None


def with_renamed(settings: Collection[str]) -> list[str]:
    """Returns the settings, and each option of vLLM that stands for one of them."""
    return [*settings, *(name for name, (setting, _) in RENAMED.items() if setting in settings)]


def merged_settings(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Returns both groups of settings. Where both have a dict, its keys are merged, and `later` wins."""
    dicts = [name for name, x in later.items() if isinstance(x, dict) and isinstance(earlier.get(name), dict)]
    return {**earlier, **later, **{name: earlier[name] | later[name] for name in dicts}}


def translate_vllm_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the hpu-mm settings that the vLLM options in `given` stand for.

    An option whose value is empty, or asks for what the engine does anyway, is dropped silently. Otherwise an
    option that has no effect here gets a warning, and an unsupported one raises `ConfigError`.
    """
    options = vllm_options()
    effective = {name: value for name, value in given.items() if not options[name].is_noop(value)}
    refusals = [
        f"{name}{'' if value is True else ' ' + brief(value)} is not supported; {options[name].note}"
        for name, value in effective.items()
        if options[name].fate == "refused"
    ]
    if refusals:
        raise ConfigError(". ".join(refusals))
    settings: dict[str, Any] = {}
    for name, value in effective.items():
        if options[name].fate == "renamed":
            settings = merged_settings(settings, RENAMED[name][1](value))
        else:
            logger.warning("%s has no effect in hpu-mm: %s", name, options[name].note)
    return settings
