"""A route that is off, unknown or wrong for the model says what to do, in its API's form."""

import pytest
from anthropic.types import ErrorResponse

from tests.support.chats import sound
from tests.support.inputs.recordings import audio_file
from tests.support.scripted import in_process

KEY = {"Authorization": "Bearer secret"}
ANTHROPIC = {"anthropic-version": "2023-06-01"}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
GENERATING = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 16},
    "/v1/messages": CHAT | {"model": ""},
}
POOLING = {
    **{path: {"input": "a"} for path in ("/v1/embeddings", "/pooling")},
    "/v2/embed": {"texts": ["a"]},
    "/v1/score": {"text_1": "a", "text_2": "b"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
}


@pytest.fixture(scope="module")
def client(checkpoint):
    with in_process(checkpoint("llama-tiny"), {"api_key": "secret"}, max_model_len=128) as opened:
        yield opened


def refusal(reply):
    return reply.status_code, reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("call", "status", "advice"),
    [
        (
            "POST /v1/load_lora_adapter",
            404,
            "--enable-lora and the variable VLLM_ALLOW_RUNTIME_LORA_UPDATING",
        ),
        ("POST /v1/unload_lora_adapter/", 404, "is off; start the server with --enable-lora"),
        ("POST /start_profile", 404, "is off; start the server with --profile-dir"),
        ("POST /stop_profile", 404, "is off; start the server with --profile-dir"),
        (
            "POST /chat/completions",
            404,
            "did you mean /v1/chat/completions? Add /v1 to the client's base URL",
        ),
        ("POST /v1/v1/messages", 404, "did you mean /v1/messages? Take '/v1' out of the client's base URL"),
        ("POST /llm/v1/responses", 404, "Take '/llm' out of the client's base URL, or give a proxy's prefix"),
        ("POST /v1/chat/completion", 404, "did you mean /v1/chat/completions?"),
        ("GET /v1/batches/batch_1", 404, "hpu-mm run-batch"),
        ("GET /v1/responses/resp_1", 404, "it stores nothing"),
        ("POST /v1/responses/compact", 404, "ask the model for a summary"),
        ("POST /v1/responses/input_tokens", 404, "/v1/messages/count_tokens"),
        ("GET /", 404, "GET /openapi.json lists its routes"),
        pytest.param("GET /" + "a/" * 20_000 + "b", 404, "GET /openapi.json lists its routes", id="long"),
        ("GET /v1/chat/completions", 405, "use POST"),
    ],
)
def test_a_route_that_is_off_or_unknown_says_what_to_do(client, call, status, advice):
    found, message = refusal(client.request(*call.split(), headers=KEY))
    assert (found, advice in message, len(message) < 300) == (status, True, True), message
    assert client.request(*call.split()).status_code == 401  # Without the key, a client learns nothing.


@pytest.mark.parametrize("path", ["/v1/v1/messages", "/v1/messages/batches", "/v1/models/other"])
def test_anthropics_clients_get_their_form_of_error(client, path):
    for headers, kind in ((KEY, "not_found_error"), ({}, "authentication_error")):
        reply = client.get(path, headers=headers | ANTHROPIC).json()
        assert ErrorResponse.model_validate(reply).error.type == kind
    assert client.post("/v1/completions", headers=ANTHROPIC).json()["error"]["type"] == "AuthenticationError"


def test_a_generating_model_names_the_setting_for_pooling(client):
    for path, body in POOLING.items():
        status, message = refusal(client.post(path, json=body, headers=KEY))
        assert (status, "--runner pooling" in message) == (400, True), message
    recording = {"file": audio_file(sound(0, 1)[None], 16000)}
    status, message = refusal(client.post("/v1/audio/transcriptions", files=recording, headers=KEY))
    assert (status, "use a speech model" in message) == (400, True), message


@pytest.mark.parametrize(
    ("name", "advice"),
    [("qwen3-embedding-tiny", "--runner generate"), ("whisper-tiny", "/v1/audio/transcriptions")],
)
def test_a_model_that_does_not_chat_says_what_to_use(checkpoint, name, advice):
    with in_process(checkpoint(name), max_model_len=64) as client:
        for path, body in GENERATING.items():
            status, message = refusal(client.post(path, json=body))
            assert (status, advice in message) == (400, True), message


def test_the_advised_runner_works(checkpoint):
    with in_process(checkpoint("qwen3-reranker-tiny"), runner="generate", max_model_len=64) as client:
        assert client.post("/v1/completions", json=GENERATING["/v1/completions"]).status_code == 200
