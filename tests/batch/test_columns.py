"""Tests how answers become the columns and cells of a spreadsheet."""

import csv
import io
import random

import pytest
from pydantic import BaseModel

from hpu_mm.batch.columns import Columns, csv_line
from hpu_mm.qa.labels import records


def cells_of(line):
    (cells,) = csv.reader(io.StringIO(line.decode(), newline=""))
    return cells


def object_of(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    "text",
    [
        *("=1+1", "+49 30 1234", "-2+3", "- a list", "@SUM(A1)", " =1", "\t1", "\r1", "\n=1", "\uff1d1", "-"),
        *("007", "00.5", "-007", "4111111111111111", "4006381333931", "12E3", "1/2", "10-12"),
    ],
)
def test_text_that_a_spreadsheet_would_run_or_change_gets_an_apostrophe(text):
    assert cells_of(csv_line([text, 1])) == [f"'{text}", "1"]
    # A corrected copy of the spreadsheet is a label file, whose reader must remove that apostrophe.
    assert records._TEXT_MARK.sub("", f"'{text}") == text


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *((text, text) for text in ("a=b", "-12.5", "0", "0.5", "2024-01-05", "'Tis", "請求書", "فاتورة")),
        *((-12.5, "-12.5"), (-3, "-3"), (0, "0"), (-1e-7, "-1e-07"), (10**15 - 1, "9" * 15)),
        (10**15 + 1, "'1000000000000001"),
        *((None, ""), (True, "true"), (False, "false"), (["é", 1], '["é", 1]'), ({}, "{}")),
        *(("a\0b", "a\ufffdb"), ("caf\udce9.pdf", "caf\\udce9.pdf")),
    ],
)
def test_the_cell_of_a_value(value, cell):
    assert cells_of(csv_line([value, 1])) == [cell, "1"]


def test_any_text_comes_back_in_its_own_cell():
    rng = random.Random(0)
    for _ in range(300):
        texts = ["x" + "".join(rng.choices("a,;\t\"'\r\n =é字\u2028", k=rng.randrange(6))) for _ in range(3)]
        assert cells_of(csv_line(texts)) == texts
    assert csv_line(["a;=1+1", 2]) == b'"a;=1+1","2"\r\n'


class Vendor(BaseModel):
    name: str
    city: str | None = None


class Invoice(BaseModel):
    vendor: Vendor | None
    lines: list[Vendor]
    total: float
    replaces: "Invoice | None" = None


def test_a_pydantic_schema_gives_a_column_for_each_field():
    columns = Columns(Invoice.model_json_schema())
    assert columns.names == ["vendor.name", "vendor.city", "lines", "total", "replaces"]
    answer = {"vendor": {"name": "A"}, "lines": [{"name": "B"}], "total": 0, "replaces": {"total": 1}}
    assert columns.split(answer) == (["A", None, [{"name": "B"}], 0, {"total": 1}], None)
    assert columns.split({"vendor": None, "total": 2}) == ([None, None, None, 2, None], None)


def test_what_no_column_holds_is_left_over():
    columns = Columns({"anyOf": [object_of(a=object_of(b={})), object_of(c={}), {"type": "integer"}]})
    assert columns.names == ["a.b", "c"]
    assert columns.split({"a": {"b": 1, "x": 0}, "y": False}) == ([1, None], {"a": {"x": 0}, "y": False})
    assert columns.split({"a": "text"}) == ([None, None], {"a": "text"})
    assert columns.split(0) == ([None, None], 0)


@pytest.mark.parametrize("schema", [None, {"type": "array"}, {"type": "object"}, {"$ref": "#"}])
def test_an_answer_without_fields_stays_whole(schema):
    columns = Columns(schema)
    assert (columns.names, columns.split({"a": 1})) == ([], ([], {"a": 1}))


def test_no_two_columns_have_one_name():
    schema = object_of(file={}, page={}, error={}, answer={}, a=object_of(b={}), **{"a.b": {}})
    own = [f"answer.{name}" for name in ("file", "page", "error", "answer")]
    assert Columns(schema).names == [*own, "a.b", "answer.a.b"]


def test_references_that_expand_exponentially_give_a_bounded_number_of_columns():
    levels = {
        f"l{depth}": object_of(**{f"{side}{depth}": {"$ref": f"#/$defs/l{depth + 1}"} for side in "ab"})
        for depth in range(60)
    }
    names = Columns({"$ref": "#/$defs/l0", "$defs": levels | {"l60": {}}}).names
    assert (names[-1], len(names) < 5000) == ("b0", True)
