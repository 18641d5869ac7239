"""This module defines the `Executor` interface, and the executor for a single worker in this process."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

if TYPE_CHECKING:
    from hpu_mm.worker.worker import StartupReport, Worker

P = ParamSpec("P")
T = TypeVar("T")


class Executor(ABC):
    """An executor is the engine's only way to reach its workers, wherever they run."""

    @abstractmethod
    def submit(
        self, function: Callable[Concatenate["Worker", P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], T]:
        """Queues `function(worker, *args, **kwargs)` for every rank, and returns a getter of rank 0's result.

        Calls run in the order of their submission. They may wait until any result is asked for, so that they
        reach the ranks in one message. The function, its arguments and its result must be picklable.
        """

    def call(
        self, function: Callable[Concatenate["Worker", P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls `function(worker, *args, **kwargs)` on every rank, and returns the result of rank 0."""
        return self.submit(function, *args, **kwargs)()

    def start(self, force_warm_up: bool = False) -> "StartupReport":
        """Starts every worker, from loading the weights to warm-up, and returns the report of rank 0."""
        from hpu_mm.worker.worker import Worker

        return self.call(Worker.start, force_warm_up)

    def check_health(self) -> None:  # noqa: B027 - a rank in this process cannot vanish
        """Raises `EngineError` if a rank has died. The engine calls this while it runs no steps."""

    @abstractmethod
    def close(self) -> None:
        """Stops the workers and frees their device memory."""


class LocalExecutor(Executor):
    """The local executor calls a single worker directly and at once, in this process."""

    def __init__(self, worker: "Worker") -> None:
        self.worker = worker

    def submit(
        self, function: Callable[Concatenate["Worker", P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], T]:
        result = function(self.worker, *args, **kwargs)
        return lambda: result

    def close(self) -> None:
        self.__dict__.pop("worker", None)
        gc.collect()  # The graphs hold the weights and caches in reference cycles.
