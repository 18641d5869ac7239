import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm.qa.labels.accuracy import Accuracy, Score
from hpu_mm.qa.labels.dataset import Label

INVOICE = {"total": 12.5, "vendor": {"name": "Acme", "city": None}, "items": [{"count": 2}], "paid": True}
RIGHT = (
    '{"total": 12.50, "vendor": {"name": "ACME."}, "items": [{"count": 2.0, "x": 1}], "paid": true, "y": 0}'
)
FIELDS = ["total", "vendor.name", "vendor.city", "items", "paid"]


def score(expected, answer, **options):
    return Score.of(Label(1, "Read it.", expected), answer, **options)


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        ("Paris", "  paris.\n"),
        ("Paris!", "PARIS ?!"),
        ("Paris", "Paris…"),
        ("東京", "東京。"),
        ("नमस्ते", "नमस्ते।"),
        ("Straße", "STRASSE"),
        ("Café", "Cafe\u0301"),
        ("O\u2019Neil\xa0Ltd.", "O'Neil Ltd"),
        ("5%", "5%."),
        (12.5, "12.50"),
        (42, "42."),
        (4.2, "\uff14\uff0e\uff12"),
        (-3, "\u22123"),
        (1234.5, "1,234.50"),
        (1234.5, "1.234,5"),
        (0.125, "0,125"),
        (42, "```json\n42\n```"),
        (True, "Yes."),
        (False, "false"),
        (["a", 1], '["A", 1.0]'),
    ],
)
def test_an_answer_that_differs_only_in_form_is_correct(expected, answer):
    assert score(expected, answer).is_correct


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        ("Paris", "It is Paris."),
        ("Paris", ""),
        ("5", "-5"),
        ("5", ".5"),
        ("5", "5%"),
        ("5", "5\uff05"),
        ("5", "5-"),
        ("15", "1.5"),
        ("7", "007"),
        ("22", "2²"),
        ("O", "O-"),
        ("C", "C#"),
        ("?", "."),
        ("Cafe", "Café"),
        (5, "-5"),
        (5, ".5"),
        (5, "5%"),
        (15, "1,5"),
        (1, "true"),
        (True, "1"),
        (False, "maybe"),
        (0, "none"),
        (0, "NaN"),
        (10**17 + 1, str(10**17)),
        (["a", "b"], '["b", "a"]'),
        (["a"], '["a", "b"]'),
    ],
)
def test_an_answer_of_another_value_is_a_miss(expected, answer):
    assert not score(expected, answer).is_correct


@given(
    st.decimals(-9999, 9999, places=2), st.decimals(-9999, 9999, places=2), st.sampled_from(["", ".", " !"])
)
def test_numbers_match_only_if_they_are_equal(a, b, ending):
    assert score(float(a), f"{a:,}{ending}").is_correct
    for other in (b, -a, a * 100):
        assert score(float(a), f"{other}{ending}").is_correct == (a == other)


def test_a_schema_may_ask_for_a_json_string():
    assert score("red", '"Red"', has_schema=True).is_correct


@pytest.mark.parametrize(
    ("answer", "wrong"),
    [
        (RIGHT, []),
        (RIGHT.replace("true", 'true, "unlabelled": 0'), []),
        (f"Here it is:\n```json\n{RIGHT}\n```\nAnything else?", []),
        (RIGHT.replace("12.50", '"12.50"'), []),
        (RIGHT.replace("12.50", "125"), ["total"]),
        (RIGHT.replace("true", "1"), ["paid"]),
        (RIGHT.replace('"ACME."', '"Acme", "city": "Bern"'), ["vendor.city"]),
        (RIGHT.replace('{"name": "ACME."}', '"Acme"'), ["vendor.name", "vendor.city"]),
        (RIGHT.replace("2.0", "3"), ["items"]),
        (RIGHT[:-1], FIELDS),
        (f"[{RIGHT}]", FIELDS),
        ("[" * 5000, FIELDS),
        ("The total is 12.5.", FIELDS),
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_is_compared_by_field(answer, wrong):
    scored = score(INVOICE, answer)
    assert scored.fields == {name: name not in wrong for name in FIELDS}
    assert scored.is_correct == (not wrong)


def test_a_threshold_that_equals_the_accuracy_is_met():
    right, wrong = score("a", "a"), score("a", "b")
    for correct in range(101):
        scores = [right] * correct + [wrong] * (100 - correct)
        threshold = float(f"{correct // 100}.{correct % 100:02}")
        assert Accuracy("", scores, threshold).passes
        assert not Accuracy("", scores, threshold + 1e-9).passes


def test_without_a_threshold_only_a_run_without_any_answer_fails():
    failure = Score.of_failure(Label(1, "Read it.", INVOICE), "no such file")
    assert failure.fields == dict.fromkeys(FIELDS, False)
    assert (Accuracy("", [failure, score("a", "b")]).passes, Accuracy("", [failure]).passes) == (True, False)
