"""This module writes a copy of a checkpoint that transformers can load as the reference.

The copy is in float32, with FP8 weights dequantized and any LoRA adapter merged.
"""

import json
from pathlib import Path

from safetensors.torch import save_file

from hpu_mm.worker.model_loader import with_merged_adapter
from hpu_mm.worker.resolved_config import ResolvedConfig

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_LEFT_OUT = ("config.json", "adapter_config.json", "hf_quant_config.json", "model.safetensors.index.json")


def write_plain_checkpoint(resolved: ResolvedConfig, folder: Path) -> None:
    """Writes the float32 weights and an unquantized config into `folder`, and links to the other files.

    Each tensor gets a file of its own, so that only one tensor is in memory at a time.
    """
    files = resolved.tensor_files()
    source = with_merged_adapter(resolved, files)
    names = {name: shape for name, shape in files.shapes.items() if not files.is_bookkeeping(name)}
    config = resolved.checkpoint.read_json("config.json")
    changes = {}
    head = resolved.family.head_tensor
    embedding = next(name for name in names if name.endswith("embed_tokens.weight"))
    if head not in map(resolved.family.current_name, names) and source.differs(head, embedding):
        names[head] = names[embedding]  # The adapter has untied the LM head from the embedding.
        changes = {"tie_word_embeddings": False}
    index = {}
    for number, (name, shape) in enumerate(names.items()):
        index[name] = f"{number}.safetensors"
        save_file({name: source.read(name, shape, ()).contiguous()}, folder / index[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))

    for part in filter(None, (config, config.get("text_config"))):
        part.update(changes)
        for key in _QUANTIZATION_KEYS:
            part.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config))
    for path in resolved.checkpoint.folder.iterdir():
        if path.suffix != ".safetensors" and path.name not in _LEFT_OUT:
            (folder / path.name).symlink_to(path.resolve())
