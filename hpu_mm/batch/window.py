"""Runs a batch's jobs concurrently within a sliding window, and hands on their results in order."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.02  # The limit on unfinished jobs is read again this often, as it may have risen.


async def run_in_order(
    jobs: Iterator[Coroutine[Any, Any, T]],
    deliver: Callable[[T], None],
    max_open: int,
    max_unfinished: Callable[[int], int],
) -> None:
    """Runs `jobs`, and delivers each result as soon as it and all before it are there.

    A job is open from its start to its delivery. Only an unfinished job holds decoded media, so those have a
    limit of their own, which `max_unfinished` gives for the number of deliveries so far. If a job or a
    delivery raises, the other jobs are cancelled.
    """
    window: deque[asyncio.Task[T]] = deque()
    unfinished: set[asyncio.Task[T]] = set()
    job_ended = asyncio.Event()
    has_more = True
    num_delivered = 0

    def on_end(task: asyncio.Task[T]) -> None:
        unfinished.remove(task)
        job_ended.set()

    try:
        while has_more or window:
            while window and window[0].done():
                deliver(window.popleft().result())
                num_delivered += 1
            while has_more and len(window) < max_open and len(unfinished) < max_unfinished(num_delivered):
                if (job := next(jobs, None)) is None:
                    has_more = False
                else:
                    window.append(task := asyncio.create_task(job))
                    unfinished.add(task)
                    task.add_done_callback(on_end)
            if has_more and len(window) < max_open:
                # Waiting on the jobs themselves would cost time for each of them whenever one ends.
                job_ended.clear()
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(job_ended.wait(), _POLL_SECONDS)
            elif window:
                await asyncio.wait([window[0]])
    finally:
        for task in window:
            task.cancel()
        await asyncio.gather(*window, return_exceptions=True)
