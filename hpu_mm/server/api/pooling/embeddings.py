"""Serves OpenAI's `/v1/embeddings` with vLLM's extensions, and vLLM's `/pooling` and `/classify`."""

import json
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict

from hpu_mm.errors import RequestError
from hpu_mm.inputs.processor import Draft
from hpu_mm.server.api.bodies import Body, NoopFields
from hpu_mm.server.api.pooling.bodies import PoolingBody, as_item, listed
from hpu_mm.server.api.pooling.encoding import EmbedDtype, Endianness, as_base64, as_bytes, encode_all
from hpu_mm.server.api.pooling.job import Input, PoolingJob, Vector
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import Binary, EncodedList, Json, Reply

_MAX_DESCRIBED = 512  # The header `metadata` then stays within the 64 KiB that HTTP clients read.


class EmbeddingBody(PoolingBody):
    """This class validates a request for vectors. An input is a text, token ids, a chat or an item."""

    input: str | list[Any] | Json | None = None
    messages: list[Any] | None = None  # one chat, or a list of chats
    prompt_name: str | None = None
    dimensions: int | None = None
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: EmbedDtype = "float32"
    endianness: Endianness = "native"
    # Each of these three fields follows the checkpoint's own declaration unless the client sets it.
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @property
    def inputs(self) -> list[Any]:
        if (self.input is None) == (self.messages is None):
            raise RequestError("give either input or messages")
        if self.messages is not None:
            is_several = all(isinstance(chat, list) for chat in self.messages[:1])
            return listed(self.messages if is_several else [self.messages], "messages")
        is_one = _is_token_ids(self.input) or _is_chat(self.input)
        return listed([self.input] if is_one else self.input, "input")

    def template_options(self) -> Json:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("set only one of add_generation_prompt and continue_final_message")
        ending = self.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
        )
        return super().template_options() | ending


class PoolBody(EmbeddingBody):
    """This class validates `/pooling`, whose only task here is to embed a whole input."""

    NOOP_FIELDS: ClassVar[NoopFields] = {**EmbeddingBody.NOOP_FIELDS, "task": ("embed",)}


class ClassifyBody(Body):
    """This body takes any fields, so that `/classify` refuses every request for the same reason."""

    model_config = ConfigDict(extra="ignore")


async def embed(server: ServerState, body: EmbeddingBody, call: Call) -> tuple[PoolingJob, list[Vector]]:
    """Returns the vector of each of the body's inputs, and the job that has counted their tokens."""
    pooling = server.processor.pooling
    if pooling.task != "embed":
        raise RequestError("this model is a reranker, and gives no vectors; use /v1/rerank or /v1/score")
    given = body.inputs
    params = body.params(body.dimensions)
    job = PoolingJob(server, body, call, len(given))

    def draft(content: Any) -> Draft:
        if not _is_chat(content):
            if body.messages is not None:
                raise RequestError('a chat must be a list of messages, each with "role" and "content"')
            content = {"prompt_token_ids": content} if isinstance(content, list) else as_item(content)
        return pooling.draft_embedding(
            content,
            params,
            prompt_name=body.prompt_name,
            add_special_tokens=body.add_special_tokens,
            **job.shared,
        )

    inputs = [
        Input(partial(draft, content), content, ("input", index) if len(given) > 1 else None)
        for index, content in enumerate(given)
    ]
    return job, await job.run(inputs)


async def create_embeddings(server: ServerState, body: EmbeddingBody, call: Call) -> Reply:
    return await _reply(server, body, call, "embd", "embedding", "embedding")


async def pool(server: ServerState, body: PoolBody, call: Call) -> Reply:
    return await _reply(server, body, call, "pool", "pooling", "data")


async def classify(server: ServerState, body: ClassifyBody, call: Call) -> Reply:
    raise RequestError(
        "hpu-mm runs no classifiers; use /v1/score with a reranker, "
        "or a chat with a choice in structured_outputs"
    )


async def _reply(
    server: ServerState, body: EmbeddingBody, call: Call, id_prefix: str, kind: str, key: str
) -> Reply:
    """Embeds the inputs, and writes each vector under `key` in an object of this `kind`, or as raw bytes."""
    if body.encoding_format == "bytes" and len(body.inputs) > _MAX_DESCRIBED:
        raise RequestError(
            "the encoding_format bytes describes each vector in a header, which has room for "
            f"{_MAX_DESCRIBED}; send fewer inputs, or ask for bytes_only"
        )
    job, vectors = await embed(server, body, call)
    head = job.head(id_prefix)
    packing: Json = {"dtype": body.embed_dtype, "endianness": body.endianness}
    if body.encoding_format in ("bytes", "bytes_only"):
        packed = await encode_all(server, call, vectors, partial(as_bytes, **packing), as_numbers=False)
        size = len(packed[0])
        form = {"embed_dtype": body.embed_dtype, "endianness": body.endianness, "shape": vectors[0].shape}
        places = [{"index": i, "start": i * size, "end": (i + 1) * size, **form} for i in range(len(packed))]
        headers = {"metadata": json.dumps(head | {"data": places})} if body.encoding_format == "bytes" else {}
        return Binary(b"".join(packed), headers)
    as_numbers = body.encoding_format == "float"

    def encode(vector: Vector) -> EncodedList | str:
        return EncodedList(vector.tolist()) if as_numbers else as_base64(vector, **packing)

    encoded = await encode_all(server, call, vectors, encode, as_numbers)
    data = [{"index": index, "object": kind, key: vector} for index, vector in enumerate(encoded)]
    return head | {"object": "list", "data": data}


def _is_token_ids(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], int)


def _is_chat(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], dict) and "role" in given[0]
