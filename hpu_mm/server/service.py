"""Chat and text completions, apart from how they are carried."""

import time
import uuid
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from hpu_mm.chat.tool_formats import arguments_of
from hpu_mm.config.setting_types import video_sampling
from hpu_mm.constraints.answer_rules import ChatStyle
from hpu_mm.engine.async_engine import AsyncEngine
from hpu_mm.errors import RequestError
from hpu_mm.inputs.messages import has_documents
from hpu_mm.inputs.requests import Draft
from hpu_mm.multimodal.documents import READING_COST
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.multimodal.sources import Origin
from hpu_mm.outputs import RequestOutput
from hpu_mm.request import Adapter, Request, RequestOptions
from hpu_mm.sampling_params import SamplingParams, StructuredOutputsParams
from hpu_mm.server.admission import Ticket
from hpu_mm.server.answers import ChatAnswer, Echo, TextAnswer, encoded_prompt_logprobs
from hpu_mm.server.bodies import (
    ChatBody,
    CompletionBody,
    GenerationBody,
    Json,
    TokenizeBody,
    Tool,
)
from hpu_mm.server.choices import reply_of
from hpu_mm.server.errors import ApiError
from hpu_mm.server.exchange import current_exchange
from hpu_mm.server.footprint import Footprint
from hpu_mm.server.replies import Reply
from hpu_mm.server.served_models import ServedModels

_GRAMMAR_WORK = 2**21  # never trivial, as compiling a schema may take a second


class Call(NamedTuple):
    """What a route knows of a request, beside its body."""

    ticket: Ticket
    size: int  # of the body


class Service:
    def __init__(
        self, engine: AsyncEngine, models: ServedModels, origin: Origin, tokens_as_ids: bool = False
    ) -> None:
        self.frontend = frontend = engine.frontend
        self.engine = engine
        self.models = models
        self.pools = frontend.preparer.pools
        self.origin = origin
        self._tokens_as_ids = tokens_as_ids
        self._builder = frontend.requests
        self._max_model_len = frontend.limits.max_model_len

    def admit(self, model: str | None, answers: int, ticket: Ticket) -> Adapter | None:
        adapter = self.models.adapter(model)
        self.require_ready()
        ticket.admit(answers)
        return adapter

    def require_ready(self) -> None:
        if not self.engine.is_ready:
            raise ApiError(503, str(self.engine.failure or "the engine is warming up; wait for /health"))

    async def chat(self, body: ChatBody, call: Call) -> Reply:
        terms = self._terms(body, body.n, call)
        cost = self.chat_cost(body.messages, call, body.is_structured)
        draft = await self.pools.run(cost, self._draft_chat, body, call, terms)
        windows = await self.frontend.preparer.finish(draft, call.ticket.charge)
        of_prompt: Json = {}
        is_resized = any(span.media.is_resized for span in windows[0].spans)
        current_exchange().is_shrunk_to_fit = windows[0].is_shrunk_to_fit

        async def answers(result: RequestOutput) -> list[ChatAnswer]:
            of_prompt.update(await self._of_prompt(body, result))
            if is_resized:
                of_prompt["media"] = list(map(asdict, result.media))
            style = self.frontend.tokenizer, self._builder.tool_format, self._builder.thinking
            return [ChatAnswer(body, result.prompt_token_ids, *style) for _ in range(body.n)]

        head = self._head(
            "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", body.model
        )
        return await reply_of(
            body, self.engine.submit_windows(windows), answers, head, of_prompt, call.ticket
        )

    async def complete(self, body: CompletionBody, call: Call) -> Reply:
        terms = self._terms(body, body.n * len(body.prompts), call)
        if body.echo and body.stream and body.n > 1:
            raise RequestError("echo cannot be streamed with n above 1; leave out one")
        cost = self.text_cost(call, body.is_structured)
        requests = await self.pools.run(cost, self._completion_requests, body, call, terms)
        tokenizer = self.frontend.tokenizer

        async def answers(result: RequestOutput) -> list[TextAnswer]:
            echo = None
            if body.echo:
                entries = len(result.prompt_token_ids) * (1 + (body.logprobs or 0))
                echo = await self.pools.run(JobCost.of_text(entries), Echo, body, result, tokenizer)
            of_prompt = await self._of_prompt(body, result)
            return [
                TextAnswer(body, result.prompt_token_ids, tokenizer, echo, of_prompt) for _ in range(body.n)
            ]

        head = self._head("cmpl", "text_completion", body.model)
        return await reply_of(body, self.engine.submit(requests), answers, head, {}, call.ticket)

    def text_cost(self, call: Call, is_structured: bool = False) -> JobCost:
        return JobCost.of_text(
            min(call.size, self._builder.limits.max_text_bytes), _GRAMMAR_WORK * is_structured
        )

    def chat_cost(self, messages: Any, call: Call, is_structured: bool = False) -> JobCost:
        if not has_documents(messages):
            return self.text_cost(call, is_structured)
        call.ticket.charge(call.size * 3 // 4)  # their files, which the draft holds
        return READING_COST

    def draft_conversation(
        self, body: ChatBody | TokenizeBody, params: SamplingParams, terms: RequestOptions
    ) -> Draft:
        sampling = video_sampling(body.media_io_kwargs, RequestError)
        settings = (sampling if "video" in self.frontend.limits.max_items else {}) | (
            body.mm_processor_kwargs or {}
        )
        return self._builder.draft_chat(
            body.messages,
            params,
            body.template_options(),
            settings,
            self.origin,
            bool(body.add_special_tokens),
            terms,
            _style_of(body),
        )

    def _terms(self, body: GenerationBody, answers: int, call: Call) -> RequestOptions:
        terms = RequestOptions(self.admit(body.model, answers, call.ticket), body.cache_salt, body.priority)
        self._builder.limits.check_terms(terms)
        if body.return_tokens_as_token_ids is None:
            body.return_tokens_as_token_ids = self._tokens_as_ids
        return terms

    def _draft_chat(self, body: ChatBody, call: Call, terms: RequestOptions) -> Draft:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs; set that to true")
        longest = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        params = body.params(self.frontend.default_params, max_tokens=longest, logprobs=logprobs)
        if forced := self._forced_call(body):
            params = replace(params, structured_outputs=forced)
        footprint = Footprint(params, 1, self._max_model_len)
        draft = self.draft_conversation(body, footprint.params, terms)
        call.ticket.charge(footprint.add(draft.request))
        return draft

    def _completion_requests(self, body: CompletionBody, call: Call, terms: RequestOptions) -> list[Request]:
        more: Json = {"logprobs": body.logprobs}
        if body.echo and body.prompt_logprobs is None:
            more["prompt_logprobs"] = body.logprobs
        if body.echo and body.max_tokens == 0:
            more["max_tokens"] = 1
        params: SamplingParams = body.params(self.frontend.default_params, **more)
        footprint = Footprint(params, len(body.prompts), self._max_model_len)
        requests = []
        for prompt in body.prompts:
            given = prompt if isinstance(prompt, str) else {"prompt_token_ids": prompt}
            requests.append(
                self._builder.from_prompt(given, footprint.params, terms, body.add_special_tokens)
            )
            call.ticket.charge(footprint.add(requests[-1]))
        return requests

    def _forced_call(self, body: ChatBody) -> StructuredOutputsParams | None:
        """A forced call is the whole answer, so it takes the place of any structured output."""
        choice = body.tool_choice
        if choice in ("none", "auto"):
            return None
        tools = [
            t for t in body.tools if not isinstance(choice, Tool) or t.function.name == choice.function.name
        ]
        if not tools:
            raise RequestError("tool_choice asks for a function that is not in tools; add it there")
        schemas = {tool.function.name: arguments_of(dict(tool.function)) for tool in tools}
        return StructuredOutputsParams(json=self._builder.tool_format.schema(schemas))

    def _head(self, prefix: str, kind: str, model: str | None) -> Json:
        return {
            "id": f"{prefix}-{current_exchange().id or uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self.models.name_of(model),
        }

    async def _of_prompt(self, body: GenerationBody, result: RequestOutput) -> Json:
        """What vLLM adds about a prompt. A stream has only what was asked for."""
        scores = None
        if body.prompt_logprobs is not None:
            entries = len(result.prompt_token_ids) * (1 + body.prompt_logprobs)
            scores = await self.pools.run(JobCost.of_text(entries), encoded_prompt_logprobs, result)
        added = {
            "prompt_logprobs": scores,
            "prompt_token_ids": result.prompt_token_ids if body.return_token_ids else None,
        }
        return {name: value for name, value in added.items() if value is not None or not body.stream}


def _style_of(body: ChatBody | TokenizeBody) -> ChatStyle:
    if not isinstance(body, ChatBody):
        return ChatStyle()
    return ChatStyle(
        thinking_budget=body.thinking_token_budget,
        may_call=body.may_call_or_answer,
        parallel_calls=body.parallel_tool_calls,
    )
