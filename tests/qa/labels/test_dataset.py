import json
import unicodedata
from dataclasses import replace

import pytest

from hpu_mm import ConfigError
from hpu_mm.qa.card import read_card
from hpu_mm.qa.labels.dataset import Dataset, read_labels

LINES = r"""{"file": "new/café.png", "prompt": "Whose is it?", "expected": "Café Müller"}
{"file": "new/a.pdf", "page": 2, "prompt": "Read it.", "expected": {"total": 1234.5, "paid": true}}
{"files": ["new/café.png", "new/a.pdf"], "prompt": "How many?", "expected": 3}
"""
TABLE = """file,page,error,id,vendor.name,total,paid,day,answer.page
new/café.png,1,,'007,"Müller, Söhne",1234.5,true,2024-03-01,4
new/a.pdf,2,,12,'=1+1,,false,,
"""
SCHEMA = {
    "$defs": {"Vendor": {"properties": {"name": {"type": "string"}}}},
    "properties": {
        "id": {"type": "string"},
        "vendor": {"anyOf": [{"$ref": "#/$defs/Vendor"}, {"type": "null"}]},
        "total": {"type": ["number", "null"]},
        "paid": {"type": "boolean"},
        "day": {"type": "string", "format": "date"},
        "page": {"type": "integer"},
    },
}
SAVED = {
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no final newline": str.rstrip,
    "nfd": lambda text: unicodedata.normalize("NFD", text),
    "backslashes": lambda text: text.replace("new/", ".\\new\\"),
    "escaped backslashes": lambda text: text.replace("new/", "new\\\\"),
    "names in another case": lambda text: text.replace("new/a.pdf", "New/A.PDF"),
    "fence": lambda text: f"```\n{text}```\n",
}
TYPED_LINES = {
    "array": lambda text: json.dumps(list(map(json.loads, text.splitlines())), indent=2),
    "array on one line": lambda text: json.dumps(list(map(json.loads, text.splitlines()))),
    "comments and commas": lambda text: "// March\n" + text.replace("}\n", ",},\n"),
    "python": lambda text: "\n".join(repr(json.loads(line)) for line in text.splitlines()),
    "curly quotes": lambda text: text.replace('"Café Müller"', "\u201cCafé Müller\u201d"),
    "joined files": lambda text: text.replace("\n{", "\n\ufeff{"),
    "keys": lambda text: text.replace('"prompt"', '"note": 1, "Prompt"').replace('"page": 2', '"pages": "2"'),
    "data frame": lambda text: text.replace(": 2,", ': 2.0, "files": null,').replace(": 3}", ": 3.0}"),
    "json as text": lambda text: text.replace(
        '{"total": 1234.5, "paid": true}', r'"{\"total\":1234.5,\"paid\":true}"'
    ),
}
TYPED_TABLES = {
    "semicolons": lambda text: text.replace(",", ";").replace("; S", ", S").replace("1234.5", "1.234,50"),
    "tabs": lambda text: text.replace(",", "\t").replace("\t S", ", S"),
    "titles": lambda text: "sep=,\nInvoices of March,,\n\n" + text + ",,,,\n",
    "excel": lambda text: text.replace("true", "TRUE").replace("1234.5", '"1,234.50"').replace("\n", ",\n"),
    "header": lambda text: text.replace("file,", "File ,").replace("total", " Total"),
}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / unicodedata.normalize("NFD", "café.png")).write_text("a picture")
    (tmp_path / "new" / "a.pdf").write_text("a document")

    def from_content(content, name="labels.jsonl", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_labels(Dataset(tmp_path / name, **options))

    return from_content


def read_table(read, content):
    return read(content, "labels.CSV", prompt="Read it.", schema=SCHEMA)


def meaning(labels):
    return [replace(label, line=0, names=()) for label in labels]


def test_the_clean_files(read):
    labels, notices = read(LINES)
    assert [(x.line, x.prompt, x.pages, x.expected) for x in labels] == [
        (1, "Whose is it?", None, "Café Müller"),
        (2, "Read it.", "2", {"total": 1234.5, "paid": True}),
        (3, "How many?", None, 3),
    ]
    assert ([path.read_text() for path in labels[2].paths], notices) == (["a picture", "a document"], [])
    (first, second), notices = read_table(read, TABLE)
    wanted = {"id": "007", "vendor": {"name": "Müller, Söhne"}, "total": 1234.5, "paid": True}
    assert (first.expected, notices) == (wanted | {"day": "2024-03-01", "page": 4}, [])
    wanted = {"id": "12", "vendor": {"name": "=1+1"}, "total": None, "paid": False, "day": None, "page": None}
    assert (second.line, second.pages, second.expected) == (3, "2", wanted)


@pytest.mark.parametrize("way", SAVED | TYPED_LINES)
def test_lines_as_people_save_and_type_them(read, way):
    assert meaning(read((SAVED | TYPED_LINES)[way](LINES))[0]) == meaning(read(LINES)[0])


@pytest.mark.parametrize("way", SAVED | TYPED_TABLES)
def test_tables_as_spreadsheets_save_them(read, way):
    content = (SAVED | TYPED_TABLES)[way](TABLE)
    assert meaning(read_table(read, content)[0]) == meaning(read_table(read, TABLE)[0])


def test_a_table_without_a_schema_gives_the_labels_of_json_lines(read):
    table = (
        "files,page,prompt,expected,expected.total,expected.paid\n"
        "new/café.png,,Whose is it?,Café Müller\n"
        "new/a.pdf,2,Read it.,,1234.50,TRUE\n"
        '"new/café.png\nnew/a.pdf",,How many?,3\n'
    )
    assert meaning(read(table, "labels.csv")[0]) == meaning(read(LINES)[0])
    (label,), _ = read("file,page,error,answer\nnew/a.pdf,1,,007\n", "rows.csv", prompt="Which?")
    assert label.expected == "007"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "expected": "b"', "the line is not JSON"),
        ('{"prompt": "a" "expected": "b"}', "the line is not JSON"),
        ('{"prompt": "a", "expected": {"total": 12,50}}', "the line is not JSON"),
        ("prompt: a", "the line must be an object"),
        ('{"prompt": "a"}', "the line has no expected answer"),
        ('{"prompt": "a", "expected": {}}', "the line has no expected answer"),
        ('{"prompt": " ", "expected": "b"}', "the line has no prompt"),
        ('{"prompt": ["a"], "expected": "b"}', "prompt must be text"),
        ('{"prompt": "a", "expcted": "b"}', "unknown key 'expcted'; did you mean expected"),
        ('{"prompt": "a", "expected": "b", "image": "x.png"}', "unknown key 'image'; did you mean file"),
        ('{"prompt": "a", "expected": "b", "system": "c"}', "a line takes no system message"),
        ('{"prompt": "a", "expected": {"b": NaN}}', "nan is not a number"),
        ('{"prompt": "a", "expected": "b", "file": 3}', "a file must be a path"),
        ('{"prompt": "a", "expected": "b", "file": "x", "files": ["y"]}', "the line has both file and files"),
        ('{"prompt": "a", "expected": "b", "page": 1}', "pages are chosen from one file"),
        ('{"prompt": "a", "expected": "b", "file": "x", "page": 0}', ".*page"),
    ],
)
def test_a_broken_line_gets_its_number_and_cause(read, line, message):
    with pytest.raises(ConfigError, match=f"labels.jsonl, line 5: {message}"):
        read(f"{LINES}\n{line}\n{LINES}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.replace("1234.5", '"1,234"'), "line 2: total must be a number in the form 1234.5"),
        (TABLE.replace("1234.5", "#N/A"), "line 2: total must be a number"),
        (TABLE.replace("2024-03-01", "3/1/2024"), "line 2: day must be a date in the form"),
        (TABLE.replace('"', ""), "line 2: the row has more cells than the header"),
        (TABLE.replace('Söhne"', "Söhne"), "line 2: the row is not valid CSV"),
        (TABLE + "new/a.pdf,3,the PDF cannot be read", r"line 4: generate failed on this row \(.the PDF"),
        (TABLE.replace("paid", "total"), "line 1: the column total appears twice"),
        (TABLE.partition("\n")[2], "line 1: the table needs a header"),
        (TABLE.partition("\n")[0], "has no labels"),
        (TABLE.replace("new/", "old/"), "line 2: there is no file .*old/café.png; name files relative"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_broken_table_gets_its_line_and_cause(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read_table(read, content)


def test_a_workbook_is_to_be_saved_as_csv(tmp_path):
    (path := tmp_path / "labels.XLSX").write_bytes(b"PK\x03\x04")
    with pytest.raises(ConfigError, match="save it as CSV"):
        read_labels(Dataset(path))


def test_doubtful_lines_get_a_notice(read):
    labels, notices = read(LINES * 2 + '{"prompt": "a", "expected": "b", "file": "gone.png", "note": ""}')
    assert len({label.key for label in labels}) == 7
    assert [notice.split()[-1] for notice in notices] == ["1", "read", "3"]
    assert "line 7: there is no file" in notices[0]


def test_a_key_follows_the_content_of_a_file_and_the_label(read, tmp_path):
    def keys(text):
        return [label.key for label in read(text)[0]]

    before = keys(LINES)
    (tmp_path / "new" / "a.pdf").rename(tmp_path / "new" / "b.pdf")
    assert keys(LINES.replace("a.pdf", "b.pdf")) == before
    (tmp_path / "new" / "a.pdf").write_text("another document")
    assert not set(keys(LINES.replace("Müller", "Meier"))) & set(before)


@pytest.mark.parametrize(
    ("more", "checks"),
    [
        ("", ("accuracy",)),
        ("thresholds: {tokens_per_second: 1, max_logprob_error: 1}", ("parity", "accuracy", "speed")),
        ("checks: [leaks]", ("leaks",)),
    ],
)
def test_a_card_with_a_dataset_runs_only_what_it_asks_for(tmp_path, more, checks):
    (tmp_path / "card.yaml").write_text(f"model: m\ndataset: data\\labels.jsonl\n{more}")
    card = read_card(tmp_path / "card.yaml", {})
    assert (card.checks, card.dataset) == (checks, Dataset(tmp_path / "data" / "labels.jsonl"))


def test_a_card_describes_the_job(tmp_path):
    card, schema = tmp_path / "card.yaml", {"properties": {"Total-Due": {"type": "number"}}}
    (tmp_path / "schema.json").write_text(json.dumps({"json_schema": {"schema": schema}}))
    for given in ("schema.json", "\n  properties:\n    Total-Due: {type: number}"):
        card.write_text(
            f"model: m\ndataset: a.csv\nprompt: P\nsystem: S\nmax_tokens: 9\njson_schema: {given}"
        )
        assert read_card(card, {}).dataset == Dataset(tmp_path / "a.csv", "P", "S", schema, 9)
    card.write_text("model: m\nsystem: S")
    with pytest.raises(ConfigError, match="line 2: system applies only to a dataset"):
        read_card(card, {})
