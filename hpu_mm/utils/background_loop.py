"""Prepares an offline call's requests in threads while the device runs, a bounded distance ahead."""

import asyncio
import threading
from collections import deque
from collections.abc import Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    """An event loop in a thread of its own, as the caller's thread may already run one."""

    def __enter__(self) -> "BackgroundLoop":
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def serve() -> None:
            closing = asyncio.Event()
            started.set_result((asyncio.get_running_loop(), closing))
            await closing.wait()

        self._thread = threading.Thread(
            target=asyncio.run, args=(serve(),), name="hpu-mm inputs", daemon=True
        )
        self._thread.start()
        self._loop, self._closing = started.result()
        return self

    def __exit__(self, *exception: object) -> None:
        """Cancels what is left."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def start(self, job: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def in_order(self, jobs: Iterable[Coroutine[Any, Any, T]], distance: int) -> Iterator[T]:
        """Their results. Up to `distance` are under way, or done and not yet taken."""
        started: deque[Future[T]] = deque()
        for job in jobs:
            started.append(self.start(job))
            if len(started) >= distance:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
