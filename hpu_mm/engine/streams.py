"""A stream carries the progress of answers from the client's thread to the event loop that reads them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from operator import iadd
from typing import NamedTuple, TypeVar

from hpu_mm.errors import RequestError
from hpu_mm.outputs import CompletionOutput, RequestOutput

T = TypeVar("T")

TOKENS_PER_MERGED_DELTA = 64
_MAX_BACKLOG = 4096  # Past this many unread deltas, new ones are merged to save memory.
_UNPACED_ANSWERS = 64  # While at most this many answers are generated at once, each token is sent at once.
_DELTAS_A_SECOND = 2500  # Writing this many events takes about a quarter of the server's event loop.
_MAX_DELTA_SECONDS = 0.25


class Delta(NamedTuple):
    """A delta holds what one answer has gained since its previous delta."""

    prompt: int  # the position of the answer's request among those of the stream
    output: CompletionOutput  # only the new text, tokens and logprobs
    error: RequestError | None


class Stream:
    """A stream yields the deltas of requests that were submitted together, until all their answers end."""

    def __init__(self, num_answers: int, min_tokens: int, abort: Callable[["Stream"], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.min_tokens = min_tokens  # An unfinished answer sends a delta once it has this many new tokens.
        # The client's thread keeps writing to these results, so a reader may use only their prompt fields.
        self.results: list[RequestOutput] = []
        # This callback runs as each delta arrives, however late it is read. Its error ends the stream.
        self.on_delta: Callable[[CompletionOutput], None] = lambda output: None
        self._deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._unfinished = num_answers
        self._mergeable: dict[tuple[int, int], CompletionOutput] = {}  # each answer's last unread delta
        self._abort = abort

    async def __aiter__(self) -> AsyncIterator[Delta]:
        while self._unfinished or not self._deltas.empty():
            if not self._deltas.empty():
                await asyncio.sleep(0)  # A long backlog must not keep other tasks off the event loop.
            if isinstance(delta := await self._deltas.get(), Exception):
                raise delta
            if self._mergeable.get(key := (delta.prompt, delta.output.index)) is delta.output:
                del self._mergeable[key]
            yield delta

    def abort(self) -> None:
        """Aborts the unfinished answers, each of which then gets a last delta with the reason "abort"."""
        if self._unfinished:
            self._abort(self)

    def put(self, delta: Delta | Exception) -> None:
        """Queues a delta, or an error that ends the stream. Only the stream's event loop may call this."""
        if not self._unfinished:
            return
        if isinstance(delta, Delta):
            try:
                self.on_delta(delta.output)
            except Exception as error:
                self.abort()
                delta = error
        if isinstance(delta, Exception):
            self._unfinished = 0
        elif delta.output.finish_reason:
            self._unfinished -= 1
        elif (self._mergeable or self._deltas.qsize() > _MAX_BACKLOG) and self._merge(delta):
            return
        self._deltas.put_nowait(delta)

    def _merge(self, delta: Delta) -> bool:
        """Appends a delta to its answer's last unread one, and returns False if that is missing or full.

        Without merging, the backlog of a slow reader would take far more memory than its text.
        """
        key = (delta.prompt, delta.output.index)
        last = self._mergeable.get(key)
        if last is None or len(last.token_ids) >= TOKENS_PER_MERGED_DELTA:
            self._mergeable[key] = delta.output
            return False
        vars(last).update(vars(join_deltas([last, delta.output])))
        return True


def delta_interval(num_answers: int) -> float:
    """Returns the least seconds between two deltas of one answer, while `num_answers` are being generated.

    An event costs the server several times what a token does, so one event for each token could not keep up
    with a host's cards. An answer's first and last deltas never wait.
    """
    return 0.0 if num_answers <= _UNPACED_ANSWERS else min(num_answers / _DELTAS_A_SECOND, _MAX_DELTA_SECONDS)


def join_deltas(deltas: Sequence[CompletionOutput]) -> CompletionOutput:
    """Joins consecutive deltas of one answer into a single one."""
    last = deltas[-1]
    return replace(
        last,
        text="".join(delta.text for delta in deltas),
        token_ids=_concatenate(delta.token_ids for delta in deltas),
        logprobs=None if last.logprobs is None else _concatenate(delta.logprobs or [] for delta in deltas),
        cross_attention=_concatenate(delta.cross_attention for delta in deltas),
    )


def _concatenate(lists: Iterable[list[T]]) -> list[T]:
    return reduce(iadd, lists, [])
