"""These tests run `hpu-mm qa` on datasets, with labels that are taken from the model's own answers."""

import csv
import json
from pathlib import Path

import pytest
from junitparser import JUnitXml
from transformers import AutoTokenizer

from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.engine.local import Engine
from hpu_mm.inputs.processor import Processor
from hpu_mm.qa import run_card
from hpu_mm.qa.golden import Golden
from tests.planning.test_fitting import Page
from tests.support import chats, reference
from tests.support.inputs import documents
from tests.support.weights import adapters

LIMITS = "--device=cpu", "--dtype=float32", "--max-model-len=512", "--max-num-seqs=2", "--block-size=16"
MARKUP = "<script>[bold]&\x1b"
SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["bill", "note", "-map"], "description": "what the page shows"},
        "sum": {"type": "object", "properties": {"due": {"enum": [1.5, 20, 300]}}, "required": ["due"]},
    },
    "required": ["kind", "sum"],
    "additionalProperties": False,
}
SCHEMA["properties"]["sum"]["additionalProperties"] = False


@pytest.fixture
def card(tmp_path, monkeypatch, mllama):
    """Writes a card and its labels to a folder that is not the current one, and returns the card's path."""
    monkeypatch.chdir(tmp_path)
    Path("job/data").mkdir(parents=True)

    def write(lines, more="", model=mllama):
        Path("job/data/labels.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        Path("job/card.yaml").write_text(f"model: {model}\ndataset: data/labels.jsonl\n{more}")
        return "job/card.yaml"

    return write


def text_of(model, generation):
    return AutoTokenizer.from_pretrained(model).decode(generation.token_ids, skip_special_tokens=True).strip()


def test_truncation_never_measures_a_part_of_a_document(run, card):
    Path("job/data/a.pdf").write_bytes(documents.saved([chats.picture(seed) for seed in range(5)], "PDF"))
    path = card([{"file": "a.pdf", "prompt": "a", "expected": "b"}], "max_tokens: 1")
    (check,) = json.loads(run("qa", path, *LIMITS, "--truncation=auto", "--json")[1])["cards"][0]["checks"]
    assert "the limit is 4 images" in check["labels"]["misses"][0]["error"]


def test_known_misses_give_exactly_that_accuracy(run, card, mllama, monkeypatch):
    lines = []
    for seed in range(7):
        (picture := chats.picture(seed)).save(f"job/data/{seed}.png")
        answer = text_of(mllama, reference.greedy(mllama, [chats.user(picture, "the cat")], 4))
        lines.append({"file": f"{seed}.png", "prompt": "the cat", "expected": f" {answer.swapcase()}."})
    Path("job/data/torn.png").write_bytes(b"\x89PNG")
    lines[1:1] = [
        lines[0] | {"expected": MARKUP},
        lines[0] | {"file": "torn.png"},
        {"id": "long", "prompt": "cat " * 600, "expected": "a"},
    ]
    monkeypatch.delattr(Golden, "compute")  # The reference must not be needed.
    path = card(lines, "max_tokens: 4\nthresholds: {accuracy: 0.7}")
    status, printed, _ = run("qa", path, *LIMITS, "--strict", "--results=out.json", "--report=out.html")
    ((check,),) = (found["checks"] for found in json.loads(Path("out.json").read_text())["cards"])
    labels = check["labels"]
    assert (status, labels["correct"], labels["total"], labels["accuracy"]) == (0, 7, 10, 0.7)
    assert "7 of 10, or 70.0% (95% interval 39.7% to 89.2%)" in printed
    wrong, torn, long = labels["misses"]
    assert (wrong["line"], wrong["file"], wrong["expected"]) == (2, "0.png", MARKUP)
    assert f" {wrong['answer'].swapcase()}." == lines[0]["expected"]
    assert (torn["line"], torn["answer"], long["id"]) == (3, None, "long")
    assert "max_model_len is 512" in long["error"]
    shown = MARKUP.replace("\x1b", "\\x1b")
    page = Page(Path("out.html").read_text())
    assert (shown in printed, shown in page.text, "script" in page.tags) == (True, True, False)

    card(lines, "max_tokens: 4\nthresholds: {accuracy: 0.71}")
    assert run("qa", path, *LIMITS, "--junit=out.xml")[0] == 1
    ((case,),) = JUnitXml.fromfile("out.xml")
    assert f"line 2, 0.png: expected '{shown}', got " in case.result[0].text
    assert "line 3, torn.png: " in case.result[0].text


@pytest.mark.lengthy
def test_a_corrected_spreadsheet_measures_the_job_that_wrote_it(run, card, mllama, monkeypatch):
    requests = []
    finish = Processor.finish

    async def recording(self, *arguments):
        request = await finish(self, *arguments)
        params = {name: getattr(request.params, name) for name in ("temperature", "top_k", "max_tokens")}
        requests.append((request.token_ids, [span.media.key for span in request.spans], params))
        return request

    monkeypatch.setattr(Processor, "finish", recording)
    Path("job/data/a.pdf").write_bytes(documents.saved([chats.picture(seed) for seed in range(3)], "PDF"))
    chats.picture(3).save("job/data/b.png")
    Path("job/schema.json").write_text(json.dumps(SCHEMA))
    job = "--prompt=Read it.", "--system=Be exact.", "--json-schema=job/schema.json", "--per-page"
    assert run("generate", mllama, "--input=job/data", "--output=rows.csv", *job, *LIMITS, "--strict")[0] == 0
    generated, requests[:] = sorted(requests), []
    rows = list(csv.DictReader(Path("rows.csv").read_text("utf-8-sig").splitlines()))
    rows[1]["sum.due"] = "4"
    with Path("job/labels.csv").open("w", newline="", encoding="utf-16") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    path = Path("job/card.yaml")
    path.write_text(
        f"model: {mllama}\ndataset: labels.csv\ninput: data\n"
        "prompt: Read it.\nsystem: Be exact.\njson_schema: schema.json"
    )
    labels = json.loads(run("qa", path, *LIMITS, "--json")[1])["cards"][0]["checks"][0]["labels"]
    assert sorted(requests) == generated
    assert {name: share["correct"] for name, share in labels["fields"].items()} == {"kind": 4, "sum.due": 3}
    (miss,) = labels["misses"]
    assert (miss["line"], miss["file"], miss["pages"], miss["wrong_fields"]) == (3, "a.pdf", "2", ["sum.due"])


@pytest.mark.lengthy
def test_an_adapter_is_compared_with_its_base_model(run, card, checkpoint):
    model = checkpoint("llama-tiny")
    tuned = adapters.write(model, "job/tuned", target_modules="all-linear", lora_alpha=60)
    prompts = [f"the cat {'a ' * count}".strip() for count in range(8)]
    lines = [
        {"prompt": text, "expected": text_of(model, tuned.greedy([chats.user(text)], 4))} for text in prompts
    ]
    path = card(lines, "max_tokens: 4\nlora_modules: [tuned=tuned]", model)
    assert run("qa", path, *LIMITS, "--results=out.json")[0] == 0
    found = json.loads(run("compare", "out.json", "--json")[1])
    assert (found["before"]["correct"], found["after"]["correct"], found["significant"]) == (0, 8, True)


def test_requests_run_in_batches_of_a_bounded_size(card, checkpoint, monkeypatch):
    sizes, limits = [], set()
    step = Engine.step

    def counting(self):
        sizes.append((len(self.core.scheduler.running), len(self.core.scheduler.waiting)))
        limits.update(x.request.params.max_tokens for x in self.core.scheduler.running.values())
        return step(self)

    monkeypatch.setattr(Engine, "step", counting)
    lines = [{"prompt": f"the cat {count}", "expected": "a"} for count in range(12)]
    path = card(lines, "workload: {max_tokens: 2}", checkpoint("llama-tiny"))
    small = {"max_model_len": 96, "block_size": 16, "max_num_seqs": 4, "max_num_prefill_seqs": 2}
    result = run_card(path, device="cpu", dtype="float32", **small)
    assert tuple(map(max, zip(*sizes, strict=True))) == (4, 2)
    assert limits == {None}  # Only the context limits an answer by default.
    assert (len(result.checks[0].labels.scores), result.notices[0][:23]) == (12, "workload does not apply")


def test_the_first_picture_on_a_cpu_waits_for_no_other(run, card, monkeypatch):
    sizes = []
    step = Engine.step

    def counting(self):
        sizes.append(len(self.core.scheduler.running) + len(self.core.scheduler.waiting))
        return step(self)

    monkeypatch.setattr(Engine, "step", counting)
    path = card([{"file": "a.png", "prompt": prompt, "expected": "a"} for prompt in "abc"], "max_tokens: 2")
    chats.picture(0, (40, 40)).save("job/data/a.png")
    assert run("qa", path, *LIMITS)[0] == 0
    assert (sizes[0], max(sizes)) == (1, 2)


def test_mistakes_are_found_before_the_model_loads(run, card, checkpoint, monkeypatch):
    monkeypatch.delattr(EngineBuilder, "build")
    line = {"prompt": "a", "expected": "b"}
    for path, message in (
        (
            lambda: card([line, {"prompt": "a"}], model="no/model"),
            "labels.jsonl, line 2: the line has no expected",
        ),
        (lambda: card([line], "json_schema: {type: nothing}"), "Invalid type: nothing"),
        (lambda: card([line], model=checkpoint("whisper-tiny")), "this model only transcribes"),
    ):
        status, _, errors = run("qa", path(), "--device=cpu")
        assert (status, message in errors) == (2, True), errors
    assert "named twice" in run("qa", card([line]), "--results=job/data/labels.jsonl")[2]
