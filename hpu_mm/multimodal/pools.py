"""Threads for preparing requests, in pools by cost, so that a cheap request never waits for a costly one."""

import asyncio
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from hpu_mm.errors import RequestError

T = TypeVar("T")

PIXELS_PER_CHAR = 16  # tokenizing takes about that much more memory than decoding
_SHORT_TEXT_PIXELS = PIXELS_PER_CHAR * 2**16
_LONG_TEXT_PIXELS = PIXELS_PER_CHAR * 2**22
_SMALL_PIXELS = 2**24  # a phone's photo is below it
_QUICK_WORK = 2**27  # about a second


class JobCost(NamedTuple):
    """In pixels. A sample of audio, or a byte of a file, counts as one."""

    memory: int = 0  # held at once
    work: int = 0  # decoded in all, where that is more
    is_text: bool = False

    @classmethod
    def of_text(cls, chars: int, work: int = 0) -> "JobCost":
        return cls(PIXELS_PER_CHAR * chars, work, is_text=True)


class _Job(threading.local):
    abandoned: threading.Event | None = None
    cpu_deadline = math.inf


_job = _Job()


def raise_if_cancelled() -> None:
    """Decoders pass here as they read, which is where a job can be stopped."""
    if _job.abandoned and _job.abandoned.is_set():
        raise RequestError("its request has ended")
    if _job.cpu_deadline < math.inf and time.thread_time() > _job.cpu_deadline:
        raise RequestError("it takes too long to decode; save it again, as a PNG or a JPEG")


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    _job.cpu_deadline = time.thread_time() + seconds
    try:
        yield
    finally:
        _job.cpu_deadline = math.inf


class _Pool:
    """First come, first served. A job above the whole budget runs alone."""

    def __init__(self, name: str, threads: int, budget: int) -> None:
        self.executor = ThreadPoolExecutor(threads, f"hpu-mm {name}")
        self._budget = budget
        self._held = 0
        self._turnstile = threading.Lock()  # so that small jobs cannot starve a large one
        self._freed = threading.Condition()

    def run(self, pixels: int, abandoned: threading.Event, job: Callable[..., T], *args: Any) -> T:
        _job.abandoned = abandoned
        with self._holding(pixels):
            try:
                raise_if_cancelled()
                return job(*args)
            except Exception as error:
                _drop_frames(error)
                raise

    @contextmanager
    def _holding(self, pixels: int) -> Iterator[None]:
        with self._turnstile, self._freed:
            self._freed.wait_for(lambda: not self._held or self._held + pixels <= self._budget)
            self._held += pixels
        try:
            yield
        finally:
            with self._freed:
                self._held -= pixels
                self._freed.notify()


def _drop_frames(error: BaseException | None) -> None:
    """A traceback would keep the decoded pixels alive, outside the budget."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class WorkerPools:
    def __init__(self, max_decode_pixels: int) -> None:
        threads = min(max(2, os.cpu_count() or 1), 16)
        self._short_text = _Pool("short text", 4, 4 * _SHORT_TEXT_PIXELS)
        self._long_text = _Pool("long text", threads, _LONG_TEXT_PIXELS)
        self._small = _Pool("small media", threads, max_decode_pixels // 3)
        self._large = _Pool("large media", threads, max_decode_pixels * 2 // 3)

    async def run(self, cost: JobCost, job: Callable[..., T], *args: Any) -> T:
        """Cancelling ends the job at its next `raise_if_cancelled`. Until then, it keeps its share."""
        if cost.is_text:
            pool = self._short_text if max(cost.memory, cost.work) <= _SHORT_TEXT_PIXELS else self._long_text
        else:
            pool = self._small if cost.memory <= _SMALL_PIXELS and cost.work <= _QUICK_WORK else self._large
        abandoned = threading.Event()
        try:
            return await asyncio.wrap_future(
                pool.executor.submit(pool.run, cost.memory, abandoned, job, *args)
            )
        finally:
            abandoned.set()
