"""Carries the progress of answers from the engine's thread to their reader."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hpu_mm.errors import RequestError
from hpu_mm.outputs import CompletionOutput, RequestOutput
from hpu_mm.request import Request

_MAX_BACKLOG = 4096  # deltas


_MAX_MERGED_TOKENS = 64


class Delta(NamedTuple):
    """What one answer gained."""

    prompt: int  # which of the stream's requests
    output: CompletionOutput  # only the new text and tokens
    error: RequestError | None


class Stream:
    """The deltas of requests that were submitted together. Read only the prompts of `results`."""

    def __init__(self, requests: Sequence[Request], abort: Callable[["Stream"], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.results: list[RequestOutput] = []
        # Called as each delta arrives, however late it is read. An error from it ends the stream.
        self.on_delta: Callable[[CompletionOutput], None] = lambda output: None
        self._deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._unfinished = sum(request.params.n for request in requests)
        self._unread: dict[tuple[int, int], CompletionOutput] = {}  # each answer's last, during a backlog
        self._abort = abort

    async def __aiter__(self) -> AsyncIterator[Delta]:
        while self._unfinished or not self._deltas.empty():
            if not self._deltas.empty():
                await asyncio.sleep(0)  # or else a backlog would hold the loop
            if isinstance(delta := await self._deltas.get(), Exception):
                raise delta
            if self._unread.get(key := (delta.prompt, delta.output.index)) is delta.output:
                del self._unread[key]
            yield delta

    def abort(self) -> None:
        if self._unfinished:
            self._abort(self)

    def put(self, delta: Delta | Exception) -> None:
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
        elif (self._unread or self._deltas.qsize() > _MAX_BACKLOG) and self._merge(delta):
            return
        self._deltas.put_nowait(delta)

    def _merge(self, delta: Delta) -> bool:
        """Into its answer's last one, as a slow reader's backlog would take far more memory than its text."""
        key = (delta.prompt, delta.output.index)
        new = delta.output
        last = self._unread.get(key)
        if last is None or len(last.token_ids) >= _MAX_MERGED_TOKENS:
            self._unread[key] = new
            return False
        vars(last).update(vars(joined(last, new)))
        return True


def joined(old: CompletionOutput, delta: CompletionOutput) -> CompletionOutput:
    logprobs = None if delta.logprobs is None else [*(old.logprobs or []), *delta.logprobs]
    return replace(
        delta,
        text=old.text + delta.text,
        token_ids=old.token_ids + delta.token_ids,
        logprobs=logprobs,
        cross_attention=old.cross_attention + delta.cross_attention,
    )
