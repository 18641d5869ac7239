"""Reads what a trainer saves beside an adapter's tensors: its chat template, end tokens and preprocessing."""

from collections.abc import Mapping, Sequence
from typing import Any

from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError, ModelError
from hpu_mm.loading.checkpoint import Repository
from hpu_mm.loading.configs import read_preprocessor, read_video_preprocessor
from hpu_mm.loading.tokenizer import Tokenizer, stored_templates
from hpu_mm.request import Conventions
from hpu_mm.utils.validation import brief, is_integer

_PREPROCESSING = ("size", "min_pixels", "max_pixels", "do_image_splitting", "num_crops", "max_image_tiles")
_SAMPLING = ("fps", "min_frames", "max_frames")
_SIZING = {"size", "min_pixels", "max_pixels"}
_FILLED_IN = {*_SIZING, *_SAMPLING}  # saving writes the class's defaults for these, where the base has none
_PIXEL_VALUES = ("image_mean", "image_std", "do_normalize", "do_rescale", "rescale_factor")


def read_conventions(
    adapter: Repository, base: Repository, tokenizer: Tokenizer, config: EngineConfig
) -> Conventions:
    """Reads those of an adapter for a slot. A template or a setting that the engine was given wins."""
    templates = () if tokenizer.is_template_given else tuple(stored_templates(adapter))
    for token in tokenizer.foreign_tokens(adapter):
        if any(token in template for template in templates):
            raise ModelError(
                f"the adapter {adapter.name} adds the token {brief(token)} in its tokenizer.json, "
                "which no slot holds; give it as merge_lora instead"
            )
    return Conventions(templates, end_ids(adapter, tokenizer), changed_preprocessing(adapter, base, config))


def end_ids(adapter: Repository, tokenizer: Tokenizer) -> frozenset[int]:
    """Returns the tokens at which the adapter's tokenizer and generation config end an answer."""
    stored = adapter.read_json("generation_config.json").get("eos_token_id")
    ids: set[Any] = set(filter(is_integer, stored if isinstance(stored, list) else [stored]))
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = adapter.read_json(name).get("eos_token")
        if isinstance(text := token.get("content") if isinstance(token, dict) else token, str):
            if len(encoded := tokenizer.encode(text)) != 1:
                raise ModelError(
                    f"the adapter {adapter.name} ends its answers with {brief(text)}, which the tokenizer "
                    "lacks; save its tokenizer.json with it, and give it as merge_lora"
                )
            ids.update(encoded)
    return frozenset(ids)


def changed_preprocessing(adapter: Repository, base: Repository, config: EngineConfig) -> dict[str, Any]:
    """Returns the `mm_processor_kwargs` in which the adapter's saved processor differs from its base's."""
    given = set(config.mm_processor_kwargs or ())
    given |= _SIZING if given & _SIZING else set()
    changed: dict[str, Any] = {}
    for read, names in ((read_preprocessor, _PREPROCESSING), (read_video_preprocessor, _SAMPLING)):
        try:
            stored = [read(own) for own in (adapter, base)]
        except ModelError:  # either has no processor
            continue
        _require_same_pixels(adapter, *stored)
        trained, usual = (_preprocessing(own, names) for own in stored)
        own_names = trained.keys() - given - (_FILLED_IN - usual.keys())
        changed |= {name: trained[name] for name in own_names if trained[name] != usual.get(name)}
    return changed


def _require_same_pixels(adapter: Repository, trained: Mapping[str, Any], usual: Mapping[str, Any]) -> None:
    for name in _PIXEL_VALUES:
        ours, theirs = usual.get(name), trained.get(name)
        if None not in (ours, theirs) and ours != theirs:
            raise ConfigError(
                f"the processor of the adapter {adapter.name} has {name} {brief(theirs)}, and the model's "
                f"has {brief(ours)}; set the same in the model's folder, or remove the adapter's processor"
            )


def _preprocessing(stored: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Releases of transformers save Qwen's limits either as `size` or under their own names."""
    settings = {name: stored[name] for name in names if stored.get(name) is not None}
    size = settings.get("size")
    if "max_pixels" in settings or (
        isinstance(size, dict) and {"shortest_edge", "longest_edge"} <= size.keys()
    ):
        size = settings.pop("size", {})
        edges = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        return {name: pixels for name, pixels in edges.items() if pixels} | settings
    return settings
