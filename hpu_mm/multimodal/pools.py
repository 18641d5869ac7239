"""This module runs request preparation in thread pools that are separated by the cost of a job.

A cheap request therefore never waits behind a costly one. Each pool has a memory budget, and a job stops
early when its request ends.
"""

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

# This limits the threads of each pool, and also the number of decoder processes.
MAX_PARALLEL_JOBS = min(max(2, os.cpu_count() or 1), 16)
PIXELS_PER_CHAR = 16  # Tokenizing one character takes about as much memory as decoding this many pixels.
QUICK_WORK = 2**27  # Decoding this many pixels takes about a second.
TOO_SLOW = "the image takes too long to decode; save it again as a PNG or a JPEG"
_SHORT_TEXT_PIXELS = PIXELS_PER_CHAR * 2**16
_LONG_TEXT_PIXELS = PIXELS_PER_CHAR * 2**22
_SMALL_MEDIA_PIXELS = 2**24  # A phone's photo has fewer pixels than this.


class JobCost(NamedTuple):
    """A job cost estimates a job's memory and work in pixels. An audio sample counts as one pixel."""

    memory: int = 0  # This counts the pixels that the job holds at once.
    work: int = 0  # This counts the pixels that the job decodes in total, where that exceeds `memory`.
    is_text: bool = False

    @classmethod
    def of_text(cls, chars: int, work: int = 0) -> "JobCost":
        """Returns the cost of parsing, templating or tokenizing a text of `chars` characters."""
        return cls(PIXELS_PER_CHAR * chars, work, is_text=True)


class _CurrentJob(threading.local):
    """This class holds the conditions under which the job on the current thread must stop."""

    cancelled: threading.Event | None = None
    cpu_deadline = math.inf  # This is a value of `time.thread_time()`.


_job = _CurrentJob()


def raise_if_cancelled() -> None:
    """Raises `RequestError` if the current job's request has ended or its CPU deadline has passed.

    Python cannot kill a thread, so decoders call this function whenever they read from a file.
    """
    if _job.cancelled and _job.cancelled.is_set():
        raise RequestError("the request has ended")
    if _job.cpu_deadline < math.inf and time.thread_time() > _job.cpu_deadline:
        raise RequestError(TOO_SLOW)


@contextmanager
def cpu_deadline(seconds: float) -> Iterator[None]:
    """Makes `raise_if_cancelled` raise once the block has used `seconds` of the thread's CPU time.

    This stops a slow image whose header looks ordinary, such as a PNG of millions of empty chunks.
    """
    _job.cpu_deadline = time.thread_time() + seconds
    try:
        yield
    finally:
        _job.cpu_deadline = math.inf


class _Pool:
    """A pool runs jobs in arrival order within a memory budget. A job above the whole budget runs alone."""

    def __init__(self, name: str, threads: int, budget_pixels: int) -> None:
        self.executor = ThreadPoolExecutor(threads, f"hpu-mm {name}")
        self._budget_pixels = budget_pixels
        self._reserved_pixels = 0
        # One job at a time waits for memory, so that a stream of small jobs cannot starve a large one.
        self._turnstile = threading.Lock()
        self._memory_freed = threading.Condition()

    def run(self, pixels: int, cancelled: threading.Event, job: Callable[..., T], *args: Any) -> T:
        """Runs `job` on the calling thread, once `pixels` of the pool's budget are free."""
        _job.cancelled = cancelled
        with self._reserve(pixels):
            try:
                raise_if_cancelled()
                return job(*args)
            except Exception as error:
                _clear_tracebacks(error)
                raise

    @contextmanager
    def _reserve(self, pixels: int) -> Iterator[None]:
        with self._turnstile, self._memory_freed:
            self._memory_freed.wait_for(
                lambda: not self._reserved_pixels or self._reserved_pixels + pixels <= self._budget_pixels
            )
            self._reserved_pixels += pixels
        try:
            yield
        finally:
            with self._memory_freed:
                self._reserved_pixels -= pixels
                self._memory_freed.notify()


def _clear_tracebacks(error: BaseException | None) -> None:
    """Drops the local variables of an error's stack frames, which would keep decoded pixels alive."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class WorkerPools:
    """This class owns four thread pools: for short text, long text, small media and large media."""

    def __init__(self, max_decode_pixels: int) -> None:
        self._short_text = _Pool("short text", 4, 4 * _SHORT_TEXT_PIXELS)
        self._long_text = _Pool("long text", MAX_PARALLEL_JOBS, _LONG_TEXT_PIXELS)
        self._small_media = _Pool("small media", MAX_PARALLEL_JOBS, max_decode_pixels // 3)
        self._large_media = _Pool("large media", MAX_PARALLEL_JOBS, max_decode_pixels * 2 // 3)

    async def run(self, cost: JobCost, job: Callable[..., T], *args: Any) -> T:
        """Runs `job(*args)` in the pool that suits `cost`, and returns its result.

        If the awaiting task is cancelled, the job stops at its next `raise_if_cancelled`, and it keeps its
        share of the memory budget until then.
        """
        if cost.is_text:
            pool = self._short_text if max(cost.memory, cost.work) <= _SHORT_TEXT_PIXELS else self._long_text
        else:
            is_small = cost.memory <= _SMALL_MEDIA_PIXELS and cost.work <= QUICK_WORK
            pool = self._small_media if is_small else self._large_media
        cancelled = threading.Event()
        try:
            return await asyncio.wrap_future(
                pool.executor.submit(pool.run, cost.memory, cancelled, job, *args)
            )
        finally:
            cancelled.set()
