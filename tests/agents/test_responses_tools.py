"""These tests offer the Responses API every kind of tool, and send each call back with its result."""

import json
import logging
import re

import pytest

from hpu_mm.server.api import hosted_tools
from hpu_mm.server.api.responses import ResponsesBody
from tests.agents.openai_shapes import (
    codex_request,
    function,
    message,
    namespace,
    respond,
    result_of,
    sent_back,
    without_ids,
)
from tests.constraints.test_call_grammars import FAMILIES, allows, check_walks
from tests.support import chats, scripted
from tests.support.inputs.call_formats import Chatter
from tests.support.marks import cases
from tests.support.serving import data_url

BLOCK = 16
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": {}}
PREVIEW = {"type": "computer_use_preview", "display_width": 64, "display_height": 48, "environment": "linux"}
BUILT_IN = [{"type": name} for name in ("shell", "local_shell", "apply_patch")]
DELETION = {"operation": {"type": "delete_file", "path": "a"}}
# The scripted model makes all of these calls in each answer.
CALLS = {
    "spawn": {"path": "a"},
    "edit": {"input": 'two\n"lines" é'},
    "files__read": {"path": "b"},
    "shell": {"commands": ["ls"]},
    "local_shell": {"command": ["ls", "-l"], "timeout_ms": 5},
    "apply_patch": DELETION,
    "tool_search": {"query": "mail"},
}
BROKEN = ("computer", {"actions": [{"type": "click"}]})
NAMESAKES = [namespace("files", function("read")), namespace("mcp__mail__", function("read"))]


@pytest.fixture(scope="module")
def caller(checkpoint, tmp_path_factory):
    calls = [{"name": name, "arguments": x} for name, x in [*CALLS.items(), BROKEN]]
    pieces = ["Let me look.", *(f"\n<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)]
    model = scripted.write(checkpoint("qwen3-tiny"), tmp_path_factory.mktemp("caller") / "model", pieces)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    with scripted.in_process(model, max_model_len=8192, block_size=BLOCK) as client:
        yield client


def chat_of(**body):
    return ResponsesBody.model_validate({"input": "go"} | body).as_chat()


def names_in(**body):
    return [tool["function"]["name"] for tool in chat_of(**body)["tools"]]


def assert_prefix_hit(earlier, later):
    tokens = earlier["usage"]["input_tokens"]
    assert later["usage"]["input_tokens_details"]["cached_tokens"] >= tokens - tokens % BLOCK - BLOCK > 0


def test_codex_gets_calls_that_name_their_namespace_and_sends_them_back(caller):
    tools = [*NAMESAKES, *BUILT_IN, SEARCH, {"type": "computer"}]
    first = respond(caller, codex_request(tools=tools))
    text, *calls, broken = map(without_ids, first["output"])
    assert text["content"][0]["text"] == "Let me look."
    assert {call.pop("status") for call in calls} == {"completed"}
    assert calls == [
        {"type": "function_call", "name": "spawn", "namespace": "helpers", "arguments": '{"path": "a"}'},
        {"type": "custom_tool_call", "name": "edit", "input": CALLS["edit"]["input"]},
        {"type": "function_call", "name": "read", "namespace": "files", "arguments": '{"path": "b"}'},
        {"type": "shell_call", "action": {"commands": ["ls"], "timeout_ms": None, "max_output_length": None}},
        {"type": "local_shell_call", "action": {"type": "exec", "env": {}} | CALLS["local_shell"]},
        {"type": "apply_patch_call", **DELETION},
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "mail"}},
    ]
    assert broken["content"][0]["text"] == 'computer({"actions": [{"type": "click"}]})'
    assert "web_search" not in [tool["type"] for tool in first["tools"]]

    items = sent_back(first)
    history = [*items, *(result_of(item) for item in items[1:-1]), message("developer", "Now you may write.")]
    answer, *results, _ = chat_of(**codex_request(*history, tools=tools))["messages"][3:]
    functions = [call["function"] for call in answer["tool_calls"]]
    assert [(x["name"], x["arguments"]) for x in functions] == [
        (name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in CALLS.items()
    ]
    assert [x["tool_call_id"] for x in results] == [call["id"] for call in answer["tool_calls"]]
    assert [x["content"][0]["text"] for x in results] == [
        *["RESULT"] * 3,
        *("RESULT\n[exit code 3]", "RESULT", "failed\nRESULT", "These tools can now be called: found"),
    ]
    # The search has loaded a tool, which comes last, so the prompt is the same up to there.
    second = respond(caller, codex_request(*history, tools=tools))
    reply = caller.post(
        "/v1/responses", json=codex_request(*history, *history, tools=tools) | {"stream": False}
    )
    assert_prefix_hit(second, reply.json())


@pytest.mark.parametrize("tool", [function("shell"), *BUILT_IN, {"type": "custom", "name": "edit"}], ids=str)
def test_the_turn_after_a_call_hits_the_prefix_cache(caller, tool):
    body = {"input": [message("user", str(tool))], "tools": [tool], "max_output_tokens": 60}
    first = respond(caller, body)
    items = sent_back(first)
    (call,) = (item for item in items if "call_id" in item)
    body["input"] += [*items, result_of(call)]
    assert_prefix_hit(first, caller.post("/v1/responses", json=body).json())


@pytest.mark.parametrize(
    "tool",
    cases([PREVIEW, {"type": "computer"}], usual=lambda tool: tool is PREVIEW, quick=lambda _: False),
    ids=lambda tool: tool["type"],
)
def test_a_forced_computer_call_follows_its_schema_and_the_screenshot_is_seen(checkpoint, tool):
    with scripted.in_process(checkpoint("qwen2.5-vl-tiny"), max_model_len=8192, block_size=BLOCK) as client:
        tokens = (client.post("/tokenize", json={"prompt": x}).json()["tokens"][-1] for x in '"]}')
        body = {
            "input": [message("user", "go")],
            "tools": [tool],
            "tool_choice": {"type": tool["type"]},
            "logit_bias": {str(token): 50 + index for index, token in enumerate(tokens)},
            "max_output_tokens": 300,
            "temperature": 0,
        }
        first = respond(client, body)
        (call,) = sent_back(first)
        assert call["type"] == "computer_call"
        assert bool(call["action"]) == (tool is PREVIEW) != bool(call["actions"])
        bodies = (
            body | {"input": [*body["input"], call, result_of(call, data_url(chats.picture(0).resize(size)))]}
            for size in [(112, 112), (224, 224)]
        )
        small, large = (client.post("/v1/responses", json=x).json() for x in bodies)
    assert_prefix_hit(first, small)
    assert large["usage"]["input_tokens"] > small["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("lark", 'start: "BEGIN" /[a-z]{1,3}/ "END"'), ("regex", "^BEGIN[a-z]{1,3}END$")],
)
def test_a_forced_custom_tool_follows_its_grammar(caller, syntax, definition):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    tools = [function("other"), {"type": "custom", "name": "say", "format": form}]
    body = {"input": "go", "tools": tools, "tool_choice": {"type": "custom", "name": "say"}}
    (call,) = respond(caller, body | {"max_output_tokens": 90})["output"]
    assert (call["type"], call["name"]) == ("custom_tool_call", "say")
    assert re.fullmatch("BEGIN[a-z]{1,3}END", call["input"])
    cut_off = respond(caller, body | {"max_output_tokens": 2})
    assert [(x["type"], x["status"]) for x in cut_off["output"]] == [("message", "incomplete")]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_built_in_schemas_are_enforced_in_formats_that_are_not_json(family, tmp_path):
    model = Chatter(family, tmp_path)
    click = {"type": "click", "x": 1, "y": 2, "button": "left"}
    digits = {
        "type": "custom",
        "name": "digits",
        "format": {"type": "grammar", "syntax": "regex", "definition": r"^\d+|x$"},
    }
    for tool, arguments in [
        *((tool, CALLS[tool["type"]]) for tool in BUILT_IN),
        (PREVIEW, {"action": click}),
        ({"type": "computer"}, {"actions": [click, {"type": "type", "text": "a"}]}),
        (digits, {"input": "12"}),
    ]:
        schema = chat_of(tools=[tool])["tools"][0]["function"]["parameters"]
        assert allows(model, schema, **arguments)
        check_walks(model, schema, 3)


HOSTED = [
    {"type": "web_search_preview_2025_03_11"},
    {"type": "file_search", "vector_store_ids": ["a"]},
    {"type": "code_interpreter", "container": {"type": "auto"}},
    {"type": "image_generation", "output_format": "png"},
    {"type": "mcp", "server_label": "a", "authorization": "SECRET"},
    {"type": "shell", "environment": {"type": "container_auto", "memory_limit": "1g"}},
    {"type": "tool_search"},
]


def test_a_hosted_tool_is_left_out_with_one_notice_and_refused_if_forced(caller, caplog, monkeypatch):
    monkeypatch.setattr(hosted_tools, "_noted", set())
    monkeypatch.setattr(logging.getLogger("hpu_mm"), "propagate", True)
    body = {"input": "go", "tools": [function("spawn")]}
    plain, offered = respond(caller, body), respond(caller, body | {"tools": [*HOSTED, function("spawn")]})
    assert offered["usage"]["input_tokens"] == plain["usage"]["input_tokens"]
    assert "SECRET" not in json.dumps(offered)
    for tool in HOSTED:
        assert caplog.text.count(f"hosted tool '{tool['type']}'") == 1
        choice = {"type": tool["type"]}
        for forced in (choice, "required", {"type": "allowed_tools", "mode": "required", "tools": [choice]}):
            reply = caller.post("/v1/responses", json={"input": "go", "tools": [tool], "tool_choice": forced})
            assert (reply.status_code, "forces the hosted tool" in reply.text) == (400, True)
    chat_of(tools=[{"type": f"web_search_{number}"} for number in range(1000)])
    assert caplog.text.count("The hosted tool") == 64


def test_tools_get_distinct_names():
    tools = [*NAMESAKES, function("read"), function("files__read"), function("shell"), {"type": "shell"}]
    assert names_in(tools=tools) == [
        "files__read_2",
        "mcp__mail__read",
        "read",
        "files__read",
        "shell",
        "shell_2",
    ]
    for named, wanted in [
        ({}, "read"),
        ({"name": "files.read"}, "files__read_2"),
        ({"namespace": "mcp__mail__"}, "mcp__mail__read"),
    ]:
        choice = {"type": "function", "name": "read"} | named
        assert chat_of(tools=tools, tool_choice=choice)["tool_choice"] == {"function": {"name": wanted}}


def test_a_deferred_tool_is_hidden_only_while_the_client_can_load_it():
    deferred = namespace("late", function("found", defer_loading=True))
    loaded = [message("user", "go"), result_of({"type": "tool_search_call", "call_id": "c"})]
    assert names_in(tools=[deferred, SEARCH]) == ["tool_search"]
    assert names_in(tools=[deferred, SEARCH], input=loaded) == ["found", "tool_search"]
    assert names_in(tools=[deferred, {"type": "tool_search"}]) == ["found"]
    added = {"type": "additional_tools", "role": "developer", "tools": [function("more")]}
    assert names_in(input=[added, message("user", "go")]) == ["more"]


def test_allowed_tools_narrow_the_calls(caller):
    allowed = [{"type": "namespace", "name": "helpers"}, {"type": "web_search"}]
    body = codex_request() | {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": allowed}}
    assert names_in(**body) == ["spawn", "close"]
    assert [item["name"] for item in respond(caller, body)["output"] if "name" in item] == ["spawn"]


def test_other_items_and_settings_reach_the_chat():
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    items = [
        *(message("user", "one"), thought, message("assistant", "two")),
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "a"}},
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": "three"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        message("user", "four"),
    ]
    chat = chat_of(input=items, text={"verbosity": "low"}, reasoning={"effort": "low"})
    assert [x["role"] for x in chat["messages"]] == ["system", "user", "assistant", "user", "user"]
    assert "brief" in chat["messages"][0]["content"]
    assert (chat["messages"][2]["reasoning_content"], chat["reasoning_effort"]) == ("Hm.", "high")
    assert "Hm." not in str(chat_of(input=items, reasoning={"context": "current_turn"}))


@pytest.mark.parametrize(
    "body",
    [
        {"previous_response_id": "resp_1"},
        {"conversation": {"id": "conv_1"}},
        {"store": True},
        {"input": [{"type": "item_reference", "id": "rs_1"}]},
        {"input": [{"id": "rs_1"}]},
    ],
    ids=str,
)
def test_stored_state_is_refused_with_advice_to_send_the_history(caller, body):
    reply = caller.post("/v1/responses", json={"input": "go"} | body)
    assert reply.status_code == 400
    assert "send the whole history" in reply.text
    assert "leave it out" not in reply.text


@pytest.mark.lengthy
def test_no_wrong_value_in_a_tool_or_an_item_fails_the_server(caller):
    def spoiled(value):
        """Yields copies of a JSON value, each with one part replaced by a value of a wrong type."""
        yield from ([7], {"type": []})
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for part in spoiled(value[key]):
                (changed := value.copy())[key] = part
                yield changed

    tools = [*codex_request()["tools"], *BUILT_IN, SEARCH, {"type": "computer"}]
    items = respond(caller, {"input": "go", "tools": tools})["output"]
    items.append({"type": "computer_call", "call_id": "c", "actions": [{"type": "wait"}]})
    items += [result_of(item, "data:,") for item in items if "call_id" in item]
    bodies = [{"input": [wrong]} for item in items for wrong in spoiled(item)]
    bodies += [{"tools": [wrong]} for tool in [*tools, PREVIEW] for wrong in spoiled(tool)]
    bodies += [{"tool_choice": x} for x in spoiled({"type": "allowed_tools", "tools": [function("a")]})]
    for body in bodies:  # The wrong temperature ends a request after its translation, before it runs.
        reply = caller.post("/v1/responses", json={"input": "go", "temperature": -1} | body)
        assert reply.status_code == 400, body
