"""Validates the body of a Responses request, and translates it into that of a chat."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, create_model, model_validator

from hpu_mm.server.api.blocks import (
    given_fields,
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
from hpu_mm.server.api.responses.input import messages_of
from hpu_mm.server.http.replies import Json

_LOGPROBS = "message.output_text.logprobs"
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
            "messages": messages_of(self.input, self.instructions),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "response_format": {"type": kind, "json_schema": form or None},
            "reasoning_effort": self.reasoning.effort,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "top_logprobs": self.top_logprobs,
        }
