import json
from pathlib import Path

import pytest

from hpu_mm.qa import CardResult, CheckResult, reports
from hpu_mm.qa.labels.accuracy import Accuracy, Score
from hpu_mm.qa.labels.dataset import Label
from tests.test_released import RELEASED

pytestmark = pytest.mark.usefixtures("in_scratch")


@pytest.fixture
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(wrong_totals, wrong_names=(), items=range(40), name="accuracy"):
    scores = [
        Score.of(
            Label(line, "Read it.", {"total": item, "name": "a"}, (f"{item}.png",), key=str(item)),
            json.dumps({"total": -1 if item in wrong_totals else item, "name": "ab"[item in wrong_names]}),
        )
        for line, item in enumerate(items, 1)
    ]
    return CheckResult(name, "passed", "", labels=Accuracy("labels.jsonl", scores))


def write(path, *checks):
    Path(path).write_text(json.dumps(reports.as_json([CardResult("card.yaml", checks=list(checks))])))
    return path


def test_items_are_paired_whatever_their_order(run):
    before = write("before.json", check({0, 1, 2, 3, 4}, {4}))
    after = write("after.json", check({0, 9}, {4}, items=range(39, -1, -1)))
    status, printed, _ = run("compare", before, after, "--json")
    found = json.loads(printed)
    assert (status, found["before"]["accuracy"], found["after"]["accuracy"]) == (0, 35 / 40, 37 / 40)
    assert (found["gained"], found["lost"], found["difference"], found["significant"]) == (3, 1, 0.05, False)
    assert (found["p_value"], found["notices"]) == (pytest.approx(10 / 16), [])
    assert [(x["gained"], x["lost"]) for x in found["fields"].values()] == [(4, 1), (0, 0)]
    changes = {(x["before"] or x["after"])["file"]: x["change"] for x in found["changes"]}
    assert changes == {"9.png": "lost", "4.png": "fields", **{f"{item}.png": "gained" for item in (1, 2, 3)}}
    printed = " ".join(run("compare", before, after)[1].split())
    assert "31 9.png lost (correct) total: -1" in printed
    assert printed.endswith(f"A difference of this size takes about {found['items_needed']} items.")


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        (0, "cannot tell the two apart, as they score the same"),
        (5, "not large enough to tell the two apart (McNemar's exact test gives p = 0.06"),
        (6, "is large enough to tell the two apart: after is worse than before"),
        (25, "5 more rows are not shown"),
    ],
)
def test_the_verdict_says_whether_the_set_is_large_enough(run, lost, words):
    assert words in run("compare", write("a.json", check(())), write("b.json", check(range(lost))))[1]


def test_different_labels_are_named_or_refused(run):
    before = write("before.json", check({0}))
    found = json.loads(run("compare", before, write("b.json", check((), items=range(10, 45))), "--json")[1])
    assert (found["before"]["total"], found["gained"]) == (30, 0)
    assert (found["only_before"], found["only_after"]) == (10, 5)
    assert "different labels" in found["notices"][0]
    status, _, errors = run("compare", before, write("c.json", check((), items=range(50, 60))))
    assert (status, "no item in common" in errors) == (2, True)


def test_one_file_may_hold_a_base_model_and_its_adapters(run):
    checks = check({0, 1, 2}), check({0}, name="accuracy (first)"), check((), name="accuracy (second)")
    assert json.loads(run("compare", write("two.json", *checks[:2]), "--json")[1])["gained"] == 2
    three = write("three.json", *checks)
    assert "'card.yaml (second)'; choose one with --before" in run("compare", three)[2]
    assert (
        json.loads(run("compare", three, "--before=card.yaml", "--after=second", "--json")[1])["gained"] == 3
    )
    assert "give a second file" in run("compare", write("one.json", checks[0]))[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((RELEASED / "results.json").read_text(), "has no accuracy on a dataset"),
        ((RELEASED / "plan.json").read_text(), "does not hold QA results"),
        ("model: m", "does not hold QA results"),
        ('{"format": 2}', "upgrade hpu-mm"),
    ],
    ids=["released", "plan", "card", "newer"],
)
def test_another_file_gets_its_cause(run, content, message):
    Path("other.json").write_text(content)
    status, _, errors = run("compare", "other.json", write("after.json", check(())))
    assert (status, message in errors) == (2, True)
