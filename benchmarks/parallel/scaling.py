"""Measures how many times the requests of one engine four engines serve behind one port.

    python -m benchmarks.parallel.scaling

The server, the router, the schedulers and the runners are real. The back end only waits 25 ms a step, so that
two cores can stand in for four cards. All chats share a system prompt, which must not draw them to one
engine. Run it on an idle machine. The exit status is 1 if the ratio is under 3.6.
"""

import random
import sys
import tempfile
from pathlib import Path

from benchmarks import step_rate
from benchmarks.parallel.load import chat, seconds_to_answer, serve_with, serving
from hpu_mm.engine import process

MODULE = "benchmarks.parallel.scaling"
STEP_SECONDS = 0.025
MAX_NUM_SEQS = 16
REQUESTS_PER_ENGINE = 192
MIN_RATIO = 3.6
SYSTEM = {"role": "system", "content": "Answer in a few words. " * 10}


def requests_a_second(model: Path, engines: int) -> float:
    """Returns the rate of streamed chats, with twice as many clients as the engines have sequence slots."""
    lengths = random.Random(0).choices(range(16, 49), k=REQUESTS_PER_ENGINE) * engines
    bodies = [
        chat([SYSTEM, {"role": "user", "content": f"Question {index}"}], length, stream=True)
        for index, length in enumerate(lengths)
    ]
    flags = "--dtype=float32", "--max-model-len=512", f"--max-num-seqs={MAX_NUM_SEQS}"
    with serving(MODULE, model, *flags, f"--data-parallel-size={engines}") as server:
        rate = len(bodies) / seconds_to_answer(server, bodies, 2 * MAX_NUM_SEQS * engines)
    print(f"--data-parallel-size {engines}: {rate:.1f} requests/s", flush=True)
    return rate


def compare() -> int:
    from tests.support import checkpoints

    with tempfile.TemporaryDirectory() as folder:
        model = checkpoints.build("llama-tiny", Path(folder))
        one, four = requests_a_second(model, 1), requests_a_second(model, 4)
    print(f"Four engines serve {four / one:.2f} times the requests of one")
    return int(four / one < MIN_RATIO)


def main() -> None:
    """Runs an engine's process on the waiting back end."""
    step_rate.use_waiting_back_end(STEP_SECONDS)
    process.main()


if __name__ == "__main__":
    sys.exit(serve_with(MODULE) if sys.argv[1:] else compare())
