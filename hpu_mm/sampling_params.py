"""Defines the parameters that control how a request samples its tokens and when it stops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, StrictBool, StrictStr

from hpu_mm.errors import RequestError
from hpu_mm.utils.validation import (
    Integer,
    NonNegativeInteger,
    Number,
    PositiveInteger,
    brief,
    validate_fields,
)

# These two limits set the shapes of the sampler's tensors.
MAX_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024  # This limit counts logit_bias entries and stop token ids together.

_MAX_SAMPLES = 4096
_MAX_STOPS = 256  # The step loop searches for every stop string after every token.
_MAX_BIAS = 1e9  # A bias this large outweighs any logit, and cannot overflow float32.

# With fail_fast, pydantic stops at a list's first wrong item, and builds no error for each of the others.
_Strings = Annotated[
    list[Annotated[InstanceOf[str], Field(min_length=1, max_length=_MAX_STOPS)]],
    Field(
        max_length=_MAX_STOPS,
        fail_fast=True,
        description=f"a list of up to {_MAX_STOPS} strings of 1 to {_MAX_STOPS} characters",
    ),
]
_StopStrings = Annotated[
    _Strings | StrictStr,
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    Field(description=f"a string of 1 to {_MAX_STOPS} characters, or a list of up to {_MAX_STOPS} of them"),
]
_TokenIds = Annotated[list[NonNegativeInteger], Field(fail_fast=True, description="a list of token ids")]
_NonEmptyTokenIds = Annotated[_TokenIds, Field(min_length=1, description="a list of at least one token id")]
_ScoredTokenIds = Annotated[
    _TokenIds, Field(max_length=MAX_LOGPROBS, description=f"a list of up to {MAX_LOGPROBS} token ids")
]
# JSON keys are strings, so a logit_bias that was read from JSON has its token ids as strings.
_TokenKey = Annotated[
    NonNegativeInteger,
    BeforeValidator(lambda key: int(key) if isinstance(key, str) and key.isdecimal() else key),
]
_Bias = Annotated[Number, AfterValidator(lambda bias: min(max(bias, -_MAX_BIAS), _MAX_BIAS))]
_LogitBias = Annotated[dict[_TokenKey, _Bias], Field(description="a dict from token id to number")]
_Penalty = Annotated[Number, Field(ge=-2, le=2)]
_LogprobCount = Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)]
_Schema = Annotated[
    InstanceOf[dict[str, Any]] | StrictStr, Field(description="a schema, as a dict or as JSON text")
]
_Choices = Annotated[Sequence[StrictStr], Field(min_length=1, description="a list of strings")]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """These parameters constrain an answer to JSON, a regex, a choice or a grammar. Set exactly one."""

    json: _Schema | None = None
    json_object: bool | None = False  # True allows any JSON object.
    regex: StrictStr | None = None
    choice: _Choices | None = None
    grammar: StrictStr | None = None  # The grammar is written in GBNF or Lark.

    def __post_init__(self) -> None:
        given = self.json, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(value is not None for value in given) != 1:
            raise RequestError(
                "a structured output needs exactly one of json, json_object, regex, choice and grammar"
            )
        validate_fields(self, RequestError)


_Structure = Annotated[InstanceOf[StructuredOutputsParams], Field(description="a StructuredOutputsParams")]


@dataclass(kw_only=True)
class SamplingParams:
    """These parameters control how a request samples its tokens, with vLLM's names, defaults and meanings.

    The engine clones them for each request, so the caller may change a field at any time. A wrong value
    raises `RequestError` on construction or, if it was assigned later, when the parameters are next used.
    """

    n: Annotated[Integer, Field(ge=1, le=_MAX_SAMPLES)] = 1
    temperature: Annotated[Number, Field(ge=0, le=1e6)] = 1.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[Integer, Field(ge=-1)] = 0  # Both 0 and -1 turn top-k off.
    min_p: Annotated[Number, Field(ge=0, le=1)] = 0.0
    seed: Integer | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[Number, Field(ge=1e-6, le=1e6)] = 1.0
    logit_bias: _LogitBias | None = None
    max_tokens: PositiveInteger | None = 16
    min_tokens: NonNegativeInteger = 0
    stop: _StopStrings | None = None
    stop_token_ids: _TokenIds | None = None
    ignore_eos: StrictBool = False
    include_stop_str_in_output: StrictBool = False
    logprobs: _LogprobCount | None = None
    prompt_logprobs: _LogprobCount | None = None
    # These tokens take the place of the likeliest ones in an answer's logprobs, and set `logprobs`.
    logprob_token_ids: _ScoredTokenIds | None = None
    detokenize: StrictBool = True
    skip_special_tokens: StrictBool = True
    structured_outputs: _Structure | None = None
    allowed_token_ids: _NonEmptyTokenIds | None = None
    bad_words: _Strings | None = None
    # The prompt is cut to this many tokens. A value of -1 keeps as many as fit in the context.
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    # Truncation removes tokens from this side of the prompt. None means the left.
    truncation_side: Literal["left", "right"] | None = None

    def __post_init__(self) -> None:
        validate_fields(self, RequestError)
        for name in ("stop", "stop_token_ids"):
            setattr(self, name, getattr(self, name) or [])
        if self.logprob_token_ids:
            self.logprobs = len(self.logprob_token_ids)
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1 for as many as fit")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens must be at most max_tokens ({self.max_tokens}), not {brief(self.min_tokens)}"
            )
        if self.stop and not self.detokenize:
            raise RequestError("detokenize must be True when there are stop strings")

    def clone(self) -> "SamplingParams":
        """Returns a validated copy. Validation also copies the lists and `logit_bias`."""
        return replace(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:  # A misspelt parameter would be silently ignored.
            raise AttributeError(
                f"SamplingParams has no {name}; set one of the fields in the class's signature"
            )
        object.__setattr__(self, name, value)
