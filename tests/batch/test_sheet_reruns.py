"""Tests that a CSV output survives crashes, marks stale rows, and never loses what a person changed in it."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from hpu_mm.batch.mirror import MirroredFile

ANSWER = {"note": 'é, "b"\nc', "total": -12.5}


def schema_of(answer):
    fields = {name: {"const": value} for name, value in answer.items()}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return f"--json-schema={json.dumps(schema)}"


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def states(path):
    return [(row[0], row[2].partition(":")[0]) for row in table(path)[1:]]


def notes(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / f"{name}.txt").write_text(f"{name} in {folder.name}")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "rows.csv"


@pytest.fixture
def inbox(tmp_path):
    return notes(tmp_path / "inbox", "a", "b", "c")


@pytest.fixture
def ask(run, checkpoint, inbox, out):
    """Returns a function that runs a folder of text files, and gives its counts or else its error."""

    def call(*flags):
        small = [
            "--dtype=float32",
            "--max-model-len=200",
            "--device=cpu",
            "--json",
            "--prompt=a",
            "--max-tokens=4",
        ]
        _, counts, errors = run(
            "generate", checkpoint("llama-tiny"), "--input", inbox, "--output", out, *small, *flags
        )
        return tuple(json.loads(counts).values()) if counts else errors

    return call


@pytest.mark.lengthy
def test_a_kill_at_any_write_ends_in_the_same_bytes(ask, inbox, out, tmp_path, monkeypatch):
    """The output's folder is copied around each sync and rename of a first run, and of a changed rerun."""
    moments = []

    def record():
        if (found := contents(out.parent)) not in moments:
            moments.append(found)

    def recorded(function):
        def call(*arguments):
            record()
            function(*arguments)
            record()

        return call

    for is_rerun in (False, True):
        if is_rerun:
            (inbox / "a.txt").write_text("another text")
            (inbox / "b.txt").rename(inbox / "d.txt")
        moments.clear()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", recorded(os.fsync))
            patch.setattr(Path, "replace", recorded(Path.replace))
            ask()
        whole = contents(out.parent)
        sizes = {found[out].count(b".txt") for found in moments if out in found}
        assert len(sizes) > 2, "the file grows"
        for found in moments:
            shutil.rmtree(out.parent)
            for path, content in found.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            assert ask()[1] == 0
            assert (out.read_bytes(), contents(out.parent).keys()) == (whole[out], whole.keys())


def test_a_file_behind_or_ahead_of_its_journal_is_completed(ask, out):
    flags = (schema_of(ANSWER), "--max-tokens=99")
    assert ask(*flags) == (3, 0, 0)
    whole, journal = out.read_bytes(), Path(f"{out}.journal", "rows.jsonl")
    assert table(out)[1] == ["a.txt", "", "", ANSWER["note"], "-12.5"]
    for remains in (whole[: whole.rindex("é".encode()) + 1], whole[:-30] + bytes(40), b""):
        out.write_bytes(remains)
        assert (ask(*flags), out.read_bytes()) == ((0, 0, 3), whole)
    journal.write_bytes(journal.read_bytes()[: journal.stat().st_size // 2])
    assert (ask(*flags), out.read_bytes()) == ((2, 0, 1), whole)


def saved(rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode(encoding)


def test_a_file_saved_again_resumes_only_if_its_cells_are_the_same(ask, out):
    flags = (schema_of(ANSWER | {"paid": True}), "--max-tokens=99")
    ask(*flags)
    whole, rows = out.read_bytes(), table(out)
    out.with_stem("rows-edited").write_text("earlier edits")
    for content in [
        whole.replace(b"true", b"TRUE"),
        saved([*rows, [""] * 6], "cp1252", delimiter=";"),
        saved(rows, "utf-16", delimiter="\t", quoting=csv.QUOTE_ALL, lineterminator="\n"),
    ]:
        out.write_bytes(content)
        assert (ask(*flags), out.read_bytes()) == ((0, 0, 3), whole)
    for content in [
        whole.replace(b"-12.5", b"-12.6", 1),
        whole + b"my note",
        saved([[cell.replace(".5", ",5") for cell in row] for row in rows], delimiter=";"),
        saved([rows[0], *reversed(rows[1:])]),
        saved([[*row, "checked"] for row in rows]),
        saved([rows[0], *rows[2:]]),
    ]:
        out.write_bytes(content)
        before = contents(out.parent)
        refusal = ask(*flags)
        assert ("leaves it alone" in refusal, contents(out.parent)) == (True, before)
    subprocess.run(re.search("`(.*)`", refusal)[1], shell=True, check=True)
    assert (ask(*flags), out.read_bytes()) == ((0, 0, 3), whole)
    assert {path.read_bytes() for path in out.parent.glob("*-edited.csv")} == {b"earlier edits", content}


def test_an_edit_during_the_run_is_kept_and_so_are_the_answers(ask, out, monkeypatch):
    append = MirroredFile.append

    def edit_once(self, line):
        append(self, line)
        if b"a.txt" in line:
            out.write_bytes(b"my own table")

    monkeypatch.setattr(MirroredFile, "append", edit_once)
    assert ("leaves it alone" in ask(), out.read_bytes()) == (True, b"my own table")
    out.write_bytes(b"")
    assert (ask(), len(table(out))) == ((0, 0, 3), 4)


def test_a_file_without_a_journal_is_left_alone(ask, out):
    out.parent.mkdir()
    out.write_text("file,page,error,answer\na.txt,,,mine\n")
    before = out.read_bytes()
    assert ("has no journal" in ask(), out.read_bytes(), list(out.parent.iterdir())) == (True, before, [out])


def test_a_path_that_cannot_be_written_is_refused(ask, out):
    out.mkdir(parents=True)
    assert "give --output another path" in ask()
    out.rmdir()
    Path(f"{out}.journal").write_text("in the way")
    assert "cannot be written" in ask()


def test_deleting_the_file_starts_over(ask, inbox, out):
    ask()
    out.unlink()
    (inbox / "a.txt").unlink()
    assert (ask("--seed=1"), states(out)) == ((2, 0, 0), [("b.txt", ""), ("c.txt", "")])


def test_the_output_may_lie_among_the_text_files(ask, inbox):
    assert [ask("--output", inbox / "rows.csv") for _ in range(2)] == [(3, 0, 0), (0, 0, 3)]


def test_rows_that_no_longer_hold_say_so_and_keep_their_answers(ask, inbox, out, tmp_path):
    ask()
    answers = [row[3] for row in table(out)]
    (inbox / "b.txt").unlink()
    (inbox / "c.txt").write_text("another text")
    assert ask("--input", notes(tmp_path / "later", "a")) == (1, 0, 0)
    first, second = str(inbox / "a.txt"), str(tmp_path / "later" / "a.txt")
    assert states(out) == [(first, ""), ("b.txt", "gone"), ("c.txt", "stale"), (second, "")]
    assert [row[3] for row in table(out)[:4]] == answers

    # Another question fails for every file, so the old answers stay, in a column of their own.
    assert ask(schema_of(ANSWER), "--max-tokens=2") == (0, 2, 0)
    header, *rows = table(out)
    assert header == ["file", "page", "error", "note", "total", "answer"]
    assert [(row[0], row[2][:4], row[5]) for row in rows[:1] + rows[2:]] == [
        ("b.txt", "gone", answers[2]),
        (first, "stal", answers[1]),
        (first, "the ", ""),
        ("c.txt", "the ", ""),
    ]
