from pathlib import Path

from transformers import AutoModelForSpeechSeq2Seq

from tests.support.checkpoints.parts import (
    byte_tokenizer,
    random_weights,
    tensor_shapes,
    write_json,
    write_tokenizer,
    write_weights,
)

NAMES = (
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "fr",
    "translate",
    "transcribe",
    "startofprev",
    "notimestamps",
)


def whisper(directory: Path, seed: int) -> None:
    """Builds a Whisper with windows of 2 s, which have 100 positions and 101 timestamps."""
    tokenizer = byte_tokenizer(412, [f"<|{name}|>" for name in NAMES])
    token = {name: tokenizer.token_to_id(f"<|{name}|>") for name in NAMES}
    end = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    write_tokenizer(directory, tokenizer, "", tokenizer_class="PreTrainedTokenizerFast", **end)
    ids = {f"{name}_id": token["endoftext"] for name in end} | {
        "decoder_start_token_id": token["startoftranscript"]
    }
    ids |= {
        "suppress_tokens": [*range(0, 400, 3), *range(404, 411)],
        "begin_suppress_tokens": [*range(1, 404, 3)],
    }
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 131}
    config = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config |= {"model_type": "whisper", "vocab_size": 513, "d_model": 64, "num_mel_bins": 16}
    write_json(
        directory / "config.json", config | ids | {"max_source_positions": 100, "max_target_positions": 256}
    )
    generation = {
        "is_multilingual": True,
        "lang_to_id": {f"<|{code}|>": token[code] for code in ("en", "de", "fr")},
        "task_to_id": {task: token[task] for task in ("translate", "transcribe")},
        "no_timestamps_token_id": token["notimestamps"],
        "max_initial_timestamp_index": 20,
    }
    write_json(directory / "generation_config.json", ids | generation)
    extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 16, "chunk_length": 2}
    write_json(directory / "preprocessor_config.json", extractor)
    shapes = tensor_shapes(directory, {"proj_out": "lm_head", "": ""}, AutoModelForSpeechSeq2Seq)
    weights = random_weights(shapes, tokenizer, seed)
    weights["model.decoder.embed_tokens.weight"] = weights.pop("lm_head.weight")
    write_weights(directory, weights)
