"""Reads what a trainer saves beside an adapter's tensors: its chat template, end tokens and preprocessing."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hpu_mm.config import EngineConfig
from hpu_mm.errors import ModelError
from hpu_mm.hf.checkpoint import Repository
from hpu_mm.hf.configs import read_preprocessor
from hpu_mm.hf.tokenizer import Tokenizer, stored_templates
from hpu_mm.request import Conventions
from hpu_mm.utils.validation import brief, is_integer

_PREPROCESSING = ("size", "min_pixels", "max_pixels", "do_image_splitting", "num_crops", "max_image_tiles")
_SIZING = {"size", "min_pixels", "max_pixels"}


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
    with suppress(ModelError):  # either has no processor
        trained, usual = (_preprocessing(read_preprocessor(own)) for own in (adapter, base))
        names = trained.keys() - given - (_SIZING - usual.keys())  # saving fills in the class's default sizes
        return {name: trained[name] for name in names if trained[name] != usual.get(name)}
    return {}


def _preprocessing(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Releases of transformers save Qwen's limits either as `size` or under their own names."""
    settings = {name: stored[name] for name in _PREPROCESSING if stored.get(name) is not None}
    size = settings.get("size")
    if "max_pixels" in settings or (
        isinstance(size, dict) and {"shortest_edge", "longest_edge"} <= size.keys()
    ):
        size = settings.pop("size", {})
        edges = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        return {name: pixels for name, pixels in edges.items() if pixels} | settings
    return settings
