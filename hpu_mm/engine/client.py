"""The engine client lets event loops submit requests to a core that runs in another process."""

import asyncio
import itertools
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from hpu_mm import env
from hpu_mm.config import EngineConfig
from hpu_mm.engine import protocol
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.engine.loop import as_failure
from hpu_mm.engine.process import CoreProcess, CoreThread
from hpu_mm.engine.streams import TOKENS_PER_MERGED_DELTA, Delta, Stream, join_deltas
from hpu_mm.errors import EngineError
from hpu_mm.outputs import CompletionOutput
from hpu_mm.request import Request

if TYPE_CHECKING:
    from hpu_mm.engine.completion import Completion
    from hpu_mm.worker.worker import StartupReport


class EngineClient:
    """The client owns the core's process, and streams each request's output to the loop that submitted it.

    One thread of the client handles the core's replies and the callers' submissions in the order of their
    arrival, so the output processor needs no lock. Any thread may call the public methods.
    """

    def __init__(self, config: EngineConfig) -> None:
        """Starts the core's process and reads the model's config. No weights are loaded before `start`."""
        # This event is set when start-up has ended, whether or not it succeeded.
        self.started = threading.Event()
        self.failure: Exception | None = None
        self.report: StartupReport | None = None
        self.stats: dict[str, Any] = {}  # Figures that come from the ranks may be a second old.
        # The client's thread calls this after each step, with the answers that changed.
        self.on_step: Callable[[list[Completion]], None] = lambda answers: None
        self._refusal: str | None = None  # the reason for refusing new requests while the core still runs
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards `failure`, `_refusal`, `_open_streams` and `_calls`
        self._open_streams: dict[Stream, int] = {}  # how many of each stream's requests are unfinished
        self._streams: dict[str, tuple[Stream, int]] = {}  # each request's stream and position, by its id
        self._calls: dict[int, Future[None]] = {}
        self._numbers = itertools.count()
        self._heard_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="hpu-mm client", daemon=True)
        self._core, builder = _open_core(config, lambda reply: self._tasks.put(partial(self._handle, reply)))
        self.processor = builder.processor

    def start(self) -> None:
        """Tells the core to load the model and warm up, and returns without waiting for it."""
        # This module imports torch, which must be imported after the device has been set up.
        from hpu_mm.engine.output_processor import OutputProcessor

        send = self._core.send
        self._outputs = OutputProcessor(
            self.processor.tokenizer,
            self.processor.spec.vocab_size,
            lambda *arguments: send(protocol.Add(*arguments)),
            lambda *arguments: send(protocol.Abort(*arguments)),
        )
        send(protocol.Start())
        self._thread.start()
        self.processor.load_tables()

    def wait_until_ready(self) -> None:
        """Blocks until warm-up has ended, and raises the error if the core has failed."""
        self.started.wait()
        if self.failure:
            raise self.failure

    @property
    def is_ready(self) -> bool:
        return self.started.is_set() and self.failure is None

    @property
    def silent_seconds(self) -> float:
        """Returns the seconds since a warm core last replied. Heartbeats keep this low while it is idle."""
        return time.monotonic() - self._heard_at if self.is_ready else 0.0

    def new_client(self) -> int:
        """Returns a new client number. Requests with one number share a quota of the running sequences."""
        return next(self._numbers)

    def submit(
        self, requests: Sequence[Request], client: int | None = None, is_streamed: bool = True
    ) -> Stream:
        """Queues requests, and returns the stream of their deltas.

        Requests with the same `client` number share a quota of the running sequences, and by default each
        call gets a new number. With `is_streamed` False, a delta covers many tokens, which saves the event
        loop most of its work. The caller must be on an event loop, and a stopped engine raises `EngineError`.
        """
        stream = Stream(
            sum(request.params.n for request in requests),
            1 if is_streamed else TOKENS_PER_MERGED_DELTA,
            lambda stream: self._tasks.put(partial(self._abort, stream)),
        )
        client = self.new_client() if client is None else client
        with self._lock:
            self._require_open()
            self._open_streams[stream] = len(requests)
            self._tasks.put(partial(self._add, requests, stream, time.time(), client))
        return stream

    async def answer(self, request: Request, client: int | None = None) -> CompletionOutput:
        """Runs a request with `n` of 1 to its end, and returns its output. Cancelling aborts the request.

        If the request alone fails, nothing is raised, and the output has the finish reason "error".
        """
        stream = self.submit([request], client, is_streamed=False)
        try:
            return join_deltas([delta.output async for delta in stream])
        finally:
            stream.abort()

    async def call(self, method: Literal["start_profile", "stop_profile"]) -> None:
        """Runs a method of the core between two steps, and raises what it raised."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        with self._lock:
            self._require_open()
            self._calls[call_id := next(self._numbers)] = done
        self._core.send(protocol.Call(call_id, method))
        await asyncio.wrap_future(done)

    def cut_off(self, cause: str) -> None:
        """Ends every open request with an `EngineError` at once, and refuses later ones."""
        with self._lock:
            self._refusal = cause
            streams = list(self._open_streams)
        for stream in streams:
            stream.abort()
            stream.put(EngineError(cause))

    def close(self) -> None:
        """Ends the core's process. Open requests get an `EngineError`."""
        is_warm = self.report is not None
        self._tasks.put(partial(self._fail, EngineError("the engine is closed")))
        if self._thread.is_alive():
            self._thread.join()
        self._core.close(is_warm)

    def _require_open(self) -> None:
        if cause := self.failure or self._refusal:
            raise EngineError(str(cause))

    def _run(self) -> None:
        try:
            while self.failure is None:
                self._tasks.get()()
        except BaseException as error:
            self._fail(as_failure(error))

    def _handle(self, reply: protocol.Reply) -> None:
        self._heard_at = time.monotonic()
        match reply:
            case protocol.Stepped(updates, stats):
                self.stats = self.stats | stats
                self._publish(self._outputs.process(updates))
            case protocol.Ready():
                self.report, self.stats = reply
                self.started.set()
            case protocol.Undeliverable(request_id, error):
                self._publish(self._outputs.abort(request_id, error))
            case protocol.CallDone(call_id, call_error):
                with self._lock:
                    done = self._calls.pop(call_id)
                if call_error:
                    done.set_exception(call_error)
                else:
                    done.set_result(None)
            case protocol.Failed(failure):
                self._fail(failure)

    def _add(self, requests: Sequence[Request], stream: Stream, arrival_time: float, client: int) -> None:
        stream.results = [self._outputs.add(request, arrival_time, client) for request in requests]
        for position, result in enumerate(stream.results):
            self._streams[result.request_id] = stream, position

    def _abort(self, stream: Stream) -> None:
        self._publish(
            [answer for result in stream.results for answer in self._outputs.abort(result.request_id)]
        )

    def _publish(self, answers: list["Completion"]) -> None:
        """Sends the new output of these answers to their streams, and forgets finished requests."""
        self.on_step(answers)
        deltas: list[tuple[Stream, Delta | Exception]] = []
        for answer in answers:
            stream, position = self._streams[answer.result.request_id]
            if answer.output.finish_reason or answer.num_unsent_tokens >= stream.min_tokens:
                deltas.append((stream, Delta(position, answer.take_delta(), answer.error)))
        for request_id in {
            answer.result.request_id for answer in answers if answer.result.metrics.finished_time
        }:
            stream, _ = self._streams.pop(request_id)
            with self._lock:
                self._open_streams[stream] -= 1
                if not self._open_streams[stream]:
                    del self._open_streams[stream]
        _deliver(deltas)

    def _fail(self, failure: Exception) -> None:
        """Records why the core has stopped, and gives that error to every open stream and call."""
        with self._lock:
            self.failure = failure
        _deliver([(stream, EngineError(str(failure))) for stream in self._open_streams])
        for done in self._calls.values():
            done.set_exception(EngineError(str(failure)))
        self.started.set()


def _open_core(
    config: EngineConfig, on_reply: Callable[[protocol.Reply], None]
) -> tuple[CoreProcess | CoreThread, EngineBuilder]:
    """Starts the core, and returns its handle and the builder that holds this process's `Processor`.

    The core's process, if it has one, starts first, so that both processes import torch at the same time.
    """
    if not env.core_has_own_process():
        builder = EngineBuilder(config)
        return CoreThread(builder, on_reply), builder
    process = CoreProcess(config, on_reply)
    try:
        return process, EngineBuilder(config, opens_device=False)
    except BaseException:
        process.close(is_warm=False)
        raise


def _deliver(deltas: list[tuple[Stream, Delta | Exception]]) -> None:
    """Hands deltas to their streams' event loops. Waking a loop is a system call, so each is woken once."""
    by_loop = defaultdict(list)
    for entry in deltas:
        by_loop[entry[0].loop].append(entry)
    for loop, entries in by_loop.items():
        with suppress(RuntimeError):  # The loop has been closed, so nobody reads these streams.
            loop.call_soon_threadsafe(_put_all, entries)


def _put_all(entries: list[tuple[Stream, Delta | Exception]]) -> None:
    for stream, delta in entries:
        stream.put(delta)
