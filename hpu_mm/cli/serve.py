"""Serve OpenAI's API over HTTP."""

import argparse
import socket

from hpu_mm import env
from hpu_mm.cli.options import engine_config
from hpu_mm.engine.async_llm import prepare_to_serve
from hpu_mm.errors import ConfigError
from hpu_mm.server.settings import ServerSettings


def add_options(parser: argparse.ArgumentParser) -> None:
    add, defaults = parser.add_argument, ServerSettings()
    add("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    add(
        "--api-key", metavar="KEY", help="guards every route but /health and /metrics (default: VLLM_API_KEY)"
    )
    add("--served-model-name", metavar="NAME", help="the name that clients ask for (default: MODEL)")
    add(
        "--max-body-bytes",
        type=int,
        default=defaults.max_body_bytes,
        metavar="N",
        help="(default: %(default)s)",
    )
    add(
        "--max-queue",
        type=int,
        default=defaults.max_queue,
        metavar="N",
        help="waiting answers (default: %(default)s)",
    )
    add(
        "--drain-seconds",
        type=int,
        default=120,
        metavar="N",
        help="for open requests after SIGTERM (default: 120)",
    )


def run(arguments: argparse.Namespace) -> None:
    config = engine_config(arguments)
    settings = ServerSettings(
        served_model_name=arguments.served_model_name,
        api_key=env.api_key() if arguments.api_key is None else arguments.api_key,
        max_body_bytes=arguments.max_body_bytes,
        max_queue=arguments.max_queue,
    )
    with _listen(arguments.host, arguments.port) as listener:  # first, so that a taken port costs no warm-up
        startup = prepare_to_serve(config)
        from hpu_mm.server.run import serve

        serve(startup, settings, listener, arguments.drain_seconds)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"cannot listen on {host}, port {port} ({error}); change --host or --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or else small replies wait for an ACK
    return listener
