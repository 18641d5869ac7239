"""These tests check that media gets the frames and sizes of its family's processor, if the context allows.

They also check that the engine reports the sizes that it used.
"""

import json
import shutil
from dataclasses import astuple
from importlib import util

import numpy as np
import pytest
import transformers
from PIL import Image

from hpu_mm import RequestError, SamplingParams
from hpu_mm.config import EngineConfig
from hpu_mm.engine.builder import EngineBuilder
from tests.support import chats, scripted
from tests.support.inputs.recordings import video_file
from tests.support.padded import exact_llm
from tests.support.serving import as_json

PUBLISHED = {"min_pixels": 3136, "max_pixels": 12_845_056}
PHOTO = chats.picture(0, (4032, 3024))


def with_files(folder, target, files):
    folder = shutil.copytree(folder, target)
    for name, changes in files.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return folder


@pytest.fixture(scope="module")
def published(checkpoint, tmp_path_factory):
    files = {"preprocessor_config": PUBLISHED}
    return with_files(checkpoint("qwen2.5-vl-tiny"), tmp_path_factory.mktemp("published") / "model", files)


def request_of(folder, parts, max_tokens=None, **options):
    processor = EngineBuilder(EngineConfig(model=folder, device="cpu", dtype="float32", **options)).processor
    params = SamplingParams(max_tokens=max_tokens)
    return processor.from_chat([chats.user(*parts, "what?")], params, {"add_generation_prompt": True})


@pytest.mark.parametrize(("max_tokens", "room"), [(None, 384), (16, 16), (500, 500), (9999, 384)])
def test_a_phone_photo_leaves_the_answer_its_room(published, max_tokens, room):
    request = request_of(published, [PHOTO], max_tokens, max_model_len=1536)
    assert room <= 1536 - len(request.token_ids) < room + 80


def test_no_picture_is_scaled_below_legibility_unasked(published):
    pages, limits = [chats.picture(0, (1190, 1684))] * 30, {"limit_mm_per_prompt": {"image": 30}}
    with pytest.raises(RequestError, match=r"max_pixels.*context length is 8192"):
        request_of(published, pages, **limits)
    assert (
        len(request_of(published, pages, **limits, mm_processor_kwargs={"max_pixels": 150_000}).spans) == 30
    )
    small, *scaled = request_of(published, [chats.picture(0, (560, 280)), *pages[:7]], **limits).spans
    assert len(small.positions) == 20 * 10
    assert all(750_000 <= 28 * 28 * len(span.positions) < 850_000 for span in scaled)


def test_every_reply_says_what_size_was_seen(published):
    screen = as_json([chats.user(chats.picture(0, (1400, 840)), "where?")])
    url = screen[0]["content"][0]["image_url"]["url"]
    image = {"type": "image", "source": {"type": "url", "url": url}}
    bodies = {
        "/v1/chat/completions": {"messages": screen, "max_tokens": 2},
        "/v1/messages": {"messages": [{"role": "user", "content": [image]}], "max_tokens": 2},
        "/v1/responses": {
            "input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}],
            "max_output_tokens": 2,
        },
    }
    with scripted.in_process(published, max_model_len=1400, enable_prefix_caching=False) as client:
        for path, body in bodies.items():
            whole = client.post(path, json=body).json()
            first = scripted.events(client.post(path, json=body | {"stream": True}))[0]
            assert whole["media"] == (first.get("message") or first.get("response") or first)["media"]
            (seen,) = whole["media"]
            tokens = whole["usage"].get("prompt_tokens") or whole["usage"]["input_tokens"]
            assert (seen["kind"], seen["frames"], seen["width"] < 1400) == ("image", 1, True)
            assert 0 < tokens - seen["width"] * seen["height"] / 28**2 < 60
        unchanged = {"messages": as_json([chats.user(chats.picture(0, (56, 84)))]), "max_tokens": 1}
        assert "media" not in client.post("/v1/chat/completions", json=unchanged).json()


@pytest.mark.parametrize(
    ("name", "seen"),
    [
        ("mllama-tiny", (168, 56)),
        ("idefics3-tiny", (64, 32)),
        ("qwen2.5-vl-tiny", (168, 56)),
        ("qwen3-vl-tiny", (160, 64)),
    ],
)
def test_a_result_has_the_size_of_each_item(checkpoint, name, seen):
    with exact_llm(checkpoint(name), max_model_len=256) as llm:
        (result,) = llm.chat([chats.user(chats.picture(0, (168, 56)))], SamplingParams(max_tokens=1))
    assert list(map(astuple, result.media)) == [("image", *seen, 1)]


def test_options_of_a_part_are_applied_or_refused(published):
    def tokens(**part):
        return len(request_of(published, [part]).spans[0].positions)

    image, frames = chats.picture(0, (1120, 560)), [chats.picture(0, (56, 56))] * 8
    assert [tokens(type="image", image=image, detail=detail) for detail in ("high", "low")] == [800, 18 * 9]
    assert [tokens(type="video", video=frames, **more) for more in ({}, {"max_frames": 4})] == [16, 8]
    for name in ("resized_height", "fps", "nframes"):
        with pytest.raises(RequestError, match=name):
            tokens(type="image", image=image, **{name: 56})


def numbered_video(count, fps, size):
    """Returns a video in which each frame encodes its index in the grey levels of its two halves."""
    frames = []
    for index in range(count):
        frame = Image.new("RGB", size, (8 + 8 * (index // 30),) * 3)
        frame.paste((8 + 8 * (index % 30),) * 3, (0, 0, size[0] // 2, size[1]))
        frames.append(frame)
    return video_file(frames, fps, "avi", "ffv1")


QWEN3_VIDEO = {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}}
SAMPLES = {"do_sample_frames": True, "fps": 2}
# A case has the checkpoint, its video settings, the request's settings, and the file's frame count, rate and
# size. Then come transformers' results: the first three frames, the last frame, the frame count, and the
# tokens.
VIDEOS = [
    ("qwen2.5-vl-tiny", SAMPLES | {"min_pixels": 3136}, {}, (500, 5, (64, 48)), ([0, 2, 5], 497, 200, 400)),
    ("qwen2.5-vl-tiny", SAMPLES | PUBLISHED, {}, (10, 5, (1280, 720)), ([0, 2, 5], 7, 4, 2392)),
    (
        "qwen2.5-vl-tiny",
        SAMPLES | {"fps": 1, "max_frames": 6, "min_pixels": 3136},
        {},
        (60, 5, (64, 48)),
        ([0, 10, 20], 50, 6, 12),
    ),
    ("qwen3-vl-tiny", QWEN3_VIDEO, {}, (500, 5, (64, 48)), ([0, 3, 5], 499, 200, 400)),
    ("qwen3-vl-tiny", QWEN3_VIDEO, {}, (35, 10, (128, 96)), ([0, 6, 11], 34, 7, 48)),
    ("qwen3-vl-tiny", QWEN3_VIDEO, {}, (10, 5, (1280, 720)), ([0, 3, 6], 9, 4, 1760)),
    (
        "qwen3-vl-tiny",
        QWEN3_VIDEO | {"fps": 4, "max_frames": 10},
        {},
        (60, 10, (64, 48)),
        ([0, 7, 13], 59, 10, 20),
    ),
    (
        "qwen3-vl-tiny",
        QWEN3_VIDEO,
        {"size": {"shortest_edge": 4096, "longest_edge": 500_000}},
        (30, 5, (320, 240)),
        ([0, 3, 5], 29, 12, 210),
    ),
    ("smolvlm2-tiny", {}, {}, (20, 5, (64, 48)), ([0, 6, 12], 19, 4, 16)),
    ("smolvlm2-tiny", {}, {}, (100, 5, (64, 48)), ([5, 23, 41], 95, 6, 24)),
]


@pytest.fixture(params=VIDEOS, ids=lambda case: f"{case[0]}-{case[3][0]}-frames")
def video_case(request, checkpoint, tmp_path):
    name, stored, settings, (count, fps, size), wanted = request.param
    folder = with_files(
        checkpoint(name), tmp_path / "model", {"video_preprocessor_config": stored} if stored else {}
    )
    (tmp_path / "clip.avi").write_bytes(numbered_video(count, fps, size))
    return folder, tmp_path / "clip.avi", settings, wanted


def seen_frames(folder, clip, settings, monkeypatch, **options):
    """Returns the index shown by each frame that the family was given, and the request."""
    from hpu_mm.multimodal.video_files import VideoFile

    indices, real = [], VideoFile._sampled

    def sampled(self):
        for frame in real(self):
            low, high = (round(frame.getpixel((x, 8))[1] / 8) - 1 for x in (8, frame.width - 8))
            indices.append(30 * high + low)
            yield frame

    monkeypatch.setattr(VideoFile, "_sampled", sampled)
    parts = [{"type": "video", "video": clip}]
    return indices, request_of(folder, parts, 16, mm_processor_kwargs=settings, **options)


def test_a_file_has_the_frames_and_tokens_of_its_processor(video_case, monkeypatch):
    folder, clip, settings, wanted = video_case
    indices, request = seen_frames(folder, clip, settings, monkeypatch)
    assert (indices[:3], indices[-1], len(indices), len(request.spans[0].positions)) == wanted


needs_torchvision = pytest.mark.skipif(not util.find_spec("torchvision"), reason="video processors need it")


@needs_torchvision
def test_a_file_beside_the_real_video_processor(video_case, monkeypatch):
    assert_as_its_processor(*video_case[:3], monkeypatch)


@needs_torchvision
@pytest.mark.real_weights
@pytest.mark.parametrize("count", [20, 500])
def test_a_file_beside_the_published_smolvlm2_processor(count, tmp_path, monkeypatch):
    (tmp_path / "clip.avi").write_bytes(numbered_video(count, 5, (64, 48)))
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    assert_as_its_processor(model, tmp_path / "clip.avi", {}, monkeypatch)


def assert_as_its_processor(folder, clip, settings, monkeypatch):
    indices, request = seen_frames(folder, clip, settings, monkeypatch)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    frames, metadata = transformers.video_utils.load_video(str(clip), backend="pyav")
    metadata.frames_indices = None
    more = {"do_sample_frames": True} if "smolvlm" in type(processor).__name__.lower() else {}
    chosen, sample = [], type(processor.video_processor).sample_frames
    monkeypatch.setattr(
        type(processor.video_processor),
        "sample_frames",
        lambda *args, **options: chosen.append(own := sample(*args, **options)) or own,
    )
    inputs = processor(
        text=[request.prompt],
        videos=[[frames]] if more else [frames],
        video_metadata=[[metadata]] if more else [metadata],
        add_special_tokens=False,
        **settings,
        **more,
    )
    assert indices == np.asarray(chosen[0]).tolist()
    assert list(request.token_ids) == list(inputs["input_ids"][0])


@pytest.mark.parametrize("name", ["qwen2.5-vl-tiny", "qwen3-vl-tiny", "smolvlm2-tiny"])
def test_a_long_file_loses_frames_to_fit_and_keeps_its_span(checkpoint, tmp_path, monkeypatch, name):
    (tmp_path / "clip.avi").write_bytes(numbered_video(500, 5, (128, 96)))
    indices, request = seen_frames(
        checkpoint(name), tmp_path / "clip.avi", {}, monkeypatch, max_model_len=200
    )
    assert 100 < len(request.token_ids) <= 200 - 16
    assert (indices[0] <= 5, indices[-1] >= 494, len(indices)) == (True, True, request.spans[0].media.seen[2])


@pytest.mark.skipif(
    not util.find_spec("mistral_common"), reason="only that package changes the tokenizer's class"
)
def test_a_folder_with_tekken_json_loads_beside_mistral_common(checkpoint, expected, tmp_path):
    import mistral_common

    folder = shutil.copytree(checkpoint("mistral-tiny"), tmp_path / "model")
    shutil.copy(f"{mistral_common.__path__[0]}/data/tekken_240718.json", folder / "tekken.json")
    with exact_llm(folder) as llm:
        (result,) = llm.chat(chats.text_chats()[0], chats.GREEDY)
    assert result.outputs[0].token_ids == expected("mistral-tiny")[0].token_ids


def test_pictures_that_cannot_shrink_never_take_the_answers_room(published):
    with pytest.raises(RequestError, match="max_pixels"):
        request_of(published, [chats.picture(0, (640, 460))] * 4, 300, max_model_len=1600)


def test_min_pixels_is_a_floor_and_leaves_scaling_on(published):
    def tokens(least):
        options = {"max_model_len": 2048, "mm_processor_kwargs": {"min_pixels": least}}
        return len(request_of(published, [PHOTO], 1000, **options).spans[0].positions)

    assert 950 < tokens(3136) <= 1048 < 1500 <= tokens(1500 * 28**2) < 1600
