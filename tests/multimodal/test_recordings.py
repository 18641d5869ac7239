import io

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hpu_mm import RequestError
from hpu_mm.multimodal.audio import split_at_pauses
from tests.support import chats
from tests.support.inputs.recordings import CODECS, audio_file, samples_of, video_file

GREYS = [Image.new("RGB", (64, 48), (4 * index,) * 3) for index in range(60)]


def tone(rate, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(rate) / rate)


def strength(samples, pitch):
    return 2 * np.abs(np.fft.rfft(samples[4000:12000]))[pitch // 2] / 8000


@pytest.mark.parametrize("kind", CODECS)
@pytest.mark.parametrize("rate", [8000, 44100])
def test_any_format_and_rate_in_stereo(kind, rate):
    samples = samples_of(audio_file([tone(rate), tone(rate, 1000)], rate, kind))
    assert 16000 <= len(samples) <= 16000 * (1 + 2048 / rate)  # AAC pads by up to two frames.
    assert [strength(samples, pitch) for pitch in (440, 700, 1000)] == pytest.approx(
        [0.25, 0, 0.25], abs=0.02
    )


def test_samples_in_any_layout():
    wave = tone(48000)
    forms = [wave.tolist(), (wave * 2**15).astype(np.int16), np.stack([wave] * 2), np.stack([wave] * 2, 1)]
    for form in forms:
        assert samples_of((form, 48000))[50:-50] == pytest.approx(tone(16000)[50:-50], abs=1e-3)
    assert np.array_equal(samples_of((chats.sound(0, 1), 16000)), chats.sound(0, 1))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "the file is empty"),
        (b"junk" * 99, "cannot be decoded"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n#EXT-X-ENDLIST\n", "cannot be decoded"),
        (audio_file([tone(8000)], 8000)[:44], "no samples|cannot be decoded"),
        (video_file(GREYS[:2], 10), "has no audio"),
        (([], 16000), "no samples"),
        (([float("nan")] * 99, 16000), "must be finite"),
        ((tone(8000), 0), "the sample rate must be"),
        (tone(8000), r"must be \(samples, rate\)"),
        ((np.zeros(3 * 8000), 8000), "longer than 2 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_audio_is_refused(source, message):
    with pytest.raises(RequestError, match=message):
        samples_of(source, max_audio_seconds=2)


@given(st.integers(1, 200_000), st.integers(1, 40))
def test_windows_lose_nothing_and_end_in_pauses(length, parts):
    samples = (np.arange(length) % 9000 > 3500).astype(np.float32)
    windows = list(split_at_pauses(np.array_split(samples, parts), 48_000))
    assert np.array_equal(np.concatenate([window.samples for window in windows]), samples)
    assert all(0 < len(window.samples) <= 48_000 for window in windows)
    assert all(samples[round(window.start * 16000)] == 0 for window in windows)


@pytest.mark.parametrize("kind", ["mp3", "adts"])
def test_files_joined_end_to_end(kind):
    samples = samples_of(
        audio_file([tone(44100)], 44100, kind) + audio_file([tone(22050, 1000)], 22050, kind)
    )
    assert (strength(samples, 440), strength(samples[18000:], 1000)) == pytest.approx((0.5, 0.5), abs=0.05)


@pytest.mark.parametrize("kind", ["mp3", "flac", "ipod"])
def test_a_damaged_packet_costs_only_itself(kind):
    content = bytearray(audio_file([np.tile(tone(44100), 4)], 44100, kind))
    content[len(content) // 2 : len(content) // 2 + 400] = b"\xff" * 400
    samples = samples_of(content)
    assert (len(samples) > 3.6 * 16000, strength(samples[-16000:], 440)) == (
        True,
        pytest.approx(0.5, abs=0.05),
    )


def test_channels_that_cancel_keep_their_sound():
    wave = tone(16000)
    for source in (audio_file([wave, -wave], 16000), (np.stack([wave, -0.9 * wave], 1), 16000)):
        assert strength(samples_of(source), 440) == pytest.approx(0.5, abs=0.03)
    assert strength(samples_of(audio_file([wave, 0 * wave], 16000)), 440) == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("playlist", ["ffconcat version 1.0\nfile a.wav\n", "#EXTM3U\n#EXTINF:1,\na.wav\n"])
def test_a_playlist_opens_no_other_file(tmp_path, playlist):
    (tmp_path / "a.wav").write_bytes(audio_file([tone(8000)], 8000))
    (tmp_path / "list.m3u8").write_text(playlist)
    with pytest.raises(RequestError, match="cannot be decoded"):
        samples_of(tmp_path / "list.m3u8")


def test_joined_recordings_that_ffmpeg_cannot_follow_are_never_cut_short():
    def opus(layout):
        with av.open(buffer := io.BytesIO(), "w", "ogg") as container:
            stream = container.add_stream("libopus", 48000, layout=layout)
            frame = av.AudioFrame.from_ndarray(tone(48000)[None].astype(np.float32), "fltp", "mono")
            frame.sample_rate = 48000
            container.mux([*stream.encode(frame), *stream.encode()])
        return buffer.getvalue()

    assert len(samples_of(opus("mono") * 2)) > 1.9 * len(samples_of(opus("stereo")))
    with pytest.raises(RequestError, match="send each apart"):
        samples_of(opus("mono") + opus("stereo"))
