"""Builds requests in the shapes of OpenAI-style agents, and checks replies against the official types."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import events

EVENT = TypeAdapter(ResponseStreamEvent)
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def function(name, **more):
    return {
        "type": "function",
        "name": name,
        "description": "Does it.",
        "strict": False,
        "parameters": PATH,
    } | more


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


def message(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def codex_request(*items, tools=()):
    """Returns a body with every field of Codex's `ResponsesApiRequest`, and its kinds of tool and message."""
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN" /[a-z]{1,3}/ "END"'}
    return {
        "instructions": "Help with code.",
        "input": [message("developer", "Ask before writing."), message("user", "The folder is /a."), *items],
        "tools": [
            function("run"),
            {"type": "custom", "name": "edit", "description": "Edits files.", "format": grammar},
            namespace("helpers", function("spawn"), function("close")),
            {"type": "web_search", "external_web_access": False, "search_content_types": ["text"]},
            *tools,
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto", "context": "all_turns"},
        "store": False,
        "stream": True,
        "stream_options": {"reasoning_summary_delivery": "sequential_cutoff"},
        "include": ["reasoning.encrypted_content"],
        "service_tier": "priority",
        "prompt_cache_key": "0199-7a",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
    }


def respond(http, body):
    """Returns a response, after checking it whole and streamed against the official client's types.

    The stream must add up to the final response, and that must equal the whole one, apart from ids.
    """
    body = {"temperature": 0, "max_output_tokens": 60} | body
    whole = http.post("/v1/responses", json=body | {"stream": False})
    assert whole.status_code == 200, whole.text
    Response.model_validate(whole.json(), strict=True)
    streamed = events(http.post("/v1/responses", json=body | {"stream": True}))
    for event in streamed:
        EVENT.validate_python(event, strict=True)
    assert [event["sequence_number"] for event in streamed] == list(range(len(streamed)))
    output = streamed[-1]["response"]["output"]
    added, done = (
        [x["item"] for x in streamed if x["type"].endswith(f"item.{y}")] for y in ("added", "done")
    )
    assert done == output
    assert [(x["id"], x["type"]) for x in added] == [(x["id"], x["type"]) for x in output]
    for item in output:
        deltas = [x["delta"] for x in streamed if "delta" in x and x["item_id"] == item["id"]]
        text = item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
        assert "".join(deltas) == (text if isinstance(text, str) else "")
    assert list(map(without_ids, output)) == list(map(without_ids, whole.json()["output"]))
    return whole.json()


def without_ids(item):
    return {key: value for key, value in item.items() if key not in ("id", "call_id")}


def sent_back(response):
    """Returns a response's items as a program sends them back: dumped from the client's models."""
    return json.loads(Response.model_validate(response).model_dump_json(by_alias=True))["output"]


def result_of(call, screenshot=None):
    """Returns the item with which a client answers a call."""
    kind = call["type"]
    if kind == "tool_search_call":
        found = [namespace("late", function("found", defer_loading=True))]
        return {
            "type": "tool_search_output",
            "call_id": call["call_id"],
            "execution": "client",
            "tools": found,
        }
    fields = {
        "shell_call": {
            "output": [{"stdout": "RESULT", "stderr": "", "outcome": {"type": "exit", "exit_code": 3}}]
        },
        "apply_patch_call": {"status": "failed", "output": "RESULT"},
        "computer_call": {
            "output": {"type": "computer_screenshot", "image_url": screenshot, "file_id": None}
        },
    }.get(kind, {"output": "RESULT"})
    return {
        "type": f"{kind}_output",
        "id" if kind == "local_shell_call" else "call_id": call["call_id"],
        **fields,
    }
