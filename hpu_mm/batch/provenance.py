"""Records what made a batch's answers, so that a rerun can tell whether a stored row is still valid."""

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
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.validation import brief, options_of

if TYPE_CHECKING:
    from hpu_mm.inputs.processor import Processor

# These settings change an answer. Other settings only change how it is computed, or are covered by a hash.
_SETTINGS = (
    *("quantization", "kv_cache_dtype", "fast_softmax", "hf_overrides", "default_chat_template_kwargs"),
    *("override_generation_config", "reasoning_parser", "mm_processor_kwargs", "media_io_kwargs"),
    *("max_video_frames", "truncation", "seed"),
)
_HASH_DIGITS = 16


class Provenance:
    """Provenance describes this run's model, adapter and settings, for the `made_by` key of each row."""

    def __init__(self, processor: "Processor") -> None:
        config = processor.config
        defaults = options_of(EngineConfig)
        settings = {
            name: value for name in _SETTINGS if (value := getattr(config, name)) != defaults[name].default
        }
        settings = {"dtype": config.card_dtype} | {
            name: value for name, value in settings.items() if value != {}
        }
        if config.chat_template:
            settings["chat_template"] = _hash(map(str.encode, processor.tokenizer.chat_templates))
        if config.generation_config != "auto":
            # Only fields that differ from their defaults count, so a new sampling parameter changes no hash.
            plain = vars(SamplingParams())
            changed = {name: x for name, x in vars(processor.default_params).items() if x != plain[name]}
            settings["generation_config"] = _hash([repr(sorted(changed.items())).encode()])
        merged = processor.resolved.merged_adapter
        self._made_by = {
            "model": config.model,
            "model_hash": _model_hash(processor),
            "adapter": merged and merged.name,
            "adapter_hash": merged
            and _hash([merged.weights_file.read_bytes(), *settings_files(merged.repository)]),
            "settings": json.loads(json.dumps(settings, default=repr)),
        }

    def made_by(self, name: str, adapter: Adapter | None) -> Json:
        """Returns a row's `made_by` record. If the row used a LoRA adapter, `name` is that adapter's name."""
        if adapter is None:
            return self._made_by
        templates, end_ids, preprocessing = adapter.conventions
        described = [self._made_by["adapter_hash"], templates, sorted(end_ids), sorted(preprocessing.items())]
        return self._made_by | {
            "adapter": name,
            "adapter_hash": _hash([adapter.key, repr(described).encode()]),
        }


def difference(stored: Mapping[str, Any], ours: Json) -> str | None:
    """Describes how a stored `made_by` differs from this run's, or returns None if it does not.

    A model or an adapter that has only moved to another path counts as the same.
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
    """Compares this run's model by name with that of a row from the first releases (it has no `made_by`).

    Returns the words that name the stored model in an error, or None if the two are the same.
    """
    theirs, ours = (Path(os.path.realpath(os.path.expanduser(value))) for value in (stored, name))  # noqa: PTH111
    # The stored path may be missing because the model has moved, or the run had another working directory.
    has_moved = ours.exists() and not theirs.exists()
    is_same = theirs.name == ours.name if has_moved else theirs == ours
    return None if is_same else f"the model {stored}"


def _model_hash(processor: "Processor") -> str:
    """Hashes the model's settings files and a sample of each tensor, which is quick even for 90B."""
    if processor.config.load_format != "dummy":
        processor.resolved.tensor_files()  # This call refuses a damaged file by name.
    is_random = processor.config.load_format == "dummy"
    weights = (
        tensor_samples(path, True) for path in ([] if is_random else processor.checkpoint.weight_files())
    )
    repositories = dict.fromkeys((processor.checkpoint, processor.tokenizer_files))
    return _hash(chain(*weights, *map(settings_files, repositories)))


def _hash(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_HASH_DIGITS]
