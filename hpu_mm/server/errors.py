"""Any failure as a status and OpenAI's error body."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from hpu_mm.checks import brief
from hpu_mm.errors import EngineError, HpuMmError

logger = logging.getLogger(__name__)

_TYPES = {401: "AuthenticationError", 404: "NotFoundError", 429: "RateLimitError"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValidationError):
            return cls.of_fields(error.errors())
        if isinstance(error, HpuMmError):
            return cls(400, str(error))
        if isinstance(error, EngineError):
            return cls(503, str(error))
        logger.error("A request failed", exc_info=error)
        return cls(500, f"the server failed on this request ({type(error).__name__}); its log has the cause")

    @classmethod
    def of_fields(cls, problems: Sequence[Mapping[str, Any]]) -> "ApiError":
        """From pydantic's list, whose own text would echo the whole input."""
        problem = problems[0]
        path = [brief(part).strip("'") for part in problem["loc"] if part != "body"]
        if problem["type"] == "extra_forbidden":
            return cls(400, f"{'.'.join(path)} is not supported; leave it out", path[0])
        if problem["type"] == "json_invalid" or not path:
            return cls(400, "the body must be a JSON object, sent as application/json")
        return cls(400, f"{'.'.join(path)}: {problem['msg']}", path[0])

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "BadRequestError" if self.status < 500 else "InternalServerError")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})
