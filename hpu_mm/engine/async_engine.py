"""The engine in a thread of its own, which streams each request's progress to an event loop."""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.engine.streams import Delta, Stream, joined
from hpu_mm.engine.windows import WindowJoiner
from hpu_mm.errors import EngineError, HpuMmError
from hpu_mm.outputs import CompletionOutput
from hpu_mm.request import Request

if TYPE_CHECKING:
    from hpu_mm.engine.core import Engine, SequenceState
    from hpu_mm.worker.worker import StartupReport

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0  # between checks of the ranks, and between readings of their figures
_MASK_TIMEOUT_SECONDS = 0.02


class AsyncEngine:
    def __init__(self, builder: EngineBuilder) -> None:
        self.frontend = builder.frontend
        self.frontend.requests.load_tables()  # or else the first request would, while it held the GIL
        self.started = threading.Event()  # also if start-up failed
        self.failure: Exception | None = None
        self._refusal: str | None = None  # why it takes no more requests, although it has not failed
        # Called in the engine's thread.
        self.on_step: Callable[[list[SequenceState]], None] = lambda states: None
        self._engine: Engine | None = None
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: set[Stream] = set()
        self._streams: dict[str, tuple[Stream, int]] = {}  # by request id, with its place in the stream
        self._clients = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()
        self._lock = threading.Lock()
        self._stats: dict[str, Any] = {}
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._run, args=(builder,), name="hpu-mm engine", daemon=True)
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

    @property
    def report(self) -> "StartupReport | None":
        return engine.report if (engine := self._engine) else None

    @property
    def step_seconds(self) -> float:
        """How long the step under way has taken so far."""
        return time.monotonic() - started if (started := self._step_started) else 0.0

    async def between_steps(self, function: Callable[["Engine"], None]) -> None:
        """Runs it in the engine's thread."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def run() -> None:
            assert self._engine is not None
            try:
                function(self._engine)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._inbox.put(run)
        await asyncio.wrap_future(done)

    def new_client(self) -> int:
        return next(self._clients)

    def submit(self, requests: Sequence[Request], client: int | None = None) -> Stream:
        """By default, they count as a client of their own."""
        stream = Stream(requests, lambda stream: self._inbox.put(partial(self._abort, stream)))
        with self._lock:
            if cause := self.failure or self._refusal:
                raise EngineError(str(cause))
            self._open.add(stream)
        self._inbox.put(partial(self._add, requests, stream, self.new_client() if client is None else client))
        return stream

    def submit_windows(self, windows: Sequence[Request]) -> Stream:
        """One prompt. The windows of a long recording run one after another, and read as one request."""
        client = self.new_client()
        current = self.submit(windows[:1], client)
        if len(windows) == 1:
            return current
        is_aborted = False

        def abort(_: Stream) -> None:
            nonlocal is_aborted
            is_aborted = True
            current.abort()

        async def relay() -> None:
            nonlocal current
            joiner = WindowJoiner(windows[0].params.n)
            try:
                for following in [*windows[1:], None]:
                    async for _, output, error in current:
                        stream.results = stream.results or current.results
                        if delta := joiner.add(output, is_last_window=following is None):
                            stream.put(Delta(0, delta, error))
                    if following is None or not joiner.unfinished:
                        return
                    current = self.submit([following], client)
                    if is_aborted:
                        current.abort()
            except EngineError as error:
                stream.put(error)

        stream = Stream(windows[:1], abort)
        self._tasks.add(task := asyncio.create_task(relay()))
        task.add_done_callback(self._tasks.discard)
        return stream

    async def answer(self, request: Request, client: int | None = None) -> CompletionOutput:
        """The whole of a request's only answer. Cancelling aborts it."""
        stream = self.submit([request], client)
        output = CompletionOutput(0, "", [], None, None)
        try:
            async for delta in stream:
                output = joined(output, delta.output)
        finally:
            stream.abort()
        return output

    def cut_off(self, cause: str) -> None:
        """Ends every open request with an `EngineError` at once, and refuses later ones."""
        with self._lock:
            self._refusal = cause
            streams = list(self._open)
        for stream in streams:
            stream.abort()
            stream.put(EngineError(cause))

    def close(self) -> None:
        self._inbox.put(None)
        if self.started.is_set():
            self._thread.join()

    def _run(self, builder: EngineBuilder) -> None:
        failure: Exception = EngineError("the engine is closed")
        try:
            self._engine = builder.build()
            self._engine.mask_timeout = _MASK_TIMEOUT_SECONDS
            self._stats = self._engine.stats()
            self.started.set()
            self._serve(self._engine)
        except (HpuMmError, EngineError) as error:
            failure = error
        except BaseException as error:
            logger.exception("The engine died")
            failure = EngineError(f"the engine died: {type(error).__name__}: {error}")
        with self._lock:
            self.failure = failure
            streams = self._open
            self._open = set()
        self._deliver([(stream, EngineError(str(failure))) for stream in streams])
        if self._engine:
            self._engine.close()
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
                engine.executor.check_health()
                continue
            self._step_started = time.monotonic()
            states = engine.step()
            self._step_started = None
            if not engine.has_work or time.monotonic() - read_at > _IDLE_SECONDS:
                self._stats = engine.stats()
                read_at = time.monotonic()
            self._publish(states)

    def _add(self, requests: Sequence[Request], stream: Stream, client: int) -> None:
        assert self._engine is not None
        now = time.time()
        stream.results = [self._engine.add(request, now, client) for request in requests]
        for place, result in enumerate(stream.results):
            self._streams[result.request_id] = stream, place

    def _abort(self, stream: Stream) -> None:
        engine = self._engine
        assert engine is not None
        self._publish([state for result in stream.results for state in engine.abort(result.request_id)])

    def _publish(self, states: list["SequenceState"]) -> None:
        states = list({id(state.completion): state for state in states}.values())
        self.on_step(states)
        deltas = []
        for _, completion, result in states:
            stream, place = self._streams[result.request_id]
            deltas.append((stream, Delta(place, completion.take_delta(), completion.error)))
        for request_id in {state.result.request_id for state in states if state.result.metrics.finished_time}:
            stream, _ = self._streams.pop(request_id)
            if not any(result.request_id in self._streams for result in reversed(stream.results)):
                with self._lock:
                    self._open.discard(stream)
        self._deliver(deltas)

    def _deliver(self, deltas: list[tuple[Stream, Any]]) -> None:
        """Waking a loop is a system call, so each is woken once."""
        by_loop = defaultdict(list)
        for entry in deltas:
            by_loop[entry[0].loop].append(entry)
        for loop, entries in by_loop.items():
            with suppress(RuntimeError):  # it has been closed
                loop.call_soon_threadsafe(_put_all, entries)


def _put_all(entries: list[tuple[Stream, Any]]) -> None:
    for stream, delta in entries:
        stream.put(delta)
