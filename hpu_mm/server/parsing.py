"""Reads a request's body, off the event loop. Its values are counted before any is made."""

import json
import sys
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter
from starlette.requests import Request

from hpu_mm.multimodal.pools import JobCost, WorkerPools
from hpu_mm.server.admission import Ticket
from hpu_mm.server.errors import NOT_JSON, ApiError
from hpu_mm.utils.validation import brief

Model = TypeVar("Model", bound=BaseModel)

MAX_VALUES = 2**20
_MAX_KEYS = 2**18
_BYTES_PER_VALUE = 100  # as a Python object
_MAX_DIGITS = 100  # reading an integer takes quadratic time
_COUNTED_AT_ONCE = 2**16
_MAX_FORM_FIELDS = 64


class JsonText:
    """Commas, colons and opening brackets bound the number of values, and can be counted as they come."""

    def __init__(self) -> None:
        self.content = bytearray()
        self.values = 0
        self._keys = 0  # with the lists and objects, which cost more than other values

    @property
    def _is_too_large(self) -> bool:
        return self.values > MAX_VALUES or self._keys > _MAX_KEYS

    def add(self, chunk: bytes) -> bool:
        """False once there are too many."""
        for start in range(0, len(chunk), _COUNTED_AT_ONCE):
            part = chunk[start : start + _COUNTED_AT_ONCE]
            self.content += part
            self._keys += (keys := len(part) - len(part.translate(None, b":[{")))
            self.values += keys + part.count(b",")
            if self._is_too_large:
                return False
        return True

    def parse(self, ticket: Ticket | None = None) -> Any:
        """Frees the text. The ticket was charged for that, and now pays for the values."""
        if self._is_too_large:
            raise self._too_many()
        size = len(self.content)
        text = self.content.decode(json.detect_encoding(self.content), "surrogatepass")
        self.content.clear()
        if ticket:
            # One wide character widens its whole string.
            widened = 4 * len(text) if "\\ud" in text or "\\uD" in text else sys.getsizeof(text)
            ticket.charge(max(0, widened - size) + _BYTES_PER_VALUE * self.values)
        return json.loads(text, parse_int=_integer)

    def _too_many(self) -> ApiError:
        name = None
        with suppress(ValueError, TypeError, StopIteration):
            head: Any = TypeAdapter(Any).validate_json(self.content, experimental_allow_partial=True)
            name = next(reversed(head))
        name = brief(name).strip("'") if isinstance(name, str) else None
        where = f", up to {name}" if name else ""
        what = (
            f"{MAX_VALUES:,} values" if self.values > MAX_VALUES else f"{_MAX_KEYS:,} keys, lists and objects"
        )
        return ApiError(400, f"the body has over {what}{where}; send fewer", name)


def _integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ApiError(400, f"a number has over {_MAX_DIGITS} digits; shorten it")
    return int(digits)


async def read_json(request: Request, model: type[Model], pools: WorkerPools) -> tuple[Model, int]:
    """The body, and its size."""
    text = JsonText()
    async for chunk in request.stream():
        if not text.add(chunk):
            break
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    # A browser sends the other types to any site, without asking it first.
    if not (kind == "application/json" or (kind.startswith("application/") and kind.endswith("+json"))):
        raise ApiError(400, NOT_JSON)
    size = len(text.content)

    def validate() -> Model:
        try:
            given = text.parse(request.scope["ticket"])
        except (ValueError, RecursionError):
            raise ApiError(400, NOT_JSON) from None
        return model.model_validate(given)

    return await pools.run(JobCost(size + 10 * text.values, is_text=True), validate), size


async def read_form(request: Request, model: type[Model]) -> Model:
    """Its file is spooled to disk, until the request ends."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "the body must be a form with a file, sent as multipart/form-data")
    try:
        form = await request.form(max_files=1, max_fields=_MAX_FORM_FIELDS)
    except (ValueError, LookupError) as error:
        raise ApiError(400, f"the form is malformed ({str(error)[:200]}); send it again") from None
    given: dict[str, Any] = {}
    for name, value in form.multi_items():
        if not isinstance(value, str):
            request.scope["ticket"].callback(value.file.close)
        if name.endswith("[]"):
            given.setdefault(name, []).append(value)
        elif value != "":
            given[name] = value
    return model.model_validate(given)
