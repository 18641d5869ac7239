"""Runs asynchronous jobs a bounded number at a time, from a coroutine or from synchronous code."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


async def for_each(work: Callable[[int], Awaitable[None]], count: int, at_once: int) -> None:
    """Runs `work` for each index below `count`, `at_once` at a time. One failure cancels all the others."""
    indices = iter(range(count))

    async def worker() -> None:
        for index in indices:
            await work(index)

    workers = [asyncio.create_task(worker()) for _ in range(min(count, at_once))]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


class BackgroundLoop:
    """This context manager runs an asyncio event loop in a background thread.

    `LLM` prepares requests on it while the model runs. The loop needs a separate thread because the caller's
    thread may already run one, as in a notebook.
    """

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
        """Cancels the unfinished coroutines, and waits for the thread to end."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def start(self, job: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedules a coroutine on the background loop, and returns a future for the result."""
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def in_order(self, jobs: Iterable[Coroutine[Any, Any, T]], distance: int) -> Iterator[T]:
        """Yields the results of `jobs` in order, with at most `distance` jobs started and not yet yielded."""
        started: deque[Future[T]] = deque()
        for job in jobs:
            started.append(self.start(job))
            if len(started) >= distance:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
