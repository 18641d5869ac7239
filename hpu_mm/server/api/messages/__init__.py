"""Serves Anthropic's Messages API, by translating each request into a chat and its events back."""

from hpu_mm.errors import ContextError
from hpu_mm.server.api.blocks import BlockStream, whole_or_streamed
from hpu_mm.server.api.messages.body import MessagesBody
from hpu_mm.server.api.messages.writer import MessageWriter
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.api.tokenize import TokenizeBody, tokenize
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import EventStream, Json, Reply

__all__ = ["MessagesBody", "count_tokens", "create"]


async def create(server: ServerState, body: MessagesBody, call: Call) -> Reply:
    """Answers a message, as one reply or as a stream of events."""
    body, edits = await _edited(server, body, call)
    blocks = await BlockStream().start(server, body.as_chat, call)
    writer = MessageWriter(body, blocks, edits, server.processor.limits.max_model_len)
    events = EventStream(writer.events(), lambda error: error.anthropic_body, writer.keep_alive)
    return await whole_or_streamed(events, body.stream, writer.message)


async def count_tokens(server: ServerState, body: MessagesBody, call: Call) -> Reply:
    """Counts the tokens of a message's prompt, without running the model."""
    body, edits = await _edited(server, body, call)
    reply = await _counted(server, body, call)
    if body.context_management:
        original = reply["input_tokens"] + sum(edit["cleared_input_tokens"] for edit in edits)
        reply["context_management"] = {"original_input_tokens": original}
    return reply


async def _counted(server: ServerState, body: MessagesBody, call: Call) -> Json:
    """Returns a prompt's length even if it is over the context, as clients count to learn whether it fits."""
    chat = await server.processor.pools.run(
        server.text_cost(call), lambda: TokenizeBody(**body.conversation())
    )
    try:
        found = await tokenize(server, chat, call)
    except ContextError as error:
        found = {"count": error.tokens}
    call.reservation.release_answer()
    return {"input_tokens": found["count"]} | {key: found[key] for key in found.keys() & {"dropped_media"}}


async def _edited(server: ServerState, body: MessagesBody, call: Call) -> tuple[MessagesBody, list[Json]]:
    """Returns the body after the edits of its `context_management`, and a report of each applied edit."""

    async def length_of(messages: list[Json]) -> int:
        # A chat with too many pictures must have a length too, since the edit may be what clears them.
        variant = body.model_copy(update={"messages": messages, "truncation": "auto"})
        return int((await _counted(server, variant, call))["input_tokens"])

    processor = server.processor
    messages = body.messages
    reports = []
    for edit in body.context_management.edits if body.context_management else ():
        edited = await processor.pools.run(server.text_cost(call), edit.applied, messages)
        if edited and edit.is_due(tokens := await length_of(messages), processor.limits.max_model_len):
            cleared = max(0, tokens - await length_of(edited.messages))
            if edit.is_worth(cleared):
                messages = edited.messages
                reports.append({"type": edit.type, "cleared_input_tokens": cleared, **edited.report})
    return body.model_copy(update={"messages": messages}), reports
