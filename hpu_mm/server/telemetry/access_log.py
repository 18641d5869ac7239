"""Gives each request an id, and reports how it ended to the log, the metrics and the tracer."""

import logging
import re
import time
from contextlib import nullcontext

from prometheus_fastapi_instrumentator.metrics import Info
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hpu_mm.server.http.call import PROBES, Call
from hpu_mm.server.telemetry.metrics import Metrics
from hpu_mm.server.telemetry.tracing import Tracer
from hpu_mm.utils import logs

logger = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)
_ID_HEADERS = ("X-Request-Id", "Request-Id")  # OpenAI's clients read the first, and Anthropic's the second.
_METHODS = ("GET", "POST", "HEAD", "OPTIONS", "PUT", "PATCH", "DELETE")
_MAX_LOGGED_CHARS = 500


class AccessLog:
    """This outermost middleware creates each request's `Call`, and reports all calls but the probes."""

    def __init__(
        self, app: ASGIApp, routes: list[BaseRoute], metrics: Metrics, tracer: Tracer | None, logs_all: bool
    ) -> None:
        self._app = app
        self._routes = routes
        self._metrics = metrics
        self._tracer = tracer
        self._level = logging.INFO if logs_all else logging.DEBUG

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)
        method = request.method if request.method in _METHODS else "OTHER"
        scope["call"] = call = Call(method=method, path=_path_of(scope))
        call.client = request.headers.get("user-agent", "")
        if _REQUEST_ID.fullmatch(given := request.headers.get("x-request-id", "")):
            call.id = given

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                call.status = message["status"]
                MutableHeaders(scope=message).update(dict.fromkeys(_ID_HEADERS, call.id))
            await send(message)

        if call.path in PROBES:
            await self._app(scope, receive, send_with_id)
            return
        # The label is the route's pattern, because a client can make up any number of paths.
        matching = (route for route in self._routes if route.matches(scope)[0] is not Match.NONE)
        handler = getattr(next(matching, None), "path", "none")
        # Where the path belongs to neither API alone, Anthropic's clients are known by their version header.
        is_shared = handler == "none" or handler.startswith("/v1/models")
        call.speaks_anthropic = call.path.startswith("/v1/messages") or (
            is_shared and "anthropic-version" in request.headers
        )
        log_context = logs.request_id.set(call.id)
        started = time.monotonic()
        self._metrics.open_requests += 1
        try:
            with self._tracer.span(call, handler, request.headers) if self._tracer else nullcontext():
                await self._app(scope, receive, send_with_id)
        except Exception:
            call.status = 500
            raise
        finally:
            seconds = time.monotonic() - started
            self._metrics.open_requests -= 1
            info = Info(request, None, method, handler, f"{call.status // 100}xx", seconds)
            self._metrics.count_request(info, call.status)
            self._log(call, seconds)
            logs.request_id.reset(log_context)  # The connection's next request would inherit the id.

    def _log(self, call: Call, seconds: float) -> None:
        level = logging.ERROR if call.status == 500 else logging.WARNING if call.refusal else self._level
        cause = f": {call.refusal[:_MAX_LOGGED_CHARS]}" if call.refusal else ""
        path = call.path[:_MAX_LOGGED_CHARS]
        fields = {"method": call.method, "path": path, "status": call.status, "seconds": round(seconds, 4)}
        logger.log(level, "%s %s %d in %.3f s%s", *fields.values(), cause, extra={"fields": fields})


def _path_of(scope: Scope) -> str:
    """Returns the request's path without the root path, which a proxy may or may not have removed."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if root and path.startswith(f"{root}/") else path
