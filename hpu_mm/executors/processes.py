"""The process executor runs each rank in a child process on this host."""

import math
import socket
import struct
import subprocess
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import psutil

from hpu_mm import env
from hpu_mm.backends.select import RankInfo
from hpu_mm.config import EngineConfig
from hpu_mm.errors import EngineError
from hpu_mm.executors.link import Link, Parcel
from hpu_mm.executors.remote import Failure, Rank, RemoteExecutor, reserved_port
from hpu_mm.utils.child_process import connect_to_parent, describe_exit, start_child
from hpu_mm.utils.logs import LogSettings

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 0.5


class ProcessExecutor(RemoteExecutor):
    """The process executor starts a child process for each rank, and talks to it over a socket pair."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._links: list[Link] = []
        self._ending = weakref.finalize(self, _end, self._processes, self._links)
        for _ in range(self._size):
            process, connection = start_child(__name__, env.rank_environment(self._size))
            # The timeout keeps a send from blocking forever when a stuck rank's socket buffer is full.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _timeval(self._timeout))
            self._processes.append(process)
            self._links.append(Link(connection))
        for rank, link in enumerate(self._links):
            link.send((config, rank, LogSettings.of_this_process()))
        with reserved_port(_LOOPBACK) as port:
            self._open_ranks(RankInfo(rank, rank, _LOOPBACK, port) for rank in range(self._size))

    def check_health(self) -> None:
        if not self._failure and (dead := self._dead()):
            self._failure = f"rank {dead[0]}: {self._death(dead[0]).cause}"
            self._end_ranks()
        if self._failure:
            raise EngineError(self._failure)

    def _pack(self, call: Callable[[Rank], Any]) -> Parcel:
        return Parcel(call)

    def _send(self, calls: Sequence[Parcel]) -> None:
        for link in self._links:
            with suppress(OSError):  # If the rank is dead or stuck, waiting for its reply reports that.
                link.send_parcels(calls)

    def _replies(self, seconds: float) -> Iterator[tuple[int, Any]]:
        waiting = list(self._links)
        deadline = time.monotonic() + seconds
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for link in (link for link in self._links if link in ready):
                waiting.remove(link)
                rank = self._links.index(link)
                try:
                    yield rank, link.recv()
                except (EOFError, OSError):
                    yield rank, self._death(rank)

    def _error(self, rank: int, failure: Failure) -> Exception:
        # A failed collective is often caused by another rank's death, which is the better error to report.
        if not failure.error:
            time.sleep(_GRACE_SECONDS)
            rank, failure = next(((dead, self._death(dead)) for dead in self._dead()), (rank, failure))
        return super()._error(rank, failure)

    def _stuck(self, silent: list[int]) -> str:
        """Names the ranks to blame for a timeout: any suspended by a signal, or else all of `silent`."""
        stopped = [
            r for r in silent if psutil.Process(self._processes[r].pid).status() == psutil.STATUS_STOPPED
        ]
        return super()._stuck(stopped or silent)

    def _dead(self) -> list[int]:
        """Returns the ranks whose processes have exited."""
        return [rank for rank, process in enumerate(self._processes) if process.poll() is not None]

    def _death(self, rank: int) -> Failure:
        """Returns a `Failure` that says how the rank's process ended."""
        with suppress(subprocess.TimeoutExpired):
            self._processes[rank].wait(_GRACE_SECONDS)
        return Failure(f"the worker process {describe_exit(self._processes[rank].returncode or 0)}")

    def _end_ranks(self) -> None:
        self._ending()


def _timeval(seconds: float) -> bytes:
    """Returns the seconds, rounded up, as a C `struct timeval` for a socket option."""
    return struct.pack("ll", math.ceil(seconds), 0)


def _end(processes: list["subprocess.Popen[bytes]"], links: list[Link]) -> None:
    """Closes the connections to the ranks, gives their processes two seconds to exit, and then kills them."""
    for link in links:
        link.close()
    deadline = time.monotonic() + 2  # An idle rank exits by itself, and so releases its card cleanly.
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()
        process.communicate()


def main() -> None:
    """Runs the parent's calls in this rank's process until the connection closes."""
    link = Link(connect_to_parent())
    with suppress(EOFError, OSError):
        rank = Rank(*link.recv())
        while True:
            link.send(rank.handle(link.recv_parcels()))
