"""Runs the server until a signal drains it, or until its engines have failed for good."""

import asyncio
import logging
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn

from hpu_mm.engine.client import EngineClient
from hpu_mm.server.app import create_app
from hpu_mm.server.http.connections import DeadlineProtocol
from hpu_mm.server.http.guard import CUT_OFF
from hpu_mm.server.settings import ServerSettings
from hpu_mm.server.telemetry.startup_log import log_startup_report
from hpu_mm.utils import gc_control

logger = logging.getLogger(__name__)

_RESOLVER_THREADS = 256  # DNS lookups block a thread, and one that hangs must not keep others waiting.
_WATCH_SECONDS = 0.05
_GRACE_SECONDS = 5  # After the drain, requests have this long to send their errors before uvicorn stops them.


class _Server(uvicorn.Server):
    """This server lets a second Ctrl-C end the drain, where uvicorn would cut the open connections."""

    is_hurried = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.is_hurried |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def serve(
    engine: EngineClient,
    settings: ServerSettings,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    drain_seconds: int,
) -> None:
    """Starts the engine and serves until a signal, with a 503 in warm-up. A dead engine's error is raised."""
    app = create_app(engine, settings)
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
    server = _Server(config)

    async def watch_engine() -> None:
        while not engine.started.is_set():
            await asyncio.sleep(_WATCH_SECONDS)
        if not engine.failure:
            gc_control.freeze_heap()
            log_startup_report(engine)
            host, port = listener.getsockname()[:2]
            host = f"[{host}]" if ":" in host else host
            logger.info("Serving at %s://%s:%d", "https" if tls else "http", host, port)
        while not engine.failure:
            await asyncio.sleep(_WATCH_SECONDS)
        server.should_exit = True
        app.state.cut_off.set()  # No request can succeed now, so a slow upload must not delay the exit.

    async def end_the_drain() -> None:
        while not server.should_exit:
            await asyncio.sleep(_WATCH_SECONDS)
        if not engine.failure:
            logger.info("Shutting down; open requests have %d s, or until a second Ctrl-C", drain_seconds)
        deadline = time.monotonic() + drain_seconds
        while time.monotonic() < deadline and not server.is_hurried:
            await asyncio.sleep(_WATCH_SECONDS)
        engine.cut_off(CUT_OFF)
        app.state.cut_off.set()

    async def main() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_RESOLVER_THREADS))
        jobs = watch_engine(), end_the_drain(), app.state.metrics.log_throughput()
        tasks = list(map(asyncio.create_task, jobs))
        await server.serve([listener])
        for task in tasks:
            task.cancel()

    asyncio.run(main())
    if engine.failure:
        raise engine.failure
