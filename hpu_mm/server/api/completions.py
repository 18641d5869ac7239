"""Serves OpenAI's text completions, `/v1/completions`."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, StrictInt

from hpu_mm.errors import RequestError
from hpu_mm.inputs.footprint import host_bytes
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.outputs import CompletionOutput, RequestOutput
from hpu_mm.request import Request, RequestOptions
from hpu_mm.server.api import logprobs
from hpu_mm.server.api.bodies import GenerationBody, NoopFields, at_most
from hpu_mm.server.api.generation import Generation, admit, token_ids_field
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import EncodedList, EventStream, Json, Reply

_MAX_PROMPTS = 2048
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]  # `max_model_len` bounds their number later.


class CompletionBody(GenerationBody):
    """This class validates the body of a text completion, whose prompts are text or token ids."""

    NOOP_FIELDS: ClassVar[NoopFields] = {
        **GenerationBody.NOOP_FIELDS,
        "suffix": ("",),
        "include_reasoning": (True,),
    }

    prompt: str | TokenIds | Annotated[list[str | TokenIds], at_most(_MAX_PROMPTS)]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = None

    @property
    def repeats_prompt(self) -> bool:
        """Tells whether the text begins with the prompt. As in vLLM, `return_token_ids` echoes only its ids.

        A request for no tokens has its prompt scored, and so always gets it back.
        """
        return self.echo and (not self.return_token_ids or self.max_tokens == 0)

    @property
    def prompts(self) -> list[Any]:
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_several else [self.prompt]


async def complete(server: ServerState, body: CompletionBody, call: Call) -> Reply:
    """Answers each prompt `n` times, as one reply or as a stream of chunks."""
    options = admit(server, body, call, len(body.prompts))
    if body.repeats_prompt and body.stream and body.n > 1:
        raise RequestError("echo cannot be streamed with n above 1; leave out one of them")
    if body.logprob_token_ids and body.logprobs is None:
        raise RequestError("logprob_token_ids needs logprobs; set logprobs to 0")
    pools = server.processor.pools
    tokenizer = server.processor.tokenizer
    requests = await pools.run(
        server.text_cost(call, body.is_structured), _requests, server, body, call, options
    )
    generation = Generation(server, body, call, requests)
    choices: dict[int, _Choice] = {}

    async def grown_choices() -> AsyncIterator[_Choice]:
        async for prompt, delta in generation:
            first = prompt * body.n
            if first not in choices:
                result = generation.stream.results[prompt]
                cost = JobCost.of_text(len(result.prompt_token_ids) * (1 + (body.logprobs or 0)))
                echo = await pools.run(cost, _echo, body, result, tokenizer) if body.repeats_prompt else None
                fields = await generation.prompt_fields(result)
                for index in range(first, first + body.n):
                    choices[index] = _Choice(index, body, result, tokenizer, echo, fields)
            choices[first + delta.index].add(delta)
            yield choices[first + delta.index]

    head = generation.head("cmpl", "text_completion")
    if body.stream:
        return EventStream(generation.chunks(head, ({"choices": [x.take()]} async for x in grown_choices())))
    async for _ in grown_choices():
        pass
    return head | {"choices": [choices[index].take() for index in sorted(choices)]} | generation.totals()


def _requests(
    server: ServerState, body: CompletionBody, call: Call, options: RequestOptions
) -> list[Request]:
    """Tokenizes the body's prompts, and returns a request for each.

    Host memory is reserved after each prompt, so a body that exceeds the budget is refused early.
    """
    processor = server.processor
    more: Json = {"logprobs": body.logprobs}
    if body.repeats_prompt and body.prompt_logprobs is None:
        more["prompt_logprobs"] = body.logprobs
    if body.echo and body.max_tokens == 0:
        more["max_tokens"] = 1
    params = logprobs.limit_answer_length(body.params(processor.default_params, **more), len(body.prompts))
    requests: list[Request] = []
    for prompt in body.prompts:
        given = prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt}
        request = processor.from_prompt(given, params, options, body.add_special_tokens)
        call.reservation.reserve_bytes(host_bytes(request, shares_grammar=bool(requests)))
        requests.append(request)
    logprobs.check_logprob_count(requests, processor.limits.max_model_len)
    return requests


class _Piece(NamedTuple):
    """A piece is a stretch of a choice's text, with the logprobs of its tokens."""

    text: str
    scores: dict[str, EncodedList]


def _echo(body: CompletionBody, result: RequestOutput, tokenizer: Tokenizer) -> _Piece:
    """Returns a prompt's text and its logprobs as JSON text, built once for all the choices that echo it."""
    text = result.prompt or tokenizer.decode(result.prompt_token_ids)
    entries = () if body.logprobs is None else result.prompt_logprobs or ()
    spelled = logprobs.spell_prompt(text, result.prompt_token_ids, entries, tokenizer)
    return _Piece(text, logprobs.text_logprobs(spelled, 0, tokenizer, bool(body.return_tokens_as_token_ids)))


class _Choice:
    """A choice collects one answer's deltas, and turns them into an entry of the reply's `choices`.

    A stream calls `take` after each delta, and an unstreamed reply calls it once at the end.
    """

    def __init__(
        self,
        index: int,
        body: CompletionBody,
        result: RequestOutput,
        tokenizer: Tokenizer,
        echo: _Piece | None,
        prompt_fields: Json,
    ) -> None:
        self._index = index
        self._body = body
        self._tokenizer = tokenizer
        self._prompt_fields = prompt_fields
        self._pieces = [echo] if echo else []
        self._offset = len(echo.text) if echo else 0
        self._token_ids: list[int] = []
        self._speller = None
        if body.logprobs is not None:
            skips = body.skip_special_tokens is not False
            self._speller = logprobs.AnswerSpeller(tokenizer, result.prompt_token_ids, skips)

    def add(self, delta: CompletionOutput) -> None:
        body = self._body
        self._ending = {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        if body.echo and body.max_tokens == 0:  # Evaluation harnesses score a text this way.
            return
        self._token_ids += delta.token_ids
        scores = {}
        if self._speller:
            spelled = self._speller.add(delta)
            as_ids = bool(body.return_tokens_as_token_ids)
            scores = logprobs.text_logprobs(spelled, self._offset, self._tokenizer, as_ids)
            self._offset += sum(len(token.text) for token in spelled)
        self._pieces.append(_Piece(delta.text, scores))

    def take(self) -> Json:
        """Returns the choice's JSON for what was added since the last call."""
        pieces = self._pieces
        names = pieces[0].scores if self._speller else ()
        scores = {name: EncodedList.joined(piece.scores[name] for piece in pieces) for name in names}
        choice = {
            "index": self._index,
            "text": "".join(piece.text for piece in pieces),
            "logprobs": scores if self._speller else None,
            **self._ending,
            **token_ids_field(self._body, self._token_ids),
            **self._prompt_fields,
        }
        self._pieces, self._token_ids, self._prompt_fields = [], [], {}
        return choice
