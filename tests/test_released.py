"""These tests check that programs and files of the last release keep working.

That release wrote every file in tests/released.
"""

import json
import shutil
from pathlib import Path

import pytest

from hpu_mm.qa import run_card
from tests.support import surface

RELEASED = Path(__file__).parent / "released"
LIMITS = ["--dtype=float32", "--max-model-len=128", "--max-num-seqs=2", "--block-size=16", "--device=cpu"]


# CHANGELOG.md has the upgrade step for each of these.
REMOVED = ("hpu_mm:encoder_cache_queries", "hpu_mm:encoder_cache_hits")


def assert_kept(part, lines):
    released = set(json.loads((RELEASED / "surface.json").read_text())[part])
    released = {line for line in released if not any(name in line for name in REMOVED)}
    assert len(released) > 100
    assert sorted(released - set(lines)) == []


def test_names_and_signatures():
    assert_kept("python", surface.python_lines())


def test_flags():
    assert_kept("flags", surface.flag_lines())


def test_json_keys(mllama, checkpoint, tmp_path):
    assert_kept("json", surface.json_lines(mllama, checkpoint("whisper-tiny"), tmp_path))


def test_routes_and_metrics(mllama):
    assert_kept("server", surface.server_lines(mllama))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "stored"))


def test_a_card_with_its_golden_file_and_plan(stored, run):
    status, printed, _ = run("qa", "card.yaml", "--strict", "--json")
    (now,), (then,) = (json.loads(text)["cards"] for text in (printed, Path("results.json").read_text()))
    assert status == 0
    for check, released in zip(now["checks"], then["checks"], strict=True):
        assert check | {"detail": "", "seconds": 0} == released | {"detail": "", "seconds": 0}

    golden = json.loads(Path("card.golden.json").read_text())
    golden["answers"][0]["logprobs"][-1] -= 0.01
    Path("card.golden.json").write_text(json.dumps(golden))
    # This failure shows that the card really reads the golden file.
    assert run_card("card.yaml", ["parity"]).with_status("failed")


def test_a_plan_keeps_its_buckets(stored, run):
    _, printed, _ = run("plan", "model", "--bucket-plan=plan.json", *LIMITS, "--json")
    buckets, plan = json.loads(printed)["buckets"], json.loads(Path("plan.json").read_text())
    assert (buckets["prefill"], buckets["decode"]) == (plan["prefill"], plan["decode"])


def test_timings_give_their_times(stored, run):
    """A lone request's first token takes one prefill and one sampler step, as the file timed them."""
    ask = ["plan", "model", "--bucket-plan=plan.json", "--timings=timings.json", *LIMITS, "--json"]
    predicted = json.loads(run(*ask, "--requests=1", "--words=20", "--output-tokens=9")[1])["predicted"]
    prefill, _, _, decode, sampler, *_ = (
        1000 * bucket["seconds"] for bucket in json.loads(Path("timings.json").read_text())["buckets"]
    )
    assert predicted["first_token_ms"]["median"] == pytest.approx(prefill + sampler)
    assert predicted["per_token_ms"]["median"] == pytest.approx(decode + sampler)


def test_a_trace_is_continued_and_read(stored, run):
    before = Path("trace.csv").read_text()
    assert (
        run("generate", "model", "--raw", "--prompt=the cat", "--max-tokens=5", "--record-trace=trace.csv")[0]
        == 0
    )
    header, *rows = Path("trace.csv").read_text().splitlines()
    assert [header, *rows[:2]] == before.splitlines()
    assert rows[2].partition(",")[2] == rows[0].partition(",")[2]
    assert "prefill" in json.loads(run("plan", "model", "--trace=trace.csv", *LIMITS, "--json")[1])["padding"]


def test_batch_output_is_resumed_with_the_same_answers(stored, run):
    first, second = Path("out.jsonl").read_text().splitlines()
    Path("out.jsonl").write_text(first + "\n")
    _, printed, _ = run("generate", "model", "--input=in.jsonl", "--output=out.jsonl", *LIMITS, "--json")
    assert json.loads(printed) == {"answered": 1, "failed": 0, "done_before": 1}
    kept, again = Path("out.jsonl").read_text().splitlines()
    assert kept == first
    now, then = (json.loads(row)["response"]["body"] for row in (again, second))
    assert now["usage"] == then["usage"]
    assert [only_keys_of(a, b) for a, b in zip(now["choices"], then["choices"], strict=True)] == then[
        "choices"
    ]


def only_keys_of(new, old):
    return {key: only_keys_of(new[key], old[key]) for key in old} if isinstance(old, dict) else new
