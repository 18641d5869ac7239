"""Reads request bodies. JSON is parsed off the event loop, and refused early if it has too many values."""

import json
import re
import sys
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter
from starlette.requests import Request

from hpu_mm.multimodal.pools import JobCost, WorkerPools
from hpu_mm.server.http.budget import Reservation
from hpu_mm.server.http.errors import NOT_JSON, ApiError
from hpu_mm.utils.validation import brief

Model = TypeVar("Model", bound=BaseModel)

MAX_VALUES = 2**20
_MAX_KEYS = 2**18
_BYTES_PER_VALUE = 100  # about what a parsed value takes as a Python object
_MAX_DIGITS = 100  # Python needs quadratic time to parse an integer.
_COUNTED_AT_ONCE = 2**16
_MAX_FORM_FIELDS = 64
_ESCAPED_SURROGATE = re.compile(r"\\u[dD]")  # In base64, this search is eight times as fast as `in`.


class JsonText:
    """This buffer collects JSON text, and limits its number of values, which it counts by punctuation."""

    def __init__(self) -> None:
        self.content = bytearray()
        self.values = 0
        # This counts the keys, and also the lists and objects, which cost more than other values.
        self._keys = 0

    @property
    def _is_too_large(self) -> bool:
        return self.values > MAX_VALUES or self._keys > _MAX_KEYS

    def add(self, chunk: bytes) -> bool:
        """Appends a chunk, and returns False as soon as the text has too many values."""
        for start in range(0, len(chunk), _COUNTED_AT_ONCE):
            part = chunk[start : start + _COUNTED_AT_ONCE]
            self.content += part
            if not any(mark in part for mark in b":[{,"):
                continue  # Most of a large body is base64, and looking for a byte is faster than counting it.
            self._keys += (keys := len(part) - len(part.translate(None, b":[{")))
            self.values += keys + part.count(b",")
            if self._is_too_large:
                return False
        return True

    def parse(self, reservation: Reservation | None = None) -> Any:
        """Parses and frees the text, after reserving the values' extra memory. Too many values get a 400."""
        if self._is_too_large:
            raise self._too_many()
        size = len(self.content)
        text = self.content.decode(json.detect_encoding(self.content), "surrogatepass")
        self.content.clear()
        if reservation:
            # Python stores a whole string at the width of its widest character.
            widened = 4 * len(text) if _ESCAPED_SURROGATE.search(text) else sys.getsizeof(text)
            decoded_files = size * 3 // 4  # This covers the decoded files, as the whole body may be base64.
            reservation.reserve_bytes(max(0, widened - size) + decoded_files + _BYTES_PER_VALUE * self.values)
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


async def read_json(request: Request, model: type[Model], pools: WorkerPools) -> Model:
    """Reads a JSON body, and validates it as `model` in a worker thread, to keep the event loop free.

    A body that is not JSON, or whose content type does not say that it is, gets a 400.
    """
    call = request.scope["call"]
    text = JsonText()
    async for chunk in request.stream():
        if not text.add(chunk):
            break
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    # A web page can post other content types to any site without a CORS preflight.
    if not (kind == "application/json" or (kind.startswith("application/") and kind.endswith("+json"))):
        raise ApiError(400, NOT_JSON)
    call.body_bytes = len(text.content)

    def validate() -> Model:
        try:
            given = text.parse(call.reservation)
        except (ValueError, RecursionError):
            raise ApiError(400, NOT_JSON) from None
        return model.model_validate(given)

    return await pools.run(JobCost(call.body_bytes + 10 * text.values, is_text=True), validate)


async def read_form(request: Request, model: type[Model]) -> Model:
    """Reads a multipart form as `model`. Its one file is spooled, and is closed when the request ends."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "the body must be a form with a file, sent as multipart/form-data")
    try:
        form = await request.form(max_files=1, max_fields=_MAX_FORM_FIELDS)
    except (ValueError, LookupError) as error:
        raise ApiError(400, f"the form is malformed ({str(error)[:200]}); send it again") from None
    given: dict[str, Any] = {}
    for name, value in form.multi_items():
        if not isinstance(value, str):
            request.scope["call"].reservation.callback(value.file.close)
        if name.endswith("[]"):
            given.setdefault(name, []).append(value)
        elif value != "":
            given[name] = value
    return model.model_validate(given)
