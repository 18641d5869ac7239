"""This module runs slow or unsafe decoders in child processes, under limits on CPU time and memory.

Every job gets a fresh process, so nothing that a hostile file does to a decoder reaches another request. The
process is killed when its request ends, and on Linux also when its parent dies.
"""

import os
import selectors
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hpu_mm import env
from hpu_mm.errors import ComputeError
from hpu_mm.multimodal.pools import MAX_PARALLEL_JOBS, raise_if_cancelled
from hpu_mm.multimodal.sources import FileContent, open_file

_LAUNCHER = str(Path(__file__).with_name("decoder_launcher.py"))
_WALL_SECONDS_PER_CPU_SECOND = 6  # This ends a decoder that hangs without using CPU time.
_POLL_SECONDS = 0.05
_READ_BYTES = 2**16
_process_slots = threading.BoundedSemaphore(MAX_PARALLEL_JOBS)


class DecoderResult(NamedTuple):
    """A decoder result holds the exit status and the standard output of an isolated decoder."""

    status: int
    output: bytearray

    @property
    def was_killed(self) -> bool:
        """Returns whether a signal ended the decoder, as happens when it runs out of time or crashes."""
        return self.status < 0


class IsolatedDecoder:
    """An isolated decoder runs a Python script in a child process, with one media file as standard input.

    The file is seekable, so the script can read only the parts that it needs, such as one page of a PDF.
    """

    def __init__(self, script: str | Path, file: FileContent) -> None:
        self._script = script
        self._file = file

    def run(self, arguments: Sequence[int], cpu_seconds: int, memory_bytes: int) -> DecoderResult:
        """Runs the script once a process slot is free, and returns its exit status and its output.

        The script may use `memory_bytes`, and enough on top of that for two copies of the file. A script that
        fails or is killed shows only in the status. If the request ends meanwhile, `RequestError` is raised.
        """
        file = self._file
        with (
            _process_slot(),
            open_file(file) if isinstance(file, Path) else nullcontext(self._temporary_copy) as stdin,
        ):
            limits = cpu_seconds, memory_bytes + 2 * os.fstat(stdin.fileno()).st_size
            command = [sys.executable, _LAUNCHER, os.getpid(), *limits, self._script, *arguments]
            with subprocess.Popen(
                list(map(str, command)),
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                # NumPy's BLAS allocates a buffer for each thread, which would count against the memory limit.
                env=env.child_environment() | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            ) as process:
                try:
                    output = _collect_output(process, _WALL_SECONDS_PER_CPU_SECOND * cpu_seconds)
                finally:
                    process.kill()
        return DecoderResult(process.returncode, output)

    @cached_property
    def _temporary_copy(self) -> BinaryIO:
        """Writes a file that came as bytes to a nameless temporary file, which all later runs share."""
        assert isinstance(self._file, bytes)
        try:
            with ExitStack() as cleanup:
                copy = cleanup.enter_context(tempfile.TemporaryFile())
                copy.write(self._file)
                copy.flush()
                weakref.finalize(self, cleanup.pop_all().close)
        except OSError as error:
            raise ComputeError(
                f"the file cannot be copied to a temporary file for decoding: {error.strerror}; "
                "free disk space, or set TMPDIR"
            ) from error
        return copy


@contextmanager
def _process_slot() -> Iterator[None]:
    """Waits until fewer than the maximum number of decoder processes run, and holds a slot for one more."""
    while not _process_slots.acquire(timeout=_POLL_SECONDS):
        raise_if_cancelled()
    try:
        yield
    finally:
        _process_slots.release()


def _collect_output(process: "subprocess.Popen[bytes]", wall_seconds: float) -> bytearray:
    """Reads a child's standard output until the child exits, the time runs out or the job is cancelled."""
    assert process.stdout is not None
    deadline = time.monotonic() + wall_seconds
    output = bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while time.monotonic() < deadline:
            raise_if_cancelled()
            if not selector.select(_POLL_SECONDS):
                continue
            if chunk := os.read(process.stdout.fileno(), _READ_BYTES):
                output += chunk
            elif process.poll() is None:  # The child has closed its output and is about to exit.
                time.sleep(0.001)
            else:
                break
    return output
