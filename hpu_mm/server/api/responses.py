"""Serves OpenAI's Responses API without stored state, by translating each request into a chat."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, create_model, model_validator

from hpu_mm.errors import RequestError
from hpu_mm.server.api.blocks import (
    BlockChange,
    BlockStream,
    ContentBlock,
    as_parts,
    given_fields,
    required,
    whole_or_streamed,
)
from hpu_mm.server.api.bodies import (
    ANY_VALUE,
    MAX_TOOLS,
    OFF,
    Body,
    Function,
    GenerationBody,
    Messages,
    NoopFields,
    Table,
    at_most,
)
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.replies import EventStream, Json, Reply
from hpu_mm.utils.validation import brief

_LOGPROBS = "message.output_text.logprobs"
_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_VLLM_FIELDS = (
    *("top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos", "logit_bias", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "structured_outputs"),
    *("skip_special_tokens", "include_stop_str_in_output", "include_reasoning", "cache_salt", "priority"),
    "thinking_token_budget",
    *("chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"),
)


class FunctionTool(Function):
    NOOP_FIELDS: ClassVar[NoopFields] = {"defer_loading": OFF}

    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type", "function") != "function":
            raise ValueError("only tools of type function are supported, as none runs here; leave it out")
        return given


class NamedChoice(Body):
    type: Literal["function"]
    name: str


class TextOptions(Body):
    NOOP_FIELDS: ClassVar[NoopFields] = {"verbosity": ("medium",)}

    format: Json = Field(default={"type": "text"})


class Reasoning(Body):
    # A summary is never needed, because the reply has the whole reasoning.
    NOOP_FIELDS: ClassVar[NoopFields] = dict.fromkeys(("summary", "generate_summary"), ANY_VALUE)

    effort: str | None = None


_VllmFields: Any = create_model("VllmFields", __base__=Body, **dict.fromkeys(_VLLM_FIELDS, (Any, None)))  # type: ignore[call-overload]


class ResponsesBody(_VllmFields):  # type: ignore[misc]
    """This is the body of a Responses request. `ChatBody` checks the fields that are passed to it."""

    NOOP_FIELDS: ClassVar[NoopFields] = {
        **{name: values for name, values in GenerationBody.NOOP_FIELDS.items() if name != "metadata"},
        **dict.fromkeys(("background", "previous_response_id", "conversation", "context_management"), OFF),
        **dict.fromkeys(("stream_options", "max_tool_calls", "client_metadata"), ANY_VALUE),
        "truncation": ("disabled",),
    }

    model: str | None = None
    input: str | Messages
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    include: Annotated[
        list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]], at_most(8)
    ] = Field([])
    tools: Annotated[list[FunctionTool], at_most(MAX_TOOLS)] = Field([])
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    metadata: Table[str] = Field({})
    stream: bool = False

    def as_chat(self) -> Json:
        """Returns the body of the chat completion that gives the same answer."""
        choice: Any = self.tool_choice
        form = dict(self.text.format)
        kind = form.pop("type", None)
        return given_fields(self, "model", "temperature", "top_p", "parallel_tool_calls", *_VLLM_FIELDS) | {
            "messages": _messages_of(self.input, self.instructions),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "response_format": {"type": kind, "json_schema": form or None},
            "reasoning_effort": self.reasoning.effort,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "top_logprobs": self.top_logprobs,
        }


def _messages_of(items: str | list[Json], instructions: str | None) -> list[Json]:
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


async def respond(server: ServerState, body: ResponsesBody, call: Call) -> Reply:
    """Creates a response, as one reply or as a stream of events."""
    writer = _Writer(body, await BlockStream().start(server, body.as_chat, call))
    return await whole_or_streamed(EventStream(writer.events(), writer.failure), body.stream, writer.response)


class _Writer:
    """The writer turns a chat's content blocks into the Responses API's events and final response."""

    def __init__(self, body: ResponsesBody, blocks: BlockStream) -> None:
        self._body = body
        self._blocks = blocks
        self._key = uuid.uuid4().hex
        self._created = int(time.time())
        self._numbers = count()

    async def events(self) -> AsyncIterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._head() | {"status": "in_progress", "output": []})
        async for change in self._blocks:
            for event in self._events_of(change):
                yield event
        response = self.response()
        yield self._event(response["status"], response=response)

    def response(self) -> Json:
        usage = self._blocks.chat.usage
        return self._head() | {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(map(self._item, self._blocks.blocks)),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._blocks.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def failure(self, error: ApiError) -> Json:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event(
            "failed", response=self._head() | {"status": "failed", "output": [], "error": cause}
        )

    @property
    def _status(self) -> str:
        return "incomplete" if self._blocks.finish_reason == "length" else "completed"

    def _head(self) -> Json:
        echoed = {"instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice"}
        return {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": self._created,
            "model": self._blocks.chat.model,
            "error": None,
            "store": False,
            **self._blocks.chat.media_field(),
            **self._body.model_dump(include=echoed | {"parallel_tool_calls", "text", "metadata"}),
        }

    def _id_of(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _item(self, block: ContentBlock, is_whole: bool = True) -> Json:
        is_last = block is self._blocks.blocks[-1] and self._blocks.finish_reason
        status = "in_progress" if not is_whole else self._status if is_last else "completed"
        item: Json = {"id": self._id_of(block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        content = [self._part(block)] if is_whole else []
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: ContentBlock) -> Json:
        part: Json = {"type": _TEXT_EVENTS[block.kind], "text": block.text}
        return part | {"annotations": [], "logprobs": block.logprobs} if block.kind == "text" else part

    def _events_of(self, change: BlockChange) -> Iterator[Json]:
        block = change.block
        name = _TEXT_EVENTS[block.kind]
        has_part = block.kind != "call"
        place = {"item_id": self._id_of(block), "output_index": block.index} | (
            {"content_index": 0} if has_part else {}
        )
        scores = {"logprobs": change.logprobs or block.logprobs} if block.kind == "text" else {}
        if change.what == "opened":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, False))
            if has_part:
                yield self._event("content_part.added", **place, part=self._part(block))
        elif change.what == "grew":
            yield self._event(f"{name}.delta", **place, **scores, delta=change.piece)
        else:
            whole = {"text": block.text} if has_part else {"name": block.name, "arguments": block.text}
            yield self._event(f"{name}.done", **place, **scores, **whole)
            if has_part:
                yield self._event("content_part.done", **place, part=self._part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _event(self, kind: str, /, **content: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **content}
