"""Times the embedding of texts of mixed lengths on the CPU, beside sentence-transformers.

    python -m benchmarks.embedding [--layers 28] [--dtypes float32 bfloat16] [--uniform]

The model has random weights in the shapes of Qwen3-Embedding-0.6B, and a small vocabulary, which only a
look-up reads. Both libraries run at their defaults in one process, from texts to vectors, and take turns.
sentence-transformers sorts the texts by length, and pads each batch of 32. No two texts share a prefix.
"""

import argparse
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModel, AutoTokenizer

from hpu_mm import LLM
from tests.support import checkpoints
from tests.support.checkpoints.pooling import edit_json

SHAPES = {
    **{"hidden_size": 1024, "intermediate_size": 3072},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    "max_position_embeddings": 32768,
}
SHORTEST, LONGEST = 8, 512
# The two libraries' vectors must be at least this alike. In bfloat16, each rounds in its own places.
MIN_COSINE = {"float32": 0.999999, "bfloat16": 0.998}


def write_model(folder: Path, layers: int) -> None:
    checkpoints.build("qwen3-embedding-tiny", folder)
    edit_json(folder / "config.json", **SHAPES, num_hidden_layers=layers)
    edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=SHAPES["hidden_size"])
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16).save_pretrained(folder)


def random_texts(folder: Path, count: int, is_uniform: bool) -> list[str]:
    """Returns texts whose numbers of tokens are spread evenly, by default on a logarithmic scale."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    words = [x for x in map(tokenizer.decode, range(len(tokenizer))) if x[:1] == " " and x[1:].isalpha()]
    rng = random.Random(0)
    lengths = [
        rng.uniform(SHORTEST, LONGEST)
        if is_uniform
        else SHORTEST * math.pow(LONGEST / SHORTEST, rng.random())
        for _ in range(count)
    ]
    return ["".join(rng.choices(words, k=round(length) - 1)) for length in lengths]


def compare(folder: Path, texts: list[str], dtype: str, rounds: int) -> str:
    """Returns a row of the table, after checking that the two libraries give the same vectors."""
    peer = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": getattr(torch, dtype)})
    with LLM(folder, device="cpu", dtype=dtype) as llm:

        def embed(texts: list[str]) -> list[list[float]]:
            llm.reset_prefix_cache()
            return [result.outputs.embedding for result in llm.embed(texts, use_tqdm=False)]

        runs: list[Callable[[list[str]], object]] = [peer.encode, embed]
        for run in runs:  # The first call loads or compiles kernels.
            run(texts[:4])
        before = llm.stats()["prefill_tokens"]
        seconds: list[list[float]] = [[], []]
        for _ in range(rounds):
            vectors = []
            for run, taken in zip(runs, seconds, strict=True):
                started = time.perf_counter()
                vectors.append(np.array(run(texts), np.float64))
                taken.append(time.perf_counter() - started)
        stats = llm.stats()
    assert not stats["cached_tokens"], "a prefix hit would flatter the engine"
    theirs, ours = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in vectors)
    cosine = (theirs * ours).sum(1).min()
    assert cosine > MIN_COSINE[dtype], f"the vectors differ: their least cosine is {cosine}"
    slow, fast = map(statistics.median, seconds)
    tokens = (stats["prefill_tokens"] - before) // rounds
    return f"| {dtype} | {tokens:,} | {slow:.2f} | {fast:.2f} | {slow / fast:.2f} | {cosine:.6f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=1, help="report the median of this many turns")
    parser.add_argument("--dtypes", nargs="+", choices=list(MIN_COSINE), default=list(MIN_COSINE))
    parser.add_argument("--uniform", action="store_true", help="spread the lengths on a linear scale")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root) / "embedder"
        write_model(folder, arguments.layers)
        texts = random_texts(folder, arguments.texts, arguments.uniform)
        print(f"{len(texts)} texts, {arguments.layers} layers, {torch.get_num_threads()} threads")
        print("| dtype | Tokens | sentence-transformers, s | hpu-mm, s | Speed-up | Least cosine |")
        for dtype in arguments.dtypes:
            print(compare(folder, texts, dtype, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
