"""These tests serve Qwen3.5's and Gemma 4's thinking and calls, from scripted models and from small ones."""

import json
from contextlib import ExitStack
from itertools import product

import jsonschema
import pytest

from hpu_mm import LLM, ConfigError, SamplingParams
from hpu_mm.config.vllm_options import translate_vllm_options
from tests.support import scripted
from tests.support.inputs.call_formats import QUESTION
from tests.support.marks import cases
from tests.support.scripted import chat, events

Q = '<|"|>'
PLACE = {
    "type": "object",
    "properties": {"at": {"type": "string"}, "zoom": {"type": "array", "items": {"type": "integer"}}},
    "required": ["at"],
}
SEA = {"properties": {"at": {"enum": ["sea"]}}, "required": ["at"], "additionalProperties": False}
SUM = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SUM}}
THOUGHT = "Stop: is it the sky?"
# Qwen3.5's prompt has opened the thinking.
THINKING = {
    "qwen3.5": ["Stop: is it", " the sky?\n", "</think>"],
    "gemma4": ["<|channel>", "thought\n", "Stop: is it", " the sky?\n", "<channel|>"],
}
# The pieces end where a grammar's fixed text does, since llguidance forces the usual tokens for such text.
CALL = {
    "qwen3.5": [
        *("<tool_call>", "\n<function=look>\n", "<parameter=at>\n", "sky Stop: 2\n</parameter>\n"),
        *("<parameter=zoom>\n[1, 2]\n</parameter>\n</function>\n", "</tool_call>"),
    ],
    "gemma4": [
        *("<|tool_call>", "call:look{", "at:", Q, "sky Stop: 2", Q, ",zoom:[1,2]}", "<tool_call|>"),
        *("<|tool_response>", "response:look"),
    ],
}
CALLED = [("look", {"at": "sky Stop: 2", "zoom": [1, 2]})]
ON = {"reasoning_effort": "low"}
GREEDY = {"temperature": 0, "messages": QUESTION, "max_tokens": 60}


def tools(parameters=PLACE, **more):
    return [{"type": "function", "function": {"name": "look", "parameters": parameters, **more}}]


@pytest.fixture(params=list(CALL))
def family(request):
    return request.param


@pytest.fixture
def script(checkpoint, tmp_path, family):
    """Returns a function that writes a scripted model with the family's tokenizer and chat template."""
    return lambda *pieces: scripted.with_call_format(family, checkpoint, tmp_path, pieces)


@pytest.fixture
def saying(script):
    with ExitStack() as cleanup:
        yield lambda *pieces: cleanup.enter_context(scripted.in_process(script(*pieces)))


def test_thinking_and_a_call(saying, family):
    client = saying(*THINKING[family], *CALL[family])
    for stop, shown, form, is_strict in product(
        [None, "Stop:"], [True, False], [None, FORMAT], [True, False]
    ):
        asked = {"stop": stop, "include_reasoning": shown, "response_format": form}
        found = chat(client, tools=tools(strict=is_strict), **ON, **asked)
        assert found == (THOUGHT * shown, "", CALLED, "tool_calls")
    for choice in ("required", {"function": {"name": "look"}}):
        assert chat(client, tools=tools(), tool_choice=choice, **ON) == (THOUGHT, "", CALLED, "tool_calls")
    _, content, calls, _ = chat(client, tools=tools(), tool_choice="none", **ON)
    assert ("sky Stop: 2" in content, "|" in content, calls) == (True, False, [])
    cut = chat(client, tools=tools(), **ON, max_tokens=len(THINKING[family]) + 4)
    text = "call:look{at:" if family == "gemma4" else "".join(CALL[family][:4])
    assert cut == (THOUGHT, text, [], "length")


def test_responses_and_messages(saying, family):
    client = saying(*THINKING[family], "I look.", *CALL[family])
    tool = {"type": "function", "name": "look", "parameters": PLACE}
    asked = {"input": "go", "temperature": 0, "tools": [tool], "reasoning": {"effort": "low"}}
    streamed = events(client.post("/v1/responses", json=asked | {"stream": True}))[-1]["response"]
    for response in (client.post("/v1/responses", json=asked).json(), streamed):
        thought, message, call = response["output"]
        assert (thought["content"][0]["text"], message["content"][0]["text"]) == (THOUGHT, "I look.")
        assert [(call["name"], json.loads(call["arguments"]))] == CALLED
        assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len(THINKING[family])
    asked = GREEDY | {"tools": [{"name": "look", "input_schema": PLACE}], "thinking": {"type": "adaptive"}}
    blocks = client.post("/v1/messages", json=asked).json()["content"]
    assert [block.get(block["type"]) or block["input"] for block in blocks] == [
        THOUGHT,
        "I look.",
        CALLED[0][1],
    ]
    deltas = [
        x["delta"] for x in events(client.post("/v1/messages", json=asked | {"stream": True})) if "delta" in x
    ]
    texts = ["".join(x.get(key, "") for x in deltas) for key in ("thinking", "text", "partial_json")]
    assert texts == [THOUGHT, "I look.", json.dumps(CALLED[0][1])]

    # Each API's own reply, sent back with a result, gives the same prompt.
    answer = chat_message(client, tools=tools(), **ON)
    result = {"role": "tool", "tool_call_id": answer["tool_calls"][0]["id"], "content": "sun"}
    history = {"messages": [*QUESTION, answer, result], "tools": tools(), **ON}
    tokens = client.post("/tokenize", json=history).json()["tokens"]
    prompt = client.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert [prompt.count(text) for text in (THOUGHT, "I look.", "sky Stop: 2", "sun")] == [1] * 4
    result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "sun"}
    asked["messages"] = [
        *QUESTION,
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [result]},
    ]
    assert client.post("/v1/messages/count_tokens", json=asked).json()["input_tokens"] == len(tokens)


def chat_message(client, **body):
    return client.post("/v1/chat/completions", json=GREEDY | body).json()["choices"][0]["message"]


@pytest.mark.lengthy
def test_a_strict_call_is_held_to_its_schema(saying, family):
    """Only the first call counts, as the scripted model starts over after a token that a grammar forced."""
    client = saying(*CALL[family])
    off = {"reasoning_effort": "none"}
    assert chat(client, tools=tools(SEA), **off)[2] == CALLED
    for more in ({}, {"response_format": FORMAT}, {"thinking_token_budget": 3}, {"tool_choice": "required"}):
        assert chat(client, tools=tools(SEA, strict=True), **off, **more)[2][0] == ("look", {"at": "sea"})
    asked = GREEDY | {"tools": tools({"minProperties": 1}, strict=True)}
    reply = client.post("/v1/chat/completions", json=asked)
    assert (reply.status_code, "minProperties in the tool 'look'" in reply.text) == (400, True)


@pytest.mark.lengthy
def test_a_schema_a_budget_and_hidden_thinking(saying, family):
    client = saying(*THINKING[family], '{"sum": ', "12", "}")
    assert chat(client, response_format=FORMAT, **ON) == (THOUGHT, '{"sum": 12}', [], "stop")
    assert chat(client, thinking_token_budget=1, **ON)[:2] == ("Stop: is it", '{"sum": 12}')
    assert chat(client, thinking_token_budget=0, stop=": ", **ON)[:2] == ("", '{"sum"')
    assert chat(client, response_format=FORMAT, reasoning_effort="none", max_tokens=1)[1].startswith("{")
    asked = GREEDY | ON | {"include_reasoning": False, "logprobs": True, "return_token_ids": True}
    (choice,) = client.post("/v1/chat/completions", json=asked).json()["choices"]
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == '{"sum": 12}'
    assert len(choice["token_ids"]) == 4


@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["gemma4"])
def test_a_thought_in_the_middle_of_an_answer(saying, family):
    client = saying("It is ", *THINKING[family], "blue. Stop: no")
    assert chat(client, stop="Stop:", **ON) == (THOUGHT, "It is blue. ", [], "stop")
    assert chat(client, thinking_token_budget=1, **ON)[:2] == ("Stop: is it", "It is blue. Stop: no")
    asked = GREEDY | ON | {"include_reasoning": False, "logprobs": True}
    assert "sky" not in client.post("/v1/chat/completions", json=asked).text


@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["gemma4"])
def test_the_python_api_keeps_the_markers_of_a_chat(script, family):
    folder, params = (
        script(*THINKING[family], *CALL[family]),
        SamplingParams(temperature=0, max_tokens=20, repetition_penalty=2),
    )
    with LLM(folder, device="cpu", dtype="float32", max_model_len=1024, reasoning_parser="gemma4") as llm:
        answer = llm.chat(QUESTION, params, tools=tools(), chat_template_kwargs={"enable_thinking": True})[
            0
        ].outputs[0]
        assert answer.text == "".join([*THINKING[family], *CALL[family][:-2]])
        assert "<" not in llm.generate("go", params)[0].outputs[0].text
    with pytest.raises(ConfigError, match="no <think> token"):
        LLM(folder, device="cpu", dtype="float32", max_model_len=1024, reasoning_parser="qwen3")


@pytest.mark.lengthy
def test_a_batch_file(script, family, run, tmp_path):
    body = GREEDY | ON | {"tools": tools(strict=True)}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    files = "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"
    folder = script(*THINKING[family], *CALL[family])
    assert run("generate", folder, "--dtype=float32", "--max-model-len=1024", *files)[0] == 0
    message = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"][0]["message"]
    calls = [(x["function"]["name"], json.loads(x["function"]["arguments"])) for x in message["tool_calls"]]
    assert (message["reasoning"], message["content"], calls) == (THOUGHT, None, CALLED)


@pytest.mark.lengthy
def test_the_command_line_prints_only_the_json_after_the_thinking(script, family, run, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SUM))
    folder = script(*THINKING[family], '{"sum": ', "12", "}")
    options = (
        "--dtype=float32",
        "--max-model-len=1024",
        '--default-chat-template-kwargs={"enable_thinking": true}',
    )
    found = run("generate", folder, *options, "--prompt=go", "--json-schema", tmp_path / "schema.json")
    assert found[:2] == (0, '{"sum": 12}\n')


@pytest.mark.parametrize("parser", ["gemma4", "qwen3_coder", "qwen3_xml"])
def test_vllms_names_for_the_formats_are_accepted(parser):
    assert translate_vllm_options({"tool_call_parser": parser}) == {}


BOUNDED = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 4},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "maxItems": 2},
        "unit": {"type": "object", **SEA},
    },
    "required": ["city", "days", "unit"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "name",
    cases(
        ["qwen3.5-tiny", "gemma4-tiny", "gemma4-dense-tiny"],
        usual=lambda name: "dense" not in name,
        quick=lambda name: False,
    ),
)
def test_a_small_model_calls_within_the_schema(checkpoint, name):
    """Random weights write noise, so the grammar alone makes the call. A bias makes Gemma 4 choose one."""
    added = json.loads((checkpoint(name) / "tokenizer.json").read_text())["added_tokens"]
    eager = [{"logit_bias": {token["id"]: 100}} for token in added if token["content"] == "<|tool_call>"]
    asked = {"tools": tools(BOUNDED, strict=True), "parallel_tool_calls": False}
    asked |= {"temperature": 1, "seed": 0, "max_tokens": 180, "thinking_token_budget": 5}
    with scripted.in_process(checkpoint(name), max_model_len=2048) as client:
        for effort, choice in product(["none", "low"], [{"tool_choice": "required"}, *eager]):
            ((called, arguments),) = chat(client, reasoning_effort=effort, **asked, **choice)[2]
            jsonschema.validate(arguments, BOUNDED)
            assert called == "look"
