"""The bytes behind a path or a media URL."""

import base64
import binascii
import os
from pathlib import Path
from typing import Any, NamedTuple
from urllib import parse, request

from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.inputs.download import download
from hpu_mm.units import format_bytes


class Url(NamedTuple):
    """From a chat message. Unlike a plain string, it is never taken for a path."""

    url: str


def file_content(source: Any, config: EngineConfig) -> bytes | None:
    """None if `source` is not bytes, a path or a URL."""
    if isinstance(source, str) and source.lower().startswith(("data:", "file:", "http:", "https:")):
        source = Url(source)
    if isinstance(source, Url):
        source = _fetch(source.url, config)
    elif isinstance(source, str | os.PathLike):
        source = _read(Path(source).expanduser(), config.max_media_bytes)
    if not isinstance(source, bytes | bytearray):
        return None
    if len(source) > config.max_media_bytes:
        raise RequestError(
            f"it is larger than {format_bytes(config.max_media_bytes)}; "
            "send a smaller file, or raise max_media_bytes"
        )
    if not source:
        raise RequestError("it is empty; send a complete file")
    return bytes(source)


def _fetch(url: str, config: EngineConfig) -> bytes:
    scheme = url.partition(":")[0].lower()
    if scheme == "data":
        return _decode(url)
    if scheme == "file":
        return _read(_allowed_path(url, config.allowed_local_media_path), config.max_media_bytes)
    if scheme in ("http", "https"):
        private = config.allow_private_media_hosts is not False
        return download(url, config.max_media_bytes + 1, config.media_timeout, private)
    raise RequestError("its URL must start with data:, file:, http: or https:")


def _read(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most + 1)
    except (OSError, ValueError) as error:
        raise RequestError(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from error


def _decode(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise RequestError("a data URL must look like data:image/png;base64,...")
    digits = "".join(parse.unquote(payload).split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError) as error:
        raise RequestError("its data is not valid base64; encode the file again") from error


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
