import json

import numpy as np
import pytest
from PIL import Image

from hpu_mm import RequestError
from hpu_mm.config import EngineConfig
from hpu_mm.multimodal import documents
from hpu_mm.multimodal.documents import Documents
from hpu_mm.utils.page_ranges import PageRanges
from tests.support import chats
from tests.support.inputs.documents import file_part, saved, stream, vector_pdf

PAGES = [chats.picture(0, (110, 50)), chats.picture(1, (50, 160))]
RED_CORNER = "1 0 0 rg 0 0 10 10 re f"


def pages_of(content):
    return [page.decode() for page in Documents(EngineConfig(model="m"), 4).pages_of(content)]


def test_a_documents_pages_are_the_prompts_images(llm):
    drawn = pages_of(saved(PAGES, "PDF"))
    for ours, page in zip(drawn, PAGES, strict=True):
        assert np.abs(np.asarray(ours, int) - np.asarray(page)).mean() < 1  # The PDF holds lossy JPEGs.
    for content, pages in ((saved(PAGES, "TIFF"), PAGES), (saved(PAGES, "PDF"), drawn)):
        as_file, as_images, swapped = llm.chat(
            [[chats.user(*parts, "what?")] for parts in ([file_part(content)], pages, pages[::-1])],
            chats.GREEDY,
        )
        assert as_file.prompt_token_ids == as_images.prompt_token_ids
        assert as_file.outputs[0].token_ids == as_images.outputs[0].token_ids != swapped.outputs[0].token_ids


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_chosen_pages_come_from_the_file_as_it_is_now(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(documents, "_SETTLING_SECONDS", 0)
    path, identities = tmp_path / "scan", set()
    for widths in (range(20, 29), range(30, 42)):
        path.write_bytes(saved([chats.picture(0, (width, 20)) for width in widths], kind))
        pages = Documents(EngineConfig(model="m"), 4).pages_of(path, PageRanges.parse("9, 2-3"))
        assert [page.decode().width for page in pages] == [widths[1], widths[2], widths[8]]
        identities |= {b"".join(page.identity()) for page in pages}
    assert len(identities) == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_text_file_is_known_whatever_its_first_bytes_spell(encoding):
    for text in ("BM is a brand", "P1,P2\n1,2", "a" * 2046 + "\U0001f600 ends the head"):
        (file,) = Documents(EngineConfig(model="m"), None).pages_of(text.encode(encoding))
        assert file.read() == text


def test_one_process_counts_many_pdfs_and_a_bad_file_spoils_only_its_own_count(tmp_path, monkeypatch):
    opened_alone, list_pages = [], documents._contents
    monkeypatch.setattr(
        documents, "_contents", lambda x, most: opened_alone.append(x.name) or list_pages(x, most)
    )
    locked = "/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{0}> /U <{0}> >> /ID [<00> <00>]".format(
        "ab" * 32
    )
    contents = {
        "a.pdf": saved(PAGES, "PDF"),
        "locked.pdf": vector_pdf("").replace(b"/Root", f"{locked} /Root".encode()),
        "torn.pdf": b"%PDF-1.7 and no more",
        "empty.pdf": b"",
        "b.pdf": saved(PAGES * 2, "PDF"),
        "c.tif": saved(PAGES * 3, "TIFF"),
        "d.md": b"A PDF starts with %PDF-1.7",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    counts = documents.count_pages([tmp_path / name for name in contents], EngineConfig(model="m"))
    assert [str(count).partition(";")[0] for count in counts] == [
        *("2", "the PDF needs a password", "the PDF cannot be read", "the file is empty", "4", "6", "1")
    ]
    assert opened_alone == ["locked.pdf", "torn.pdf", "c.tif"]


def test_a_page_is_drawn_as_a_viewer_shows_it():
    (plain,) = pages_of(b"junk from a mail server\n" + vector_pdf(RED_CORNER))
    assert (plain.size, plain.getpixel((5, 95)), plain.getpixel((195, 5))) == (
        (200, 100),
        (255, 0, 0),
        (255,) * 3,
    )
    (turned,) = pages_of(vector_pdf(RED_CORNER, "/MediaBox [0 0 100 50] /Rotate 90"))
    assert np.array_equal(turned, plain.transpose(Image.Transpose.ROTATE_270))
    (odd,) = pages_of(vector_pdf(RED_CORNER, "/MediaBox [0 0 100.5 50]"))
    assert (odd.size, odd.getpixel((5, 95))) == ((201, 100), (255, 0, 0))
    (poster,) = pages_of(vector_pdf(RED_CORNER, "/MediaBox [0 0 14000 14000]"))
    assert 2**22 < poster.width * poster.height <= 2**23
    field = (
        "<< /Type /Annot /Subtype /Widget /FT /Tx /T (a) /V (42) /Rect [0 0 90 40] /DA (/Helv 30 Tf 0 g) >>"
    )
    form = "/AcroForm << /Fields [5 0 R] /NeedAppearances true >>"
    (filled,) = pages_of(vector_pdf("", "/MediaBox [0 0 100 50] /Annots [5 0 R]", form, [field]))
    assert np.asarray(filled).min() < 50


def test_a_page_that_never_ends_is_given_up(monkeypatch):
    """Each of the page's nested form objects draws the next one ten times."""
    monkeypatch.setattr(documents, "_CPU_SECONDS", 1)
    forms = [
        stream(
            "/X Do " * 10 if depth < 9 else RED_CORNER,
            f"/Subtype /Form /BBox [0 0 99 99] /Resources << /XObject << /X {6 + depth} 0 R >> >>",
        )
        for depth in range(10)
    ]
    with pytest.raises(RequestError, match="too much time or memory"):
        pages_of(
            vector_pdf("/X Do", "/MediaBox [0 0 99 99] /Resources << /XObject << /X 5 0 R >> >>", more=forms)
        )


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([file_part(saved(PAGES * 3, "PDF"))], "6 pages, and the limit is 4"),
        ([file_part(saved(PAGES * 9, "TIFF"))], "at least 5 pages"),
        ([file_part(saved(PAGES, "TIFF"))] * 3, "the limit is 4"),
        ([file_part(b"%PDF-1.7 and no more")], "PDF cannot be read"),
        ([{"type": "file", "file": {"file_data": b"\0\1 binary"}}], "save it as a PDF, .* or as plain text"),
        (
            [file_part(saved(PAGES, "PDF")) | {"pages": "2-3"}],
            "ends at page 2, so it lacks some of the pages",
        ),
        ([file_part(saved(PAGES[:1], "TIFF")) | {"pages": 2}], "ends at page 1"),
        (
            [file_part(saved(PAGES * 3, "TIFF")) | {"pages": "2-"}],
            "the choice has 5 pages, and the limit is 4",
        ),
        ([file_part(saved(PAGES, "PDF")) | {"page": 1}], "did you mean pages"),
        ([{"type": "file", "file": {"file_data": b"a " * 2**20}}] * 3, "the prompt has over .* characters"),
        ([file_part(b"plain text")], "not in a supported format"),
        ([{"type": "file", "file": {"file_id": "a"}}], "needs .*file_data"),
        (
            [{"type": "image", "image": saved(PAGES, "PDF")}],
            'the file is a PDF; send it as a part of type "file"',
        ),
    ],
)
def test_refusals(llm, parts, words):
    with pytest.raises(RequestError, match=words):
        llm.chat([chats.user(*parts, "what?")])


def test_a_folder_is_a_batch_that_resumes(run, mllama, llm, tmp_path):
    folder, output = tmp_path / "scans [1]", tmp_path / "rows.jsonl"
    (folder / "May").mkdir(parents=True)
    PAGES[0].save(folder / "a é.PNG")
    (folder / "May" / "b.tif").write_bytes(saved(PAGES, "TIFF"))
    for name in ("broken.pdf", "notes.txt", "._a.png"):
        (folder / name).write_text("%PDF-")
    ask = [
        "generate",
        mllama,
        "--dtype=float32",
        "--prompt=what?",
        "--max-tokens=5",
        "--ignore-eos",
        "--json",
    ]

    def rows_after(source, counts):
        status, printed, _ = run(*ask, "--input", source, "--output", output)
        assert (status, list(json.loads(printed).values())) == (0, counts)
        rows = list(map(json.loads, output.read_text().splitlines()))
        assert len(rows) == sum(counts)
        return {row["custom_id"]: row for row in rows}

    rows = rows_after(folder, [2, 1, 0])
    assert "broken.pdf: " in rows.pop("broken.pdf")["error"]["message"]
    params = chats.GREEDY.clone()
    params.max_tokens = 5
    wanted = llm.chat([[chats.user(*pages, "what?")] for pages in (PAGES, PAGES[:1])], params)
    assert {name: row["answer"] for name, row in rows.items()} == {
        name: result.outputs[0].text.strip()
        for name, result in zip(["May/b.tif", "a é.PNG"], wanted, strict=True)
    }
    (folder / "broken.pdf").write_bytes(saved(PAGES, "PDF"))
    PAGES[1].save(folder / "a é.PNG")
    assert rows_after(folder, [2, 0, 1])["a é.PNG"]["id"] != rows["a é.PNG"]["id"]
    output.unlink()
    assert len(rows_after(tmp_path / "*" / "*.pdf", [1, 0, 0])) == 1


def test_mistakes_about_folders_and_schemas(run, mllama, tmp_path):
    PAGES[0].save(tmp_path / "a.png")
    ask = ["generate", mllama, "--prompt=a", "--max-model-len=256", "--output", tmp_path / "rows"]
    for more, words in [
        (["--input", tmp_path / "scanz"], "scanz does not exist"),
        (["--input", tmp_path, "--format=srt"], "--format does not go with a prompt"),
        (["--json-schema", '{"total": "number"}'], "has no JSON schema keyword"),
    ]:
        status, _, errors = run(*ask, *more)
        assert (status, words in errors) == (2, True)
    wrapped = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    assert run(*ask, "--json-schema", json.dumps(wrapped))[0] == 0
    assert (tmp_path / "rows").read_text() == "7\n"
