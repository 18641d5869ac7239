"""Serves OpenAI's Responses API without stored state, by translating each request into a chat."""

from hpu_mm.errors import ContextError
from hpu_mm.server.api.blocks import BlockStream, whole_or_streamed
from hpu_mm.server.api.responses.body import ResponsesBody
from hpu_mm.server.api.responses.envelope import Envelope
from hpu_mm.server.api.responses.writer import Writer
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.replies import EventStream, Reply

__all__ = ["ResponsesBody", "respond"]


async def respond(server: ServerState, body: ResponsesBody, call: Call) -> Reply:
    """Creates a response, as one reply or as a stream of events."""
    body.truncation = body.truncation or server.processor.config.truncation  # The response echoes it.
    envelope = Envelope(body, server.models.name_of(body.model))
    try:
        blocks = await BlockStream().start(server, body.as_chat, call)
    except ContextError as error:
        # Codex compacts only after a stream that fails with this code, and takes a 400 as final. Other
        # clients get the 400, because the official type for a failed response lacks the code.
        if not (body.stream and (body.client_metadata is not None or "codex" in call.client.lower())):
            raise
        return EventStream(envelope.refusal(ApiError.of(error)), envelope.failure)
    writer = Writer(envelope, body.toolbox, blocks, server.processor.tool_format.new_id)
    stream = EventStream(writer.events(), envelope.failure, writer.keep_alive)
    return await whole_or_streamed(stream, body.stream, writer.response)
