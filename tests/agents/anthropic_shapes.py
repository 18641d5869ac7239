"""These fixtures have the shapes of Claude Code's and the computer-use loop's requests, in our own words."""

import uuid

from anthropic.lib.streaming._beta_messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import events
from tests.support.serving import data_url

PATH = "/v1/messages?beta=true"
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
_EVENT_TYPES = TypeAdapter(RawMessageStreamEvent), TypeAdapter(BetaRawMessageStreamEvent)
_SAFE_INTEGER = {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991}
_STRING = {"type": "string"}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def closed(properties, *required):
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


def tool(name, schema, **more):
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
    return {"name": name, "description": f"Does the work of {name}.", "input_schema": schema, **more}


# These schemas have what zod and MCP servers write: flags and keywords as names, records, unions and $ref.
CODING_TOOLS = [
    tool("Read", closed({"file_path": _STRING, "limit": _SAFE_INTEGER}, "file_path")),
    tool(
        "Grep",
        closed(
            {"pattern": _STRING, "-A": {"type": "number"}, "-i": {"type": "boolean", "default": False}}
            | {
                "type": _STRING,
                "description": _STRING,
                "mode": {"type": "string", "enum": ["lines", "count"]},
            },
            "pattern",
        ),
    ),
    tool(
        "Ask",
        closed(
            {
                "questions": {"type": "array", "minItems": 1, "maxItems": 4}
                | {"items": closed({"label": {"type": "string", "minLength": 1}}, "label")},
                "answers": {"type": "object", "propertyNames": _STRING, "additionalProperties": _STRING},
                "metadata": {"type": "object", "propertyNames": _STRING, "additionalProperties": {}},
                "status": {
                    "anyOf": [{"type": "string", "enum": ["open"]}, {"type": "string", "const": "shut"}]
                },
            },
            "questions",
        ),
    ),
    tool("Fetch", closed({"url": {"type": "string", "format": "uri"}}, "url")),
    tool("Leave", {"type": "object", "properties": {}, "additionalProperties": {}}),
    {"name": "mcp__notes__list-all", "input_schema": {"type": "object"}},
    tool(
        "mcp__notes__save",
        {
            "type": "object",
            "$defs": {"Note": closed({"parts": {"type": "array", "items": {"$ref": "#/$defs/Note"}}})},
            "properties": {
                "note": {"$ref": "#/$defs/Note"},
                "tag": {"type": ["string", "null"], "default": None},
                "pair": {"type": "array", "prefixItems": [_STRING, {"type": "integer"}]},
                "rows": {"type": "array"},
                "anything": True,
            },
        },
    ),
]
CODING_CALLS = {
    "Read": {"file_path": "/a b.py", "limit": 20},
    "Grep": {"pattern": "12", "-A": 2, "-i": True, "type": "py", "description": "true"},
    "Ask": {"questions": [{"label": "Why?"}], "answers": {"Why so?": "So."}, "metadata": {"a": [1, None]}},
    "Fetch": {"url": "https://example.com/a?b=1"},
    "Leave": {},
    "mcp__notes__list-all": {},
    "mcp__notes__save": {"note": {"parts": [{}]}, "tag": None, "pair": ["a", 1], "rows": [], "anything": 3},
}
COMPUTER_TOOLS = [
    {"type": "computer_20251124", "name": "computer", "display_width_px": 1024, "display_height_px": 768}
    | {"display_number": 1, "enable_zoom": True},
    {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool", "max_characters": 10_000},
    {"type": "bash_20250124", "name": "bash"},
]


def coding_request(*messages, **more):
    """Returns a request as Claude Code sends it, with a billing line that no other request has."""
    billing = (
        f"x-anthropic-billing-header: cc_version=2.1.0.abc; cc_entrypoint=cli; cch={uuid.uuid4().hex[:5]};"
    )
    return {
        "messages": [{"role": "user", "content": [text("<note>A note.</note>\n"), text("go")]}, *messages],
        "system": [text(billing), text("You write code.\n", **CACHED), text("Be brief.", **CACHED)],
        "tools": [*CODING_TOOLS, {"type": "advisor_20260301", "name": "advisor", "model": "other"}],
        "metadata": {"user_id": '{"session_id": "1"}'},
        "max_tokens": 32_000,
        "temperature": 0,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "safeguards": [{"type": "dangerous_tool_use"}],
        **more,
    }


def screenshot(picture):
    source = {"type": "base64", "media_type": "image/png", "data": data_url(picture).split(",")[1]}
    return {"type": "image", "source": source}


def exchange(blocks, content="done"):
    """Returns an assistant message with these blocks, and the user message with the results of its calls."""
    results = [
        {"type": "tool_result", "tool_use_id": block["id"], "content": content, "is_error": False}
        for block in blocks
        if block["type"] == "tool_use"
    ]
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


def use(name, arguments, **more):
    return {
        "type": "tool_use",
        "id": f"toolu_01{uuid.uuid4().hex[:22]}",
        "name": name,
        "input": arguments,
        **more,
    }


def accumulated(stream):
    """Returns the message that Anthropic's client makes of a stream, whose events must have its types."""
    message, buffers = None, {}
    for event in stream:
        if event != {"type": "ping"}:
            _, typed = (kind.validate_python(event, strict=True) for kind in _EVENT_TYPES)
            message = accumulate_event(
                event=typed, current_snapshot=message, json_bufs=buffers, request_headers={}
            )
    return message


def ask(client, body):
    """Returns the reply to a request, after checking that its stream gives the same content."""
    reply = client.post(PATH, json=body)
    assert reply.status_code == 200, reply.text
    Message.model_validate(reply.json(), strict=True)
    whole = BetaMessage.model_validate(reply.json(), strict=True)
    streamed = accumulated(events(client.post(PATH, json=body | {"stream": True})))
    outcomes = [
        (
            [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content],
            (message.stop_reason, message.context_management, message.usage.output_tokens),
            message.usage.input_tokens + message.usage.cache_read_input_tokens,
        )
        for message in (whole, streamed)
    ]
    assert outcomes[0] == outcomes[1]
    return whole


def blocks_of(message):
    """Returns a reply's blocks as the computer-use loop sends them back, with every null field."""
    return [block.model_dump() for block in message.content]


def prompt_length(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens
