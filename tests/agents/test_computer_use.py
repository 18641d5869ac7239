"""These tests serve the tools that Anthropic defines, and agents' tool schemas in each family's format."""

import json
import typing

import jsonschema
import pytest
from anthropic.types import beta
from pydantic import TypeAdapter

from hpu_mm.chat.tool_calls import CallReader
from hpu_mm.chat.tool_formats import BARE_JSON, DELIMITED, TAGGED_JSON, TAGGED_PARAMETERS, ToolCall
from hpu_mm.server.api.messages.client_tools import TOOLSETS
from hpu_mm.server.api.messages.tools import AnthropicTool
from tests.agents.anthropic_shapes import (
    CACHED,
    CODING_CALLS,
    CODING_TOOLS,
    COMPUTER_TOOLS,
    PATH,
    ask,
    blocks_of,
    coding_request,
    exchange,
    prompt_length,
    screenshot,
    text,
    use,
)
from tests.support import chats, scripted
from tests.support.marks import cases

BLOCK = 16
CLICK = {"coordinate": [10, 20]}
TOOLSET = {"type": "computer_toolset_20260801"}
TASK = {"role": "user", "content": [text("go", **CACHED)]}


def schemas_of(tool):
    functions = (function.definition for function in AnthropicTool.model_validate(tool).functions())
    return {function["name"]: function["parameters"] for function in functions}


def test_every_tool_type_of_anthropics_client_is_served_or_hosted():
    def literal(kind, key):
        hint = typing.get_type_hints(kind).get(key)
        return next((x for x in typing.get_args(hint) if isinstance(x, str)), None)

    served = set()
    for kind in typing.get_args(beta.BetaToolUnionParam):
        # The wait tool belongs to results that are still running, which this server does not take.
        if (name := literal(kind, "type")) not in (None, "wait_20261101"):
            size = {"display_width_px": 8, "display_height_px": 6} if name.startswith("computer_2") else {}
            tool = AnthropicTool.model_validate({"type": name, "name": literal(kind, "name"), **size})
            for function in () if tool.is_hosted else tool.functions():
                jsonschema.Draft202012Validator.check_schema(function.definition["parameters"])
                served.add(name.partition("_")[0])
    assert served == {"bash", "text", "memory", "computer", "browser"}


@pytest.mark.parametrize("toolset", ["computer", "browser"])
def test_a_toolsets_members_take_the_arguments_that_anthropics_client_reads(toolset):
    members = TOOLSETS[f"{toolset}_toolset_20260801"]
    assert members.keys() == set(typing.get_args(getattr(beta, f"Beta{toolset.title()}MemberName")))
    for name, member in members.items():
        theirs = getattr(
            beta, f"Beta{toolset.title()}{name.title().replace('_', '')}Input"
        ).model_json_schema()
        assert member.schema["properties"].keys() <= theirs["properties"].keys()
        assert set(member.required) == set(theirs.get("required", ()))


def test_a_tools_version_and_settings_decide_its_schema():
    def choices(tool, key):
        (schema,) = schemas_of(tool).values()
        return set(schema["properties"][key]["enum"])

    newest = COMPUTER_TOOLS[0]
    plain = newest | {"enable_zoom": False}
    assert choices(newest, "action") - choices(plain, "action") == {"zoom"}
    added = choices(plain, "action") - choices(plain | {"type": "computer_20241022"}, "action")
    assert added == {"scroll", "wait", "hold_key", "triple_click", "left_mouse_down", "left_mouse_up"}
    older = {"type": "text_editor_20250124", "name": "str_replace_editor"}
    assert choices(older, "command") - choices(COMPUTER_TOOLS[1], "command") == {"undo_edit"}
    memory = schemas_of({"type": "memory_20250818", "name": "memory"})["memory"]["properties"]
    commands = TypeAdapter(beta.BetaMemoryTool20250818Command).json_schema()["$defs"].values()
    assert memory.keys() == {key for command in commands for key in command["properties"]}
    browser = {"type": "browser_toolset_20260801"}
    chosen = browser | {"configs": {"javascript_exec": {"enabled": True}, "zoom": {"enabled": False}}}
    assert schemas_of(chosen).keys() ^ schemas_of(browser).keys() == {
        "browser_javascript_exec",
        "browser_zoom",
    }


@pytest.mark.lengthy
def test_a_toolsets_call_names_its_toolset_and_is_taken_back(checkpoint, tmp_path):
    call = json.dumps({"name": "computer_left_click", "arguments": CLICK})
    model = scripted.write(
        checkpoint("qwen3-tiny"), tmp_path / "model", ["<tool_call>", call, "</tool_call>"]
    )
    model = scripted.lengthened(model, tmp_path / "long", 8192)
    body = {"messages": [TASK], "tools": [TOOLSET], "max_tokens": 4096, "temperature": 0}
    with scripted.in_process(model, max_model_len=8192, block_size=BLOCK) as client:
        first = ask(client, body)
        assert (first.content[0].name, first.content[0].toolset_name) == ("left_click", "computer")
        assert first.content[0].input == CLICK
        state = {"type": "browser_state", "tabs": [{"tab_id": "1", "title": "A", "url": "b", "active": True}]}
        second = ask(client, body | {"messages": [TASK, *exchange(blocks_of(first), [state])]})
        assert second.usage.cache_read_input_tokens >= prompt_length(first) - BLOCK


@pytest.mark.parametrize("form", [BARE_JSON, TAGGED_JSON, TAGGED_PARAMETERS, DELIMITED])
def test_calls_to_agents_tools_are_read_back_in_each_format(form):
    schemas = {name: x for tool in [*CODING_TOOLS, *COMPUTER_TOOLS] for name, x in schemas_of(tool).items()}
    calls = CODING_CALLS | {"computer": {"action": "left_click", **CLICK}, "bash": {"restart": True}}
    for name, arguments in calls.items():
        jsonschema.validate(arguments, schemas[name])
        reader = CallReader(schemas)
        assert reader.feed(form.write(call := ToolCall(name, arguments))) == ""
        assert reader.finish() == ("", [call])


FAMILIES = ["mllama", "qwen3.5", "gemma4", "mistral", "qwen2.5-vl", "gemma3", "qwen3-vl", "phi3v", "idefics3"]


@pytest.mark.parametrize("family", cases(FAMILIES, usual=lambda x: x in FAMILIES[:4], quick=lambda x: False))
def test_each_family_takes_agents_tools_and_screenshots(checkpoint, tmp_path, family):
    options = {"mm_processor_kwargs": {"num_crops": 1}} if family == "phi3v" else {}
    tools = [*CODING_TOOLS, *COMPUTER_TOOLS]
    seen = [text("done"), *[screenshot(chats.picture(0))] * (family != "mistral")]
    looked = exchange([text("I look."), use("computer", {"action": "screenshot"})], seen)
    called = exchange([use(name, arguments) for name, arguments in CODING_CALLS.items()])
    model = scripted.lengthened(checkpoint(f"{family}-tiny"), tmp_path / "long", 8192)
    with scripted.in_process(model, max_model_len=8192, **options) as client:

        def usage(*history, **more):
            reply = client.post(
                PATH, json=coding_request(*history, **{"tools": tools, "max_tokens": 2} | more)
            )
            assert reply.status_code == 200, reply.text
            return reply.json()["usage"]

        first = usage(*looked)
        assert usage(*looked, *called)["cache_read_input_tokens"] > 0.9 * first["input_tokens"]
        usage(*looked, *called, {"role": "system", "content": [text("Mind the tests.", **CACHED)]})
        usage(*looked, tool_choice={"type": "any"})
        usage(*looked, tools=[tool | {"strict": True} for tool in tools])


@pytest.mark.lengthy
def test_clearing_old_results_makes_room_for_screenshots(shared_server):
    history = [TASK]
    for seed in range(6):
        history += exchange([use("bash", {})], [screenshot(chats.picture(seed))])
    body = {"messages": history, "tools": COMPUTER_TOOLS[2:], "max_tokens": 2, "temperature": 0}
    client = shared_server("mllama-tiny").http
    assert "truncation" in client.post(PATH, json=body).json()["error"]["message"]
    counted = client.post("/v1/messages/count_tokens", json=body | {"truncation": "auto"}).json()
    assert counted["dropped_media"] == ask(client, body | {"truncation": "auto"}).dropped_media
    edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 3}}
    reply = ask(client, body | {"context_management": {"edits": [edit]}})
    assert reply.context_management.applied_edits[0].cleared_tool_uses == 3
