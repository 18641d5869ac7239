"""This module builds small checkpoints of Llama, and of the families that are built on it."""

from pathlib import Path

from tokenizers import processors
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import templates
from tests.support.checkpoints.parts import (
    CLIP_PIXELS,
    Json,
    byte_tokenizer,
    random_weights,
    tensor_shapes,
    write_json,
    write_tokenizer,
    write_weights,
)

TILE_GRIDS = [[rows, columns] for rows in range(1, 5) for columns in range(1, 4 // rows + 1)]

LLAMA_SPECIALS = [
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag", "image"),
    )
]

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


def write_mllama_configs(directory: Path, text: Json, vision: Json) -> None:
    """Writes config.json and preprocessor_config.json. `text` and `vision` hold the dimensions."""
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
    write_json(directory / "config.json", config)
    write_json(directory / "preprocessor_config.json", preprocessor)


def mllama(directory: Path, seed: int, text: Json, vision: Json) -> None:
    # The id of <|image|> lands just past the LM head's last row.
    tokenizer = byte_tokenizer(text["vocab_size"] + 1, LLAMA_SPECIALS)
    bos, eot, pad = "<|begin_of_text|>", "<|eot_id|>", "<|finetune_right_pad_id|>"
    ids = {
        "bos_token_id": tokenizer.token_to_id(bos),
        "eos_token_id": [tokenizer.token_to_id(token) for token in ("<|end_of_text|>", "<|eom_id|>", eot)],
        "pad_token_id": tokenizer.token_to_id(pad),
    }
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, ids["bos_token_id"])]
    )
    write_tokenizer(
        directory,
        tokenizer,
        templates.LLAMA,
        tokenizer_class="PreTrainedTokenizerFast",
        model_input_names=["input_ids", "attention_mask"],
        bos_token=bos,
        eos_token=eot,
        pad_token=pad,
    )
    write_mllama_configs(directory, text | ids, vision)
    write_json(
        directory / "generation_config.json", ids | {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    )

    prefixes = {
        "model.language_model.": "language_model.model.",
        "model.": "",
        "lm_head.": "language_model.lm_head.",
    }
    weights = random_weights(tensor_shapes(directory, prefixes), tokenizer, seed)
    for name, table in weights.items():
        if (
            name.endswith("embedding.weight") and "positional" in name
        ):  # The published weights have zeros for unused tiles.
            for row, (rows, columns) in zip(table, [[0, 0], *TILE_GRIDS], strict=True):
                row.view(4, -1)[rows * columns :] = 0
    write_weights(directory, weights)


def idefics3(directory: Path, seed: int, model_type: str = "idefics3") -> None:
    """Builds an Idefics3 with tiles of 32 pixels and 4 tokens, and up to 2 x 2 tiles plus a global view."""
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    start, end = "<|im_start|>", "<end_of_utterance>"
    tokenizer = byte_tokenizer(
        512,
        [start, "<global-img>", *places, "<fake_token_around_image>", "<image>", end],
        joins=[("Ċ", "Ċ"), ("Ġ", "Y")] if model_type == "smolvlm" else [],
    )
    names = {"bos_token": start, "eos_token": end, "pad_token": end}
    write_tokenizer(
        directory, tokenizer, templates.SMOLVLM, tokenizer_class="PreTrainedTokenizerFast", **names
    )
    ids = {f"{name}_id": tokenizer.token_to_id(token) for name, token in names.items()}
    vision = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = {
        "model_type": model_type,
        "image_token_id": tokenizer.token_to_id("<image>"),
        "pad_token_id": ids["pad_token_id"],
        "scale_factor": 2,
        "tie_word_embeddings": False,
        "text_config": TINY_TEXT | ids,
        "vision_config": vision | {"image_size": 32, "patch_size": 8},
    }
    family = "SmolVLM" if model_type == "smolvlm" else "Idefics3"
    preprocessor = {
        "image_processor_type": f"{family}ImageProcessor",
        "processor_class": f"{family}Processor",
        "max_image_size": {"longest_edge": 32},
        "size": {"longest_edge": 64},
    }
    if model_type == "smolvlm":
        preprocessor["video_sampling"] = {"fps": 1, "max_frames": 6, "video_size": {"longest_edge": 32}}
    write_json(directory / "config.json", config)
    write_json(directory / "preprocessor_config.json", preprocessor)
    write_json(
        directory / "processor_config.json", {"image_seq_len": 4, "processor_class": f"{family}Processor"}
    )
    write_json(directory / "generation_config.json", ids)
    write_weights(directory, random_weights(tensor_shapes(directory, {"": ""}), tokenizer, seed))


def llama(directory: Path, seed: int, **changes: int) -> None:
    """Builds a Llama with what the others lack: a tied head, biases, a `head_dim` and linear RoPE scaling."""
    tokenizer = byte_tokenizer(512, LLAMA_SPECIALS[:-1])
    names = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    write_tokenizer(directory, tokenizer, templates.LLAMA, tokenizer_class="PreTrainedTokenizerFast", **names)
    config = TINY_TEXT | {f"{name}_id": tokenizer.token_to_id(token) for name, token in names.items()}
    config |= {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 24,
        **changes,
    }
    write_json(directory / "config.json", config | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}})
    weights = random_weights(tensor_shapes(directory, {"": ""}, AutoModelForCausalLM), tokenizer, seed)
    weights["model.embed_tokens.weight"] = weights.pop("lm_head.weight")
    write_weights(directory, weights)


def mistral(directory: Path, seed: int) -> None:
    marks = [
        "INST",
        "/INST",
        "TOOL_CALLS",
        "AVAILABLE_TOOLS",
        "/AVAILABLE_TOOLS",
        "TOOL_RESULTS",
        "/TOOL_RESULTS",
    ]
    tokenizer = byte_tokenizer(512, ["<s>", "</s>", *(f"[{mark}]" for mark in marks)])
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    write_tokenizer(
        directory, tokenizer, templates.MISTRAL, tokenizer_class="PreTrainedTokenizerFast", **names
    )
    config = TINY_TEXT | {f"{name}_id": tokenizer.token_to_id(token) for name, token in names.items()}
    write_json(directory / "config.json", config | {"model_type": "mistral", "sliding_window": 21})
    write_weights(
        directory, random_weights(tensor_shapes(directory, {"": ""}, AutoModelForCausalLM), tokenizer, seed)
    )
