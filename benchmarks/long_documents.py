"""Measures `generate --per-page` on a scanned PDF of 30 and of 300 pages, and resumes it after `kill -9`.

    python -m benchmarks.long_documents [--model MODEL] [--pages 30 300] [--kill] [FLAGS OF GENERATE]

The default model is a tiny one, so that the host's share of the time and the memory is as large as it gets.
Memory is the proportional set size of all the command's processes, which counts shared pages once.
"""

import argparse
import csv
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image, ImageDraw, ImageFont

from tests.support import checkpoints

A4_AT_150_DPI = 1240, 1754
GOODS = ("paper", "toner", "cables", "chairs", "lamps", "coffee", "screens", "folders", "pens", "desks")
PROMPT = "What is this invoice for, and what is its total?"
POLL_SECONDS = 0.2
MIB = 2**20


class Run(NamedTuple):
    first_row_seconds: float  # since the command started
    page_seconds: float  # from the first row to the last
    peak_memory: int
    peak_temporary: int  # the bytes of temporary files, including nameless ones


def scanned_page(number: int) -> Image.Image:
    """Returns an invoice with a scanner's noise, which takes about 0.5 MB as a JPEG."""
    rng = random.Random(number)
    prices = {name: rng.randrange(5, 900) for name in rng.sample(GOODS, 4)}
    lines = [f"INVOICE {1000 + number}", "", *(f"{name}: ${price}" for name, price in prices.items())]
    page = Image.new("L", A4_AT_150_DPI, 235)
    text = "\n".join([*lines, "", f"Total: ${sum(prices.values())}"])
    ImageDraw.Draw(page).multiline_text((120, 150), text, 20, ImageFont.load_default(72), spacing=40)
    noise = np.random.default_rng(number).integers(-18, 19, A4_AT_150_DPI[::-1])
    return Image.fromarray((np.asarray(page) + noise).astype(np.uint8))


def write_scan(path: Path, num_pages: int) -> None:
    first, *others = map(scanned_page, range(1, num_pages + 1))
    first.save(path, save_all=True, append_images=others, resolution=150)


def count_rows(output: Path) -> int:
    with suppress(FileNotFoundError), output.open(encoding="utf-8-sig", newline="") as file:
        return max(0, sum(1 for _ in csv.reader(file)) - 1)
    return 0


def usage(root: psutil.Process, temporary: Path) -> tuple[int, int]:
    """Returns the memory of a process and its descendants, and the bytes of their temporary files."""
    memory = 0
    paths = list(temporary.rglob("*"))
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                memory += process.memory_full_info().pss
                descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
                paths += (x for x in descriptors if x.readlink().is_relative_to(temporary))
    sizes = {}
    for path in paths:
        with suppress(OSError):
            sizes[path.stat().st_ino] = path.stat().st_size if path.is_file() else 0
    return memory, sum(sizes.values())


def run(command: list[str], output: Path, kill_at: int | None = None) -> Run:
    """Runs the command to its end, or kills it once the output has `kill_at` rows."""
    started = time.monotonic()
    seen: dict[int, float] = {}  # the time at which the output first had each number of rows
    rows_before = count_rows(output)
    peaks = (0, 0)
    with tempfile.TemporaryDirectory() as temporary:
        environment = os.environ | {"TMPDIR": temporary}
        with subprocess.Popen([*command, "--output", str(output)], env=environment) as process:
            watched = psutil.Process(process.pid)
            while process.poll() is None:
                time.sleep(POLL_SECONDS)
                memory, files = usage(watched, Path(temporary))
                peaks = max(peaks[0], memory), max(peaks[1], files)
                if (rows := count_rows(output)) > rows_before:
                    seen.setdefault(rows, time.monotonic())
                if kill_at and rows >= kill_at:
                    process.kill()
    if process.returncode != (-signal.SIGKILL if kill_at else 0):
        sys.exit(f"the command ended with the status {process.returncode}")
    first, last = min(seen), max(seen)
    return Run(seen[first] - started, (seen[last] - seen[first]) / max(1, last - first), *peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", help="default: a tiny random checkpoint of SmolVLM's family")
    parser.add_argument("--pages", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--kill", action="store_true", help="also kill a run halfway, resume it and compare")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the PDFs and the rows in FOLDER")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if not (model := arguments.model):
            checkpoints.build("smolvlm2-tiny", model := Path(scratch, "model"))
        for count in arguments.pages:
            write_scan(scan := folder / f"scan-{count}.pdf", count)
            command = [sys.executable, "-m", "hpu_mm", "generate", str(model), "--input", str(scan)]
            command += ["--per-page", "--prompt", PROMPT, "--max-tokens=24", "--strict", *flags]
            whole = run(command, output := folder / f"whole-{count}.csv")
            print(
                f"{count} pages ({scan.stat().st_size / MIB:.0f} MiB): {count_rows(output)} rows, the first "
                f"after {whole.first_row_seconds:.1f} s, then {whole.page_seconds:.3f} s a page; at most "
                f"{whole.peak_memory / MIB:.0f} MiB of memory and {whole.peak_temporary} temporary bytes",
                flush=True,
            )
            if arguments.kill:
                run(command, resumed := folder / f"resumed-{count}.csv", kill_at=count // 2)
                rows_left = count_rows(resumed)
                run(command, resumed)
                verdict = "are equal" if resumed.read_bytes() == output.read_bytes() else "DIFFER"
                print(f"killed at {rows_left} rows and resumed: the files {verdict}", flush=True)


if __name__ == "__main__":
    main()
