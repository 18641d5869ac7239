"""Times one engine on the loads that peers.py saved. The script runs in that engine's Python environment.

Each `with_*` context starts an engine and yields a function that runs a list of jobs. That function returns
the total prompt tokens and output tokens.
"""

import base64
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib import request

from PIL import Image

THREADS = len(os.sched_getaffinity(0))


def like_vllm(module, llm, jobs):
    """Runs the jobs through vLLM's offline API, and returns the total prompt tokens and output tokens."""
    prompts = [
        {"prompt": job["prompt"]} | ({"multi_modal_data": {"image": pictures(job)}} if job["images"] else {})
        for job in jobs
    ]
    params = [module.SamplingParams(temperature=0, max_tokens=job["tokens"], ignore_eos=True) for job in jobs]
    results = llm.generate(prompts, params, use_tqdm=False)
    return sum(len(r.prompt_token_ids) for r in results), sum(len(r.outputs[0].token_ids) for r in results)


def pictures(job):
    return [Image.open(path) for path in job["images"]]


@contextmanager
def with_hpu_mm(work, dtype):
    import hpu_mm

    with hpu_mm.LLM(work / "model", device="cpu", dtype=dtype, enable_prefix_caching=False) as llm:
        yield lambda jobs: like_vllm(hpu_mm, llm, jobs)


@contextmanager
def with_vllm(work, dtype):
    os.environ |= {
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    import vllm

    options = {"max_model_len": 2048, "max_num_seqs": 16, "limit_mm_per_prompt": {"image": 2}}
    options["skip_mm_profiling"] = True  # Profiling would only add minutes to the start-up.
    llm = vllm.LLM(str(work / "model"), dtype=dtype, enable_prefix_caching=False, **options)
    yield lambda jobs: like_vllm(vllm, llm, jobs)


@contextmanager
def with_transformers(work, dtype):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(work / "model", padding_side="left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(work / "model")
    model.to(getattr(torch, dtype))

    def run(jobs):
        images, longest = list(map(pictures, jobs)), max(job["tokens"] for job in jobs)
        texts = [job["prompt"] for job in jobs]
        batch = processor(
            text=texts, images=images if any(images) else None, padding=True, return_tensors="pt"
        )
        model.generate(**batch, do_sample=False, min_new_tokens=longest, max_new_tokens=longest)
        return int(batch["attention_mask"].sum()), sum(job["tokens"] for job in jobs)

    yield run


@contextmanager
def with_llama_cpp(work, server):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = request.build_opener(request.ProxyHandler({}))

    def call(path, body=None):
        asked = request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
        with opener.open(asked) as reply:
            return json.load(reply)

    def answer(job):
        files = [base64.b64encode(Path(path).read_bytes()).decode() for path in job["images"]]
        prompt = {"prompt_string": job["prompt"].replace("<image>", marker), "multimodal_data": files}
        settings = {
            "n_predict": job["tokens"],
            "ignore_eos": True,
            "temperature": 0,
            "top_k": 1,
            "cache_prompt": False,
        }
        reply = call("/completion", {"prompt": prompt, **settings})
        return reply["tokens_evaluated"], reply["tokens_predicted"]

    def run(jobs):
        with ThreadPoolExecutor(len(jobs)) as pool:
            return tuple(map(sum, zip(*pool.map(answer, jobs), strict=True)))

    flags = [
        "-m",
        work / "text.gguf",
        "--mmproj",
        work / "vision.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    flags += ["-t", THREADS, "-np", 16, "-c", 16 * 1024, "--cache-ram", 0]
    flags += os.environ.get("LLAMA_FLAGS", "").split()
    with subprocess.Popen([server, *map(str, flags)]) as process:
        try:
            marker = None
            while marker is None and process.poll() is None:
                time.sleep(0.2)
                with suppress(OSError):
                    marker = call("/props").get("media_marker", "<__media__>")
            yield run
        finally:
            process.terminate()


def main():
    name, work, wanted = sys.argv[1], Path(sys.argv[2]), sys.argv[3].split(",")
    runners = {
        "hpu-mm": with_hpu_mm,
        "vllm": with_vllm,
        "transformers": with_transformers,
        "llama.cpp": with_llama_cpp,
    }
    found, loads = {}, json.loads((work / "loads.json").read_text())
    with runners[name](work, *sys.argv[4:]) as run:
        for load in wanted:
            jobs, started = loads[load], time.perf_counter()
            prompt_tokens, output_tokens = run(jobs)
            found |= {load: time.perf_counter() - started, f"{load}_prompt_tokens": prompt_tokens}
            assert output_tokens == sum(job["tokens"] for job in jobs), (
                f"{name} generated too few or too many"
            )
    (work / f"{name}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
