"""Reads text in the encodings that editors and spreadsheets save, and writes files atomically."""

import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from hpu_mm.errors import ConfigError

DRAFT_PREFIX = ".hpu-mm-"  # The temporary folders of `replacing` start with this.


def read_text(path: str | Path, what: str) -> str:
    """Returns a file's text, with plain newlines. `what` names the kind of file in error messages."""
    return decode_text(read_bytes(path, what))


def read_bytes(path: str | Path, what: str) -> bytes:
    """Returns a file's bytes, or raises a `ConfigError` in which `what` names the kind of file."""
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"{what} {path} cannot be read: {error.strerror}; check the path") from error


def sha256_of(file: BinaryIO) -> bytes:
    digest = hashlib.sha256()
    for chunk in iter(lambda: file.read(2**20), b""):
        digest.update(chunk)
    return digest.digest()


def decode_text(content: bytes) -> str:
    """Decodes the bytes of a text file, and turns the line ends of Windows and old Macs into newlines.

    A byte order mark decides the encoding. Without one, UTF-8 is tried first, and then Windows-1252.
    """
    from bs4 import UnicodeDammit  # Unlike a statistical detector, this class never misreads valid UTF-8.

    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")  # Ctrl-Z ends a DOS file.


def without_byte_order_mark(content: bytes) -> bytes:
    from bs4.dammit import EncodingDetector

    return EncodingDetector.strip_byte_order_mark(content)[0]


def utf8_lines(file: BufferedReader) -> Iterator[bytes]:
    """Yields a text file's lines as UTF-8, without line ends or byte order marks.

    A UTF-8 file is streamed and not decoded, so a damaged line affects no other. UTF-16 is read whole.
    """
    from bs4.dammit import EncodingDetector

    _, encoding = EncodingDetector.strip_byte_order_mark(file.peek())
    for chunk in file if encoding in (None, "utf-8") else [decode_text(file.read()).encode()]:
        yield from map(without_byte_order_mark, chunk.splitlines())


def without_code_fence(text: str) -> str:
    """Removes the Markdown code fence around a text that was copied from a chat or a README.

    The fence's first line becomes an empty one, so that line numbers in error messages stay right.
    """
    fenced = re.fullmatch(r"(\s*)```\w*[ \t]*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def write_text(path: str | Path, text: str) -> None:
    """Writes a UTF-8 file atomically: a reader, even after a crash, finds all the old text or all the new."""
    target = Path(path).expanduser()
    content = text.encode(errors="backslashreplace")
    try:
        if target.exists() and not target.is_file():  # A device or a pipe, as /dev/stdout is, stays in place.
            target.write_bytes(content)
            return
        target.resolve().parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            file.write(content)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}; choose another path") from error


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Opens a temporary file that atomically replaces `path`, with the same permissions, on a clean exit.

    The temporary file lies under the folder `scratch`, or else beside `path`.
    """
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=scratch or target.parent, prefix=DRAFT_PREFIX) as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def require_distinct(outputs: Iterable[str | Path], inputs: Iterable[str | Path] = ()) -> None:
    """Raises if an output file is also an input or another output, even through a link or another path."""
    taken = set(map(_identity, inputs))
    for path in outputs:
        if (identity := _identity(path)) is not None and identity in taken:
            raise ConfigError(f"{path} is named twice; inputs and outputs must be different files")
        taken.add(identity)


def _identity(path: str | Path) -> Hashable:
    """Returns a value that is equal for all the paths of one file.

    A terminal or other character device gives None, because it may be both an input and an output.
    """
    try:
        resolved = Path(path).expanduser().resolve()
        if not resolved.exists():
            return resolved
        status = resolved.stat()
    except (OSError, ValueError, RuntimeError):  # The argument is a URL or inline text, and not a path.
        return None
    return None if stat.S_ISCHR(status.st_mode) else (status.st_dev, status.st_ino)


def require_folder(path: str) -> None:
    """Creates the folder `path` if it is missing, and raises unless a file can be written in it."""
    try:
        (folder := Path(path).expanduser()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}; choose another folder") from error


def require_writable(path: str | Path) -> None:
    """Raises if `path` is a folder or its folder is not writable. Creates that folder if it is missing."""
    if (target := Path(path).expanduser()).is_dir():
        raise ConfigError(f"{path} is a folder; give a file")
    if target.is_file() or not target.exists():
        require_folder(str(target.parent))
