"""Runs many asynchronous jobs, a bounded number at a time."""

import asyncio
from collections.abc import Awaitable, Callable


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
