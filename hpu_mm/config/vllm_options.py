"""The fate of each of vLLM's options that is not a setting of ours. The table is vllm_options.yaml."""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from importlib import resources
from typing import Any, Literal, NamedTuple

import yaml

from hpu_mm.errors import ConfigError
from hpu_mm.utils.validation import brief

logger = logging.getLogger(__name__)


class VllmOption(NamedTuple):
    fate: Literal["renamed", "accepted", "refused"]
    note: str  # why it has no effect, or what to do instead
    harmless: list[Any]

    @property
    def is_switch(self) -> bool:
        return self.harmless[0] is False

    def asks_for_nothing(self, value: Any) -> bool:
        return value in (None, "", [], (), {}) or value in self.harmless


def _profile_dir(config: Any) -> dict[str, Any]:
    rest = dict(config) if isinstance(config, Mapping) else {}
    if not rest.pop("torch_profiler_dir", None) or rest not in ({}, {"profiler": "torch"}):
        raise ConfigError("profiler_config takes only the profiler torch and a torch_profiler_dir")
    return {"profile_dir": config.get("torch_profiler_dir")}


RENAMED: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "language_model_only": (
        "limit_mm_per_prompt",
        lambda _: {"limit_mm_per_prompt": dict.fromkeys(("image", "video", "audio"), 0)},
    ),
    "shutdown_timeout": ("drain_seconds", lambda seconds: {"drain_seconds": seconds}),
    "profiler_config": ("profile_dir", _profile_dir),
}


@cache
def vllm_options() -> dict[str, VllmOption]:
    text = resources.files(__package__).joinpath("vllm_options.yaml").read_text("utf-8")
    table = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    table["renamed"] = {RENAMED[name][0]: {name: value} for name, value in table["renamed"].items()}
    return {
        name: VllmOption(fate, note, values if isinstance(values, list) else [values])
        for fate, groups in table.items()
        for note, options in groups.items()
        for name, values in options.items()
    }


def translate_vllm_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses some of these options, and gives notice of others. Returns the settings that the rest mean."""
    options = vllm_options()
    asking = {name: value for name, value in given.items() if not options[name].asks_for_nothing(value)}
    refusals = [
        f"{name}{'' if value is True else ' ' + brief(value)} is not supported; {options[name].note}"
        for name, value in asking.items()
        if options[name].fate == "refused"
    ]
    if refusals:
        raise ConfigError(". ".join(refusals))
    settings: dict[str, Any] = {}
    for name, value in asking.items():
        if options[name].fate == "renamed":
            settings |= RENAMED[name][1](value)
        else:
            logger.warning("%s has no effect in hpu-mm: %s", name, options[name].note)
    return settings
