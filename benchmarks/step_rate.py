"""Measures the engine's steps per second while it serves, and compares that with the offline rate.

    python -m benchmarks.step_rate

64 clients stream, and a 12-megapixel JPEG arrives twice a second. In a second load, two more clients keep the
server busy with long chats to tokenize. The back end only waits 10 ms a step, so that two cores can show what
the host's work would cost a card. Run it on an idle machine.
"""

import asyncio
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

from hpu_mm import SamplingParams, cli
from hpu_mm.backends import cpu
from hpu_mm.config import EngineConfig
from hpu_mm.engine import process
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.runner.runner import Runner
from hpu_mm.utils import gc_control

STEP_SECONDS = 0.01
CLIENTS = 64
IMAGES_A_SECOND = 2
SECONDS = 10
LONG_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant")] * 200
ROUNDS = 3
LIMITS = {"dtype": "float32", "max_model_len": 4096, "max_num_seqs": 96, "limit_mm_per_prompt": {"image": 1}}
STREAM = {"temperature": 0, "max_tokens": 3500, "ignore_eos": True}


def use_waiting_back_end(step_seconds: float = STEP_SECONDS) -> None:
    """Makes the CPU back end act as a card that takes `step_seconds` a step while the host runs ahead."""

    def graph(backend, function):
        results = []

        def replay(*args):
            results.extend([] if results else [function(*args)])
            return results[0]

        return replay

    def forward(runner, step):
        runner.busy_until = max(time.perf_counter(), getattr(runner, "busy_until", 0)) + step_seconds
        return real_forward(runner, step)

    def sample(runner, rows):
        runner.sampled_at = runner.busy_until
        return real_sample(runner, rows)

    def collect(runner):
        time.sleep(max(0, runner.sampled_at - time.perf_counter()))
        return real_collect(runner)

    real_forward, real_sample, real_collect = Runner.forward, Runner.sample, Runner.collect
    Runner.forward, Runner.sample, Runner.collect = forward, sample, collect
    cpu.CpuBackend.graph = graph
    cpu.CpuBackend.pads = cpu.CpuBackend.overlaps_steps = True


def photos() -> list[bytes]:
    """Returns different JPEG files of 4,000 x 3,000 pixels, with noise that gives them a photo's size."""
    files = []
    for seed in range(8):
        noise = np.random.default_rng(seed).integers(0, 256, (375, 500, 3), np.uint8)
        Image.fromarray(noise).resize((4000, 3000), Image.Resampling.BICUBIC).save(
            file := io.BytesIO(), "JPEG"
        )
        files.append(file.getvalue())
    return files


def offline(model: Path, chats: list) -> float:
    """Returns the steps a second of a loop whose requests were all prepared beforehand."""
    engine = EngineBuilder(
        EngineConfig(model=model, device="cpu", enable_prefix_caching=False, **LIMITS)
    ).build()
    one_token = SamplingParams(max_tokens=1, temperature=0)
    images = cycle([engine.processor.from_chat(x, one_token, {"add_generation_prompt": True}) for x in chats])
    for client in range(CLIENTS):
        engine.add(engine.processor.from_prompt(f"a {client}", SamplingParams(**STREAM)), client=client)
    while engine.core.counters()["waiting"]:
        engine.step()
    gc_control.freeze_heap()
    started, steps, sent = time.perf_counter(), 0, 0
    while (elapsed := time.perf_counter() - started) < SECONDS:
        if sent < elapsed * IMAGES_A_SECOND:
            sent += 1
            engine.add(next(images), client=CLIENTS + sent)
        engine.step()
        steps += 1
    engine.close()
    return steps / elapsed


async def load(server, chats: list) -> dict[str, tuple[float, float]]:
    """Returns, for each load, the server's steps a second and the chunks a second that arrived.

    The clients use bare sockets and parse nothing, because they share the machine with the server.
    """
    chunks = 0

    async def post(path: str, body: bytes, pause: float = 0.05) -> bool:
        nonlocal chunks
        reader, writer = await asyncio.open_connection("127.0.0.1", server.http.base_url.port)
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\nConnection: close\r\n"
        writer.write(
            f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        try:
            status = await reader.readline()
            while data := await reader.read(2**16):
                chunks += data.count(b"data: {")
                await asyncio.sleep(pause)
        finally:
            writer.close()
        return b" 200 " in status

    async def steps() -> tuple[float, float]:
        count = await asyncio.to_thread(server.metric, "vllm:iteration_tokens_total_count")
        return count, time.perf_counter()

    def body(messages: list, **options) -> bytes:
        return json.dumps({"messages": messages, **options}).encode()

    path = "/v1/chat/completions"
    texts = (body([{"role": "user", "content": f"a {n}"}], stream=True, **STREAM) for n in range(CLIENTS))
    streams = [asyncio.create_task(post(path, text)) for text in texts]
    bodies = cycle([body(chat, max_tokens=1, temperature=0) for chat in chats])

    async def measure() -> tuple[float, float]:
        (first, started), before, images = await steps(), chunks, []
        for _ in range(SECONDS * IMAGES_A_SECOND):
            images.append(asyncio.create_task(post(path, next(bodies))))
            await asyncio.sleep(1 / IMAGES_A_SECOND)
        (last, ended), received = await steps(), chunks - before
        assert not any(stream.done() for stream in streams), "a stream ended early"
        assert all(await asyncio.gather(*images)), "an image was refused"
        return (last - first) / (ended - started), received / (ended - started)

    async def tokenize_without_end(content: bytes) -> None:
        while await post("/tokenize", content, pause=0):
            pass

    await asyncio.sleep(3)
    rates = {"images": await measure()}
    busy = [asyncio.create_task(tokenize_without_end(body(LONG_CHAT))) for _ in range(2)]
    rates["images and long chats"] = await measure()
    assert not any(client.done() for client in busy), "a long chat was refused"
    return rates


def served(model: Path, chats: list, own_process: bool) -> dict[str, tuple[float, float]]:
    from tests.support.serving import Server

    flags = [
        f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in LIMITS.items()
    ]
    flags += ["--no-enable-prefix-caching", "--port=0", "--api-key=secret"]
    variables = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(own_process))}
    command = [sys.executable, "-m", "benchmarks.step_rate", "serve", model, *flags]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stderr=log, env=variables) as running:
        try:
            return asyncio.run(load(Server(running, log, "secret", 600), chats))
        finally:
            running.kill()


def compare() -> None:
    from tests.support import checkpoints
    from tests.support.inputs.costly import with_images

    chats = [with_images(photo)["messages"] for photo in photos()]
    ratios = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        model = checkpoints.build("phi3v-tiny", Path(folder))
        for _ in range(ROUNDS):
            print(f"Offline: {(alone := offline(model, chats)):.1f} steps/s", flush=True)
            for place in ("its own process", "a thread"):
                for name, (rate, chunks) in served(model, chats, place == "its own process").items():
                    ratios[place, name].append(rate / alone)
                    print(f"In {place}, with {name}: {rate:.1f} steps/s, {chunks:.0f} chunks/s", flush=True)
    for (place, name), found in ratios.items():
        print(f"In {place}, with {name}, the loop keeps a median of {statistics.median(found):.1%}")


def main() -> None:
    """Runs the engine's process, which the server starts from this module to get the waiting back end."""
    use_waiting_back_end()
    process.main()


if __name__ == "__main__":
    use_waiting_back_end()
    if sys.argv[1:]:
        start_child = process.start_child
        process.start_child = lambda _, *arguments: start_child("benchmarks.step_rate", *arguments)
        sys.exit(cli.main())
    compare()
