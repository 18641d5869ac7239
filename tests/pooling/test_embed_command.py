"""Tests `hpu-mm embed`, whose vectors must be those of sentence-transformers."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support import chats
from tests.support.inputs.documents import saved
from tests.support.pooling import reference as reference
from tests.support.serving import wait_for

SMALL = ["--dtype=float32", "--max-model-len=300", "--device=cpu", "--json"]
TEXTS = {"a.txt": "Revenue rose.\n", "b.md": "Café, 請求書", "c.txt": "The end"}


@pytest.fixture
def notes(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    for name, text in TEXTS.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def embed(run, checkpoint, notes):
    """Returns a function that runs the command, and gives its counts (or else its status) and stderr."""

    def call(output, *flags, model="qwen3-embedding-tiny"):
        status, counts, errors = run(
            "embed", checkpoint(model), "--input", notes, "--output", output, *SMALL, *flags
        )
        return tuple(json.loads(counts).values()) if counts else status, errors

    return call


def load(path):
    """Returns the arrays of either kind of output."""
    if path.suffix == ".npz":
        with np.load(path) as archive:
            return dict(archive)
    lines = list(map(json.loads, path.read_text().splitlines()))
    arrays = {key: np.array([line[key] for line in lines]) for key in ("format", "file", "page", "path")}
    return arrays | {"embeddings": np.array([line["embedding"] for line in lines], np.float32)}


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=reference.TOLERANCE)


@pytest.mark.lengthy
def test_pictures_and_pages_get_the_references_vectors(embed, checkpoint, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    pictures = [chats.picture(seed, (64, 96)) for seed in range(4)]
    pictures[0].save(scans / "a.png")
    (scans / "b.pdf").write_text("no document")
    (scans / "c.tiff").write_bytes(saved(pictures[1:], "TIFF"))
    model, out = "qwen3-vl-embedding-tiny", scans / "vectors.npz"
    counts, errors = embed(out, "--input", scans, "--pages=1,3", "--instruction=Find it.", model=model)
    assert (counts, "b.pdf" in errors) == ((3, 1, 0), True)
    stored = load(out)
    assert (stored["file"].tolist(), stored["page"].tolist()) == (["a.png", "c.tiff", "c.tiff"], [1, 1, 3])
    assert (stored["format"], stored["complete"], stored["embeddings"].dtype) == (1, True, np.float32)
    assert json.loads(stored["made_by"].item())["model"] == str(checkpoint(model))
    assert json.loads(stored["options"].item()) == {"instruction": "Find it."}
    assert Image.open(stored["path"][0]).tobytes() == pictures[0].tobytes()

    assert embed(out, "--input", scans, "--pages=2", "--instruction=Find it.", model=model)[0] == (1, 1, 0)
    expected = reference.vectors(checkpoint(model), [[picture] for picture in pictures], prompt="Find it.")
    assert_close(load(out)["embeddings"], expected)


@pytest.mark.lengthy
@pytest.mark.parametrize("model", reference.EMBEDDERS)
def test_text_files_get_the_references_vectors(embed, checkpoint, notes, tmp_path, model):
    (notes / "b.md").write_text(TEXTS["b.md"], encoding="utf-16")
    assert embed(tmp_path / "a.npz", model=model)[0] == (3, 0, 0)
    assert_close(load(tmp_path / "a.npz")["embeddings"], reference.vectors(checkpoint(model), TEXTS.values()))

    assert embed(tmp_path / "a.JSONL", "--dimensions=8", "--prompt-name=query", model=model)[0] == (3, 0, 0)
    declared = json.loads((checkpoint(model) / "config_sentence_transformers.json").read_text())
    prompt = declared["prompts"].get("query")
    cut = reference.vectors(checkpoint(model), TEXTS.values(), prompt=prompt)[:, :8]
    assert_close(load(tmp_path / "a.JSONL")["embeddings"], cut / np.linalg.norm(cut, axis=1, keepdims=True))


@pytest.mark.parametrize("name", ["vectors.npz", pytest.param("vectors.jsonl", marks=pytest.mark.lengthy)])
def test_only_current_vectors_are_stored(embed, notes, tmp_path, name):
    out = tmp_path / name
    embed(out)
    first, whole = load(out), out.read_bytes()
    assert (embed(out)[0], out.read_bytes()) == ((0, 0, 3), whole)
    assert (embed(out, "--dtype=bfloat16")[0], out.read_bytes()) == (2, whole)

    (notes / "a.txt").rename(tmp_path / "d.txt")
    (notes / "b.md").write_text("a " * 999)
    counts, errors = embed(out, "--input", tmp_path / "d.txt")
    assert (counts, "leaves out 2" in errors) == ((1, 0, 0), True)
    assert load(out)["file"].tolist() == ["c.txt", "d.txt"]
    assert_close(load(out)["embeddings"], first["embeddings"][[2, 0]])

    counts, errors = embed(out, "--dimensions=8")
    assert (counts, "truncate_prompt_tokens" in errors) == ((1, 1, 0), True)
    assert (load(out)["file"].tolist(), load(out)["embeddings"].shape) == (["c.txt"], (1, 8))
    assert embed(out, "--truncate-prompt-tokens=-1")[0] == (2, 0, 0)


def test_an_archive_that_numpy_saved_again_is_left_alone(embed, tmp_path):
    embed(out := tmp_path / "vectors.npz")
    whole = out.read_bytes()
    np.savez(out, embeddings=load(out)["embeddings"], labels=[1, 2, 3])
    assert ("leaves it alone" in embed(out)[1], "labels" in load(out)) == (True, True)
    out.write_bytes(b"")
    assert (embed(out)[0], out.read_bytes()) == ((0, 0, 3), whole)


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("qwen3-embedding-tiny", "--output=a.npy", "not written to .npy files"),
        ("qwen3-embedding-tiny", "--dimensions=9999", "at most"),
        ("qwen3-embedding-tiny", "--prompt-name=qeury", "no prompt named"),
        ("qwen3-embedding-tiny", "--input=*.pdf", "embeds only text"),
        ("qwen3-embedding-tiny", "--input=a.pdf", "embeds only text"),
        ("qwen3-reranker-tiny", "", "reranker"),
        ("llama-tiny", "", "pooling"),
    ],
)
def test_a_mistake_is_refused_before_any_output(embed, tmp_path, monkeypatch, model, flags, words):
    monkeypatch.chdir(tmp_path)
    Path("a.pdf").write_bytes(saved([chats.picture(0)], "PDF"))
    status, errors = embed("a.npz", *flags.split(), model=model)
    assert (status, words in errors, list(tmp_path.glob("a.n*"))) == (2, True, [])


@pytest.mark.slow
def test_a_killed_run_goes_on(embed, checkpoint, notes, tmp_path):
    for index in range(400):
        (notes / f"{index}.txt").write_text(f"note {index}")
    out, journal = tmp_path / "killed.npz", tmp_path / "killed.npz.journal" / "rows.jsonl"
    command = ["embed", checkpoint("qwen3-embedding-tiny"), "--input", notes, "--output", out, *SMALL]
    with subprocess.Popen([sys.executable, "-m", "hpu_mm", *command, "--max-num-seqs=1"]) as process:
        wait_for(lambda: journal.exists() and journal.read_text().count("\n") > 2)
        process.send_signal(signal.SIGKILL)
    assert not load(out)["complete"]
    assert 2 < embed(out)[0][2] < 403
    embed(tmp_path / "whole.npz")
    resumed, whole = load(out), load(tmp_path / "whole.npz")
    assert (resumed["complete"], resumed["file"].tolist()) == (True, whole["file"].tolist())
    assert_close(resumed["embeddings"], whole["embeddings"])
