"""The routes that only use the tokenizer."""

from hpu_mm.engine.frontend import Frontend
from hpu_mm.errors import RequestError
from hpu_mm.request import RequestOptions
from hpu_mm.server.bodies import DetokenizeBody, Json, TokenizeBody
from hpu_mm.server.footprint import Footprint
from hpu_mm.server.service import Call, Service

_PLAIN = (str, bool, int, float, type(None))


async def tokenize(service: Service, body: TokenizeBody, call: Call) -> Json:
    """Media is not decoded: its headers decide its tokens."""
    terms = RequestOptions(service.models.adapter(body.model))
    frontend = service.frontend
    if body.prompt is not None and body.messages is None:
        add_start = body.add_special_tokens is not False
        tokens = await service.pools.run(
            service.text_cost(call), frontend.requests.encode, body.prompt, add_start
        )
        call.ticket.charge(Footprint.of_tokens(len(tokens)))
    elif body.prompt is None and body.messages is not None:
        call.ticket.admit(1)
        cost = service.chat_cost(body.messages, call)
        draft = await service.pools.run(
            cost, service.draft_conversation, body, frontend.default_params, terms
        )
        tokens = list((await frontend.preparer.outline(draft, call.ticket.charge)).request.token_ids)
    else:
        raise RequestError("give either prompt or messages")
    pieces = None
    if body.return_token_strs:
        call.ticket.charge(2 * Footprint.of_tokens(len(tokens)))
        spell = frontend.tokenizer.reference.convert_ids_to_tokens
        pieces = await service.pools.run(service.text_cost(call), spell, tokens)
    limit = frontend.limits.max_model_len
    return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": pieces}


async def detokenize(service: Service, body: DetokenizeBody, call: Call) -> Json:
    def decode() -> str:
        service.frontend.requests.limits.check_tokens(body.tokens)
        text = service.frontend.tokenizer.decode(body.tokens)
        call.ticket.charge(Footprint.of_text(text))
        return text

    service.models.adapter(body.model)
    return {"prompt": await service.pools.run(service.text_cost(call), decode)}


def tokenizer_info(frontend: Frontend) -> Json:
    """Without the paths of its files."""
    tokenizer = frontend.tokenizer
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
            "model_max_length": frontend.limits.max_model_len,
        }
    )
