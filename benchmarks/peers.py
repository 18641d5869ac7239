"""Compares the throughput of hpu-mm, transformers, vLLM and llama.cpp, with SmolVLM on the CPU.

Each round restarts every engine and runs one engine at a time, so all caches are cold. scripts/compare runs
this script.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import cache
from pathlib import Path

import matplotlib.figure
import torch
import transformers

from hpu_mm.bench.load import Job, synthetic_load
from hpu_mm.loading.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PEER_VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # Every engine gets huge pages, which hpu-mm asks torch for anyway.
}
DECODED_TOKENS = 128


def prepare(work: Path) -> None:
    """Writes the model and the prompts that all engines share, sized so that an image makes three tiles."""
    model = shutil.copytree(Checkpoint(MODEL).weight_files()[0].parent, work / "model", dirs_exist_ok=True)
    settings = json.loads((model / "preprocessor_config.json").read_text())
    settings |= {"size": {"longest_edge": 1024}}
    (model / "preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.AutoProcessor.from_pretrained(model)

    def saved(name: str, job: Job) -> dict:
        *images, text = job.chat[0]["content"]
        paths = [str(work / f"{name}-{index}.png") for index in range(len(images))]
        for path, image in zip(paths, images, strict=True):
            image["image_pil"].resize((1024, 512)).save(path)
        turn = {"role": "user", "content": [*[{"type": "image"}] * len(images), text]}
        prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
        return {"prompt": prompt, "images": paths, "tokens": job.output_tokens}

    def load(
        name: str, count: int, images: tuple[int, int], tokens: tuple[int, int], seed: int
    ) -> list[dict]:
        jobs = synthetic_load(count, images, (512, 512), (8, 32), tokens, None, seed)
        return [saved(f"{name}-{index}", job) for index, job in enumerate(jobs)]

    loads = {
        "warm": load("warm", 2, (0, 1), (4, 4), 1),
        "mixed": load("mixed", 16, (0, 1), (32, 128), 0),
        "warm_text": load("text", 1, (0, 0), (4, 4), 3),
        "one_token": load("short", 1, (0, 0), (1, 1), 2),
        "many_tokens": load("long", 1, (0, 0), (1 + DECODED_TOKENS,) * 2, 2),
    }
    (work / "loads.json").write_text(json.dumps(loads))


def convert(llama_cpp: Path, work: Path) -> None:
    """Converts the model to llama.cpp's GGUF files, unless they already exist."""
    for name, flags in (("text.gguf", []), ("vision.gguf", ["--mmproj"])):
        if not (work / name).exists():
            command = [
                llama_cpp / "convert_hf_to_gguf.py",
                work / "model",
                "--outtype=bf16",
                f"--outfile={work / name}",
            ]
            subprocess.run([sys.executable, *command, *flags], check=True, capture_output=True)


def best(function: Callable[[], object]) -> float:
    """Returns the function's shortest time over six calls, in seconds."""
    return min(timeit.repeat(function, number=1, repeat=6))


@cache
def matmul_dtype() -> str:
    """Returns the dtype with the faster matmuls. Where torch emulates bfloat16, float32 is far faster."""
    square = torch.randn(256, 256)
    rounded = square.bfloat16()
    return "bfloat16" if best(lambda: rounded @ rounded.T) < best(lambda: square @ square.T) else "float32"


def machine_limits() -> dict[str, float]:
    """Measures the machine's peak matmul rate and memory bandwidth.

    The matmul rate is the better of torch's and numpy's, whose libraries favour different processors.
    """
    square, long = torch.randn(2048, 2048), torch.ones(2**27)
    tensor, array = square.to(getattr(torch, matmul_dtype())), square.numpy()
    bandwidth = 2**29 / best(long.sum) / 1e9
    seconds = min(best(lambda: tensor @ tensor.T), best(lambda: array @ array))
    return {"gflops": 2 * 2048**3 / seconds / 1e9, "gb_per_second": bandwidth}


def run_peer(name: str, python: str, work: Path, loads: str, *more: object) -> dict:
    """Runs one engine on the named loads under the given Python interpreter, and returns its timings."""
    command = [python, Path(__file__).with_name("run_peer.py"), name, work, loads, *more]
    with (work / f"{name}.log").open("w") as log:
        subprocess.run(
            command, env=os.environ | PEER_VARIABLES, stdout=log, stderr=log, check=True, timeout=1200
        )
    return json.loads((work / f"{name}.json").read_text())


def run_at_its_best(name: str, python: str, work: Path, server: Path | None) -> dict:
    """Runs an engine on each load in the dtype that is fastest for it, and returns its timings.

    Decode is faster in bfloat16, which reads fewer bytes. Where torch emulates bfloat16, the mixed load is
    faster in float32.
    """
    mixed, decode = "warm,mixed", "warm_text,one_token,many_tokens"
    if name == "llama.cpp":
        return run_peer(name, python, work, f"{mixed},{decode}", server)
    if name == "hpu-mm" or matmul_dtype() == "bfloat16":
        return run_peer(name, python, work, f"{mixed},{decode}", "bfloat16")
    return run_peer(name, python, work, mixed, "float32") | run_peer(name, python, work, decode, "bfloat16")


def plot(rates: dict[str, dict[str, float]], path: str) -> None:
    figure = matplotlib.figure.Figure((8, 2), layout="constrained")
    titles = {"mixed": "16 mixed requests, output tokens/s", "decode": "One request, decode tokens/s"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        colours = ["#c2410c" if name == "hpu-mm" else "#8a94a3" for name in rates]
        axes.bar_label(
            axes.barh(list(rates), [rate[key] for rate in rates.values()], color=colours), fmt=" %.0f"
        )
        axes.set(title=title, xticks=[], frame_on=False, ylim=(len(rates) - 0.5, -0.5))
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/peers"))
    parser.add_argument("--vllm-python", help="the Python of an environment that has vllm-cpu")
    parser.add_argument("--transformers-python", default=sys.executable)
    parser.add_argument(
        "--llama-cpp", type=Path, help="llama.cpp's source folder, with a native build/bin/llama-server"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE.png")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    prepare(work)
    peers = {"hpu-mm": sys.executable, "transformers": arguments.transformers_python}
    server = arguments.llama_cpp and arguments.llama_cpp / "build/bin/llama-server"
    if arguments.vllm_python:
        peers["vllm"] = arguments.vllm_python
    if server:
        convert(arguments.llama_cpp, work)
        peers["llama.cpp"] = sys.executable
    missing = ", ".join({"vllm", "llama.cpp"} - peers.keys()) or "none"
    print(f"Not given: {missing} | matmuls are faster in {matmul_dtype()} | limits: {machine_limits()}")

    runs: dict[str, list[dict]] = {name: [] for name in peers}
    for _ in range(arguments.rounds):
        for name in list(runs):
            try:
                runs[name].append(run_at_its_best(name, peers[name], work, server))
                print(name, runs[name][-1], file=sys.stderr, flush=True)
            except subprocess.SubprocessError:
                print(f"{name} did not run; see {work / name}.log")
                del runs[name]
    tokens, rates = sum(job["tokens"] for job in json.loads((work / "loads.json").read_text())["mixed"]), {}
    for name, rounds in runs.items():
        decode = statistics.median(DECODED_TOKENS / (run["many_tokens"] - run["one_token"]) for run in rounds)
        rates[name] = {"mixed": statistics.median(tokens / run["mixed"] for run in rounds), "decode": decode}
        print(f"{name:13} mixed {rates[name]['mixed']:6.1f} tokens/s, decode {decode:6.1f} tokens/s")
    if arguments.plot:
        plot(rates, arguments.plot)


if __name__ == "__main__":
    main()
