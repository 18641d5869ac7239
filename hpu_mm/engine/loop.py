"""The serving loop drives an `EngineCore` by commands from a queue, and sends back each step's result."""

import logging
import queue
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from hpu_mm.engine.protocol import Abort, Add, Call, CallDone, Command, Failed, Ready, Reply, Start, Stepped
from hpu_mm.errors import EngineError, HpuMmError

if TYPE_CHECKING:
    from hpu_mm.engine.core import EngineCore

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0  # the interval for checking idle ranks, and for reading the ranks' statistics
_MASK_TIMEOUT_SECONDS = 0.02  # how long a step waits for a token mask before it runs without that sequence


def serve_commands(
    build_core: Callable[[], "EngineCore"],
    commands: "queue.SimpleQueue[Command]",
    send: Callable[[Reply], None],
) -> None:
    """Builds the core on `Start`, and steps it until `Shutdown`. Any error ends the loop with `Failed`."""
    with ExitStack() as cleanup:
        try:
            if isinstance(commands.get(), Start):
                core = cleanup.enter_context(closing(build_core()))
                core.mask_timeout = _MASK_TIMEOUT_SECONDS
                send(Ready(core.report, core.stats()))
                _run_steps(core, commands, send)
        except BaseException as error:  # The failure goes out first, as closing a broken card may hang.
            send(Failed(as_failure(error)))


def as_failure(error: BaseException) -> Exception:
    """Returns our own errors unchanged. Any other is a bug, which is logged and becomes an `EngineError`."""
    if isinstance(error, HpuMmError | EngineError):
        return error
    logger.error("The engine died", exc_info=error)
    return EngineError(f"the engine died: {type(error).__name__}: {error}")


def _run_steps(
    core: "EngineCore", commands: "queue.SimpleQueue[Command]", send: Callable[[Reply], None]
) -> None:
    stats_read_at = time.monotonic()
    while _apply_commands(core, commands, send):
        had_work = core.has_work
        updates = core.step() if had_work else []
        is_due = time.monotonic() - stats_read_at >= _HEARTBEAT_SECONDS
        if is_due and not had_work:
            core.executor.check_health()
        if is_due or (had_work and not core.has_work):
            stats, stats_read_at = core.stats(), time.monotonic()
        else:
            stats = core.counters()
        send(Stepped(updates, stats, core.adapters_in_use()))


def _apply_commands(
    core: "EngineCore", commands: "queue.SimpleQueue[Command]", send: Callable[[Reply], None]
) -> bool:
    """Applies every queued command, and returns False on `Shutdown`. An idle core waits a second for one."""
    is_idle = not core.has_work
    while True:
        try:
            command = commands.get(is_idle, _HEARTBEAT_SECONDS)
        except queue.Empty:
            return True
        is_idle = False
        match command:
            case Add():
                core.add(*command)
            case Abort():
                core.abort(*command)
            case Call(call_id, method):
                send(CallDone(call_id, _error_of(getattr(core, method))))
            case _:
                return False


def _error_of(method: Callable[[], None]) -> Exception | None:
    try:
        method()
    except (HpuMmError, EngineError) as error:
        return error
    except Exception as error:
        logger.exception("The profiler failed")
        return RuntimeError(str(error))  # A library's own exception may not survive pickling.
    return None
