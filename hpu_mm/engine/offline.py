"""Runs the engine in the caller's thread, while other threads prepare its requests."""

import asyncio
import queue
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice

from hpu_mm.engine.local import Engine
from hpu_mm.inputs.processor import Draft
from hpu_mm.multimodal.sources import naming
from hpu_mm.outputs import CompletionOutput, RequestOutput, Transcript
from hpu_mm.request import Request
from hpu_mm.speech.transcription import Transcription
from hpu_mm.utils.concurrency import BackgroundLoop
from hpu_mm.utils.progress import Progress

_BATCHES_AHEAD = 8  # Requests are prepared this many prefill batches ahead of the engine.


def run_drafts(engine: Engine, drafts: list[Draft], progress: bool) -> list[RequestOutput]:
    """Runs drafts while other threads download and decode their media, and returns the results in order.

    It empties `drafts` to free memory.
    """

    async def finish(index: int, draft: Draft) -> Request:
        with naming("request", index):
            return await engine.processor.finish(draft)

    count = len(drafts)
    limits = engine.processor.limits
    distance = max(_BATCHES_AHEAD * limits.max_num_prefill_seqs, limits.max_num_seqs)
    # The requests are grouped by LoRA adapter, so that adapters are not swapped in and out of their slots all
    # the time.
    order = sorted(
        range(count), key=lambda index: (drafts[index].request.priority, drafts[index].request.adapter_key)
    )
    drafts[:] = [drafts[index] for index in reversed(order)]
    with BackgroundLoop() as background:
        requests = background.in_order((finish(index, drafts.pop()) for index in order), distance)
        results = dict(zip(order, run_requests(engine, requests, count, progress), strict=True))
    return [results[index] for index in range(count)]


def run_requests(
    engine: Engine, requests: Iterable[Request], count: int, progress: bool
) -> list[RequestOutput]:
    """Runs `count` requests to their end, and returns their results.

    Each step first waits for as many requests as it could admit, so timing cannot change the batches.
    """
    results: list[RequestOutput] = []
    pending = iter(requests)
    # All requests get one arrival time, so that the planner reads a recorded trace as an offline batch.
    arrival_time = time.time()
    # A single request has nothing else to count, so its progress is in tokens.
    total, unit = (None, "token") if count == 1 else (count, "request")
    counted = 0
    with _aborting(engine), Progress("Answering", total, unit, is_shown=progress, delay=1) as bar:
        while True:
            wanted = engine.processor.limits.max_num_prefill_seqs - len(engine.core.scheduler.waiting)
            results += (engine.add(request, arrival_time) for request in islice(pending, max(0, wanted)))
            if not engine.has_work:
                return results
            changed = engine.step()
            if total is None:
                counted = sum(len(output.token_ids) for output in results[0].outputs)
            else:
                counted += len({x.result.request_id for x in changed if x.result.metrics.finished_time})
            bar.advance(counted - bar.done)


def run_transcription(engine: Engine, job: Transcription, background: BackgroundLoop) -> Transcript:
    """Steps the engine while an opened transcription runs on `background`, and returns the transcript."""
    inbox: queue.SimpleQueue[tuple[Request, Future[CompletionOutput]] | None] = queue.SimpleQueue()
    answers: dict[str, Future[CompletionOutput]] = {}
    arrival_time = time.time()

    async def answer(request: Request) -> CompletionOutput:
        future: Future[CompletionOutput] = Future()
        future.set_running_or_notify_cancel()
        inbox.put((request, future))
        return await asyncio.wrap_future(future)

    async def transcribe(bar: Progress) -> Transcript:
        try:
            async for transcript in job.run(answer, 2 * engine.processor.limits.max_num_seqs):  # noqa: B007
                bar.advance()
            return transcript
        finally:
            inbox.put(None)

    with _aborting(engine), Progress("Transcribing", job.num_windows, "window", delay=1) as bar:
        transcript = background.start(transcribe(bar))
        while True:
            if engine.has_work and inbox.empty():
                for changed in engine.step():
                    if changed.result.finished and (future := answers.pop(changed.result.request_id, None)):
                        future.set_result(changed.result.outputs[0])
            elif entry := inbox.get():
                answers[engine.add(entry[0], arrival_time).request_id] = entry[1]
            else:
                return transcript.result()


@contextmanager
def _aborting(engine: Engine) -> Iterator[None]:
    """Aborts all of the engine's requests, and empties its caches, if the body of the `with` raises."""
    try:
        yield
    except BaseException:  # This includes Ctrl-C, as the next call must not inherit these requests.
        engine.abort_all()
        raise
