"""These pydantic models validate the request bodies that several APIs share.

A field that is not listed, or that asks for a feature which we lack, is refused by name.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from hpu_mm.config import Truncation
from hpu_mm.errors import RequestError
from hpu_mm.inputs.messages import MAX_MESSAGES
from hpu_mm.sampling_params import MAX_LOGPROBS, SamplingParams, StructuredOutputsParams
from hpu_mm.server.api.chat_fields import in_plain_fields
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.validation import options_of, plain_type

MAX_CHOICES = 128
MAX_TOOLS = 1024
_MAX_STRINGS = 16_384
_MAX_KEYS = 4096
MAX_TOKEN_IDS = 2**18

T = TypeVar("T")


def at_most(count: int) -> Any:
    """Returns a pydantic field that limits a list to `count` items, and reports only the first wrong one."""
    return Field(max_length=count, fail_fast=True)


def _few_keys(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > _MAX_KEYS:
        raise ValueError(f"an object has over {_MAX_KEYS:,} keys; send fewer")
    return given


Table = Annotated[dict[str, T], BeforeValidator(_few_keys)]
Strings = Annotated[list[str], at_most(_MAX_STRINGS)]
Messages = Annotated[list[Table[Any]], at_most(MAX_MESSAGES)]


# A body's `NOOP_FIELDS` maps options of OpenAI or vLLM that we lack to the values that change no answer.
NoopFields = Mapping[str, tuple[Any, ...] | None]
ANY_VALUE = None
OFF: tuple[Any, ...] = (False, [], {}, "")


def _describe_noop_fields(schema: Json, body: type["Body"]) -> None:
    for name, values in body.NOOP_FIELDS.items():
        allowed = {} if values is ANY_VALUE else {"enum": [None, *values]}
        schema["properties"].setdefault(name, {"description": "Has no effect", **allowed})


class Body(BaseModel):
    """This base model of all request bodies drops null or no-op fields and refuses unknown ones."""

    model_config = ConfigDict(
        extra="forbid", protected_namespaces=(), json_schema_extra=_describe_noop_fields
    )
    NOOP_FIELDS: ClassVar[NoopFields] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_noop_fields(cls, given: Any) -> Any:
        def is_noop(key: str, value: Any) -> bool:
            values = cls.NOOP_FIELDS.get(key, ())
            return value is None or values is ANY_VALUE or value in values

        if not isinstance(given, dict):
            return given
        return {key: value for key, value in _few_keys(given).items() if not is_noop(key, value)}


class StreamOptions(Body):
    NOOP_FIELDS: ClassVar[NoopFields] = {"include_obfuscation": ANY_VALUE}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True  # The schema is enforced whatever this says.
    content: Json = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Structure(Body):
    """This class is vLLM's `structured_outputs` field."""

    NOOP_FIELDS: ClassVar[NoopFields] = {
        **dict.fromkeys(("disable_any_whitespace", "disable_fallback"), ANY_VALUE),
        "disable_additional_properties": OFF,
    }

    schema_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None


# Each scalar field of `SamplingParams` is also a field of the body. `SamplingParams` checks the ranges.
_SCALARS: dict[str, Any] = {
    name: (kind | None, None)
    for name, option in options_of(SamplingParams).items()
    if (kind := plain_type(option.type)) in (int, float, bool)
    and name not in ("logprobs", "prompt_logprobs", "detokenize")
}
SamplingBody: Any = create_model("SamplingBody", __base__=Body, **_SCALARS)


class GenerationBody(SamplingBody):  # type: ignore[misc]
    """This class has the fields that chat completions and text completions have in common."""

    NOOP_FIELDS: ClassVar[NoopFields] = {
        # These fields are only labels, or hints for caching and speed.
        **dict.fromkeys(("user", "metadata", "safety_identifier", "request_id", "session_id"), ANY_VALUE),
        **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"), ANY_VALUE),
        **dict.fromkeys(("service_tier", "stream_interval", "guided_decoding_backend"), ANY_VALUE),
        "mm_payload": ANY_VALUE,  # This field only tunes a feature that another field would have to turn on.
        "spaces_between_special_tokens": ANY_VALUE,  # vLLM reads it only for slow tokenizers.
        **dict.fromkeys(("watermarking", "store"), OFF),
        **dict.fromkeys(("logits_processors", "vllm_xargs", "return_token_offsets"), OFF),
        **dict.fromkeys(("return_prompt_text", "return_mm_kwargs", "return_weight_versions"), OFF),
        **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "routed_experts_prompt_start"), OFF),
        **dict.fromkeys(("guided_regex", "guided_grammar", "stop"), ("",)),
        **dict.fromkeys(("guided_choice", "logprob_token_ids"), ([],)),
        "structured_outputs": ({},),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logit_bias: Table[float] | None = None
    stop: str | Strings | None = None
    stop_token_ids: Annotated[list[int], at_most(_MAX_KEYS)] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Structure | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None
    best_of: int | None = None
    use_beam_search: bool = False  # The search has `n` beams, and only it reads the next two fields.
    length_penalty: float = Field(1.0, ge=-32, le=32)  # A beam's length to this power must not overflow.
    early_stopping: bool = False
    allowed_token_ids: Annotated[list[int], at_most(MAX_TOKEN_IDS)] | None = None
    bad_words: Strings | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: Annotated[list[int], at_most(MAX_LOGPROBS)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # None leaves it to the server's setting.
    cache_salt: str | None = None
    priority: int = 0

    @model_validator(mode="after")
    def _refuse_best_of(self) -> "GenerationBody":
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of above n is not supported; leave it out")
        return self

    @property
    def is_structured(self) -> bool:
        guides = self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar
        has_format = self.response_format is not None and self.response_format.type != "text"
        return has_format or any(option is not None for option in (self.structured_outputs, *guides))

    def params(self, defaults: SamplingParams, **more: Any) -> SamplingParams:
        """Returns the model's default sampling parameters, overridden by the body's and then by `more`."""
        names = {option.name for option in fields(SamplingParams)} & GenerationBody.model_fields.keys()
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        given |= {"structured_outputs": self.structure(), **more}
        if given.get("max_tokens") == -1:  # This is llama.cpp's way to set no limit.
            given["max_tokens"] = None
        if self.top_p == 0:  # Only the likeliest token is left, which is greedy decoding.
            given |= {"top_p": 1.0, "temperature": 0.0}
        if isinstance(self.stop, list):
            given["stop"] = list(filter(None, self.stop))
        return replace(defaults, **given)

    def structure(self) -> StructuredOutputsParams | None:
        """Returns the structured output that the body asks for, or None if it asks for none.

        A client asks through `response_format`, `structured_outputs` or a `guided_*` field. Two are refused.
        """
        asked: list[Json] = [
            {name: value}
            for name in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{name}")) is not None
        ]
        if self.structured_outputs:
            given = dict(self.structured_outputs)
            asked.append({"json": given.pop("schema_"), **given})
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


class Function(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Body):
    NOOP_FIELDS: ClassVar[NoopFields] = {"cache_control": ANY_VALUE}

    type: Literal["function"] = "function"
    function: Function

    def plain(self) -> Json:
        return {
            "type": self.type,
            "function": {key: value for key, value in self.function if value is not None},
        }


class Prediction(Body):
    """OpenAI's predicted output is only a hint for speed, so we accept and ignore it."""

    type: Literal["content"]
    content: Any


class PromptOptions(Body):
    """This class has the fields that pass options to the chat template and to media preprocessing."""

    chat_template_kwargs: Table[Any] = Field(default={})
    mm_processor_kwargs: Table[Any] | None = None
    media_io_kwargs: Table[Any] | None = None

    def template_options(self) -> Json:
        """Returns the chat template's variables. A template is a program, so a request may not bring one."""
        if reserved := self.chat_template_kwargs.keys() & _TEMPLATE_ARGUMENTS:
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}; leave it out")
        return self.chat_template_kwargs


class Conversation(PromptOptions):
    """This class has the fields that decide how a chat becomes a prompt."""

    messages: Messages | None = None
    add_special_tokens: bool | None = None  # By default they are added to a prompt, and not to messages.
    tools: Annotated[list[Tool], at_most(MAX_TOOLS)] = Field([])
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    truncation: Truncation | None = None  # None leaves it to the server's setting.

    @property
    def offered_tools(self) -> list[Tool]:
        return self.tools

    def template_options(self) -> Json:
        effort = self.reasoning_effort
        return {
            **({"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}),
            **super().template_options(),
            "tools": [tool.plain() for tool in self.offered_tools] or None,
            "add_generation_prompt": self.add_generation_prompt and not self.continue_final_message,
            "continue_final_message": self.continue_final_message,
        }


_TEMPLATE_ARGUMENTS = {"chat_template", "tools", "tokenize", "return_dict", "return_assistant_tokens_mask"}


class ChatBody(GenerationBody, Conversation):
    """This class validates the body of a chat completion. Responses and Messages are translated into it."""

    NOOP_FIELDS: ClassVar[NoopFields] = {
        **GenerationBody.NOOP_FIELDS,
        **dict.fromkeys(("documents", "functions"), OFF),
        "function_call": ("none", "auto"),
        "verbosity": ("medium",),
    }

    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    thinking_token_budget: int | None = Field(None, ge=0)
    add_special_tokens: bool = False
    echo: bool = False  # True repeats the last message, which the answer continues.
    prediction: Prediction | None = None
    modalities: Annotated[list[Literal["text"]], at_most(8)] = Field([])

    @model_validator(mode="before")
    @classmethod
    def _in_plain_fields(cls, given: Any) -> Any:
        return in_plain_fields(given) if isinstance(given, dict) else given

    @property
    def is_structured(self) -> bool:
        return super().is_structured or self.tool_choice not in ("none", "auto")

    @property
    def may_call_or_answer(self) -> bool:
        """Tells whether the model chooses between a tool call and an answer in the requested JSON format."""
        structure = self.structure() if self.tools and self.tool_choice == "auto" else None
        return structure is not None and (structure.json is not None or bool(structure.json_object))

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def callable_tools(self) -> list[Tool]:
        """Returns the tools whose calls are parsed out of the answer.

        With `tool_choice` "auto", the list is empty if a choice, a regex or a grammar constrains the answer.
        """
        is_text = self.tool_choice == "auto" and super().is_structured and not self.may_call_or_answer
        return [] if is_text else self.offered_tools
