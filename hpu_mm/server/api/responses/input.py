"""Translates the input items of a Responses request into chat messages."""

from hpu_mm.errors import RequestError
from hpu_mm.server.api.blocks import (
    as_parts,
    required,
)
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.validation import brief


def messages_of(items: str | list[Json], instructions: str | None) -> list[Json]:
    """Translates input items into chat messages, joining an answer's reasoning, text and calls into one."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def answer() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type") or "message"
        if kind == "message":
            parts = list(map(_part_of, as_parts(item.get("content"), "input_text")))
            if (role := required(item, "role")) == "assistant" and not answer()["content"]:
                answer()["content"] = parts
            else:
                messages.append({"role": role, "content": parts})
        elif kind == "function_call":
            function = {"name": required(item, "name"), "arguments": required(item, "arguments")}
            answer().setdefault("tool_calls", []).append(
                {"id": required(item, "call_id"), "function": function}
            )
        elif kind == "function_call_output":
            parts = list(map(_part_of, as_parts(item.get("output"), "input_text")))
            messages.append({"role": "tool", "tool_call_id": required(item, "call_id"), "content": parts})
        elif kind == "reasoning":
            thoughts = as_parts(item.get("content") or item.get("summary") or [], "reasoning_text")
            answer()["reasoning_content"] = "".join(required(part, "text") for part in thoughts)
        else:
            raise RequestError(
                f"an input of type {brief(kind)} is not supported; "
                "send whole messages, function calls and their outputs, as nothing is stored here"
            )
    return messages


def _part_of(part: Json) -> Json:
    """Translates an `input_file` part. The chat parser reads this API's other kinds of part unchanged."""
    if part.get("type") == "input_file":
        others = {key: value for key, value in part.items() if key not in ("file_data", "file_url")}
        return others | {"type": "file", "file": {"file_data": part.get("file_data") or part.get("file_url")}}
    return part
