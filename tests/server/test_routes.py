"""These tests run OpenAI's official client against a real server process."""

import json
import re
import struct
import zlib
from base64 import b64encode

import httpx
import jsonschema
import openai
import pytest

from tests.support import chats
from tests.support.serving import as_json, serving, wait_for

HELLO = [{"role": "user", "content": "private words"}]
GREEDY = {"model": "m", "temperature": 0, "max_completion_tokens": chats.ANSWER_TOKENS}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "legs": {"type": "integer", "minimum": 0, "maximum": 99},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "legs", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["wild", "tame", None]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "pet", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "nap"}},
]


@pytest.fixture(scope="module")
def server(mllama):
    limits = [
        "--dtype=float32",
        "--max-model-len=4096",
        "--max-num-seqs=20",
        "--max-queue=0",
        '--allowed-origins=["https://app.example"]',
        "--max-body-bytes=3000000",
    ]
    with serving(mllama, *limits) as running:
        yield running


def test_chat_gives_the_references_answer_streamed_or_not(server, expected):
    create = server.client.chat.completions.create
    for chat, answer in zip(chats.mixed_chats(), expected("mllama-tiny"), strict=True):
        whole = create(messages=as_json(chat), logprobs=True, top_logprobs=2, **GREEDY)
        (choice,), scored = whole.choices, whole.choices[0].logprobs.content
        assert [entry.logprob for entry in scored] == pytest.approx(answer.logprobs, abs=1e-3)
        assert all(
            entry.top_logprobs[0].token == entry.token and len(entry.top_logprobs) == 2 for entry in scored
        )
        *chunks, last = create(
            messages=as_json(chat), stream=True, stream_options={"include_usage": True}, **GREEDY
        )
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
        assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
            "assistant",
            "length",
        )
        assert (
            last.usage.total_tokens
            == whole.usage.total_tokens
            == len(answer.prompt_ids) + chats.ANSWER_TOKENS
        )


def test_several_answers_stream_without_their_stop_strings(server):
    ask = {"model": "m", "prompt": ["a cat", "two"], "n": 3, "seed": 1, "max_tokens": 40, "temperature": 1}
    plain = server.client.completions.create(**ask)
    ask["stop"] = [choice.text[9:14] for choice in plain.choices[:2]]
    whole, texts = server.client.completions.create(**ask), [""] * 6
    for chunk in server.client.completions.create(stream=True, **ask):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert (texts[0], whole.choices[0].finish_reason) == (plain.choices[0].text[:9], "stop")


def test_echo_scores_the_prompt(server):
    tokens = server.http.post("/tokenize", json={"prompt": "the cats"}).json()["tokens"]
    assert server.http.post("/detokenize", json={"tokens": tokens[1:]}).json() == {"prompt": "the cats"}
    ask = {"model": "m", "logprobs": 1, "temperature": 0}
    first = server.client.completions.create(prompt=tokens, max_tokens=1, **ask).choices[0]
    more = server.http.post("/tokenize", json={"prompt": first.text, "add_special_tokens": False}).json()[
        "tokens"
    ]
    scored = (
        server.client.completions.create(prompt=tokens + more, max_tokens=0, echo=True, **ask)
        .choices[0]
        .logprobs
    )
    assert (scored.token_logprobs[0], len(scored.tokens)) == (None, len(tokens) + 1)
    assert scored.token_logprobs[-1] == pytest.approx(first.logprobs.token_logprobs[0], abs=1e-3)


def test_a_hundred_constrained_answers_validate(server):
    form = {"type": "json_schema", "json_schema": {"name": "pet", "schema": SCHEMA}}
    ask = {"model": "m", "messages": HELLO, "response_format": form, "n": 20, "temperature": 1.5}
    answers = [
        c for seed in range(5) for c in server.client.chat.completions.create(seed=seed, **ask).choices
    ]
    assert [answer.finish_reason for answer in answers] == ["stop"] * 100
    for answer in answers:
        jsonschema.validate(json.loads(answer.message.content), SCHEMA)
    assert len({answer.message.content for answer in answers}) > 50


@pytest.mark.parametrize(
    ("extra", "allowed"),
    [
        ({"guided_choice": ["yes", "nö"]}, {"yes", "nö"}),
        ({"structured_outputs": {"regex": "[ab]c?"}, "min_tokens": 9}, {"a", "b", "ac", "bc"}),
    ],
)
def test_choices_and_patterns(server, extra, allowed):
    reply = server.client.chat.completions.create(model="m", messages=HELLO, n=8, extra_body=extra)
    assert {choice.message.content for choice in reply.choices} <= allowed


def test_a_forced_tool_call_and_its_result(server):
    create, named = server.client.chat.completions.create, {"type": "function", "function": {"name": "pet"}}
    ask = {"model": "m", "messages": HELLO, "tools": TOOLS, "temperature": 0}
    (choice,) = create(tool_choice=named, **ask).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "pet")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    deltas = [chunk.choices[0].delta for chunk in create(tool_choice=named, stream=True, **ask)]
    assert not any(delta.content for delta in deltas)
    assert deltas[-1].tool_calls[0].function.arguments == call.function.arguments
    assert create(tool_choice="required", **ask).choices[0].message.tool_calls[0].function.name in (
        "pet",
        "nap",
    )

    history = [
        *HELLO,
        choice.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "purr"},
    ]
    tokens = server.http.post("/tokenize", json={"messages": history}).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt.index('{"name": "pet", "parameters"') < prompt.index("purr")


def huge_png():
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 100_000, 100_000, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(10**6))) + chunk(b"IEND", b"")


def with_image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other\ud800"}, 404, "this server has m"),
        ({"watermarking": True}, 400, "watermarking is not supported"),
        ({"store": True}, 400, "store is not supported"),
        ({"logit_bias": {"600": 1}}, 400, "id 600, which is out of vocabulary; this model has 512 tokens"),
        ({"logprob_token_ids": [1]}, 400, "logprob_token_ids needs logprobs"),
        ({"logprob_token_ids": [512], "logprobs": True}, 400, "logprob_token_ids has the token id 512"),
        (with_image(None), 400, "a uuid cannot take its place"),
        ({"best_of": 3}, 400, "best_of above n is not supported"),
        ({"n": 21}, 400, "the queue holds 20"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "may not set chat_template"),
        ({"mm_processor_kwargs": {"max_image_tile": 1}}, 400, "has 'max_image_tile'"),
        ({"chat_template_kwargs": {"date_strng": "x"}}, 400, "did you mean date_string"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, 400, "1000\\d+ characters"),
        (with_image(f"data:;base64,{b64encode(huge_png()).decode()}"), 400, "pixels; resize it"),
        (with_image("file:///picture.png"), 400, "file: URLs are off"),
        ({"guided_json": {"type": "string", "title": "x" * 2**17}}, 400, "raise max_schema_bytes"),
        ({"guided_json": json.loads('{"items":' * 60 + "{}" + "}" * 60)}, 400, "raise max_schema_depth"),
        ({"guided_json": {"type": "cat"}}, 400, "structured output is not"),
        ({"tool_choice": "required"}, 400, "not in tools"),
        ({"user": "x" * 4_000_000}, 413, "raise --max-body-bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request(server, change, status, message):
    body, headers = json.dumps({"messages": HELLO} | change), {"Content-Type": "application/json"}
    reply = server.http.post("/v1/chat/completions", content=body, headers=headers)
    assert reply.status_code == status
    assert reply.json()["error"]["code"] == ("context_length_exceeded" if "characters" in message else status)
    assert re.search(message, reply.json()["error"]["message"])


def test_its_own_address_is_private(server):
    reply = server.http.post("/v1/chat/completions", json=with_image(f"{server.url}/health"))
    assert (reply.status_code, "private address" in reply.text) == (400, True)


def test_a_body_without_a_length_has_the_same_limit(server):
    assert server.http.post("/tokenize", content=(b" " * 10**6 for _ in range(4))).status_code == 413


def test_the_key_guards_all_but_probes_and_metrics(server):
    paths = [*server.http.get("/openapi.json").json()["paths"], "/openapi.json"]
    statuses = {path: httpx.get(server.url + path, trust_env=False).status_code for path in paths}
    probes = {"/health", "/ready", "/ping", "/live", "/load", "/metrics"}
    assert {path for path, status in statuses.items() if status != 401} == probes
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert [model.id for model in server.client.models.list()] == ["m"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_empties_when_its_client_leaves(server, stream):
    body = json.dumps({"prompt": "a", "n": 20, "max_tokens": 4000, "ignore_eos": True, "stream": stream})
    before = server.metric("vllm:generation_tokens_total")
    with server.begin_post("/v1/completions", len(body), body.encode()):
        wait_for(lambda: server.metric("vllm:num_requests_running") == 20)
        refused = server.http.post("/v1/completions", json={"prompt": "b"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    server.wait_until_idle()
    assert server.metric("vllm:generation_tokens_total") - before < 20 * 2000
    assert server.http.post("/v1/completions", json={"prompt": "b"}).status_code == 200


def test_metrics_count_requests_and_the_log_has_no_prompts(server):
    names = [
        "vllm:generation_tokens_total",
        "vllm:inter_token_latency_seconds_count",
        "vllm:mm_cache_hits_total",
    ]
    names += ["vllm:time_to_first_token_seconds_count", "vllm:e2e_request_latency_seconds_count"]
    chat = as_json([chats.user(chats.picture(999), "private words")])
    before = list(map(server.metric, names))
    for _ in range(2):
        server.client.chat.completions.create(messages=chat, **GREEDY)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [48, 46, 1, 2, 2]
    assert "private words" not in server.log


HARMLESS = {
    "prompt_cache_key": "a",
    "safety_identifier": "a",
    "service_tier": "flex",
    "top_p": 0,
    "stop": "",
    "echo": False,
    "priority": 0,
    "best_of": 1,
    "use_beam_search": False,
    "bad_words": [],
    "length_penalty": 1.0,
    "return_token_ids": False,
    "stream_options": {"include_obfuscation": True},
}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_values_that_change_no_answer_are_served(server, route):
    def choice(**more):
        body = {"messages": HELLO} if "chat" in route else {"prompt": "private words"}
        reply = server.http.post(route, json=body | {"max_tokens": 6, "temperature": 0} | more)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]

    assert choice(**HARMLESS, temperature=1) == choice(stop=["", "zzz"]) == choice()
    assert choice(max_tokens=-1, guided_regex="a{40}")["finish_reason"] == "stop"
    if "chat" in route:
        hints = {
            "prediction": {"type": "content", "content": "a"},
            "reasoning_effort": "none",
            "store": False,
        }
        assert choice(**hints) == choice()


def test_a_choice_beside_tools_is_text(server):
    wanted = '{"name": "nap"}'
    ask = {"model": "m", "messages": HELLO, "tools": TOOLS, "extra_body": {"guided_choice": [wanted]}}
    message = server.client.chat.completions.create(**ask).choices[0].message
    assert (message.content, message.tool_calls) == (wanted, None)


@pytest.mark.parametrize("prompt", ["a " * 5000, "a" * 10**6, "a" * 2 * 10**6, [7] * 5000], ids=len)
def test_an_over_long_prompt_gets_the_words_that_clients_know(server, prompt):
    replies = [server.http.post("/v1/completions", json={"prompt": prompt})]
    if isinstance(prompt, str):
        replies.append(server.http.post("/v1/chat/completions", json={"messages": [chats.user(prompt)]}))
    assert all("This model's maximum context length is 4096 tokens" in reply.text for reply in replies)


def test_a_page_of_an_allowed_origin_may_call(server):
    def preflight(origin):
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return httpx.options(
            f"{server.url}/v1/chat/completions", headers=asks | {"Origin": origin}, trust_env=False
        )

    allowed = preflight("https://app.example")
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (
        200,
        "https://app.example",
    )
    assert "access-control-allow-origin" not in preflight("https://other.example").headers
    refused = httpx.get(f"{server.url}/v1/models", headers={"Origin": "https://app.example"}, trust_env=False)
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (
        401,
        "https://app.example",
    )
