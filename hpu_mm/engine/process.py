"""Runs the engine core in a process of its own, where JSON, templates and images cannot stall a step.

`CoreProcess` is the parent's handle on that process, and `main` is the program that the process runs.
"""

import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hpu_mm import env
from hpu_mm.config import EngineConfig
from hpu_mm.engine.builder import EngineBuilder, open_device
from hpu_mm.engine.channel import Channel
from hpu_mm.engine.loop import as_failure, serve_commands
from hpu_mm.engine.protocol import Command, Failed, Reply, Shutdown, Undeliverable
from hpu_mm.errors import ComputeError, EngineError
from hpu_mm.utils import gc_control
from hpu_mm.utils.child_process import connect_to_parent, describe_exit, end_child, on_cpus, start_child
from hpu_mm.utils.logs import LogSettings, log_to_stderr

if TYPE_CHECKING:
    from hpu_mm.engine.core import EngineCore

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 10  # how long a core may take to release its card before it is killed


class CoreProcess:
    """This handle starts the engine's process, sends it commands, and reports its replies and its death."""

    def __init__(
        self,
        config: EngineConfig,
        on_reply: Callable[[Reply], None],
        variables: Mapping[str, str] | None = None,
        cpus: Set[int] = frozenset(),
    ) -> None:
        """Starts the process, which opens the device and reads the model's config, but loads no weights.

        One of several engines has its own environment `variables`, and runs on `cpus`. It also has its own
        session, so that its ranks can be ended before its successor needs their cards.
        """
        self._on_reply = on_reply
        with on_cpus(cpus):
            self._process, connection = start_child(
                __name__, variables or env.child_environment() | _ray_address(), variables is not None
            )
        self._ending = threading.Lock()
        self._has_ended = False
        self._channel = Channel(
            connection, on_reply, self._report_death, lambda *args: on_reply(_undeliverable(*args))
        )
        self._channel.send((config, LogSettings.of_this_process()))

    def send(self, command: Command) -> None:
        self._channel.send(command)

    def close(self, is_warm: bool) -> None:
        """Ends the process and its ranks. Only a warm core gets time to release its cards itself."""
        if is_warm:
            self.send(Shutdown())
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        self._end()
        self._channel.finish_writing(_EXIT_SECONDS)
        if self._process.stdin:
            self._process.stdin.close()

    def _report_death(self, error: BaseException | None) -> None:
        if error is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        if (status := self._process.returncode) is None:
            error = error or ConnectionError("the engine's process closed its socket")
            self._on_reply(Failed(as_failure(error)))
        else:
            self._on_reply(Failed(EngineError(f"the engine's process {describe_exit(status)}")))
            self._end()

    def _end(self) -> None:
        """Kills what is left of the engine. It does so only once, as another process may later get its id."""
        with self._ending:
            if not self._has_ended:
                end_child(self._process)
                self._has_ended = True


class CoreThread:
    """This handle runs the core in a thread of the caller's process, where a debugger can reach it."""

    def __init__(self, builder: EngineBuilder, on_reply: Callable[[Reply], None]) -> None:
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        arguments = builder.build_core, self._commands, on_reply
        self._thread = threading.Thread(
            target=serve_commands, args=arguments, name="hpu-mm core", daemon=True
        )
        self._thread.start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def close(self, is_warm: bool) -> None:
        """Ends the thread. It does not wait for a core that is still warming up."""
        self.send(Shutdown())
        if is_warm:
            self._thread.join()


def _undeliverable(request_id: str, error: Exception) -> Undeliverable:
    cause = f"the request could not be passed to the engine's process ({type(error).__name__}: {error})"
    return Undeliverable(request_id, ComputeError(cause))


def _ray_address() -> dict[str, str]:
    """Returns the variable that makes the engine's process join the Ray cluster that this process is in."""
    ray = sys.modules.get("ray")
    return {"RAY_ADDRESS": ray.get_runtime_context().gcs_address} if ray and ray.is_initialized() else {}


def main() -> None:
    """Runs the engine's process until the parent shuts it down or dies."""
    commands: queue.SimpleQueue[Any] = queue.SimpleQueue()
    channel: Channel = Channel(
        connect_to_parent(),
        commands.put,
        _exit_on_lost_channel,
        lambda *args: channel.send(_undeliverable(*args)),
    )
    config, logs = commands.get()
    log_to_stderr(logs)
    try:
        builder = _quiet_builder(config)
    except Exception as error:
        channel.send(Failed(as_failure(error)))
    else:
        serve_commands(lambda: _build_core(builder), commands, channel.send)
    channel.finish_writing(_EXIT_SECONDS)


def _quiet_builder(config: EngineConfig) -> EngineBuilder:
    """Opens the device and reads the model's config, without the warnings that the parent logs as well."""
    backend = open_device(config)
    logging.disable(logging.WARNING)
    try:
        return EngineBuilder(config, backend)
    finally:
        logging.disable(logging.NOTSET)


def _build_core(builder: EngineBuilder) -> "EngineCore":
    builder.processor.constraints.load_vocabulary()  # Loading it later would hold the GIL during steps.
    core = builder.build_core()
    gc_control.freeze_heap()
    return core


def _exit_on_lost_channel(error: BaseException | None) -> None:
    if error:
        logger.error("The engine's process cannot read its commands", exc_info=error)
    os._exit(1)
