"""Measures the peak memory of `LLM.chat` over many photos, and its speed against preparing them all first.

    python -m benchmarks.lookahead

The model is mllama-tiny with the 560-pixel tiles of Llama 3.2 11B. The device is a stub that sleeps for as
long as a card might take; those times are estimates and not measurements.
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from hpu_mm import LLM, SamplingParams
from hpu_mm.engine.offline import run_requests
from hpu_mm.step import SampledToken, StepOutput
from hpu_mm.worker.worker import Worker
from tests.support import chats, checkpoints
from tests.support.checkpoints.llamas import mllama

PHOTO = (4032, 3024)
ENCODER_SECONDS, PREFILL_SECONDS, DECODE_SECONDS = 0.1, 0.03, 0.015
PARAMS = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)


def stub_the_device() -> None:
    """Replaces the worker's computation with sleeps, and its sampling with a fixed token."""
    sampled = []

    def forward(worker, step):
        time.sleep(DECODE_SECONDS if step.is_decode else PREFILL_SECONDS + ENCODER_SECONDS * len(step.encode))
        return {}

    Worker.forward = forward
    Worker.sample = lambda worker, rows: sampled.append(len(rows))
    Worker.collect = lambda worker: StepOutput([SampledToken(7)] * sampled[-1], {})


def run(model: Path, photos: list[Path], everything_first: bool) -> tuple[float, int]:
    """Answers a question about each photo, and returns the seconds and this process's peak memory in MiB."""
    stub_the_device()
    asked = [[chats.user({"type": "image", "image": photo}, "what?")] for photo in photos]
    with LLM(model, device="cpu", dtype="float32", max_model_len=256) as llm:
        started = time.perf_counter()
        if everything_first:
            requests = [
                llm._processor.from_chat(chat, PARAMS, {"add_generation_prompt": True}) for chat in asked
            ]
            run_requests(llm._engine, iter(requests), len(requests), progress=False)
        else:
            llm.chat(asked, PARAMS, use_tqdm=False)
        return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    def measure(count: int, everything_first: bool = False) -> tuple[float, int]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(run, model, photos[:count], everything_first).result()

    with tempfile.TemporaryDirectory() as folder:
        model, sizes = Path(folder), checkpoints.BUILDERS["mllama-tiny"].keywords
        mllama(model, 0, sizes["text"], sizes["vision"] | {"image_size": 560})
        photos = [Path(folder, f"{index}.jpg") for index in range(600)]
        photo = chats.picture(0, PHOTO)
        for index, path in enumerate(photos):
            photo.paste(chats.picture(index, (400, 400)))
            photo.save(path)
        (few_seconds, few_peak), (_, many_peak) = measure(60), measure(600)
        first_seconds, _ = measure(60, everything_first=True)
    print(f"Peak memory: {few_peak} MiB for 60 photos, {many_peak} MiB for 600: {many_peak / few_peak:.2f}x")
    ratio = first_seconds / few_seconds
    print(f"60 photos: {few_seconds:.1f} s, and {first_seconds:.1f} s with all prepared first: {ratio:.2f}x")


if __name__ == "__main__":
    main()
