"""The output processor turns the core's tokens into results: text, logprobs, stop strings and timings."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from hpu_mm.engine.completion import Completion, add_prompt_logprobs
from hpu_mm.engine.protocol import SequenceUpdate
from hpu_mm.errors import RequestError
from hpu_mm.inputs.long_audio import windows_of
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.outputs import RequestMetrics, RequestOutput, SeenMedia
from hpu_mm.request import Request


class _OpenRequest:
    """An open request holds the answers of one unfinished request.

    A long recording runs as one request to the core for each window of audio. Those may finish in any order,
    so their updates are held here until the windows before them have ended.
    """

    def __init__(
        self, request: Request, result: RequestOutput, core_ids: list[str], tokenizer: Tokenizer
    ) -> None:
        self.request = request
        self.result = result
        self.core_ids = core_ids  # The core has one request id for each window of audio.
        self.answers = [Completion(index, request, result, tokenizer) for index in range(request.params.n)]
        self.num_unfinished = len(self.answers)
        self._current_windows = [0] * len(self.answers)
        self._held: defaultdict[tuple[int, int], list[SequenceUpdate]] = defaultdict(list)

    def in_order(self, window: int, update: SequenceUpdate) -> Iterator[tuple[int, SequenceUpdate]]:
        """Holds an update until its answer's earlier windows have ended, and yields the updates that are due.

        Each update is yielded with the index of its window.
        """
        index = update.answer_index
        self._held[window, index].append(update)
        while ready := self._held.pop((window := self._current_windows[index], index), None):
            self._current_windows[index] += bool(ready[-1].finish_reason)
            yield from ((window, update) for update in ready)


class OutputProcessor:
    """The output processor tracks open requests on the caller's side of the core. One thread drives it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        add_to_core: Callable[[str, Request, float, int], None],
        abort_in_core: Callable[[str, int], None],
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._add_to_core = add_to_core
        self._abort_in_core = abort_in_core
        self._request_ids = itertools.count()
        # This maps a request id of the core to the open request and the index of the window.
        self._open: dict[str, tuple[_OpenRequest, int]] = {}

    def add(self, request: Request, arrival_time: float, client: int) -> RequestOutput:
        """Sends a request to the core, and returns its result, which `process` fills in."""
        request_id = str(next(self._request_ids))
        result = RequestOutput(
            request_id,
            request.prompt,
            list(request.token_ids),
            prompt_logprobs=None if request.params.prompt_logprobs is None else [None],
            outputs=[],
            metrics=RequestMetrics(arrival_time),
            media=[SeenMedia(span.media.kind, *span.media.seen) for span in request.spans],
        )
        windows = windows_of(request)
        core_ids = [request_id, *(f"{request_id}.{window}" for window in range(1, len(windows)))]
        opened = _OpenRequest(request, result, core_ids, self._tokenizer)
        result.outputs = [answer.output for answer in opened.answers]
        for window, core_id in enumerate(core_ids):
            self._open[core_id] = opened, window
            without_text = replace(windows[window], prompt=None, stop_scope=None)
            self._add_to_core(core_id, without_text, arrival_time, client)
        return result

    def process(self, updates: Iterable[SequenceUpdate]) -> list[Completion]:
        """Applies a step's updates, and returns each answer that got a token or ended, once.

        The core may run a few steps past a stop string or an abort, and those updates are dropped.
        """
        changed: dict[Completion, None] = {}
        for received in updates:
            if (entry := self._open.get(received.request_id)) is None:
                continue
            opened, window = entry
            answer = opened.answers[received.answer_index]
            for current, update in (
                [(0, received)] if len(opened.core_ids) == 1 else opened.in_order(window, received)
            ):
                if not answer.output.finish_reason and self._apply(opened, answer, current, update):
                    changed[answer] = None
        return list(changed)

    def abort(self, request_id: str, error: RequestError | None = None) -> list[Completion]:
        """Ends a request's unfinished answers, as aborted or with an error, and returns them."""
        if (entry := self._open.get(request_id)) is None:
            return []
        opened, _ = entry
        unfinished = [answer for answer in opened.answers if not answer.output.finish_reason]
        for answer in unfinished:
            if error:
                answer.fail(error)
            else:
                answer.finish("abort")
            self._close_answer(opened, answer, is_running=True)
        return unfinished

    def abort_all(self) -> None:
        for core_id in list(self._open):
            self.abort(core_id)

    def _apply(self, opened: _OpenRequest, answer: Completion, window: int, update: SequenceUpdate) -> bool:
        """Applies one update to its answer, and returns False if it only scored a part of the prompt."""
        result = opened.result
        metrics = result.metrics
        metrics.first_scheduled_time = metrics.first_scheduled_time or update.scheduled_time
        answer.num_preemptions = update.num_preemptions
        is_last_window = window + 1 == len(opened.core_ids)
        if update.error:
            answer.fail(update.error)
        elif update.token:
            answer.add(update.token, update.finish_reason, is_last_window)
            if metrics.first_token_time is None:
                metrics.first_token_time = time.time()
                result.num_cached_tokens = update.num_cached_tokens
        else:
            if update.prompt_scores and window == 0:
                scores = update.prompt_scores
                add_prompt_logprobs(result, opened.request, scores, self._tokenizer, self._vocab_size)
            return False
        if answer.output.finish_reason:
            self._close_answer(opened, answer, is_running=not (update.finish_reason and is_last_window))
        return True

    def _close_answer(self, opened: _OpenRequest, answer: Completion, is_running: bool) -> None:
        """Stops an ended answer in the core if it still runs there, and drops a finished request."""
        for core_id in opened.core_ids if is_running else ():
            self._abort_in_core(core_id, answer.output.index)
        opened.num_unfinished -= 1
        if not opened.num_unfinished:
            opened.result.metrics.finished_time = time.time()
            for core_id in opened.core_ids:
                del self._open[core_id]
