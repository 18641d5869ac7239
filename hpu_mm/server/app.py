"""The routes."""

import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from hpu_mm import __version__, env
from hpu_mm.engine.async_engine import AsyncEngine
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.multimodal.sources import Origin
from hpu_mm.server import messages, responses, speech, tokenization
from hpu_mm.server.admission import Admission
from hpu_mm.server.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from hpu_mm.server.errors import ApiError
from hpu_mm.server.guard import Guard
from hpu_mm.server.metrics import Metrics
from hpu_mm.server.observer import Observer
from hpu_mm.server.parsing import read_form, read_json
from hpu_mm.server.probes import add_probes
from hpu_mm.server.replies import Reply, error_response, json_response, response_of
from hpu_mm.server.served_models import LoadLoraBody, ServedModels, UnloadLoraBody
from hpu_mm.server.service import Call, Service
from hpu_mm.server.settings import ServerSettings
from hpu_mm.server.summary import log_settings
from hpu_mm.server.tracing import Tracer

Handler = Callable[[Any, Call], Awaitable[Reply]]

_GIL_SECONDS = 1e-4
_SCHEMAS = "#/components/schemas/{model}"


def start(
    builder: EngineBuilder, settings: ServerSettings, replica: int | None = None
) -> tuple[AsyncEngine, FastAPI]:
    """Returns while the engine warms up. A wrong adapter or tracer is refused before any weight loads."""
    config = builder.frontend.config
    log_settings(config)
    served = ServedModels(
        builder.frontend, settings.served_model_name or [config.model], settings.lora_modules
    )
    tracer = Tracer(settings.otlp_traces_endpoint, served.name) if settings.otlp_traces_endpoint else None
    engine = AsyncEngine(builder)
    service = Service(engine, served, Origin.HTTP, settings.return_tokens_as_token_ids)
    return engine, _build_app(service, settings, tracer, replica)


def _build_app(
    service: Service, settings: ServerSettings, tracer: Tracer | None, replica: int | None
) -> FastAPI:
    frontend = service.frontend
    limits = frontend.limits
    admission = Admission(settings, limits.max_num_seqs)
    # A step gives up the GIL at every operator, and a busy thread would keep it for 5 ms each time.
    sys.setswitchinterval(_GIL_SECONDS)
    root_path = f"/{(settings.root_path or '').strip('/')}".rstrip("/")
    app = FastAPI(title="hpu-mm", version=__version__, docs_url=None, redoc_url=None, root_path=root_path)
    app.state.admission = admission
    app.state.metrics = metrics = Metrics(service.engine, service.models.name, admission, replica)
    max_body_bytes = settings.body_limit(frontend.config.max_media_bytes * ("audio" in limits.max_items))
    app.add_middleware(Guard, api_keys=settings.api_key, max_body_bytes=max_body_bytes, admission=admission)
    if origins := [origin.rstrip("/") for origin in settings.allowed_origins]:
        # Outside the guard: a preflight has no key, and a page must be able to read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    app.add_middleware(
        Observer,
        routes=app.router.routes,
        metrics=metrics,
        tracer=tracer,
        logs_all=settings.enable_log_requests,
    )

    @app.exception_handler(HTTPException)
    async def on_wrong_call(request: Request, error: HTTPException) -> Response:
        return error_response(ApiError(error.status_code, error.detail), dict(error.headers or {}))

    add_probes(app, service, metrics)
    _add_gets(app, service)
    _add_posts(app, service)
    return app


def _add_gets(app: FastAPI, service: Service) -> None:
    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": service.models.cards()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        try:
            return json_response(service.models.card(name))
        except ApiError as error:
            return error_response(error)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokenization.tokenizer_info(service.frontend))


def _add_posts(app: FastAPI, service: Service) -> None:
    served = service.models
    posts: list[tuple[str, str, type[Body], Handler]] = [
        ("/v1/chat/completions", "chat", ChatBody, service.chat),
        ("/v1/completions", "complete", CompletionBody, service.complete),
        ("/v1/responses", "respond", responses.ResponsesBody, partial(responses.respond, service)),
        ("/v1/messages", "message", messages.MessagesBody, partial(messages.create, service)),
        (
            "/v1/messages/count_tokens",
            "count",
            messages.MessagesBody,
            partial(messages.count_tokens, service),
        ),
        *(
            (path, task, speech.AudioForm, partial(speech.run, service, task))
            for path, task in speech.TASKS.items()
        ),
        ("/tokenize", "tokenize", TokenizeBody, partial(tokenization.tokenize, service)),
        ("/detokenize", "detokenize", DetokenizeBody, partial(tokenization.detokenize, service)),
    ]
    if env.allows_lora_updates():  # they let a client read any folder, and download from the hub
        posts.append(("/v1/load_lora_adapter", "load_lora_adapter", LoadLoraBody, served.load))
        posts.append(("/v1/unload_lora_adapter", "unload_lora_adapter", UnloadLoraBody, served.unload))
    for post in posts:
        _add_post(app, service, *post)
    _, schemas = models_json_schema(
        [(model, "validation") for _, _, model, _ in posts], ref_template=_SCHEMAS
    )
    app.openapi().setdefault("components", {})["schemas"] = schemas["$defs"]


def _add_post(
    app: FastAPI, service: Service, path: str, name: str, model: type[Body], handler: Handler
) -> None:
    """We read the body ourselves, as FastAPI would parse and validate it on the event loop."""
    is_form = issubclass(model, speech.AudioForm)

    async def endpoint(request: Request) -> Response:
        try:
            if is_form:
                body = await read_form(request, model)
                size = 0
            else:
                body, size = await read_json(request, model, service.pools)
            return response_of(await handler(body, Call(request.scope["ticket"], size)))
        except HTTPException:
            raise
        except Exception as error:
            return error_response(ApiError.of(error))

    schema = {"schema": {"$ref": _SCHEMAS.format(model=model.__name__)}}
    described = {
        "required": True,
        "content": {"multipart/form-data" if is_form else "application/json": schema},
    }
    app.add_api_route(path, endpoint, methods=["POST"], name=name, openapi_extra={"requestBody": described})
