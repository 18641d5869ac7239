"""This module builds a small Gemma 3.

Like the published config, its config omits the RoPE bases and `tie_word_embeddings`.
"""

from pathlib import Path

from tokenizers import processors
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import templates
from tests.support.checkpoints.parts import (
    byte_tokenizer,
    random_weights,
    tensor_shapes,
    write_json,
    write_tokenizer,
    write_weights,
)

MARKERS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
TEXT = {
    "model_type": "gemma3_text",
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "num_hidden_layers": 3,
    "sliding_window": 19,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


def gemma(directory: Path, seed: int, sees: bool) -> None:
    names = {"bos_token": "<bos>", "eos_token": "<end_of_turn>", "pad_token": "<pad>"}
    joins = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("ĊĊ", "ĊĊ")]
    tokenizer = byte_tokenizer(512, [*names.values(), "<start_of_turn>", *MARKERS.values()], joins=joins)
    ids = {f"{name}_id": tokenizer.token_to_id(token) for name, token in names.items()}
    tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", ids["bos_token_id"])]
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "extra_special_tokens": MARKERS,
        **names,
        **MARKERS,
    }
    write_tokenizer(directory, tokenizer, templates.GEMMA, **settings)
    write_json(directory / "generation_config.json", ids)
    if sees:
        vision = {
            "hidden_size": 48,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_hidden_layers": 2,
        }
        vision |= {
            "model_type": "siglip_vision_model",
            "image_size": 48,
            "patch_size": 8,
            "vision_use_head": False,
        }
        config = {f"{name}_index": tokenizer.token_to_id(token) for name, token in MARKERS.items()}
        config |= {
            "model_type": "gemma3",
            "mm_tokens_per_image": 9,
            "text_config": TEXT | ids,
            "vision_config": vision,
        }
        pixels = {"image_processor_type": "Gemma3ImageProcessor", "do_pan_and_scan": None, "resample": 2}
        write_json(directory / "config.json", config)
        write_json(directory / "preprocessor_config.json", pixels | {"size": {"height": 48, "width": 48}})
        write_json(
            directory / "processor_config.json", {"image_seq_length": 9, "processor_class": "Gemma3Processor"}
        )
        prefixes = {"model.language_model.": "language_model.model."}
        prefixes |= dict.fromkeys(
            ("model.vision_tower.vision_model.", "model.vision_tower."), "vision_tower.vision_model."
        )
        shapes = tensor_shapes(directory, prefixes | {"model.": "", "": ""})
    else:
        write_json(directory / "config.json", TEXT | ids | {"final_logit_softcapping": 20.0})
        shapes = tensor_shapes(directory, {"": ""}, AutoModelForCausalLM)
    weights = random_weights(shapes, tokenizer, seed)
    weights[next(name for name in weights if "embed_tokens" in name)] = weights.pop("lm_head.weight") / 12
    for name, tensor in weights.items():
        # Gemma stores its norm weights minus 1.
        if name.endswith("norm.weight") and "vision_tower" not in name:
            tensor.mul_(12 if name.endswith("model.norm.weight") else 1).sub_(1)
    write_weights(directory, weights)
