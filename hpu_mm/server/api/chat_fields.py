"""Rewrites the fields that some agents add to a chat request into those that `ChatBody` has."""

from typing import Any

from hpu_mm.server.api import hosted_tools
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.validation import brief


def in_plain_fields(given: Json) -> Json:
    """Returns a copy of the body without those fields. A malformed one stays, for `ChatBody` to refuse."""
    body = dict(given)
    if body.pop("web_search_options", None) is not None:
        hosted_tools.note_left_out(["web_search"])
    # Qwen Code sends the effort in the form of the Responses API.
    if isinstance(reasoning := body.get("reasoning"), dict) and reasoning.keys() <= {"effort"}:
        body["reasoning_effort"] = body.get("reasoning_effort") or reasoning.get("effort")
        del body["reasoning"]
    if _at(body, "tool_choice", "type") == "allowed_tools":
        body |= _allowed(body.get("tools") or [], _at(body, "tool_choice", "allowed_tools"))
    return body


def _allowed(tools: Any, choice: Any) -> Json:
    """Returns the `tools` that a choice of type allowed_tools lists, and its mode as the `tool_choice`."""
    if not (isinstance(allowed := _at(choice, "tools"), list) and isinstance(tools, list)):
        raise ValueError('a tool_choice of type allowed_tools needs "allowed_tools": {"tools": [...]}')
    names = set(map(_name_of, allowed))
    if missing := names - set(map(_name_of, tools)):
        raise ValueError(f"tool_choice allows {brief(min(missing))}, which is not in tools; add it there")
    kept = [tool for tool in tools if _name_of(tool) in names]
    return {"tools": kept, "tool_choice": choice.get("mode", "auto")}


def _name_of(tool: Any) -> str:
    return name if isinstance(name := _at(tool, "function", "name"), str) else ""


def _at(value: Any, *keys: str) -> Any:
    """Returns the value under a path of keys in unvalidated JSON, or None if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
