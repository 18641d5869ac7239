"""QA checks an embedder or a reranker against sentence-transformers, and sees a fault in the engine."""

import pytest

from hpu_mm.inputs.pooling_format import PoolingFormat
from hpu_mm.qa import pooled, run_card
from hpu_mm.qa.harness import Harness
from tests.support import on_card
from tests.support.marks import cases
from tests.support.pooling.reference import EMBEDDERS, RERANKERS, without_video_processor


@pytest.fixture
def card(checkpoint, tmp_path):
    def write(name, more=""):
        path = tmp_path / "card.yaml"
        path.write_text(f"model: {checkpoint(name)}\nmax_model_len: 512\nmax_num_seqs: 4\n{more}")
        return path

    return write


def outcomes(result):
    return {check.name: check.status for check in result.checks}


@pytest.mark.parametrize(
    ("name", "dtype"),
    cases(
        EMBEDDERS + RERANKERS,
        ("float32", "bfloat16"),
        usual=lambda *case: case in ((EMBEDDERS[0], "bfloat16"), (RERANKERS[1], "float32")),
        quick=lambda *case: False,
    ),
)
def test_a_sound_engine_passes(name, dtype, card, monkeypatch):
    monkeypatch.setattr(pooled, "find_spec", bool)
    with without_video_processor():
        result = run_card(card(name), device="cpu", dtype=dtype)
    passed = dict.fromkeys(("parity", "invariance", "leaks"), "passed")
    assert outcomes(result) == passed | dict.fromkeys(("shapes", "memory"), "skipped"), result.checks


@pytest.mark.parametrize("dtype", cases(("float32", "bfloat16"), quick=lambda dtype: dtype == "float32"))
def test_a_lost_end_token_fails_parity(dtype, card, monkeypatch):
    monkeypatch.setattr(PoolingFormat, "adds_special_tokens", lambda *_: False)
    result = run_card(card(EMBEDDERS[0]), ["parity", "invariance"], device="cpu", dtype=dtype)
    assert outcomes(result) == {"parity": "failed", "invariance": "passed"}


def test_a_result_that_depends_on_the_chunks_fails_invariance(card, monkeypatch):
    run = Harness.run

    def drifting(harness, requests):
        results = run(harness, requests)
        scheduler = harness.engine.core.scheduler
        if scheduler.bounds.limits.max_num_batched_tokens < harness.limits.max_num_batched_tokens:
            results[2].outputs[0].pooled = results[2].outputs[0].pooled + 0.01
        return results

    monkeypatch.setattr(Harness, "run", drifting)
    (check,) = run_card(card(RERANKERS[0]), ["invariance"], device="cpu", dtype="float32").checks
    assert (check.status, check.detail[:12]) == ("failed", "in chunks of")


@pytest.mark.lengthy
def test_small_chunks_leave_the_encoders_parts_as_they_were_warmed_up(card):
    (check,) = run_card(card("qwen3-vl-tiny"), ["invariance"], device="cpu", dtype="float32").checks
    assert check.status == "passed", check.detail


def test_what_cannot_be_checked_says_why(card, run):
    path = card(EMBEDDERS[0], "checks: [parity, images]\nhf_overrides: {rope_theta: 500.0}")
    parity, images = run_card(path, device="cpu").checks
    assert (parity.status, images.status) == ("skipped", "skipped")
    assert "hf_overrides" in parity.detail
    assert "generates text" in images.detail
    status, _, error = run("qa", path, "--record")
    assert status == 2
    assert "no golden file" in error


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode"),
    cases((RERANKERS[0], EMBEDDERS[1]), on_card.MODES, usual=lambda *case: case == (EMBEDDERS[1], "lazy")),
)
def test_the_resource_checks_pass_on_the_card(name, mode, card):
    flags = "--checks=invariance,shapes,memory,leaks", "--dtype=float32", "--strict"
    done = on_card.command(on_card.environment(mode), "qa", card(name, "max_num_batched_tokens: 128"), *flags)
    assert done.returncode == 0, done.stdout + done.stderr
