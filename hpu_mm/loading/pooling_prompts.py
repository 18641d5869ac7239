"""This module reads the prompts, chat template and preprocessing that an embedder or a reranker declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, StrictBool, StrictStr

from hpu_mm.errors import ModelError
from hpu_mm.loading.checkpoint import MODULES, Repository
from hpu_mm.utils import files
from hpu_mm.utils.validation import Number, PositiveInteger, brief, validate

_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER = "sentence_bert_config.json"
_Prompts = Annotated[dict[StrictStr, StrictStr | None], Field(description="an object of texts")]
_Groups = Annotated[dict[StrictStr, dict[str, Any]], Field(description="an object of objects")]
_Size = Annotated[dict[StrictStr, PositiveInteger], Field(description="an object of positive integers")]
# These keys of `processing_kwargs` shape a batch's tensors or cut its texts, which the engine does itself.
_BATCHING = {"padding", "padding_side", "pad_to_multiple_of", "truncation", "max_length", "restore_suffix"}
_BATCHING |= {"return_tensors", "logits_to_keep"}
# These settings of the Transformer module change its results, and none is supported.
_REFUSED = ("do_lower_case", "query_expansion", "tokenizer_name_or_path", "config_args", "config_kwargs")

# `processing_kwargs` may hold these settings for each kind of media.
_MEDIA_SETTINGS: dict[str, dict[str, Any]] = {
    "image": {"size": _Size, "min_pixels": PositiveInteger, "max_pixels": PositiveInteger},
    "video": {
        "size": _Size,
        "fps": Annotated[Number, Field(gt=0)],
        **dict.fromkeys(("num_frames", "min_frames", "max_frames"), PositiveInteger),
    },
}


@dataclass(frozen=True)
class PromptFormat:
    """A prompt format says how a pooling model's input becomes its prompt.

    The defaults are for a checkpoint that declares nothing: text stays bare, and a chat is ready to answer.
    """

    prompts: Mapping[str, str] = field(default_factory=dict)  # These are instructions, by name.
    default_prompt: str = ""
    # A model that wraps text gets it as a user's turn, after the prompt as a system turn. Any other model
    # gets the prompt and the text joined directly.
    wraps_text: bool = False
    takes_chats: bool = True  # This is False if the model was not trained with its tokenizer's chat template.
    template: str | None = None  # This replaces the tokenizer's default chat template.
    template_options: Mapping[str, Any] = field(default_factory=lambda: {"add_generation_prompt": True})
    add_special_tokens: bool | None = None  # None leaves it to the habit of the model's processor.
    max_seq_length: int | None = None


def read_prompt_format(source: Repository, is_reranker: bool, takes_media: bool) -> PromptFormat:
    """Returns the format that sentence-transformers would use for the checkpoint, or raises `ModelError`."""
    if not source.has(MODULES):
        template = _template_file(source, "reranker") if is_reranker else None
        return PromptFormat(wraps_text=is_reranker, template=template)
    settings = source.read_json(_SETTINGS)
    transformer = source.read_json(_TRANSFORMER)
    stored = validate(f"prompts in {_SETTINGS}", settings.get("prompts") or {}, _Prompts, ModelError)
    prompts = {name: text or "" for name, text in stored.items()}
    if (default := settings.get("default_prompt_name")) not in (None, *prompts):
        raise ModelError(
            f"{_SETTINGS} has no prompt for its default_prompt_name {brief(default)}; restore the file"
        )
    modalities, groups = (
        validate(f"{key} in {_TRANSFORMER}", transformer.get(key) or {}, _Groups, ModelError)
        for key in ("modality_config", "processing_kwargs")
    )
    _require_supported(source, transformer, modalities, is_reranker)
    options, text, common = (
        {key: value for key, value in groups.get(name, {}).items() if key not in _BATCHING}
        for name in ("chat_template", "text", "common")
    )
    text |= common
    adds = validate("add_special_tokens", text.pop("add_special_tokens", None), StrictBool | None, ModelError)
    if text:
        raise ModelError(f"{source.name} has {next(iter(text))} in processing_kwargs, which is not supported")
    wraps_text = "message" in modalities or is_reranker
    # Files without a `modality_config` describe only plain text, so they are silent on pairs and on media.
    # Those get the format that they have without modules.json.
    is_silent = not modalities and (is_reranker or takes_media)
    template = _named_template(source, options.pop("chat_template", None))
    if is_silent and is_reranker:
        template = template or _template_file(source, "reranker")
    return PromptFormat(
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        wraps_text=wraps_text,
        takes_chats=wraps_text or is_silent,
        template=template,
        template_options={"add_generation_prompt": is_silent} | options,
        add_special_tokens=adds,
        max_seq_length=_max_seq_length(source, transformer, groups),
    )


def _require_supported(
    source: Repository, transformer: Mapping[str, Any], modalities: Mapping[str, Any], is_reranker: bool
) -> None:
    """Raises for a setting of the Transformer module that would give other results than the engine's."""
    for key in _REFUSED:
        if transformer.get(key):
            raise ModelError(f"{source.name} has {key} in {_TRANSFORMER}, which is not supported")
    for key in ("processor_kwargs", "tokenizer_args"):
        if names := set(transformer.get(key) or ()) - {"padding_side", "trust_remote_code"}:
            raise ModelError(
                f"{source.name} has {min(names)} in {key}; move it into the processor's own config"
            )
    tasks = ("text-generation", "any-to-any") if is_reranker else ("feature-extraction",)
    if (task := transformer.get("transformer_task", tasks[0])) not in tasks:
        raise ModelError(f"{source.name} has the transformer_task {brief(task)}, which is not supported")
    plain = ["forward", "logits" if is_reranker else "last_hidden_state"]
    for entry in modalities.values():
        if (read := [entry.get("method"), entry.get("method_output_name")]) != plain:
            raise ModelError(
                f"{source.name} takes {read[1]} from {read[0]}, and only {plain[1]} is supported"
            )


def with_declared_preprocessing(source: Repository, kind: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an image or video processor's `stored` settings, under those that `processing_kwargs` has."""
    groups = source.read_json(_TRANSFORMER).get("processing_kwargs") if source.has(MODULES) else None
    declared = validate(f"processing_kwargs in {_TRANSFORMER}", groups or {}, _Groups, ModelError).get(
        kind, {}
    )
    for name, value in declared.items():
        if name not in _MEDIA_SETTINGS[kind]:
            raise ModelError(f"{source.name} has {name} in processing_kwargs, which is not supported")
        validate(f"{name} in {_TRANSFORMER}", value, _MEDIA_SETTINGS[kind][name], ModelError)
    # `size` is another spelling of the two limits on pixels, so it replaces those too.
    replaced = ("min_pixels", "max_pixels") if "size" in declared else ()
    return {name: value for name, value in stored.items() if name not in replaced} | declared


def _max_seq_length(
    source: Repository, transformer: Mapping[str, Any], groups: Mapping[str, Any]
) -> int | None:
    """Returns the length at which sentence-transformers cuts a prompt. Newer releases tell the tokenizer."""
    length = (
        groups.get("text", {}).get("max_length")
        or transformer.get("max_seq_length")
        or source.read_json("tokenizer_config.json").get("model_max_length")
    )
    length = int(length) if isinstance(length, float) else length  # "No limit" may be saved as 1e30.
    return validate(f"max_seq_length in {_TRANSFORMER}", length, PositiveInteger | None, ModelError)


def _named_template(source: Repository, name: Any) -> str | None:
    """Returns the chat template that `processing_kwargs` names or holds, or None for the default one."""
    if name in (None, "default"):
        return None
    if "{{" in str(name) or "{%" in str(name):
        return str(name)
    stored = source.read_json("tokenizer_config.json").get("chat_template")
    if isinstance(stored, list):
        stored = {entry.get("name"): entry.get("template") for entry in stored}
    template = _template_file(source, str(name)) or (isinstance(stored, dict) and stored.get(name))
    if not template:
        raise ModelError(f"{source.name} lacks additional_chat_templates/{name}.jinja; restore the file")
    return str(template)


def _template_file(source: Repository, name: str) -> str | None:
    path = None if "/" in name else source.fetch(f"additional_chat_templates/{name}.jinja")
    return files.read_text(path, "chat template") if path else None
