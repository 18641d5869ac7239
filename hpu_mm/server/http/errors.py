"""Turns any failure into an HTTP status and an error body, in OpenAI's or Anthropic's form."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from hpu_mm.errors import ComputeError, ContextError, EngineError, HpuMmError
from hpu_mm.utils.validation import brief

logger = logging.getLogger(__name__)

_TYPES = {401: "AuthenticationError", 404: "NotFoundError", 429: "RateLimitError"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
NOT_JSON = "the body must be a JSON object, sent as application/json"


class ApiError(Exception):
    """An API error has an HTTP status, a message for the client, and the name of the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code: int | str = status

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Converts any exception. An unexpected one is logged, and the client learns only its type."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValidationError):
            return cls.of_fields(error.errors(include_url=False, include_context=False, include_input=False))
        if isinstance(error, ContextError):
            return ContextApiError(error)
        if isinstance(error, ComputeError):
            return cls(500, str(error))
        if isinstance(error, HpuMmError):
            return cls(400, str(error))
        if isinstance(error, EngineError):
            return cls(503, str(error))
        logger.error("A request failed", exc_info=error)
        return cls(500, f"the server failed on this request ({type(error).__name__}); its log has the cause")

    @classmethod
    def of_fields(cls, problems: Sequence[Mapping[str, Any]]) -> "ApiError":
        """Builds an error from the first invalid field, since pydantic's text would echo the whole input."""
        problem = problems[0]
        # A union reports an error for each member, and the deepest error is from the closest match.
        problem = max((p for p in problems[:8] if p["loc"][:1] == problem["loc"][:1]), key=_nearness)
        path = [brief(part).strip("'") for part in problem["loc"] if not _names_a_type(part)]
        if problem["type"] == "extra_forbidden":
            return cls(400, f"{'.'.join(path)} is not supported; leave it out", path[0])
        cause = problem["msg"].removeprefix("Value error, ")
        if not path:
            return cls(400, cause if problem["type"] == "value_error" else NOT_JSON)
        return cls(400, f"{'.'.join(path)}: {cause}", path[0])

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "BadRequestError" if self.status < 500 else "InternalServerError")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


class ContextApiError(ApiError):
    """This error has OpenAI's code and Anthropic's words for a full context, on which agents compact."""

    def __init__(self, cause: ContextError) -> None:
        super().__init__(400, str(cause))
        self.code = "context_length_exceeded"
        self._opening = f"prompt is too long: {cause.tokens} tokens > {cause.max_tokens} maximum"

    @property
    def anthropic_body(self) -> dict[str, Any]:
        return ApiError(self.status, f"{self._opening}; {self}").anthropic_body


def _nearness(problem: Mapping[str, Any]) -> tuple[bool, int]:
    return problem["type"] == "too_long", len(problem["loc"])


def _names_a_type(part: str | int) -> bool:
    """Tells whether a part of an error's path is the name of a union's member, and not that of a field."""
    return isinstance(part, str) and (
        part in ("str", "int", "float", "bool", "Tool") or (part.endswith("]") and "[]" not in part)
    )
