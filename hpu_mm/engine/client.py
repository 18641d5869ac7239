"""The engine client lets event loops submit requests to cores that run in other processes."""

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
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from hpu_mm.config import EngineConfig
from hpu_mm.engine import protocol
from hpu_mm.engine.loop import as_failure
from hpu_mm.engine.parallel.group import WATCH_SECONDS, EngineGroup
from hpu_mm.engine.parallel.member import Member
from hpu_mm.engine.parallel.stats import summed
from hpu_mm.engine.streams import TOKENS_PER_MERGED_DELTA, Delta, Stream, delta_interval, join_deltas
from hpu_mm.errors import ComputeError, EngineError
from hpu_mm.outputs import CompletionOutput
from hpu_mm.request import Request

if TYPE_CHECKING:
    from hpu_mm.engine.completion import Completion
    from hpu_mm.worker.worker import StartupReport

_ALL_RESTARTING = "every engine is restarting; try again shortly"


class _Submitted(NamedTuple):
    """This record says where an open request's output goes, and which engine the request went to."""

    stream: Stream
    position: int  # the request's position among those of the stream
    engine: Member


class EngineClient:
    """The client owns a group of engines, and streams each request's output to the loop that submitted it.

    One thread of the client handles the engines' replies and the callers' submissions in the order of their
    arrival, so neither the output processor nor the group needs a lock. Any thread may call the public
    methods. Requests are numbered in that order, so a seeded run draws alike with any number of engines.
    """

    def __init__(self, config: EngineConfig) -> None:
        """Starts the engines' processes and reads the model's config. Only `start` loads any weights."""
        # This event is set when start-up has ended, whether or not it succeeded.
        self.started = threading.Event()
        self.failure: Exception | None = None  # An engine that is being restarted does not set this.
        # The client's thread calls this after each step, with the engine and the answers that changed.
        self.on_step: Callable[[Member, list[Completion]], None] = lambda engine, answers: None
        self._refusal: str | None = None  # the reason for refusing new requests while the engines still run
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards `failure`, `_refusal`, `_open_streams` and `_calls`
        self._open_streams: dict[Stream, int] = {}  # how many of each stream's requests are unfinished
        self._submitted: dict[str, _Submitted] = {}  # by request id
        self._calls: dict[int, tuple[Member, Future[None]]] = {}
        self._numbers = itertools.count()
        self._thread = threading.Thread(target=self._run, name="hpu-mm client", daemon=True)
        self._group = EngineGroup(config, lambda *reply: self._tasks.put(partial(self._handle, *reply)))
        self.engines: Sequence[Member] = self._group.members
        self.processor = self._group.processor

    def start(self) -> None:
        """Tells the engines to load the model and warm up, and returns without waiting for them."""
        # This module imports torch, which must be imported after the device has been set up.
        from hpu_mm.engine.output_processor import OutputProcessor

        self._outputs = OutputProcessor(
            self.processor.tokenizer, self.processor.spec.vocab_size, self._group.add, self._group.abort
        )
        self._group.start()
        self._thread.start()
        self.processor.load_tables()

    def wait_until_ready(self) -> None:
        """Blocks until every engine has been warm, and raises the error if the group has failed."""
        self.started.wait()
        if self.failure:
            raise self.failure

    @property
    def is_ready(self) -> bool:
        """Returns whether start-up has succeeded, and at least one engine is serving."""
        return self.started.is_set() and self.failure is None and bool(self._group.serving)

    @property
    def why_not_ready(self) -> str:
        if self.failure:
            return str(self.failure)
        return _ALL_RESTARTING if self.started.is_set() else "the engine is warming up; wait for /health"

    @property
    def is_hung(self) -> bool:
        """Returns whether all the serving engines have long been silent. An idle one sends heartbeats."""
        heard_at = max((engine.heard_at for engine in self._group.serving), default=time.monotonic())
        return time.monotonic() - heard_at > self._group.hung_seconds

    @property
    def report(self) -> "StartupReport | None":
        """Returns the first engine's report of its start-up, which the others' resemble."""
        return self.engines[0].report

    @property
    def stats(self) -> dict[str, Any]:
        """Returns the sums of the engines' statistics."""
        return self.engines[0].stats if len(self.engines) == 1 else summed(x.stats for x in self.engines)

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
        """Runs a method of every serving engine's core between two steps, and raises what any raised."""
        calls = []
        with self._lock:
            self._require_open()
            for engine in self._group.serving:
                done: Future[None] = Future()
                done.set_running_or_notify_cancel()
                self._calls[call_id := next(self._numbers)] = engine, done
                engine.send(protocol.Call(call_id, method))
                calls.append(asyncio.wrap_future(done))
        for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
            raise error

    def cut_off(self, cause: str) -> None:
        """Ends every open request with an `EngineError` at once, and refuses later ones."""
        with self._lock:
            self._refusal = cause
            streams = list(self._open_streams)
        for stream in streams:
            stream.abort()
            stream.put(EngineError(cause))

    def close(self) -> None:
        """Ends the engines' processes. Open requests get an `EngineError`."""
        self._tasks.put(partial(self._fail, EngineError("the engine is closed")))
        if self._thread.is_alive():
            self._thread.join()
        self._group.close()

    def _require_open(self) -> None:
        if cause := self.failure or self._refusal:
            raise EngineError(str(cause))

    def _run(self) -> None:
        try:
            while self.failure is None:
                with suppress(queue.Empty):
                    self._tasks.get(timeout=WATCH_SECONDS)()
                for engine, error in self._group.silence_errors():
                    self._restart(engine, error)
        except BaseException as error:
            self._fail(as_failure(error))

    def _handle(self, engine: Member, restarts: int, reply: protocol.Reply) -> None:
        if restarts != engine.restarts:
            return  # The reply comes from a process that has been given up.
        self._group.note(engine, reply)
        match reply:
            case protocol.Stepped(updates):
                self._publish(engine, self._outputs.process(updates))
            case protocol.Ready() if all(member.report for member in self.engines):
                self.started.set()
            case protocol.Undeliverable(request_id, error):
                self._publish(engine, self._outputs.abort(request_id, error))
            case protocol.CallDone(call_id, call_error):
                with self._lock:
                    _, done = self._calls.pop(call_id)
                if call_error:
                    done.set_exception(call_error)
                else:
                    done.set_result(None)
            case protocol.Failed(failure):
                self._restart(engine, failure)

    def _add(self, requests: Sequence[Request], stream: Stream, arrival_time: float, client: int) -> None:
        if not self._group.serving:
            with self._lock:
                del self._open_streams[stream]
            _deliver([(stream, EngineError(self.why_not_ready))])
            return
        stream.results = [self._outputs.add(request, arrival_time, client) for request in requests]
        for position, result in enumerate(stream.results):
            engine = self._group.engine_of(result.request_id)
            self._submitted[result.request_id] = _Submitted(stream, position, engine)

    def _abort(self, stream: Stream) -> None:
        for result in stream.results:
            if submitted := self._submitted.get(result.request_id):
                self._publish(submitted.engine, self._outputs.abort(result.request_id))

    def _publish(self, engine: Member, answers: list["Completion"]) -> None:
        """Sends the new output of these answers to their streams, and forgets finished requests."""
        self.on_step(engine, answers)
        deltas: list[tuple[Stream, Delta | Exception]] = []
        now, interval = time.monotonic(), delta_interval(len(answers) * len(self.engines))
        for answer in answers:
            if now < answer.next_delta_time and not answer.output.finish_reason:
                continue
            stream, position, _ = self._submitted[answer.result.request_id]
            if answer.output.finish_reason or answer.num_unsent_tokens >= stream.min_tokens:
                answer.next_delta_time = now + interval
                deltas.append((stream, Delta(position, answer.take_delta(), answer.error)))
        for request_id in {
            answer.result.request_id for answer in answers if answer.result.metrics.finished_time
        }:
            stream = self._submitted.pop(request_id).stream
            with self._lock:
                self._open_streams[stream] -= 1
                if not self._open_streams[stream]:
                    del self._open_streams[stream]
        _deliver(deltas)

    def _restart(self, engine: Member, cause: Exception) -> None:
        """Restarts a dead engine and ends the streams that it served, or raises the group's failure."""
        lost = self._group.restart(engine, cause)
        message = f"engine {engine.number} died and is restarting ({cause}); send the request again"
        error = ComputeError(message)
        answers = [answer for request_id in lost for answer in self._outputs.abort(request_id, error)]
        streams = {self._submitted[answer.result.request_id].stream for answer in answers}
        _deliver([(stream, EngineError(message)) for stream in streams])
        self._publish(engine, answers)
        for stream in streams:  # A call's other prompts may be running on other engines.
            self._abort(stream)
        self._end_calls([engine], message)

    def _fail(self, failure: Exception) -> None:
        """Records why the group has stopped, and gives that error to every open stream and call."""
        with self._lock:
            self.failure = failure
        _deliver([(stream, EngineError(str(failure))) for stream in self._open_streams])
        self._end_calls(self.engines, str(failure))
        self.started.set()

    def _end_calls(self, engines: Sequence[Member], cause: str) -> None:
        with self._lock:
            for call_id in [key for key, (engine, _) in self._calls.items() if engine in engines]:
                self._calls.pop(call_id)[1].set_exception(EngineError(cause))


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
