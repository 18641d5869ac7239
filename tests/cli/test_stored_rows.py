"""Tests that output rows record what produced them, and that no command overwrites inputs or results."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import chats, checkpoints
from tests.support.inputs.documents import saved
from tests.support.weights import adapters

RELEASED = Path(__file__).parents[1] / "released"
SMALL = ["--dtype=float32", "--max-model-len=400", "--device=cpu"]


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def pictures(folder, *seeds):
    folder.mkdir(exist_ok=True)
    for index, seed in enumerate(seeds):
        chats.picture(seed, (40, 40)).save(folder / f"{index}.png")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.fixture
def ask(run, mllama, out):
    """Returns a function that runs a folder, and gives its counts (or else its exit status) and stderr."""

    def call(source, *flags, model=mllama, limit=("--max-tokens=3",)):
        status, counts, errors = run(
            "generate",
            model,
            "--input",
            source,
            "--output",
            out,
            "--prompt=a",
            "--json",
            *SMALL,
            *limit,
            *flags,
        )
        return tuple(json.loads(counts).values()) if counts else status, errors

    return call


@pytest.fixture(scope="module")
def adapter(mllama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, adapters.write(mllama, folder, target_modules=adapters.TEXT)


def test_another_model_adapter_or_setting_is_refused_and_loses_nothing(ask, mllama, adapter, out, tmp_path):
    scans, model = pictures(tmp_path / "scans", 0, 1), shutil.copytree(mllama, tmp_path / "model")
    assert ask(scans, model=model)[0] == (2, 0, 0)
    stored = out.read_bytes()
    for flag, words in [
        (f"--merge-lora={adapter[0]}", "no adapter"),
        ("--quantization=fp8", "default quantization"),
        ("--kv-cache-dtype=fp8", "kv-cache-dtype"),
        ("--mm-processor-kwargs=max_image_tiles=1", "mm-processor-kwargs"),
        ("--chat-template={{ messages }}", "chat-template"),
        ("--dtype=bfloat16", "dtype 'float32'"),
    ]:
        for prompt in ("--prompt=a", "--prompt=b"):
            status, errors = ask(scans, flag, prompt, model=model)
            assert (status, words in errors, out.read_bytes()) == (2, True, stored)
    # Other limits leave the model the same, so both rows count as done.
    assert ask(scans, "--max-num-seqs=1", "--max-model-len=512")[0] == (0, 0, 2)
    checkpoints.build("mllama-tiny", model, seed=1)  # New weights in the same folder make another model.
    assert (ask(scans, model=model)[0], out.read_bytes()) == (2, stored)


def test_two_folders_share_one_output(ask, out, tmp_path):
    january, february = pictures(tmp_path / "january", 0, 1), pictures(tmp_path / "february", 2)
    ask(january)
    first = rows_of(out)
    assert ask(february)[0] == (1, 0, 0)
    assert rows_of(out)[:2] == first
    assert rows_of(out)[2]["source"]["path"] == str(february / "0.png")
    assert (ask(january)[0], len(rows_of(out))) == ((0, 0, 2), 3)


def test_files_that_are_replaced_renamed_and_restored(ask, out, tmp_path):
    scans = pictures(tmp_path / "scans", 0, 1, 2)
    ask(scans)
    (scans / "0.png").write_text("no picture")
    (scans / "1.png").rename(scans / "9.png")
    assert ask(scans)[0] == (1, 1, 1)
    found = [(row["custom_id"], "answer" in row, row.get("gone")) for row in rows_of(out)]
    assert found == [
        ("1.png", True, True),
        ("0.png", False, None),
        ("2.png", True, None),
        ("9.png", True, None),
    ]
    (scans / "9.png").rename(scans / "1.png")
    assert ask(scans)[0] == (0, 1, 2)
    assert [row["custom_id"] for row in rows_of(out) if row.get("gone")] == ["9.png"]


def test_a_prompt_that_only_fails_costs_no_answer(ask, out, tmp_path):
    scans = pictures(tmp_path / "scans", 0)
    ask(scans)
    (answered,) = rows_of(out)
    assert ask(scans, "--prompt", "a " * 999)[0] == (0, 1, 0)
    assert (ask(scans)[0], rows_of(out)) == ((0, 0, 1), [answered])


def test_an_answer_is_never_cut_in_silence(ask, run, mllama, out, tmp_path):
    scans = pictures(tmp_path / "scans", 0)
    number = ["--json-schema", '{"const": 2234}', "--max-tokens=2"]
    counts, errors = ask(scans, *number)
    assert (counts, "--max-tokens" in errors, "answer" in rows_of(out)[0]) == ((0, 1, 0), True, False)
    assert run("generate", mllama, "--prompt=a", *number, *SMALL)[:2] == (2, "")
    assert "--max-tokens" in ask(scans)[1]
    assert "--max-tokens" in run("generate", mllama, "--prompt=a", "--max-tokens=2", *SMALL)[2]

    for context, counts in [(400, (1, 0, 0)), (400, (0, 0, 1)), (420, (1, 0, 0))]:
        assert ask(scans, "--ignore-eos", f"--max-model-len={context}", limit=())[0] == counts
        assert [row["response"]["body"]["usage"]["total_tokens"] for row in rows_of(out)] == [context]


@pytest.mark.parametrize("source", ["scans", "scans/**/*.png"])
def test_links_lead_to_each_file_once(ask, out, tmp_path, source):
    scans = pictures(tmp_path / "scans", 0)
    pictures(scans / "may", 1)
    pictures(tmp_path / "elsewhere", 2)
    pictures(tmp_path / "private", 3)
    for name, target in {"latest": ".", "again": "may", "up": "..", "linked": "../elsewhere"}.items():
        (scans / name).symlink_to(target)
    assert ask(tmp_path / source)[0] == (3, 0, 0)
    assert [row["custom_id"].rpartition("scans/")[2] for row in rows_of(out)] == [
        "0.png",
        "linked/0.png",
        "may/0.png",
    ]


def test_a_folder_that_a_release_answered_resumes_with_every_row(ask, mllama, out, tmp_path, monkeypatch):
    """The stored rows were written with the default token limit, for a model in a folder named vision."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(mllama, "vision")
    shutil.copytree(mllama, "other")
    shutil.copytree(RELEASED / "scans", "january")
    stored = (RELEASED / "folder.jsonl").read_bytes()
    out.write_bytes(stored)
    assert (ask("january", model="other", limit=())[0], out.read_bytes()) == (2, stored)
    assert (ask("january", model=tmp_path / "vision", limit=())[0], out.read_bytes()) == ((0, 0, 2), stored)
    released = rows_of(out)
    assert ask(pictures(tmp_path / "february", 7), model="vision")[0] == (1, 0, 0)
    assert rows_of(out)[:2] == released
    counts, errors = ask("january", model="vision", limit=())
    assert (counts, "earlier release" in errors, rows_of(out)[1:]) == ((0, 0, 2), True, released)
    Path("january", released[0]["custom_id"]).unlink()
    ask("january", model="vision", limit=())
    assert rows_of(out)[1:] == [released[0] | {"gone": True}, released[1]]


def test_each_file_has_a_row_with_its_path_after_moves_and_copies(ask, out, tmp_path):
    def folders():
        return sorted(Path(row["source"]["path"]).parent.name for row in rows_of(out) if not row.get("gone"))

    ask(inbox := pictures(tmp_path / "inbox", 0))
    assert ask(archive := inbox.rename(tmp_path / "archive"))[0] == (0, 0, 1)
    assert (ask(pictures(inbox, 1))[0], folders()) == ((1, 0, 0), ["archive", "inbox"])
    assert ask(copy := shutil.copytree(archive, tmp_path / "copy"))[0] == (1, 0, 0)
    assert ask(pictures(archive, 2))[0] == (1, 0, 0)
    assert (ask(copy)[0], folders(), len(rows_of(out))) == ((0, 0, 1), ["archive", "copy", "inbox"], 3)


def test_one_picture_gets_the_answer_of_its_folder(ask, run, mllama, out, tmp_path):
    scans = pictures(tmp_path / "scans", 0)
    flags = ["--max-tokens=12", "--override-generation-config=repetition_penalty=0.1"]
    ask(scans, *flags, limit=())
    alone = ["generate", mllama, "--prompt=a", "--image", scans / "0.png", *SMALL]
    assert rows_of(out)[0]["answer"] == run(*alone, *flags)[1].strip() != run(*alone, flags[0])[1].strip()


def batch_of(path, *bodies):
    lines = (
        {"custom_id": str(index), "body": {"max_tokens": chats.ANSWER_TOKENS, "temperature": 0, **body}}
        for index, body in enumerate(bodies)
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_a_line_that_names_an_adapter_gets_it_or_an_error(run, mllama, adapter, out, tmp_path):
    chat = chats.text_chats()[0]
    names = ["tuned", str(mllama), "tunde", str(adapter[0])]
    bodies = (
        {"messages": chat, "model": name, "return_token_ids": True, "ignore_eos": True} for name in names
    )
    command = ["run-batch", mllama, "-i", batch_of(tmp_path / "in.jsonl", *bodies), "-o", out, *SMALL]
    assert run(*command, "--enable-lora", "--lora-modules", f"tuned={adapter[0]}")[0] == 0
    tuned, base, *unknown = rows_of(out)
    tokens = [row["response"]["body"]["choices"][0]["token_ids"] for row in (tuned, base)]
    assert tokens[0] == adapters.answers(adapter[1], [chat])[0].token_ids != tokens[1]
    assert [row["made_by"]["adapter"] for row in (tuned, base)] == ["tuned", None]
    assert [row["response"]["status_code"] for row in unknown] == [404, 404]
    status, _, errors = run(*command)
    assert (status, "the adapter tuned" in errors) == (2, True)


def test_qa_checks_an_adapter_in_its_slot(run, mllama, adapter, tmp_path, monkeypatch):
    card = tmp_path / "card.yaml"
    card.write_text(f"model: {mllama}\nworkload: {{prompts: 2, max_tokens: 3}}\nchecks: [parity]\n")
    command = ["qa", card, *SMALL, "--json", "--lora-modules", f"tuned={adapter[0]}"]
    assert run(*command, "--record")[0] == 0
    assert sorted(path.name for path in tmp_path.glob("*.json")) == [
        "card.golden.json",
        "tuned.card.golden.json",
    ]

    def outcomes():
        return [
            (check["name"], check["status"]) for check in json.loads(run(*command)[1])["cards"][0]["checks"]
        ]

    assert outcomes() == [("parity", "passed"), ("parity (tuned)", "passed")]
    monkeypatch.setattr("hpu_mm.layers.lora.Adapters.load", lambda *args: None)
    assert outcomes() == [("parity", "passed"), ("parity (tuned)", "failed")]


def test_a_line_runs_again_when_its_file_changes(run, mllama, out, tmp_path):
    part = {"type": "file", "file": {"file_data": str(tmp_path / "a.pdf")}}
    lines = batch_of(tmp_path / "in.jsonl", {"messages": [{"role": "user", "content": [part]}]})
    command = [
        "run-batch",
        mllama,
        "-i",
        lines,
        "-o",
        out,
        "--json",
        "--allowed-local-media-path",
        tmp_path,
        *SMALL,
    ]
    for seed, answered in [(0, 1), (None, 0), (1, 1)]:
        if seed is not None:
            (tmp_path / "a.pdf").write_bytes(saved([chats.picture(seed)], "PDF"))
        assert (json.loads(run(*command)[1])["answered"], len(rows_of(out))) == (answered, 1)


@pytest.mark.parametrize(
    "words",
    [
        *(
            f"generate M --input IN --output OUT {flag}"
            for flag in ("--max-tokens=3", "--temperature=0", "--stop=a")
        ),
        *(f"generate M --prompt=a {flag}" for flag in ("--language=de", "--timestamps", "--strict")),
        "generate SPEECH --audio=a.wav --stop=a",
        "generate M --input DIR --output OUT --prompt=a --task=translate",
        "bench M --steps --words=3",
        "bench M --api-key=a",
        "qa IN --record --junit=a.xml",
    ],
)
def test_a_flag_that_a_job_would_not_read_is_refused(run, checkpoint, mllama, out, tmp_path, words):
    paths = {
        "M": mllama,
        "SPEECH": checkpoint("whisper-tiny"),
        "IN": batch_of(tmp_path / "in.jsonl", {}),
        "OUT": out,
        "DIR": pictures(tmp_path / "d", 0),
    }
    status, _, errors = run(*(paths.get(word, word) for word in words.split()))
    assert (status, words.split()[-1].partition("=")[0] in errors, out.exists()) == (2, True, False)


@pytest.mark.parametrize(
    "words",
    [
        "qa card.yaml --results card.golden.json",
        "qa card.yaml --junit plan.json",
        "qa card.yaml --report out.jsonl",
        "qa card.yaml --record --hf-overrides rms_norm_eps=0.1",
        "qa notes.yaml --record",
        "generate model --prompt=a --json-schema schema.json --output schema.json",
        "generate model --prompt=a --config config.yaml --output config.yaml",
        "generate model --prompt=a --config config.yaml --output link.yaml",
        "generate model --prompt=a --output model/config.json",
        "generate model --prompt=a --output out.jsonl",
        "generate model --prompt=a --output in.jsonl",
        "generate model --prompt=a --output card.golden.json",
        "generate model --input in.jsonl --output new.jsonl --record-trace new.jsonl",
        "warmup model --timings timings.json",
        "warmup model --timings results.json",
        "warmup model --timings notes.txt",
        "plan model --output trace.csv",
        "plan model --bucket-plan plan.json --output plan.json",
        "bench model --trace trace.csv --record-trace trace.csv",
    ],
)
@pytest.mark.timeout(60)
def test_no_command_replaces_an_input_or_another_kind_of_file(run, tmp_path, monkeypatch, words):
    monkeypatch.chdir(folder := shutil.copytree(RELEASED, tmp_path / "work"))
    for name, text in {
        "schema.json": '{"const": 1}',
        "config.yaml": "max-tokens: 2",
        "notes.txt": "my notes",
        "notes.yaml": "model: model\ngolden: notes.txt\n",
        "timings.json": '{"format": 1, "model": "other", "model_hash": "0123456789abcdef"}',
    }.items():
        Path(name).write_text(text)
    Path("link.yaml").hardlink_to("config.yaml")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    status, _, errors = run(*words.split(), "--max-model-len=128", "--dtype=float32")
    assert (status, "Traceback" in errors) == (2, False)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
