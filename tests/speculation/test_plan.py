"""These tests run `hpu-mm plan` with a `speculative_config`, and compare it with the engine that it plans."""

import json
import shlex
import shutil
from collections import Counter
from unittest import mock

import pytest

from hpu_mm import LLM
from hpu_mm.cli import build_parser
from hpu_mm.cli.options import engine_config
from hpu_mm.config import EngineConfig
from hpu_mm.planning.memory.estimate import parallel_sizes
from hpu_mm.worker import resolved_config
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, on_card
from tests.support.checkpoints.heads import HEADS, build_head
from tests.support.marks import cases
from tests.support.published import CONFIGS

pytestmark = pytest.mark.lengthy

SMALL = ["--max-model-len=256", "--max-num-seqs=2", "--max-num-batched-tokens=128"]
TRAFFIC = ["--requests=9", "--rate=1", "--words=9", "--output-tokens=4"]
CARD_MB = 64


def drafting(**keys):
    return f"--speculative-config={json.dumps({'num_speculative_tokens': 3} | keys, default=str)}"


def only_configs(folder, copy):
    """Returns a copy of a checkpoint that has neither weights nor a tokenizer."""
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin", "tok*"))


def as_json(result):
    status, printed, errors = result
    assert status == 0, errors
    return json.loads(printed)


@pytest.mark.card
@pytest.mark.parametrize(
    "case",
    cases(
        ["llama-tiny", "mllama-tiny", "mtp-dense", "eagle3-angelslim-vl", "assistant-e-text"],
        usual=lambda case: case == "llama-tiny",
    ),
)
def test_the_estimate_agrees_with_the_cards_profile(run, checkpoint, tmp_path, case):
    """Each case is a draft head with its target, or a model that is its own draft model."""
    has_head = case in HEADS
    target, keys = build_head(case, tmp_path) if has_head else (checkpoint(case), {"model": checkpoint(case)})
    card = on_card.environment("lazy", CARD_MB)
    done = on_card.command(card, "profile", target, *SMALL, drafting(**keys), "--json")
    profile = as_json((done.returncode, done.stdout, done.stderr))
    if "model" in keys:
        keys["model"] = only_configs(keys["model"], tmp_path / "drafter configs")
    ask = [
        "plan",
        only_configs(target, tmp_path / "configs"),
        *SMALL,
        f"--memory-gib={CARD_MB / 1024}",
        "--json",
    ]
    estimate = as_json(run(*ask, drafting(**keys)))

    assert "verify" in estimate["step_bytes"]
    for ours, theirs in [
        (estimate, profile),
        *([] if has_head else [(estimate["drafter"], profile["drafter"])]),
    ]:
        assert ours["weights_bytes"] == theirs["weights_bytes"]
        assert ours["step_bytes"].keys() == theirs["step_bytes"].keys()
        assert 0.95 * theirs["kv_blocks"] <= ours["kv_blocks"] <= theirs["kv_blocks"]
    plain = as_json(run(*ask))
    assert (estimate["weights_bytes"] > plain["weights_bytes"]) == has_head
    assert estimate["kv_blocks"] < plain["kv_blocks"]
    assert estimate["warmup_seconds"] > plain["warmup_seconds"] * (1 if has_head else 2)
    assert not {"drafter", "drafter_buckets", "drafting"} & plain.keys()


def test_timings_hold_both_models_and_give_the_break_even_point(run, checkpoint, tmp_path):
    file, model = tmp_path / "timings.json", checkpoint("llama-tiny")
    engine = [model, *SMALL, "--timings", file, "--json"]
    keys = drafting(model=model)
    warmed = as_json(run("warmup", *engine, keys))["buckets"]
    stored = json.loads(file.read_text())
    for entry in stored["buckets"]:
        entry["seconds"] = {"decode": 0.09, "verify": 0.11, "sampler": 0.01}.get(entry["phase"], 0.5)
    for entry in stored["drafter_buckets"]:
        entry["seconds"] = {"decode": 0.015, "sampler": 0.005}.get(entry["phase"], 0.5)
    file.write_text(json.dumps(stored))

    found = as_json(run("plan", *engine, keys, *TRAFFIC))
    costs = {"plain_ms": 100, "with_drafts_ms": 120 + 3 * 20, "break_even_tokens": 1.8}
    assert found["drafting"]["steps"] == [pytest.approx({"rows": rows} | costs) for rows in (1, 2)]
    assert (found["drafting"]["is_estimate"], "measured on CPU" in found["drafting"]["basis"]) == (
        False,
        True,
    )
    assert found["predicted"]["per_token_ms"]["median"] == pytest.approx(100)
    assert "assumes no drafts" in found["predicted"]["basis"]
    planned = {
        (phase, key == "drafter_buckets"): len(shapes)
        for key in ("buckets", "drafter_buckets")
        for phase, shapes in found[key].items()
    }
    assert planned == Counter((x["phase"], "of_drafter" in x) for x in warmed)

    def refusal(*flags):
        status, _, errors = run("plan", *engine, *flags)
        assert status == 2
        return errors

    assert "'draft_model', not None" in refusal()
    assert "3, not 2" in refusal(drafting(model=model, num_speculative_tokens=2))
    assert "spec_model_hash" in refusal(drafting(model=checkpoint("llama-one-kv-head")))
    file.write_text(json.dumps(stored | {"drafter_buckets": []}))
    assert "not complete" in refusal(keys)


@pytest.mark.slow
def test_the_printed_command_and_its_saved_plan_make_drafts(run, checkpoint, tmp_path):
    plan, page, model = tmp_path / "plan.json", tmp_path / "plan.html", checkpoint("llama-tiny")
    ask = ["plan", model, *SMALL, *TRAFFIC, "--per-token-ms=100", "--output", plan, "--report", page]
    status, printed, _ = run(*ask, "--tensor-parallel-size=1", drafting(method="ngram", adaptive=False))
    assert status == 0
    for words in ("Tokens to break even", "assumes no drafts", "not measured on a card", " verify,"):
        assert words in printed
        assert words in page.read_text()

    config = engine_config(build_parser().parse_args(shlex.split(printed.splitlines()[-1])[1:]))
    assert config.bucket_plan == str(plan)
    names = ("bucket_plan", "speculative_config", "max_model_len", "max_num_seqs", "max_num_batched_tokens")
    with LLM(model, device="cpu", dtype="float32", **{name: getattr(config, name) for name in names}) as llm:
        llm.generate("one two three " * 9, chats.GREEDY)
        stats = llm.stats()
    assert ("verify" in stats["padding"], stats["late_compilations"]) == (True, 0)


def test_a_drafter_is_checked_as_the_engine_checks_it(run, checkpoint):
    status, _, errors = run("plan", checkpoint("llama-tiny"), drafting(model=checkpoint("idefics3-tiny")))
    assert (status, "its tokenizer differs" in errors) == (2, True)


def test_only_parallel_sizes_that_split_the_drafter_are_tried():
    def sizes(**settings):
        return parallel_sizes(ResolvedConfig.read(EngineConfig(model=CONFIGS / "llama-3.1-8b", **settings)))

    assert sizes() == [1, 2, 4, 8, 16, 32]
    assert sizes(speculative_config={"model": CONFIGS / "qwen2-vl-7b"}) == [1, 2, 4]  # It has 28 heads.


@pytest.mark.slow
def test_a_large_draft_model_at_true_size(run):
    """A step of the 8B reads a ninth of the 70B's bytes, but has 32 of its 80 launches and collectives."""
    ask = ["plan", CONFIGS / "llama-3.1-70b", drafting(model=CONFIGS / "llama-3.1-8b"), "--json"]
    status, printed, _ = run(*ask, "--tensor-parallel-size=2", "--gpu-memory-utilization=0.76")
    changes = json.loads(printed)["changes_that_fit"]
    assert (status, changes["speculative_config"], changes["tensor_parallel_size"]) == (1, None, 4)
    found = as_json(run(*ask, "--tensor-parallel-size=2"))
    assert found["drafter"]["weights_bytes"] == pytest.approx(8.03e9, rel=0.01)
    assert 1 + 3 / 9 < found["drafting"]["steps"][0]["break_even_tokens"] < 1 + 3 * 32 / 80


@pytest.mark.slow
def test_the_search_opens_a_head_seldom_and_keeps_it_in_the_command(run, tmp_path):
    target, keys = build_head("eagle3-authors", tmp_path)
    ask = ["plan", target, "--max-model-len=256", *TRAFFIC, "--per-token-ms=100", "--json"]
    with mock.patch.object(resolved_config, "open_head", wraps=resolved_config.open_head) as opened:
        found = as_json(run(*ask, drafting(**keys)))
    assert opened.call_count <= 4  # Each call would be a request to the hub.
    served = engine_config(build_parser().parse_args(shlex.split(found["deployment"]["command"])[1:]))
    assert served.speculative_config == keys | {"num_speculative_tokens": 3}


@pytest.mark.slow
def test_a_heads_steps_count_towards_the_break_even_point(run):
    """Each of three drafts reads the head's 0.85 GB and the LM head's 2.5 GB, beside a step's 52 GB."""
    pytest.importorskip("transformers.models.qwen3_5")
    ngram, mtp = (
        as_json(run("plan", CONFIGS / "qwen3.5-27b", drafting(method=method), "--json"))["drafting"]["steps"][
            0
        ]
        for method in ("ngram", "mtp")
    )
    assert mtp["break_even_tokens"] - ngram["break_even_tokens"] == pytest.approx(3 * 3.35 / 52, abs=0.03)
