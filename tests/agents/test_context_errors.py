"""These tests overflow the context in every way, and expect the errors on which agents compact."""

import base64
import re

import pytest

from tests.agents.openai_shapes import codex_request, function, message
from tests.support import chats, scripted
from tests.support.serving import data_url

CONTEXT = 256
TEXTS = {"tokens": "a b " * 200, "characters": "a" * 100_000, "bytes": "a" * 2**21}


@pytest.fixture(scope="module")
def client(checkpoint):
    with scripted.in_process(checkpoint("qwen2.5-vl-tiny"), max_model_len=CONTEXT) as client:
        yield client


def assert_openai(reply):
    assert reply.status_code == 400, reply.text
    assert reply.json()["error"]["code"] == "context_length_exceeded", reply.text
    assert f"maximum context length is {CONTEXT} tokens" in reply.text


def assert_anthropic(reply):
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    tokens, most = map(
        int, re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
    )
    assert tokens > most <= CONTEXT


def assert_all_chats(client, openai_part, responses_part, anthropic_part, stream=False):
    def post(path, key, part):
        return client.post(path, json={key: [chats.user(part)], "stream": stream, "max_tokens": 9})

    assert_openai(post("/v1/chat/completions", "messages", openai_part))
    assert_anthropic(post("/v1/messages", "messages", anthropic_part))
    assert_openai(
        client.post("/v1/responses", json={"input": [chats.user(responses_part)], "stream": stream})
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", TEXTS)
def test_a_long_text(client, limit, stream):
    assert_all_chats(client, *[{"type": "text", "text": TEXTS[limit]}] * 3, stream)
    assert_openai(client.post("/v1/completions", json={"prompt": TEXTS[limit], "stream": stream}))


def test_token_ids_tools_and_arguments(client):
    assert_openai(client.post("/v1/completions", json={"prompt": [[5], [5] * CONTEXT]}))
    for text in TEXTS.values():
        call = {"type": "function_call", "call_id": "c", "name": "a", "arguments": text}
        assert_openai(client.post("/v1/responses", json={"input": [message("user", "a"), call]}))
        assert_openai(
            client.post("/v1/responses", json={"input": "a", "tools": [function("a", description=text)]})
        )


def test_a_long_text_file(client):
    data = base64.b64encode(b"a b " * 2**21).decode()
    file = {"file_data": f"data:text/plain;base64,{data}"}
    source = {"type": "base64", "media_type": "text/plain", "data": data}
    parts = (
        {"type": "file", "file": file},
        {"type": "input_file", **file},
        {"type": "document", "source": source},
    )
    assert_all_chats(client, *parts)


@pytest.mark.parametrize("side", [420, 900])
def test_a_large_picture(client, side):
    url = data_url(chats.picture(0).resize((side, side)))
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts = {"type": "image_url", "image_url": {"url": url}}, {"type": "input_image", "image_url": url}
    assert_all_chats(client, *parts, {"type": "image", "source": source})


def test_a_count_leaves_the_answer_the_same_room_as_a_reply_does(client):
    data = data_url(chats.picture(0).resize((196, 196))).partition(",")[2]
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    counts = []
    for limit in ({"max_tokens": 1}, {"max_tokens": 100}, {}):
        body = {"messages": [chats.user(picture)] * 3, "truncation": "auto", **limit}
        counted = client.post("/v1/messages/count_tokens", json=body).json()
        reply = client.post("/v1/messages", json=body | {"stop_sequences": list("aeiou ")}).json()
        counts.append(reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"])
        assert (counted["input_tokens"], counted.get("dropped_media")) == (
            counts[-1],
            reply.get("dropped_media"),
        )
    assert counts[0] > max(counts[1:])


def test_a_token_limit_beyond_the_context_is_no_error(client):
    body = {"messages": [chats.user("a b " * 40)], "max_tokens": 32_000, "ignore_eos": True}
    assert client.post("/v1/chat/completions", json=body).json()["usage"]["total_tokens"] == CONTEXT


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (codex_request(), {}),
        ({"input": TEXTS["tokens"], "stream": True}, {"User-Agent": "codex_cli_rs/0.98.0"}),
    ],
)
def test_codex_gets_a_stream_that_fails(client, body, headers):
    reply = client.post("/v1/responses", json=body, headers=headers)
    created, failed = scripted.events(reply)
    assert (reply.status_code, created["type"], failed["type"]) == (
        200,
        "response.created",
        "response.failed",
    )
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
