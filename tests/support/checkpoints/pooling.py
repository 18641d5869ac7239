"""This module builds small checkpoints of Qwen's embedders and rerankers, in the published layouts.

The text embedder has the files of an older sentence-transformers, and the other three have the newer ones.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from tests.support.checkpoints.parts import Json, write_json
from tests.support.checkpoints.qwen3 import qwen3_vl, qwen_text

QUERY_PROMPT = "Instruct: Find the passage that answers the question\nQuery:"
DEFAULT_PROMPT = "Represent what the user sends."
RERANKER_PROMPT = "Find what answers the query."
YES, NO = "si", "no"  # The small vocabulary has no "yes".

_PACKAGES = {
    "Transformer": "base.modules.transformer",
    "Pooling": "sentence_transformer.modules.pooling",
    "Normalize": "sentence_transformer.modules.normalize",
    "LogitScore": "cross_encoder.modules.logit_score",
}
_PARTS = r"""
{%- macro shown(content) %}
    {%- for part in ([{'type': 'text', 'text': content}] if content is string else content) %}
        {{- part.text if part.type == 'text' else '<|vision_start|><|%s_pad|><|vision_end|>' % part.type }}
    {%- endfor %}
{%- endmacro %}
""".lstrip()
# Each template's own fallback differs from the declared prompt, so that a lost prompt shows.
VISION_EMBEDDER = (
    _PARTS
    + r"""
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nRepresent it.<|im_end|>\n' }}{% endif %}
{%- for turn in messages %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' ~ shown(turn.content) ~ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()
)
_JUDGE = r"{{- '<|im_start|>system\nSay if the document fits.<|im_end|>\n<|im_start|>user\n<Instruct>: ' }}"
VISION_RERANKER = (
    _PARTS
    + _JUDGE
    + r"""
{%- for turn in messages if turn.role == 'system' %}{{ shown(turn.content) }}{% else %}Match them.{% endfor %}
{%- for turn in messages if turn.role == 'query' %}{{ '<Query>:' ~ shown(turn.content) }}{% endfor %}
{%- for turn in messages if turn.role == 'document' %}{{ '\n<Document>:' ~ shown(turn.content) }}{% endfor %}
{{- '<|im_end|>\n' }}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".rstrip()
)
# Like the published one, this template takes only strings, and always ends in an empty thinking block.
TEXT_RERANKER = (
    _JUDGE
    + r"""
{%- for turn in messages if turn.role == 'system' %}{{ turn.content }}{% else %}Match them.{% endfor %}
{%- for turn in messages if turn.role == 'query' %}{{ '\n<Query>: ' ~ turn.content }}{% endfor %}
{%- for turn in messages if turn.role == 'document' %}{{ '\n<Document>: ' ~ turn.content }}{% endfor %}
{{- '<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n' }}
""".rstrip()
)


def edit_json(path: Path, **changes: object) -> None:
    """Sets keys of a JSON file, which is made if it is missing. A value of `...` removes its key."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.parent.mkdir(exist_ok=True)
    write_json(path, {key: value for key, value in content.items() if value is not ...})


def write_modules(directory: Path, *kinds: str, is_old: bool = False) -> None:
    """Writes a modules.json that lists the Transformer module, and then `kinds`."""
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.{'models' if is_old else _PACKAGES[kind]}.{kind}",
        }
        for index, kind in enumerate(("Transformer", *kinds))
    ]
    (directory / "modules.json").write_text(json.dumps(modules, indent=2))


def add_dense(directory: Path, *layers: tuple[int, str, bool]) -> None:
    """Puts Dense modules, each given by its width, activation and bias, before an embedder's Normalize."""
    write_modules(directory, "Pooling", *["Dense"] * len(layers), "Normalize", is_old=True)
    generator = torch.Generator().manual_seed(0)
    width = _width(directory)
    for index, (size, activation, bias) in enumerate(layers, 2):
        folder = directory / f"{index}_Dense"
        sizes = {"in_features": width, "out_features": size}
        edit_json(folder / "config.json", **sizes, bias=bias, activation_function=f"torch.nn.{activation}")
        weights = {"linear.weight": torch.randn(size, width, generator=generator) / width**0.5}
        weights |= {"linear.bias": torch.randn(size, generator=generator)} if bias else {}
        save_file(weights, folder / "model.safetensors")
        width = size


def _width(directory: Path) -> int:
    config = json.loads((directory / "config.json").read_text())
    return config.get("text_config", config)["hidden_size"]


def _network(directory: Path, seed: int, sees: bool, without_prefix: str = "") -> None:
    """Writes the generating model, with tied embeddings and all its weights in one file."""
    if sees:
        qwen3_vl(directory, seed, experts={})
        edit_json(directory / "preprocessor_config.json", image_processor_type="Qwen2VLImageProcessorFast")
        edit_json(directory / "preprocessor_config.json", processor_class="Qwen3VLProcessor")
    else:
        qwen_text(directory, seed, model_type="qwen3", head_dim=32, tie_word_embeddings=True)
    architecture = "Qwen3VLForConditionalGeneration" if sees else "Qwen3ForCausalLM"
    edit_json(directory / "config.json", architectures=[architecture])
    weights = {}
    for shard in directory.glob("model-*.safetensors"):
        weights |= {name.removeprefix(without_prefix): x.clone() for name, x in load_file(shard).items()}
        shard.unlink()
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    (directory / "model.safetensors.index.json").unlink()
    (directory / "chat_template.json").unlink()


def _append_end_token(directory: Path) -> None:
    """Makes the tokenizer append <|endoftext|>, whose hidden state is the one that an embedder pools."""
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    end = "<|endoftext|>"
    appending = processors.TemplateProcessing(
        single=f"$A {end}", pair=f"$A $B {end}", special_tokens=[(end, tokenizer.token_to_id(end))]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), appending])
    tokenizer.save(str(directory / "tokenizer.json"))


def _set_template(directory: Path, template: str) -> None:
    edit_json(directory / "tokenizer_config.json", chat_template=...)
    (directory / "chat_template.jinja").write_text(template)


def _transformer_config(directory: Path, task: str, sees: bool, **template_options: object) -> None:
    embeds = task == "feature-extraction"
    method = {"method": "forward", "method_output_name": "last_hidden_state" if embeds else "logits"}
    modalities: Json = dict.fromkeys(("text", "image", "video") if sees else ("text",), method)
    modalities["message"] = method | {"format": "structured" if sees else "flat"}
    edit_json(
        directory / "sentence_bert_config.json",
        transformer_task=task,
        modality_config=modalities,
        module_output_name="token_embeddings" if embeds else "causal_logits",
        **({"processing_kwargs": {"chat_template": template_options}, "unpad_inputs": False} if sees else {}),
    )


def embedder(directory: Path, seed: int, sees: bool) -> None:
    """Writes Qwen3-VL-Embedding, or Qwen3-Embedding, whose tensors lack the prefix `model.`."""
    _network(directory, seed, sees, without_prefix="" if sees else "model.")
    _append_end_token(directory)
    write_modules(directory, "Pooling", "Normalize", is_old=not sees)
    if sees:
        _set_template(directory, VISION_EMBEDDER)
        _transformer_config(directory, "feature-extraction", sees, add_generation_prompt=True)
        pooling = {"embedding_dimension": _width(directory), "pooling_mode": "lasttoken"}
        settings = {"prompts": {"default": DEFAULT_PROMPT}, "default_prompt_name": "default"}
        settings["model_type"] = "SentenceTransformer"
    else:
        modes = ("cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens")
        pooling = {f"pooling_mode_{mode}": False for mode in modes}
        pooling |= {"word_embedding_dimension": _width(directory), "pooling_mode_lasttoken": True}
        settings = {"prompts": {"query": QUERY_PROMPT, "document": ""}, "default_prompt_name": None}
    edit_json(directory / "1_Pooling/config.json", **pooling, include_prompt=True)
    edit_json(directory / "config_sentence_transformers.json", **settings, similarity_fn_name="cosine")


def reranker(directory: Path, seed: int, sees: bool) -> None:
    """Writes Qwen3-VL-Reranker, whose default template is for ordinary chat, or Qwen3-Reranker."""
    _network(directory, seed, sees)
    write_modules(directory, "LogitScore")
    if sees:
        _set_template(
            directory, json.loads((directory / "tokenizer_config.json").read_text())["chat_template"]
        )
        (directory / "additional_chat_templates").mkdir(exist_ok=True)
        (directory / "additional_chat_templates/reranker.jinja").write_text(VISION_RERANKER)
        _transformer_config(
            directory, "any-to-any", sees, chat_template="reranker", add_generation_prompt=True
        )
    else:
        _set_template(directory, TEXT_RERANKER)
        _transformer_config(directory, "text-generation", sees)
    yes, no = map(Tokenizer.from_file(str(directory / "tokenizer.json")).token_to_id, (YES, NO))
    edit_json(directory / "1_LogitScore/config.json", true_token_id=yes, false_token_id=no)
    edit_json(
        directory / "config_sentence_transformers.json",
        model_type="CrossEncoder",
        activation_fn="torch.nn.modules.linear.Identity",
        prompts={"query": RERANKER_PROMPT},
        default_prompt_name="query",
    )
