"""Lists the POST routes. To add one, write its body and its handler, and give them a line in `ROUTES`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from hpu_mm.server.api import audio, chat, completions, messages, responses, tokenize
from hpu_mm.server.api.bodies import Body, ChatBody
from hpu_mm.server.api.models import LoadLoraBody, UnloadLoraBody
from hpu_mm.server.api.pooling import cohere, embeddings, scores
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import Reply


class Route(NamedTuple):
    """A route has a name for the OpenAPI description, a model that validates its body, and a handler."""

    name: str
    body: type[Body]
    handler: Callable[[ServerState, Any, Call], Awaitable[Reply]]


ROUTES = {
    "/v1/chat/completions": Route("chat", ChatBody, chat.create_completion),
    "/v1/completions": Route("complete", completions.CompletionBody, completions.complete),
    "/v1/responses": Route("respond", responses.ResponsesBody, responses.respond),
    "/v1/messages": Route("message", messages.MessagesBody, messages.create),
    "/v1/messages/count_tokens": Route("count", messages.MessagesBody, messages.count_tokens),
    "/v1/audio/transcriptions": Route("transcribe", audio.AudioForm, partial(audio.transcribe, "transcribe")),
    "/v1/audio/translations": Route("translate", audio.AudioForm, partial(audio.transcribe, "translate")),
    "/v1/embeddings": Route("embed", embeddings.EmbeddingBody, embeddings.create_embeddings),
    "/v2/embed": Route("cohere_embed", cohere.CohereEmbedBody, cohere.create_embeddings),
    "/pooling": Route("pool", embeddings.PoolBody, embeddings.pool),
    "/classify": Route("classify", embeddings.ClassifyBody, embeddings.classify),
    **dict.fromkeys(("/score", "/v1/score"), Route("score", scores.ScoreBody, scores.score)),
    **dict.fromkeys(
        ("/rerank", "/v1/rerank", "/v2/rerank"), Route("rerank", scores.RerankBody, scores.rerank)
    ),
    "/tokenize": Route("tokenize", tokenize.TokenizeBody, tokenize.tokenize),
    "/detokenize": Route("detokenize", tokenize.DetokenizeBody, tokenize.detokenize),
}

# These routes are off by default, because they let a client read any folder and download from the hub.
LORA_ROUTES = {
    "/v1/load_lora_adapter": Route(
        "load_lora_adapter", LoadLoraBody, lambda server, body, _: server.models.load(body)
    ),
    "/v1/unload_lora_adapter": Route(
        "unload_lora_adapter", UnloadLoraBody, lambda server, body, _: server.models.unload(body)
    ),
}
