"""This module opens video and audio files with FFmpeg, and reads their packets within limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import av
from av.stream import Disposition

from hpu_mm.errors import RequestError
from hpu_mm.multimodal.pools import raise_if_cancelled
from hpu_mm.multimodal.sources import FileContent

_MAX_PACKETS = 2**20  # Every packet costs time in Python, however small it is.
# Only self-contained formats are allowed. A playlist would make FFmpeg open other files and URLs.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,rm,dv,ivf,yuv4mpegpipe,gif,apng,"
    "h264,hevc,obu,av1,m4v,mpegvideo,mjpeg,"
    "wav,w64,aiff,caf,au,flac,mp3,aac,loas,ac3,eac3,dts,truehd,amr,wv,ape,tta,tak,mpc,mpc8,"
    "voc,dss,qcp,nistsphere,ircam,oma,dsf"
)
MAX_FRAME_PIXELS = 8192 * 4608
# In a broadcast stream, a longer gap between timestamps is a discontinuity, and not a still scene or a pause.
JUMP_SECONDS = 60


@contextmanager
def open_stream(file: FileContent, kind: str) -> Iterator[Any]:
    """Opens a file and yields the "video" or "audio" stream that a player would choose.

    It raises `RequestError` if the file has no such stream that can be decoded. An FFmpeg error within the
    block becomes a `RequestError` too.
    """
    try:
        with (
            _open_uncancellable(file) as opened,
            av.open(
                opened,
                "r",
                options={"max_pixels": str(MAX_FRAME_PIXELS)},  # Opening a file may decode a frame.
                container_options={"format_whitelist": _FORMATS},
                metadata_errors="ignore",
            ) as container,
        ):
            streams = getattr(container.streams, kind)
            # Cover art is a video stream too, which FFmpeg marks as an attached picture.
            playable = [s for s in streams if not s.disposition & Disposition.attached_pic]
            if not playable:
                raise RequestError(f"the file has no {kind}; send a file that contains {kind}")
            stream = next((s for s in playable if s.disposition & Disposition.default), playable[0])
            if stream.codec_context is None:
                raise RequestError(f"the {kind} has a codec that FFmpeg cannot decode; convert the file")
            yield stream
    except RequestError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        usual = "MP4, WebM, MKV or AVI" if kind == "video" else "WAV, FLAC, MP3, M4A or Ogg"
        reason = getattr(error, "strerror", None) or error
        raise RequestError(
            f"the {kind} cannot be decoded ({reason}); send a complete {usual} file"
        ) from error


def _open_uncancellable(file: FileContent) -> BinaryIO:
    """Opens a file whose reads never raise on cancellation, since an exception cannot pass through FFmpeg.

    `packets` checks for cancellation instead.
    """
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


def may_restart_its_clock(stream: Any) -> bool:
    """Returns whether the stream's format allows timestamp discontinuities, as in joined recordings."""
    return bool(av.format.Flags.ts_discont.value & stream.container.format.flags)


def packets(stream: Any) -> Iterator[Any]:
    """Yields a stream's packets. Like a player, it stops without an error where the file is truncated.

    It raises `RequestError` for any other read error, for too many packets, or once the request has ended.
    """
    try:
        for count, packet in enumerate(stream.container.demux(stream)):
            if count > _MAX_PACKETS:
                raise RequestError(f"the file has over {_MAX_PACKETS:,} packets; cut it shorter")
            raise_if_cancelled()
            yield packet
    except (av.error.InvalidDataError, av.error.EOFError):
        return
    except av.FFmpegError as error:
        raise RequestError(
            f"only the start of the file can be read ({error.strerror}); "
            "if the file joins several recordings, send each apart"
        ) from error


def frames_of(packet: Any, stream: Any) -> list[Any]:
    """Decodes a packet into frames, or flushes the decoder if `packet` is None.

    A damaged packet gives no frames. Neither does an empty packet, which repeats the previous frame.
    """
    try:
        return stream.codec_context.decode(packet) if packet is None or packet.size else []
    except av.FFmpegError:
        return []
