"""These tests send chats in the shapes of opencode, Cline and Qwen Code."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.agents.openai_shapes import PATH
from tests.support import scripted

BLOCK = 16
READ, WRITE = (
    {"type": "function", "function": {"name": name, "parameters": PATH | {"$schema": "x"}, "strict": False}}
    for name in ("read", "write")
)
FIELDS = {
    "opencode": {"max_tokens": 32_000, "tool_choice": "auto"},
    "cline": {"temperature": 0, "parallel_tool_calls": False},
    "qwen code": {"reasoning": {"effort": "low"}, "chat_template_kwargs": {"enable_thinking": False}},
    "hosted search": {"web_search_options": {}},
    "allowed tools": {
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [READ]}}
    },
}
START = [
    {"role": "system", "content": "Help."},
    {"role": "user", "content": [{"type": "text", "text": "go"}]},
]


@pytest.fixture(scope="module")
def client(checkpoint, tmp_path_factory):
    call = json.dumps({"name": "read", "arguments": {"path": "a"}})
    folder = tmp_path_factory.mktemp("reader") / "model"
    model = scripted.write(checkpoint("qwen3-tiny"), folder, [f"<tool_call>\n{call}\n</tool_call>"])
    with scripted.in_process(model, block_size=BLOCK) as client:
        yield client


@pytest.mark.parametrize("agent", FIELDS)
def test_a_call_validates_and_its_next_turn_hits_the_prefix_cache(client, agent):
    body = {"messages": START, "tools": [READ, WRITE], "temperature": 0, "cache_salt": agent} | FIELDS[agent]
    reply = client.post("/v1/chat/completions", json=body)
    assert reply.status_code == 200, reply.text
    first = ChatCompletion.model_validate(reply.json(), strict=True)
    (call,) = (answer := first.choices[0].message).tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "RESULT"}]}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = client.post(
        "/v1/chat/completions", json=body | {"messages": [*START, answer.model_dump(), result]}
    )
    *chunks, last = (ChatCompletionChunk.model_validate(x, strict=True) for x in scripted.events(reply))
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    assert last.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 2 * BLOCK > 0


def test_allowed_tools_narrow_a_chat(client):
    def choice(mode, *tools):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}

    assert scripted.chat(client, tools=[READ, WRITE], tool_choice=choice("auto", WRITE))[2] == []
    for wrong in (choice("auto", WRITE), choice("auto", 7), choice("often", READ), {"type": "allowed_tools"}):
        reply = client.post(
            "/v1/chat/completions", json={"messages": START, "tools": [READ], "tool_choice": wrong}
        )
        assert (reply.status_code, "tool_choice" in reply.text) == (400, True)


def test_codex_can_decode_the_list_of_models(client):
    assert client.get("/v1/models?client_version=0.167.0").json()["models"] == []
    assert "models" not in client.get("/v1/models").json()
