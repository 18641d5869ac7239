"""These tests check shared encoder calls, calls in parts and copies of the encoder against the reference."""

import json

import pytest
import torch

from hpu_mm import LLM, SamplingParams
from hpu_mm.layers import vision
from hpu_mm.lora.request import LoRARequest
from hpu_mm.models.qwen2_5_vl.tower import QwenTower
from hpu_mm.runner.runner import Runner
from tests.support import chats, on_card, reference
from tests.support.marks import cases
from tests.support.padded import BOTH, exact_llm, padded_llm
from tests.support.parity import assert_idle, assert_same_answers
from tests.support.weights import adapters

SHORT = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=1)
QWENS = ["qwen2.5-vl-tiny", "qwen3-vl-tiny"]
# With these settings, each of the families that share calls makes a small image or a clip one piece.
SETTINGS = {
    "mllama-tiny": {},
    "qwen2.5-vl-tiny": {},
    "qwen3-vl-tiny": {},
    "gemma3-tiny": {},
    "idefics3-tiny": {"do_image_splitting": False},
    "whisper-tiny": {},
}
SMALL_PICTURES = [
    chats.picture(seed, size) for seed, size in enumerate([(40, 40), (56, 30), (20, 50), (9, 9)])
]
# Under `IN_PARTS`, a Qwen tower takes several steps for this picture.
LARGE_PICTURE = chats.picture(9, (400, 380))
IN_PARTS = {"max_model_len": 256, "max_num_batched_tokens": 32, "block_size": 16, "max_num_seqs": 4}


def answers(folder, conversations, **settings):
    return [reference.greedy(folder, chat, SHORT.max_tokens, **settings) for chat in conversations]


def on_the_card(folder, batches, lora_requests, options):
    """Answers each batch of chats in turn, and returns the results, the card's counters and the steps."""
    with LLM(folder, **options) as llm:
        from habana_frameworks.sim import card, stats

        seen = []
        card.peak = card.in_use
        for batch in batches:
            llm.reset_prefix_cache()
            before = stats.snapshot()
            llm.chat(batch, SamplingParams(max_tokens=1), lora_request=lora_requests)
            launches = stats.since(before)["launches"]
            llm.reset_prefix_cache()
            results = llm.chat(batch, SHORT, lora_request=lora_requests)
            seen.append(stats.since(before) | {"results": results, "launches": launches})
        return seen, llm.stats(), llm._engine.core.report.memory.peak - card.peak


def on_two_cards(folder, conversations, lora_requests, options):
    with LLM(folder, tensor_parallel_size=2, **options) as llm:
        return llm.chat(conversations, SHORT, lora_request=lora_requests), llm.stats()


def with_few_buckets(tmp_path, **options):
    """Returns the options with a plan that is quick to warm up, and keeps the encoder's default buckets."""
    plan = {"format": 1, "prefill": [[4, 999, 99]], "decode": [[4, 999]]}
    plan |= {"cross_prefill": [[999, 99]], "cross_decode": [[4, 99]]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    small = {"dtype": "float32", "max_model_len": 128, "block_size": 32, "max_num_seqs": 4}
    return small | {"bucket_plan": tmp_path / "plan.json"} | options


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode"), cases(SETTINGS, on_card.MODES, usual=lambda _, mode: mode == "lazy")
)
def test_four_small_items_take_the_launches_of_one(checkpoint, tmp_path, name, mode):
    folder = checkpoint(name)
    apart = [[chats.user(picture, "what?")] for picture in SMALL_PICTURES]
    batches = [apart[:1], apart, [[chats.user(*SMALL_PICTURES, "what?")]]]
    if name == "whisper-tiny":  # A prompt has only one clip.
        batches = [chats.speech_chats()[:1], chats.speech_chats()[:4]]
    options = with_few_buckets(tmp_path, mm_processor_kwargs=SETTINGS[name], enable_prefix_caching=False)
    seen, _, spare = on_card.in_a_fork(on_card.environment(mode), on_the_card, folder, batches, None, options)
    for batch, counts in zip(batches, seen, strict=True):
        assert_same_answers(counts["results"], answers(folder, batch, **SETTINGS[name]))
        assert counts["launches"] <= 1.25 * seen[0]["launches"]
        assert (counts["compilations"], counts["captures"], counts["loose_kernels"]) == (0, 0, 0)
    assert spare >= 0


@pytest.mark.parametrize("name", cases(["mllama-tiny", "gemma3-tiny"], quick=lambda name: False))
def test_a_batch_that_is_too_large_for_the_chip_runs_in_slices(checkpoint, monkeypatch, name):
    monkeypatch.setattr(vision, "ON_CHIP_BYTES", 3 * 48 * 64 * 4 if name == "mllama-tiny" else 1)
    asked = [[chats.user(picture, "what?")] for picture in SMALL_PICTURES]
    with exact_llm(checkpoint(name)) as llm:
        assert_same_answers(llm.chat(asked, SHORT), answers(checkpoint(name), asked))


@pytest.mark.parametrize(("fault", "engine"), cases(["nan", "huge", "error"], BOTH, quick=lambda *_: False))
def test_a_bad_image_in_a_shared_call_costs_only_its_own_request(checkpoint, monkeypatch, fault, engine):
    folder, real, shared = checkpoint("qwen2.5-vl-tiny"), QwenTower.embed, []

    def embed(tower, tiles, info, *rest):
        x = real(tower, tiles, info, *rest)
        is_bad = (info[:, 2] == 5).repeat_interleave(len(x) // len(info))  # The image is five tokens wide.
        shared.append(int(info[:, 0].max()))
        if fault == "error" and is_bad.any():
            raise RuntimeError("no luck")
        return torch.where(is_bad[:, None], torch.nan, x) if fault == "nan" else x

    def huge_keys(layer):
        def run(x, adapters):
            qkv = layer(x, adapters)
            # Pieces are packed by size, so the bad image's patches come first.
            return torch.cat((qkv[:1] * 1e33, qkv[1:]))

        return run

    asked = [
        [chats.user(picture, "what?")] for picture in (*SMALL_PICTURES[:3], chats.picture(5, (140, 140)))
    ]
    with engine(folder, max_model_len=128, max_num_seqs=4, encoder_graphs=False) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(QwenTower, "embed", embed)
            if fault == "huge":
                first = llm._engine.core.executor.call(
                    lambda w: w.runner._encoder._towers[0]._encoder.layers[1].__self__
                )
                patch.setattr(first, "qkv", huge_keys(first.qkv))
            *others, failed = llm.chat(asked, SHORT)
        assert shared[0] == 4
        assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
        assert_same_answers(others, answers(folder, asked[:3]))
        assert_idle(llm.stats())


@pytest.mark.parametrize("name", cases(QWENS, quick=lambda name: False))
def test_decoding_goes_on_between_the_parts_of_a_large_image(checkpoint, monkeypatch, name):
    folder, real, steps = checkpoint(name), Runner.forward, []
    asked = [chats.text_chats()[0], [chats.user(LARGE_PICTURE, "what?")]]
    with padded_llm(folder, **IN_PARTS) as llm:
        monkeypatch.setattr(Runner, "forward", lambda runner, step: steps.append(step) or real(runner, step))
        results = llm.chat(asked, [chats.GREEDY, SHORT])
    assert_same_answers(results[1:], answers(folder, asked[1:]))
    parts = [index for index, step in enumerate(steps) if step.encode]
    assert len(parts) == 4
    assert all(steps[index + 1].is_decode for index in parts)
    assert [bool(steps[index].encode[0].piece.tiles.nbytes) for index in parts] == [True, False, False, False]


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode"), cases(QWENS, on_card.MODES, usual=lambda *case: case == ("qwen3-vl-tiny", "lazy"))
)
def test_parts_compile_nothing_and_stay_within_the_profile(checkpoint, tmp_path, name, mode):
    folder = checkpoint(name)
    asked = [[chats.user(picture, "what?")] for picture in (LARGE_PICTURE, chats.picture(1, (330, 330)))]
    options = with_few_buckets(tmp_path, **IN_PARTS)
    (counts,), _, spare = on_card.in_a_fork(
        on_card.environment(mode), on_the_card, folder, [asked], None, options
    )
    assert_same_answers(counts["results"], answers(folder, asked))
    assert (counts["compilations"], counts["captures"], counts["loose_kernels"]) == (0, 0, 0)
    assert spare >= 0


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode"),
    cases(["mllama-tiny", *QWENS], on_card.MODES, usual=lambda *case: case == ("mllama-tiny", "lazy")),
)
def test_two_cards_deal_out_images_with_different_adapters(checkpoint, tmp_path, name, mode):
    folder = checkpoint(name)
    targets = r".*(_proj|fc1|fc2|projector|qkv)"
    tuned = [adapters.write(folder, tmp_path / str(seed), seed, target_modules=targets) for seed in (1, 2)]
    requests = [None, *(LoRARequest(str(seed), seed, str(tmp_path / str(seed))) for seed in (1, 2))]
    pictures = [*SMALL_PICTURES[:2], chats.picture(7, (110, 50)), LARGE_PICTURE]
    asked = [[chats.user(picture, "what?")] for picture in pictures]
    users = [1, 2, 0, 1]
    options = with_few_buckets(tmp_path, **IN_PARTS | {"max_num_batched_tokens": 96})
    options |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": 4}
    results, stats = on_card.in_a_fork(
        on_card.environment(mode), on_two_cards, folder, asked, [requests[user] for user in users], options
    )
    models = [reference.fresh(folder), *tuned]
    wanted = [models[user].greedy(chat, SHORT.max_tokens) for user, chat in zip(users, asked, strict=True)]
    assert_same_answers(results, wanted)
    assert stats["late_compilations"] == 0
    assert sum(bucket["hits"] for bucket in stats["buckets"] if bucket["phase"] == "encoder") < len(asked)
