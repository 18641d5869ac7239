"""Validates the body of a Responses request, and translates it into that of a chat."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, create_model, model_validator

from hpu_mm.config import Truncation
from hpu_mm.server.api import hosted_tools
from hpu_mm.server.api.blocks import given_fields
from hpu_mm.server.api.bodies import (
    ANY_VALUE,
    OFF,
    Body,
    GenerationBody,
    Messages,
    NoopFields,
    Table,
    at_most,
)
from hpu_mm.server.api.responses.input import (
    SEND_THE_HISTORY,
    loaded_tools,
    messages_of,
    without_old_reasoning,
)
from hpu_mm.server.api.responses.toolbox import Toolbox, ToolChoice
from hpu_mm.server.api.responses.tools import Tools
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.replies import Json

_LOGPROBS = "message.output_text.logprobs"
_Includable = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
]
_STORED = {
    **dict.fromkeys(("previous_response_id", "conversation", "store"), SEND_THE_HISTORY),
    "prompt": "no prompt is stored here, so send its text as instructions",
}
# An open model has no setting for verbosity, so the instructions ask for it.
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}
_VLLM_FIELDS = (
    *("top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos", "logit_bias", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "structured_outputs"),
    *("skip_special_tokens", "include_stop_str_in_output", "include_reasoning", "cache_salt", "priority"),
    "thinking_token_budget",
    *("chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"),
)


class TextOptions(Body):
    format: Json = Field(default={"type": "text"})
    verbosity: Literal["low", "medium", "high"] = "medium"


class Reasoning(Body):
    NOOP_FIELDS: ClassVar[NoopFields] = {
        # A summary is never needed, because the reply has the whole reasoning.
        **dict.fromkeys(("summary", "generate_summary"), ANY_VALUE),
        "mode": ("standard",),
    }

    effort: str | None = None
    # Of the reasoning that this field lets through, the chat template decides what the model sees again.
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class ConfigurationUpdate(Body):
    """This input item replaces some of the request's settings."""

    NOOP_FIELDS: ClassVar[NoopFields] = dict.fromkeys(("type", "id"), ANY_VALUE)

    reasoning: Reasoning = Reasoning()
    text: TextOptions | None = None


_VllmFields: Any = create_model("VllmFields", __base__=Body, **dict.fromkeys(_VLLM_FIELDS, (Any, None)))  # type: ignore[call-overload]


class ResponsesBody(_VllmFields):  # type: ignore[misc]
    """This is the body of a Responses request. `ChatBody` checks the fields that are passed to it."""

    NOOP_FIELDS: ClassVar[NoopFields] = {
        **{name: values for name, values in GenerationBody.NOOP_FIELDS.items() if name != "metadata"},
        **dict.fromkeys(("background", *_STORED), OFF),
        **dict.fromkeys(("stream_options", "max_tool_calls"), ANY_VALUE),
        # These fields only tell OpenAI how to route or bill a request.
        **dict.fromkeys(("access_programs", "request_country", "storage_routing"), ANY_VALUE),
        "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
    }

    model: str | None = None
    input: str | Messages
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    # The other values ask for parts of items that no reply here has.
    include: Annotated[list[_Includable], at_most(16)] = Field([])
    tools: Tools = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    metadata: Table[str] = Field({})
    client_metadata: Json | None = None  # Only Codex sends this label.
    context_management: Annotated[list[Json], at_most(8)] = Field([])
    stream: bool = False
    truncation: Truncation | None = None  # None leaves it to the server's setting.

    @model_validator(mode="before")
    @classmethod
    def _refuse_stored_state(cls, given: Any) -> Any:
        """Refuses these fields with their own advice, since leaving them out would lose the chat."""
        for name, fix in _STORED.items():
            if isinstance(given, dict) and given.get(name):
                raise ApiError(400, f"{name} is not supported; {fix}", name)
        return given

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, loaded_tools(self.items), self.tool_choice)

    def as_chat(self) -> Json:
        """Returns the body of the chat completion that gives the same answer."""
        items, effort, form = self.items, self.reasoning.effort, self.text.format
        for item in items:
            if item.get("type") == "configuration_update":
                update = ConfigurationUpdate.model_validate(item)
                effort = update.reasoning.effort or effort
                form = update.text.format if update.text else form
        if self.reasoning.context == "current_turn":
            items = without_old_reasoning(items)
        if self.context_management:  # The client still gets the error for a full context.
            hosted_tools.note_left_out(["compaction"])
        instructions = "\n\n".join(filter(None, (self.instructions, _VERBOSITY.get(self.text.verbosity))))
        schema = {key: value for key, value in form.items() if key != "type"}
        return given_fields(self, "model", "temperature", "top_p", "parallel_tool_calls", *_VLLM_FIELDS) | {
            "messages": messages_of(items, instructions, self.toolbox),
            "max_completion_tokens": self.max_output_tokens,
            "truncation": self.truncation,
            "response_format": {"type": form.get("type"), "json_schema": schema or None},
            "reasoning_effort": effort,
            "logprobs": _LOGPROBS in self.include or bool(self.top_logprobs),
            "top_logprobs": self.top_logprobs,
            **self.toolbox.chat_fields(),
        }
