"""Validates the body of a Messages request, and translates it into the body of a chat completion."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hpu_mm.config import Truncation
from hpu_mm.server.api import hosted_tools
from hpu_mm.server.api.blocks import given_fields, required
from hpu_mm.server.api.bodies import ANY_VALUE, MAX_TOOLS, OFF, Body, Messages, NoopFields, Strings, at_most
from hpu_mm.server.api.messages.context_edits import ContextManagement
from hpu_mm.server.api.messages.input import chat_messages
from hpu_mm.server.api.messages.tools import AnthropicTool, AnthropicToolChoice, Toolbox
from hpu_mm.server.http.replies import Json

_SHARED_FIELDS = (
    "model",
    "temperature",
    "top_p",
    "top_k",
    "min_tokens",
    "cache_salt",
    "priority",
)


class Thinking(Body):
    NOOP_FIELDS: ClassVar[NoopFields] = {"block_binding": ANY_VALUE}  # No thinking block is ever refused.

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)
    # We write no progress updates or titles, so only "summarized" shows the thinking, and it shows all of it.
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class OutputFormat(Body):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(Body):
    """This is the body of a Messages request. `ChatBody` checks the fields that are passed to it."""

    NOOP_FIELDS: ClassVar[NoopFields] = {
        **dict.fromkeys(("metadata", "service_tier", "speed", "cache_control", "inference_geo"), ANY_VALUE),
        **dict.fromkeys(("diagnostics", "billing_policy", "server_timeout_minutes"), ANY_VALUE),
        "fallbacks": ANY_VALUE,  # These models would answer after a refusal, which we never send.
        # Claude Code asks for a review of the answer's calls, and does it itself if the reply has none.
        "safeguards": ANY_VALUE,
        "context_management": OFF,
        "resumption": ({"type": "disabled"},),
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
    context_management: ContextManagement | None = None
    mcp_servers: Annotated[list[Any], at_most(MAX_TOOLS)] = Field([])
    stream: bool = False
    # vLLM adds the following fields to this API.
    min_tokens: int | None = None
    cache_salt: str | None = None
    priority: int | None = None
    chat_template_kwargs: Json = Field({})
    truncation: Truncation | None = None  # This field is our own, with the meaning that it has in a chat.

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, self.tool_choice)

    def conversation(self) -> Json:
        """Returns the chat fields that decide the prompt. The answer continues a last assistant message."""
        messages = chat_messages(self.system, self.messages, self.toolbox)
        hosted_tools.note_left_out(["mcp_servers"] if self.mcp_servers else [])
        thinks = {"enable_thinking": self.thinking.is_on} if self.thinking else {}
        # A system message in mid-chat may change the effort.
        configs = (
            OutputConfig.model_validate(required(x, "output_config", dict))
            for x in self.messages
            if x.get("output_config")
        )
        efforts = [config.effort for config in (self.output_config, *configs) if config.effort]
        last = messages[-1] if messages else {}
        return {
            "model": self.model,
            "messages": messages,
            # A message is continued at the end of its text, which would cut off its calls.
            "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
            "tools": self.toolbox.chat_tools(),
            "reasoning_effort": efforts[-1] if efforts else None,
            "chat_template_kwargs": thinks | self.chat_template_kwargs,
            "truncation": self.truncation,
            # A `max_tokens` of 0 only fills the prefix cache, and the writer drops the one token.
            "max_tokens": 1 if self.max_tokens == 0 else self.max_tokens,
        }

    def as_chat(self) -> Json:
        """Returns the body of the chat completion that gives the same answer."""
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
