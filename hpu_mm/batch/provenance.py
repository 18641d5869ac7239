"""Describes what makes a batch's answers, so that a rerun can tell whether a stored row is still its own."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpu_mm.config import EngineConfig
from hpu_mm.loading.fingerprint import settings_files, tensor_samples
from hpu_mm.request import Adapter
from hpu_mm.server.bodies import Json
from hpu_mm.utils.validation import brief, options_of

if TYPE_CHECKING:
    from hpu_mm.engine.frontend import Frontend

# These change an answer. Other settings only change how it is computed, or are covered by a hash.
_SETTINGS = (
    *("quantization", "kv_cache_dtype", "fast_softmax", "hf_overrides", "default_chat_template_kwargs"),
    *("override_generation_config", "reasoning_parser", "mm_processor_kwargs", "media_io_kwargs"),
    *("max_video_frames", "seed"),
)
_HASH_DIGITS = 16


class Maker:
    def __init__(self, frontend: "Frontend") -> None:
        config = frontend.config
        defaults = options_of(EngineConfig)
        settings = {
            name: value for name in _SETTINGS if (value := getattr(config, name)) != defaults[name].default
        }
        settings = {"dtype": config.card_dtype} | {name: own for name, own in settings.items() if own != {}}
        if config.chat_template:
            settings["chat_template"] = _hash(map(str.encode, frontend.tokenizer.chat_templates))
        if config.generation_config != "auto":
            settings["generation_config"] = _hash([repr(frontend.default_params).encode()])
        merged = frontend.resolved.merged_adapter
        self._made_by = {
            "model": config.model,
            "model_hash": _model_hash(frontend),
            "adapter": merged and merged.name,
            "adapter_hash": merged
            and _hash([merged.weights_file.read_bytes(), *settings_files(merged.repository)]),
            "settings": json.loads(json.dumps(settings, default=repr)),
        }

    def made_by(self, name: str, adapter: Adapter | None) -> Json:
        """Returns a row's record of its maker.

        `name` is that of the adapter in a slot, if the row has one.
        """
        if adapter is None:
            return self._made_by
        templates, end_ids, preprocessing = adapter.conventions
        described = [self._made_by["adapter_hash"], templates, sorted(end_ids), sorted(preprocessing.items())]
        return self._made_by | {
            "adapter": name,
            "adapter_hash": _hash([adapter.key, repr(described).encode()]),
        }


def difference(stored: Mapping[str, Any], ours: Json) -> str | None:
    """Says in what a stored row's maker differs from ours.

    A model or an adapter that has only moved is the same.
    """
    if stored.get("model_hash") != ours["model_hash"]:
        return f"another model, or other files of {stored.get('model')}"
    if stored.get("adapter_hash") != ours["adapter_hash"]:
        return f"the adapter {stored['adapter']} as it was then" if stored.get("adapter") else "no adapter"
    theirs = stored.get("settings") or {}
    for name in sorted({*theirs, *ours["settings"]}):
        if theirs.get(name) != ours["settings"].get(name):
            return f"{name} {brief(theirs[name])}" if name in theirs else f"the default {name}"
    return None


def difference_by_name(stored: str, name: str) -> str | None:
    """Says how the maker of a first release's row differs from ours. Such a row only names its model."""
    theirs, ours = (Path(os.path.realpath(os.path.expanduser(own))) for own in (stored, name))  # noqa: PTH111
    has_moved = ours.exists() and not theirs.exists()  # or it was named from another working directory
    is_same = theirs.name == ours.name if has_moved else theirs == ours
    return None if is_same else f"the model {stored}"


def _model_hash(frontend: "Frontend") -> str:
    if frontend.config.load_format != "dummy":
        frontend.resolved.tensor_files()  # it refuses a damaged file by name
    is_random = frontend.config.load_format == "dummy"
    weights = (
        tensor_samples(path, True) for path in ([] if is_random else frontend.checkpoint.weight_files())
    )
    repositories = dict.fromkeys((frontend.checkpoint, frontend.tokenizer_files))
    return _hash(chain(*weights, *map(settings_files, repositories)))


def _hash(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_HASH_DIGITS]
