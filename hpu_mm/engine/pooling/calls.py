"""This module turns a call of `embed` or `score` into requests, and their outputs into the call's results.

`LLM` and `AsyncLLM` differ only in how they run those requests.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic

import numpy as np
from numpy.typing import NDArray

from hpu_mm.engine.jobs import Job, one_each
from hpu_mm.engine.pooling.vectors import cosine
from hpu_mm.errors import RequestError
from hpu_mm.outputs import EmbeddingOutput, Pooled, PoolingRequestOutput, RequestOutput, ScoringOutput
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.utils.validation import is_integer

if TYPE_CHECKING:
    from hpu_mm.inputs.pooling import PoolingInputs

logger = logging.getLogger(__name__)


class PoolingCall(Generic[Pooled]):
    """A pooling call lists its requests, and says which of them make each of its results."""

    def __init__(
        self,
        jobs: Sequence[Job],
        sources: Sequence[Sequence[int]],
        make: Callable[[int, list[NDArray[np.float32] | None]], Pooled],
    ) -> None:
        """`sources` has the indices of each result's jobs. `make` gets its index and those jobs' vectors."""
        self.jobs = jobs
        self.num_results = len(sources)
        self._sources = sources
        self._make: Callable[[int, list[NDArray[np.float32] | None]], Pooled] = make

    def results(self, answered: Sequence[RequestOutput]) -> list[PoolingRequestOutput[Pooled]]:
        """Returns the call's results, given each job's output. A failed result has NaN and an `error`."""
        results = []
        for index, jobs in enumerate(self._sources):
            parts = [answered[job] for job in jobs]
            answers = [part.outputs[0] for part in parts]
            results.append(
                PoolingRequestOutput(
                    "_".join(part.request_id for part in parts),
                    self._make(index, [answer.pooled for answer in answers]),
                    [token for part in parts for token in part.prompt_token_ids],
                    sum(part.num_cached_tokens for part in parts),
                    [item for part in parts for item in part.media],
                    error=next((str(x.stop_reason) for x in answers if x.pooled is None), None),
                )
            )
        if failed := [index for index, result in enumerate(results) if result.error]:
            logger.warning(
                "%d of %d results are NaN and have an error. That of result %d is: %s",
                *(len(failed), len(results), failed[0], results[failed[0]].error),
            )
        return results


def embed_call(
    inputs: "PoolingInputs", prompts: Any, params: Any, **keywords: Any
) -> PoolingCall[EmbeddingOutput]:
    """Returns the call that embeds one prompt or chat, or a list of them, with a request for each."""
    listed = [prompts] if _is_one_prompt(prompts) else prompts
    each = _params_for(params, len(listed))
    draft = partial(inputs.draft_embedding, as_is=True, **keywords)
    jobs = [
        Job(partial(draft, prompt, each[index]), index, _as_list(prompt))
        for index, prompt in enumerate(listed)
    ]

    def make(index: int, vectors: list[NDArray[np.float32] | None]) -> EmbeddingOutput:
        if vectors[0] is None:
            return EmbeddingOutput([math.nan] * (each[index].dimensions or inputs.dimensions))
        return EmbeddingOutput(vectors[0].tolist())

    return PoolingCall(jobs, [[index] for index in range(len(jobs))], make)


def score_call(
    inputs: "PoolingInputs",
    queries: Any,
    documents: Any,
    params: Any,
    adapters: Any,
    instruction: str | None,
    **keywords: Any,
) -> PoolingCall[ScoringOutput]:
    """Returns the call that scores one query against many documents, or two lists pair by pair.

    A reranker reads each pair in one request. An embedder's score is the cosine of two requests' vectors, and
    a single query is embedded only once, unless `params` or `adapters` is a list that differs by pair.
    """
    queries, documents = _as_list(queries), _as_list(documents)
    if len(queries) not in (1, len(documents)):
        raise RequestError(
            f"there are {len(queries)} queries for {len(documents)} documents; give one, or one for each"
        )
    each = _params_for(params, len(documents))
    shares_query = len(queries) == 1 and not any(isinstance(x, list | tuple) for x in (params, adapters))
    jobs: list[Job] = []
    sources = []
    for index, document in enumerate(documents):
        query = queries[index % len(queries)]
        if inputs.task == "score":
            pair = partial(
                inputs.draft_pair, query, document, each[index], instruction=instruction, **keywords
            )
            jobs.append(Job(pair, index, [query, document]))
            sources.append([index])
            continue
        embed = partial(inputs.draft_embedding, params=each[index], **keywords)
        if not (shares_query and index):
            name = "query" if instruction is None else None
            draft = partial(embed, query, prompt_name=name, instruction=instruction)
            jobs.append(Job(draft, index, _as_list(query)))
        jobs.append(Job(partial(embed, document, prompt_name="document"), index, _as_list(document)))
        sources.append([0 if shares_query else len(jobs) - 2, len(jobs) - 1])
    return PoolingCall(jobs, sources, _score)


def _score(index: int, vectors: list[NDArray[np.float32] | None]) -> ScoringOutput:
    """Returns a reranker's one value, or the cosine of an embedder's two vectors."""
    found = [vector for vector in vectors if vector is not None]
    if len(found) < len(vectors):
        return ScoringOutput(math.nan)
    return ScoringOutput(cosine(*found) if len(found) == 2 else float(found[0][0]))


def _params_for(params: Any, count: int) -> Sequence[PoolingParams]:
    listed = one_each("pooling_params", PoolingParams() if params is None else params, count)
    if not all(isinstance(each, PoolingParams) for each in listed):
        raise RequestError("pooling_params must be a PoolingParams, or a list with one for each request")
    return listed


def _as_list(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _is_one_prompt(given: Any) -> bool:
    """Tells whether the argument is one prompt. A list is one if it holds token ids or a chat's messages."""
    if not isinstance(given, list | tuple):
        return True
    return bool(given) and (is_integer(given[0]) or (isinstance(given[0], Mapping) and "role" in given[0]))
