"""Tests the routes that score and rerank, against sentence-transformers, and pooling lines in batch files."""

import asyncio
import json
import re
import threading
import weakref
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from hpu_mm.multimodal.decoder_process import IsolatedDecoder
from hpu_mm.multimodal.images import OpenedImage
from hpu_mm.server.api.pooling import job, query
from hpu_mm.server.http.budget import Reservation
from hpu_mm.utils.concurrency import for_each
from tests.support import chats
from tests.support.inputs import documents
from tests.support.pooling import reference as reference
from tests.support.pooling.routes import answered, assert_close, assert_refused, chat
from tests.support.scripted import in_process
from tests.support.serving import data_url

QUERY = "what is in the picture of the two cats " * 3
TEXTS = ["two cats", "bako mide sulo " * 9, "猫 é", "the picture"]
PICTURES = [chats.picture(1, (96, 64)), chats.picture(2, (64, 128))]


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3-vl-reranker-tiny")


@pytest.fixture(scope="module")
def client(model):
    options = {"max_model_len": 512, "max_num_seqs": 4, "allow_private_media_hosts": True}
    with in_process(model, **options) as opened:
        yield opened


def item(*parts):
    return {"content": chat(*parts)[0]["content"]}


def scored(client, path="/v1/score", **body):
    data = answered(client, path, **body)["data"]
    assert [(x["index"], x["object"]) for x in data] == [(i, "score") for i in range(len(data))]
    return [x["score"] for x in data]


def test_every_spelling_of_a_score(client, model):
    expected = reference.scores(model, QUERY, TEXTS)
    for names in (("queries", "documents"), ("queries", "items"), ("data_1", "data_2"), ("text_1", "text_2")):
        assert_close(scored(client, "/score", **dict(zip(names, (QUERY, TEXTS), strict=True))), expected)
    pairs = [expected[0], *reference.scores(model, "cats", TEXTS[1:2])]
    assert_close(scored(client, queries=[QUERY, "cats"], documents=TEXTS[:2]), pairs)
    body = {"queries": QUERY, "documents": TEXTS}
    assert_close(scored(client, **body, use_activation=True), 1 / (1 + np.exp(-expected)))
    instructed = reference.scores(model, QUERY, TEXTS, prompt="Find cats.")
    assert_close(scored(client, **body, instruction="Find cats."), instructed)
    whole, cut = (answered(client, "/score", **body, max_tokens_per_doc=x)["usage"] for x in (0, 1))
    assert whole["prompt_tokens"] == sum(len(reference.token_ids(model, (QUERY, x))) for x in TEXTS)
    assert cut["prompt_tokens"] < whole["prompt_tokens"] - 20


def test_reranking_texts_pictures_and_pages(client, model):
    pdf = documents.saved(PICTURES, "PDF")
    given = [TEXTS[0], {"text": TEXTS[1]}, {"image": data_url(PICTURES[0])}, item(PICTURES[1], "cats")]
    given.append(item(documents.file_part(pdf) | {"pages": "2"}))
    plain = [*TEXTS[:2], PICTURES[:1], [PICTURES[1], "cats"], documents.rendered(pdf)[1:]]
    expected = reference.scores(model, QUERY, plain)
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = answered(client, path, query=QUERY, documents=given, rank_fields=["text"])["results"]
        assert [x["index"] for x in results] == np.argsort(-expected).tolist()
        assert_close([x["relevance_score"] for x in results], np.sort(expected)[::-1])
    echoed = {x["index"]: x["document"] for x in results}
    assert echoed[1] == {"text": TEXTS[1], "multi_modal": None}
    assert echoed[3] == {"text": None, "multi_modal": given[3]["content"]}
    best = answered(client, "/v1/rerank", query=QUERY, documents=given, top_n=2, return_documents=False)
    assert [x["index"] for x in best["results"]] == [x["index"] for x in results[:2]]
    assert best["results"][0].keys() == {"index", "relevance_score"}

    page = reference.scores(model, [documents.rendered(pdf)[0], "cats"], plain[:3])
    asked = item(documents.file_part(pdf) | {"pages": "1"}, "cats")
    assert_close(scored(client, queries=asked, documents=given[:3]), page)


def test_a_querys_video_is_that_of_each_pair(client, monkeypatch):
    video = {"type": "video", "video": [data_url(chats.picture(seed, (64, 64))) for seed in range(4)]}
    apart = scored(client, queries=[item(video)] * 2, documents=TEXTS[:2])
    assert_close(scored(client, queries=item(video), documents=TEXTS[:2]), apart)
    monkeypatch.setattr(query, "_MAX_REPEATED_BYTES", 1000)
    assert_refused(
        client, [("/score", {"queries": item(video), "documents": TEXTS}, "each of the 4 documents")]
    )


@pytest.fixture
def peak_bytes(monkeypatch):
    """Returns a list whose only value follows the most host memory that requests have held."""
    peak, reserve = [0], Reservation.reserve_bytes

    def watched(self, size):
        reserve(self, size)
        peak[0] = max(peak[0], self._budget.memory.used)

    monkeypatch.setattr(Reservation, "reserve_bytes", watched)
    return peak


def test_a_querys_picture_is_read_once_for_all_its_documents(client, model, tmp_path, monkeypatch):
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: counts.update([name]) or original(*given))

    for name in ("__init__", "identity", "decode"):
        count(OpenedImage, name)
    count(SimpleHTTPRequestHandler, "do_GET")
    (picture := chats.picture(7, (160, 160))).save(tmp_path / "a.png")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        asked = {"image": f"http://127.0.0.1:{host.server_port}/a.png"}
        reply = answered(client, "/score", queries=asked, documents=TEXTS * 10)
        host.shutdown()
    assert counts == dict.fromkeys(("do_GET", "__init__", "identity", "decode"), 1)
    assert_close([x["score"] for x in reply["data"]], np.tile(reference.scores(model, [picture], TEXTS), 10))
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > reply["usage"]["prompt_tokens"] / 2


def test_pictures_are_counted_and_decoded_a_window_at_a_time(client, peak_bytes, monkeypatch):
    def peak(count):
        pictures = [{"image": data_url(chats.picture(seed, (256, 256)), "JPEG")} for seed in range(count)]
        peak_bytes[0] = 0
        assert len(scored(client, queries="cats", documents=pictures)) == count
        return peak_bytes[0]

    one = peak(1)
    assert one > 3 * 256 * 256
    monkeypatch.setattr(job, "_WINDOW_BYTES", 1)
    monkeypatch.setattr(job, "_PREPARED_AT_ONCE", 1)
    assert peak(12) < 4 * one
    assert re.search(r"hpu_mm:queue_bytes\S+ 0.0", client.get("/metrics").text)


def test_a_pdf_is_open_only_in_its_turn(client, monkeypatch):
    """Each open PDF holds a file descriptor, of which a process may have fewer than a request has inputs."""
    alive, counts, run = weakref.WeakSet(), [], IsolatedDecoder.run

    def watched(self, *arguments):
        alive.add(self)
        counts.append(len(alive))
        return run(self, *arguments)

    monkeypatch.setattr(IsolatedDecoder, "run", watched)
    monkeypatch.setattr(job, "_PREPARED_AT_ONCE", 1)
    pdfs = [documents.saved([chats.picture(seed, (64, 64))], "PDF") for seed in range(4)]
    assert len(scored(client, queries="cats", documents=[item(documents.file_part(x)) for x in pdfs])) == 4
    assert max(counts) <= 2


def test_a_repeated_query_is_counted(client, peak_bytes):
    tokens = answered(client, "/score", queries=QUERY * 3, documents=["a"] * 40)["usage"]["prompt_tokens"]
    assert peak_bytes[0] > 64 * tokens


def test_one_failure_cancels_the_other_inputs():
    started, cancelled = [], []

    async def work(index):
        started.append(index)
        if index == 2:
            raise ValueError(index)
        try:
            await asyncio.Future()
        finally:
            cancelled.append(index)

    async def run():
        with pytest.raises(ValueError, match="2"):
            await for_each(work, 100, 3)
        assert (started, cancelled) == ([0, 1, 2], [0, 1])

    asyncio.run(run())


def test_bad_requests_name_their_fault(client):
    broken = {"image": "data:image/png;base64,AAAA"}
    refusals = [
        ({"documents": []}, "documents is an empty list"),
        ({"documents": ["a"] * 2049}, "the limit is 2,048"),
        ({"documents": ["a", 7]}, "document 1: an input must be a string"),
        ({"documents": ["a", {"title": "b"}]}, "document 1: an input must be a string"),
        ({"documents": ["a", "cats " * 900]}, "document 1: .*truncate_prompt_tokens"),
        ({"documents": ["a", "b", broken]}, "document 2: image 0: "),
        ({"query": broken}, "query 0: image 0: "),
        ({"query": {"content": [{"type": "other"}]}}, "query 0: "),
        ({"query": "a" * 2**19, "documents": ["a"] * 2048, "truncate_prompt_tokens": -1}, "inputs repeats"),
        ({"top_n": -1}, "top_n"),
        ({"rank_fields": ["title"]}, "rank_fields is not supported"),
    ]
    pair = {"query": "a", "documents": ["b", "c"]}
    others = [
        ("/score", {"queries": ["a", "b"], "documents": ["c"] * 3}, "2 queries and 3 documents"),
        ("/score", {"text_1": "a"}, "documents: Field required"),
        *((path, {"input": "a"}, "is a reranker.*/v1/rerank") for path in ("/v1/embeddings", "/pooling")),
        ("/v2/embed", {"texts": ["a"]}, "is a reranker"),
        ("/v1/chat/completions", {"messages": chat("a")}, "is a reranker"),
    ]
    others.append(("/tokenize", {"messages": chat("a")}, "reads no chats"))
    assert_refused(client, [("/v1/rerank", pair | body, words) for body, words in refusals] + others)


def run_batch(run, model, folder, lines, *flags):
    entries = ({"custom_id": str(index), "url": url, "body": body} for index, (url, body) in enumerate(lines))
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, entries)))
    files = "-i", folder / "in.jsonl", "-o", folder / "out.jsonl", "--allowed-local-media-path", folder
    printed = run("run-batch", model, "--dtype=float32", *files, *flags)[1]
    rows = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
    return printed, [row["response"]["body"] for row in rows]


def test_a_batch_file_scores_and_reranks(run, model, tmp_path):
    pair = {"query": QUERY, "documents": [{"image": str(tmp_path / "a.png")}]}
    lines = [("/v1/score", {"text_1": QUERY, "text_2": TEXTS}), ("/v1/rerank", pair)]
    for picture, counts in zip(PICTURES, ("2 answered, 0 failed, 0", "1 answered, 0 failed, 1"), strict=True):
        picture.save(tmp_path / "a.png")
        printed, (scores, ranks) = run_batch(run, model, tmp_path, lines)
        assert printed.startswith(counts)
        assert_close([ranks["results"][0]["relevance_score"]], reference.scores(model, QUERY, [[picture]]))
    assert_close([x["score"] for x in scores["data"]], reference.scores(model, QUERY, TEXTS))


def test_a_batch_file_embeds_again_what_a_shorter_context_cut(run, checkpoint, tmp_path):
    model = checkpoint("qwen3-embedding-tiny")
    bodies = [{"input": TEXTS[0]}, {"input": QUERY * 2, "truncate_prompt_tokens": -1}]
    lines = [("/v1/embeddings", body) for body in (*bodies, {"input": "a", "encoding_format": "bytes"})]
    assert run_batch(run, model, tmp_path, lines, "--max-model-len=32")[0].startswith("2 answered, 1 failed")
    printed, (*replies, refusal) = run_batch(run, model, tmp_path, lines, "--max-model-len=256")
    assert printed == "1 answered, 1 failed, 1 done before\n"
    assert_close(
        [x["data"][0]["embedding"] for x in replies], reference.vectors(model, [TEXTS[0], QUERY * 2])
    )
    assert "cannot hold raw bytes" in refusal["error"]["message"]
