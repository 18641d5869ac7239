"""Validates the tools of a Messages request, and translates them into a chat's functions."""

from typing import ClassVar, Literal

from hpu_mm.server.api.bodies import (
    ANY_VALUE,
    OFF,
    Body,
    NoopFields,
)
from hpu_mm.server.http.replies import Json


class AnthropicTool(Body):
    NOOP_FIELDS: ClassVar[NoopFields] = {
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
