"""Writes what surrounds a response's output: its head, and the numbered events that carry it."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from functools import cached_property
from itertools import count
from typing import Any

from hpu_mm.server.api.responses.body import ResponsesBody
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.replies import Json

_ECHOED = {"instructions", "max_output_tokens", "temperature", "top_p", "parallel_tool_calls", "metadata"}


class Envelope:
    """An envelope exists before its chat starts, so it can also report a refused request as a stream."""

    def __init__(self, body: ResponsesBody, model: str) -> None:
        self.key = uuid.uuid4().hex
        self._body = body
        self._model = model
        self._numbers = count()

    @cached_property
    def head(self) -> Json:
        """Returns the fields that a response has from its start, which echo the request."""
        body = self._body
        # The echo tells the client which tools were served, and never repeats a hosted tool's credentials.
        served = (tool for tool in body.tools if not tool.is_hosted)
        head: Json = {
            "id": f"resp_{self.key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "error": None,
            "store": False,
            "truncation": body.truncation,
            **body.model_dump(include=_ECHOED),
            **body.model_dump(include={"text", "tool_choice"}, exclude_none=True),
            "tools": [tool.model_dump() for tool in served],
        }
        if body.text.format.get("type") == "json_schema":
            head["text"]["format"].setdefault("name", "")
        return head

    def event(self, kind: str, /, **content: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **content}

    def progress(self, kind: str = "in_progress", output: Sequence[Json] = ()) -> Json:
        return self.event(kind, response=self.head | {"status": "in_progress", "output": list(output)})

    def failure(self, error: ApiError) -> Json:
        general = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": error.code if isinstance(error.code, str) else general, "message": str(error)}
        return self.event("failed", response=self.head | {"status": "failed", "output": [], "error": cause})

    async def refusal(self, error: ApiError) -> AsyncIterator[Json]:
        """Yields the event that opens a stream, and then raises `error`, which ends it with `failure`."""
        yield self.progress("created")
        raise error
