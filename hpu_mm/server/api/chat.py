"""Serves OpenAI's chat completions, and starts the chats of the Responses and Messages APIs."""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import asdict, replace

from hpu_mm.constraints.answer_rules import ChatStyle
from hpu_mm.errors import RequestError
from hpu_mm.inputs.messages import has_documents
from hpu_mm.inputs.processor import Draft
from hpu_mm.multimodal.documents import READING_COST
from hpu_mm.request import Request, RequestOptions
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.server.api.bodies import ChatBody, Conversation, Tool
from hpu_mm.server.api.events import AnswerParser, ChatEvent, join_events
from hpu_mm.server.api.generation import Generation, admit, token_ids_field
from hpu_mm.server.api.logprobs import check_logprob_count, limit_answer_length
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import EventStream, Json, Reply


class Chat(Generation):
    """A chat is a running generation with one prompt, whose deltas are parsed into `ChatEvent` objects."""

    def __init__(self, server: ServerState, body: ChatBody, call: Call, request: Request) -> None:
        super().__init__(server, body, call, [request])
        processor = server.processor
        style = request, processor.tokenizer, processor.tool_format, processor.thinking
        self._parsers = [AnswerParser(body, *style) for _ in range(body.n)]
        self._is_resized = any(span.media.is_resized for span in request.spans)
        self._dropped_field = dropped_field(request)

    async def events(self) -> AsyncIterator[ChatEvent]:
        async for _, delta in self:
            event = self._parsers[delta.index].parse(delta)
            if event.text:
                self.note_content(delta)
            yield event

    def media_field(self) -> Json:
        """Returns the reply's fields about media: the sizes that the model saw, and what it did not see."""
        sizes = {"media": list(map(asdict, self.stream.results[0].media))} if self._is_resized else {}
        return sizes | self._dropped_field


def dropped_field(request: Request) -> Json:
    """Returns a reply's `dropped_media` field, if `truncation` has dropped anything."""
    return {"dropped_media": list(map(asdict, request.dropped_media))} if request.dropped_media else {}


async def start_chat(server: ServerState, body: ChatBody, call: Call) -> Chat:
    """Admits a chat, has the processor turn it into a request, and submits that to the engine."""
    processor = server.processor
    options = admit(server, body, call)

    def make_draft() -> Draft:
        style = ChatStyle(
            thinking_budget=body.thinking_token_budget,
            may_call=body.may_call_or_answer,
            parallel_calls=body.parallel_tool_calls,
            required=_required_tools(body),
        )
        draft = draft_conversation(server, body, _sampling_params(server, body), options, style)
        check_logprob_count([draft.request], processor.limits.max_model_len)
        return draft

    cost = READING_COST if has_documents(body.messages) else server.text_cost(call, body.is_structured)
    request = await processor.finish(
        await processor.pools.run(cost, make_draft), call.reservation.reserve_bytes
    )
    call.is_shrunk_to_fit = request.is_shrunk_to_fit or bool(request.dropped_media)
    return Chat(server, body, call, request)


def draft_conversation(
    server: ServerState, body: Conversation, params: SamplingParams, options: RequestOptions, style: ChatStyle
) -> Draft:
    """Renders and tokenizes a body's messages. Documents are opened, but other media is left unread."""
    settings = server.media_settings(body)
    add_start = bool(body.add_special_tokens)
    return server.processor.draft_chat(
        body.messages,
        params,
        body.template_options(),
        settings,
        server.origin,
        add_start,
        options,
        style,
        body.truncation,
    )


async def create_completion(server: ServerState, body: ChatBody, call: Call) -> Reply:
    """Answers a chat `n` times, as one reply or as a stream of chunks."""
    chat = await start_chat(server, body, call)
    head = chat.head("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")

    async def about_prompt() -> Json:
        return await chat.prompt_fields(chat.stream.results[0]) | chat.media_field()

    has_ended: dict[int, bool] = {}  # This has an entry for each answer that the stream has begun.

    def content_of(event: ChatEvent) -> Json:
        choice = _choice(body, event, is_first=event.answer_index not in has_ended)
        has_ended[event.answer_index] = bool(event.finish_reason)
        return {"choices": [choice]}

    async def contents() -> AsyncIterator[Json]:
        is_first = True
        async for event in chat.events():
            yield (await about_prompt() if is_first else {}) | content_of(event)
            is_first = False

    def keep_alive() -> list[Json]:
        """Returns an empty delta of an unfinished answer, since many clients index `choices` unchecked."""
        if (index := next((x for x in range(body.n) if not has_ended.get(x)), None)) is None:
            return []
        extras = {} if has_ended else chat.media_field()
        return [chat.chunk(head, extras | content_of(ChatEvent.empty(index)))]

    if body.stream:
        return EventStream(chat.chunks(head, contents()), keep_alive=keep_alive)
    answers = defaultdict(list)
    async for event in chat.events():
        answers[event.answer_index].append(event)
    choices = [_choice(body, join_events(answers[index]), is_first=True) for index in range(body.n)]
    return head | await about_prompt() | {"choices": choices} | chat.totals()


def _choice(body: ChatBody, event: ChatEvent, is_first: bool) -> Json:
    """Writes an event as a choice: with a `delta` in a stream, and with a `message` in a whole reply."""
    message: Json = {"role": "assistant", "refusal": None} if is_first else {}
    message["content"] = event.text or (None if event.calls else "")
    if event.reasoning:  # Some clients read `reasoning`, and others `reasoning_content`.
        message |= {"reasoning": event.reasoning, "reasoning_content": event.reasoning}
    if event.calls:
        message["tool_calls"] = [
            {
                **({"index": index} if body.stream else {}),
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for index, call in enumerate(event.calls)
        ]
    return {
        "index": event.answer_index,
        "delta" if body.stream else "message": message,
        "logprobs": {"content": event.logprobs} if body.logprobs else None,
        "finish_reason": event.finish_reason,
        "stop_reason": event.stop_reason,
        **token_ids_field(body, event.token_ids),
    }


def _sampling_params(server: ServerState, body: ChatBody) -> SamplingParams:
    for name in ("top_logprobs", "logprob_token_ids"):
        if getattr(body, name) and not body.logprobs:
            raise RequestError(f"{name} needs logprobs; set logprobs to true")
    longest = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    params = body.params(server.processor.default_params, max_tokens=longest, logprobs=logprobs)
    if body.tool_choice not in ("none", "auto"):  # The required call replaces any other format.
        params = replace(params, structured_outputs=None)
    return limit_answer_length(params, 1)


def _required_tools(body: ChatBody) -> list[str]:
    """Returns the names of the tools of which the model must call one, or none if it need not call."""
    choice = body.tool_choice
    if choice in ("none", "auto"):
        return []
    names = [tool.function.name for tool in body.tools]
    if not (names := [x for x in names if not isinstance(choice, Tool) or x == choice.function.name]):
        raise RequestError("tool_choice asks for a function that is not in tools; add it there")
    return names
