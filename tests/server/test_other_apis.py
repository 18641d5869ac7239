"""These tests call the Responses and Messages APIs through their official clients."""

import base64
import json

import anthropic
import jsonschema
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from hpu_mm import SamplingParams
from tests.server.test_routes import SCHEMA
from tests.support import chats
from tests.support.inputs.documents import file_part, saved
from tests.support.serving import data_url, serving

PICTURE = data_url(chats.picture(0))
SCAN = saved([chats.picture(1), chats.picture(2)], "PDF")
GREEDY = {"model": "m", "extra_body": {"temperature": 0}}
CALL = {"name": "pet", "arguments": '{"name": "Rex"}'}


@pytest.fixture(scope="module")
def server(shared_server):
    yield (running := shared_server("mllama-tiny"))
    assert "Traceback" not in running.log


def text(words, kind="text"):
    return {"type": kind, "text": words}


def base64_source(content):
    return {"type": "base64", "media_type": "image/png", "data": content}


def test_three_apis_give_one_answer_to_one_conversation(server):
    tool = {"name": "pet", "description": "Pets it", "parameters": SCHEMA}
    chat = server.client.chat.completions.create(
        messages=[
            {"role": "system", "content": "Be brief."},
            chats.user({"type": "image_url", "image_url": {"url": PICTURE}}, "what?"),
            {
                "role": "assistant",
                "content": "a cat",
                "tool_calls": [{"id": "c", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "it purrs"},
            chats.user(file_part(SCAN), "and this?"),
        ],
        tools=[{"type": "function", "function": tool}],
        max_tokens=12,
        **GREEDY,
    )
    wanted = (chat.choices[0].message.content, chat.usage.prompt_tokens, 12)

    ask = GREEDY | {
        "instructions": "Be brief.",
        "max_output_tokens": 12,
        "tools": [{"type": "function", **tool}],
    }
    ask["input"] = [
        {
            "role": "user",
            "content": [{"type": "input_image", "image_url": PICTURE}, text("what?", "input_text")],
        },
        {"type": "message", "role": "assistant", "content": [text("a cat", "output_text")]},
        {"type": "function_call", "call_id": "c", **CALL},
        {"type": "function_call_output", "call_id": "c", "output": "it purrs"},
        {
            "role": "user",
            "content": [{"type": "input_file", **file_part(SCAN)["file"]}, text("and this?", "input_text")],
        },
    ]
    with server.client.responses.stream(**ask) as stream:
        events = list(stream)
    assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == wanted[0]
    for response in (server.client.responses.create(**ask), events[-1].response):
        assert (response.output_text, response.usage.input_tokens, response.usage.output_tokens) == wanted
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    ask = {"model": "m", "system": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}]}
    ask["tools"] = [{"name": "pet", "description": "Pets it", "input_schema": SCHEMA}]
    document = {"type": "document", "source": base64_source(base64.b64encode(SCAN).decode())}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "it purrs"}
    ask["messages"] = [
        {
            "role": "user",
            "content": [{"type": "image", "source": base64_source(PICTURE.split(",")[1])}, text("what?")],
        },
        {
            "role": "assistant",
            "content": [
                text("a cat"),
                {"type": "tool_use", "id": "c", "name": "pet", "input": {"name": "Rex"}},
            ],
        },
        {"role": "user", "content": [result, document, text("and this?")]},
    ]
    assert server.anthropic.messages.count_tokens(**ask).input_tokens == wanted[1]
    ask |= GREEDY | {"max_tokens": 12}
    with server.anthropic.messages.stream(**ask) as stream:
        assert "".join(stream.text_stream) == wanted[0]
        streamed = stream.get_final_message()
    for message in (server.anthropic.messages.create(**ask), streamed):
        usage = message.usage
        assert (
            message.content[0].text,
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.output_tokens,
        ) == wanted
        assert (message.stop_reason, usage.cache_read_input_tokens > 0) == ("max_tokens", True)


def test_three_apis_take_a_choice_of_pages_and_a_text_file(server):
    notes = base64.b64encode("Caf\u00e9\r\n".encode("utf-16")).decode()

    def answer(*parts):
        reply = server.client.chat.completions.create(messages=[chats.user(*parts)], max_tokens=8, **GREEDY)
        return reply.choices[0].message.content

    wanted = answer(file_part(saved([chats.picture(2)], "PDF")), "Caf\u00e9\n", "what?")
    assert wanted != answer(file_part(SCAN) | {"pages": 1}, "Caf\u00e9\n", "what?")
    files = [file_part(SCAN)["file"] | {"pages": "2"}, {"filename": "notes.txt", "file_data": notes}]
    assert answer(*({"type": "file", "file": file} for file in files), "what?") == wanted
    content = [*({"type": "input_file", **file} for file in files), text("what?", "input_text")]
    ask = GREEDY | {"input": [{"role": "user", "content": content}], "max_output_tokens": 8}
    assert server.client.responses.create(**ask).output_text == wanted
    scan = {"type": "document", "source": base64_source(base64.b64encode(SCAN).decode()), "pages": [2]}
    content = [scan, {"type": "document", "source": base64_source(notes)}, text("what?")]
    ask = GREEDY | {"messages": [{"role": "user", "content": content}], "max_tokens": 8}
    assert server.anthropic.messages.create(**ask).content[0].text == wanted
    with pytest.raises(openai.BadRequestError, match=r"6 pages.*choose fewer pages with the file part"):
        answer(file_part(saved([chats.picture(2)] * 6, "PDF")))


def events_of(server, path, body):
    lines = server.http.post(path, json=body | {"stream": True}).text.strip().split("\n\n")
    named = [(name, json.loads(data.removeprefix("data: "))) for name, data in (x.split("\n") for x in lines)]
    assert all(name == f"event: {event['type']}" for name, event in named)
    return [event for _, event in named]


def test_responses_calls_structures_and_scores(server):
    create = server.client.responses.create
    tools = [{"type": "function", "name": "pet", "parameters": SCHEMA, "strict": True}]
    forced = {
        "input": "a",
        "tools": tools,
        "tool_choice": {"type": "function", "name": "pet"},
        "temperature": 0,
    }
    (call,) = create(model="m", **forced).output
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    history = [
        {"role": "user", "content": "a"},
        call,
        {"type": "function_call_output", "call_id": call.call_id, "output": "ok"},
    ]
    assert create(model="m", input=history, tools=tools, max_output_tokens=2, store=False).usage.output_tokens

    shaped = {"input": "a", "text": {"format": {"type": "json_schema", "name": "pet", "schema": SCHEMA}}}
    shaped |= {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    for body in (forced, shaped):
        events = [
            TypeAdapter(ResponseStreamEvent).validate_python(x)
            for x in events_of(server, "/v1/responses", body)
        ]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    response = Response.model_validate(server.http.post("/v1/responses", json=shaped).json())
    jsonschema.validate(json.loads(response.output_text), SCHEMA)
    assert "".join(x.token for x in response.output[0].content[0].logprobs) == response.output_text


def test_messages_calls_structures_stops_and_continues(server, llm):
    create = server.anthropic.messages.create
    ask = GREEDY | {"max_tokens": 200, "messages": [{"role": "user", "content": "a"}]}
    forced = {"tools": [{"name": "pet", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
    with server.anthropic.messages.stream(**ask, **forced) as stream:
        streamed = stream.get_final_message()
    whole = create(**ask, **forced)
    jsonschema.validate(whole.content[0].input, SCHEMA)
    assert (streamed.content[0].input, streamed.stop_reason) == (whole.content[0].input, "tool_use")
    shaped = create(**ask, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    jsonschema.validate(json.loads(shaped.content[0].text), SCHEMA)
    assert shaped.stop_reason == "end_turn"

    ask["messages"].append({"role": "assistant", "content": "two cats"})
    params = SamplingParams(temperature=0, max_tokens=20)
    wanted = llm.chat(ask["messages"], params, continue_final_message=True)[0].outputs[0].text
    stopped = create(**ask, stop_sequences=[stop := wanted[8:11]])
    assert (stopped.content[0].text, stopped.stop_reason) == (wanted.partition(stop)[0], "stop_sequence")
    assert stopped.stop_sequence == stop


def test_a_documents_title_is_read_and_its_citations_refused(server):
    def tokens(*blocks):
        messages = [{"role": "user", "content": list(blocks)}]
        counted = server.anthropic.messages.count_tokens(model="m", messages=messages)
        assert counted._request_id
        return counted.input_tokens

    document = {"type": "document", "source": {"type": "text", "data": "a"}}
    title = {"type": "text", "text": "two cats\n"}
    assert tokens(document | {"title": "two cats"}) == tokens(title, document) > tokens(document)
    with pytest.raises(anthropic.BadRequestError, match="citations"):
        tokens(document | {"citations": {"enabled": True}})


@pytest.mark.lengthy
def test_thinking_is_a_block_of_its_own(checkpoint):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{% if enable_thinking %}<think>{% endif %}"
    with serving(checkpoint("qwen3-tiny"), "--dtype=float32", "--chat-template", template) as server:
        ask = GREEDY | {"max_tokens": 6, "messages": [{"role": "user", "content": "a"}]}
        thought = server.client.chat.completions.create(**ask, reasoning_effort="low")
        with server.anthropic.messages.stream(**ask, thinking={"type": "adaptive"}) as stream:
            (block,) = stream.get_final_message().content
        response = server.client.responses.create(
            input="a", max_output_tokens=6, reasoning={"effort": "low"}, **GREEDY
        )
        assert block.thinking == response.output[0].content[0].text == thought.choices[0].message.reasoning
        assert response.usage.output_tokens_details.reasoning_tokens == 6
        assert (
            server.anthropic.messages.create(**ask, thinking={"type": "disabled"}).content[0].type == "text"
        )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ({"store": True}, "store is not supported"),
        ({"truncation": "middle"}, "truncation"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "forces the hosted tool"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "nothing is stored"),
        ({"input": [{"role": "user", "content": [3]}]}, "list of objects"),
        ({"input": "a " * 3000, "stream": True}, "maximum context length"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_responses_refusals(server, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.client.responses.create(**{"model": "m", "input": "a"} | options)


def test_errors_of_messages_have_anthropics_form(server):
    ask = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}
    for client, more, error, kind in [
        (
            server.anthropic.with_options(api_key="wrong"),
            {},
            anthropic.AuthenticationError,
            "authentication_error",
        ),
        (server.anthropic, {"model": "other"}, anthropic.NotFoundError, "not_found_error"),
        (
            server.anthropic,
            {"messages": [chats.user({"type": "image"})]},
            anthropic.BadRequestError,
            "invalid_request_error",
        ),
    ]:
        with pytest.raises(error) as caught:
            client.messages.create(**ask | more)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_vllms_request_options(server, llm):
    tokenizer = llm.get_tokenizer()
    ask = {
        "prompt": "the two cats",
        "temperature": 0,
        "max_tokens": 4,
        "ignore_eos": True,
        "return_token_ids": True,
    }

    def choice(**more):
        return server.http.post("/v1/completions", json=ask | more).json()["choices"][0]

    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, prompt_logprobs=1)
    (wanted,) = llm.generate(ask["prompt"], params)
    found = choice(prompt_logprobs=1, logprobs=0, return_tokens_as_token_ids=True)
    assert (found["prompt_token_ids"], found["token_ids"]) == (
        wanted.prompt_token_ids,
        wanted.outputs[0].token_ids,
    )
    assert found["logprobs"]["tokens"] == [f"token_id:{token}" for token in found["token_ids"]]
    for ours, theirs in zip(found["prompt_logprobs"][1:], wanted.prompt_logprobs[1:], strict=True):
        assert {int(k): v["logprob"] for k, v in ours.items()} == pytest.approx(
            {k: v.logprob for k, v in theirs.items()}, abs=1e-3
        )
    assert choice(add_special_tokens=False)["prompt_token_ids"] == tokenizer.encode(
        ask["prompt"], add_special_tokens=False
    )
    assert choice(prompt=[5] * 3000 + [6, 7], truncate_prompt_tokens=2)["prompt_token_ids"] == [6, 7]
    assert choice(prompt=[5, 6, 7], truncate_prompt_tokens=2, truncation_side="right")[
        "prompt_token_ids"
    ] == [5, 6]
    assert choice(allowed_token_ids=[9])["token_ids"] == [9] * 4
    assert choice(guided_grammar='root ::= "ab" | "cd"', ignore_eos=False, max_tokens=9)["text"] in (
        "ab",
        "cd",
    )

    begun = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "two cats"}]}
    begun["continue_final_message"] = True
    plain, echoed = (
        server.http.post(
            "/v1/chat/completions",
            json=begun | {"temperature": 0, "max_tokens": 3, "echo": echo, "return_token_ids": True},
        ).json()
        for echo in (False, True)
    )
    assert (
        echoed["choices"][0]["message"]["content"] == "two cats" + plain["choices"][0]["message"]["content"]
    )
    counted = server.http.post("/tokenize", json=begun | {"return_token_strs": True}).json()
    assert (
        counted["tokens"]
        == plain["prompt_token_ids"]
        == tokenizer.convert_tokens_to_ids(counted["token_strs"])
    )
    assert server.http.get("/tokenizer_info").json()["eos_token"] == tokenizer.eos_token


def test_a_salt_keeps_tenants_out_of_each_others_caches(server):
    messages = [chats.user({"type": "image_url", "image_url": data_url(chats.picture(7))}, "the cats " * 30)]

    def hits(salt):
        before = server.metric("vllm:mm_cache_hits_total")
        reply = server.http.post(
            "/v1/chat/completions", json={"messages": messages, "max_tokens": 1, "cache_salt": salt}
        )
        cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached > 0, server.metric("vllm:mm_cache_hits_total") > before

    assert list(map(hits, ["a", "b", None, "a"])) == [(False, False)] * 3 + [(True, True)]
