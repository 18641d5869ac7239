"""Measures how costly requests affect a server's memory and CPU time, and another client's stream.

    python -m benchmarks.neighbours [WORD]...

With words, only the loads whose names contain one of them run. Run the script on an idle machine.
"""

import io
import json
import multiprocessing
import resource
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image

from tests.support import chats, checkpoints
from tests.support.inputs import costly
from tests.support.inputs.costly import CHAT, HELLO, JSON, TEXT, with_images
from tests.support.serving import Server, data_url, serving, wait_for

Load = Callable[[Server], list[int]]  # A load sends its requests, and returns their HTTP statuses.

ADDRESS_SPACE = 6 * 2**30  # Each process may map this many bytes more than it does when idle.
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
FLAGS = {
    "mllama-tiny": ["--max-model-len=4096", "--max-num-seqs=8", "--allow-private-media-hosts"],
    "qwen2.5-vl-tiny": ["--max-model-len=16384"],
    "phi3v-tiny": ["--max-model-len=16384", "--mm-processor-kwargs=num_crops=16", "--max-num-seqs=1"],
    "whisper-tiny": [],
}
QUEUE_BYTES = 2**30


def posts(route: str, *bodies: Any) -> Load:
    """Returns a load that posts all the bodies at the same time, and reads each reply to its end."""

    def load(server: Server) -> list[int]:
        def post(body: Any) -> int:
            content = body if isinstance(body, str) else json.dumps(body)
            with server.http.stream("POST", route, content=content, headers=JSON, timeout=600) as reply:
                for _ in reply.iter_raw():
                    pass
                return reply.status_code

        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(post, bodies))

    return load


def abandoned(seconds: float, route: str, *bodies: Any) -> Load:
    """Returns a load whose clients post the bodies, read nothing, and disconnect after `seconds`.

    The load returns the statuses of the replies that had begun by then.
    """

    def load(server: Server) -> list[int]:
        with ExitStack() as clients:
            contents = [json.dumps(body).encode() for body in bodies]
            sockets = [clients.enter_context(server.begin_post(route, len(text), text)) for text in contents]
            time.sleep(seconds)
            ready = [connection for connection in sockets if _has_reply(connection)]
            return [int(connection.recv(99).split()[1]) for connection in ready]

    return load


def _has_reply(connection: socket.socket) -> bool:
    try:
        return bool(connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except OSError:
        return False


def loads(silent_port: int) -> Iterator[tuple[str, str, Callable[[], Load]]]:
    """Yields each load's name, the model that it needs, and a function that builds the load.

    `silent_port` is a local port that accepts connections and never answers.
    """
    one, llama = {"max_tokens": 1}, "mllama-tiny"
    for name, (route, make, _) in costly.BAD_LISTS.items():
        yield name, llama, lambda route=route, make=make: posts(route, make())

    def huge(route: str, count: int, side: int, colour_type: int, **more: Any) -> Load:
        return posts(
            route, *(with_images(costly.png(side, side + i, colour_type)) | more for i in range(count))
        )

    yield "6 RGB images of 100 megapixels", llama, lambda: huge(CHAT, 6, 10_000, 2, **one)
    yield "6 RGBA images of 100 megapixels", llama, lambda: huge(CHAT, 6, 10_000, 6, **one)
    yield "16 palette images of 132 megapixels", llama, lambda: huge(CHAT, 16, 11_500, 3, **one)
    yield "the same images to tokenize", llama, lambda: huge("/tokenize", 16, 11_500, 3)

    def webp() -> Load:
        Image.new("RGB", (10_000, 10_000)).save(buffer := io.BytesIO(), "WEBP", lossless=True, method=0)
        return posts(CHAT, *(with_images(buffer.getvalue() + bytes(i)) | one for i in range(6)))

    yield "6 WebP images of 100 megapixels", llama, webp
    hanging = with_images(f"http://127.0.0.1:{silent_port}/a.png")
    yield "48 downloads that hang", llama, lambda: posts(CHAT, *[hanging] * 48)
    schema = {"messages": HELLO, "n": 128, "max_tokens": 8, "guided_json": costly.wide_schema()}
    yield "n=128 with a schema of 3,000 keys", llama, lambda: posts(CHAT, schema)
    echo = {"prompt": [7] * 2000, "n": 127, "echo": True, "logprobs": 20, **one}
    yield "n=127 with echo and 20 logprobs", llama, lambda: posts(TEXT, echo)
    unread = ENDLESS | {"n": 128, "stream": True}
    yield "a stream of n=128 that is never read", llama, lambda: abandoned(10, TEXT, unread)
    yield "1,024 prompts in one request", llama, lambda: posts(TEXT, {"prompt": [[7] * 900] * 1024, **one})
    tools = {
        "messages": HELLO,
        "tools": [{"function": {"name": "f"}}],
        "max_tokens": 12_000,
        "ignore_eos": True,
    }
    yield "a long stream with tools", "qwen2.5-vl-tiny", lambda: posts(CHAT, tools | {"stream": True})
    halves = ENDLESS | {"max_tokens": 12_000, "logit_bias": {"163": 100}}
    yield "12,000 half characters", "qwen2.5-vl-tiny", lambda: posts(TEXT, halves)
    crops = [with_images(*(data_url(chats.picture(4 * i + j, (8, 8))) for j in range(4))) for i in range(60)]
    yield "60 waiting prompts of 64 crops", "phi3v-tiny", lambda: abandoned(15, CHAT, *crops)

    def recordings(files: dict[str, bytes]) -> Load:
        route = "/v1/audio/transcriptions"
        return lambda server: [reply.status_code for reply in server.post_at_once(route, 4, files=files)]

    yield "4 recordings of 3,590 s", "whisper-tiny", lambda: recordings({"file": costly.silent_flac(3590)})


def stream_forever(url: str, model: str, longest_pause: Any) -> None:
    """Streams answers without end, and records the longest wait for a chunk in `longest_pause`.

    This is the other client, which runs in a separate process. Its waits for first tokens count too.
    """
    ask: dict[str, Any] = {"json": ENDLESS | {"stream": True, "max_tokens": 400}}
    # This server runs one sequence at a time, and this client must keep that slot.
    if model.startswith("phi"):
        ask["json"]["max_tokens"] = 16_000
    route = TEXT
    if model.startswith("whisper"):
        route, ask = "/v1/audio/transcriptions", {"files": {"file": costly.silent_flac(10)}}
    last = time.monotonic()
    with httpx.Client(base_url=url, headers={"Authorization": "Bearer secret"}, timeout=None) as client:
        while True:
            with client.stream("POST", route, **ask) as reply:
                reply.raise_for_status()
                for _ in reply.iter_raw():
                    longest_pause.value = max(longest_pause.value, time.monotonic() - last)
                    last = time.monotonic()


@contextmanager
def beside_a_stream(server: Server, model: str) -> Iterator[Any]:
    """Runs the streaming client during the block, and yields the shared value of its longest pause."""
    context = multiprocessing.get_context("fork")
    pause = context.Value("d", 0.0)
    client = context.Process(target=stream_forever, args=(server.url, model, pause))
    client.start()
    try:
        wait_for(lambda: pause.value)
        time.sleep(0.3)
        pause.value = 0.0
        yield pause
        time.sleep(0.2)
        assert client.is_alive(), "the other client was refused"
    finally:
        client.kill()
        client.join()


def measure(server: Server, model: str, name: str, load: Load) -> None:
    """Runs one load, and prints the stream's longest pause, the CPU time, the memory and the statuses."""
    processes = psutil.Process(server.process.pid), server.core

    def cpu_seconds() -> float:
        """Returns the CPU time of the server, the engine and the decoder processes that have ended."""
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    cpu = "-"
    if name in costly.BAD_LISTS:  # CPU time is measured without the stream, which would add to it.
        server.wait_until_idle()
        before = cpu_seconds()
        load(server)
        cpu = f"{cpu_seconds() - before:.2f}"
    with beside_a_stream(server, model) as pause, server.watching_memory() as growth:
        resident = sum(process.memory_info().rss for process in processes)
        statuses = Counter(load(server))
    listed = ", ".join(f"{count} x {status}" for status, count in sorted(statuses.items()))
    memory = f"{growth() >> 20:>6} {(resident + growth()) >> 20:>6}"
    print(f"{name:42} {pause.value:6.2f} {cpu:>6} {memory}  {listed}", flush=True)


def main(words: list[str]) -> None:
    print(f"{'Load':42} {'Pause':>6} {'CPU s':>6} {'+MiB':>6} {'Peak':>6}  Statuses")
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0), backlog=99) as silent,
    ):
        chosen = [
            load for load in loads(silent.getsockname()[1]) if not words or any(w in load[0] for w in words)
        ]
        for model in dict.fromkeys(model for _, model, _ in chosen):
            flags = ["--dtype=float32", f"--max-queue-bytes={QUEUE_BYTES}", *FLAGS[model]]
            with serving(checkpoints.build(model, Path(folder, model)), *flags) as server:
                for process in psutil.Process(server.process.pid), server.core:
                    cap = process.memory_info().vms + ADDRESS_SPACE
                    resource.prlimit(process.pid, resource.RLIMIT_AS, (cap, cap))
                measure(server, model, f"nothing, on {model}", lambda _: time.sleep(2) or [])
                for name, load_model, make in chosen:
                    if load_model == model:
                        measure(server, model, name, make())


if __name__ == "__main__":
    main(sys.argv[1:])
