"""Anthropic's Messages API, as a translation to the chat path."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hpu_mm.errors import RequestError
from hpu_mm.server.blocks import Block, Blocks, Change, given_fields, listed, required, whole_or_streamed
from hpu_mm.server.bodies import (
    ANY_VALUE,
    MAX_TOOLS,
    OFF,
    Body,
    Inert,
    Json,
    Messages,
    Strings,
    TokenizeBody,
    at_most,
)
from hpu_mm.server.replies import NamedEvents, Reply
from hpu_mm.server.service import Call, Service
from hpu_mm.server.tokenization import tokenize
from hpu_mm.utils.validation import brief

_SHARED_FIELDS = (
    "model",
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_tokens",
    "cache_salt",
    "priority",
)
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {  # the type, and the key of the text
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_KEEPS_EVERYTHING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


class AnthropicTool(Body):
    INERT: ClassVar[Inert] = {
        **dict.fromkeys(("cache_control", "eager_input_streaming"), ANY_VALUE),
        **dict.fromkeys(("defer_loading", "input_examples"), OFF),
    }

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def function(self) -> Json:
        return self.model_dump(include={"name", "description", "strict"}) | {"parameters": self.input_schema}


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    INERT: ClassVar[Inert] = {"display": ("summarized",)}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(Body):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(Body):
    """The chat path checks the fields that it shares."""

    INERT: ClassVar[Inert] = {
        **dict.fromkeys(("metadata", "service_tier", "speed", "cache_control", "inference_geo"), ANY_VALUE),
        "context_management": (*OFF, {"edits": []}, _KEEPS_EVERYTHING),
    }

    model: str | None = None
    messages: Messages
    system: str | Messages = ""
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: str | Strings | None = None
    tools: Annotated[list[AnthropicTool], at_most(MAX_TOOLS)] = Field([])
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    stream: bool = False
    # vLLM's.
    min_tokens: int | None = None
    cache_salt: str | None = None
    priority: int | None = None
    chat_template_kwargs: Json = Field({})

    def conversation(self) -> Json:
        """A last message of the assistant's is continued."""
        messages: list[Json] = [{"role": "system", "content": _parts_of(self.system)}] if self.system else []
        messages += (message for given in self.messages for message in _messages_of(given))
        thinks = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return {
            "model": self.model,
            "messages": messages,
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
            "tools": [
                {"function": tool.function()} for tool in self.tools if self.tool_choice.type != "none"
            ],
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": thinks | self.chat_template_kwargs,
        }

    def as_chat(self) -> Json:
        choice = self.tool_choice
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        form = self.output_config.format or self.output_format
        return (
            given_fields(self, *_SHARED_FIELDS)
            | self.conversation()
            | {
                "stop": self.stop_sequences,
                "thinking_token_budget": self.thinking.budget_tokens if self.thinking else None,
                "tool_choice": choices.get(choice.type, choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "structured_outputs": {"json": form.content} if form else None,
            }
        )


def _messages_of(message: Json) -> Iterator[Json]:
    """Each result of a tool is a block of the user's there, and a message of its own here."""
    own: Json = {"role": required(message, "role"), "content": []}
    has_results = False
    for block in listed(message.get("content"), "text"):
        kind = block.get("type")
        if kind == "tool_use":
            function = {"name": required(block, "name"), "arguments": required(block, "input", dict)}
            own.setdefault("tool_calls", []).append({"id": required(block, "id"), "function": function})
        elif kind == "tool_result":
            parts = _parts_of("Error: ") if block.get("is_error") else []
            parts += _parts_of(block.get("content") or [])
            yield {"role": "tool", "tool_call_id": required(block, "tool_use_id"), "content": parts}
            has_results = True
        elif kind == "thinking":
            own["reasoning_content"] = required(block, "thinking")
        elif kind != "redacted_thinking":  # only its maker could read that
            own["content"] += _parts_of([block])
    if own["content"] or "tool_calls" in own or not has_results:
        yield own


def _parts_of(content: Any) -> list[Json]:
    return [part for block in listed(content, "text") for part in (*_heading_of(block), _part_of(block))]


def _heading_of(block: Json) -> Iterator[Json]:
    """The model reads a document's title and context before it."""
    if block.get("type") != "document":
        return
    if block.get("citations") not in (None, {}, {"enabled": False}):
        raise RequestError("citations are not supported; leave them out")
    for key in ("title", "context"):
        if block.get(key):
            yield {"type": "text", "text": f"{required(block, key)}\n"}


def _part_of(block: Json) -> Json:
    """The chat path applies or refuses the keys that are not read here."""
    read = ("type", "text", "source", "title", "context", "citations")
    return {key: value for key, value in block.items() if key not in read} | _content_part(block)


def _content_part(block: Json) -> Json:
    kind = block.get("type")
    if kind == "text":
        return {"type": "text", "text": required(block, "text")}
    if kind not in ("image", "document"):
        raise RequestError(
            f"a block of type {brief(kind)} is not supported; send text, an image or a document"
        )
    source = required(block, "source", dict)
    if source.get("type") == "text" and kind == "document":
        return {"type": "text", "text": required(source, "data")}
    if source.get("type") not in ("base64", "url"):
        raise RequestError(f"the source of an {kind} must be base64 or url, as no file is stored here")
    url = required(source, "url") if source["type"] == "url" else f"data:;base64,{required(source, 'data')}"
    return (
        {"type": "image_url", "image_url": url}
        if kind == "image"
        else {"type": "file", "file": {"file_data": url}}
    )


async def count_tokens(service: Service, body: MessagesBody, call: Call) -> Reply:
    chat = await service.pools.run(service.text_cost(call), lambda: TokenizeBody(**body.conversation()))
    return {"input_tokens": (await tokenize(service, chat, call))["count"]}


async def create(service: Service, body: MessagesBody, call: Call) -> Reply:
    chat = await service.pools.run(service.text_cost(call), body.as_chat)
    writer = _Writer(await Blocks.of_chat(service, chat, call))
    events = NamedEvents(writer.events(), lambda error: error.anthropic_body)
    return await whole_or_streamed(events, body.stream, writer.message)


class _Writer:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._id = f"msg_{uuid.uuid4().hex}"

    async def events(self) -> AsyncIterator[Json]:
        yield {"type": "message_start", "message": self.message()}
        async for change in self._blocks:
            yield _event_of(change)
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._blocks.model,
            "content": list(map(_content_of, self._blocks.blocks)),
            "usage": self._usage(),
            **self._ending(),
            **self._blocks.media,
        }

    def _ending(self) -> Json:
        reason = self._blocks.finish_reason
        if reason == "stop" and isinstance(text := self._blocks.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": text}
        return {"stop_reason": _STOP_REASONS.get(reason or ""), "stop_sequence": None}

    def _usage(self) -> Json:
        """Its input tokens are those that were not cached."""
        usage = self._blocks.usage
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
        }


def _content_of(block: Block) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.name,
            "input": json.loads(block.text or "{}"),
        }
    return {"type": block.kind, block.kind: block.text} | (
        {"signature": ""} if block.kind == "thinking" else {}
    )


def _event_of(change: Change) -> Json:
    block = change.block
    if change.what == "opened":
        return {"type": "content_block_start", "index": block.index, "content_block": _content_of(block)}
    if change.what == "closed":
        return {"type": "content_block_stop", "index": block.index}
    kind, key = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: change.piece}}
