"""Tests `generate --output ROWS.csv` with a model."""

import csv
import json
import shutil
import signal
import subprocess
import sys
import wave
from pathlib import Path

import pytest

from tests.support import chats
from tests.support.inputs.documents import saved
from tests.support.serving import wait_for

SMALL = ["--dtype=float32", "--max-model-len=400", "--device=cpu"]


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def document(path, pages):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(saved([chats.picture(seed, (40, 40)) for seed in range(pages)], "PDF"))
    return path


def test_a_folder_gives_a_row_for_each_page_and_a_column_for_each_field(run, mllama, tmp_path):
    scans = document(tmp_path / "scans" / "=1+1, é.pdf", 2).parent
    (scans / "broken.pdf").write_text("no document")
    fields = {"file": {"const": "=A1"}, "total": {"const": -12.5}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    out = scans / "rows.CSV"
    command = ["generate", mllama, "--input", scans, "--per-page", "--output", out, "--prompt=a", *SMALL]
    command += ["--json-schema", json.dumps(schema)]
    assert run(*command)[:2] == (0, "2 answered, 1 failed, 0 done before\n")
    header, *pages, broken = table(out)
    assert header == ["file", "page", "error", "answer.file", "total"]
    assert pages == [["'=1+1, é.pdf", page, "", "'=A1", "-12.5"] for page in "12"]
    assert (broken[:2], bool(broken[2]), broken[3:]) == (["broken.pdf", ""], True, ["", ""])

    written = out.read_bytes()
    other = document(tmp_path / "other" / "b.pdf", 1).parent
    status, _, errors = run(*command, "--input", other, "--dtype=bfloat16")
    assert (status, "dtype 'float32'" in errors, out.read_bytes()) == (2, True, written)


def test_truncation_never_answers_from_a_part_of_a_file(run, checkpoint, tmp_path):
    document(tmp_path / "over the context.pdf", 4), document(tmp_path / "over the limit.pdf", 5)
    ask = ["generate", checkpoint("idefics3-tiny"), "--input", tmp_path, "--prompt=a", "--truncation=auto"]
    run(*ask, "--output", tmp_path / "a.csv", "--device=cpu", "--max-model-len=40")
    errors = [error for _, _, error, _ in table(tmp_path / "a.csv")[1:]]
    assert [("--per-page" in error, "truncation" in error) for error in errors] == [(True, False)] * 2


def test_one_file_gets_the_answer_that_is_printed_without_an_output(run, mllama, tmp_path):
    ask = ["generate", mllama, "--file", document(tmp_path / "a.pdf", 1), "--prompt=a", "--max-tokens=4"]
    assert run(*ask, "--output", tmp_path / "a.csv", *SMALL)[0] == 0
    header, (name, page, error, answer) = table(tmp_path / "a.csv")
    assert (header, name, page, error) == (["file", "page", "error", "answer"], "a.pdf", "", "")
    assert answer.removeprefix("'") == run(*ask, *SMALL)[1].strip()


@pytest.mark.lengthy
def test_a_folder_of_recordings(run, checkpoint, tmp_path):
    with wave.open(str(tmp_path / "call.wav"), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(range(256)) * 100)
    ask = ["generate", checkpoint("whisper-tiny"), "--input", tmp_path, "--max-tokens=4", "--device=cpu"]
    assert run(*ask, "--output", tmp_path / "a.csv")[0] == run(*ask, "--output", tmp_path / "a.jsonl")[0] == 0
    _, (*start, answer) = table(tmp_path / "a.csv")
    expected = json.loads((tmp_path / "a.jsonl").read_text())["answer"]
    assert (start, answer.removeprefix("'")) == (["call.wav", "", ""], expected)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("generate model --input in.jsonl --output new.csv", ".jsonl"),
        ("run-batch model -i in.jsonl -o new.csv", ".jsonl"),
        ("generate model --prompt=a --file a.png --file b.png --output new.csv", "--per-page"),
        ("generate model --prompt=a --input . --output new.XLSX", "ends in .csv"),
        ("generate model --input . --output new.srt", "not written as .srt"),
        ("generate model --prompt=a --output new.csv", "ends in .txt"),
        ("warmup model --timings sheet.csv", "would be lost"),
    ],
)
def test_what_has_no_row_for_each_file_is_refused(run, tmp_path, monkeypatch, words, advice):
    monkeypatch.chdir(tmp_path)
    Path("sheet.csv").write_text("\ufefffile,page,error,answer\n")
    status, _, errors = run(*words.split())
    assert (status, advice in errors, [x.name for x in tmp_path.iterdir()]) == (2, True, ["sheet.csv"])


def test_json_lines_that_a_release_wrote_under_a_csv_name_resume(run, mllama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = Path(__file__).parents[1] / "released"
    shutil.copytree(mllama, "vision")
    shutil.copy(released / "folder.jsonl", "rows.csv")
    found = run(
        "generate", "vision", "--input", released / "scans", "--output=rows.csv", "--prompt=a", *SMALL
    )
    assert found[:2] == (0, "0 answered, 0 failed, 2 done before\n")
    assert Path("rows.csv").read_bytes() == (released / "folder.jsonl").read_bytes()


@pytest.mark.slow
def test_a_killed_run_ends_with_the_bytes_of_an_unbroken_one(run, mllama, tmp_path):
    ask = ["generate", mllama, "--file", document(tmp_path / "a.pdf", 30), "--per-page", "--prompt=a", *SMALL]
    ask += ["--max-tokens=8", "--max-num-seqs=1", "--json", "--output"]
    whole, out = tmp_path / "whole.csv", tmp_path / "killed.csv"
    with subprocess.Popen([sys.executable, "-m", "hpu_mm", *ask, out], stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: out.exists() and out.read_bytes().count(b"a.pdf") > 2)
            process.send_signal(signal.SIGSTOP)
            refusal = run(*ask, out)[2]
        finally:
            process.kill()
    assert "another run is writing" in refusal
    assert 2 < json.loads(run(*ask, out)[1])["done_before"] < 30
    assert (run(*ask, whole)[0], out.read_bytes(), len(table(out))) == (0, whole.read_bytes(), 31)
