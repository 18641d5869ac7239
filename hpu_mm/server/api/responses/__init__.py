"""Serves OpenAI's Responses API without stored state, by translating each request into a chat."""

from hpu_mm.server.api.blocks import BlockStream, whole_or_streamed
from hpu_mm.server.api.responses.body import ResponsesBody
from hpu_mm.server.api.responses.writer import Writer
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import EventStream, Reply

__all__ = ["ResponsesBody", "respond"]


async def respond(server: ServerState, body: ResponsesBody, call: Call) -> Reply:
    """Creates a response, as one reply or as a stream of events."""
    writer = Writer(body, await BlockStream().start(server, body.as_chat, call))
    return await whole_or_streamed(EventStream(writer.events(), writer.failure), body.stream, writer.response)
