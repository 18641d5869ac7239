"""These tests send requests in Claude Code's shapes to a scripted model that thinks, talks and calls."""

import json
import logging
import threading

import pytest
from openai import omit
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses._responses import ResponseStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from hpu_mm.engine.client import EngineClient
from hpu_mm.engine.core import EngineCore
from hpu_mm.server import app
from hpu_mm.server.api import hosted_tools
from hpu_mm.server.http import replies
from tests.agents.anthropic_shapes import (
    CACHED,
    CODING_TOOLS,
    PATH,
    accumulated,
    ask,
    blocks_of,
    coding_request,
    exchange,
    prompt_length,
    text,
    use,
)
from tests.support import scripted
from tests.support.scripted import events

CONTEXT, BLOCK = 4096, 16
THOUGHT = "Where is it? In the \u00e9tude."
PIECES = [
    *("Where is it?", " In the \u00e9tude.\n", "</think>", "\n\nI look.\n\n", "<tool_call>"),
    *("\n<function=Read>\n", "<parameter=file_path>\n", "/a.py\n</parameter>\n", "</function>\n"),
    "</tool_call>",
]
READ = {"file_path": "/a.py"}
FEW = {"tools": CODING_TOOLS[:1]}
SHOWN = {"thinking": {"type": "adaptive"}}


@pytest.fixture(scope="module")
def client(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    model = scripted.with_call_format("qwen3.5", checkpoint, folder, PIECES)
    model = scripted.lengthened(model, folder / "long", CONTEXT)
    with scripted.in_process(model, max_model_len=CONTEXT, block_size=BLOCK) as opened:
        yield opened


@pytest.fixture
def prompt(client, monkeypatch):
    """Returns a function that gives the text of the prompt that the engine gets for a request."""
    submitted, submit = [], EngineClient.submit
    monkeypatch.setattr(
        EngineClient,
        "submit",
        lambda self, asked, **more: submitted.extend(asked) or submit(self, asked, **more),
    )

    def of(body):
        reply = client.post(PATH, json=body | {"max_tokens": 1})
        assert reply.status_code == 200, reply.text
        return client.post("/detokenize", json={"tokens": submitted[-1].token_ids}).json()["prompt"]

    return of


def counted(client, body):
    return client.post("/v1/messages/count_tokens?beta=true", json=body).json()


@pytest.mark.parametrize("display", ["omitted", "summarized"])
def test_a_loop_sends_every_block_back_and_hits_the_cache(client, prompt, display):
    history, seen = [], 0
    thinking = {"type": "adaptive", "display": display}
    for _ in range(3):
        reply = ask(client, coding_request(*history, thinking=thinking, cache_salt=display))
        thought, said, call = reply.content
        assert (thought.thinking, said.text) == (THOUGHT * (display == "summarized"), "I look.")
        assert (call.name, call.input, reply.stop_reason) == ("Read", READ, "tool_use")
        assert thought.signature
        assert reply.usage.cache_read_input_tokens >= seen - BLOCK
        seen = prompt_length(reply)
        history += exchange(blocks_of(reply))
    assert prompt(body := coding_request(*history, thinking=thinking)).count(THOUGHT) == 3
    assert counted(client, body)["input_tokens"] == prompt_length(ask(client, body))


def test_omitted_thinking_is_in_no_delta_and_a_foreign_signature_is_ignored(client, prompt):
    assert "Where" not in client.post(PATH, json=coding_request(stream=True, **FEW)).text
    call = use("Read", READ)
    foreign = [{"type": "thinking", "thinking": "", "signature": x} for x in ("RXE=", "hpu-mm.1.\u00e9", 3)]
    assert prompt(coding_request(*exchange([*foreign, call]))) == prompt(coding_request(*exchange([call])))


def test_the_billing_line_stays_out_of_the_prompt(client, prompt):
    first, second = (ask(client, coding_request(cache_salt="billing")) for _ in range(2))
    assert second.usage.cache_read_input_tokens >= prompt_length(first) - BLOCK
    billing, *system = coding_request()["system"]
    wanted = prompt(coding_request(system=system))
    merged = billing["text"] + "\n" + "".join(block["text"] for block in system)
    for given in ([billing, *system], merged, [text(merged)]):
        assert prompt(coding_request(system=given)) == wanted
    assert prompt(coding_request(system=[billing])) == prompt(coding_request(system=""))
    assert "billing" in prompt(coding_request({"role": "user", "content": [billing]}))


def test_a_system_message_in_mid_chat_keeps_its_place(prompt):
    note = {"role": "system", "content": [text("Mind the tests.", **CACHED)]}
    before, after = prompt(coding_request()), prompt(coding_request(note))
    assert after.startswith(before.partition("<|im_start|>assistant")[0])
    assert "Mind the tests." in after
    passing = note | {"clear_at": "next_user_message"}
    later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "On."}]
    assert prompt(coding_request(passing)) == after
    assert prompt(coding_request(passing, *later)) == prompt(coding_request(*later))
    assert prompt(coding_request({"role": "system", "output_config": {"effort": "low"}})) == before


def test_budget_tokens_end_the_thinking(client):
    reply = ask(client, coding_request(thinking={"type": "enabled", "budget_tokens": 1}, **FEW))
    assert (reply.content[0].thinking, reply.content[1].text) == ("Where is it?", "I look.")


def test_an_answer_that_reaches_the_end_of_the_context(client):
    def request(words, **more):
        return coding_request({"role": "user", "content": "a " * words}, **FEW, **more)

    one, two = (counted(client, request(words))["input_tokens"] for words in (100, 200))
    words = 100 + (CONTEXT - 4 - one) * 100 // (two - one)
    reply = ask(client, request(words))
    room = CONTEXT - prompt_length(reply)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", room)
    for limit in (room - 1, room):
        assert ask(client, request(words, max_tokens=limit)).stop_reason == "max_tokens"
    tokens = counted(client, request(words + 100))["input_tokens"]
    assert tokens == prompt_length(reply) + two - one
    refusal = client.post(PATH, json=request(words + 100, stream=True)).json()["error"]["message"]
    assert refusal.startswith(f"prompt is too long: {tokens} tokens > {CONTEXT} maximum")


def test_a_limit_of_no_tokens_only_fills_the_cache(client):
    reply = ask(client, coding_request(max_tokens=0, cache_salt="warm"))
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert ask(client, coding_request(cache_salt="warm")).usage.input_tokens <= BLOCK


def test_a_hosted_tool_is_left_out_unless_it_is_forced(client, prompt, caplog, monkeypatch):
    monkeypatch.setattr(hosted_tools, "_noted", set())
    monkeypatch.setattr(logging.getLogger("hpu_mm"), "propagate", True)
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8, "allowed_domains": ["a.b"]}
    hosted = [search, {"type": "mcp_toolset", "mcp_server_name": "a"}]
    hosted.append(CODING_TOOLS[1] | {"allowed_callers": ["code_execution_20250825"]})
    servers = [{"type": "url", "name": "a", "url": "https://example.com"}]
    offered = prompt(coding_request(tools=[*hosted, *FEW["tools"]], mcp_servers=servers))
    assert offered == prompt(coding_request(**FEW))
    assert "web_search_20250305" in caplog.text
    for choice in ({"type": "tool", "name": "web_search"}, {"type": "any"}):
        reply = client.post(PATH, json=coding_request(tools=[search], tool_choice=choice))
        assert (reply.status_code, "forces the hosted tool 'web_search'" in reply.text) == (400, True)


def test_a_deferred_tool_is_loaded_by_a_reference(client, prompt):
    read, grep, question = (tool | {"defer_loading": True} for tool in CODING_TOOLS[:3])
    tools = [read, grep | {"defer_loading": False}, question]

    def offered(*messages, tools=tools, **more):
        shown = prompt(coding_request(*messages, tools=tools, **more))
        return [tool["name"] for tool in CODING_TOOLS if tool.get("description", "\0") in shown]

    def change(kind, tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    found = exchange([use("Grep", {"pattern": "r"})], [{"type": "tool_reference", "tool_name": "Read"}])
    assert (offered(), offered(*found)) == (["Grep"], ["Read", "Grep"])
    assert ask(client, coding_request(*found, tools=tools)).content[-1].input == READ
    assert offered(tool_choice={"type": "tool", "name": "Ask"}) == ["Grep", "Ask"]
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert offered(tools=[search, *tools]) == ["Read", "Grep", "Ask"]
    assert offered(
        change("addition", {"type": "tool_reference", "name": "Ask"}),
        change("addition", {"type": "tool_definition", "definition": CODING_TOOLS[3]}),
        change("removal", {"type": "tool_reference", "name": "Grep"}),
    ) == ["Ask", "Fetch"]


def test_old_tool_results_are_cleared(client, prompt):
    calls = [use("Read", {"file_path": f"/file{number}"}) for number in range(4)]
    history = [x for n, call in enumerate(calls) for x in exchange([call], f"result{n} " + "a " * 50)]

    def request(history=history, **edit):
        edit = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}, **edit}
        return coding_request(*history, context_management={"edits": [edit]}, **FEW)

    def kept(word, **edit):
        shown = prompt(request(**edit))
        return [number for number in range(4) if f"{word}{number}" in shown]

    whole = counted(client, coding_request(*history, **FEW))["input_tokens"]
    due = {"trigger": {"type": "input_tokens", "value": whole - 1}}
    for not_due in (
        {"trigger": {"type": "input_tokens", "value": whole}},
        {"trigger": {"type": "tool_uses", "value": 4}},
        due | {"exclude_tools": ["Read"]},
        due | {"clear_at_least": {"type": "input_tokens", "value": whole}},
    ):
        assert kept("result", **not_due) == [0, 1, 2, 3]
    assert kept("result", **due) == kept("result", trigger={"type": "tool_uses", "value": 3}) == [3]
    assert (kept("file", **due), kept("file", **due, clear_tool_inputs=["Read"])) == ([0, 1, 2, 3], [3])
    reply = ask(client, request(**due))
    (edit,) = reply.context_management.applied_edits
    assert (edit.cleared_tool_uses, edit.cleared_input_tokens) == (3, whole - prompt_length(reply))
    assert counted(client, request(**due))["context_management"] == {"original_input_tokens": whole}
    overflowing = [*exchange([use("Read", READ)], "a " * CONTEXT), *history]
    assert ask(client, request(overflowing)).context_management.applied_edits[0].cleared_tool_uses == 4


def test_old_thinking_is_cleared_by_whole_turns(client):
    step = [{"type": "thinking", "thinking": THOUGHT, "signature": ""}, use("Read", READ)]
    history = [*exchange(step), *exchange(step), {"role": "user", "content": "On."}, *exchange(step)]

    def cleared(**edit):
        edits = {"edits": [{"type": "clear_thinking_20251015", **edit}]}
        reply = ask(client, coding_request(*history, context_management=edits, **FEW))
        return [
            edit.cleared_thinking_turns for edit in reply.context_management.applied_edits
        ], prompt_length(reply)

    reports, whole = cleared(keep={"type": "thinking_turns", "value": 2})
    assert (reports, cleared()[0]) == ([], [1])
    reports, shortest = cleared(keep={"type": "thinking_turns", "value": 0})
    assert (reports, shortest < whole) == ([2], True)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"tools": [{"type": "robot_20990101", "name": "a"}]}, "'robot_20990101' is not supported"),
        ({"tools": [{"name": "a"}]}, "needs its input_schema"),
        ({"tools": [{"type": "computer_20250124", "name": "computer"}]}, "needs its display_width_px"),
        ({"tools": [{"type": "bash_20250124", "name": "bash", "input_schema": {}}]}, "has no input_schema"),
        ({"tools": [{"type": "computer_toolset_20260801", "configs": {"fly": {}}}]}, "no member 'fly'"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"thread": {"type": "create"}}, "thread is not supported"),
        (
            {"messages": [{"role": "system", "content": [{"type": "tool_addition", "tool": 3}]}]},
            "lacks its tool",
        ),
    ],
)
def test_refusals(client, more, words):
    reply = client.post(PATH, json=coding_request(**more))
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), reply.text


@pytest.fixture
def slow_stream(client, monkeypatch):
    """Returns a function that streams from an engine that waits for a keep-alive before each step."""
    kept_alive, response_of, step = threading.Event(), app.response_of, EngineCore.step

    def watched(reply, call):
        return response_of(reply._replace(keep_alive=lambda: (reply.keep_alive(), kept_alive.set())[0]), call)

    def slow_step(core):
        kept_alive.clear()
        kept_alive.wait(2)  # The last steps of a request may follow the end of its stream.
        return step(core)

    def stream(path, body):
        with monkeypatch.context() as patch:
            patch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.005)
            patch.setattr(app, "response_of", watched)
            patch.setattr(EngineCore, "step", slow_step)
            found = events(client.post(path, json=body | {"stream": True}))
        kept_alive.set()
        return found

    return stream


def test_messages_keeps_a_silent_stream_alive(client, slow_stream):
    stream = slow_stream(PATH, body := coding_request(**FEW))
    assert [event["type"] for event in stream[:2]] == ["message_start", "ping"]
    said = next(index for index, event in enumerate(stream) if event.get("delta", {}).get("text"))
    called = next(index for index, event in enumerate(stream) if "tool_use" in json.dumps(event))
    silence = stream[said:called]
    assert {"type": "ping"} in silence
    assert any(event.get("delta") == {"type": "text_delta", "text": ""} for event in silence)
    message, whole = accumulated(stream), ask(client, body)
    assert blocks_of(message)[0] == blocks_of(whole)[0]
    assert (message.content[1].text, message.content[2].input) == ("I look.", READ)
    assert stream[0]["message"]["usage"]["input_tokens"] == prompt_length(message) == prompt_length(whole)


FUNCTION = {"name": "Read", "parameters": CODING_TOOLS[0]["input_schema"]}


def test_chat_keeps_a_silent_stream_alive(slow_stream):
    body = {"messages": [{"role": "user", "content": "go"}], "tools": [{"function": FUNCTION}], "n": 2}
    body |= {"temperature": 0, "reasoning_effort": "low", "return_token_ids": True}
    stream = slow_stream("/v1/chat/completions", body)
    assert stream[0]["choices"][0]["token_ids"] == []
    state, ended = ChatCompletionStreamState(), set()
    for chunk in stream:
        state.handle_chunk(typed := ChatCompletionChunk.model_validate(chunk, strict=True))
        (choice,) = typed.choices
        assert choice.index not in ended
        ended |= {choice.index} if choice.finish_reason else set()
    assert sum("prompt_token_ids" in chunk for chunk in stream) == 1
    for choice in state.get_final_completion().choices:
        message = choice.message
        assert (message.role, message.content) == ("assistant", "I look.")
        assert json.loads(message.tool_calls[0].function.arguments) == READ


def test_responses_keeps_a_silent_stream_alive(slow_stream):
    body = {"input": "go", "tools": [{"type": "function", **FUNCTION}], "reasoning": {"effort": "low"}}
    stream = slow_stream("/v1/responses", body | {"temperature": 0})
    assert [event["type"] for event in stream[1:3]] == ["response.in_progress"] * 2
    assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
    state = ResponseStreamState(input_tools=[], text_format=omit)
    added = 0
    for event in stream[:-1]:
        state.handle_event(TypeAdapter(ResponseStreamEvent).validate_python(event))
        added += event["type"] == "response.output_item.added"
        if event["type"] == "response.in_progress":
            assert len(event["response"]["output"]) == added
    assert any(x["type"] == "response.in_progress" and len(x["response"]["output"]) == 2 for x in stream)
    assert json.loads(stream[-1]["response"]["output"][-1]["arguments"]) == READ
