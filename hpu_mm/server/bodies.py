"""What requests may hold. An option that is not listed is refused by name."""

from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from hpu_mm.errors import RequestError
from hpu_mm.sampling_params import SamplingParams, StructuredOutputsParams

MAX_CHOICES = 128
Json = dict[str, Any]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        return (
            {key: value for key, value in given.items() if value is not None}
            if isinstance(given, dict)
            else given
        )


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True  # it always is
    content: Json = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Structure(Body):
    schema_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Structure | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    user: str | None = None  # a label for the caller, which changes no answer

    def params(self, defaults: SamplingParams, **more: Any) -> SamplingParams:
        names = {option.name for option in fields(SamplingParams)} & GenerationBody.model_fields.keys()
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return replace(defaults, **{**given, "structured_outputs": self.structure(), **more})

    def structure(self) -> StructuredOutputsParams | None:
        asked: list[Json] = [
            {name: value}
            for name in ("json", "regex", "choice")
            if (value := getattr(self, f"guided_{name}")) is not None
        ]
        if self.structured_outputs:
            asked.append(self.structured_outputs.model_dump(by_alias=True))
        if (form := self.response_format) and form.type == "json_object":
            asked.append({"json_object": True})
        elif form and form.type == "json_schema":
            if form.json_schema is None:
                raise RequestError(
                    'a response_format of type json_schema needs "json_schema": {"schema": ...}'
                )
            asked.append({"json": form.json_schema.content})
        if len(asked) > 1:
            raise RequestError("give only one of response_format, structured_outputs and the guided options")
        return StructuredOutputsParams(**asked[0]) if asked else None


class CompletionBody(GenerationBody):
    prompt: str | list[StrictInt] | Annotated[list[str | list[StrictInt]], Field(max_length=2048)]
    echo: bool = False
    logprobs: int | None = None
    best_of: Literal[1] = 1


class Function(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(GenerationBody):
    messages: list[Json]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json | None = None
    # Accepted where they ask for nothing.
    metadata: Json | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = []

    def template_options(self) -> Json:
        # A template is a program, so a request may only set its variables.
        if reserved := self.chat_template_kwargs.keys() & _TEMPLATE_ARGUMENTS:
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}; leave it out")
        offered = [tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice != "none"]
        return self.chat_template_kwargs | {
            "tools": offered or None,
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
        }


_TEMPLATE_ARGUMENTS = {"chat_template", "tools", "tokenize", "return_dict", "return_assistant_tokens_mask"}


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int]
