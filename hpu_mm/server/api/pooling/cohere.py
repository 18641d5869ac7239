"""Serves Cohere's `/v2/embed`, by translating its request into one for `/v1/embeddings`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from hpu_mm.errors import RequestError
from hpu_mm.server.api.bodies import Body, at_most
from hpu_mm.server.api.pooling.bodies import MAX_INPUTS
from hpu_mm.server.api.pooling.embeddings import EmbeddingBody, embed
from hpu_mm.server.api.pooling.encoding import as_base64, as_bits, encode_all
from hpu_mm.server.api.pooling.job import Vector
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import EncodedList, Json, Reply
from hpu_mm.utils.validation import brief

_ENCODERS: dict[str, Callable[[Vector], EncodedList | str]] = {
    "float": lambda vector: EncodedList(vector.tolist()),
    "binary": lambda vector: EncodedList(as_bits(vector, is_signed=True)),
    "ubinary": lambda vector: EncodedList(as_bits(vector, is_signed=False)),
    "base64": as_base64,
}
# Each of Cohere's input types selects the checkpoint's prompt for this role, or else its default prompt.
_ROLES = {
    "search_query": "query",
    **dict.fromkeys(("search_document", "image"), "document"),
    **dict.fromkeys(("classification", "clustering"), None),
}


class CohereEmbedBody(Body):
    model: str | None = None
    texts: Annotated[list[str], at_most(MAX_INPUTS)] = Field([])
    images: Annotated[list[str], at_most(MAX_INPUTS)] = Field([])
    inputs: Annotated[list[Json], at_most(MAX_INPUTS)] = Field([])
    input_type: str | None = None
    output_dimension: int | None = Field(None, ge=1)
    embedding_types: Annotated[list[Literal["float", "binary", "ubinary", "base64"]], at_most(8)] = Field([])
    truncate: Literal["NONE", "START", "END"] = "END"
    max_tokens: int | None = Field(None, ge=1)
    cache_salt: str | None = None
    priority: int = 0


async def create_embeddings(server: ServerState, body: CohereEmbedBody, call: Call) -> Reply:
    """Embeds the texts, the images or the mixed inputs, and writes the vectors in each type asked for."""
    job, vectors = await embed(server, _translated(server, body), call)
    embeddings = {
        name: await encode_all(server, call, vectors, _ENCODERS[name], as_numbers=name == "float")
        for name in dict.fromkeys(body.embedding_types or ["float"])
    }
    texts = await server.encoded_list(body.texts, call)
    return {
        "id": job.head("embd")["id"],
        "response_type": "embeddings_by_type",
        "embeddings": embeddings,
        "texts": texts,
        "meta": {"api_version": {"version": "2"}, "billed_units": {"input_tokens": job.usage.prompt_tokens}},
    }


def _translated(server: ServerState, body: CohereEmbedBody) -> EmbeddingBody:
    prompt_name = _prompt_name(server, body.input_type)
    if sum(map(bool, (body.texts, body.images, body.inputs))) != 1:
        raise RequestError("give exactly one of texts, images and inputs")
    if body.truncate == "NONE" and body.max_tokens:
        raise RequestError("max_tokens cuts each input; set truncate to END or START, or leave it out")
    inputs: list[Any] = body.texts or body.inputs or [{"image": image} for image in body.images]
    return EmbeddingBody(
        model=body.model,
        input=inputs,
        prompt_name=prompt_name,
        dimensions=body.output_dimension,
        truncate_prompt_tokens=None if body.truncate == "NONE" else body.max_tokens or -1,
        truncation_side="left" if body.truncate == "START" else "right",
        cache_salt=body.cache_salt,
        priority=body.priority,
    )


def _prompt_name(server: ServerState, input_type: str | None) -> str | None:
    """Returns the name of the checkpoint's prompt that an input type selects, or None for the default."""
    pooling = server.processor.resolved.pooling
    names = ("query", "document", *(pooling.format.prompts if pooling else ()))
    if input_type is None or input_type in names:
        return input_type
    if input_type not in _ROLES:
        known = ", ".join(dict.fromkeys((*_ROLES, *names)))
        raise RequestError(f"input_type must be one of {known}, not {brief(input_type)}")
    return _ROLES[input_type]
