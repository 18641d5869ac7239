"""Translates the input items of a Responses request into chat messages."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hpu_mm.errors import RequestError
from hpu_mm.inputs.messages import PLACE, Place
from hpu_mm.server.api import hosted_tools
from hpu_mm.server.api.blocks import as_parts, required
from hpu_mm.server.api.responses.schemas import KEY_ORDER
from hpu_mm.server.api.responses.toolbox import Toolbox
from hpu_mm.server.api.responses.tools import HOSTED_TYPES, AnyTool, LoadedTools, Namespace
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.validation import brief

SEND_THE_HISTORY = (
    "nothing is stored here, so send the whole history in input, "
    "with each earlier response's output items, and set store to false"
)
_LOADING_ITEMS = ("tool_search_output", "additional_tools")
_ENCRYPTED_ITEMS = ("compaction", "compaction_summary", "context_compaction")


def loaded_tools(items: Sequence[Json]) -> list[AnyTool]:
    """Returns the tools that a search or the client has added in the course of the chat."""
    loading = (item for item in items if item.get("type") in _LOADING_ITEMS)
    return [tool for item in loading for tool in LoadedTools.model_validate(item).tools]


def without_old_reasoning(items: Sequence[Json]) -> list[Json]:
    """Empties the reasoning from before the user's last message. Each item keeps its index, for errors."""
    last = max((index for index, item in enumerate(items) if item.get("role") == "user"), default=0)
    return [
        item if index > last or item.get("type") != "reasoning" else {"type": "reasoning"}
        for index, item in enumerate(items)
    ]


def messages_of(items: Sequence[Json], instructions: str, toolbox: Toolbox) -> list[Json]:
    """Translates input items into chat messages, joining an answer's reasoning, text and calls into one."""
    system = {"role": "system", "content": instructions, PLACE: Place("instructions")}
    messages: list[Json] = [system] if instructions else []

    def answer(is_before_text: bool = False) -> Json:
        """Returns the answer that an item belongs to. Nothing may come between a call and its result."""
        last = messages[-1] if messages else {}
        has_ended = is_before_text and last.get("content") and "tool_calls" not in last
        if last.get("role") != "assistant" or has_ended:
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    def add(item: Json, place: Place) -> None:
        kind = _type_of(item)
        if kind == "message":
            parts = _parts_of(item.get("content"))
            if (role := required(item, "role")) == "assistant":
                joined = answer(is_before_text=True)
                # The chat parser refuses only an answer's parts, so its place spans the items that have some.
                first = joined[PLACE].partition(" ")[0] if joined["content"] else None
                joined[PLACE] = Place(f"{first} to {place}") if first else place
                joined["content"] += parts
            else:
                messages.append({"role": role, "content": parts})
        elif kind == "agent_message":  # Codex's agents write to each other in this form.
            sender = _parts_of(f"From {required(item, 'author')}:\n")
            messages.append({"role": "user", "content": sender + _parts_of(item.get("content"))})
        elif kind == "reasoning":
            thoughts = as_parts(item.get("content") or item.get("summary") or [], "reasoning_text")
            if text := "".join(required(part, "text") for part in thoughts):
                answer(is_before_text=True).setdefault("reasoning_content", []).append(text)
        elif kind.startswith(HOSTED_TYPES) or item.get("execution") == "server":
            hosted_tools.note_left_out([kind.removesuffix("_call")])
        elif kind in _ARGUMENTS:
            answer().setdefault("tool_calls", []).append(_call_of(item, toolbox))
        elif kind in _RESULTS:
            ids = {"tool_call_id": call_id} if (call_id := item.get("call_id") or item.get("id")) else {}
            messages.append({"role": "tool", **ids, "content": _parts_of(_RESULTS[kind](item))})
        elif kind not in ("additional_tools", "configuration_update"):  # The body applies these.
            raise _refusal(kind)

    for index, item in enumerate(items):
        place = Place(f"input.{index}")
        try:
            add(item, place)
        except RequestError as error:
            raise error.at(place) from None
        if messages:
            messages[-1].setdefault(PLACE, place)
    for message in messages:
        if "reasoning_content" in message:
            message["reasoning_content"] = "".join(message["reasoning_content"])
    return messages


def _type_of(item: Json) -> str:
    if item.get("type"):
        return required(item, "type")
    return "item_reference" if "id" in item and "role" not in item else "message"


def _refusal(kind: str) -> RequestError:
    if kind == "item_reference":
        fix = SEND_THE_HISTORY
    elif kind in _ENCRYPTED_ITEMS:
        fix = "only the server that wrote it can read it, so send the history or a summary as messages"
    else:
        fix = "send messages, reasoning, tool calls and their outputs"
    return RequestError(f"an input of type {brief(kind)} is not supported; {fix}")


def _parts_of(content: Any) -> list[Json]:
    return list(map(_part_of, as_parts(content, "input_text")))


def _part_of(part: Json) -> Json:
    """Translates the kinds of part that the chat parser does not read unchanged."""
    kind = part.get("type")
    if part.get("file_id"):
        raise RequestError("a part has a file_id, and no file is stored here; send the file as a data: URL")
    if kind == "input_file":
        others = {key: value for key, value in part.items() if key not in ("file_data", "file_url")}
        return others | {"type": "file", "file": {"file_data": part.get("file_data") or part.get("file_url")}}
    if kind == "input_audio" and "audio_url" in part:
        return part | {"type": "audio_url"}
    return part | {"type": "input_image"} if kind == "computer_screenshot" else part


def _call_of(item: Json, toolbox: Toolbox) -> Json:
    """Returns a call item as the function call that the model wrote for it."""
    kind = item["type"]
    has_name = kind in ("function_call", "custom_tool_call")
    name = required(item, "name") if has_name else kind.removesuffix("_call")
    namespace = required(item, "namespace", str | None) or None
    if not isinstance(arguments := _ARGUMENTS[kind](item), str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": toolbox.name_of((kind, namespace, name)), "arguments": arguments}
    return {"id": required(item, "call_id"), "function": function}


def _as_written(action: Json) -> Json:
    """Restores the model's order of keys, which clients change, so that the prefix cache covers the call."""
    return {key: action[key] for key in KEY_ORDER if action.get(key) is not None}


def _computer_arguments(item: Json) -> Json:
    if item.get("actions"):
        return {"actions": list(map(_as_written, _objects(item, "actions")))}
    return {"action": _as_written(required(item, "action", dict))}


def _shell_result(item: Json) -> str:
    def lines() -> Iterator[str]:
        for result in _objects(item, "output"):
            outcome = required(result, "outcome", dict)
            yield from filter(None, (required(result, stream) for stream in ("stdout", "stderr")))
            yield (
                "[timed out]"
                if outcome.get("type") == "timeout"
                else f"[exit code {outcome.get('exit_code')}]"
            )

    return "\n".join(lines())


def _search_result(item: Json) -> str:
    found = LoadedTools.model_validate(item).tools
    tools = (member for tool in found for member in (tool.tools if isinstance(tool, Namespace) else [tool]))
    names = ", ".join(getattr(tool, "name", tool.type) for tool in tools)
    return f"These tools can now be called: {names}" if names else "No tool was found."


def _objects(item: Json, key: str) -> list[Json]:
    return as_parts(required(item, key, list), "")


# For each type of call item, a function returns the arguments that the model wrote.
_ARGUMENTS: dict[str, Callable[[Json], Any]] = {
    "function_call": lambda item: required(item, "arguments"),
    "custom_tool_call": lambda item: {"input": required(item, "input")},
    "tool_search_call": lambda item: item.get("arguments") or {},
    "shell_call": lambda item: _as_written(required(item, "action", dict)),
    "local_shell_call": lambda item: _as_written(required(item, "action", dict) | {"type": None}),
    "apply_patch_call": lambda item: {"operation": _as_written(required(item, "operation", dict))},
    "computer_call": _computer_arguments,
}
# For each type of output item, a function returns the result's text or content parts.
_RESULTS: dict[str, Callable[[Json], Any]] = {
    **dict.fromkeys(
        ("function_call_output", "custom_tool_call_output", "local_shell_call_output"),
        lambda item: item.get("output"),
    ),
    "tool_search_output": _search_result,
    "shell_call_output": _shell_result,
    "apply_patch_call_output": lambda item: "\n".join(
        filter(None, (required(item, "status"), required(item, "output", str | None)))
    ),
    "computer_call_output": lambda item: [required(item, "output", dict)],
}
