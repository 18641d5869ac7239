"""These tests run on every registered family. A new family gets them all by adding a small checkpoint."""

import json
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_mm import LLM
from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.media import Audio, Extent, Video
from hpu_mm.models import FAMILIES
from hpu_mm.utils.numbers import cdiv
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, checkpoints, on_card, reference, scenarios
from tests.support.marks import cases
from tests.support.padded import exact_llm, padded_llm
from tests.support.parity import (
    assert_close_in_bfloat16,
    assert_idle,
    assert_promises_kept,
    assert_same_answers,
)

CARD_MB = 64
NAMES = [checkpoints.TINY[family] for family in FAMILIES] + checkpoints.OTHER_SIZES + checkpoints.OUTSIDE
# Together with Mllama's tests, these checkpoints cover every kind of layer in compile mode.
COMPILED = ("gemma3-tiny", "qwen3.5-moe-tiny", "qwen3-vl-moe-tiny", "whisper-tiny")
DECODE_FORMS = ("in_place", "gather")
# Between them, these checkpoints have every kind of cache: for cross-attention, windows and recurrent states.
CACHE_KINDS = ("mllama-tiny", "gemma3-tiny", "mistral-tiny", "qwen3.5-moe-tiny", "whisper-tiny")
CHUNKINGS = [
    (1, 16, 11, True),
    (3, 16, 2, False),
    (7, 4, 1, True),
    (16, 16, 32, False),
    (50, 8, 11, True),
    (2048, 128, 32, True),
]


def is_main(name):
    return name not in checkpoints.VARIANTS


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


def limits(name, **more):
    return {"dtype": "float32", "max_model_len": chats.context(name), **more}


def resolve(folder, **options):
    return ResolvedConfig.read(EngineConfig(model=folder, **options))


def scaled(name, size):
    """Scales a size up for a family with large images, so that its tests take no more steps than others'."""
    return size * max(1, chats.context(name) // 192)


@pytest.mark.parametrize(
    ("name", "chunking"),
    cases(
        NAMES,
        CHUNKINGS,
        usual=lambda name, x: name == "mllama-tiny" or x[0] in ((3, 7, 50, 2048) if is_main(name) else (50,)),
        quick=lambda name, x: (name == "mllama-tiny" and x[0] > 1) or (is_main(name) and x[0] == 50),
    ),
)
def test_any_chunk_size(checkpoint, expected, name, chunking):
    chunk, block, sequences, prefix_caching = chunking
    options = limits(
        name, max_num_batched_tokens=scaled(name, chunk), block_size=block, max_num_seqs=sequences
    )
    with LLM(checkpoint(name), device="cpu", enable_prefix_caching=prefix_caching, **options) as llm:
        assert_same_answers(llm.chat(chats.standard(name), chats.GREEDY), expected(name))
        assert_same_answers(
            llm.chat(chats.standard(name)[::-1], chats.GREEDY), expected(name)[::-1]
        )  # Caches are warm.
        fills_a_block = max(len(answer.prompt_ids) for answer in expected(name)) > block
        can_hit = fills_a_block or resolve(checkpoint(name)).spec.has_states  # A snapshot ends at any token.
        assert bool(llm.stats()["cached_tokens"]) == (prefix_caching and can_hit)
        assert_idle(llm.stats())


def test_the_prefix_cache_at_the_default_block_size(checkpoint, name):
    chat = chats.longer_than(128, name)
    answer = reference.greedy(checkpoint(name), chat, chats.ANSWER_TOKENS)
    with LLM(checkpoint(name), device="cpu", dtype="float32") as llm:
        results = [llm.chat(chat, chats.GREEDY)[0] for _ in range(2)]
    assert_same_answers(results, [answer] * 2)
    hit = (len(answer.prompt_ids) - 1) // 128 * 128
    if resolve(checkpoint(name)).spec.has_states:
        # The snapshot lies before the last turn, which starts with the same marker as the first.
        hit = max(index for index, token in enumerate(answer.prompt_ids) if token == answer.prompt_ids[0])
    assert [result.num_cached_tokens for result in results] == [0, hit]
    assert results[1].num_cached_tokens >= 128


@pytest.mark.parametrize(
    ("name", "way"),
    cases(
        NAMES,
        [(exact_llm, False), (exact_llm, True), (padded_llm, True)],
        usual=lambda name, way: is_main(name) or way[0] is padded_llm,
        quick=lambda name, way: name == "mllama-tiny" or (name in COMPILED and way[0] is padded_llm),
    ),
)
def test_under_preemption(checkpoint, expected, name, way):
    open_llm, prefix_caching = way
    longest = max(len(answer.prompt_ids) for answer in expected(name)) + chats.ANSWER_TOKENS
    options = {
        "block_size": 4,
        "max_num_batched_tokens": scaled(name, 32),
        "num_gpu_blocks_override": cdiv(longest, 4),
    }
    with open_llm(
        checkpoint(name), max_model_len=longest, enable_prefix_caching=prefix_caching, **options
    ) as llm:
        assert_same_answers(llm.chat(chats.standard(name), chats.GREEDY), expected(name))
        assert llm.stats()["preemptions"] > 0
        assert llm.stats()["late_compilations"] == 0
        assert_idle(llm.stats())


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("name", "form"), cases(NAMES, DECODE_FORMS, usual=lambda name, _: name in CACHE_KINDS)
)
def test_requests_that_share_their_prompts_and_media(checkpoint, expected, name, form):
    """Each chat comes three times in a row, so its blocks and media are hit while another copy decodes."""
    options = limits(name, block_size=4, max_num_seqs=5, max_num_batched_tokens=scaled(name, 32))
    asked, answers = ([x for x in each for _ in range(3)] for each in (chats.standard(name), expected(name)))
    with padded_llm(checkpoint(name), decode_attention=form, **options) as llm:
        assert_same_answers(llm.chat(asked, chats.GREEDY), answers)
        stats = llm.stats()
    assert (stats["cached_tokens"] > 0 or name == "whisper-tiny", stats["late_compilations"]) == (True, 0)
    spec = resolve(checkpoint(name), **options).spec
    # A hit on a snapshot may end inside a KV block, which is then copied.
    assert ("copy" in stats["padding"]) == (
        form == "in_place" or any(spec.windows.values()) or spec.has_states
    )
    assert_idle(stats)


@pytest.mark.parametrize("name", cases(NAMES, quick=is_main))
def test_bfloat16(checkpoint, name):
    with LLM(checkpoint(name), device="cpu", **limits(name, dtype="bfloat16")) as llm:
        results = llm.chat(chats.standard(name), chats.GREEDY)
    assert_close_in_bfloat16(checkpoint(name), chats.standard(name), results)


def card_options(name, form, folder):
    length, chunk = chats.context(name), scaled(name, 24)
    # Few buckets keep the warm-up short.
    plan = {"format": 1, "prefill": [[2, chunk, length]], "decode": [[1, 4], [2, length]]}
    (folder / "plan.json").write_text(json.dumps(plan))
    return limits(
        name,
        max_num_seqs=2,
        block_size=32,
        max_num_batched_tokens=chunk,
        bucket_plan=str(folder / "plan.json"),
        decode_attention=form,
    )


def is_usual_on_the_card(name, mode, form):
    if form == "gather":
        return (name, mode) == ("mllama-tiny", "lazy")
    return name in COMPILED if mode == "compile" else is_main(name) and name not in COMPILED


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode", "form"), cases(NAMES, on_card.MODES, DECODE_FORMS, usual=is_usual_on_the_card)
)
def test_on_the_card(checkpoint, expected, tmp_path, name, mode, form):
    options = card_options(name, form, tmp_path)
    seen = on_card.scenario(
        "traffic", on_card.environment(mode, CARD_MB), checkpoint(name), name, 12, **options
    )
    assert_promises_kept(seen, expected(name), options)

    configs = shutil.copytree(
        checkpoint(name), tmp_path / "configs", ignore=shutil.ignore_patterns("model*", "tok*")
    )
    estimate = scenarios.report("plan", configs, options | {"memory_gib": CARD_MB / 1024})
    profile = seen["profile"]
    assert estimate["weights_bytes"] == profile["weights_bytes"]
    assert 0.95 * profile["kv_blocks"] <= estimate["kv_blocks"] <= profile["kv_blocks"]


@pytest.mark.parametrize(
    ("name", "sizes"),
    cases(NAMES, [(1, 48), (2, 2000), (11, 48)], quick=lambda name, _: name == "mllama-tiny"),
)
def test_profile_with_a_context_below_and_above_the_largest_item(checkpoint, name, sizes):
    sequences, length = sizes
    options = {"max_num_seqs": sequences, "max_model_len": length, "max_num_batched_tokens": 32}
    report = scenarios.report("profile", checkpoint(name), options)
    resolved = resolve(checkpoint(name))
    assert report["prefill_seqs"] == min(8 if resolved.spec.has_states else 4, sequences)
    takes_media = bool(resolved.family.inputs)
    assert {"prefill", "decode", "sampler", *["encoder"] * takes_media} <= report["step_bytes"].keys()
    assert min(report["step_bytes"].values()) > 0


SIDES = st.integers(1, 3) | st.integers(1, 700) | st.sampled_from([3000, 5600])
PICTURES = (
    st.tuples(SIDES, SIDES).filter(lambda size: min(size) < 3000).map(lambda size: chats.picture(0, size))
)
CONTENTS = {
    "image": PICTURES,
    "video": st.builds(
        lambda frame, count: Video(Extent(*frame.size, count, 2.0), iter([frame] * count)),
        PICTURES,
        st.integers(1, 2),
    ),
    "audio": st.floats(0.001, 2).map(lambda seconds: Audio(chats.sound(0, seconds))),
}


@pytest.mark.parametrize("length", [102, 2000])
def test_the_dummy_data_is_the_largest_that_media_can_be(checkpoint, name, length):
    resolved = resolve(checkpoint(name), max_model_len=length)
    assert (resolved.spec.media is None) == (not resolved.family.inputs)
    media, inputs = resolved.spec.media, resolved.family.inputs

    served = []

    @settings(max_examples=30)
    @given(st.one_of(*(st.tuples(st.just(kind), CONTENTS[kind]) for kind in inputs)))
    def check(case):
        kind, content = case
        try:
            item = inputs[kind].prepare(content, {}, length - 1)
        except RequestError as error:
            assert re.search("max_model_len|too short", str(error))  # noqa: PT017 - either outcome is right
        else:
            served.append(kind)
            largest = (kind == "audio" and media.largest_audio) or media.largest
            pieces = len(item.pieces) if kind == "video" else 1  # A video may take any number of calls.
            assert len(item.slots) <= pieces * len(largest.slots)
            assert item.num_blocks <= pieces * largest.num_blocks

    if inputs:
        check()
        assert len(served) >= 15
        assert set(served) == set(inputs)
    if inputs and name not in checkpoints.OUTSIDE:
        assert (len(media.largest.slots), media.largest.num_blocks) == checkpoints.LARGEST[name](length)


@pytest.mark.lengthy
@pytest.mark.parametrize("name", cases(NAMES, usual=lambda name: name in (*COMPILED, "phi3v-tiny")))
def test_on_two_ranks(checkpoint, expected, name):
    with LLM(checkpoint(name), device="cpu", tensor_parallel_size=2, **limits(name)) as llm:
        assert_same_answers(llm.chat(chats.standard(name), chats.GREEDY), expected(name))


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode", "form"),
    cases(
        NAMES, on_card.MODES, DECODE_FORMS, usual=lambda *case: case == ("gemma3-tiny", "lazy", "in_place")
    ),
)
def test_on_two_cards(checkpoint, expected, tmp_path, name, mode, form):
    options = card_options(name, form, tmp_path) | {"tensor_parallel_size": 2}
    env = on_card.environment(mode, CARD_MB)
    seen = on_card.scenario("answers_on_ranks", env, checkpoint(name), chats.standard(name), **options)
    assert_same_answers(seen["results"], expected(name))
    assert (seen["stats"]["late_compilations"], seen["stats"]["cpu_fallbacks"]) == (0, 0)
