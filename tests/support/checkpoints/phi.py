from pathlib import Path

from tokenizers import processors

from hpu_mm.qa.references.phi3_v import assemble
from tests.support.checkpoints import templates
from tests.support.checkpoints.parts import (
    CLIP_PIXELS,
    random_weights,
    sentencepiece_tokenizer,
    write_json,
    write_tokenizer,
    write_weights,
)


def phi3v(directory: Path, seed: int) -> None:
    roles = [f"<|{name}|>" for name in ("endoftext", "assistant", "system", "end", "user", "image")]
    tokenizer = sentencepiece_tokenizer(504, ["<unk>", "<s>", "</s>", *roles])
    bos, eos, pad, end = (
        tokenizer.token_to_id(token) for token in ("<s>", "</s>", "<|endoftext|>", "<|end|>")
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    write_tokenizer(
        directory,
        tokenizer,
        templates.PHI,
        tokenizer_class="PreTrainedTokenizerFast",
        bos_token="<s>",
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        unk_token="<unk>",
    )
    ids = {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": pad}
    config = {
        "architectures": ["Phi3VForCausalLM"],
        "model_type": "phi3_v",
        **ids,
        "embd_layer": {
            "embedding_cls": "image",
            "hd_transform_order": "sub_glb",
            "projection_cls": "mlp",
            "use_hd_transform": True,
            "with_learnable_separator": True,
        },
        "hidden_act": "silu",
        "hidden_size": 128,
        "img_processor": {"image_dim_out": 64, "name": "clip_vision_model", "num_img_tokens": 144},
        "intermediate_size": 384,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_hidden_layers": 4,
        "num_key_value_heads": 8,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_scaling": {
            "type": "su",
            "short_factor": [1.1, 1.3, 2.0, 3.5, 5.0, 6.5, 8.0, 9.0],
            "long_factor": [1.2, 2.5, 12.0, 32.0, 55.0, 62.0, 64.0, 65.0],
        },
        "rope_theta": 10000.0,
        "sliding_window": 262144,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "vocab_size": 512,
        # Published configs lack this key: their tower is always CLIP ViT-L/14.
        "vision_config": {
            "hidden_size": 64,
            "intermediate_size": 256,
            "num_attention_heads": 4,
            "num_hidden_layers": 3,
        },
    }
    preprocessor = {
        "image_processor_type": "Phi3VImageProcessor",
        "processor_class": "Phi3VProcessor",
        **CLIP_PIXELS,
        "do_convert_rgb": True,
        "num_crops": 4,
        "num_img_tokens": 144,
    }
    write_json(directory / "config.json", config)
    write_json(directory / "preprocessor_config.json", preprocessor)
    write_json(directory / "generation_config.json", ids | {"eos_token_id": [pad, end]})
    shapes = {name: tensor.shape for name, tensor in assemble(config).state_dict().items()}
    write_weights(directory, random_weights(shapes, tokenizer, seed))
