import io
import itertools
import json

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hpu_mm import RequestError
from hpu_mm.config import EngineConfig
from hpu_mm.multimodal.sources import split_options
from hpu_mm.multimodal.videos import open_video
from tests.support import chats
from tests.support.inputs.recordings import audio_file, timed_video, video_file

GREYS = [Image.new("RGB", (64, 48), (4 * index,) * 3) for index in range(60)]
CONFIG = EngineConfig(model="m", max_video_frames=20)


def opened(source, **settings):
    return open_video(*split_options(source), settings, CONFIG).decode()


def greys_of(video):
    return [float(np.asarray(frame).mean()) for frame in video.frames]


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "mpeg4"), ("webm", "libvpx"), ("avi", "mpeg4")])
@pytest.mark.parametrize(
    ("settings", "count"), [({}, 12), ({"fps": 0.5}, 3), ({"max_frames": 4}, 4), ({"fps": 9}, 20)]
)
def test_a_file_is_sampled_evenly(kind, codec, settings, count):
    video = opened(video_file(GREYS, 10, kind, codec), **settings)
    greys = greys_of(video)
    assert greys == pytest.approx(list(4 * np.linspace(0, 59, count).round()), abs=5)
    assert video.extent.fps == pytest.approx(count / 6)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "a list of frames"),
        (GREYS, "60 frames, and the limit is 20"),
        ([GREYS[0], chats.picture(0)], "frame 1 differs in size"),
        ((GREYS[:2], {"fps": 0}), "fps must be"),
        (video_file(GREYS, 10)[:900], "cannot be decoded"),
        (audio_file([np.zeros(8000)], 8000), "has no video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_video_is_refused(source, message):
    with pytest.raises(RequestError, match=message):
        list(opened(source).frames)


def test_a_video_file_is_scaled_to_fit_the_context(run, checkpoint, tmp_path):
    (tmp_path / "a.mp4").write_bytes(video_file([frame.resize((640, 480)) for frame in GREYS], 10))
    ask = [
        "generate",
        checkpoint("qwen2.5-vl-tiny"),
        "--prompt=what?",
        "--max-model-len=400",
        "--max-tokens=2",
    ]
    status, printed, _ = run(*ask, "--video", tmp_path / "a.mp4", "--json")
    assert (status, 250 < json.loads(printed)["prompt_tokens"] < 400) == (0, True)


SCENES = st.lists(
    st.lists(st.sampled_from([1, 33, 40, 700, 5000]), min_size=1, max_size=6), min_size=1, max_size=8
)


@given(
    scenes=SCENES,
    hidden=st.integers(0, 20),
    max_frames=st.integers(2, 20),
    kind=st.sampled_from(["mp4", "matroska"]),
)
def test_each_scene_longer_than_the_sampling_interval_is_seen(scenes, hidden, max_frames, kind):
    """Each scene lists its frames' lengths in milliseconds. Only MP4 can hide frames with an edit list."""
    frames = [(index, length) for index, scene in enumerate(scenes) for length in scene]
    hidden = min(hidden, len(frames) - 1) * (kind == "mp4")
    *starts, end = itertools.accumulate((length for _, length in frames), initial=0)
    content = timed_video([20 + 30 * scene for scene, _ in frames], starts, end, hidden, kind)
    video = opened(content, max_frames=max_frames)
    seen = [round((grey - 20) / 30) for grey in greys_of(video)]
    shown = {
        scene: sum(length for index, length in frames[hidden:] if index == scene)
        for scene, _ in frames[hidden:]
    }
    interval = sum(shown.values()) / max(1, len(seen) - 1)
    assert {scene for scene, length in shown.items() if length > interval} <= set(seen) <= set(shown)
    assert seen == sorted(seen)
    assert len(seen) == video.extent.frames
    if len(frames) - hidden > 1:
        assert len(seen) / video.extent.fps == pytest.approx(sum(shown.values()) / 1000)
        assert len(seen) >= min(max_frames, int(2 * sum(shown.values()) / 1000), len(frames) - hidden)


def test_a_clip_cut_without_encoding_shows_all_its_scenes():
    greys = [20 + 30 * (index // 50) for index in range(400)]
    clip = timed_video(greys, range(0, 40_000, 100), 40_000, hidden=200)
    assert greys_of(opened(clip, max_frames=8)) == pytest.approx(np.repeat([140, 170, 200, 230], 2), abs=5)


def test_recordings_joined_end_to_end():
    joined = b"".join(video_file([GREYS[index]] * 30, 10, "mpegts") for index in (10, 50))
    assert greys_of(opened(joined, max_frames=4)) == pytest.approx([40, 40, 200, 200], abs=5)


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("h264", "libx264")])
def test_a_damaged_packet_is_skipped(kind, codec):
    noise = [
        Image.fromarray(np.random.default_rng(i).integers(0, 256, (48, 64, 3), np.uint8)) for i in range(30)
    ]
    content = bytearray(video_file([*noise, *GREYS[30:]], 10, kind, codec))
    with av.open(io.BytesIO(content)) as container:
        position = list(container.demux())[9].pos
    content[position + 8 * (kind == "webm") : position + 60] = b"\xff" * (60 - 8 * (kind == "webm"))
    video = opened(content, max_frames=4)
    assert (len(greys := greys_of(video)), video.extent.frames) == (4, 4)
    assert greys[-1] == pytest.approx(236, abs=12)


@pytest.mark.parametrize(
    ("degrees", "mirrored"), [(0, False), (90, False), (180, False), (-90, False), (0, True), (90, True)]
)
def test_a_video_is_turned_and_stretched_as_a_player_shows_it(degrees, mirrored):
    frame, buffer = chats.picture(0, (64, 48)), io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 10, options={"qmax": "2"})
        stream.width, stream.height, stream.codec_context.sample_aspect_ratio = 64, 48, 2
        stream.set_display_rotation(degrees, hflip=mirrored)
        container.mux([*stream.encode(av.VideoFrame.from_image(frame)), *stream.encode()])
    wanted = frame.resize((128, 48)).rotate(degrees, expand=True)
    wanted = wanted.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else wanted
    video = opened(buffer.getvalue())
    assert video.extent[:2] == wanted.size
    assert np.abs(np.asarray(next(video.frames), int) - np.asarray(wanted)).mean() < 12


def test_frames_beyond_4k_and_frames_that_grow():
    large = Image.new("RGB", (5120, 2880), (90,) * 3)
    with av.open(avi := io.BytesIO(), "w", "avi") as container:
        stream = container.add_stream("mjpeg", 2)
        stream.width, stream.height, stream.pix_fmt = *large.size, "yuvj420p"
        container.mux([*stream.encode(av.VideoFrame.from_image(large)), *stream.encode()])
    assert greys_of(opened(avi.getvalue())) == pytest.approx([90], abs=3)
    parts = ([GREYS[10]] * 3, [GREYS[50].resize((3840, 2160))] * 3)
    grown = b"".join(video_file(frames, 2, "mpegts", "libx264") for frames in parts)
    assert greys_of(opened(grown, max_frames=2)) == pytest.approx([40, 200], abs=5)


def test_empty_packets_repeat_a_frame():
    """Theora writes empty packets while the picture stays still."""
    stills, buffer = timed_video([40, 120, 200], [0, 3000, 6000], 9000, kind="nut"), io.BytesIO()
    with av.open(io.BytesIO(stills)) as source, av.open(buffer, "w", "nut") as target:
        stream = target.add_stream_from_template(source.streams[0])
        for packet in [packet for packet in source.demux() if packet.size]:
            repeat = av.Packet(0)
            repeat.pts = repeat.dts = packet.pts + round(2 / packet.time_base)
            repeat.time_base, repeat.stream, packet.stream = packet.time_base, stream, stream
            target.mux([packet, repeat])
    assert greys_of(opened(buffer.getvalue(), nframes=3)) == pytest.approx([40, 120, 200], abs=5)


def test_a_long_still_in_a_broadcast_stream_is_seen():
    starts = [*range(0, 2000, 40), 2000, *range(17_000, 19_000, 40)]
    clip = timed_video([40] * 50 + [120] + [200] * 50, starts, 19_000, kind="mpegts")
    assert greys_of(opened(clip, max_frames=4)) == pytest.approx([40, 120, 120, 200], abs=5)


def test_transparent_frames_lie_on_white():
    frames = [Image.new("RGBA", (32, 32), (0, 0, 0, alpha)) for alpha in (0, 255)]
    frames[0].save(buffer := io.BytesIO(), "PNG", save_all=True, append_images=frames[1:], duration=1000)
    assert greys_of(opened(buffer.getvalue(), nframes=2)) == [255, 0]


@pytest.mark.parametrize("total", [None, 120, 1200])
def test_the_indices_of_given_frames_set_their_clock(total):
    metadata = {"fps": 30, "frames_indices": np.arange(0, 120, 15), "total_num_frames": total}
    assert opened((GREYS[:8], metadata)).extent.fps == 2
