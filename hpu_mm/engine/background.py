"""The engine in a thread of its own, which streams each request's progress to an event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from hpu_mm.errors import EngineError, HpuMmError
from hpu_mm.outputs import CompletionOutput, RequestOutput
from hpu_mm.request import Request

if TYPE_CHECKING:
    from hpu_mm.engine.core import Engine, Sample

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0  # between checks of the ranks, and between readings of their figures


class Stream:
    """What each answer gains, as `CompletionOutput`s that hold only the new text and tokens.

    Once it has ended, `result` is the whole. Before that, only its prompt fields are safe to read.
    """

    result: RequestOutput

    def __init__(self, request: Request, abort: Callable[["Stream"], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.params, self.prompt_tokens = request.params, len(request.token_ids)
        self.news: asyncio.Queue[CompletionOutput | Exception] = asyncio.Queue()
        self.unfinished = request.params.n
        self._abort = abort

    async def __aiter__(self) -> AsyncIterator[CompletionOutput]:
        while self.unfinished:
            if isinstance(news := await self.news.get(), Exception):
                self.unfinished = 0
                raise news
            self.unfinished -= news.finish_reason is not None
            yield news

    async def whole(self) -> RequestOutput:
        async for _ in self:
            pass
        return self.result

    def abort(self) -> None:
        if self.unfinished:
            self._abort(self)


class BackgroundEngine:
    def __init__(self, start: Callable[[], "Engine"]) -> None:
        self.started = threading.Event()  # also if start-up failed
        self.failure: Exception | None = None
        # Called in the engine's thread.
        self.on_step: Callable[[list[Sample]], None] = lambda samples: None
        self._engine: Engine | None = None
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: set[Stream] = set()
        self._streams: dict[str, Stream] = {}
        self._lock = threading.Lock()
        self._stats: dict[str, Any] = {}
        self._thread = threading.Thread(target=self._run, args=(start,), name="hpu-mm engine", daemon=True)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        return self.started.is_set() and self.failure is None

    def wait_until_ready(self) -> None:
        self.started.wait()
        if self.failure:
            raise self.failure

    def stats(self) -> dict[str, Any]:
        """It never waits for a step, so the runner's figures may be a second old."""
        engine = self._engine
        return self._stats | (engine.counters() if engine else {})

    def submit(self, request: Request) -> Stream:
        stream = Stream(request, lambda stream: self._inbox.put(partial(self._abort, stream)))
        with self._lock:
            if self.failure:
                raise EngineError(str(self.failure))
            self._open.add(stream)
        self._inbox.put(partial(self._add, request, stream))
        return stream

    def close(self) -> None:
        self._inbox.put(None)
        if self.started.is_set():
            self._thread.join()

    def _run(self, start: Callable[[], "Engine"]) -> None:
        failure: Exception = EngineError("the engine is closed")
        try:
            self._engine = start()
            self._stats = self._engine.stats()
            self.started.set()
            self._serve(self._engine)
        except (HpuMmError, EngineError) as error:
            failure = error
        except BaseException as error:
            logger.exception("The engine died")
            failure = EngineError(f"the engine died: {type(error).__name__}: {error}")
        with self._lock:
            self.failure, streams, self._open = failure, self._open, set()
        self._deliver([(stream, EngineError(str(failure))) for stream in streams])
        if self._engine:
            self._engine.executor.close()
        self._engine = None
        self.started.set()

    def _serve(self, engine: "Engine") -> None:
        read_at = time.monotonic()
        while True:
            try:
                while True:
                    if (task := self._inbox.get(not engine.has_work, _IDLE_SECONDS)) is None:
                        return
                    task()
            except queue.Empty:
                pass
            if not engine.has_work:
                engine.executor.check()
                continue
            samples = engine.step()
            if not engine.has_work or time.monotonic() - read_at > _IDLE_SECONDS:
                self._stats, read_at = engine.stats(), time.monotonic()
            self._publish(samples)

    def _add(self, request: Request, stream: Stream) -> None:
        assert self._engine is not None
        stream.result = self._engine.add(request)
        self._streams[stream.result.request_id] = stream

    def _abort(self, stream: Stream) -> None:
        assert self._engine is not None
        self._publish(self._engine.abort(stream.result.request_id))

    def _publish(self, samples: list["Sample"]) -> None:
        samples = list({id(sample.completion): sample for sample in samples}.values())
        self.on_step(samples)
        news = [
            (self._streams[sample.result.request_id], sample.completion.take_news()) for sample in samples
        ]
        for sample in samples:
            if sample.result.metrics.finished_time and (
                stream := self._streams.pop(sample.result.request_id, None)
            ):
                with self._lock:
                    self._open.discard(stream)
        self._deliver(news)

    def _deliver(self, news: list[tuple[Stream, Any]]) -> None:
        """Waking a loop is a system call, so each is woken once."""
        by_loop = defaultdict(list)
        for entry in news:
            by_loop[entry[0].loop].append(entry)
        for loop, entries in by_loop.items():
            with suppress(RuntimeError):  # it has been closed
                loop.call_soon_threadsafe(_put_all, entries)


def _put_all(entries: list[tuple[Stream, Any]]) -> None:
    for stream, news in entries:
        stream.news.put_nowait(news)
