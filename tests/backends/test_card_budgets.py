"""These tests use the simulated card's counters to keep optimizations from regressing.

`assert_promises_kept` checks the counters that apply to every family's steps.
"""

import json
import subprocess
import sys

import pytest

from hpu_mm import EngineError, SamplingParams
from tests.support import chats, on_card

pytestmark = pytest.mark.card

SMALL = {"max_model_len": 128, "block_size": 32, "max_num_batched_tokens": 64, "max_num_seqs": 2}
FLAGS = [f"--{name}={value}" for name, value in SMALL.items()]


@pytest.mark.parametrize("mode", on_card.MODES)
@pytest.mark.slow
def test_the_simulated_card_enforces_its_rules(mode):
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "rules.py"]
    env = on_card.environment(mode, 4096)
    done = subprocess.run(command, env=env, cwd=on_card.CARD, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", ["mllama-tiny", "qwen2.5-vl-tiny"])
def test_graphs_keep_only_their_outputs(checkpoint, name):
    seen = on_card.scenario("start_up", on_card.environment(), checkpoint(name), **SMALL)
    report = seen["report"]
    assert report.memory.graph_bytes == pytest.approx(seen["graph_bytes"], rel=0.1)
    samplers = [bucket.shape for bucket in report.buckets if bucket.phase == "sampler"]
    assert seen["graph_bytes"] <= sum(4 * rows * (1 + 2 * logprobs) for rows, _, logprobs, _, _ in samplers)


def test_buckets_share_traces(mllama):
    seen = on_card.scenario("start_up", on_card.environment("compile"), mllama, **SMALL)
    assert seen["card"]["compilations"] <= 2.5 * len(seen["report"].buckets)


@pytest.mark.parametrize("mode", on_card.MODES)
def test_float32_scores_are_not_rounded(mode):
    exact, rounded = (
        on_card.scenario("decode_attention_error", on_card.environment(mode), x) for x in (True, False)
    )
    assert exact < 0.01 < 0.1 < rounded


def test_nothing_runs_after_a_failed_capture():
    with pytest.raises(EngineError, match="start a new process"):
        on_card.scenario("after_a_failed_capture", on_card.environment())


def test_a_little_more_memory_keeps_the_cached_recipes(checkpoint, tmp_path):
    def blocks(memory_mb):
        env = on_card.environment("lazy", memory_mb, VLLM_SKIP_WARMUP="true")
        options = SMALL | {"recipe_cache": tmp_path}
        seen = on_card.scenario("answers", env, checkpoint("llama-tiny"), chats.text_chats()[:1], **options)
        return seen["stats"]["kv_blocks_total"]

    first = blocks(32)
    assert [blocks(32.5), blocks(31.9)] == [first, first]
    assert blocks(64) > 2 * first


def test_steps_are_timed_in_graphs(mllama):
    done = on_card.command(on_card.environment(), "bench", mllama, "--steps", "--json", *FLAGS)
    assert len({step["phase"] for step in json.loads(done.stdout)["steps"]}) == 6


@pytest.mark.slow
def test_a_comparison_names_its_winner(checkpoint):
    env = on_card.environment(None, VLLM_SKIP_WARMUP="true")
    load = ["--requests=1", "--output-tokens=2", "--words=2", "--quantization=fp8", "--json"]
    found = json.loads(
        on_card.command(env, "bench", checkpoint("llama-tiny"), "--compare", *load, *FLAGS).stdout
    )
    devices = [*["Gaudi (torch.compile)"] * 2, *["Gaudi (HPU graphs)"] * 4]
    assert [run["device"] for run in found["runs"]] == devices
    assert [run["decode_attention"] for run in found["runs"][:5]] == [*["in_place"] * 4, "gather"]
    assert [run["compiler_inference_mode"] for run in found["runs"]] == [*[False] * 5, True]
    assert found["best"]["environment"] == "PT_HPU_LAZY_MODE=1"  # without warm-up, tracing dwarfs all else


def test_a_nucleus_below_float32_keeps_the_likeliest_token(checkpoint, expected):
    env, params = on_card.environment(VLLM_SKIP_WARMUP="true"), SamplingParams(top_p=1e-50, max_tokens=3)
    seen = on_card.scenario(
        "answers", env, checkpoint("llama-tiny"), chats.text_chats()[0], params, dtype="float32", **SMALL
    )
    assert seen["results"][0].outputs[0].token_ids == expected("llama-tiny")[0].token_ids[:3]
