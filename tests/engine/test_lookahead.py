"""These tests check that `LLM` validates every input first, and decodes media only shortly before its use."""

import gc
import io
import warnings

import pytest
from PIL import Image

from hpu_mm import LLM, RequestError, SamplingParams
from hpu_mm.media import Media
from hpu_mm.runner.runner import Runner
from tests.support.chats import picture, user
from tests.support.inputs import costly
from tests.support.parity import assert_idle

SHORT = SamplingParams(temperature=0, max_tokens=2)


def file_of(image, kind="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def about(source):
    return [user({"type": "image", "image": source}, "so?")]


@pytest.mark.lengthy
def test_memory_does_not_follow_the_length_of_the_list(mllama, monkeypatch):
    real, alive = Runner.forward, []

    def counting(runner, plan):
        if len(alive) % 16 == 0:
            alive.append(sum(type(found) is Media and bool(found.key) for found in gc.get_objects()))
        else:
            alive.append(alive[-1])
        return real(runner, plan)

    opened = [Image.open(io.BytesIO(file_of(picture(seed)))) for seed in range(90)]
    with LLM(mllama, device="cpu", dtype="float32", max_num_seqs=2, max_num_prefill_seqs=1) as llm:
        wanted = [llm.chat(about(picture(seed)), SHORT)[0].outputs[0].token_ids for seed in range(0, 90, 9)]
        gc.collect()
        before = sum(type(found) is Media and bool(found.key) for found in gc.get_objects())
        monkeypatch.setattr(Runner, "forward", counting)
        results = llm.chat(list(map(about, opened)), SHORT)
    assert [result.outputs[0].token_ids for result in results[::9]] == wanted
    assert 2 < max(alive) - before <= 8 + 2 + 2
    # The caller's images stay unloaded, so they hold no pixels either.
    assert all(image.tile for image in opened)


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (about(b"junk"), "image 0: the image is not in a supported format"),
        (about("no-such-file.png"), "image 0: no-such-file.png cannot be read"),
        (about(costly.png(12_000, 12_000)), "image 0: the image must have from 1 to"),
        ([user(*[picture(0)] * 4, "word " * 9)], r"the prompt has \d+ tokens \(80 of them for media\)"),
        (
            [user({"type": "image_url", "image_url": "http://127.0.0.1:9/a"}, "a" * 10**6)],
            "the prompt has .* characters",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_headers_show_is_refused_before_the_first_step(checkpoint, chat, message):
    with LLM(
        checkpoint("idefics3-tiny"), device="cpu", dtype="float32", max_model_len=128, max_num_seqs=1
    ) as llm:
        with pytest.raises(RequestError, match=f"request 50: {message}"):
            llm.chat([*[about(picture(0))] * 50, chat], SHORT)
        assert llm.stats()["steps"] == 0


def test_what_only_decoding_shows_is_refused_with_its_index(llm):
    truncated = file_of(picture(0), "JPEG")[:-128]
    with pytest.raises(RequestError, match="request 70: image 0: the image cannot be decoded"):
        llm.chat([*(about(picture(seed)) for seed in range(70)), about(truncated), about(picture(0))], SHORT)
    assert_idle(llm.stats())
    assert llm.chat(about(picture(0)), SHORT)[0].finished


def test_decoding_changes_no_global_state_and_warns_of_nothing(llm, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 8000)
    files = [file_of(picture(0), kind) for kind in ("PNG", "TIFF", "JPEG")]
    monkeypatch.setattr(warnings, "catch_warnings", None)
    monkeypatch.setattr(warnings, "warn", None)
    assert all(result.finished for result in llm.chat(list(map(about, files)), SHORT))
