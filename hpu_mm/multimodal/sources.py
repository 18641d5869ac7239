"""This module resolves the source of a media item (a URL, a path or bytes) to a file that can be read.

A `str` is always a URL and is never opened as a path, so a remote client cannot name a local file. Only
`Origin.CALLER` turns a string into a `Path`.
"""

import hashlib
import io
import mimetypes
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, BinaryIO
from urllib import parse, request

import pybase64

from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.multimodal.pools import JobCost, raise_if_cancelled
from hpu_mm.utils.files import sha256_of
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.utils.validation import is_number

# `Sources` maps "image", "video" or "audio" to a request's unopened items of that kind.
Sources = dict[str, list[Any]]
FileContent = bytes | Path  # This holds an encoded file; a file on disk stays there until it is decoded.

_SCHEMES = ("data:", "file:", "http:", "https:")
_MAX_URL_CHARS = 2**15  # This limits every URL except a data URL.
# Base64 needs only these escapes. `urllib.parse.unquote` would allocate an object for every escape in a URL.
_PERCENT_ESCAPES = {f"%{byte:02{case}}".encode(): bytes([byte]) for byte in b"+/=\r\n " for case in "xX"}
_URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")
_WORK_PER_FILE_BYTE = 16  # A file may consist of tiny chunks or packets, which Python parses one at a time.
_TEXT_SUFFIXES = ".txt .text .md .markdown .rst .csv .tsv .json .yaml .yml .xml .html .htm .log .srt .vtt"
_KINDS = {  # Python's mimetypes module does not know these extensions on every system.
    **dict.fromkeys((".pdf", ".heic", ".heif", ".avif", ".webp", ".jfif"), "image"),
    **dict.fromkeys((".mkv", ".m4v", ".ts"), "video"),
    **dict.fromkeys((".m4a", ".flac", ".ogg", ".opus", ".amr", ".caf"), "audio"),
    **dict.fromkeys(_TEXT_SUFFIXES.split(), "text"),
}


class Origin(Enum):
    """An origin says who wrote a request, which decides what a string without a URL scheme means."""

    CALLER = auto()  # In the Python API and on the command line, such a string is a path.
    BATCH_FILE = auto()  # In a batch file it is a file: URL, which `allowed_local_media_path` restricts.
    HTTP = auto()  # Over HTTP it is a malformed URL.

    def url(self, text: str) -> str:
        """Checks a URL's length and returns the URL. A bare path in a batch file becomes a file: URL."""
        if len(text) > _MAX_URL_CHARS and url_scheme(text) != "data":
            raise RequestError(
                f"a URL has over {_MAX_URL_CHARS:,} characters; base64 must start with data:image/png;base64,"
            )
        if self is Origin.BATCH_FILE and not _has_scheme(text):
            path = os.path.expanduser(text)  # noqa: PTH111 - Path.expanduser raises for an unknown user
            return f"file:{parse.quote(path, errors='replace')}"
        return text

    def typed(self, source: Any) -> Any:
        """Returns the source with each string that names a local caller's file turned into a `Path`.

        Every other string is taken as a URL and has its length checked. A batch file's bare path becomes a
        file: URL.
        """
        return map_leaves(self._typed, source)

    def _typed(self, leaf: Any) -> Any:
        if not isinstance(leaf, str):
            return leaf
        return Path(leaf) if self is Origin.CALLER and not _has_scheme(leaf) else self.url(leaf)


def kind_of(name: str | Path) -> str:
    """Returns "image", "video", "audio" or "text" by a file's extension, or "". A PDF counts as an image."""
    suffix = Path(name).suffix.lower()
    guessed = (mimetypes.guess_type(f"file{suffix}")[0] or "").partition("/")[0]
    return _KINDS.get(suffix) or (guessed if guessed in ("image", "video", "audio") else "")


def url_scheme(url: str) -> str:
    """Returns a URL's scheme in lower case, without scanning the rest of a long data URL."""
    return url[:8].partition(":")[0].lower()


def is_remote(source: Any) -> bool:
    """Returns whether the source is an http: or https: URL, which must be downloaded first."""
    return isinstance(source, str) and url_scheme(source) in ("http", "https")


def _has_scheme(text: str) -> bool:
    return text[:8].lower().startswith(_SCHEMES)


def split_options(source: Any) -> tuple[Any, Mapping[str, Any]]:
    """Returns a media item and its options. Any item may be an (item, options) pair, as vLLM's videos are."""
    has_options = isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Mapping)
    return source if has_options else (source, {})


def with_options(source: Any, options: Mapping[str, Any]) -> Any:
    """Attaches options to a media item. They override any options that the item already has."""
    item, earlier = split_options(source)
    return (item, {**earlier, **options}) if options else source


def leaves(source: Any, levels: int = 2) -> Iterator[Any]:
    """Yields the parts of a nested source, such as ([frames], options), or a plain source itself."""
    if levels and _is_nested(source):
        for part in source:
            yield from leaves(part, levels - 1)
    else:
        yield source


def map_leaves(function: Callable[[Any], Any], source: Any, levels: int = 2) -> Any:
    """Applies `function` to each part of a source, and keeps nesting such as ([frames], options)."""
    if levels and _is_nested(source):
        return type(source)(map_leaves(function, part, levels - 1) for part in source)
    return function(source)


def _is_nested(source: Any) -> bool:
    return type(source) in (list, tuple) and bool(source) and not is_number(source[0])


def all_leaves(sources: Sources) -> list[Any]:
    """Returns one flat list of a request's media items, their listed frames and their dicts of options."""
    return [leaf for listed in sources.values() for source in listed for leaf in leaves(source)]


def parsing_cost(sources: Sources) -> JobCost:
    """Estimates the cost of parsing the files that a request holds in memory, from their sizes alone."""
    size = sum(len(leaf) for leaf in all_leaves(sources) if isinstance(leaf, str | bytes))
    return JobCost(size // 4, _WORK_PER_FILE_BYTE * size)


@contextmanager
def naming(what: str, index: int) -> Iterator[None]:
    """Prefixes a `RequestError` raised in the block with the item that caused it, such as "image 0: "."""
    try:
        yield
    except RequestError as error:
        raise error.at(f"{what} {index}") from error.__cause__


def resolve_file(source: Any, config: EngineConfig) -> FileContent | None:
    """Returns the bytes or the path of the file that a source names, or None if the source is not a file.

    A string must be a data: or file: URL, so an http: or https: URL must have been downloaded before this
    call. Raises `RequestError` for any other string, and for a file that is empty, too large or outside
    `allowed_local_media_path`.
    """
    if isinstance(source, str):
        scheme = url_scheme(source)
        if scheme == "data":
            source = _decode_data_url(source)
        elif scheme == "file":
            source = _allowed_path(source, config.allowed_local_media_path)
        else:
            raise RequestError("the URL must start with data:, file:, http: or https:")
    if isinstance(source, os.PathLike):
        file, size = _local_file(Path(source), config.max_media_bytes)
    elif isinstance(source, bytes | bytearray):
        file, size = bytes(source), len(source)
    else:
        return None
    check_file_size(size, config)
    if not size:
        raise RequestError("the file is empty; send a complete file")
    return file


def check_file_size(size: int, config: EngineConfig) -> None:
    if size > config.max_media_bytes:
        raise RequestError(
            f"the file is larger than {format_bytes(config.max_media_bytes)}; "
            "send a smaller file, or raise max_media_bytes"
        )


def can_be_read_twice(source: Any) -> bool:
    """Returns whether reading the source ahead of time is harmless, unlike a download or a pipe."""
    if isinstance(source, str):
        return not is_remote(source)
    with suppress(TypeError, OSError, ValueError):
        return not isinstance(source, os.PathLike) or stat.S_ISREG(Path(source).stat().st_mode)
    return True


class _CancellableReads:
    """This mixin makes every `read` of a file a point at which a decoding job can be cancelled."""

    def read(self, size: int | None = -1, /) -> bytes:
        raise_if_cancelled()
        return super().read(size)  # type: ignore[misc]


class _BytesReader(_CancellableReads, io.BytesIO):
    pass


class _FileReader(_CancellableReads, io.BufferedReader):
    pass


def open_file(file: FileContent) -> BinaryIO:
    """Opens a media file. Its `read` raises `RequestError` once the current job is cancelled."""
    if isinstance(file, bytes):
        return _BytesReader(file)
    try:
        return _FileReader(io.FileIO(file))
    except OSError as error:
        raise _unreadable(file, error) from error


def file_digest(file: FileContent) -> bytes:
    """Returns the SHA-256 digest of a media file's content."""
    if isinstance(file, bytes):
        return hashlib.sha256(file).digest()
    with open_file(file) as reader:
        return sha256_of(reader)


def _local_file(path: Path, max_bytes: int) -> tuple[FileContent, int]:
    """Returns a regular file's path and its size, or for a pipe, its content and that content's size.

    A pipe can be read only once, so it is read here, up to one byte more than `max_bytes`.
    """
    try:
        path = path.expanduser()
        if path.is_file():
            return path, path.stat().st_size
        with path.open("rb") as pipe:
            content = pipe.read(max_bytes + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise _unreadable(path, error) from error
    return content, len(content)


def _unreadable(path: Path, error: Exception) -> RequestError:
    return RequestError(f"{str(path)[:300]} cannot be read: {getattr(error, 'strerror', error)}")


def _decode_data_url(url: str) -> bytes:
    """Decodes a data URL, whose base64 may be line-wrapped, percent-encoded, URL-safe or unpadded."""
    start = url.find(",") + 1
    if url[max(0, start - 8) : start].lower() != ";base64,":
        raise RequestError("a data URL must look like data:image/png;base64,...")
    with suppress(ValueError):  # Plain base64 needs no repair, which would take longer than decoding it.
        return pybase64.b64decode(url[start:], validate=True)
    try:
        digits = url[start:].encode("ascii")
        if b"%" in digits:
            for escape, byte in _PERCENT_ESCAPES.items():
                digits = digits.replace(escape, byte)
        digits = digits.translate(_URL_SAFE_ALPHABET, delete=b" \t\r\n=")
        digits += b"=" * (-len(digits) % 4)
        return pybase64.b64decode(digits, validate=True)
    except ValueError as error:
        raise RequestError("the data is not valid base64; encode the file again") from error


def _allowed_path(url: str, allowed_folder: str | None) -> Path:
    """Returns the path of a file: URL with symlinks resolved, and raises if it leaves `allowed_folder`."""
    if allowed_folder is None:
        raise RequestError(
            "file: URLs are off; set allowed_local_media_path to the folder that they may read"
        )
    try:
        path = Path(request.url2pathname(parse.urlsplit(url).path)).resolve()
        if not path.is_relative_to(Path(allowed_folder).expanduser().resolve()):
            raise RequestError("the file is outside allowed_local_media_path; move the file into that folder")
        if not path.is_file():  # This also refuses a named pipe, whose read might never end.
            raise RequestError("the file does not exist; check the URL")
    except RequestError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError("the file: URL is not a valid path; check the URL") from error
    return path
