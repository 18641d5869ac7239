"""This module reads how an embedder or a reranker says that it must be run.

Such a checkpoint's config.json often names the generating class, so the declaration is in the files of
sentence-transformers. modules.json lists the modules that follow the network, and each module has a folder
with its own config. Whatever would change a result and is not supported is refused by name.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, StrictBool, StrictStr

from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError, ModelError
from hpu_mm.loading.checkpoint import MODULES, Checkpoint, Repository
from hpu_mm.loading.pooling_prompts import PromptFormat, read_prompt_format, with_declared_preprocessing
from hpu_mm.loading.tokenizer import load_tokenizer
from hpu_mm.utils.validation import Integer, PositiveInteger, brief, validate

logger = logging.getLogger(__name__)

# A Dense module may name these classes of `torch.nn` as its activation.
DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_SUPPORTED = "Transformer, followed by Pooling, any Dense and Normalize, or by LogitScore"
# Older releases of sentence-transformers saved a boolean for each pooling mode.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_RERANKER_OVERRIDE = 'hf_overrides {"classifier_from_token": ["no", "yes"]}'
_TokenId = Annotated[Integer, Field(ge=0)]
_Sizes = Annotated[list[PositiveInteger], Field(description="a list of positive integers")]
_Labels = Annotated[
    list[StrictStr], Field(min_length=1, max_length=2, description='one or two tokens, such as ["no", "yes"]')
]


@dataclass(frozen=True)
class Dense:
    """A Dense module is a linear layer and an activation, which project the pooled hidden state."""

    in_features: int
    out_features: int
    has_bias: bool
    activation: str  # This is one of `DENSE_ACTIVATIONS`.
    weights: Path  # This safetensors file holds `linear.weight`, and perhaps `linear.bias`.


@dataclass(frozen=True)
class Pooling:
    """A `Pooling` says how the last token's hidden state, after the final norm, becomes a vector or a score.

    An embedder applies its Dense modules. A reranker takes the logit of `true_token_id`, less that of any
    `false_token_id`.
    """

    task: Literal["embed", "score"]
    width: int  # A whole vector has this many values, and a score has 1.
    # This is the default of `PoolingParams.use_activation`: unit length for a vector, a sigmoid for a score.
    use_activation: bool
    dense: tuple[Dense, ...] = ()
    true_token_id: int | None = None
    false_token_id: int | None = None
    truncate_dim: int | None = None  # This is the default of `PoolingParams.dimensions`.
    matryoshka_dimensions: tuple[int, ...] = ()  # If the config lists sizes, a vector is cut only to those.
    format: PromptFormat = field(default_factory=PromptFormat)


class _Module(NamedTuple):
    kind: str
    folder: str


def read_pooling(
    checkpoint: Checkpoint, config: EngineConfig, adapter: Repository | None, takes_media: bool
) -> Pooling | None:
    """Returns how the model pools, or None if it generates.

    `adapter` is the LoRA adapter to merge, whose own declaration wins. Raises `ModelError` for a declaration
    that is damaged or not supported.
    """
    if config.runner == "generate":
        return None
    stored = checkpoint.read_json("config.json")
    source = adapter if adapter and adapter.has(MODULES) else checkpoint
    if stored.get("classifier_from_token") is not None:
        pooling = _from_labels(checkpoint, stored)
    elif any(str(name).endswith("Classification") for name in stored.get("architectures") or ()):
        raise ModelError(
            f"{checkpoint.name} is a {stored['architectures'][0]}, and a classification head is not "
            f"supported; use a reranker that scores by tokens, by its {MODULES} or by {_RERANKER_OVERRIDE}"
        )
    elif source.has(MODULES):
        pooling = _from_modules(source, stored)
    elif config.runner == "pooling":
        pooling = _undeclared(checkpoint, stored)
    else:
        return None
    _require_own_network(checkpoint.name, stored)
    for kind in ("image", "video"):
        if with_declared_preprocessing(source, kind, {}) != with_declared_preprocessing(checkpoint, kind, {}):
            raise ModelError(
                f"{source.name} declares other {kind} sizes than its base model; merge the two, and load that"
            )
    sizes = _field("config.json", stored, "matryoshka_dimensions", _Sizes | None)
    form = read_prompt_format(source, is_reranker=pooling.task == "score", takes_media=takes_media)
    return replace(pooling, matryoshka_dimensions=tuple(sizes or ()), format=form)


def _require_own_network(name: str, stored: Mapping[str, Any]) -> None:
    """Raises if config.json changes the family's causal network, as many embedders do."""
    text = {**stored, **(stored.get("text_config") or {})}
    if text.get("is_causal") is False or text.get("use_bidirectional_attention") in (True, "all"):
        raise ModelError(f"{name} has bidirectional attention, and hpu-mm pools only causal models")
    if own_class := (stored.get("auto_map") or {}).get("AutoModel"):
        raise ModelError(
            f"{name} runs its own code, {own_class}, which hpu-mm never does. If that code equals "
            'transformers\' own, give hf_overrides {"auto_map": null}'
        )


def _from_modules(source: Repository, stored: Mapping[str, Any]) -> Pooling:
    """Returns the pooling that modules.json declares."""
    modules = _listed_modules(source)
    kinds = [module.kind for module in modules]
    settings = source.read_json("config_sentence_transformers.json")
    if modules and modules[0].kind == "Transformer" and modules[0].folder != ".":
        raise ModelError(
            f"{source.name} keeps its network in {modules[0].folder}; move that folder's files up one level, "
            f'and set its "path" in {MODULES} to ""'
        )
    if kinds == ["Transformer", "LogitScore"]:
        return _reranker(source, modules[1], settings, stored)
    dense = [module for module in modules if module.kind == "Dense"]
    normalizes = "Normalize" in kinds
    if kinds != ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalizes]:
        unknown = [x for x in kinds if x not in ("Transformer", "Pooling", "Dense", "Normalize")]
        cause = f"the module {unknown[0]}" if unknown else f"the modules {', '.join(kinds) or 'none'}"
        raise ModelError(f"{source.name} declares {cause}, and hpu-mm runs only {_SUPPORTED}")
    _require_last_token(source, modules[1])
    width = _text_setting(stored, "hidden_size")
    layers = []
    for module in dense:
        layers.append(_dense(source, module, width))
        width = layers[-1].out_features
    cut = _field("config_sentence_transformers.json", settings, "truncate_dim", PositiveInteger | None)
    return Pooling("embed", width, normalizes, tuple(layers), truncate_dim=cut and min(cut, width))


def _listed_modules(source: Repository) -> list[_Module]:
    """Returns the entries of modules.json, each named by its class, since the classes' packages have moved.

    A class of another package keeps its full name, because it is the checkpoint's own code.
    """
    path = source.folder / MODULES
    try:
        listed = [(entry["type"], PurePosixPath(entry["path"])) for entry in json.loads(path.read_bytes())]
        modules = [
            _Module(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, str(at))
            for kind, at in listed
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f'{path} must list each module\'s "type" and "path"; restore the file') from error
    if any(at.is_absolute() or ".." in at.parts for _, at in listed):
        raise ModelError(f"{path} names a folder outside the checkpoint; restore the file")
    return modules


def _module_config(source: Repository, module: _Module) -> tuple[str, dict[str, Any]]:
    """Returns the name and the content of a module's config file, which is downloaded if necessary."""
    name = f"{module.folder}/config.json"
    if not source.fetch(name):
        raise ModelError(
            f"{source.name} lacks {name}, which its {module.kind} module needs; restore the file"
        )
    return name, source.read_json(name)


def _require_last_token(source: Repository, module: _Module) -> None:
    """Raises unless the Pooling module takes the last token, which `include_prompt` then cannot change."""
    _, config = _module_config(source, module)
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if config.get(flag)]
    given = config.get("pooling_mode") or flagged or "mean"
    modes = list(map(str, given if isinstance(given, list) else [given]))
    if modes != ["lasttoken"]:
        raise ModelError(
            f"{source.name} declares {' and '.join(modes)} pooling, and hpu-mm has only lasttoken pooling; "
            "use an embedder such as Qwen3-Embedding, or run this one with sentence-transformers"
        )


def _dense(source: Repository, module: _Module, width: int) -> Dense:
    """Returns a Dense module that takes `width` values. Its weights are downloaded if necessary."""
    name, config = _module_config(source, module)
    plain: dict[str, Any] = {"use_residual": False}
    plain |= dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
    for key, value in plain.items():
        if config.get(key) not in (None, value):
            raise ModelError(
                f"{name} has {key} {brief(config[key])}, and hpu-mm runs only a plain Dense module"
            )
    if (given := _field(name, config, "in_features", PositiveInteger)) != width:
        raise ModelError(
            f"{name} has in_features {given}, but the module gets {width} values; restore the file"
        )
    activation = _torch_class(name, config.get("activation_function", "torch.nn.Tanh"), DENSE_ACTIVATIONS)
    if not (weights := source.fetch(f"{module.folder}/model.safetensors")):
        raise ModelError(
            f"{source.name} lacks {module.folder}/model.safetensors; only safetensors files load"
        )
    has_bias = _field(name, {"bias": True} | config, "bias", StrictBool)
    return Dense(width, _field(name, config, "out_features", PositiveInteger), has_bias, activation, weights)


def _reranker(
    source: Repository, module: _Module, settings: Mapping[str, Any], stored: Mapping[str, Any]
) -> Pooling:
    """Returns the pooling of a LogitScore module, with the activation that a `CrossEncoder` would apply."""
    name, config = _module_config(source, module)
    true_id = _field(name, config, "true_token_id", _TokenId)
    false_id = _field(name, config, "false_token_id", _TokenId | None)
    if max(true_id, false_id or 0) >= (size := _text_setting(stored, "vocab_size")):
        raise ModelError(f"{name} names a token outside the model's {size} tokens; restore the file")
    # Older releases of sentence-transformers kept the activation in config.json.
    activation = (
        settings.get("activation_fn")
        or (stored.get("sentence_transformers") or {}).get("activation_fn")
        or stored.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    is_sigmoid = _torch_class(source.name, activation, ("Identity", "Sigmoid")) == "Sigmoid"
    return Pooling("score", 1, is_sigmoid, true_token_id=true_id, false_token_id=false_id)


def _from_labels(checkpoint: Checkpoint, stored: Mapping[str, Any]) -> Pooling:
    """Returns the reranker that vLLM's `classifier_from_token` describes, whose score has a sigmoid."""
    labels = validate("classifier_from_token", stored["classifier_from_token"], _Labels, ConfigError)
    vocabulary = load_tokenizer(checkpoint.folder).get_vocab()
    if unknown := [label for label in labels if label not in vocabulary]:
        raise ConfigError(
            f"classifier_from_token has {brief(unknown[0])}, which is not a token of this model"
        )
    *false_ids, true_id = (vocabulary[label] for label in labels)
    return Pooling("score", 1, True, true_token_id=true_id, false_token_id=next(iter(false_ids), None))


def _undeclared(checkpoint: Checkpoint, stored: Mapping[str, Any]) -> Pooling:
    """Returns an embedder's usual pooling, for a checkpoint that declares none.

    Nothing in such a checkpoint's files tells a reranker from an embedder, so its name has to.
    """
    as_reranker = f"use a revision that has {MODULES}, or give {_RERANKER_OVERRIDE} and its chat_template"
    if "rerank" in Path(checkpoint.name).name.lower():
        raise ConfigError(f"{checkpoint.name} does not declare how it scores; {as_reranker}")
    logger.warning(
        "%s has no %s, so it runs as an embedder, with its last token's state at unit length. "
        "If it is a reranker, %s",
        *(checkpoint.name, MODULES, as_reranker),
    )
    return Pooling("embed", _text_setting(stored, "hidden_size"), True)


def _torch_class(owner: str, path: Any, supported: tuple[str, ...]) -> str:
    """Returns the name of the activation class at a dotted path in torch, or raises if unsupported."""
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in supported:
        raise ModelError(f"{owner} has the activation {path}; the supported ones are {', '.join(supported)}")
    return name


def _text_setting(stored: Mapping[str, Any], key: str) -> int:
    """Returns a size of the language model from the content of config.json."""
    return _field("config.json", {**stored, **(stored.get("text_config") or {})}, key, PositiveInteger)


def _field(file: str, content: Mapping[str, Any], key: str, annotation: Any) -> Any:
    return validate(f"{key} in {file}", content.get(key), annotation, ModelError)
