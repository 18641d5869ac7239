"""Tests runs over a folder with `--data-parallel-size`, which must give the rows of one engine."""

import json

import numpy as np
import pytest

from hpu_mm.config import EngineConfig
from hpu_mm.engine.parallel.group import EngineGroup
from tests.support import chats

TWO = "--data-parallel-size=2"
SMALL = ["--dtype=float32", "--max-model-len=300", "--device=cpu", "--json"]


@pytest.fixture
def routed(monkeypatch):
    """This list gets each request's engine. The second request of engine 1 kills that engine's process."""
    add, numbers = EngineGroup.add, []

    def add_and_kill(group, request_id, *arguments):
        add(group, request_id, *arguments)
        engine = group.engine_of(request_id)
        numbers.append(engine.number)
        if engine.number == 1 and numbers.count(1) == 2:
            engine._core._process.kill()

    monkeypatch.setattr(EngineGroup, "add", add_and_kill)
    return numbers


def test_the_decoding_budget_grows_with_the_engines_unless_it_is_given():
    settings = {}, {"data_parallel_size": 8}, {"data_parallel_size": 8, "max_decode_pixels": 99}
    assert [EngineConfig(model="m", **each).decode_budget for each in settings] == [3 * 2**26, 24 * 2**26, 99]


def test_a_lines_draws_depend_only_on_its_name_and_the_seed(run, mllama, tmp_path):
    def answers(names, *flags):
        body = {"prompt": ["a", "a"], "temperature": 1, "max_tokens": 8, "ignore_eos": True}
        lines = (json.dumps({"custom_id": name, "url": "/v1/completions", "body": body}) for name in names)
        (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
        (out := tmp_path / "out.jsonl").unlink(missing_ok=True)
        assert run("generate", mllama, "--input", source, "--output", out, *SMALL, *flags)[0] == 0
        rows = sorted(map(json.loads, out.read_text().splitlines()), key=lambda row: row["custom_id"])
        return [choice["text"] for row in rows for choice in row["response"]["body"]["choices"]]

    first = answers("xy")
    assert answers("yx") == first
    assert len({*first, *answers("xy", "--seed=1")}) == 8


@pytest.mark.lengthy
def test_an_engines_death_loses_no_row_and_one_engine_resumes_the_output(run, mllama, tmp_path, routed):
    (folder := tmp_path / "pictures").mkdir()
    for seed in range(12):
        chats.picture(seed, (40, 40)).save(folder / f"{seed:02}.png")
    out = tmp_path / "rows.jsonl"

    def answers(*flags):
        command = ["generate", mllama, "--input", folder, "--output", out, "--prompt=a", "--max-tokens=6"]
        counts = json.loads(run(*command, "--ignore-eos", "--temperature=1", *SMALL, *flags)[1])
        rows = map(json.loads, out.read_text().splitlines())
        return tuple(counts.values()), [(row["custom_id"], row["answer"], row["error"]) for row in rows]

    counts, of_two = answers(TWO)
    assert (counts, set(routed), len(routed) > 12) == ((12, 0, 0), {0, 1}, True)
    out.write_text(out.read_text().splitlines(keepends=True)[0])
    assert answers() == ((11, 0, 1), of_two)
    assert len({answer for _, answer, _ in of_two}) > 6


@pytest.mark.slow
def test_two_engines_embed_as_one_does_though_one_dies(run, checkpoint, tmp_path, routed):
    (folder := tmp_path / "notes").mkdir()
    for index in range(12):
        (folder / f"{index:02}.txt").write_text(f"Note {index}")

    def vectors(name, *flags):
        out = tmp_path / name
        command = ["embed", checkpoint("qwen3-embedding-tiny"), "--input", folder, "--output", out]
        assert run(*command, "--strict", *SMALL, *flags)[0] == 0
        with np.load(out) as archive:
            return archive["embeddings"]

    of_two = vectors("two.npz", TWO)
    assert (set(routed), len(routed) > 12) == ({0, 1}, True)
    np.testing.assert_allclose(of_two, vectors("one.npz"), rtol=0, atol=1e-5)
