"""This package builds small checkpoints with random weights, laid out like the published ones."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.models import open_family
from tests.support.checkpoints.gemma import gemma
from tests.support.checkpoints.gemma4 import gemma4
from tests.support.checkpoints.gemma4_text import gemma4_text
from tests.support.checkpoints.llamas import idefics3, llama, mistral, mllama
from tests.support.checkpoints.phi import phi3v
from tests.support.checkpoints.pooling import embedder, reranker
from tests.support.checkpoints.qwen import qwen
from tests.support.checkpoints.qwen3 import EXPERTS, qwen3_vl, qwen_text
from tests.support.checkpoints.qwen3_5 import qwen3_5
from tests.support.checkpoints.whisper import whisper

BUILDERS: dict[str, Callable[[Path, int], None]] = {
    "mllama-tiny": partial(
        mllama,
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
        mllama,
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
    "idefics3-tiny": idefics3,
    "llama-tiny": llama,
    "llama-one-kv-head": partial(llama, num_key_value_heads=1),
    "llama-wide-heads": partial(llama, head_dim=32),
    "qwen2.5-vl-tiny": qwen,
    "phi3v-tiny": phi3v,
    "whisper-tiny": whisper,
    "gemma3-tiny": partial(gemma, sees=True),
    "gemma3-text-tiny": partial(gemma, sees=False),
    "gemma4-tiny": partial(gemma4, size="e"),
    "gemma4-dense-tiny": partial(gemma4, size="dense"),
    "gemma4-moe-tiny": partial(gemma4, size="experts"),
    "gemma4-unified-tiny": partial(gemma4, size="unified"),
    "gemma4-text-tiny": partial(gemma4_text, size="e"),
    "gemma4-text-dense-tiny": partial(gemma4_text, size="dense"),
    "gemma4-text-moe-tiny": partial(gemma4_text, size="experts"),
    "mistral-tiny": mistral,
    "qwen2-tiny": partial(qwen_text, model_type="qwen2", use_sliding_window=True, sliding_window=30),
    "qwen3-tiny": partial(qwen_text, model_type="qwen3", head_dim=32, tie_word_embeddings=True),
    "qwen3-moe-tiny": partial(qwen_text, model_type="qwen3_moe", head_dim=32, **EXPERTS),
    "qwen3-vl-tiny": partial(qwen3_vl, experts={}),
    "qwen3-vl-moe-tiny": partial(qwen3_vl, experts=EXPERTS),
    "qwen2-vl-tiny": partial(qwen, model_type="qwen2_vl"),
    "qwen3.5-tiny": partial(qwen3_5, layers="dddaddda", experts=False, sees=True),
    "qwen3.5-moe-tiny": partial(qwen3_5, layers="dada", experts=True, sees=True),
    "qwen3.5-text-tiny": partial(qwen3_5, layers="ddad", experts=False, sees=False),
    "qwen3.5-moe-text-tiny": partial(qwen3_5, layers="dda", experts=True, sees=False),
    "smolvlm2-tiny": partial(idefics3, model_type="smolvlm"),
    "qwen3-embedding-tiny": partial(embedder, sees=False),
    "qwen3-reranker-tiny": partial(reranker, sees=False),
    "qwen3-vl-embedding-tiny": partial(embedder, sees=True),
    "qwen3-vl-reranker-tiny": partial(reranker, sees=True),
}

# This maps each model type to its small checkpoint. A family without one fails the conformance suite.
TINY = {
    "gemma3": "gemma3-tiny",
    "gemma3_text": "gemma3-text-tiny",
    "gemma4": "gemma4-tiny",
    "gemma4_text": "gemma4-text-tiny",
    "gemma4_unified": "gemma4-unified-tiny",
    "mistral": "mistral-tiny",
    "qwen2": "qwen2-tiny",
    "qwen3": "qwen3-tiny",
    "qwen3_5": "qwen3.5-tiny",
    "qwen3_5_moe": "qwen3.5-moe-tiny",
    "qwen3_5_moe_text": "qwen3.5-moe-text-tiny",
    "qwen3_5_text": "qwen3.5-text-tiny",
    "qwen3_moe": "qwen3-moe-tiny",
    "qwen3_vl": "qwen3-vl-tiny",
    "qwen3_vl_moe": "qwen3-vl-moe-tiny",
    "smolvlm": "smolvlm2-tiny",
    "idefics3": "idefics3-tiny",
    "llama": "llama-tiny",
    "mllama": "mllama-tiny",
    "phi3_v": "phi3v-tiny",
    "qwen2_vl": "qwen2-vl-tiny",
    "qwen2_5_vl": "qwen2.5-vl-tiny",
    "whisper": "whisper-tiny",
}

# These further checkpoints have kinds of layer that the one of their model type lacks. They get the
# conformance suite too.
OTHER_SIZES = ["gemma4-dense-tiny", "gemma4-moe-tiny", "gemma4-text-dense-tiny", "gemma4-text-moe-tiny"]

# These models mostly run another family's code, so their costly tests wait for `scripts/test --all`.
VARIANTS = {"gemma3-text-tiny", "mistral-tiny", "qwen2-tiny", "qwen3-tiny", "qwen3-moe-tiny", "qwen3-vl-tiny"}
VARIANTS |= {*OTHER_SIZES, "smolvlm2-tiny", "qwen2-vl-tiny"}
VARIANTS |= {"gemma4-unified-tiny"}
VARIANTS |= {"qwen3.5-tiny", "qwen3.5-text-tiny", "qwen3.5-moe-text-tiny"}
COSTLY = [pytest.param(name, marks=[pytest.mark.slow] * (name in VARIANTS)) for name in TINY.values()]

# Each function gives the spliced tokens and the tiles of the largest item, for a `max_model_len`.
LARGEST = {
    "gemma3-tiny": lambda length: (9, 1),
    "smolvlm2-tiny": lambda length: (20, 5),
    "idefics3-tiny": lambda length: (20, 5),
    "mllama-tiny": lambda length: (0, 4),
    "phi3v-tiny": lambda length: (781, 5),
    "qwen2.5-vl-tiny": lambda length: (min(256, length - 1), -(-min(256, length - 1) // 16)),
    "whisper-tiny": lambda length: (0, 1),
}
LARGEST |= dict.fromkeys(
    ("qwen2-vl-tiny", "qwen3-vl-tiny", "qwen3-vl-moe-tiny", "qwen3.5-tiny", "qwen3.5-moe-tiny"),
    LARGEST["qwen2.5-vl-tiny"],
)
LARGEST |= dict.fromkeys(
    ("gemma4-tiny", "gemma4-dense-tiny", "gemma4-moe-tiny", "gemma4-unified-tiny"),
    lambda length: (1120, 16) if length > 1120 else (70, 1),
)

OUTSIDE: list[str] = []  # This lists the checkpoints of families from other packages.


def add_outside(folder: str) -> None:
    """Registers a checkpoint of another package's family, under a name that says which media it takes."""
    inputs = open_family(Checkpoint(folder), {}).inputs
    name = f"outside-{next((kind for kind in ('video', 'image') if kind in inputs), 'text')}"
    source = Path(folder).resolve()
    BUILDERS[name] = lambda directory, _: shutil.copytree(source, directory, dirs_exist_ok=True)
    OUTSIDE.append(name)


def build(name: str, directory: str | Path, seed: int = 0) -> Path:
    """Writes the checkpoint `name` into `directory`, and returns that folder."""
    if name not in BUILDERS:
        raise ValueError(f"unknown checkpoint {name!r}; choose from {', '.join(BUILDERS)}")
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    BUILDERS[name](directory, seed)
    return directory
