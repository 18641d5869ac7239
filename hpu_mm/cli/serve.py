"""Serve OpenAI's and Anthropic's APIs over HTTP."""

import argparse
import socket
from contextlib import closing
from dataclasses import fields

from hpu_mm.cli.options import engine_settings, settings_of
from hpu_mm.cli.outputs import protect_files
from hpu_mm.config import serving_config
from hpu_mm.config.flags import add_settings
from hpu_mm.engine.client import EngineClient
from hpu_mm.errors import ConfigError
from hpu_mm.server.settings import ListenSettings, ServerSettings


def add_options(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "server", [*fields(ListenSettings), *fields(ServerSettings)])


def run(arguments: argparse.Namespace) -> None:
    config = serving_config(model=arguments.model, **engine_settings(arguments))
    settings = ServerSettings.from_arguments(dict(vars(arguments)))
    listening = ListenSettings(**settings_of(ListenSettings, arguments))
    protect_files(arguments, [config])
    tls = listening.tls_context()
    # The socket is bound first, so that a port that is taken costs no warm-up.
    with _listen(listening.host, listening.port) as listener, closing(EngineClient(config)) as engine:
        # This module imports torch, which must be imported after the device has been set up.
        from hpu_mm.server.run import serve

        serve(engine, settings, listener, tls, listening.drain_seconds)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"cannot listen on {host}, port {port} ({error}); change --host or --port"
        ) from error
    # Without this option, Nagle's algorithm holds small replies back until an ACK arrives.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
