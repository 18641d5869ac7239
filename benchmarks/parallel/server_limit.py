"""Measures the CPU time that the one server process spends on a request, which limits a host's engines.

    python -m benchmarks.parallel.server_limit [ENGINES]

The server is real, with eight engines by default. Each engine is a stand-in that gives every open request a
token each 18 ms and computes nothing, so that two cores can bring the load of eight cards. The model has
Llama 3.2 Vision's chat template and tiles, but a small vocabulary. Run it on an idle machine.

Text is handled under Python's GIL, so one core's time is the limit there. A photo is decoded and resized
outside the GIL, in as many threads as the host's cores and `max_decode_pixels` allow.
"""

import resource
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil

from benchmarks.parallel.load import chat, seconds_to_answer, serve_with, serving
from benchmarks.step_rate import photos
from hpu_mm.engine import process
from hpu_mm.engine.core import EngineCore
from hpu_mm.engine.protocol import SequenceUpdate
from hpu_mm.step import SampledToken

MODULE = "benchmarks.parallel.server_limit"
STEP_SECONDS = 0.018
ANSWER_TOKENS = 160  # This is the mean of the planner's default traffic.
QUESTION = "Tell me about the history of this place. " * 15


def use_waiting_core() -> None:
    """Makes the engine core answer each request with one of its prompt's letters, a token a step."""
    tokens_left: dict[str, tuple[SampledToken, int]] = {}

    def add(core, request_id, request, *_):
        tokens_left[request_id] = SampledToken(request.token_ids[-60]), request.params.max_tokens

    def step(core):
        time.sleep(STEP_SECONDS - time.monotonic() % STEP_SECONDS)
        now, updates = time.time(), []
        for key, (token, left) in list(tokens_left.items()):
            updates.append(
                SequenceUpdate(key, 0, token, None if left > 1 else "length", None, None, now, 0, 0)
            )
            tokens_left[key] = token, left - 1
            if left == 1:
                del tokens_left[key]
        return updates

    EngineCore.add, EngineCore.step = add, step
    EngineCore.abort = lambda core, request_id, index: tokens_left.pop(request_id, None)
    EngineCore.has_work = property(lambda core: bool(tokens_left))


def texts(count: int, max_tokens: int, stream: bool) -> list[bytes]:
    return [chat([{"role": "user", "content": f"{n} {QUESTION}"}], max_tokens, stream) for n in range(count)]


def loads() -> dict[str, tuple[list[bytes], int]]:
    """Returns the bodies and the number of clients of each load."""
    from tests.support.inputs.costly import with_images

    pictured = []
    for photo in photos():
        (message,) = with_images(photo)["messages"]
        content = [*message["content"], {"type": "text", "text": QUESTION}]
        pictured.append(chat([message | {"content": content}], 1, stream=False))
    return {
        "Text, 1 token": (texts(1500, 1, stream=False), 64),
        f"Text, {ANSWER_TOKENS} tokens, whole": (texts(2048, ANSWER_TOKENS, stream=False), 1024),
        f"Text, {ANSWER_TOKENS} tokens, 128 streams": (texts(256, ANSWER_TOKENS, stream=True), 128),
        f"Text, {ANSWER_TOKENS} tokens, 256 streams": (texts(512, ANSWER_TOKENS, stream=True), 256),
        f"Text, {ANSWER_TOKENS} tokens, 1,024 streams": (texts(2048, ANSWER_TOKENS, stream=True), 1024),
        f"A 12-megapixel JPEG of {len(photo) / 1e6:.1f} MB, 1 token": (list(islice(cycle(pictured), 32)), 2),
    }


def build_model(folder: Path) -> Path:
    from tests.support.checkpoints import BUILDERS

    tiny = BUILDERS["mllama-tiny"]
    tiny(folder, 0, vision=tiny.keywords["vision"] | {"image_size": 560})
    return folder


def cpu_seconds(server: psutil.Process) -> tuple[float, float]:
    """Returns the CPU time of the whole process, and that of its main thread, which runs the event loop."""
    main_thread = next(thread for thread in server.threads() if thread.id == server.pid)
    return sum(server.cpu_times()[:2]), main_thread.user_time + main_thread.system_time


def measure(engines: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    flags = "--max-model-len=1024", "--max-num-seqs=128", "--limit-mm-per-prompt=image=1"
    flags += "--num-gpu-blocks-override=2400", f"--data-parallel-size={engines}"
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(MODULE, build_model(Path(folder)), *flags) as server,
    ):
        watched = psutil.Process(server.process.pid)
        print("| Load | Requests/s reached | CPU a request | In the event loop | Requests/s of one core |")
        for name, (bodies, clients) in loads().items():
            before = cpu_seconds(watched)
            rate = len(bodies) / seconds_to_answer(server, bodies, clients)
            whole, loop = (
                (end - start) / len(bodies) for start, end in zip(before, cpu_seconds(watched), strict=True)
            )
            print(
                f"| {name} | {rate:.0f} | {1e3 * whole:.1f} ms | {1e3 * loop:.1f} ms | {1 / whole:.1f} |",
                flush=True,
            )


def main() -> None:
    """Runs an engine's process with the waiting core."""
    use_waiting_core()
    process.main()


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        sys.exit(serve_with(MODULE))
    measure(int(sys.argv[1]) if sys.argv[1:] else 8)
