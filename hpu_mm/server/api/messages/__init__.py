"""Serves Anthropic's Messages API, by translating each request into a chat and its events back."""

from hpu_mm.server.api.blocks import (
    BlockStream,
    whole_or_streamed,
)
from hpu_mm.server.api.messages.body import MessagesBody
from hpu_mm.server.api.messages.writer import MessageWriter
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.api.tokenize import TokenizeBody, tokenize
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import EventStream, Reply

__all__ = ["MessagesBody", "count_tokens", "create"]


async def count_tokens(server: ServerState, body: MessagesBody, call: Call) -> Reply:
    """Counts the tokens of a message's prompt, without running the model."""
    chat = await server.processor.pools.run(
        server.text_cost(call), lambda: TokenizeBody(**body.conversation())
    )
    return {"input_tokens": (await tokenize(server, chat, call))["count"]}


async def create(server: ServerState, body: MessagesBody, call: Call) -> Reply:
    """Answers a message, as one reply or as a stream of events."""
    writer = MessageWriter(await BlockStream().start(server, body.as_chat, call))
    events = EventStream(writer.events(), lambda error: error.anthropic_body, lambda: [{"type": "ping"}])
    return await whole_or_streamed(events, body.stream, writer.message)
