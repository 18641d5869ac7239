"""Adds the routes that orchestrators and monitors call, and those that start and stop the profiler."""

from typing import Literal

from fastapi import FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST

from hpu_mm import __version__, env
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.replies import error_response, json_response
from hpu_mm.server.telemetry.metrics import Metrics


def add_probes(app: FastAPI, server: ServerState, metrics: Metrics) -> None:
    engine = server.engine
    config = server.processor.config

    @app.get("/health")
    @app.get("/ready")
    @app.get("/ping")
    async def health() -> Response:
        """Answers the readiness probe, which passes after warm-up, while any engine is serving."""
        return Response(status_code=200 if engine.is_ready else 503)

    @app.get("/live")
    async def live() -> Response:
        """Answers the liveness probe, which passes in warm-up and fails only where a restart would help."""
        return Response(status_code=503 if engine.failure or engine.is_hung else 200)

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": metrics.open_requests})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(await metrics.page(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    def add_profiler_route(method: Literal["start_profile", "stop_profile"]) -> None:
        @app.post(f"/{method}", name=method)
        async def call_profiler(request: Request) -> Response:
            try:
                server.require_ready()
                await engine.call(method)
            except Exception as error:
                return error_response(error, request.scope["call"])
            return Response()

    if config.profile_dir or env.profile_dir():
        add_profiler_route("start_profile")
        add_profiler_route("stop_profile")
