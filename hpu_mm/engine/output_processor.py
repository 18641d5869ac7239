"""The output processor turns the core's tokens into results: text, logprobs, stop strings and timings."""

import copy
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

_WINDOW_SEQUENCES = 8  # A long recording runs this many windows of audio at once, divided by its `n`.


class _OpenRequest:
    """An open request holds the answers of one unfinished request.

    A long recording runs as one request to the core for each window of audio. Those may finish in any order,
    so their updates are held here until the windows before them have ended.
    """

    def __init__(self, request: Request, result: RequestOutput, client: int, tokenizer: Tokenizer) -> None:
        self.request = request
        self.result = result
        self.client = client
        self.windows = windows_of(request)
        self.core_ids: list[str] = []  # The core has one request id for each window that has been started.
        self.answers = [Completion(index, request, result, tokenizer) for index in range(request.params.n)]
        self.num_unfinished = len(self.answers)
        self._current_windows = [0] * len(self.answers)
        self._held: defaultdict[tuple[int, int], list[SequenceUpdate]] = defaultdict(list)

    @property
    def num_due_windows(self) -> int:
        """Returns how many of a recording's windows of audio should have been sent to the core by now.

        The count runs a few windows ahead of the slowest of the request's `n` answers, so windows are batched
        but a long recording cannot fill the queue. Any other request counts as one window. The count is 0
        once every answer has ended.
        """
        current = zip(self._current_windows, self.answers, strict=True)
        slowest = min((window for window, answer in current if not answer.output.finish_reason), default=None)
        ahead = max(1, _WINDOW_SEQUENCES // len(self.answers))
        return 0 if slowest is None else min(slowest + ahead, len(self.windows))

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
    """The output processor sends requests to the core, and builds their results from the tokens that return.

    It detokenizes them, and aborts a sequence in the core at a stop string. One thread drives it.
    """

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
            dropped_media=list(request.dropped_media),
        )
        opened = _OpenRequest(request, result, client, self._tokenizer)
        result.outputs = [answer.output for answer in opened.answers]
        self._start_windows(opened)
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
                [(0, received)] if len(opened.windows) == 1 else opened.in_order(window, received)
            ):
                if not answer.output.finish_reason and self._apply(opened, answer, current, update):
                    changed[answer] = None
            is_window_over = received.finish_reason or answer.output.finish_reason
            if is_window_over and len(opened.core_ids) < len(opened.windows):
                self._start_windows(opened)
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

    def _start_windows(self, opened: _OpenRequest) -> None:
        """Sends the core a recording's next few windows of audio, or the whole of any other request."""
        result = opened.result
        for window in range(len(opened.core_ids), opened.num_due_windows):
            core_id = f"{result.request_id}.{window}" if window else result.request_id
            opened.core_ids.append(core_id)
            self._open[core_id] = opened, window
            request = _for_core(opened.windows[window])
            self._add_to_core(core_id, request, result.metrics.arrival_time, opened.client)
            for answer in opened.answers:
                if answer.output.finish_reason:
                    self._abort_in_core(core_id, answer.output.index)

    def _apply(self, opened: _OpenRequest, answer: Completion, window: int, update: SequenceUpdate) -> bool:
        """Applies one update to its answer, and returns False if it only scored a part of the prompt."""
        result = opened.result
        metrics = result.metrics
        metrics.first_scheduled_time = metrics.first_scheduled_time or update.scheduled_time
        answer.num_preemptions = update.num_preemptions
        is_last_window = window + 1 == len(opened.windows)
        if update.error:
            answer.fail(update.error)
        elif update.token or update.pooled is not None:
            if update.token:
                answer.add(update.token, update.finish_reason, is_last_window)
            else:
                answer.output.pooled = update.pooled
                answer.finish("stop")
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


def _for_core(request: Request) -> Request:
    """Returns a request without its text, and without the lists that its `constraint` and `stop_ids` replace.

    These may be large, and each prompt of a completion would take its own copy to the engine's process.
    """
    params = copy.copy(request.params)
    params.stop = params.stop_token_ids = params.bad_words = None
    params.allowed_token_ids = params.structured_outputs = None
    return replace(request, params=params, prompt=None, stop_scope=None)
