"""This module picks the bytes that are hashed to identify a model by content, wherever it is stored."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path

from hpu_mm.loading.checkpoint import MODULES, SETTINGS_FILES, Repository

_SAMPLED_BYTES = 4096
# These files of sentence-transformers determine an embedder's vectors or a reranker's scores.
_POOLING_FILES = (
    *(MODULES, "config_sentence_transformers.json", "sentence_bert_config.json"),
    *("[0-9]*_*/config.json", "[0-9]*_Dense/model.safetensors", "additional_chat_templates/*.jinja"),
)


def tensor_samples(path: Path, also_middle: bool = False) -> Iterator[bytes]:
    """Yields, for each tensor in a safetensors file, its name joined to its first 4 KiB of data.

    With `also_middle`, a second sample comes from each tensor's middle. A sample is enough to identify the
    weights because training changes it, and reading them all would take minutes.
    """
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        for name, entry in sorted(json.loads(file.read(length)).items()):
            start, end = entry.get("data_offsets", (0, 0))
            for offset in (start, (start + end) // 2) if also_middle else (start,):
                file.seek(8 + length + offset)
                yield name.encode() + file.read(min(end - offset, _SAMPLED_BYTES))


def settings_files(repository: Repository) -> Iterator[bytes]:
    """Yields the name and the content of each config, tokenizer and template file."""
    patterns = SETTINGS_FILES + _POOLING_FILES * repository.has(MODULES)
    for path in sorted({path for pattern in patterns for path in repository.folder.glob(pattern)}):
        yield path.name.encode() + path.read_bytes()
