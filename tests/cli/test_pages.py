"""Tests `generate` on a document's pages, on text files, and with a system message or a described schema."""

import json
import shutil

import pytest

from hpu_mm import SamplingParams
from hpu_mm.batch import folders, runner
from hpu_mm.multimodal import documents
from tests.support import chats
from tests.support.inputs.documents import saved

SMALL = ["--dtype=float32", "--max-model-len=400", "--device=cpu", "--max-tokens=6", "--ignore-eos"]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
PAGES = [chats.picture(seed, (40, 40)) for seed in range(6)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.fixture
def scans(tmp_path):
    """This folder has a TIFF of six pages, a PDF of two and a picture."""
    (folder := tmp_path / "scans").mkdir()
    (folder / "a.tif").write_bytes(saved(PAGES, "TIFF"))
    (folder / "b.pdf").write_bytes(saved(PAGES[:2], "PDF"))
    PAGES[3].save(folder / "c.png")
    return folder


@pytest.fixture
def ask(run, mllama, out):
    """Returns a function that runs an input, and gives its counts (or else its exit status) and stderr."""

    def call(source, *flags, output=out):
        command = ["generate", mllama, "--input", source, "--output", output, "--prompt=a", "--json"]
        status, counts, errors = run(*command, *SMALL, *flags)
        return tuple(json.loads(counts).values()) if counts else status, errors

    return call


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def places(path):
    """Spells the rows as in "a1 a2 b c1", with a ! after each that failed."""
    return " ".join(
        f"{x['custom_id'][0]}{x.get('page') or ''}{'!' * bool(x['error'])}" for x in rows_of(path)
    )


def answer_to(llm, *parts, system=None):
    messages = [{"role": "system", "content": system}] * bool(system) + [chats.user(*parts)]
    return llm.chat(messages, GREEDY)[0].outputs[0].text.strip()


def test_each_page_gets_its_own_answer_and_a_bad_file_costs_one_row(ask, llm, scans, out):
    (scans / "broken.pdf").write_text("%PDF-1.7 and no more")
    counts, errors = ask(scans, "--per-page")
    assert (counts, places(out)) == ((9, 1, 0), "a1 a2 a3 a4 a5 a6 b1 b2 b! c1")
    assert "broken.pdf: the PDF cannot be read" in errors
    answers = [row.get("answer") for row in rows_of(out)]
    assert answers[:6] == [answer_to(llm, page, "a") for page in PAGES]
    assert (len(set(answers[:6])) > 3, answers[-1]) == (True, answers[3])

    lines = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join(lines[:3]) + lines[3][:50])  # A kill tears the last row.
    assert ask(scans, "--per-page")[0] == (6, 1, 3)
    assert [row.get("answer") for row in rows_of(out)] == answers


@pytest.mark.lengthy
def test_ranges_add_up_and_a_changed_file_loses_its_stale_pages(ask, scans, out):
    counts, errors = ask(scans, "--per-page", "--pages", "2, 5\u20139")
    assert (counts, places(out)) == ((4, 0, 0), "a2 a5 a6 b2")
    assert "1 files have none of --pages 2,5-9, and get no row, such as c.png" in errors
    assert ask(scans, "--per-page", "--pages=1-3")[0] == (4, 0, 2)
    assert places(out) == "a1 a2 a3 a5 a6 b1 b2 c1"
    stored = out.read_bytes()
    status, errors = ask(scans, "--per-page", "--pages=7-")
    assert (status, "a.tif ends at page 6" in errors, out.read_bytes()) == (2, True, stored)
    (scans / "a.tif").write_bytes(saved(PAGES[:2], "TIFF"))
    assert (ask(scans, "--per-page", "--pages=2")[0], places(out)) == ((1, 0, 1), "a2 b1 b2 c1")


@pytest.mark.lengthy
def test_whole_files_and_pages_replace_each_other_but_never_with_an_error(ask, llm, scans, out):
    counts, errors = ask(scans)
    assert (counts, places(out)) == ((2, 1, 0), "a! b c")
    assert "--per-page" in errors
    assert rows_of(out)[0]["error"]["message"] == (
        "a.tif: the document has at least 5 pages, and the limit is 4 images in a prompt; ask about each "
        "page with --per-page, choose fewer with --pages, or raise --limit-mm-per-prompt"
    )
    assert (ask(scans, "--per-page")[0], places(out)) == ((9, 0, 0), "a1 a2 a3 a4 a5 a6 b1 b2 c1")
    assert (ask(scans)[0], places(out)) == ((2, 1, 0), "a1 a2 a3 a4 a5 a6 a! b c")
    assert (ask(scans, "--pages=1,4")[0], places(out)) == ((2, 0, 1), "a a2 a3 a5 a6 b c")
    assert rows_of(out)[0]["answer"] == answer_to(llm, PAGES[0], PAGES[3], "a")
    assert rows_of(out)[0]["source"]["pages"] == "1,4"


@pytest.mark.lengthy
def test_one_document_by_page(ask, run, llm, mllama, scans, out):
    command = ["generate", mllama, "--file", scans / "a.tif", "--prompt=a", "--system=Be brief.", *SMALL]
    wanted = [answer_to(llm, page, "a", system="Be brief.") for page in PAGES[4:]]
    assert run(*command, "--per-page", "--pages=5-")[1] == "".join(
        f"==> a.tif, page {page} <==\n{answer}\n\n" for page, answer in enumerate(wanted, 5)
    )
    assert run(*command, "--pages=6-9")[1].strip() == wanted[1]
    status, _, errors = run(*command)
    assert (status, "--per-page" in errors) == (2, True)
    assert run(*command, "--per-page", "--pages=5-", "--output", out)[0] == 0
    assert ask(scans / "a.tif", "--per-page", "--pages=5-", "--system=Be brief.")[0] == (0, 0, 2)
    assert ask(scans / "a.tif", "--per-page", "--pages=5-", "--system=Be long.")[0] == (2, 0, 0)
    assert [row["source"]["options"]["system"] for row in rows_of(out)] == ["Be long."] * 2


def test_the_broken_one_of_several_files_is_named(run, mllama, scans):
    (scans / "cut.pdf").write_bytes(b"%PDF-1.4")
    files = ["--file", scans / "b.pdf", "--file", scans / "cut.pdf"]
    status, _, errors = run("generate", mllama, *files, "--prompt=a", *SMALL)
    assert (status, "cut.pdf: the PDF cannot be read" in errors) == (2, True), errors


@pytest.mark.parametrize("name", ["smolvlm2-tiny", "qwen2-vl-tiny"])
def test_pages_that_overflow_the_context_name_the_flag(run, checkpoint, tmp_path, name):
    (path := tmp_path / "a.tif").write_bytes(saved([chats.picture(0, (200, 200))] * 16, "TIFF"))
    limits = ["--limit-mm-per-prompt.image=16", "--max-model-len=128"]
    status, _, errors = run("generate", checkpoint(name), "--file", path, "--prompt=a", *SMALL, *limits)
    assert (status, "tokens" in errors, "--per-page" in errors) == (2, True, True), errors


@pytest.mark.lengthy
def test_no_page_reads_the_whole_document_again(ask, scans, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_SETTLING_SECONDS", 0)
    reads = []

    def counted(function):
        return lambda *args: reads.append(function.__name__) or function(*args)

    for module, name in [(documents, "file_digest"), (documents, "_contents"), (folders, "sha256_of")]:
        monkeypatch.setattr(module, name, counted(getattr(module, name)))
    assert ask(scans / "a.tif", "--per-page")[0] == (6, 0, 0)
    assert sorted(reads) == ["_contents", "_contents", "sha256_of"]
    reads.clear()
    assert ask(shutil.copy(scans / "a.tif", tmp_path), "--per-page")[0] == (6, 0, 0)
    assert reads.count("sha256_of") == 2  # The run hashes the copy, and its twin that has the stored rows.


@pytest.mark.lengthy
def test_few_pages_are_decoded_ahead_of_the_engine(ask, tmp_path, monkeypatch):
    (path := tmp_path / "long.tif").write_bytes(saved(PAGES * 5, "TIFF"))
    monkeypatch.setattr(runner, "MAX_PARALLEL_JOBS", 2)
    reply, waiting, most = runner.BatchJob._reply, set(), []

    async def counted(job, entry, call):
        waiting.add(entry["page"])
        most.append(len(waiting))
        try:
            return await reply(job, entry, call)
        finally:
            waiting.remove(entry["page"])

    monkeypatch.setattr(runner.BatchJob, "_reply", counted)
    assert ask(path, "--per-page", "--max-num-seqs=3", "--max-num-prefill-seqs=1")[0] == (30, 0, 0)
    assert most[:2] == [1, 1]  # The first row waits for no other page.
    assert 4 <= max(most) <= 3 + 2 + 2 * 1


def test_text_files_are_input_unless_they_lie_among_media_or_belong_to_a_run(ask, run, llm, mllama, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    (notes / "a.txt").write_bytes("Café\r\n5 €\r\n".encode("utf-16"))
    (notes / "b.md").write_bytes("Café\r\n5 €".encode("cp1252"))
    (notes / "config.yaml").write_text("top-k: 0")
    output = notes / "rows.json"
    flags = ["--config", notes / "config.yaml"]
    assert [ask(notes, *flags, output=output)[0] for _ in range(2)] == [(2, 0, 0), (0, 0, 2)]
    wanted = answer_to(llm, "Café\n5 €\n", "a")
    assert [row["answer"] for row in rows_of(output)] == [wanted] * 2
    assert run("generate", mllama, "--file", notes / "a.txt", "--prompt=a", *SMALL)[1].strip() == wanted
    PAGES[0].save(notes / "c.png")
    counts, errors = ask(notes, *flags, output=output)
    assert (counts, f"'{notes}/**/*.txt'" in errors, places(output)) == ((1, 0, 0), True, "a b c")


@pytest.mark.lengthy
def test_the_model_sees_a_schemas_descriptions(ask, run, mllama, scans, out):
    def schema(**keys):
        return ["--json-schema", json.dumps({"enum": [True], **keys})]

    def prompt_tokens():
        (row,) = rows_of(out)
        return row["response"]["body"]["usage"]["prompt_tokens"]

    picture = scans / "c.png"
    ask(picture, *schema(), "--prompt=a\n\nCount the dogs.")
    typed = prompt_tokens()
    described = schema(description="Count the dogs.")
    assert (ask(picture, *described)[0], prompt_tokens()) == ((1, 0, 0), typed)
    alone = run("generate", mllama, "--file", picture, "--prompt=a", "--json", *SMALL, *described)[1]
    assert json.loads(alone)["prompt_tokens"] == typed
