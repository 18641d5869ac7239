"""Serves vLLM's tokenizer routes, which run no model: `/tokenize`, `/detokenize` and `/tokenizer_info`."""

from dataclasses import replace
from typing import Annotated

from hpu_mm.constraints.answer_rules import ChatStyle
from hpu_mm.errors import RequestError
from hpu_mm.inputs.footprint import BYTES_PER_CHAR, BYTES_PER_TOKEN
from hpu_mm.inputs.messages import has_documents
from hpu_mm.inputs.processor import Draft, Processor
from hpu_mm.multimodal.documents import READING_COST
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.request import RequestOptions
from hpu_mm.server.api.bodies import MAX_TOKEN_IDS, Body, Conversation, at_most
from hpu_mm.server.api.chat import draft_conversation, dropped_field
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import Json

_PLAIN = (str, bool, int, float, type(None))


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    return_token_strs: bool = False
    max_tokens: int | None = None  # The answer's room decides how much media is scaled down or dropped.


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[list[int], at_most(MAX_TOKEN_IDS)]


async def tokenize(server: ServerState, body: TokenizeBody, call: Call) -> Json:
    """Returns the tokens of a prompt or a chat. Media is not decoded, as its headers decide its tokens."""
    options = RequestOptions(server.models.adapter(body.model))
    processor = server.processor
    run, cost = processor.pools.run, server.text_cost(call)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("give either prompt or messages")
    dropped: Json = {}
    if body.prompt is not None:
        tokens = await run(cost, processor.encode, body.prompt, body.add_special_tokens is not False)
    else:
        call.reservation.reserve_answers(1)
        draft = await run(
            READING_COST if has_documents(body.messages) else cost, _draft, server, body, options
        )
        request = (await processor.outline(draft, call.reservation.reserve_bytes)).request
        tokens, dropped = list(request.token_ids), dropped_field(request)
    call.reservation.reserve_bytes(BYTES_PER_TOKEN * len(tokens) * (3 if body.return_token_strs else 1))
    spell = processor.tokenizer.reference.convert_ids_to_tokens
    pieces = await run(cost, spell, tokens) if body.return_token_strs else None
    limit = processor.limits.max_model_len
    return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": pieces} | dropped


def _draft(server: ServerState, body: TokenizeBody, options: RequestOptions) -> Draft:
    """Drafts a chat as the route that answers it would, which for an embedder is `/v1/embeddings`."""
    processor = server.processor
    if not processor.limits.is_pooling:
        params = replace(
            processor.default_params, max_tokens=None if body.max_tokens == -1 else body.max_tokens
        )
        return draft_conversation(server, body, params, options, ChatStyle())
    if processor.pooling.task == "score":
        raise RequestError("this model is a reranker, and reads no chats; tokenize a prompt in their place")
    if body.truncation == "auto":
        raise RequestError("an embedder reads all media of an input; leave out truncation")
    defaults = Conversation.model_fields.keys() - body.model_fields_set  # The checkpoint declares its own.
    return processor.pooling.draft_embedding(
        body.messages,
        PoolingParams(),
        origin=server.origin,
        options=options,
        settings=server.media_settings(body),
        template_options={name: x for name, x in body.template_options().items() if name not in defaults},
        add_special_tokens=body.add_special_tokens,
    )


async def detokenize(server: ServerState, body: DetokenizeBody, call: Call) -> Json:
    """Returns the text of a list of token ids."""

    def decode() -> str:
        server.processor.checks.check_tokens(body.tokens)
        text = server.processor.tokenizer.decode(body.tokens)
        call.reservation.reserve_bytes(BYTES_PER_CHAR * len(text))
        return text

    server.models.adapter(body.model)  # This call refuses an unknown model.
    return {"prompt": await server.processor.pools.run(server.text_cost(call), decode)}


def tokenizer_info(processor: Processor) -> Json:
    """Returns the tokenizer's settings and chat template, but not the paths of its files on this host."""
    tokenizer = processor.tokenizer
    reference = tokenizer.reference
    settings = {
        name: value
        for name, value in reference.init_kwargs.items()
        if isinstance(value, _PLAIN) and not name.endswith(("_file", "_path", "_dir"))
    }
    special = {name: token for name, token in reference.special_tokens_map.items() if isinstance(token, str)}
    return (
        settings
        | special
        | {
            "tokenizer_class": type(reference).__name__,
            "chat_template": next(iter(tokenizer.chat_templates), None),
            "model_max_length": processor.limits.max_model_len,
        }
    )
