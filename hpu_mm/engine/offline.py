"""Runs the engine in the caller's thread, while other threads prepare its requests."""

import asyncio
import queue
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice

from tqdm import tqdm

from hpu_mm.engine.core import Engine
from hpu_mm.engine.transcription import Transcription
from hpu_mm.engine.windows import join_windows
from hpu_mm.inputs.requests import Draft
from hpu_mm.multimodal.sources import naming
from hpu_mm.outputs import CompletionOutput, RequestOutput, Transcript
from hpu_mm.request import Request
from hpu_mm.utils.background_loop import BackgroundLoop

_BATCHES_AHEAD = 8


def run_drafts(engine: Engine, drafts: list[Draft], progress: bool) -> list[RequestOutput]:
    """Empties `drafts` as it goes."""

    async def finish(index: int, draft: Draft) -> list[Request]:
        with naming("request", index):
            return await engine.frontend.preparer.finish(draft)

    count = len(drafts)
    limits = engine.frontend.limits
    distance = max(_BATCHES_AHEAD * limits.max_num_prefill_seqs, limits.max_num_seqs)
    # Requests for one adapter run together, or else more adapters than slots would swap at every one.
    order = sorted(
        range(count), key=lambda index: (drafts[index].request.priority, drafts[index].request.adapter_key)
    )
    drafts[:] = [drafts[index] for index in reversed(order)]
    with BackgroundLoop() as background:
        prompts = background.in_order((finish(index, drafts.pop()) for index in order), distance)
        results = dict(zip(order, run_prompts(engine, prompts, count, progress), strict=True))
    return [results[index] for index in range(count)]


def run_prompts(
    engine: Engine, prompts: Iterable[list[Request]], count: int, progress: bool
) -> list[RequestOutput]:
    """Each prompt is its windows. A step waits for as many as it could admit, so timing cannot change it."""
    results: list[list[RequestOutput]] = [[] for _ in range(count)]
    pending = ((own, request) for own, windows in zip(results, prompts, strict=True) for request in windows)
    arrival_time = time.time()  # one for all, as the planner would take gaps in a trace for a pattern
    first_ids = set()
    with _aborting(engine), _progress_bar(count, "request", progress) as bar:
        while True:
            wanted = engine.frontend.limits.max_num_prefill_seqs - len(engine.scheduler.waiting)
            for own, request in islice(pending, max(0, wanted)):
                own.append(engine.add(request, arrival_time))
                first_ids.add(own[0].request_id)
            if not engine.has_work:
                return list(map(join_windows, results))
            finished = {
                state.result.request_id for state in engine.step() if state.result.metrics.finished_time
            }
            bar.update(len(finished & first_ids))


def run_transcription(engine: Engine, job: Transcription, background: BackgroundLoop) -> Transcript:
    """`job` has been opened."""
    inbox: queue.SimpleQueue[tuple[Request, Future[CompletionOutput]] | None] = queue.SimpleQueue()
    answers: dict[str, Future[CompletionOutput]] = {}
    arrival_time = time.time()

    async def answer(request: Request) -> CompletionOutput:
        future: Future[CompletionOutput] = Future()
        future.set_running_or_notify_cancel()
        inbox.put((request, future))
        return await asyncio.wrap_future(future)

    async def transcribe(bar: tqdm) -> Transcript:
        try:
            async for transcript in job.run(answer, 2 * engine.frontend.limits.max_num_seqs):  # noqa: B007
                bar.update()
            return transcript
        finally:
            inbox.put(None)

    with _aborting(engine), _progress_bar(job.num_windows, "window", True) as bar:
        transcript = background.start(transcribe(bar))
        while True:
            if engine.has_work and inbox.empty():
                for state in engine.step():
                    if state.result.finished and (future := answers.pop(state.result.request_id, None)):
                        future.set_result(state.result.outputs[0])
            elif entry := inbox.get():
                answers[engine.add(entry[0], arrival_time).request_id] = entry[1]
            else:
                return transcript.result()


@contextmanager
def _aborting(engine: Engine) -> Iterator[None]:
    try:
        yield
    except BaseException:  # Ctrl-C too: the next call must not inherit these requests
        engine.abort_all()
        raise


def _progress_bar(total: int, unit: str, shown: bool) -> tqdm:
    hidden = None if shown else True  # None shows it on a terminal only
    return tqdm(total=total, desc="Generating", unit=unit, disable=hidden, delay=1)
