"""Where a media item comes from. A string is never opened: it first becomes a `Url` or a `Path`."""

import base64
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO
from urllib import parse, request

from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.multimodal.pools import raise_if_cancelled
from hpu_mm.utils.files import sha256_of
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.utils.validation import is_number

_SCHEMES = ("data:", "file:", "http:", "https:")
_MAX_URL_CHARS = 2**15  # but for a data URL
# `unquote` would make an object for each escape.
_PERCENT_ESCAPES = {f"%{byte:02{case}}".encode(): bytes([byte]) for byte in b"+/=\r\n " for case in "xX"}
_URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")
_BASE64_SLICE = 2**20


@dataclass(frozen=True)
class Url:
    url: str

    @property
    def scheme(self) -> str:
        return self.url[:8].partition(":")[0].lower()

    @property
    def is_remote(self) -> bool:
        return self.scheme in ("http", "https")


class Origin(Enum):
    """Who wrote a request, which decides what a string without a scheme means."""

    CALLER = auto()  # the Python API or the command line: a path
    BATCH_FILE = auto()  # a file: URL, and so only under `allowed_local_media_path`
    HTTP = auto()  # a malformed URL

    def url(self, text: str) -> Url:
        if len(text) > _MAX_URL_CHARS and Url(text).scheme != "data":
            raise RequestError(
                f"a URL has over {_MAX_URL_CHARS:,} characters; base64 must start with data:image/png;base64,"
            )
        if self is Origin.BATCH_FILE and not _has_scheme(text):
            path = os.path.expanduser(text)  # noqa: PTH111 - Path's raises for an unknown user
            return Url(f"file:{parse.quote(path, errors='replace')}")
        return Url(text)

    def typed(self, source: Any) -> Any:
        """With each string as a `Url` or a `Path`."""
        return map_leaves(self._typed, source)

    def _typed(self, leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        return Path(leaf) if self is Origin.CALLER and not _has_scheme(leaf) else self.url(leaf)


def map_leaves(function: Callable[[Any], Any], source: Any, levels: int = 2) -> Any:
    """A video nests its sources in ([frames], options)."""
    if levels and _is_nested(source):
        return type(source)(map_leaves(function, part, levels - 1) for part in source)
    return function(source)


def leaves(source: Any, levels: int = 2) -> Iterator[Any]:
    """The source itself, or its frames."""
    if levels and _is_nested(source):
        for part in source:
            yield from leaves(part, levels - 1)
    else:
        yield source


def _is_nested(source: Any) -> bool:
    return type(source) in (list, tuple) and bool(source) and not is_number(source[0])


def _has_scheme(text: str) -> bool:
    return text[:8].lower().startswith(_SCHEMES)


class _Stoppable:
    def read(self, size: int | None = -1, /) -> bytes:
        raise_if_cancelled()
        return super().read(size)  # type: ignore[misc]


class _BytesReader(_Stoppable, io.BytesIO):
    pass


class _FileReader(_Stoppable, io.BufferedReader):
    pass


@dataclass(frozen=True)
class MediaFile:
    """An encoded file. One on disk stays there until it is decoded."""

    content: bytes | Path
    size: int

    @classmethod
    def of(cls, source: Any, config: EngineConfig) -> "MediaFile | None":
        """None if `source` is not bytes, a path or a `Url`. A remote one must have been downloaded."""
        if isinstance(source, Url):
            source = _resolve(source, config)
        if isinstance(source, os.PathLike):
            file = _on_disk(Path(source), config.max_media_bytes)
        elif isinstance(source, bytes | bytearray):
            file = cls(bytes(source), len(source))
        else:
            return None
        check_file_size(file.size, config)
        if not file.size:
            raise RequestError("it is empty; send a complete file")
        return file

    def open(self) -> BinaryIO:
        if isinstance(self.content, bytes):
            return _BytesReader(self.content)
        try:
            return _FileReader(io.FileIO(self.content))
        except OSError as error:
            raise _unreadable(self.content, error) from error

    @property
    def is_pdf(self) -> bool:
        """Readers let its header start anywhere in the first kilobyte. An image's signature has no text."""
        with self.open() as file:
            before, header, _ = file.read(1024).partition(b"%PDF-")
        return bool(header) and b"\0" not in before

    @cached_property
    def digest(self) -> bytes:
        """The hash of its content, which is computed once for all the pages of a document."""
        with self.open() as file:
            return sha256_of(file)


def check_file_size(size: int, config: EngineConfig) -> None:
    if size > config.max_media_bytes:
        raise RequestError(
            f"it is larger than {format_bytes(config.max_media_bytes)}; "
            "send a smaller file, or raise max_media_bytes"
        )


def can_be_read_twice(source: Any) -> bool:
    """At no cost: not a download, nor a pipe."""
    if isinstance(source, Url):
        return not source.is_remote
    with suppress(TypeError, OSError, ValueError):
        return not isinstance(source, os.PathLike) or stat.S_ISREG(Path(source).stat().st_mode)
    return True


def _on_disk(path: Path, max_bytes: int) -> MediaFile:
    try:
        path = path.expanduser()
        if path.is_file():
            return MediaFile(path, path.stat().st_size)
        with path.open("rb") as pipe:
            content = pipe.read(max_bytes + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise _unreadable(path, error) from error
    return MediaFile(content, len(content))


def _unreadable(path: Path, error: Exception) -> RequestError:
    return RequestError(f"{str(path)[:300]} cannot be read: {getattr(error, 'strerror', error)}")


def _resolve(source: Url, config: EngineConfig) -> bytes | Path:
    assert not source.is_remote
    if source.scheme == "data":
        return _decode_data(source.url)
    if source.scheme == "file":
        return _allowed_path(source.url, config.allowed_local_media_path)
    raise RequestError("its URL must start with data:, file:, http: or https:")


def _decode_data(url: str) -> bytes:
    """A slice at a time, as each of these calls holds the GIL."""
    start = url.find(",") + 1
    if url[max(0, start - 8) : start].lower() != ";base64,":
        raise RequestError("a data URL must look like data:image/png;base64,...")
    decoded = io.BytesIO()
    digits = b""
    try:
        while start < len(url):
            end = start + _BASE64_SLICE
            if (cut_escape := url.find("%", end - 2, end)) >= 0:
                end = cut_escape
            digits += _plain_digits(url[start:end].encode("ascii"))
            start = end
            whole = len(digits) // 4 * 4
            decoded.write(base64.b64decode(digits[:whole], validate=True))
            digits = digits[whole:]
        decoded.write(base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True))
    except ValueError as error:
        raise RequestError("its data is not valid base64; encode the file again") from error
    return decoded.getvalue()


def _plain_digits(text: bytes) -> bytes:
    if b"%" in text:
        for escape, byte in _PERCENT_ESCAPES.items():
            text = text.replace(escape, byte)
    return text.translate(_URL_SAFE_ALPHABET, delete=b" \t\r\n=")


def _allowed_path(url: str, allowed_folder: str | None) -> Path:
    if allowed_folder is None:
        raise RequestError(
            "file: URLs are off; set allowed_local_media_path to the folder that they may read"
        )
    try:
        path = Path(request.url2pathname(parse.urlsplit(url).path)).resolve()
        if not path.is_relative_to(Path(allowed_folder).expanduser().resolve()):
            raise RequestError("its file is outside allowed_local_media_path; move it there")
        if not path.is_file():  # a pipe would never end
            raise RequestError("its file does not exist; check the URL")
    except RequestError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError("its file: URL is not a valid path; check it") from error
    return path
