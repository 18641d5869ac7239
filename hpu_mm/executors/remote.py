"""This module holds what the process executor and the Ray executor share: the calls and their failures."""

import socket
import sys
import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple

from hpu_mm.backends.select import RankInfo, open_backend
from hpu_mm.config import EngineConfig
from hpu_mm.errors import EngineError, HpuMmError
from hpu_mm.executors.base import Executor, P, T
from hpu_mm.utils import gc_control
from hpu_mm.utils.logs import LogSettings, log_to_stderr

if TYPE_CHECKING:
    from hpu_mm.backends.base import Backend
    from hpu_mm.worker.worker import StartupReport, Worker

START_UP_SECONDS = 4 * 3600  # Start-up calls get this timeout, since a download and warm-up can take hours.


class Failure(NamedTuple):
    """A `Failure` takes the place of a rank's reply when the call raised an error or the rank died."""

    cause: str
    error: HpuMmError | None = None  # This is set if the user can fix the error, so that its type is kept.


@dataclass
class _Call:
    """A `_Call` is a call for every rank that waits to be sent, and later holds the result of rank 0."""

    name: str
    packed: Any
    result: Any = None
    is_done: bool = False


class Rank:
    """A `Rank` lives in a worker's process, and runs the calls that the executor sends there.

    Nothing in that process may import torch before `open`, because the back end sets the environment first.
    """

    def __init__(self, config: EngineConfig, rank: int, logs: LogSettings) -> None:
        self._config = config
        self._rank = rank
        log_to_stderr(replace(logs, log_level="error") if rank else logs)

    def handle(self, calls: Iterable[Callable[["Rank"], Any]]) -> list[Any] | Failure | None:
        """Runs a message's calls in order, and returns their results on rank 0 and None on other ranks.

        If a call raises, the rest are skipped and a `Failure` is returned.
        """
        try:
            results = [call(self) for call in calls]
        except HpuMmError as error:
            return Failure(str(error), error)
        except Exception as error:
            traceback.print_exc()
            return Failure(f"{type(error).__name__}: {error}")
        return results if self._rank == 0 else None

    @gc_control.paused()
    def open(self, places: Sequence[RankInfo]) -> None:
        """Opens this rank's device and joins the other ranks' process group. `places` lists every rank."""
        self._backend = open_backend(self._config, places[self._rank])

    @cached_property
    @gc_control.paused()
    def _worker(self) -> "Worker":
        from hpu_mm.worker.resolved_config import ResolvedConfig
        from hpu_mm.worker.worker import Worker

        return Worker(ResolvedConfig.read(self._config), self._backend)

    def on_backend(self, function: Callable[["Backend"], Any]) -> Any:
        """Calls `function` with this rank's back end, without loading a model."""
        return function(self._backend)

    def on_worker(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls `function` with this rank's worker, which is created on first use."""
        return function(self._worker, *args, **kwargs)

    def freeze_heap(self) -> None:
        """Exempts all current objects from garbage collection, whose full passes would stall a step."""
        gc_control.freeze_heap()


def free_port(host: str) -> int:
    """Returns a TCP port that is unused on `host` at this moment."""
    with reserved_port(host) as port:
        return port


@contextmanager
def reserved_port(host: str) -> Iterator[int]:
    """Yields an unused TCP port, which a rank may listen on and no other engine is offered meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        port = int(holder.getsockname()[1])
        if sys.platform != "linux":  # Only Linux lets a second socket bind the port while this one is open.
            holder.close()
        yield port


class RemoteExecutor(Executor):
    """A remote executor sends calls to ranks in other processes, and waits for all their replies.

    Each call is serialized once for all ranks, and the calls that are waiting travel in one message.
    After any failure the ranks may disagree on which collective comes next, so the executor stops them all.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._size = config.tensor_parallel_size
        self._timeout = config.worker_timeout
        self._failure: str | None = None
        self._has_started = False
        self._waiting: list[_Call] = []

    @abstractmethod
    def _pack(self, call: Callable[[Rank], Any]) -> Any:
        """Serializes a call for `_send`, so that later changes to its arguments do not reach the ranks."""

    @abstractmethod
    def _send(self, calls: Sequence[Any]) -> None:
        """Sends the packed calls to every rank as one message, without waiting for the replies."""

    @abstractmethod
    def _replies(self, seconds: float) -> Iterator[tuple[int, Any]]:
        """Yields (rank, reply) as the replies arrive, until every rank has replied or `seconds` have passed.

        The reply of a rank that has died is a `Failure`.
        """

    @abstractmethod
    def _end_ranks(self) -> None:
        """Stops every rank. A second call does nothing."""

    def submit(
        self, function: Callable[Concatenate["Worker", P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], T]:
        return self._queue(
            function.__name__, partial(Rank.on_worker, function=function, args=args, kwargs=kwargs)
        )

    def call_on_backend(self, function: Callable[["Backend"], T]) -> T:
        """Calls `function(backend)` on every rank without loading a model, and returns rank 0's result."""
        return self._queue(function.__name__, partial(Rank.on_backend, function=function))()

    def start(self, force_warm_up: bool = False) -> "StartupReport":
        report = super().start(force_warm_up)
        self._queue("start", Rank.freeze_heap)()
        self._has_started = True
        return report

    def close(self) -> None:
        self._failure = self._failure or "the engine is closed"
        self._waiting.clear()
        self._end_ranks()

    def _open_ranks(self, places: Iterable[RankInfo]) -> None:
        self._queue("open", partial(Rank.open, places=list(places)))()

    def _queue(self, name: str, function: Callable[[Rank], T]) -> Callable[[], T]:
        """Queues a call, and returns a getter of its result. `name` describes the call in an error."""
        if self._failure:
            raise EngineError(self._failure)
        call = _Call(name, self._pack(function))
        self._waiting.append(call)

        def result() -> Any:
            if not call.is_done:
                self._exchange()
            return call.result

        return result

    def _exchange(self) -> None:
        """Sends the waiting calls to every rank in one message, and stores their results.

        If a rank fails or times out, this stops all ranks and raises.
        """
        if self._failure:
            raise EngineError(self._failure)
        seconds = self._timeout if self._has_started else START_UP_SECONDS
        try:
            calls, self._waiting = self._waiting, []
            self._send([call.packed for call in calls])
            replies = {}
            for rank, reply in self._replies(seconds):
                if isinstance(reply, Failure):
                    raise self._error(rank, reply)
                replies[rank] = reply
            if silent := [rank for rank in range(self._size) if rank not in replies]:
                names = " or ".join(dict.fromkeys(call.name for call in calls))
                raise EngineError(
                    f"rank {self._stuck(silent)} did not finish {names} within {seconds:g} s; "
                    "if the rank is only slow, raise worker_timeout"
                )
            for call, result in zip(calls, replies[0], strict=True):
                call.packed, call.result, call.is_done = None, result, True
        except BaseException as error:
            self._failure = str(error) if isinstance(error, EngineError) else "the engine was interrupted"
            self._end_ranks()
            raise

    def _error(self, rank: int, failure: Failure) -> Exception:
        """Returns the exception to raise for a rank's failure, which names the rank."""
        kind = type(failure.error) if failure.error else EngineError
        return kind(f"rank {rank}: {failure.cause}")

    def _stuck(self, silent: list[int]) -> str:
        """Names the ranks to blame for a timeout, such as "0 or 1".

        All silent ranks are named, because a rank that waits for the stuck one in a collective is silent too.
        """
        return " or ".join(map(str, silent))
