"""Opens video and audio files with FFmpeg."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import av
from av.stream import Disposition

from hpu_mm.errors import RequestError
from hpu_mm.multimodal.pools import raise_if_cancelled
from hpu_mm.multimodal.sources import FileContent

_MAX_PACKETS = 2**20  # each costs Python time, however small
# Those that hold their own data. FFmpeg also reads playlists, which would make it open other files and URLs.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,rm,dv,ivf,yuv4mpegpipe,gif,apng,"
    "h264,hevc,obu,av1,m4v,mpegvideo,mjpeg,"
    "wav,w64,aiff,caf,au,flac,mp3,aac,loas,ac3,eac3,dts,truehd,amr,wv,ape,tta,tak,mpc,mpc8,"
    "voc,dss,qcp,nistsphere,ircam,oma,dsf"
)
MAX_FRAME_PIXELS = 8192 * 4608
JUMP_SECONDS = 60  # in a broadcast stream, a longer gap is a new clock, and not a still scene or a pause


@contextmanager
def open_stream(file: FileContent, kind: str) -> Iterator[Any]:
    """The stream of that kind that a player would choose."""
    try:
        with (
            _unwatched(file) as opened,
            av.open(
                opened,
                "r",
                options={"max_pixels": str(MAX_FRAME_PIXELS)},  # opening may decode a frame
                container_options={"format_whitelist": _FORMATS},
                metadata_errors="ignore",
            ) as container,
        ):
            streams = getattr(container.streams, kind)
            playable = [s for s in streams if not s.disposition & Disposition.attached_pic]  # not cover art
            if not playable:
                raise RequestError(f"the file has no {kind}; send one that has")
            stream = next((s for s in playable if s.disposition & Disposition.default), playable[0])
            if stream.codec_context is None:
                raise RequestError(f"its {kind} has a codec that FFmpeg cannot decode; convert it")
            yield stream
    except RequestError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        usual = "MP4, WebM, MKV or AVI" if kind == "video" else "WAV, FLAC, MP3, M4A or Ogg"
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"it cannot be decoded ({reason}); send a complete {usual} file") from error


def _unwatched(file: FileContent) -> BinaryIO:
    """An error cannot pass through FFmpeg's reads, so `packets` is where a job stops."""
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


def may_restart_its_clock(stream: Any) -> bool:
    """Tells whether the format lets recordings be joined end to end, each with timestamps of its own."""
    return bool(av.format.Flags.ts_discont.value & stream.container.format.flags)


def packets(stream: Any) -> Iterator[Any]:
    """As a player does, it ends where the file breaks off."""
    try:
        for count, packet in enumerate(stream.container.demux(stream)):
            if count > _MAX_PACKETS:
                raise RequestError(f"it has over {_MAX_PACKETS:,} packets; cut it")
            raise_if_cancelled()
            yield packet
    except (av.error.InvalidDataError, av.error.EOFError):
        return
    except av.FFmpegError as error:
        raise RequestError(
            f"only its start can be read ({error.strerror}); if it joins recordings, send each apart"
        ) from error


def frames_of(packet: Any, stream: Any) -> list[Any]:
    """None flushes the decoder. A damaged packet has no frames, nor has an empty one, which repeats one."""
    try:
        return stream.codec_context.decode(packet) if packet is None or packet.size else []
    except av.FFmpegError:
        return []
