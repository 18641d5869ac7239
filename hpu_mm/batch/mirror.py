"""Writes a growing file so that a later run can tell what a crash left from what a person changed.

Each byte reaches a private copy before it reaches the file. After any crash the file is therefore a prefix of
its copy, and a file that is not a prefix has been edited.
"""

import io
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hpu_mm.utils import files


class MirroredFile:
    """A mirrored file is a user's file, with its copy in `folder`. The caller holds a lock on that folder."""

    def __init__(self, path: Path, folder: Path) -> None:
        self._path = path
        self.copy = folder / "written"
        self._next_copy = folder / "writing"  # This file holds the new content while the old is replaced.
        self._stamp: tuple[int, ...] | None = None  # the state in which this object last left the file

    def is_unedited(self) -> bool:
        if not self._path.exists() or _is_prefix(self._path, self.copy):
            return True
        if not _is_prefix(self._path, self._next_copy):
            return False
        self._next_copy.replace(self.copy)  # A run was killed just after it had replaced the file.
        return True

    def replace(self, lines: Iterable[bytes]) -> None:
        """Replaces the file atomically."""
        _write(self._next_copy, "wb", lines)
        with self._next_copy.open("rb") as copy, files.replacing(self._path, self.copy.parent) as file:
            shutil.copyfileobj(copy, file)
        self._next_copy.replace(self.copy)
        self._stamp = self._current_stamp()

    def append(self, line: bytes) -> None:
        """Adds a line, unless another program has saved or removed the file since `replace`."""
        if self._stamp == self._current_stamp():
            _write(self.copy, "ab", [line])
            _write(self._path, "ab", [line])
            self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, ...]:
        with suppress(FileNotFoundError):
            status = self._path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return ()


def _write(path: Path, mode: str, lines: Iterable[bytes]) -> None:
    with path.open(mode) as file:
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())


def _is_prefix(path: Path, copy: Path) -> bool:
    """Tells whether a file holds the first bytes of `copy`, apart from the zeros that a power cut leaves."""
    with path.open("rb") as file, copy.open("rb") if copy.exists() else io.BytesIO() as original:
        while chunk := file.read(2**20):
            expected = original.read(len(chunk)).ljust(len(chunk), b"\0")
            if chunk != expected and any(a not in (0, b) for a, b in zip(chunk, expected, strict=True)):
                return False
    return True
