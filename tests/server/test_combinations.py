"""These tests combine thinking, tools, schemas, stop strings and adapters, with and without streaming."""

import json
import re
from contextlib import ExitStack
from itertools import product

import pytest
from transformers import AutoTokenizer

from hpu_mm import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from tests.support import scripted
from tests.support.scripted import chat
from tests.support.weights import adapters

ARGUMENTS = {
    "type": "object",
    "properties": {
        "at": {"type": "string"},
        "zoom": {"type": "integer"},
        "code": {"type": "string"},
        "wide": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "box": {"$ref": "#/$defs/Box"},
    },
    "$defs": {"Box": {"type": "array", "items": {"type": "number"}}},
}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": ARGUMENTS}}]
SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "n", "schema": SCHEMA | {"additionalProperties": False}},
}
THINKING = ["<think>", "Question: is it", " the sky?", "</think>"]
THOUGHT = "Question: is it the sky?"
CALL = ["<tool_call>", '\n{"name": "look", ', '"arguments": {"at": "Question: sky"}}\n', "</tool_call>"]
CALLED = [("look", {"at": "Question: sky"})]


@pytest.fixture
def saying(checkpoint, tmp_path):
    with ExitStack() as cleanup:

        def serve(*pieces, **options):
            folder = scripted.write(checkpoint("qwen3-tiny"), tmp_path / "model", pieces)
            return cleanup.enter_context(scripted.in_process(folder, **options))

        yield serve


def test_a_call_that_ends_an_unclosed_thinking_counts(saying):
    assert chat(saying(*THINKING[:-1], *CALL), tools=TOOLS) == (THOUGHT, "", CALLED, "tool_calls")


@pytest.mark.parametrize("ending", [[" No."], ["</think>", "No."]], ids=["unclosed", "closed"])
def test_a_call_that_was_only_considered_stays_thinking(saying, ending):
    thought, _, calls, reason = chat(saying(*THINKING[:-1], *CALL, *ending), tools=TOOLS)
    assert ("".join(CALL) in thought, calls, reason) == (True, [], "stop")


def test_a_stop_string_cuts_only_the_answer(saying):
    client = saying(*THINKING, "\n\nIt is blue.", " Quest", "ion: next?")
    assert chat(client, stop=["Question:"]) == (THOUGHT, "It is blue. ", [], "stop")
    assert chat(client, stop=["\n"]) == (THOUGHT, "It is blue. Question: next?", [], "stop")
    raw = client.post("/v1/completions", json={"prompt": "go", "stop": "Question:", "temperature": 0})
    assert raw.json()["choices"][0]["text"] == "<think>"


def test_a_stop_string_ends_the_text_after_a_call(saying):
    client = saying("Let me see.", *CALL, " Then.", " Question: next?")
    assert chat(client, tools=TOOLS, stop="Question:") == ("", "Let me see.\nThen.", CALLED, "tool_calls")


def test_a_stop_string_counts_in_what_only_looked_like_a_call(saying):
    client = saying('{"name": "Ann", ', '"Question:": 1}')
    assert chat(client, tools=TOOLS, stop="Question:") == ("", '{"name": "Ann", "', [], "stop")


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("calls", [False, True])
def test_a_model_chooses_between_a_call_and_the_schema(saying, thinks, calls):
    client = saying(*THINKING * thinks, *(CALL if calls else ['{"sum": ', "12", "}"]))
    wanted = ("", CALLED, "tool_calls") if calls else ('{"sum": 12}', [], "stop")
    for stop, shown, form in product([None, "Question:"], [True, False], [None, FORMAT]):
        found = chat(client, tools=TOOLS, response_format=form, stop=stop, include_reasoning=shown)
        assert found == (THOUGHT * (thinks and shown), *wanted)


def test_text_that_is_neither_a_call_nor_in_the_schema_cannot_be_said(saying):
    _, content, _, _ = chat(saying("Hello there"), tools=TOOLS, response_format=FORMAT, max_tokens=3)
    assert re.match(r"[{<]", content)


@pytest.mark.parametrize("choice", ["required", TOOLS[0]], ids=["required", "named"])
def test_a_forced_call_takes_the_place_of_the_schema(saying, choice):
    arguments = {
        "properties": {"at": {"const": "Question: sky"}},
        "required": ["at"],
        "additionalProperties": False,
    }
    tools = [{"function": {"name": "look", "parameters": arguments}}]
    asked = {"tools": tools, "tool_choice": choice, "response_format": FORMAT, "stop": "Question:"}
    found = chat(saying(*THINKING, "Hello there"), **asked, max_tokens=80)
    assert found == (THOUGHT, "", CALLED, "tool_calls")


@pytest.mark.parametrize("form", [None, FORMAT], ids=["free", "schema"])
def test_tagged_arguments_are_typed_by_the_schema(saying, form):
    written = {"at": "sky", "zoom": "2", "code": "007\n  12", "wide": "True", "box": "[1, 2.5]"}
    parameters = [f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in written.items()]
    client = saying("<tool_call>", "\n<function=look>\n", *parameters, "</function>\n", "</tool_call>")
    typed = {"at": "sky", "zoom": 2, "code": "007\n  12", "wide": True, "box": [1, 2.5]}
    assert chat(client, tools=TOOLS, response_format=form) == ("", "", [("look", typed)], "tool_calls")


def test_thinking_that_is_left_out_is_in_no_part_of_a_reply(saying):
    client = saying(*THINKING, "It is blue.")
    hidden = {"include_reasoning": False, "temperature": 0}
    asked = {"messages": [{"role": "user", "content": "go"}], "logprobs": True, "return_token_ids": True}
    (choice,) = client.post("/v1/chat/completions", json=hidden | asked).json()["choices"]
    assert "Question" not in json.dumps(choice)
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == "It is blue."
    assert len(choice["token_ids"]) == 2
    items = client.post("/v1/responses", json=hidden | {"input": "go"}).json()["output"]
    assert [item["type"] for item in items] == ["message"]


def test_a_budget_ends_the_thinking(saying):
    asked = {"messages": [{"role": "user", "content": "go"}], "max_tokens": 20, "temperature": 0}
    budget = {"thinking": {"type": "enabled", "budget_tokens": 1}}
    blocks = saying(*THINKING, "It is blue.").post("/v1/messages", json=asked | budget).json()["content"]
    assert [block[block["type"]] for block in blocks] == ["Question: is it", "It is blue."]


@pytest.fixture
def tuned(checkpoint, tmp_path):
    """Writes a model whose only end token is <|endoftext|>, and an adapter with its own end and template."""
    pieces = ["42", "<|im_end|>", "user: more?"]
    base = scripted.write(checkpoint("qwen3-tiny"), tmp_path / "base", pieces)
    adapters.write(base, tmp_path / "adapter", target_modules=["q_proj"])
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "{% for m in messages %}Tuned: {{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(base, eos_token="<|endoftext|>")
    tokenizer.save_pretrained(base)
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    return base, tmp_path / "adapter"


@pytest.mark.parametrize("structure", [None, StructuredOutputsParams(regex=r"\d+")], ids=["free", "regex"])
@pytest.mark.parametrize("is_merged", [False, True], ids=["slot", "merged"])
def test_an_adapter_brings_its_end_token_and_template(tuned, is_merged, structure):
    base, adapter = tuned
    options = {"merge_lora": adapter} if is_merged else {"enable_lora": True}
    request = None if is_merged else LoRARequest("a", 1, adapter)
    params = SamplingParams(temperature=0, max_tokens=8, structured_outputs=structure)
    with LLM(base, device="cpu", dtype="float32", **options) as llm:
        (result,) = llm.chat([{"role": "user", "content": "go"}], params, lora_request=request)
        assert (result.prompt, result.outputs[0].text) == ("Tuned: go", "42")
        assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (2, "stop")
        if not (is_merged or structure):
            (plain,) = llm.chat([{"role": "user", "content": "go"}], params)
            assert ("Tuned" in plain.prompt, "more?" in plain.outputs[0].text) == (False, True)


def test_a_served_adapter_counts_and_answers_with_its_own_template(tuned):
    base, adapter = tuned
    with scripted.in_process(base, {"lora_modules": [f"a={adapter}"]}, enable_lora=True) as client:
        assert chat(client, model="a", stop="never") == ("", "42", [], "stop")
        asked = {"model": "a", "messages": [{"role": "user", "content": "go"}]}
        tokens = client.post("/tokenize", json=asked).json()["tokens"]
    assert AutoTokenizer.from_pretrained(base).decode(tokens) == "Tuned: go"


ONE_PLACE = {
    "type": "object",
    "properties": {"at": {"$ref": "#/$defs/Place"}},
    "required": ["at"],
    "additionalProperties": False,
    "$defs": {"Place": {"enum": ["sea"]}},
}
STRICT = [
    {"type": "function", "function": {"name": "look", "parameters": ONE_PLACE, "strict": True}},
    {"type": "function", "function": {"name": "wave", "parameters": ONE_PLACE}},
]


@pytest.mark.parametrize(
    "pieces",
    [
        ['{"name": "look", "arguments', '": {"at": "s', 'ky"}}'],
        [*THINKING, '{"name":"look","arguments":{"', 'at": "sky"}}'],
        ['<function=look>{"at', '": "sky"}</function>'],
    ],
    ids=["json", "after-thinking", "function"],
)
def test_a_strict_tool_gets_arguments_in_its_schema(saying, pieces):
    """Only the first call counts, as the scripted model starts over after a token that a grammar forced."""
    client = saying(*pieces)
    assert chat(client, tools=TOOLS)[2] == [("look", {"at": "sky"})]
    others = [{"thinking_token_budget": 9}, {"stop": ["Question"]}, {"bad_words": ["moon"]}]
    for more in ({}, *others):
        assert chat(client, tools=STRICT, **more)[2][0] == ("look", {"at": "sea"})
    tool = {"name": "look", "input_schema": ONE_PLACE, "strict": True}
    body = {"messages": [{"role": "user", "content": "go"}], "temperature": 0, "max_tokens": 60}
    blocks = client.post("/v1/messages", json=body | {"tools": [tool]}).json()["content"]
    assert next(block["input"] for block in blocks if "input" in block) == {"at": "sea"}


def test_a_strict_tool_leaves_text_and_other_tools_free(saying):
    client = saying("I look. ", '{"name": "wave", "arguments', '": {"at": "sky"}}')
    assert chat(client, tools=STRICT) == ("", "I look.", [("wave", {"at": "sky"})], "tool_calls")
    function = {"name": "look", "parameters": {"properties": {"a": {"uniqueItems": True}}}, "strict": True}
    body = {"messages": [{"role": "user", "content": "go"}], "tools": [{"function": function}]}
    reply = client.post("/v1/chat/completions", json=body)
    assert (reply.status_code, "uniqueItems" in reply.text) == (400, True)


def test_a_strict_tool_beside_a_schema(saying):
    client = saying("<tool_call>", '\n{"name": "look", "arguments": {"at": "s', 'ky"}}\n', "</tool_call>")
    assert chat(client, tools=TOOLS, response_format=FORMAT)[2] == [("look", {"at": "sky"})]
    body = {"messages": [{"role": "user", "content": "go"}], "temperature": 0, "max_tokens": 9}
    reply = client.post("/v1/chat/completions", json=body | {"tools": STRICT, "response_format": FORMAT})
    assert "sea" in reply.text


def test_a_call_ends_an_unclosed_thinking_beside_a_schema(saying):
    found = chat(saying(*THINKING[:-1], *CALL), tools=TOOLS, response_format=FORMAT)
    assert found == (THOUGHT, "", CALLED, "tool_calls")


def test_a_second_call_that_is_cut_or_forbidden_leaves_the_first(saying):
    client = saying('{"name": "look", "arguments": {}}', '{"name": "look", ', '"arguments": {"zoom": 2}}')
    asked = {"tools": TOOLS, "response_format": FORMAT}
    assert chat(client, **asked, max_tokens=2)[2:] == ([("look", {})], "length")
    assert chat(client, **asked, parallel_tool_calls=False, max_tokens=2)[2:] == (
        [("look", {})],
        "tool_calls",
    )


@pytest.mark.parametrize("start", [CALL, ['{"name": "Ann"}']], ids=["call", "data"])
def test_a_stop_string_after_a_call_ends_the_generation(saying, start):
    client = saying(*start, " Then. Question:", " more")
    body = {"messages": [{"role": "user", "content": "go"}], "temperature": 0, "max_tokens": 200}
    asked = {"tools": TOOLS, "stop": "Question:", "ignore_eos": True}
    assert (
        client.post("/v1/chat/completions", json=body | asked).json()["usage"]["completion_tokens"]
        == len(start) + 1
    )
    assert chat(client, **asked)[2] == (CALLED if start is CALL else [])
