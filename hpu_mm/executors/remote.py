"""What executors whose ranks are other processes have in common."""

import socket
import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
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

START_UP_SECONDS = 4 * 3600  # a download and a warm-up may take long


class Failure(NamedTuple):
    cause: str
    error: HpuMmError | None = None  # if the user can mend it


class Rank:
    """The far end, in the rank's own process. It must not import torch before `open`."""

    def __init__(self, config: EngineConfig, rank: int, logs: LogSettings) -> None:
        self._config = config
        self._rank = rank
        log_to_stderr(replace(logs, log_level="error") if rank else logs)

    def handle(self, call: Callable[["Rank"], Any]) -> Any:
        try:
            result = call(self)
        except HpuMmError as error:
            return Failure(str(error), error)
        except Exception as error:
            traceback.print_exc()
            return Failure(f"{type(error).__name__}: {error}")
        return result if self._rank == 0 else None

    @gc_control.paused()
    def open(self, place: RankInfo) -> None:
        self._backend = open_backend(self._config, place)

    @cached_property
    @gc_control.paused()
    def _worker(self) -> "Worker":
        from hpu_mm.worker.resolved_config import ResolvedConfig
        from hpu_mm.worker.worker import Worker

        return Worker(ResolvedConfig.read(self._config), self._backend)

    def on_backend(self, function: Callable[["Backend"], Any]) -> Any:
        return function(self._backend)

    def on_worker(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(self._worker, *args, **kwargs)

    def freeze_heap(self) -> None:
        gc_control.freeze_heap()


def free_port(host: str) -> int:
    with socket.socket() as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])


class RemoteExecutor(Executor):
    """After any failure the ranks are out of step, so it ends them all."""

    def __init__(self, config: EngineConfig) -> None:
        self._size = config.tensor_parallel_size
        self._timeout = config.worker_timeout
        self._failure: str | None = None
        self._has_started = False

    @abstractmethod
    def _send(self, rank: int, call: Callable[[Rank], Any]) -> None: ...

    @abstractmethod
    def _replies(self, seconds: float) -> Iterator[tuple[int, Any]]:
        """Each rank's as it comes, until all have or the time is up. A death is a `Failure`."""

    @abstractmethod
    def _end_ranks(self) -> None: ...

    def call(
        self, function: Callable[Concatenate["Worker", P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        call = partial(Rank.on_worker, function=function, args=args, kwargs=kwargs)
        return self._exchange(function.__name__, [call] * self._size)[0]

    def call_on_backend(self, function: Callable[["Backend"], T]) -> T:
        """As `call`, for what needs no model."""
        return self._exchange(function.__name__, [partial(Rank.on_backend, function=function)] * self._size)[
            0
        ]

    def start(self, force_warm_up: bool = False) -> "StartupReport":
        report = super().start(force_warm_up)
        self._exchange("start", [Rank.freeze_heap] * self._size)
        self._has_started = True
        return report

    def close(self) -> None:
        self._failure = self._failure or "the engine is closed"
        self._end_ranks()

    def _open_ranks(self, places: Iterable[RankInfo]) -> None:
        self._exchange("open", [partial(Rank.open, place=place) for place in places])

    def _exchange(self, name: str, calls: Sequence[Callable[[Rank], Any]]) -> dict[int, Any]:
        """A call for each rank. `name` is for messages."""
        if self._failure:
            raise EngineError(self._failure)
        seconds = self._timeout if self._has_started else START_UP_SECONDS
        try:
            for rank, call in enumerate(calls):
                self._send(rank, call)
            replies = {}
            for rank, reply in self._replies(seconds):
                if isinstance(reply, Failure):
                    raise self._error(rank, reply)
                replies[rank] = reply
            if silent := [rank for rank in range(self._size) if rank not in replies]:
                raise EngineError(
                    f"rank {self._stuck(silent)} did not finish {name} within {seconds:g} s; "
                    "if it is only slow, raise worker_timeout"
                )
        except BaseException as error:
            self._failure = str(error) if isinstance(error, EngineError) else "the engine was interrupted"
            self._end_ranks()
            raise
        return replies

    def _error(self, rank: int, failure: Failure) -> Exception:
        kind = type(failure.error) if failure.error else EngineError
        return kind(f"rank {rank}: {failure.cause}")

    def _stuck(self, silent: list[int]) -> str:
        """Those that wait for a stuck rank in a collective are silent too."""
        return " or ".join(map(str, silent))
