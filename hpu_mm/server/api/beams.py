"""Runs beam search above the engine, for requests with vLLM's field `use_beam_search`.

Each step asks the engine for the likeliest tokens after every beam, as a request for one token. The prefix
cache holds what the beams have in common, so the search needs no bucket or scheduler state of its own.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hpu_mm.engine.completion import Completion
from hpu_mm.engine.streams import Delta, Stream
from hpu_mm.errors import EngineError, RequestError
from hpu_mm.inputs.footprint import BYTES_PER_LOGPROB
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.outputs import Logprob
from hpu_mm.request import Request
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.server.api.bodies import GenerationBody
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.budget import Reservation
from hpu_mm.step import SampledToken

# Beams are ranked by the model's own logprobs, so each of these fields may have only its neutral value.
_CONFLICTS = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_tokens"), 0),
    **{name: [] for name in ("stop", "bad_words", "allowed_token_ids", "logprob_token_ids")},
    "repetition_penalty": 1,
    "logit_bias": {},
}


class _Beam(NamedTuple):
    tokens: tuple[SampledToken, ...] = ()
    logprob: float = 0.0  # the sum over the tokens


class _Search:
    """A search holds the beams of one prompt. It ranks and ends them as transformers' `generate` does."""

    def __init__(self, request: Request, body: GenerationBody, max_model_len: int, max_logprobs: int) -> None:
        self.request = request
        self.running = [_Beam()]
        self.finished: list[_Beam] = []  # the best comes first
        self._width = width = request.params.n
        self._length_penalty = body.length_penalty
        self._stops_early = body.early_stopping
        room = max_model_len - len(request.token_ids)
        self._max_tokens = min(request.params.max_tokens or room, room)
        self._top = request.params.logprobs or 0
        # One beam must be able to supply all the next beams, even if its likeliest tokens are stop tokens.
        count = min(max(width + len(request.stop_ids), self._top), max_logprobs)
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=count, detokenize=False)
        self._step = replace(request, params=params, is_probe=True)

    def next_requests(self) -> list[Request]:
        """Returns a request for the likeliest tokens after each running beam."""
        prompt = self.request.token_ids
        return [
            replace(self._step, token_ids=(*prompt, *(token.token_id for token in beam.tokens)))
            for beam in self.running
        ]

    def advance(self, likeliest: Sequence[Mapping[int, Logprob]]) -> None:
        """Extends the running beams by one token, given the result of each of `next_requests`."""
        candidates = []
        for beam, entries in zip(self.running, likeliest, strict=True):
            top_ids = sorted(entries, key=lambda token_id: entries[token_id].rank)[: self._top]
            top_logprobs = [entries[token_id].logprob for token_id in top_ids]
            candidates += [
                (beam.logprob + x.logprob, beam, SampledToken(key, x.logprob, x.rank, top_ids, top_logprobs))
                for key, x in entries.items()
            ]
        candidates.sort(key=lambda candidate: -candidate[0])
        self.running = []
        for place, (logprob, beam, token) in enumerate(candidates):
            has_ended = token.token_id in self.request.stop_ids or len(beam.tokens) + 1 == self._max_tokens
            if has_ended and place < self._width:
                self.finished.append(_Beam((*beam.tokens, token), logprob))
            elif not has_ended and len(self.running) < self._width:
                self.running.append(_Beam((*beam.tokens, token), logprob))
        self.finished = sorted(self.finished, key=self._score, reverse=True)[: self._width]
        if self.running and len(self.finished) == self._width:
            can_improve = self._score(self.running[0]) > self._score(self.finished[-1])
            self.running = self.running if can_improve and not self._stops_early else []

    def _score(self, beam: _Beam) -> float:
        return beam.logprob / len(beam.tokens) ** self._length_penalty


class BeamStream(Stream):
    """This stream runs a beam search for each request, and yields each answer whole, the best one first."""

    def __init__(
        self, server: ServerState, body: GenerationBody, requests: Sequence[Request], reservation: Reservation
    ) -> None:
        max_logprobs = server.processor.config.max_logprobs
        _check(body, requests[0], max_logprobs)
        super().__init__(body.n * len(requests), 1, lambda _: self._cancel())
        self._server = server
        self._reservation = reservation
        max_model_len = server.processor.limits.max_model_len
        self._searches = [_Search(request, body, max_model_len, max_logprobs) for request in requests]
        self._task = asyncio.create_task(self._run())

    def _cancel(self) -> None:
        self._task.cancel()
        self.put(EngineError("the beam search was aborted"))

    async def _run(self) -> None:
        try:
            client = self._server.engine.new_client()
            while searches := [search for search in self._searches if search.running]:
                await self._step(searches, client)
            for prompt, search in enumerate(self._searches):
                cost = JobCost.of_text(sum(len(beam.tokens) for beam in search.finished))
                for delta in await self._server.processor.pools.run(cost, self._answers, prompt):
                    self.put(delta)
        except Exception as error:
            self.put(error)
        finally:
            self._searches = []  # The stream is in a reference cycle, which must not keep media alive.

    async def _step(self, searches: Sequence[_Search], client: int) -> None:
        """Extends every running beam by one token. All the beams enter the engine together."""
        run = self._server.processor.pools.run
        cost = JobCost.of_text(sum(len(x.running) * len(x.request.token_ids) for x in searches))
        requests = await run(cost, lambda: [x for search in searches for x in search.next_requests()])
        self._reservation.reserve_output_bytes(
            len(requests) * BYTES_PER_LOGPROB * (1 + (searches[0].request.params.logprobs or 0))
        )
        likeliest: dict[int, Mapping[int, Logprob]] = {}
        stream = self._server.engine.submit(requests, client, is_streamed=False)
        try:
            async for index, output, error in stream:
                if error:
                    raise error
                if output.logprobs:
                    likeliest[index] = output.logprobs[0]
        finally:
            stream.abort()
        self.results = self.results or stream.results  # The first step's requests are the bare prompts.

        def advance() -> None:
            in_order = (likeliest[index] for index in range(len(requests)))
            for search in searches:
                search.advance([next(in_order) for _ in search.running])

        await run(cost, advance)

    def _answers(self, prompt: int) -> list[Delta]:
        """Detokenizes one prompt's finished beams, and makes them the answers of its result."""
        search, result = self._searches[prompt], self.results[prompt]
        answers = []
        for index, beam in enumerate(search.finished):
            answer = Completion(index, search.request, result, self._server.processor.tokenizer)
            *leading, last = beam.tokens
            for token in leading:
                answer.add(token, None)
            answer.add(last, "stop" if last.token_id in search.request.stop_ids else "length")
            answers.append(answer)
        result.outputs = [answer.output for answer in answers]
        result.metrics.finished_time = time.time()
        return [Delta(prompt, answer.take_delta(), None) for answer in answers]


def _check(body: GenerationBody, request: Request, max_logprobs: int) -> None:
    """Raises for a request with too many beams, or with a field that beam search cannot apply."""
    if 2 * body.n > max_logprobs:
        raise RequestError(
            f"beam search takes an n of at most {max_logprobs // 2}, which is half of max_logprobs; lower n"
        )
    conflicts = [name for name, neutral in _CONFLICTS.items() if getattr(body, name) not in (None, neutral)]
    if request.params.prompt_logprobs is not None:
        conflicts.append("prompt_logprobs, or echo with logprobs")
    if request.constraint is not None:
        conflicts.append("a structured output, a required or strict tool, or a thinking budget")
    if conflicts:
        raise RequestError(f"use_beam_search cannot be combined with {conflicts[0]}; leave one of them out")
