"""Measures how the time grows with ten times as many PDF pages, queued priorities or chat messages.

    python -m benchmarks.growth

Each case goes through `LLM` with a tiny model, so that the host's share of the time is as large as it gets.
"""

import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from hpu_mm import LLM, SamplingParams
from tests.support import chats, checkpoints
from tests.support.inputs.documents import file_part, saved

ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)
ROUNDS = 3


def pdf_pages(llm: LLM, count: int) -> Callable[[], object]:
    """Returns a function that asks about a PDF of `count` pages."""
    pages = [chats.picture(seed, (800, 800)) for seed in range(count)]
    chat = [chats.user(file_part(saved(pages, "PDF")), "what?")]
    return lambda: llm.chat(chat, ONE_TOKEN, use_tqdm=False)


def priorities(llm: LLM, count: int) -> Callable[[], object]:
    """Returns a function that runs `count` short prompts with shuffled priorities."""
    ranks = random.Random(0).sample(range(count), count)
    return lambda: llm.generate(["a b"] * count, ONE_TOKEN, priority=ranks, use_tqdm=False)


def messages(llm: LLM, count: int) -> Callable[[], object]:
    """Returns a function that answers a chat of `count` messages.

    The prompt is truncated, because attention over all of it would grow with the square of its length.
    """
    chat = [{"role": "user", "content": "one more short message"}] * count
    params = SamplingParams(temperature=0, max_tokens=1, truncate_prompt_tokens=8)
    return lambda: llm.chat(chat, params, use_tqdm=False)


CASES = [
    (pdf_pages, 6, "gemma3-tiny", {"limit_mm_per_prompt": {"image": 60}, "max_model_len": 2048}),
    (priorities, 800, "llama-tiny", {}),
    (messages, 800, "mistral-tiny", {}),
]


def measure(run: Callable[[], object]) -> tuple[float, int]:
    """Returns the best time of a few rounds, and the bytes that this process writes in one."""
    rounds = []
    for _ in range(ROUNDS):
        written, started = psutil.Process().io_counters().write_chars, time.perf_counter()
        run()
        rounds.append((time.perf_counter() - started, psutil.Process().io_counters().write_chars - written))
    return min(rounds)


def main() -> None:
    for case, size, name, settings in CASES:
        with tempfile.TemporaryDirectory() as folder:
            checkpoints.BUILDERS[name](Path(folder), 0)
            with LLM(folder, device="cpu", dtype="float32", enable_prefix_caching=False, **settings) as llm:
                (few, few_bytes), (many, many_bytes) = (measure(case(llm, n)) for n in (size, 10 * size))
        line = f"{case.__name__}, {size} and {10 * size}: {few:.3f} and {many:.3f} s, {many / few:.1f}x"
        if case is pdf_pages:
            line += f"; {few_bytes >> 20} and {many_bytes >> 20} MiB written, {many_bytes / few_bytes:.1f}x"
        print(line)


if __name__ == "__main__":
    main()
