"""Defines the parameters of a pooling request, which gives a vector or a score and generates no token."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, StrictBool

from hpu_mm.errors import RequestError
from hpu_mm.utils.validation import Integer, PositiveInteger, validate_fields


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """These parameters shape one embedding or score. Each that is None takes the checkpoint's own default."""

    # The vector is cut to its first values before it is normalized, as Matryoshka training intends.
    dimensions: PositiveInteger | None = None
    # The activation scales a vector to unit length, or applies the sigmoid to a score.
    use_activation: StrictBool | None = None
    # The prompt is cut to this many tokens. A value of -1 keeps as many as fit in the context.
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None

    def __post_init__(self) -> None:
        validate_fields(self, RequestError)
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1 for as many as fit")
