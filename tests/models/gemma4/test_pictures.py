"""These tests cover Gemma 4's token budgets, its video frames, and attention within one picture."""

import functools
import json
from importlib import util

import numpy as np
import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from hpu_mm import ConfigError, LoRARequest, RequestError, SamplingParams
from hpu_mm.config import EngineConfig
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.media import Extent
from hpu_mm.models import open_family
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.models.test_media_sizes import assert_as_its_processor, numbered_video, request_of, seen_frames
from tests.models.test_true_sizes import CONFIGS
from tests.support import chats, reference
from tests.support.checkpoints.gemma4_text import IDS
from tests.support.marks import cases
from tests.support.padded import BOTH, exact_llm, padded_llm
from tests.support.parity import assert_same_answers
from tests.support.weights import adapters

pytest.importorskip("transformers.models.gemma4")

BUDGETS = (70, 140, 280, 560, 1120)
SIDES = st.integers(1, 60) | st.integers(1, 6000)
SHORT = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)
needs_torchvision = pytest.mark.skipif(not util.find_spec("torchvision"), reason="these processors need it")


@functools.cache
def pixels_of(name):
    return open_family(Checkpoint(str(CONFIGS / name)), {}).inputs["image"]


@given(size=st.tuples(SIDES, SIDES), budget=st.sampled_from(BUDGETS))
@example(size=(672, 240), budget=70)  # The exact sides are whole tokens, so rounding errors decide.
@example(size=(1, 70), budget=70)
def test_a_picture_gets_the_size_of_transformers_processor(size, budget):
    sizing = transformers.models.gemma4.image_processing_pil_gemma4.get_aspect_ratio_preserving_size
    layout = pixels_of("gemma-4-31b").layout(Extent(*size), {"max_soft_tokens": budget}, 9999)
    assert layout.seen[1::-1] == sizing(size[1], size[0], 16, 9 * budget, 3)
    assert budget // 2 <= len(layout.slots) <= budget


@needs_torchvision
def test_the_unified_models_patches_are_those_of_its_own_processor():
    picture = chats.picture(0, (480, 336))  # This size fills the budget, so neither library resizes it.
    media = pixels_of("gemma-4-12b").prepare(picture, {"max_soft_tokens": 70}, 9999)
    theirs = transformers.Gemma4UnifiedImageProcessor()(picture, max_soft_tokens=70, do_rescale=False)
    assert np.array_equal(media.pieces[0].tiles.reshape(70, -1), theirs["pixel_values"][0])
    assert np.array_equal(media.pieces[0].labels[0, :, ::-1] - 1, theirs["image_position_ids"][0])


@pytest.mark.parametrize(
    ("name", "budget"),
    cases(
        ["gemma4-dense-tiny", "gemma4-unified-tiny"],
        BUDGETS[1:],
        usual=lambda name, budget: budget == 140 or (budget == 1120 and "unified" in name),
        quick=lambda *_: False,
    ),
)
def test_a_request_chooses_its_budget(checkpoint, name, budget):
    chat = [chats.user("see", chats.picture(0, (300, 170)), "and", chats.video(1, 2, (60, 90)), "so?")]
    settings = {"images_kwargs": {"max_soft_tokens": budget}}
    wanted = reference.greedy(checkpoint(name), chat, 6, **settings)
    assert 0.8 * budget + 120 < len(wanted.prompt_ids) < budget + 220
    with padded_llm(checkpoint(name), max_model_len=budget + 240, max_num_batched_tokens=budget) as llm:
        assert_same_answers(llm.chat(chat, SHORT, mm_processor_kwargs=settings), [wanted])
        assert llm.stats()["late_compilations"] == 0


def test_a_bare_budget_applies_to_images_and_frames(checkpoint):
    parts = [chats.picture(0, (100, 100)), chats.video(1, 2, (100, 100))]

    def tokens(**settings):
        request = request_of(checkpoint("gemma4-tiny"), parts, mm_processor_kwargs=settings)
        return [len(span.positions) for span in request.spans]

    assert tokens(max_soft_tokens=280) == [256, 2 * 256]
    assert tokens(videos_kwargs={"max_soft_tokens": 140}) == [64, 2 * 121]


@pytest.mark.parametrize("part", [chats.picture(0), chats.video(0, 1, (50, 50))], ids=["image", "video"])
def test_a_budget_that_no_step_holds_is_refused(checkpoint, part):
    with exact_llm(checkpoint("gemma4-dense-tiny"), max_model_len=512, max_num_batched_tokens=200) as llm:
        with pytest.raises(RequestError, match="4 tiles, but the engine was sized for 2; give the same"):
            llm.chat([chats.user(part)], SHORT, mm_processor_kwargs={"max_soft_tokens": 280})
        with pytest.raises(RequestError, match=r"max_soft_tokens.*70, 140, 280, 560 or 1120"):
            llm.chat([chats.user(part)], SHORT, mm_processor_kwargs={"max_soft_tokens": 100})


def test_the_engines_budget_raises_the_step_only_where_a_picture_cannot_be_split(checkpoint):
    def step(name, **settings):
        config = EngineConfig(model=checkpoint(name), max_num_batched_tokens=64, mm_processor_kwargs=settings)
        return ResolvedConfig.read(config).limits.max_num_batched_tokens

    assert [step(name, max_soft_tokens=560) for name in ("gemma4-dense-tiny", "gemma4-tiny")] == [560, 64]
    with pytest.raises(ConfigError, match="images_kwargs"):
        step("gemma4-tiny", images_kwargs={"size": 9})


@pytest.mark.lengthy
def test_an_adapters_own_budget_applies(checkpoint, tmp_path):
    base = checkpoint("gemma4-dense-tiny")
    tuned = adapters.write(base, tmp_path, target_modules="all-linear")
    tuned.settings = {"images_kwargs": {"max_soft_tokens": 140}}
    stored = json.loads((base / "processor_config.json").read_text())
    stored["image_processor"]["max_soft_tokens"] = 140
    (tmp_path / "processor_config.json").write_text(json.dumps(stored))
    chat = [chats.user(chats.picture(0), chats.video(1, 1, (50, 50)), "so?")]
    with exact_llm(base, enable_lora=True, max_model_len=300) as llm:
        results = llm.chat(chat, SHORT, lora_request=LoRARequest("a", 1, tmp_path))
    assert_same_answers(results, [tuned.greedy(chat, 6)])


@pytest.mark.parametrize("open_llm", cases(BOTH, quick=lambda open_llm: open_llm is exact_llm))
def test_chunks_and_hits_end_between_frames_and_never_inside_one(checkpoint, open_llm):
    folder = checkpoint("gemma4-dense-tiny")
    asked = [[chats.user(chats.video(0, 4, (50, 50)), text)] for text in ("what is it?", "no")]
    wanted = [reference.greedy(folder, chat, 6) for chat in asked]
    with open_llm(folder, max_model_len=400, max_num_batched_tokens=100, block_size=16) as llm:
        results = [llm.chat(chat, SHORT)[0] for chat in asked]
    assert_same_answers(results, wanted)
    # The prompts share 18 full blocks, but the last four of them end inside the last frame.
    ids, slot = wanted[1].prompt_ids, IDS["<|video|>"]
    assert wanted[0].prompt_ids[: 18 * 16] == ids[: 18 * 16]
    assert [ids[16 * n - 1] == ids[16 * n] == slot for n in range(14, 19)] == [False, True, True, True, True]
    assert results[1].num_cached_tokens == 14 * 16


@pytest.mark.parametrize(
    ("count", "settings", "frames"),
    [(100, {}, 32), (20, {}, 20), (100, {"fps": 0.3}, 6), (100, {"max_frames": 5}, 5)],
)
def test_a_file_is_sampled_as_transformers_samples_it(
    checkpoint, tmp_path, monkeypatch, count, settings, frames
):
    (tmp_path / "clip.avi").write_bytes(numbered_video(count, 5, (64, 48)))
    folder = checkpoint("gemma4-tiny")
    indices, request = seen_frames(folder, tmp_path / "clip.avi", settings, monkeypatch)
    metadata = transformers.video_utils.VideoMetadata(count, 5)
    assert indices == transformers.video_utils.default_sample_indices_fn(metadata, frames).tolist()
    text = transformers.AutoTokenizer.from_pretrained(folder).decode(request.token_ids)
    marked = f"<|image>{'<|video|>' * 63}<image|>"
    assert " ".join(f"00:{index // 5:02} {marked}" for index in indices) in text


@needs_torchvision
@pytest.mark.parametrize("name", ["gemma4-tiny", "gemma4-unified-tiny"])
def test_a_file_beside_the_real_video_processor(checkpoint, tmp_path, monkeypatch, name):
    (tmp_path / "clip.avi").write_bytes(numbered_video(400, 5, (64, 48)))
    assert_as_its_processor(checkpoint(name), tmp_path / "clip.avi", {}, monkeypatch)


def test_a_file_loses_frames_to_fit_unless_the_user_counted_them(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "clip.avi").write_bytes(numbered_video(100, 5, (64, 48)))
    arguments = checkpoint("gemma4-tiny"), tmp_path / "clip.avi"
    assert seen_frames(*arguments, {}, monkeypatch, max_model_len=360)[0] == [0, 25, 50, 75]
    with pytest.raises(RequestError, match="context length is 360"):
        seen_frames(*arguments, {"nframes": 32}, monkeypatch, max_model_len=360)
