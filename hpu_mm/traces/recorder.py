"""Appends a row to a trace file for each finished sequence.

The file can be read while it is being recorded, and a restarted engine continues it.
"""

import fcntl
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpu_mm.errors import ConfigError
from hpu_mm.request import UNTIL_THE_END
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.traces.trace_file import FORMAT, HEADER, Arrival, is_torn

logger = logging.getLogger(__name__)

_HEADER = HEADER.encode()


def arrival_of(sequence: Sequence, time: float) -> Arrival:
    """Returns the trace row for a finished sequence whose request arrived at `time`, in seconds."""
    prompt = len(sequence.request.token_ids)
    spans = sequence.request.spans
    media_tokens = tuple(len(span.positions) or 1 for span in spans)
    return Arrival(
        arrival_s=time,
        text_tokens=prompt - sum(media_tokens),
        image_tokens=media_tokens,
        output_tokens=sequence.num_output_tokens,
        image_tiles=tuple(span.media.num_blocks for span in spans),
        cross_pages=sum(span.media.num_blocks for span in spans if span.end == UNTIL_THE_END),
        cached_tokens=sequence.num_cached_tokens or 0,
    )


class TraceRecorder:
    """A trace recorder appends rows to one trace file, which several processes may share.

    Constructing it creates the file, or cuts a partly written row off an existing trace. It raises
    `ConfigError` if the file cannot be written or is not a recorded trace.
    """

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser()
        self._has_failed = False
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._locked() as file:
                if self._path.is_file():
                    self._repair(file)
        except OSError as error:
            raise ConfigError(f"record_trace {path} cannot be written: {error.strerror}") from error

    def add(self, row: Arrival) -> None:
        """Appends a row. If the write fails, the row is dropped, and the first such failure is logged."""
        cells = [" ".join(map(str, cell)) if isinstance(cell, tuple) else str(cell) for cell in row[1:]]
        line = ",".join([f"{row.arrival_s:.4f}", *cells, str(FORMAT)]) + "\n"
        try:
            with self._locked() as file:
                _append(file, line.encode() if file.seek(0, io.SEEK_END) else _HEADER + line.encode())
        except OSError as error:  # A full disk must not fail a request.
            if not self._has_failed:
                logger.error("The trace %s is losing rows: %s", self._path, error.strerror)
            self._has_failed = True

    @contextmanager
    def _locked(self) -> Iterator[io.FileIO]:
        """Opens the file for appending under an exclusive lock, because replicas may share the file."""
        with self._path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def _repair(self, file: io.FileIO) -> None:
        """Repairs the file so that it starts with the header and ends in a complete line.

        A crash may have left a partly written header or row, which is cut off. A file with another header is
        refused.
        """
        file.seek(0)
        first, newline, _ = file.read(1000).partition(b"\n")
        if not newline and _HEADER.startswith(first.rstrip(b"\0")):
            file.truncate(0)
            _append(file, _HEADER)
            return
        if first.strip() != _HEADER.strip():
            raise ConfigError(
                f"{self._path} is not a trace that hpu-mm recorded; give record_trace a new file"
            )
        size = file.seek(0, io.SEEK_END)
        last = b""
        while b"\n" not in last:
            file.seek(max(0, size - 2 * len(last) - 4096))
            last = file.read()
        last = last.rpartition(b"\n")[2]
        if is_torn(last):
            file.truncate(size - len(last))
        elif last:
            _append(file, b"\n")


def _append(file: io.FileIO, content: bytes) -> None:
    """Appends all of `content`, or truncates the file back to its former size and raises."""
    size = file.seek(0, io.SEEK_END)
    try:
        while content:
            content = content[file.write(content) :]
    except OSError:
        file.truncate(size)
        raise
