"""Tests the output, the exit status and the error messages of the `hpu-mm` commands."""

import json
import os
from dataclasses import fields

import pytest
from safetensors.torch import load_file

from hpu_mm.cli import build_parser
from hpu_mm.cli.options import engine_config
from hpu_mm.config import EngineConfig
from tests.support import chats, reference

SMALL = ["--max-model-len", "128", "--max-num-seqs", "2", "--dtype", "float32"]


def test_generate(run, mllama, tmp_path):
    images, flags = [chats.picture(1), chats.picture(2, (120, 40))], []
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
        flags += ["--image", tmp_path / f"{index}.png"]
    wanted = reference.greedy(mllama, [chats.user(*images, "what?")], 9).token_ids
    ask = ["generate", mllama, "--prompt", "what?", "--max-tokens", 9, *flags, *SMALL]
    status, printed, _ = run(*ask, "--json")
    assert (status, json.loads(printed)["token_ids"]) == (0, wanted)
    assert run(*ask)[1] == json.loads(printed)["text"].strip() + "\n"


def test_an_answer_goes_into_a_pipe(run, mllama):
    ask = "generate", mllama, "--prompt=a", "--max-model-len=256", "--json-schema", '{"const": 7}'
    reading, writing = os.pipe()
    with os.fdopen(reading) as pipe:
        with os.fdopen(writing, "w"):
            assert run(*ask, f"--output=/dev/fd/{writing}")[0] == 0
        assert pipe.read() == "7\n"


@pytest.mark.parametrize("name", ["mllama-tiny", "idefics3-tiny", "llama-tiny"])
def test_profile(run, checkpoint, name):
    status, printed, _ = run("profile", checkpoint(name), "--json", *SMALL)
    report = json.loads(printed)
    stored = sum(
        t.numel() for file in checkpoint(name).glob("*.safetensors") for t in load_file(file).values()
    )
    assert (status, report["weights_bytes"], report["prefill_seqs"], report["kv_blocks"]) == (
        0,
        4 * stored,
        2,
        2,
    )
    assert report["peak_bytes"] > report["weights_bytes"] + report["kv_bytes"] + max(
        report["step_bytes"].values()
    )
    assert "KV cache" in run("profile", checkpoint(name), *SMALL)[1]


@pytest.mark.lengthy
def test_the_profile_holds_only_as_many_prompts_as_a_step_can(run, mllama):
    def profile(*flags):
        return json.loads(
            run("profile", mllama, "--json", "--max-model-len=128", "--max-num-seqs=64", *flags)[1]
        )

    few, many = profile("--max-num-prefill-seqs=2"), profile("--max-num-prefill-seqs=8")
    assert (few["prefill_seqs"], many["prefill_seqs"]) == (2, 8)
    assert many["step_bytes"]["prefill"] > 3 * few["step_bytes"]["prefill"]


@pytest.mark.lengthy
def test_warmup_of_the_reference_limits_has_at_most_96_buckets(run, mllama):
    limits = [
        "--max-num-seqs=32",
        "--max-model-len=4096",
        "--max-num-batched-tokens=2048",
        "--max-num-prefill-seqs=1",
    ]
    status, printed, progress = run("warmup", mllama, "--json", "--limit-mm-per-prompt", "image=4", *limits)
    buckets = json.loads(printed)["buckets"]
    assert status == 0
    assert {"encoder", "prefill", "decode", "cross_prefill", "cross_decode", "sampler", "copy"} == {
        b["phase"] for b in buckets
    }
    assert sum(bucket["phase"] not in ("encoder", "sampler") for bucket in buckets) <= 96
    assert all(bucket["seconds"] > 0 for bucket in buckets)
    assert "%|" not in progress  # Progress bars are drawn only on a terminal.


def test_warmup_prints_a_table(run, mllama):
    assert "batch=2, tokens=128, context_blocks=0" in run("warmup", mllama, *SMALL)[1]


def test_every_engine_argument_is_a_flag():
    flags = ["--max_num_seqs=3", "--no-enable-prefix-caching", "--limit-mm-per-prompt", '{"image": 2}']
    arguments = build_parser().parse_args(
        ["profile", "m", *flags, "--mm_processor_kwargs", "do_image_splitting=False"]
    )
    assert engine_config(arguments) == EngineConfig(
        model="m",
        max_num_seqs=3,
        enable_prefix_caching=False,
        limit_mm_per_prompt={"image": 2},
        mm_processor_kwargs={"do_image_splitting": False},
    )
    assert all(option.metadata or option.name == "model" for option in fields(EngineConfig))


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ([], 2, "required: --prompt"),
        (["--prompt", ""], 2, "the prompt is empty"),
        (["--prompt=a", "--image=missing.png"], 2, "error: missing.png cannot be read"),
        (["--prompt=a", "--temperature=-1"], 2, "temperature must be"),
        (["--prompt=a", "--max-num-seqs=0"], 2, "--max-num-seqs must be"),
        (["--prompt=a", "--limit-mm-per-prompt=four"], 2, "neither a JSON object"),
        (["--prompt=a", "--max-model-len=8"], 2, "raise --max-model-len"),
        (["--prompt=a", "--bucket-plan=missing.json"], 2, "missing.json cannot be read"),
        (["--prompt=a", "--num-gpu-blocks-override=1"], 1, "lower --max-model-len"),
    ],
)
def test_errors_are_one_line(run, mllama, flags, status, message):
    code, printed, errors = run("generate", mllama, *flags)
    assert (code, printed) == (status, "")
    assert message in errors.splitlines()[-1]


@pytest.mark.parametrize("name", ["mllama-tiny", "qwen2.5-vl-tiny", "llama-tiny"])
def test_bench_runs_the_same_work_on_a_baseline(run, checkpoint, name):
    load = ["--requests=3", "--output-tokens=5", "--image-side=30-60", "--baseline=transformers"]
    status, printed, _ = run("bench", checkpoint(name), *load, "--json")
    found = json.loads(printed)
    assert (status, found["output_tokens"], found["baseline"]["output_tokens"]) == (0, 15, 15)
    assert 0 < found["first_token_ms"]["median"] <= found["first_token_ms"]["p99"] <= 1000 * found["seconds"]


def test_bench_replays_a_trace(run, mllama, tmp_path):
    (tmp_path / "trace.csv").write_text(
        "arrival_s,text_tokens,image_tokens,output_tokens\n5,3,9 9,4\n5.5,2,,1\n"
    )
    status, printed, _ = run(
        "bench", mllama, "--trace", tmp_path / "trace.csv", "--trace-dir", tmp_path, "--json"
    )
    assert (status, json.loads(printed)["output_tokens"], json.loads(printed)["seconds"] > 0.5) == (
        0,
        5,
        True,
    )
    assert json.loads((tmp_path / "hpu-mm.trace.json").read_text())["traceEvents"]
    assert "First token, p99" in run("bench", mllama, "--requests=1", "--output-tokens=2")[1]
    assert run("bench", mllama, "--images=3-1")[0] == run("bench", mllama, "--rate=0")[0] == 2


def test_the_baseline_for_cards_is_refused_elsewhere(run, mllama, tmp_path, monkeypatch):
    ask = ["bench", mllama, "--device=cpu", "--baseline=optimum-habana"]
    status, _, errors = run(*ask)
    assert (status, "pip install '.[optimum-habana]'" in errors) == (2, True)
    (tmp_path / "optimum").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    status, printed, errors = run(*ask)
    assert (status, printed, "use --baseline transformers" in errors) == (2, "", True)
