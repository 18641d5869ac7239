"""This module holds what the small checkpoints share: tokenizers, random weights and the file layout."""

import itertools
import json
import re
import string
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]

CLIP_PIXELS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# A tensor's random values are scaled by 1/sqrt(fan-in) times the first factor here that matches its name. The
# factors keep patches distinct and text attention selective.
GAINS = {
    r"lm_head|mlp\.gate\.": 3,
    r"vision.*(o_proj|out_proj|fc2)": 0.4,
    r"vision.*[qk]_proj": 1.5,
    r"(q|k|qkv)_proj": 2,
}


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _merges() -> Iterator[tuple[str, str]]:
    """Makes BPE merges that spell made-up words, so that random output is readable."""
    syllables = list(itertools.product("bcdfghklmnprstvw", "aeiou"))
    yield from syllables
    words = ["".join(pair) for pair in syllables]
    yield from (("Ġ", word) for word in [*string.ascii_lowercase, *words])
    pairs = list(itertools.product(["Ġ" + word for word in words] + words, words))
    yield from pairs
    yield from itertools.product(map("".join, pairs), words)  # Only a vocabulary of true size gets this far.


def byte_tokenizer(size: int, specials: list[str], added=(), joins=()) -> Tokenizer:
    """Returns a byte-level BPE tokenizer of `size` tokens, the special ones last. `joins` adds merges."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [*itertools.islice(_merges(), size - len(alphabet) - len([*specials, *added, *joins])), *joins]
    pieces = alphabet + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(added))
    tokenizer.add_special_tokens(specials)
    return tokenizer


def sentencepiece_tokenizer(size: int, specials: list[str]) -> Tokenizer:
    """Returns a tokenizer like Llama 2's, which starts every text with a space and falls back to bytes."""
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", *string.ascii_lowercase]
    merges = itertools.islice(_merges(), size - len(alphabet) - len(specials))
    merges = [(first.replace("Ġ", "▁"), second) for first, second in merges]
    pieces = alphabet + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(specials)
    return tokenizer


def write_tokenizer(directory: Path, tokenizer: Tokenizer, template: str, **settings: Any) -> None:
    tokenizer.save(str(directory / "tokenizer.json"))
    settings |= {"chat_template": template, "clean_up_tokenization_spaces": False, "model_max_length": 131072}
    write_json(directory / "tokenizer_config.json", settings)
    write_json(directory / "chat_template.json", {"chat_template": template})


def tensor_shapes(
    directory: Path, prefixes: dict[str, str], kind: Any = AutoModelForImageTextToText
) -> dict[str, torch.Size]:
    """Returns the tensor shapes for the folder's config, with the published prefixes in their names."""
    with torch.device("meta"):
        model = kind.from_config(AutoConfig.from_pretrained(directory))
    found = {}
    for name, tensor in model.state_dict().items():
        prefix = next(prefix for prefix in prefixes if name.startswith(prefix))
        found[prefixes[prefix] + name.removeprefix(prefix)] = tensor.shape
    return found


def _draw(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """Returns a random tensor that depends only on its name, its shape and the seed.

    It is scaled so that every part of the model affects the output.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    uniform = torch.rand(shape, generator=generator)
    noise = (2 * uniform - 1) * 3**0.5
    if shape == (1,):  # These are tanh gates.
        return 0.5 + 0.5 * uniform
    if name.endswith("bias"):
        return 0.1 * noise
    # Attention must be sharp, or an image's tokens would average out.
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return 1.8 + 0.2 * noise
    if len(shape) == 1 and name.endswith("weight"):
        return 1 + 0.2 * noise
    if name.endswith(("embed_tokens.weight", "_GN")):
        return noise
    if "embedding" in name and "patch" not in name:
        return 0.4 * noise
    if len(shape) == 3 and "experts" in name:
        return noise / shape[2] ** 0.5
    gain = next((gain for pattern, gain in GAINS.items() if re.search(pattern, name)), 1)
    return gain * noise / shape[1:].numel() ** 0.5


def random_weights(shapes: dict[str, torch.Size], tokenizer: Tokenizer, seed: int) -> Tensors:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # torch draws each tensor in one thread.
        drawn = pool.map(lambda name: _draw(name, shapes[name], seed).bfloat16(), shapes)
        weights = dict(zip(shapes, drawn, strict=True))
    head = next(tensor for name, tensor in weights.items() if "lm_head" in name)
    for token_id, row in enumerate(head):
        text = tokenizer.decode([token_id])
        # Scaling down the tokens that are not printable ASCII makes greedy decoding yield plain text.
        if not (text and text.isascii() and text.isprintable()):
            row *= 0.25
    return weights


def write_weights(directory: Path, weights: Tensors) -> None:
    names, files = sorted(weights), {}
    for number, shard in enumerate((names[: len(names) // 2], names[len(names) // 2 :]), 1):
        file = f"model-{number:05}-of-00002.safetensors"
        save_file({name: weights[name] for name in shard}, directory / file, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, file)
    size = sum(tensor.nbytes for tensor in weights.values())
    write_json(
        directory / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files}
    )
