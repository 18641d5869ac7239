"""These tests check the engine's guarantees on the simulated card, in lazy mode and in compile mode."""

import json
from pathlib import Path

import pytest
import torch

from hpu_mm import LLM, SamplingParams
from tests.support import chats, on_card
from tests.support.marks import cases
from tests.support.parity import assert_close_in_bfloat16, assert_promises_kept, assert_same_answers

pytestmark = pytest.mark.card

SMALL = {"dtype": "float32", "max_model_len": 256, "block_size": 16, "max_num_batched_tokens": 64}
ROOMY = {
    **SMALL,
    "block_size": 64,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
    "max_num_prefill_seqs": 2,
}
# Each load has a checkpoint, the card's MiB, a number of random requests, and the engine's options.
LOADS = {
    "roomy": ("mllama-tiny", 64, 200, ROOMY),
    "tight": ("mllama-tiny", 10.8, 40, {**SMALL, "max_num_seqs": 8, "max_num_batched_tokens": 32}),
    "single": ("mllama-tiny", 32, 12, {**SMALL, "max_num_seqs": 1, "max_num_batched_tokens": 13}),
}


@pytest.mark.parametrize(
    ("load", "mode"), cases(LOADS, on_card.MODES, usual=lambda load, mode: mode == "lazy" or load == "tight")
)
def test_traffic_after_warm_up(checkpoint, expected, mode, load):
    name, memory, requests, options = LOADS[load]
    env = on_card.environment(mode, memory)
    seen = on_card.scenario("traffic", env, checkpoint(name), name, requests, **options)
    assert_promises_kept(seen, expected(name), options)
    assert bool(seen["stats"]["preemptions"]) == (load == "tight")


def test_a_decode_step_moves_little_whatever_the_images(mllama):
    small, large = chats.picture(0, (40, 40)), [chats.picture(seed) for seed in range(4)]
    cases = [
        ([chats.user(small, "what?")], {"temperature": 0}),
        ([chats.user(*large, "what?")], {"temperature": 0}),
        ([chats.user("what?")], {"temperature": 0}),
        ([chats.user(*large, "what?")], {"temperature": 0.8, "top_p": 0.9}),
        ([chats.user(*large, "what?")], {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}),
    ]
    costs = on_card.scenario("decode_costs", on_card.environment(), mllama, cases, max_num_seqs=2, **SMALL)
    assert [(cost["uploads"], cost["downloads"]) for cost in costs] == [(2, 1)] * 5
    assert costs[0]["upload_bytes"] == costs[1]["upload_bytes"] == costs[2]["upload_bytes"]
    assert costs[2]["replays"] == costs[0]["replays"] - 2  # text skips both cross-attention segments


@pytest.mark.parametrize("mode", on_card.MODES)
def test_enforce_eager(mllama, expected, mode):
    options = {**SMALL, "max_num_seqs": 2, "enforce_eager": True}
    seen = on_card.scenario("answers", on_card.environment(mode), mllama, chats.mixed_chats()[:4], **options)
    assert_same_answers(seen["results"], expected("mllama-tiny")[:4])
    assert (seen["card"]["replays"], seen["card"]["compilations"]) == (0, 0)
    assert seen["card"]["fused_kernels"] > 0
    assert seen["memory_after_close"] == 0


def test_the_encoder_can_run_outside_graphs(mllama, expected):
    options = {**SMALL, "max_num_seqs": 2, "encoder_graphs": False}
    seen = on_card.scenario("answers", on_card.environment(), mllama, chats.mixed_chats()[:4], **options)
    assert_same_answers(seen["results"], expected("mllama-tiny")[:4])
    assert seen["card"]["loose_kernels"] > 0
    assert seen["card"]["compilations"] == 0
    assert seen["memory_after_close"] == 0


def test_the_defaults_are_bfloat16_and_on_stock_torch_compile(mllama):
    env = on_card.environment(mode=None, VLLM_SKIP_WARMUP="true")
    seen = on_card.scenario(
        "answers", env, mllama, chats.mixed_chats()[:5], max_model_len=128, max_num_seqs=2
    )
    assert_close_in_bfloat16(mllama, chats.mixed_chats()[:5], seen["results"])
    assert seen["card"]["captures"] == 0 < seen["card"]["replays"]
    assert seen["stats"]["late_compilations"] >= seen["card"]["compilations"] > 0


def test_bfloat16_in_graphs(mllama):
    options = {**SMALL, "dtype": "auto", "max_num_seqs": 4}
    seen = on_card.scenario("answers", on_card.environment(), mllama, chats.mixed_chats(), **options)
    assert_close_in_bfloat16(mllama, chats.mixed_chats(), seen["results"])


def test_a_mask_past_the_fused_kernels_limit_is_cut_up():
    (whole, calls), (cut, cut_calls) = on_card.scenario(
        "attention_in_slices", on_card.environment(), 4 * 16 * 4
    )
    assert (calls, cut_calls) == (1, 4)  # three of the ten queries stay below the limit
    torch.testing.assert_close(cut, whole)


@pytest.mark.parametrize(
    ("memory", "flags", "message"),
    [
        (3, [], "the weights of"),
        (8, [], "ran out of memory in the step prefill(batch=4, tokens=2048, context"),
        (12, ["--max-num-batched-tokens=8", "--max-num-seqs=1"], "lower --max-"),
    ],
)
def test_what_does_not_fit_fails_at_start_up(mllama, memory, flags, message):
    done = on_card.command(on_card.environment("lazy", memory), "profile", mllama, *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_without_a_visible_card(mllama):
    env, ask = on_card.environment(GAUDI_SIM_CARDS="0"), ["generate", mllama, "--prompt=hi", "--max-tokens=2"]
    refused, served = on_card.command(env, *ask, "--device=hpu"), on_card.command(env, *ask, "--json")
    assert refused.returncode == 2
    assert "no Gaudi card is visible" in refused.stderr
    assert "Running on CPU" in served.stderr
    assert len(json.loads(served.stdout)["token_ids"]) == 2


def test_the_recipe_cache_has_a_folder_for_each_model_dtype_and_mode(checkpoint, tmp_path):
    def setting(name, mode, dtype):
        options = {"model": checkpoint(name), "dtype": dtype, "recipe_cache": tmp_path}
        return on_card.scenario("recipe_setting", on_card.environment(mode), **options)

    first = setting("llama-tiny", "lazy", "auto")
    assert first == setting("llama-tiny", "lazy", "bfloat16")
    others = [
        ("mllama-tiny", "lazy", "auto"),
        ("llama-tiny", "compile", "auto"),
        ("llama-tiny", "lazy", "float32"),
    ]
    assert len({first, *(setting(*other) for other in others)}) == 4
    folder, clears, _ = first.split(",")
    assert (Path(folder).parents[1], clears) == (tmp_path, "false")

    key = Path(folder).parent / "key.json"
    key.write_text(key.read_text().replace("GAUDI2", "GAUDI3"))
    done = on_card.command(
        on_card.environment(), "warmup", checkpoint("llama-tiny"), "--recipe-cache", tmp_path
    )
    assert (done.returncode, "was not filled on a GAUDI2" in done.stderr) == (2, True)
    key.write_text("")
    on_card.scenario(
        "recipe_setting", on_card.environment(), model=checkpoint("llama-tiny"), recipe_cache=tmp_path
    )
    assert "GAUDI2" in key.read_text()


def test_buckets_whose_graphs_do_not_fit_are_still_compiled_ahead(mllama, expected):
    env = on_card.environment(VLLM_GRAPH_RESERVED_MEM="0.000004")
    seen = on_card.scenario("answers", env, mllama, chats.mixed_chats()[:4], **SMALL, max_num_seqs=2)
    assert_same_answers(seen["results"], expected("mllama-tiny")[:4])
    assert (seen["card"]["compilations"], seen["card"]["captures"]) == (0, 0)
    assert seen["card"]["replays"] > seen["stats"]["steps"]
    assert seen["card"]["loose_kernels"] > 0


def test_decode_after_a_video_moves_as_little_as_after_text(checkpoint):
    cases = [([chats.user(part)], {"temperature": 0}) for part in (chats.video(0, 16, (56, 56)), "a" * 34)]
    options = {**SMALL, "max_num_seqs": 1}
    video, text = on_card.scenario(
        "decode_costs", on_card.environment(), checkpoint("qwen2.5-vl-tiny"), cases, **options
    )
    assert video == text
    assert video["uploads"] == 2


def test_a_warm_peak_above_the_budget_shrinks_the_caches(mllama, expected):
    env, options = (
        on_card.environment("lazy", 32),
        {**SMALL, "max_num_seqs": 2, "gpu_memory_utilization": 0.5},
    )
    seen = on_card.scenario("with_unprofiled_memory", env, mllama, 2**21, **options)
    assert_same_answers(seen["results"], expected("mllama-tiny"))
    assert (seen["card"]["compilations"], seen["peak"] <= 0.5) == (0, True)
    assert "the budget is 16.00 MiB" in on_card.scenario(
        "with_unprofiled_memory", env, mllama, 12 * 2**20, **options
    )


@pytest.mark.parametrize("mode", on_card.COSTLY_MODES)
def test_fallbacks_and_shrunk_media_stay_in_warmed_shapes(checkpoint, mode):
    folders = checkpoint("whisper-tiny"), checkpoint("qwen2.5-vl-tiny")
    heard, counts = on_card.scenario("real_world_requests", on_card.environment(mode, 128), *folders)
    assert [(count["compilations"], count["captures"]) for count in counts] == [(0, 0)] * 2
    with LLM(folders[0], device="cpu", dtype="float32") as llm:
        short = SamplingParams(temperature=0, max_tokens=6)
        wanted = llm.transcribe((chats.sound(0, 5), 16000), short, timestamps=True, logprob_threshold=0)
    assert heard.text == wanted.text
    timed = (
        [(x.start, x.end, x.text, x.tokens) for x in transcript.segments] for transcript in (heard, wanted)
    )
    assert next(timed) == next(timed)
    for ours, theirs in zip(heard.segments, wanted.segments, strict=True):
        assert (ours.temperature, ours.avg_logprob) == (1, pytest.approx(theirs.avg_logprob, abs=1e-3))
