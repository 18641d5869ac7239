"""Small random-weight checkpoints, laid out like the published Hugging Face ones."""

import itertools
import json
import re
import string
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]

CLIP_PIXELS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# Multipliers of 1/sqrt(fan-in), first match wins. They keep patches distinct and text attention selective.
GAINS = {
    r"lm_head": 3,
    r"vision.*(o_proj|out_proj|fc2)": 0.4,
    r"vision.*[qk]_proj": 1.5,
    r"(q|k|qkv)_proj": 2,
}
TILE_GRIDS = [[rows, columns] for rows in range(1, 5) for columns in range(1, 4 // rows + 1)]

LLAMA_SPECIALS = [
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag", "image"),
    )
]

# The published template prints today's date; a fixed one keeps results repeatable.
LLAMA_TEMPLATE = r"""
{%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{%- macro body(content) %}
    {%- if content is string %}{{ content }}
    {%- else %}{% for part in content %}{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}
    {%- endif %}
{%- endmacro %}
{%- set system = messages[0].role == 'system' %}
{%- set pictures = namespace(found=false) %}
{%- for turn in messages if turn.content is not string %}
    {%- for part in turn.content if part.type == 'image' %}{% set pictures.found = true %}{% endfor %}
{%- endfor %}
{{- bos_token }}
{%- if system or not pictures.found %}
    {{- header('system') ~ 'Cutting Knowledge Date: December 2023\n' }}
    {{- 'Today Date: ' ~ date_string | default('26 Jul 2024') ~ '\n\n' }}
    {{- (body(messages[0].content) | trim if system else '') ~ '<|eot_id|>' }}
{%- endif %}
{%- for turn in (messages[1:] if system else messages) %}
    {{- header(turn.role) ~ body(turn.content) ~ '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}
""".strip()

SMOLVLM_TEMPLATE = r"""
{{- '<|im_start|>' }}
{%- for turn in messages %}
    {{- turn.role | capitalize ~ (':' if turn.content[0].type == 'image' else ': ') }}
    {%- for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}
    {{- '<end_of_utterance>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}
""".strip()

TINY_TEXT = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}


def _write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _merges() -> Iterator[tuple[str, str]]:
    """BPE merges that spell made-up words, so that random output is readable."""
    syllables = list(itertools.product("bcdfghklmnprstvw", "aeiou"))
    yield from syllables
    words = ["".join(pair) for pair in syllables]
    yield from (("Ġ", word) for word in [*string.ascii_lowercase, *words])
    yield from itertools.product(["Ġ" + word for word in words] + words, words)


def _byte_tokenizer(size: int, specials: list[str]) -> Tokenizer:
    """A byte-level BPE of `size` tokens in all, the special ones last."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.islice(_merges(), size - len(alphabet) - len(specials)))
    pieces = alphabet + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return tokenizer


def _write_tokenizer(directory: Path, tokenizer: Tokenizer, template: str, **settings: Any) -> None:
    tokenizer.save(str(directory / "tokenizer.json"))
    settings |= {"chat_template": template, "clean_up_tokenization_spaces": False, "model_max_length": 131072}
    _write_json(directory / "tokenizer_config.json", settings)
    _write_json(directory / "chat_template.json", {"chat_template": template})


def _shapes(
    directory: Path, prefixes: dict[str, str], kind: Any = AutoModelForImageTextToText
) -> dict[str, torch.Size]:
    """Tensor shapes for the folder's config, with transformers' prefixes turned into the published ones."""
    with torch.device("meta"):
        model = kind.from_config(AutoConfig.from_pretrained(directory))
    shapes = {}
    for name, tensor in model.state_dict().items():
        prefix = next(prefix for prefix in prefixes if name.startswith(prefix))
        shapes[prefixes[prefix] + name.removeprefix(prefix)] = tensor.shape
    return shapes


def _draw(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """A function of its name, shape and seed only, scaled so that no part of the model is idle."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    uniform = torch.rand(shape, generator=generator)
    noise = (2 * uniform - 1) * 3**0.5
    if shape == (1,):  # tanh gates
        return 0.5 + 0.5 * uniform
    if name.endswith("bias"):
        return 0.1 * noise
    if name.endswith(("q_norm.weight", "k_norm.weight")):  # sharp attention, or an image would average out
        return 1.8 + 0.2 * noise
    if len(shape) == 1 and name.endswith("weight"):
        return 1 + 0.2 * noise
    if name.endswith(("embed_tokens.weight", "_GN")):
        return noise
    if "embedding" in name and "patch" not in name:
        return 0.4 * noise
    gain = next((gain for pattern, gain in GAINS.items() if re.search(pattern, name)), 1)
    return gain * noise / shape[1:].numel() ** 0.5


def _random_weights(shapes: dict[str, torch.Size], tokenizer: Tokenizer, seed: int) -> Tensors:
    weights = {name: _draw(name, shape, seed).bfloat16() for name, shape in shapes.items()}
    head = next(tensor for name, tensor in weights.items() if "lm_head" in name)
    for token_id, row in enumerate(head):
        text = tokenizer.decode([token_id])
        if not (text and text.isascii() and text.isprintable()):  # greedy decoding then yields plain text
            row *= 0.25
    return weights


def _write_weights(directory: Path, weights: Tensors) -> None:
    names, files = sorted(weights), {}
    for number, shard in enumerate((names[: len(names) // 2], names[len(names) // 2 :]), 1):
        file = f"model-{number:05}-of-00002.safetensors"
        save_file({name: weights[name] for name in shard}, directory / file, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, file)
    size = sum(tensor.nbytes for tensor in weights.values())
    _write_json(
        directory / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files}
    )


def write_mllama_configs(directory: Path, text: Json, vision: Json) -> None:
    """Write config.json and preprocessor_config.json; `text` and `vision` hold the dimensions."""
    rope = {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    text = {
        "model_type": "mllama_text_model",
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_scaling": {"rope_type": "llama3", **rope},
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        **text,
    }
    vision = {
        "model_type": "mllama_vision_model",
        "hidden_act": "gelu",
        "intermediate_size": 4 * vision["hidden_size"],
        "max_num_tiles": 4,
        "norm_eps": 1e-5,
        "num_channels": 3,
        "patch_size": 14,
        "supported_aspect_ratios": TILE_GRIDS,
        "torch_dtype": "bfloat16",
        "vision_output_dim": vision["hidden_size"] * (1 + len(vision["intermediate_layers_indices"])),
        **vision,
    }
    config = {
        "architectures": ["MllamaForConditionalGeneration"],
        "model_type": "mllama",
        "image_token_index": text["vocab_size"],
        "torch_dtype": "bfloat16",
        "text_config": text,
        "vision_config": vision,
    }
    preprocessor = {
        "image_processor_type": "MllamaImageProcessor",
        "processor_class": "MllamaProcessor",
        **dict.fromkeys(("do_convert_rgb", "do_normalize", "do_pad", "do_rescale", "do_resize"), True),
        **CLIP_PIXELS,
        "max_image_tiles": 4,
        "resample": 2,
        "rescale_factor": 1 / 255,
        "size": dict.fromkeys(("height", "width"), vision["image_size"]),
    }
    _write_json(directory / "config.json", config)
    _write_json(directory / "preprocessor_config.json", preprocessor)


def _mllama(directory: Path, seed: int, text: Json, vision: Json) -> None:
    tokenizer = _byte_tokenizer(text["vocab_size"] + 1, LLAMA_SPECIALS)  # <|image|> lands just past lm_head
    bos, eot, pad = "<|begin_of_text|>", "<|eot_id|>", "<|finetune_right_pad_id|>"
    ids = {
        "bos_token_id": tokenizer.token_to_id(bos),
        "eos_token_id": [tokenizer.token_to_id(token) for token in ("<|end_of_text|>", "<|eom_id|>", eot)],
        "pad_token_id": tokenizer.token_to_id(pad),
    }
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, ids["bos_token_id"])]
    )
    _write_tokenizer(
        directory,
        tokenizer,
        LLAMA_TEMPLATE,
        tokenizer_class="PreTrainedTokenizerFast",
        model_input_names=["input_ids", "attention_mask"],
        bos_token=bos,
        eos_token=eot,
        pad_token=pad,
    )
    write_mllama_configs(directory, text | ids, vision)
    _write_json(
        directory / "generation_config.json", ids | {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    )

    prefixes = {
        "model.language_model.": "language_model.model.",
        "model.": "",
        "lm_head.": "language_model.lm_head.",
    }
    weights = _random_weights(_shapes(directory, prefixes), tokenizer, seed)
    for name, table in weights.items():
        if (
            name.endswith("embedding.weight") and "positional" in name
        ):  # unused tile slots are zero when published
            for row, (rows, columns) in zip(table, [[0, 0], *TILE_GRIDS], strict=True):
                row.view(4, -1)[rows * columns :] = 0
    _write_weights(directory, weights)


def _idefics3(directory: Path, seed: int) -> None:
    """Tiles of 32 pixels and 4 tokens; up to 2 x 2 of them and a global view."""
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    start, end = "<|im_start|>", "<end_of_utterance>"
    tokenizer = _byte_tokenizer(
        512, [start, "<global-img>", *places, "<fake_token_around_image>", "<image>", end]
    )
    names = {"bos_token": start, "eos_token": end, "pad_token": end}
    _write_tokenizer(
        directory, tokenizer, SMOLVLM_TEMPLATE, tokenizer_class="PreTrainedTokenizerFast", **names
    )
    ids = {f"{name}_id": tokenizer.token_to_id(token) for name, token in names.items()}
    vision = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = {
        "model_type": "idefics3",
        "image_token_id": tokenizer.token_to_id("<image>"),
        "pad_token_id": ids["pad_token_id"],
        "scale_factor": 2,
        "tie_word_embeddings": False,
        "text_config": TINY_TEXT | ids,
        "vision_config": vision | {"image_size": 32, "patch_size": 8},
    }
    preprocessor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "max_image_size": {"longest_edge": 32},
        "size": {"longest_edge": 64},
    }
    _write_json(directory / "config.json", config)
    _write_json(directory / "preprocessor_config.json", preprocessor)
    _write_json(
        directory / "processor_config.json", {"image_seq_len": 4, "processor_class": "Idefics3Processor"}
    )
    _write_json(directory / "generation_config.json", ids)
    _write_weights(directory, _random_weights(_shapes(directory, {"": ""}), tokenizer, seed))


def _llama(directory: Path, seed: int) -> None:
    """With what the others lack: a tied head, biases, a head size of its own and linear rope scaling."""
    tokenizer = _byte_tokenizer(512, LLAMA_SPECIALS[:-1])
    names = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    _write_tokenizer(directory, tokenizer, LLAMA_TEMPLATE, tokenizer_class="PreTrainedTokenizerFast", **names)
    config = TINY_TEXT | {f"{name}_id": tokenizer.token_to_id(token) for name, token in names.items()}
    config |= {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 24}
    _write_json(directory / "config.json", config | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}})
    weights = _random_weights(_shapes(directory, {"": ""}, AutoModelForCausalLM), tokenizer, seed)
    weights["model.embed_tokens.weight"] = weights.pop("lm_head.weight")
    _write_weights(directory, weights)


BUILDERS: dict[str, Callable[[Path, int], None]] = {
    "mllama-tiny": partial(
        _mllama,
        text={
            "vocab_size": 512,
            "hidden_size": 128,
            "intermediate_size": 448,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "num_hidden_layers": 6,
            "cross_attention_layers": [1, 4],
        },
        vision={
            "image_size": 56,
            "hidden_size": 64,
            "attention_heads": 4,
            "num_hidden_layers": 5,
            "num_global_layers": 2,
            "intermediate_layers_indices": [1, 2, 3],
        },
    ),
    "mllama-small": partial(
        _mllama,
        text={
            "vocab_size": 8192,
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "num_hidden_layers": 10,
            "cross_attention_layers": [3, 8],
        },
        vision={
            "image_size": 224,
            "hidden_size": 320,
            "attention_heads": 4,
            "num_hidden_layers": 8,
            "num_global_layers": 2,
            "intermediate_layers_indices": [1, 3, 6],
        },
    ),
    "idefics3-tiny": _idefics3,
    "llama-tiny": _llama,
}


def build(name: str, directory: str | Path, seed: int = 0) -> Path:
    """Write the checkpoint `name` into `directory` and return that folder."""
    if name not in BUILDERS:
        raise ValueError(f"unknown checkpoint {name!r}; choose from {', '.join(BUILDERS)}")
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    BUILDERS[name](directory, seed)
    return directory
