"""Serves vLLM's `/score`, and `/rerank` in the form that Cohere's and Jina's clients use."""

from functools import partial
from itertools import cycle
from typing import Any, ClassVar

from pydantic import AliasChoices, Field

from hpu_mm.engine.pooling.vectors import cosine
from hpu_mm.errors import RequestError
from hpu_mm.multimodal.sources import naming
from hpu_mm.server.api.bodies import OFF, NoopFields
from hpu_mm.server.api.pooling.bodies import Item, PoolingBody, as_item, listed
from hpu_mm.server.api.pooling.job import Input, PoolingJob
from hpu_mm.server.api.pooling.query import open_query
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import Json, Reply

_Items = str | Json | list[Any]


class _PairsBody(PoolingBody):
    max_tokens_per_query: int = Field(0, ge=0)  # A value of 0 cuts nothing.
    max_tokens_per_doc: int = Field(0, ge=0)


class ScoreBody(_PairsBody):
    """This class validates a request to score one query with each document, or two lists pair by pair."""

    queries: _Items = Field(validation_alias=AliasChoices("queries", "data_1", "text_1"))
    documents: _Items = Field(validation_alias=AliasChoices("documents", "items", "data_2", "text_2"))


class RerankBody(_PairsBody):
    """This class validates a request to sort documents by how well each answers a query."""

    NOOP_FIELDS: ClassVar[NoopFields] = {
        **PoolingBody.NOOP_FIELDS,
        "rank_fields": ([], ["text"]),
        "max_chunks_per_doc": (1,),
        **dict.fromkeys(("return_embeddings", "truncation"), OFF),
    }

    query: str | Json
    documents: _Items
    top_n: int = Field(0, ge=0)  # A value of 0 returns every document.
    return_documents: bool = True


async def score(server: ServerState, body: ScoreBody, call: Call) -> Reply:
    """Returns the score of each pair, in the order of the documents."""
    queries, documents = _items(body.queries, "query", "queries"), _items(body.documents)
    job, scores = await _scores(server, body, queries, documents, call)
    data = [{"index": index, "object": "score", "score": value} for index, value in enumerate(scores)]
    return job.head("score") | {"object": "list", "data": data}


async def rerank(server: ServerState, body: RerankBody, call: Call) -> Reply:
    """Returns the `top_n` best documents, best first. Documents with equal scores keep their order."""
    documents = _items(body.documents)
    job, scores = await _scores(server, body, _items(body.query, "query", "query"), documents, call)
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": _echo(documents[index])} if body.return_documents else {})
        for index in best
    ]
    return job.head("rerank") | {"results": await server.encoded_list(results, call)}


async def _scores(
    server: ServerState, body: _PairsBody, queries: list[Item], documents: list[Item], call: Call
) -> tuple[PoolingJob, list[float]]:
    """Scores each pair with a reranker, or as the cosine of an embedder's two vectors."""
    pooling = server.processor.pooling
    if len(queries) not in (1, len(documents)):
        raise RequestError(
            f"the request has {len(queries)} queries and {len(documents)} documents; "
            "give one query, or one for each document"
        )
    if pooling.task == "embed":
        job = PoolingJob(server, body, call, len(queries) + len(documents))
        return job, await _cosines(server, body, job, queries, documents)
    job = PoolingJob(server, body, call, len(documents))
    shared = queries[0] if len(queries) == 1 else None
    if isinstance(shared, dict):
        with naming("query", 0):
            shared = await open_query(server, shared, job.cost_of(shared), len(documents), call)
    draft = partial(
        pooling.draft_pair,
        params=body.params(),
        max_tokens_per_query=body.max_tokens_per_query or None,
        max_tokens_per_doc=body.max_tokens_per_doc or None,
        **job.shared,
    )
    name = "pair" if shared is None else "document"
    pairs = zip(queries if shared is None else [shared] * len(documents), documents, strict=True)
    inputs = [Input(partial(draft, *pair), pair, (name, index)) for index, pair in enumerate(pairs)]
    return job, [float(result[0]) for result in await job.run(inputs, shared)]


async def _cosines(
    server: ServerState, body: _PairsBody, job: PoolingJob, queries: list[Item], documents: list[Item]
) -> list[float]:
    """Embeds each side once, with the checkpoint's prompt for that side, and returns each pair's cosine."""
    if body.max_tokens_per_query or body.max_tokens_per_doc:
        raise RequestError(
            "only a reranker takes max_tokens_per_query and max_tokens_per_doc; use truncate_prompt_tokens"
        )
    draft = partial(server.processor.pooling.draft_embedding, params=body.params(), **job.shared)
    query = partial(draft, prompt_name="query" if body.instruction is None else None)
    document = partial(draft, prompt_name="document", instruction=None)
    inputs = [Input(partial(query, x), x, ("query", index)) for index, x in enumerate(queries)]
    inputs += (Input(partial(document, x), x, ("document", index)) for index, x in enumerate(documents))
    vectors = await job.run(inputs)
    return list(map(cosine, cycle(vectors[: len(queries)]), vectors[len(queries) :]))


def _items(given: Any, name: str = "document", field: str = "documents") -> list[Item]:
    items = []
    for index, item in enumerate(listed(given, field)):
        with naming(name, index):
            items.append(as_item(item))
    return items


def _echo(document: Item) -> Json:
    if isinstance(document, str):
        return {"text": document, "multi_modal": None}
    return {"text": None, "multi_modal": document["content"]}
