"""Runs the server until a signal drains it, or its engine dies."""

import asyncio
import logging
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.server.admission import CUT_OFF
from hpu_mm.server.app import start
from hpu_mm.server.connections import DeadlineProtocol
from hpu_mm.server.settings import ServerSettings
from hpu_mm.server.summary import log_summary
from hpu_mm.utils import gc_control

logger = logging.getLogger(__name__)

_RESOLVER_THREADS = 256  # name lookups block, and one that hangs must not keep others waiting
_WATCH_SECONDS = 0.05
_GRACE_SECONDS = 5  # for the errors to be sent, before uvicorn cancels what is left


def serve(
    builder: EngineBuilder,
    settings: ServerSettings,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    drain_seconds: int,
) -> None:
    """It answers during warm-up, with 503. Raises whatever ended the engine."""
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again after it has drained
        signal.signal(number, lambda *_: None)
    engine, app = start(builder, settings)
    config = uvicorn.Config(
        app,
        http=DeadlineProtocol,
        ws="none",
        log_config=None,
        log_level="warning",
        timeout_graceful_shutdown=drain_seconds + _GRACE_SECONDS,
        timeout_keep_alive=75,
    )
    config.load()
    config.ssl = tls
    server = uvicorn.Server(config)

    async def watch() -> None:
        while not engine.started.is_set():
            await asyncio.sleep(_WATCH_SECONDS)
        if engine.is_ready:
            gc_control.freeze_heap()
            host, port = listener.getsockname()[:2]
            log_summary(engine)
            logger.info(
                "Serving at %s://%s:%d",
                "https" if tls else "http",
                f"[{host}]" if ":" in host else host,
                port,
            )
        while not engine.failure:
            await asyncio.sleep(_WATCH_SECONDS)
        server.should_exit = True

    async def end_the_drain() -> None:
        while not server.should_exit:
            await asyncio.sleep(_WATCH_SECONDS)
        await asyncio.sleep(drain_seconds)
        engine.cut_off(CUT_OFF)
        app.state.admission.is_cut_off.set()

    async def main() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_RESOLVER_THREADS))
        helpers = list(
            map(asyncio.create_task, (watch(), end_the_drain(), app.state.metrics.log_throughput()))
        )
        await server.serve([listener])
        for helper in helpers:
            helper.cancel()

    asyncio.run(main())
    if engine.failure:
        raise engine.failure
    engine.close()
