"""Opens video and audio files with FFmpeg."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av

from hpu_mm.errors import RequestError

# FFmpeg also reads playlists, which would make it open other files and URLs.
_FORMATS = "mov,matroska,avi,gif,mpegts,mpeg,flv,asf,ogg,wav,w64,aiff,flac,mp3,aac"


@contextmanager
def open_stream(content: bytes, kind: str) -> Iterator[Any]:
    """The file's first stream of that kind."""
    try:
        options = {"format_whitelist": _FORMATS}
        with av.open(
            io.BytesIO(content), "r", container_options=options, metadata_errors="ignore"
        ) as container:
            if not (streams := getattr(container.streams, kind)):
                raise RequestError(f"the file has no {kind}; send one that has")
            yield streams[0]
    except RequestError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        usual = "MP4, WebM, MKV or AVI" if kind == "video" else "WAV, FLAC, MP3, M4A or Ogg"
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"it cannot be decoded ({reason}); send a complete {usual} file") from error
