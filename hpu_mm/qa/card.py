"""This module reads a QA card: a YAML file with a model, the engine's limits, a workload and thresholds.

The model cards of Intel's own vision tests are read too.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import Field

from hpu_mm.config import EngineConfig
from hpu_mm.config.speculative import notices_of_ignored_keys
from hpu_mm.config.vllm_options import advice_for_unknown, vllm_options
from hpu_mm.errors import ConfigError
from hpu_mm.inputs.answer_options import read_schema
from hpu_mm.lora.request import LoRARequest, lora_module
from hpu_mm.qa.labels.dataset import Dataset
from hpu_mm.utils import files
from hpu_mm.utils.settings_files import Value
from hpu_mm.utils.stored_files import require_known_format
from hpu_mm.utils.validation import NonNegativeInteger, Number, PositiveInteger, brief, options_of

FORMAT = 1  # This is the newest version of the card format that can be read.
CHECKS = ("parity", "fp8", "images", "invariance", "shapes", "memory", "leaks", "accuracy", "speed")

_SETTINGS = options_of(EngineConfig)
# A card may set these vLLM options, which are ignored with a notice.
_WITHOUT_EFFECT = [name for name, option in vllm_options().items() if option.fate == "accepted"]
_NEVER_SUGGESTED = {*_WITHOUT_EFFECT, "data_parallel_size"}  # The checks run on one engine.
_TOP_LEVEL_KEYS = ("format", "model", "golden", "checks", "engine", "workload", "thresholds", "lora_modules")
# The keys after `dataset` describe the job that it measures, and are named after the flags of `generate`.
_DATASET_KEYS = ("dataset", "input", "prompt", "system", "json_schema", "max_tokens")
_INTEL_KEYS = ("model_name", "num_prompts", "limit_mm_per_prompt_image")
_INTEL_DEFAULTS = {
    "dtype": "bfloat16",
    "max_model_len": 4096,
    "max_num_seqs": 128,
    "limit_mm_per_prompt": {"image": 1},
}
_Threshold = Annotated[Number, Field(ge=0)]


@dataclass(frozen=True)
class Workload:
    """A workload sets how many prompts the checks run, the tokens of each answer, and the prompts' seed."""

    prompts: PositiveInteger = 6
    max_tokens: PositiveInteger = 16
    seed: NonNegativeInteger = 0


@dataclass(frozen=True)
class Thresholds:
    """Thresholds are a QA card's limits for passing, and each one is optional.

    The two logprob errors default to multiples of the reference's measured noise.
    """

    max_logprob_error: _Threshold | None = None
    mean_logprob_error: _Threshold | None = None
    mean_fp8_shift: _Threshold | None = None
    accuracy: Annotated[Number, Field(ge=0, le=1, description="a share from 0 to 1")] | None = None
    tokens_per_second: _Threshold | None = None
    first_token_seconds: _Threshold | None = None


@dataclass(frozen=True)
class QaCard:
    """A QA card says which engine to start, which checks to run on it, and what counts as passing."""

    config: EngineConfig
    golden: Path  # This is the base model's golden file, which need not exist yet.
    checks: tuple[str, ...]
    workload: Workload = Workload()
    thresholds: Thresholds = Thresholds()
    notices: list[str] = field(default_factory=list)
    # This is true if the user listed the checks, and false if they follow from the settings.
    lists_checks: bool = False
    adapters: tuple[LoRARequest, ...] = ()  # Each adapter is checked in a LoRA slot, after the base model.
    dataset: Dataset | None = None  # With one, `accuracy` runs on its labels and not on drawn pictures.

    def golden_of(self, adapter: LoRARequest | None) -> Path:
        """Returns the path of an adapter's golden file, or of the base model's for None.

        An adapter's file lies beside the base model's, with the adapter's name in front.
        """
        if adapter is None:
            return self.golden
        return self.golden.with_name(f"{quote(adapter.lora_name, safe='')}.{self.golden.name}")


def read_card(path: str | Path, overrides: Mapping[str, Any]) -> QaCard:
    """Reads and validates the QA card at `path`, and raises `ConfigError` for a mistake in it.

    `overrides` are engine settings, and perhaps `lora_modules`, that win over the card's.
    """
    overrides = dict(overrides)
    modules = overrides.pop("lora_modules", None)
    document = Value.parse(files.read_text(path, "card"), f"card {path}")
    content = document.entries("a card")
    folder = Path(path).expanduser().parent
    if version := content.get("format"):
        require_known_format("the card", version.integer("format", 1), FORMAT, version.error)
    _require_known(content, [*_TOP_LEVEL_KEYS, *_DATASET_KEYS, *_INTEL_KEYS, *_SETTINGS, *_WITHOUT_EFFECT])
    engine = _section(content, "engine", [*_SETTINGS, *_WITHOUT_EFFECT])
    if twice := sorted(engine.keys() & content.keys()):
        raise engine[twice[0]].error(f"{twice[0]} appears twice; keep one")
    given = content | engine
    settings = {
        name: _setting(name, value) for name, value in given.items() if name in _SETTINGS.keys() - overrides
    }
    if "limit_mm_per_prompt_image" in content:
        settings["limit_mm_per_prompt"] = {
            "image": content["limit_mm_per_prompt_image"].integer("the image limit")
        }
    if "model_name" in content:
        settings = {**_INTEL_DEFAULTS, **settings}
    if len(names := [content[key] for key in ("model", "model_name") if key in content]) != 1:
        raise document.error("the card needs exactly one model: a hub id or a folder")
    settings["model"] = names[0].text("model").strip()
    for name in ("model", "bucket_plan", "merge_lora", "tokenizer", "chat_template"):
        if settings.get(name):
            settings[name] = _beside(folder, settings[name])
    speculation = settings.get("speculative_config") or {}
    if (drafter := speculation.get("model")) and isinstance(drafter, str):
        speculation["model"] = _beside(folder, drafter)
    adapters = list(map(lora_module, modules or ()))
    if modules is None and "lora_modules" in content:
        listed = (
            lora_module(item.as_argument("lora_modules"))
            for item in content["lora_modules"].items("lora_modules")
        )
        adapters = [replace(module, lora_path=_beside(folder, module.lora_path)) for module in listed]
    if adapters:
        settings["enable_lora"] = True
    try:
        config = EngineConfig(**{**settings, **overrides})
    except ConfigError as error:
        raise ConfigError(f"card {path}: {error}") from None

    golden = content["golden"].text("golden") if "golden" in content else f"{Path(path).stem}.golden.json"
    notices = [f"{name} means nothing here, and is ignored" for name in given if name in _WITHOUT_EFFECT]
    notices += notices_of_ignored_keys(config.speculative_config)
    thresholds = Thresholds(**_options(content, "thresholds", Thresholds))
    checks = _checks(content, thresholds)
    if "dataset" in content and "workload" in content and checks == ("accuracy",):
        notices.append("workload does not apply to a dataset, whose answers the key max_tokens limits")
    return QaCard(
        config,
        folder / golden,
        checks,
        _workload(content),
        thresholds,
        notices,
        "checks" in content,
        tuple(adapters),
        _dataset(content, folder),
    )


def _beside(folder: Path, path: str) -> str:
    """Returns `path` resolved against the card's folder if it exists there, and unchanged otherwise."""
    return str(folder / path) if os.path.exists(folder / path) else path  # noqa: PTH110 - it never raises


def _require_known(entries: Mapping[str, Value], known: Collection[str]) -> None:
    """Raises for the first key that is not in `known`, and suggests a similar key if there is one."""
    for name, value in entries.items():
        if name not in known:
            advice = advice_for_unknown(name, set(known) - _NEVER_SUGGESTED)
            raise value.error(f"unknown key {brief(name)}; {advice or 'remove the key'}")


def _section(content: Mapping[str, Value], name: str, known: Collection[str]) -> dict[str, Value]:
    """Returns the entries of a section of the card, and raises for an unknown key among them."""
    # An empty threshold is a mistake, and must not switch its check off.
    entries = content[name].entries(name, keep_null=name == "thresholds") if name in content else {}
    _require_known(entries, known)
    return entries


def _setting(name: str, value: Value) -> Any:
    if name in ("dtype", "device"):
        return value.text(name).strip().lower()
    return value.checked(name, _SETTINGS[name].type)


def _options(content: Mapping[str, Value], section: str, settings: type) -> dict[str, Any]:
    """Returns a section's values, each validated by the same-named field of the dataclass `settings`."""
    options = options_of(settings)
    entries = _section(content, section, options)
    return {name: value.checked(name, options[name].type) for name, value in entries.items()}


def _workload(content: Mapping[str, Value]) -> Workload:
    given = _options(content, "workload", Workload)
    # Intel's cards repeat one prompt, and default to one. A workload needs at least two to mix anything.
    if "num_prompts" in content:
        given.setdefault("prompts", max(content["num_prompts"].integer("num_prompts", 1), 2))
    return Workload(**given)


def _dataset(content: Mapping[str, Value], folder: Path) -> Dataset | None:
    """Returns the card's dataset, if it has one. The label file is not opened yet."""
    given = {name: content[name] for name in _DATASET_KEYS if name in content}
    if "dataset" not in given:
        for name in given:
            raise given[name].error(
                f"{name} applies only to a dataset; add the key dataset, or remove {name}"
            )
        return None

    def text(name: str) -> str | None:
        return given[name].text(name) if name in given else None

    def beside(name: str) -> Path:
        return folder / os.path.expanduser(given[name].text(name).strip().replace("\\", "/"))  # noqa: PTH111

    schema = None
    if value := given.get("json_schema"):
        inline = value.as_argument("json_schema")
        try:
            schema = read_schema(
                inline if inline.lstrip()[:1] == "{" else str(beside("json_schema")), "json_schema"
            )
        except ConfigError as error:
            raise value.error(str(error)) from None
    max_tokens = given["max_tokens"].integer("max_tokens", 1) if "max_tokens" in given else None
    inputs = beside("input") if "input" in given else None
    return Dataset(beside("dataset"), text("prompt"), text("system"), schema, max_tokens, inputs)


def _checks(content: Mapping[str, Value], thresholds: Thresholds) -> tuple[str, ...]:
    """Returns the checks that the card lists, in their usual order, or else the default ones.

    By default every check runs, except that accuracy, speed and fp8 each need a threshold in the card. A
    card with a dataset runs accuracy, and another check only if it has that check's threshold or golden file.
    """
    if "checks" not in content:
        speed = (thresholds.tokens_per_second, thresholds.first_token_seconds) != (None, None)
        wanted = {
            "accuracy": thresholds.accuracy is not None,
            "speed": speed,
            "fp8": thresholds.mean_fp8_shift is not None,
        }
        if has_dataset := "dataset" in content:
            limits = thresholds.max_logprob_error, thresholds.mean_logprob_error
            wanted |= {"accuracy": True, "parity": "golden" in content or limits != (None, None)}
        return tuple(name for name in CHECKS if wanted.get(name, not has_dataset))
    listed = {item.text("a check").strip().lower(): item for item in content["checks"].items("checks")}
    _require_known(listed, CHECKS)
    if not listed:
        raise content["checks"].error("checks is empty; leave it out to run them all")
    return tuple(name for name in CHECKS if name in listed)
