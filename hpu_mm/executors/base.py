"""The one interface to a model's ranks."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

if TYPE_CHECKING:
    from hpu_mm.worker.worker import StartupReport, Worker

P = ParamSpec("P")
T = TypeVar("T")


class Executor(ABC):
    @abstractmethod
    def call(
        self, function: Callable[Concatenate["Worker", P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls it on every rank's worker, and returns the first rank's result. It must be picklable."""

    def start(self, force_warm_up: bool = False) -> "StartupReport":
        from hpu_mm.worker.worker import Worker

        return self.call(Worker.start, force_warm_up)

    def check_health(self) -> None:  # noqa: B027 - a rank in this process cannot vanish
        """Raises `EngineError` if a rank has died while idle."""

    @abstractmethod
    def close(self) -> None: ...


class LocalExecutor(Executor):
    def __init__(self, worker: "Worker") -> None:
        self.worker = worker

    def call(
        self, function: Callable[Concatenate["Worker", P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return function(self.worker, *args, **kwargs)

    def close(self) -> None:
        self.__dict__.pop("worker", None)
        gc.collect()  # the graphs hold the weights and caches in reference cycles
