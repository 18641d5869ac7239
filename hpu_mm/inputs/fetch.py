"""The bytes behind a media URL."""

import base64
import binascii
import time
from http.client import HTTPException
from pathlib import Path
from urllib import parse, request

from hpu_mm.errors import RequestError
from hpu_mm.units import format_bytes

MAX_BYTES = 64 * 2**20
TIMEOUT_SECONDS = 20


def fetch(url: str, allowed_folder: str | None) -> bytes:
    scheme = url.partition(":")[0].lower()
    if scheme == "data":
        return _decode(url)
    if scheme == "file":
        return _read_allowed(url, allowed_folder)
    if scheme in ("http", "https"):
        return _download(url)
    raise RequestError("its URL must start with data:, file:, http: or https:")


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return _within_limit(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise RequestError(f"{path} cannot be read: {error.strerror}") from error


def _within_limit(content: bytes) -> bytes:
    if len(content) > MAX_BYTES:
        raise RequestError(f"it is larger than {format_bytes(MAX_BYTES)}; send a smaller file")
    return content


def _decode(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise RequestError("a data URL must look like data:image/png;base64,...")
    digits = "".join(parse.unquote(payload).split()).rstrip("=")
    try:
        return _within_limit(base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True))
    except binascii.Error as error:
        raise RequestError("its data URL is not valid base64; encode the file again") from error


def _read_allowed(url: str, allowed_folder: str | None) -> bytes:
    if allowed_folder is None:
        raise RequestError(
            "file: URLs are off; set allowed_local_media_path to the folder that they may read"
        )
    path = Path(request.url2pathname(parse.urlsplit(url).path)).resolve()
    if not path.is_relative_to(Path(allowed_folder).expanduser().resolve()):
        raise RequestError("its file is outside allowed_local_media_path; move it there")
    return read_file(path)


def _download(url: str) -> bytes:
    deadline, content = time.monotonic() + TIMEOUT_SECONDS, bytearray()
    try:
        with request.urlopen(
            request.Request(url, headers={"User-Agent": "hpu-mm"}), None, TIMEOUT_SECONDS
        ) as reply:
            while len(content) <= MAX_BYTES and (chunk := reply.read1(2**20)):
                content += chunk
                if time.monotonic() > deadline:
                    raise TimeoutError(f"not complete after {TIMEOUT_SECONDS} s")
    except (OSError, HTTPException) as error:
        raise RequestError(f"it could not be downloaded ({error}); check the URL") from error
    return _within_limit(bytes(content))
