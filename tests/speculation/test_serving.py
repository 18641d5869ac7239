"""These tests check what clients, metrics, traces and `bench` see when a step yields several tokens."""

import json
from functools import partial

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hpu_mm.bench.remote import RemoteServer
from hpu_mm.traces.trace_file import read_trace
from tests.support import scripted
from tests.support.serving import serving

PIECES = [f"<word {letter}>" for letter in "abcdefghijkl"]
NGRAM = {"method": "ngram", "prompt_lookup_max": 1, "num_speculative_tokens": 4, "adaptive": False}
# The prompt holds the answer, so the four steps yield 1, 5, 5 and 2 tokens, counting the end token.
BODY = {"prompt": "".join(PIECES) + "x", "temperature": 0, "max_tokens": 40}
DRAFTS = "vllm:spec_decode_num_"


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    return scripted.write(checkpoint("llama-tiny"), tmp_path_factory.mktemp("scripted") / "model", PIECES)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("trace") / "trace.csv"


@pytest.fixture(scope="module")
def client(model, trace):
    with scripted.in_process(model, speculative_config=NGRAM, record_trace=trace) as opened:
        yield opened


def scrape(client):
    """Returns the server's samples, by their name and any position."""
    samples = [
        x for family in text_string_to_metric_families(client.get("/metrics").text) for x in family.samples
    ]
    assert all({"model_name", "engine"} <= x.labels.keys() for x in samples if x.name.startswith(DRAFTS))
    return {x.name + x.labels.get("position", ""): x.value for x in samples}


def test_metrics_and_traces_count_every_token_of_a_step(client, trace):
    before = scrape(client)
    assert client.post("/v1/completions", json=BODY).json()["usage"]["completion_tokens"] == 13
    gained = {name: value - before.get(name, 0) for name, value in scrape(client).items()}
    assert {name.removeprefix(DRAFTS): value for name, value in gained.items() if DRAFTS in name} == {
        "drafts_total": 3,
        "draft_tokens_total": 12,
        "accepted_tokens_total": 9,
        **{f"accepted_tokens_per_pos_total{position}": n for position, n in enumerate([3, 2, 2, 2])},
    }
    assert gained["vllm:generation_tokens_total"] == read_trace(trace)[-1].output_tokens == 13
    assert gained["vllm:time_to_first_token_seconds_count"] == 1
    assert gained["vllm:inter_token_latency_seconds_count"] == 12
    # The gaps between an answer's tokens add up to the time from its first token to its last.
    decoding = gained["vllm:e2e_request_latency_seconds_sum"] - gained["vllm:time_to_first_token_seconds_sum"]
    assert gained["vllm:inter_token_latency_seconds_sum"] == pytest.approx(decoding)


@pytest.mark.parametrize(
    ("ending", "text", "tokens", "reason"),
    [
        ({}, "".join(PIECES), 13, "stop"),
        ({"max_tokens": 4}, "".join(PIECES[:4]), 4, "length"),
        ({"stop": "c><word d"}, "".join(PIECES[:2]) + "<word ", 4, "stop"),
        ({"stop": "f><word g"}, "".join(PIECES[:5]) + "<word ", 7, "stop"),  # This one spans two steps.
        ({"stop": "<word", "min_tokens": 3}, "".join(PIECES[:3]), 4, "stop"),
    ],
)
def test_an_answer_may_end_in_the_middle_of_a_step(client, ending, text, tokens, reason):
    body = BODY | ending | {"logprobs": 1, "return_token_ids": True}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    whole = client.post("/v1/completions", json=body).json()
    *chunks, last = scripted.events(client.post("/v1/completions", json=body | streaming))
    assert whole["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == tokens
    assert len(chunks) < tokens
    for replies in ([whole], chunks):
        choices = [reply["choices"][0] for reply in replies]
        assert "".join(choice["text"] for choice in choices) == text
        assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + [reason]
        assert sum(len(choice["token_ids"]) for choice in choices) == tokens
        assert sum(len(choice["logprobs"]["token_logprobs"]) for choice in choices) == tokens


def test_a_server_without_speculation_has_none_of_its_metrics(model):
    with scripted.in_process(model) as plain:
        assert not any(DRAFTS in name for name in scrape(plain))


@pytest.mark.lengthy
def test_bench_reports_tokens_a_step_for_an_engine_and_for_a_server(run, model):
    engine = "--max-model-len=256", "--dtype=float32", f"--speculative-config={json.dumps(NGRAM)}"
    load = "--requests=2", "--words=3", "--output-tokens=54"
    local = json.loads(run("bench", model, *engine, *load, "--json")[1])
    # An answer repeats itself after 13 tokens. So 14 steps yield one token each, and 8 more yield five.
    assert local["tokens_per_step"] == pytest.approx(54 / 22)
    assert local["accepted_tokens"] == 2 * 32
    with serving(model, *engine) as server:
        printed = run("bench", "--url", server.url, "--api-key=secret", *load)[1]
    lines = [line.split() for line in printed.splitlines()]
    assert ["Tokens", "a", "step", "2.45"] in lines
    assert ["Drafts", "accepted", "64", "of", str(local["draft_tokens"])] in lines


@pytest.mark.parametrize(
    ("status", "page"),
    [(404, ""), (200, "<html>"), (200, "vllm:generation_tokens_total 5\n"), (200, "a{ 1\n")],
)
def test_bench_needs_no_metrics_from_a_server(run, monkeypatch, status, page):
    chunk = {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": 2, "prompt_tokens": 1}}
    transport = httpx.MockTransport(
        lambda request: (
            httpx.Response(status, text=page)
            if request.url.path == "/metrics"
            else httpx.Response(200, text=f"data: {json.dumps(chunk)}\n\n")
        )
    )
    monkeypatch.setattr(httpx, "get", httpx.Client(transport=transport, trust_env=False).get)
    monkeypatch.setattr(
        httpx, "AsyncClient", partial(httpx.AsyncClient, transport=transport, trust_env=False)
    )
    monkeypatch.setattr(RemoteServer, "models", lambda server: ["m"])
    found = json.loads(run("bench", "--url=http://mock.invalid", "--output-tokens=2", "--json")[1])
    assert found["output_tokens"] == 32
    assert "tokens_per_step" not in found
