"""Measures how fast 4-bit weights are widened, and how much host memory their loading takes.

    python -m benchmarks.widening

Each case writes a Qwen3 with experts, 0.9 billion parameters and random codes, and loads it on the CPU in a
new process. The files are in the page cache, so the times leave out the disk. It needs Linux.
"""

import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.config import EngineConfig
from hpu_mm.worker.model_loader import load_within_budget
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support.weights import int4

WIDTH, INNER, EXPERT_INNER, EXPERTS, LAYERS, VOCABULARY = 2048, 8192, 512, 32, 10, 8192
CONFIG = {
    **{"model_type": "qwen3_moe", "hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": VOCABULARY},
    **{"num_experts": EXPERTS, "moe_intermediate_size": EXPERT_INNER, "decoder_sparse_step": 2},
    **{"num_hidden_layers": LAYERS, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128},
    "tie_word_embeddings": True,
}
CASES = {
    "bfloat16": None,
    "AWQ": int4.Scheme("awq", group_size=128),
    "GPTQ": int4.Scheme("gptq", True, 128),
    "GPTQ with desc_act": int4.Scheme("gptq", True, 128, desc_act=True),
    "pack-quantized": int4.Scheme("pack-quantized", True, 32),
}


def write(folder: Path, scheme: int4.Scheme | None) -> None:
    """Writes a shard for each layer. Matrices of one shape have the same values, so that writing is quick."""
    stored = {}
    for shape in (WIDTH, WIDTH), (INNER, WIDTH), (WIDTH, INNER), (EXPERT_INNER, WIDTH), (WIDTH, EXPERT_INNER):
        matrix = torch.randn(shape)
        stored[shape] = (
            int4.pack(int4.rounded(matrix, scheme), scheme) if scheme else {"weight": matrix.bfloat16()}
        )
    index = {}
    for layer in range(LAYERS):
        matrices = {f"self_attn.{kind}_proj": (WIDTH, WIDTH) for kind in "qkvo"}
        mlps = {f"mlp.experts.{n}": EXPERT_INNER for n in range(EXPERTS)} if layer % 2 else {"mlp": INNER}
        for mlp, inner in mlps.items():
            matrices |= {f"{mlp}.{kind}_proj": (inner, WIDTH) for kind in ("gate", "up")}
            matrices[f"{mlp}.down_proj"] = (WIDTH, inner)
        tensors = {
            f"{m}.{part}": x.clone() for m, shape in matrices.items() for part, x in stored[shape].items()
        }
        tensors |= {f"{norm}_layernorm.weight": torch.ones(WIDTH) for norm in ("input", "post_attention")}
        tensors |= {f"self_attn.{kind}_norm.weight": torch.ones(128) for kind in "qk"}
        tensors |= {"mlp.gate.weight": torch.ones(EXPERTS, WIDTH)} if layer % 2 else {}
        tensors = {f"model.layers.{layer}.{name}": x for name, x in tensors.items()}
        if not layer:
            tensors["model.embed_tokens.weight"] = torch.ones(VOCABULARY, WIDTH).bfloat16()
            tensors["model.norm.weight"] = torch.ones(WIDTH)
        save_file(tensors, folder / f"{layer}.safetensors")
        index |= dict.fromkeys(tensors, f"{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = CONFIG | {"quantization_config": scheme and int4.config_of(scheme)}
    (folder / "config.json").write_text(json.dumps(config))


def resident(field: str) -> int:
    """Returns the process's resident bytes, now (VmRSS) or at their peak (VmHWM). Mapped files count too."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder: Path) -> str:
    """Loads the model, then reads each matrix once more to time the widening alone, and returns a row."""
    resolved = ResolvedConfig.read(EngineConfig(model=folder, max_model_len=16))
    backend = CpuBackend("bfloat16")
    torch.set_num_threads(1)
    before, start = resident("VmRSS"), time.perf_counter()
    loaded = load_within_budget(resolved, backend)
    seconds, peak = time.perf_counter() - start, resident("VmHWM") - before
    files = resolved.tensor_files(torch.bfloat16)
    matrices = {name: shape for name, shape in files.shapes.items() if "_proj" in name}
    start = time.perf_counter()
    count = sum(files.read(name, shape, ()).numel() for name, shape in matrices.items())
    rate = f"{count / (time.perf_counter() - start) / 1e9:.2f}" if resolved.int4_format else ""
    sizes = (f"{size / 2**20:,.0f} MiB" for size in (files.stored_bytes, loaded.weights_bytes, peak))
    return f"{' | '.join(sizes)} | {seconds:.1f} s | {rate}"


def main() -> None:
    print("| Format | Files | Weights | Peak host memory | Loading | Billion weights widened a second |")
    for name, scheme in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), scheme)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(f"| {name} | {process.submit(measure, Path(folder)).result()} |", flush=True)


if __name__ == "__main__":
    main()
