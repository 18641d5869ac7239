"""Validates the body of a Messages request, and translates it into the body of a chat completion."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from hpu_mm.server.api.blocks import (
    given_fields,
)
from hpu_mm.server.api.bodies import (
    ANY_VALUE,
    MAX_TOOLS,
    OFF,
    Body,
    Messages,
    NoopFields,
    Strings,
    at_most,
)
from hpu_mm.server.api.messages.input import messages_of, parts_of
from hpu_mm.server.api.messages.tools import AnthropicTool, AnthropicToolChoice
from hpu_mm.server.http.replies import Json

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
_KEEPS_EVERYTHING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


class Thinking(Body):
    NOOP_FIELDS: ClassVar[NoopFields] = {"display": ("summarized",)}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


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
    # vLLM adds the following fields to this API.
    min_tokens: int | None = None
    cache_salt: str | None = None
    priority: int | None = None
    chat_template_kwargs: Json = Field({})

    def conversation(self) -> Json:
        """Returns the chat fields that decide the prompt. The answer continues a last assistant message."""
        system = self.system if isinstance(self.system, str) else parts_of(self.system or [])
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += (message for given in self.messages for message in messages_of(given))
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
