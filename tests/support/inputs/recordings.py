"""Generates speech, audio files and video files for the tests."""

import io
import shutil
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from hpu_mm.config import EngineConfig
from hpu_mm.multimodal.audio import Recording

needs_speech = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")

# This maps each container format to its audio codec. FFmpeg calls the M4A format "ipod".
CODECS = {
    "wav": "pcm_s16le",
    "flac": "flac",
    "mp3": "libmp3lame",
    "ipod": "aac",
    "caf": "pcm_s16be",
    "au": "pcm_s16be",
}


def spoken(text, voice="en-us"):
    """Returns a WAV file in which espeak-ng speaks the text."""
    return subprocess.check_output(["espeak-ng", "-v", voice, "-s", "140", "--stdout", text])


def samples_of(source, **settings):
    windows = Recording(source, EngineConfig(model="m", **settings)).windows(480_000)
    return np.concatenate([window.samples for window in windows])


def audio_file(channels, rate, kind="wav"):
    buffer, layout = io.BytesIO(), "mono" if len(channels) == 1 else "stereo"
    with av.open(buffer, "w", kind) as container:
        stream = container.add_stream(CODECS.get(kind, "aac"), rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.array(channels, np.float32), "fltp", layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def video_file(frames, fps, kind="mp4", codec="mpeg4"):
    buffer = io.BytesIO()
    with av.open(buffer, "w", kind) as container:
        stream = container.add_stream(codec, fps)
        stream.width, stream.height = frames[0].size
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return buffer.getvalue()


def timed_video(greys, starts, end, hidden=0, kind="mp4"):
    """Returns a video with one frame for each grey level, shown from its entry of `starts` in milliseconds.

    An edit list hides the first `hidden` frames.
    """
    buffer, tick = io.BytesIO(), Fraction(1, 1000)
    with av.open(buffer, "w", kind) as container:
        # These options make the first frame the only key frame.
        options = {"bf": "2", "g": "600", "qmax": "2", "sc_threshold": str(10**9)}
        stream = container.add_stream("mpeg4", options=options)
        stream.width, stream.height, stream.time_base, stream.codec_context.time_base = 32, 32, tick, tick
        frames = [av.VideoFrame.from_image(Image.new("RGB", (32, 32), (grey,) * 3)) for grey in greys]
        lengths = {}
        for frame, start, next_start in zip(frames, starts, [*starts[1:], end], strict=True):
            # The muxer hides the frames before time 0 with an edit list.
            frame.pts, frame.time_base = start - starts[hidden], tick
            lengths[frame.pts] = next_start - start
        if len(frames) < 4 or hidden or len(set(lengths.values())) > 1:
            # With B-frames, the muxer would guess the last frame's length.
            stream.codec_context.options["bf"] = "0"
        for packet in [packet for frame in [*frames, None] for packet in stream.encode(frame)]:
            packet.duration = lengths[packet.pts]
            container.mux(packet)
    return buffer.getvalue()
