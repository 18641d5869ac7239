"""Builds the ASGI application: its middleware and its routes."""

import asyncio

from fastapi import FastAPI, Request
from fastapi.responses import Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from hpu_mm import __version__, env
from hpu_mm.engine.client import EngineClient
from hpu_mm.multimodal.sources import Origin
from hpu_mm.server.api.audio import AudioForm
from hpu_mm.server.api.models import ServedModels
from hpu_mm.server.api.routes import LORA_ROUTES, ROUTES, Route
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.api.tokenize import tokenizer_info
from hpu_mm.server.http.budget import HostBudget
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.guard import Guard
from hpu_mm.server.http.parsing import read_form, read_json
from hpu_mm.server.http.replies import error_response, json_response, response_of
from hpu_mm.server.http.unserved import refuse_unserved
from hpu_mm.server.settings import ServerSettings
from hpu_mm.server.telemetry.access_log import AccessLog
from hpu_mm.server.telemetry.metrics import Metrics
from hpu_mm.server.telemetry.probes import add_probes
from hpu_mm.server.telemetry.startup_log import log_settings
from hpu_mm.server.telemetry.tracing import Tracer

_SCHEMAS = "#/components/schemas/{model}"


def create_app(engine: EngineClient, settings: ServerSettings, replica: int | None = None) -> FastAPI:
    """Builds the FastAPI application, and starts the engine.

    The engine starts last, so a bad LoRA adapter or tracing setting fails before the slow warm-up.
    """
    processor = engine.processor
    config = processor.config
    log_settings(config)
    models = ServedModels(processor, settings.served_model_name or [config.model], settings.lora_modules)
    tracer = Tracer(settings.otlp_traces_endpoint, models.name) if settings.otlp_traces_endpoint else None
    server = ServerState(engine, processor, models, Origin.HTTP, settings)
    budget = HostBudget(settings, len(engine.engines) * processor.limits.max_num_seqs)
    root_path = f"/{(settings.root_path or '').strip('/')}".rstrip("/")
    app = FastAPI(title="hpu-mm", version=__version__, docs_url=None, redoc_url=None, root_path=root_path)
    app.state.metrics = metrics = Metrics(engine, models, budget, replica)
    app.state.cut_off = asyncio.Event()

    # A request passes the middleware in the reverse of this order.
    is_speech, limits = processor.is_speech_model, processor.limits
    chats_with_media = limits.allows_media and not (limits.is_pooling or is_speech)
    max_body_bytes = settings.body_limit(config.max_media_bytes * is_speech, chats_with_media)
    app.add_middleware(Guard, settings.api_key, max_body_bytes, budget, app.state.cut_off)
    if origins := [origin.rstrip("/") for origin in settings.allowed_origins]:
        # The CORS middleware runs before the API key check, because a preflight request has no key, and a web
        # page needs the CORS headers to read a refusal.
        app.add_middleware(
            CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    app.add_middleware(AccessLog, app.router.routes, metrics, tracer, settings.enable_log_requests)

    app.exception_handler(HTTPException)(refuse_unserved)
    add_probes(app, server, metrics)
    _add_get_routes(app, server)
    routes = ROUTES | LORA_ROUTES if env.allows_lora_updates() else ROUTES
    for path, route in routes.items():
        _add_post_route(app, server, path, route)
    _, schemas = models_json_schema([(x.body, "validation") for x in routes.values()], ref_template=_SCHEMAS)
    app.openapi().setdefault("components", {})["schemas"] = schemas["$defs"]
    engine.start()
    return app


def _add_get_routes(app: FastAPI, server: ServerState) -> None:
    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        # Codex sends its version, and fails to decode a reply that lacks `models`, its own kind of catalogue.
        catalogue: dict[str, list[str]] = {"models": []} if "client_version" in request.query_params else {}
        return json_response({"object": "list", "data": server.models.cards(), **catalogue})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        try:
            return json_response(server.models.card(name))
        except ApiError as error:
            return error_response(error, request.scope["call"])

    @app.get("/tokenizer_info", name="tokenizer_info")
    async def describe_tokenizer() -> Response:
        return json_response(tokenizer_info(server.processor))


def _add_post_route(app: FastAPI, server: ServerState, path: str, route: Route) -> None:
    """Adds a route that reads its own body, because FastAPI would parse and validate it on the event loop."""
    is_form = issubclass(route.body, AudioForm)

    async def endpoint(request: Request) -> Response:
        call = request.scope["call"]
        try:
            if is_form:
                body = await read_form(request, route.body)
            else:
                body = await read_json(request, route.body, server.processor.pools)
            return response_of(await route.handler(server, body, call), call)
        except HTTPException:
            raise
        except Exception as error:
            return error_response(error, call)

    schema = {"schema": {"$ref": _SCHEMAS.format(model=route.body.__name__)}}
    content = {"multipart/form-data" if is_form else "application/json": schema}
    described = {"requestBody": {"required": True, "content": content}}
    app.add_api_route(path, endpoint, methods=["POST"], name=route.name, openapi_extra=described)
