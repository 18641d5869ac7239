"""Runs the requests of one completion, and builds the reply parts that chat and text completions share."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hpu_mm.inputs.footprint import BYTES_PER_LOGPROB, BYTES_PER_TOKEN
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.outputs import CompletionOutput, RequestOutput
from hpu_mm.request import Request, RequestOptions
from hpu_mm.server.api.beams import BeamStream
from hpu_mm.server.api.bodies import GenerationBody
from hpu_mm.server.api.logprobs import encode_prompt_logprobs
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.api.timings import timings
from hpu_mm.server.http.budget import Reservation
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import Json


@dataclass
class Usage:
    """This class counts a completion's tokens for the reply's `usage`, over all prompts and answers."""

    reports_cached_tokens: bool = True  # If this is False, `cached_tokens` stays 0.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def add_prompt(self, result: RequestOutput) -> None:
        self.prompt_tokens += len(result.prompt_token_ids)
        if self.reports_cached_tokens:
            self.cached_tokens += result.num_cached_tokens

    def as_json(self) -> Json:
        details = {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}}
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            **(details if self.reports_cached_tokens else {}),
        }


def admit(server: ServerState, body: GenerationBody, call: Call, num_prompts: int = 1) -> RequestOptions:
    """Reserves queue places or raises, fills in `body.return_tokens_as_token_ids`, and returns options."""
    adapter = server.admit(body.model, body.n * num_prompts, call)
    options = RequestOptions(adapter, body.cache_salt, body.priority)
    server.processor.checks.check_options(options)
    if body.return_tokens_as_token_ids is None:
        body.return_tokens_as_token_ids = server.settings.return_tokens_as_token_ids
    return options


class Generation:
    """A generation submits requests to the engine, and yields each delta with the index of its prompt."""

    def __init__(
        self, server: ServerState, body: GenerationBody, call: Call, requests: Sequence[Request]
    ) -> None:
        self.usage = Usage(server.settings.enable_prompt_tokens_details)
        self.model = server.models.name_of(body.model)
        self._server = server
        self._body = body
        self._call = call
        self._first_content_time: float | None = None
        if call.seed is not None:
            requests = [replace(x, params=call.seeded(x.params, index)) for index, x in enumerate(requests)]
        self.stream = (
            BeamStream(server, body, requests, call.reservation)
            if body.use_beam_search
            else server.engine.submit(requests, is_streamed=body.stream)
        )
        call.streams.append(self.stream)
        # A bound method would make a reference cycle, which would keep the body alive after the reply.
        self.stream.on_delta = partial(_count_delta, call.reservation)
        call.reservation.callback(self.stream.abort)

    async def __aiter__(self) -> AsyncIterator[tuple[int, CompletionOutput]]:
        started: set[int] = set()
        early: defaultdict[int, list[CompletionOutput]] = defaultdict(list)
        async for prompt, output, error in self.stream:
            if error:
                raise error
            early[prompt].append(output)
            if prompt not in started:
                result = self.stream.results[prompt]
                if output.index and result.prompt_logprobs is not None:
                    continue  # Only the first answer scores the prompt, so the others wait for it.
                started.add(prompt)
                self.usage.add_prompt(result)
            for delta in early.pop(prompt):
                self.usage.completion_tokens += len(delta.token_ids)
                if self._body.stream:
                    self._call.reservation.release_bytes(_logprob_bytes(delta))
                yield prompt, delta

    def head(self, id_prefix: str, kind: str) -> Json:
        """Returns the fields that start a reply, and each chunk of a streamed one."""
        return {
            "id": f"{id_prefix}-{self._call.id}",
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
        }

    def totals(self) -> Json:
        """Returns the fields that end a reply: its `usage`, and for one answer perhaps its `metrics`."""
        totals = {"usage": self.usage.as_json()}
        result, *others = self.stream.results
        if self._server.settings.enable_per_request_metrics and self._body.n == 1 and not others:
            found = timings(result.metrics, self.usage.completion_tokens, self._first_content_time)
            totals["metrics"] = {key: x for key, x in found.items() if x is not None or not self._body.stream}
        return totals

    def note_content(self, delta: CompletionOutput) -> None:
        """Records when a stream first had content, as opposed to thinking, given a delta that has some."""
        if self._body.stream and self._first_content_time is None:
            is_first = self.usage.completion_tokens == len(delta.token_ids)
            self._first_content_time = (
                self.stream.results[0].metrics.first_token_time if is_first else time.time()
            )

    async def prompt_fields(self, result: RequestOutput) -> Json:
        """Returns vLLM's reply fields `prompt_logprobs` and `prompt_token_ids`. A stream omits null ones."""
        body = self._body
        scores = None
        if body.prompt_logprobs is not None:
            cost = JobCost.of_text(len(result.prompt_token_ids) * (1 + body.prompt_logprobs))
            scores = await self._server.processor.pools.run(cost, encode_prompt_logprobs, result)
        token_ids = result.prompt_token_ids if body.return_token_ids else None
        fields = {"prompt_logprobs": scores, "prompt_token_ids": token_ids}
        return {name: value for name, value in fields.items() if value is not None or not body.stream}

    async def chunks(self, head: Json, contents: AsyncIterator[Json]) -> AsyncIterator[Json]:
        """Yields a chunk for each content, and then the usage if `stream_options` asks for it."""
        async for content in contents:
            yield self.chunk(head, content)
        if self._body.stream_options.include_usage:
            yield head | {"choices": [], **self.totals()}

    def chunk(self, head: Json, content: Json) -> Json:
        options = self._body.stream_options
        usage = self.usage.as_json() if options.continuous_usage_stats else None
        return {**head, **content, "usage": usage} if options.include_usage else head | content


def token_ids_field(body: GenerationBody, token_ids: list[int]) -> Json:
    """Returns vLLM's `token_ids` field of a choice, which a stream has only if it was asked for."""
    if body.return_token_ids:
        return {"token_ids": token_ids}
    return {} if body.stream else {"token_ids": None}


def _count_delta(reservation: Reservation, delta: CompletionOutput) -> None:
    """Reserves memory for new tokens as they arrive, and frees a finished answer's place in the queue."""
    reservation.reserve_output_bytes(BYTES_PER_TOKEN * len(delta.token_ids) + _logprob_bytes(delta))
    if delta.finish_reason:
        reservation.release_answer()


def _logprob_bytes(delta: CompletionOutput) -> int:
    return BYTES_PER_LOGPROB * sum(map(len, delta.logprobs or ()))
