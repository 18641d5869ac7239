"""Checks the engine's promises on a GPU, with Llama 3.2 11B Vision at true size and with random weights.

    python -m benchmarks.on_gpu FOLDER

The 20 GiB checkpoint is written to FOLDER unless it is there. The run needs a GPU of 80 GB, and prints a line
of JSON for each stage. With --small, a model of 0.2B weights tries the script out.
"""

import argparse
import gc
import json
import random
import time
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import torch

from hpu_mm import LLM, SamplingParams
from hpu_mm.bench.load import synthetic_load
from hpu_mm.bench.measure import measure_baseline, measure_engine
from hpu_mm.bench.steps import benchmark_steps
from hpu_mm.config import EngineConfig
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.qa.harness import chosen_logprobs
from hpu_mm.worker.memory_report import memory_fields
from tests.support import chats, checkpoints, reference, scenarios
from tests.support.checkpoints.llamas import mllama

CONFIG = Path(__file__).parent.parent / "tests/support/configs/llama-3.2-11b-vision/config.json"
GIB = 2**30
# Each load has its number of requests, and the ranges of their images, image sides, words and output tokens.
LOADS = {
    "mixed": (64, (0, 4), (200, 1100), (8, 256), (32, 128)),
    "text": (64, (0, 0), (1, 1), (8, 256), (32, 128)),
}


def show(stage, **figures):
    print(json.dumps({"stage": stage, **figures}), flush=True)


def jobs(load):
    return synthetic_load(*LOADS[load], None, 0)


def conversations():
    """Returns the tests' conversations with their pictures enlarged to fill 1 to 4 tiles of 560 pixels."""
    enlarged = chats.mixed_chats()
    for message in (message for chat in enlarged for message in chat):
        for part in message["content"] if isinstance(message["content"], list) else ():
            if picture := part.get("image_pil"):
                part["image_pil"] = picture.resize((10 * picture.width, 10 * picture.height))
    return enlarged


def answers(llm):
    return [result.outputs[0] for result in llm.chat(conversations(), chats.GREEDY, use_tqdm=False)]


def stress(llm):
    """Sends random requests with random sampling options, and then a full batch of the largest requests."""
    rng = random.Random(0)
    for burst in (1, 2, 5, 20, 40):
        asked = [job.chat for job in synthetic_load(burst, (0, 4), (50, 1500), (1, 900), (1, 1), None, burst)]
        llm.chat(asked, [scenarios.random_params(rng) for _ in asked], use_tqdm=False)
    limits = llm._engine.processor.limits
    pictures = (chats.picture(seed, (1120, 1120)) for seed in count())
    text = (limits.max_model_len - 100) * "."  # The tokenizer makes a token of each full stop.
    largest = [[chats.user(*islice(pictures, 4), text)] for _ in range(limits.max_num_seqs)]
    params = SamplingParams(max_tokens=48, ignore_eos=True, top_p=0.9, logprobs=20, presence_penalty=1)
    llm.chat(largest, params, use_tqdm=False)


def serve(folder):
    """Runs the engine with its default settings, and returns its greedy answers and each load's seconds."""
    started = time.perf_counter()
    with LLM(folder, device="cuda") as llm:
        report = llm._engine.core.report
        show(
            "start",
            seconds=time.perf_counter() - started,
            warm_up_seconds=sum(x.seconds for x in report.warmed),
            buckets=len(report.warmed),
            **memory_fields(report.memory, report.weights_bytes),
        )
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        outputs = answers(llm)
        seconds = {}
        for load in LOADS:
            for _ in range(2):  # The two runs show the spread, and the slower one counts.
                llm._engine.abort_all()  # This empties the prefix cache and the encoder cache.
                measured = measure_engine(llm._engine, jobs(load))
                show(f"{load} load", **measured)
                seconds[load] = max(seconds.get(load, 0), measured["seconds"])
        stress(llm)
        stats = llm.stats()
        free, total = torch.cuda.mem_get_info()
        show(
            "promises",
            **{name: stats[name] for name in ("steps", "preemptions", "late_compilations")},
            peak_gib=torch.cuda.max_memory_reserved() / GIB,
            planned_peak_gib=report.memory.peak / GIB,
            budget_gib=report.memory.budget / GIB,
            share_of_gpu=1 - free / total,  # This also counts the driver's memory for the graphs.
        )
    return outputs, seconds


def logprobs(model, outputs):
    """Returns the reference's logprobs of the engine's tokens, and how many of them it would choose too."""
    scores = [model.score(chat, x.token_ids) for chat, x in zip(conversations(), outputs, strict=True)]
    scores = torch.cat(scores).float().log_softmax(-1)
    tokens = torch.tensor([token for output in outputs for token in output.token_ids])
    return scores.gather(1, tokens[:, None])[:, 0], int((scores.argmax(-1) == tokens).sum())


def errors(values, exact):
    difference = (torch.as_tensor(values) - exact).abs()
    return {"mean": float(difference.mean()), "max": float(difference.max())}


def baseline(model, load):
    """Times transformers at the largest batch size that fits, after a short run that loads its kernels."""
    measure_baseline(model, [job._replace(output_tokens=4) for job in jobs(load)[:4]], 4)
    for size in (32, 16, 8, 4):
        with suppress(torch.OutOfMemoryError):
            return measure_baseline(model, jobs(load), size) | {"batch_size": size}
    raise MemoryError("transformers ran out of memory at every batch size")


def compare(folder, outputs, seconds):
    """Scores the engine's answers with transformers in float32, and then times transformers in bfloat16."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each new length of the context.
    model = reference.fresh(folder)
    model.model.cuda()
    for dtype in ("float32", "bfloat16"):
        exact, same = logprobs(model, outputs[dtype])
        ours = [value for output in outputs[dtype] for value in chosen_logprobs(output)]
        show(f"{dtype} parity", tokens=len(ours), same_tokens=same, logprob_error=errors(ours, exact))
    with model.in_bfloat16():
        show("transformers in bfloat16", logprob_error=errors(logprobs(model, outputs["bfloat16"])[0], exact))
    model.model.bfloat16()
    for load in LOADS:
        theirs = baseline(model, load)
        show(f"transformers, {load} load", **theirs, speedup=theirs["seconds"] / seconds[load])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    folder = arguments.folder
    if arguments.small:
        checkpoints.build("mllama-small", folder)
    elif not (folder / "model.safetensors.index.json").exists():
        config = json.loads(CONFIG.read_text())
        folder.mkdir(parents=True, exist_ok=True)
        mllama(folder, 0, config["text_config"], config["vision_config"])
    show("machine", gpu=torch.cuda.get_device_name(), torch=torch.__version__)

    outputs = {}
    outputs["bfloat16"], seconds = serve(folder)
    show("steps", **benchmark_steps(EngineBuilder(EngineConfig(model=str(folder), device="cuda"))))
    small = {"max_num_seqs": 4, "max_model_len": 256, "max_num_batched_tokens": 64, "block_size": 16}
    with LLM(folder, device="cuda", dtype="float32", num_gpu_blocks_override=64, **small) as llm:
        outputs["float32"] = answers(llm)
    gc.collect()
    compare(folder, outputs, seconds)


if __name__ == "__main__":
    main()
