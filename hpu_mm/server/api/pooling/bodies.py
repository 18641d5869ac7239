"""Defines the fields and the kinds of input that the routes for embedding and scoring share."""

from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from hpu_mm.errors import RequestError
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.server.api.bodies import ANY_VALUE, NoopFields, PromptOptions
from hpu_mm.server.http.replies import Json

MAX_INPUTS = 2048  # This is also OpenAI's limit.

Item = str | Json  # An item is a text, or `{"content": [parts]}` with the parts of a chat's message.


class PoolingBody(PromptOptions):
    """This class has the fields that every route of a pooling model takes."""

    NOOP_FIELDS: ClassVar[NoopFields] = dict.fromkeys(("user", "request_id"), ANY_VALUE)

    model: str | None = None
    instruction: str | None = None
    # Older releases of vLLM call this field `normalize` for a vector, and `activation` for a score.
    use_activation: bool | None = Field(
        default=None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: str | None = None
    priority: int = 0

    def params(self, dimensions: int | None = None) -> PoolingParams:
        return PoolingParams(
            dimensions=dimensions,
            use_activation=self.use_activation,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
        )


def listed(given: Any, field: str) -> list[Any]:
    """Returns a field's one value or its list of values as a list, and refuses too few or too many."""
    values = given if isinstance(given, list) else [given]
    if not values:
        raise RequestError(f"{field} is an empty list; give at least one")
    if len(values) > MAX_INPUTS:
        raise RequestError(
            f"{field} has {len(values):,} entries, and the limit is {MAX_INPUTS:,}; send several requests"
        )
    return values


def as_item(given: Any) -> Item:
    """Returns a text or a list of parts as it is, and translates the objects of Cohere's and Jina's APIs."""
    if isinstance(given, str):
        return given
    if isinstance(given, dict) and given.keys() == {"content"} and isinstance(given["content"], str | list):
        return given["content"] if isinstance(given["content"], str) else given
    fields = {key: value for key, value in given.items() if value is not None} if type(given) is dict else {}
    if not (fields and fields.keys() <= {"text", "image"} and all(type(x) is str for x in fields.values())):
        raise RequestError(
            'an input must be a string, {"content": [parts]}, {"text": TEXT} or {"image": URL}'
        )
    if "image" not in fields:
        return str(fields["text"])
    text = [{"type": "text", "text": fields["text"]}] if "text" in fields else []
    return {"content": [_image_part(fields["image"]), *text]}


def _image_part(image: str) -> Json:
    # Jina's clients also send bare base64, which has neither a URL's colon nor a file name's dot.
    is_url = ":" in image or "." in image
    return {"type": "image_url", "image_url": {"url": image if is_url else f"data:;base64,{image}"}}
