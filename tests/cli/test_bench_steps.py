"""These tests cover `bench --steps`, its roofline bounds, and starting without weights."""

import json
import shutil
from pathlib import Path

import pytest

from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.config import EngineConfig
from hpu_mm.planning.cost_model.step_costs import StepCosts
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, checkpoints


@pytest.mark.parametrize("name", ["mllama-tiny", "qwen2.5-vl-tiny", "whisper-tiny"])
def test_a_config_and_a_tokenizer_are_enough(run, checkpoint, tmp_path, monkeypatch, name):
    monkeypatch.setattr("hpu_mm.worker.timing._MAX_RUNS", 3)
    monkeypatch.setattr("hpu_mm.worker.timing._MAX_STREAMED_BYTES", 2**20)
    folder = shutil.copytree(
        checkpoint(name), tmp_path / name, ignore=shutil.ignore_patterns("*safetensors*")
    )
    limits = ["--max-num-seqs=2", f"--max-model-len={chats.context(name)}", "--dtype=float32"]
    status, printed, _ = run("bench", folder, "--steps", "--load-format=dummy", "--json", *limits)
    found = json.loads(printed)
    assert (
        status,
        {step["phase"] for step in found["steps"]} >= {"encoder", "prefill", "decode", "sampler"},
    ) == (0, True)
    for step in found["steps"]:
        floors = step["flops"] / found["flops_per_second"], step["bytes"] / found["bytes_per_second"]
        assert step["floor_seconds"] == max(floors) >= min(floors) > 0


def test_counts_for_11b_follow_from_its_sizes():
    folder = Path(checkpoints.__file__).parents[1] / "configs/llama-3.2-11b-vision"
    costs = StepCosts(ResolvedConfig.read(EngineConfig(model=folder)), "bfloat16", NumBlocks(512, 128))
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)

    decode = costs.of(Bucket(Phase.DECODE, (32, 256)))
    assert decode.streamed_bytes == pytest.approx(2 * 32 * (layer + 256 * 128 * 2 * 1024), rel=0.005)
    assert decode.flops == pytest.approx(32 * (2 * 32 * layer + 4 * 256 * 128 * 4096), rel=0.005)
    prefill = costs.of(Bucket(Phase.PREFILL, (1, 2048, 0)))
    assert prefill.flops == pytest.approx(32 * 2048 * (2 * layer + 2 * 2048 * 4096), rel=0.005)
    assert costs.of(Bucket(Phase.SAMPLER, (1, 0, 0, 0, 0))).streamed_bytes == pytest.approx(
        2 * 128256 * 4096, rel=0.005
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--compare"], "with a card"), (["--steps", "--rate=2"], "does not go with --rate")],
)
def test_what_cannot_be_timed_is_refused(run, mllama, flags, message):
    status, _, said = run("bench", mllama, *flags)
    assert (status, message in said) == (2, True)
