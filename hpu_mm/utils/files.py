"""Reads text as editors and spreadsheets save it, and writes files whole or not at all."""

import hashlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hpu_mm.errors import ConfigError


def read_text(path: str | Path, what: str) -> str:
    """With plain newlines and no byte order mark. `what` names the kind of file in errors."""
    return decode_text(read_bytes(path, what), f"{what} {path}")


def read_bytes(path: str | Path, what: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"{what} {path} cannot be read: {error.strerror}") from error


def sha256_of(file: BinaryIO) -> bytes:
    digest = hashlib.sha256()
    for chunk in iter(lambda: file.read(2**20), b""):
        digest.update(chunk)
    return digest.digest()


def decode_text(content: bytes, name: str) -> str:
    from bs4 import UnicodeDammit  # unlike a statistical detector, it never misreads valid UTF-8

    if not content:
        return ""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or not (decoded.original_encoding or "utf").startswith(("utf", "windows-1252")):
        raise ConfigError(f"{name} is not a text file; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def without_code_fence(text: str) -> str:
    """Blanks the fence around a text that was copied from a chat or a README.

    The lines keep their numbers.
    """
    fenced = re.fullmatch(r"(\s*)```\w*[ \t]*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def write_text(path: str | Path, text: str) -> None:
    """A reader, or a crash, finds either the old content or all of the new."""
    target = Path(path).expanduser().resolve()
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
            target.write_text(text, encoding="utf-8")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as file:
            file.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}; choose another path") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the old one's place and permissions once it is whole."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".hpu-mm-") as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def require_distinct(outputs: Iterable[str | Path], inputs: Iterable[str | Path] = ()) -> None:
    """Refuses an output that is also an input or another output, by any of its names."""
    taken = set(map(_identity, inputs))
    for path in outputs:
        if (identity := _identity(path)) is not None and identity in taken:
            raise ConfigError(f"{path} is named twice; inputs and outputs must be different files")
        taken.add(identity)


def _identity(path: str | Path) -> Hashable:
    """Returns a value that all the names of one file share, or None for a terminal, which is both ends."""
    try:
        resolved = Path(path).expanduser().resolve()
        if not resolved.exists():
            return resolved
        status = resolved.stat()
    except (OSError, ValueError, RuntimeError):  # a URL, or a text in place of a file's name
        return None
    return None if stat.S_ISCHR(status.st_mode) else (status.st_dev, status.st_ino)


def require_folder(path: str) -> None:
    """Makes it, and tries writing there."""
    try:
        (folder := Path(path).expanduser()).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}; choose another folder") from error


def require_writable(path: str | Path) -> None:
    if (target := Path(path).expanduser()).is_dir():
        raise ConfigError(f"{path} is a folder; give a file")
    if target.is_file() or not target.exists():
        require_folder(str(target.parent))
