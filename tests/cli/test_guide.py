"""The guide in docs/documents.md works as it is written."""

import csv
import os
import re
import runpy
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

import hpu_mm
from tests.support.inputs import documents
from tests.support.pooling import reference as pooling_reference

GUIDE = (Path(__file__).parents[2] / "docs/documents.md").read_text()
BLOCKS = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
INVOICES = {"april.pdf": [("Acme", 12.5), ("Globex", 340)], "may.pdf": [("Hooli", 78), ("Acme", 5)]}


def drawn(vendor, total):
    page = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(page).text((20, 20), f"Invoice from {vendor}\nTotal: {total}", "black", font_size=36)
    return page


@pytest.fixture
def pages(tmp_path, monkeypatch, checkpoint):
    """Sets up the guide's folder and variables, and returns each page's picture by its printed name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("READER", "HuggingFaceTB/SmolVLM-256M-Instruct")
    monkeypatch.setenv("EMBEDDER", str(checkpoint("qwen3-vl-embedding-tiny")))
    monkeypatch.setenv("RERANKER", str(checkpoint("qwen3-vl-reranker-tiny")))
    Path("invoices").mkdir()
    pictures = {}
    for name, invoices in INVOICES.items():
        pdf = documents.saved([drawn(*invoice) for invoice in invoices], "PDF")
        Path("invoices", name).write_bytes(pdf)
        pictures |= {f"{name}, page {number}": page for number, page in enumerate(documents.rendered(pdf), 1)}
    return pictures


@pytest.mark.lengthy
def test_the_search_prints_the_pages_that_the_reference_ranks_first(pages, run, monkeypatch, capsys):
    pytest.importorskip("faiss")
    (embedding,) = (block for block in BLOCKS if block.startswith("hpu-mm embed"))
    status, _, log = run(*shlex.split(os.path.expandvars(embedding))[1:])
    assert status == 0, log
    Path("search.py").write_text(re.search(r"search.py <<'END'\n(.*?)\nEND\n", GUIDE, re.DOTALL)[1])
    monkeypatch.setattr(sys, "argv", ["search.py", "Who billed 12.50?"])
    monkeypatch.setattr(hpu_mm, "LLM", partial(hpu_mm.LLM, dtype="float32"))  # as the reference runs
    runpy.run_path("search.py")
    printed = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()[1:]]
    reranker = Path(os.environ["RERANKER"])
    scores = pooling_reference.scores(reranker, sys.argv[1], [[page] for page in pages.values()])
    best = sorted(zip(scores, pages, strict=True), reverse=True)[:3]
    assert [(float(score), name) for score, name in printed] == [
        (pytest.approx(score, abs=0.006), name) for score, name in best
    ]


@pytest.mark.slow
@pytest.mark.real_weights
@pytest.mark.timeout(1800)
def test_the_whole_guide_runs_in_a_shell(pages, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for block in BLOCKS:
        if not block.startswith(("export", "pip")):
            subprocess.run(["bash", "-c", block], check=True)
    with Path("invoices.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["vendor"], float(row["total"])) for row in csv.DictReader(file)]
    assert rows == [invoice for invoices in INVOICES.values() for invoice in invoices]
    assert "4 of 4" in Path("before.json").read_text()
