"""The rollback stage keeps rejected drafts out of the recurrent states.

A rejected draft's keys and values are simply overwritten later, but a recurrent state cannot be rewound. So
a verify step only reads the states, and records what its tokens would add to them. Once the samples have
shown which drafts are accepted, one more call commits exactly those tokens. A record is a few percent of a
state, where a state for each draft would multiply the state cache and its traffic by the query length.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hpu_mm.backends.attention import Attention, KVCache
from hpu_mm.backends.base import Backend
from hpu_mm.backends.delta_rule import CommitInputs, DeltaRule, StateCache, VerifyCache
from hpu_mm.bucketing.buckets import Bucket
from hpu_mm.runner.graphs import Graphs
from hpu_mm.step import Row


class VerifiedRows(NamedTuple):
    """`VerifiedRows` describes a verify step whose tokens wait in the records."""

    bucket: Bucket
    padded_rows: int
    rows: Sequence[Row]
    starts: Sequence[int]  # This is the packed index of each row's first token.


class RollbackStage:
    """The rollback stage owns every recurrent layer's record, and commits the accepted tokens from there."""

    def __init__(
        self,
        layers: Sequence[Attention | DeltaRule],
        caches: Sequence[KVCache | StateCache],
        backend: Backend,
        graphs: Graphs,
        max_rows: int,
        query_len: int,
    ) -> None:
        """`layers` and `caches` have an entry for each layer of the decoder."""
        self._backend = backend
        self._graphs = graphs
        # In a verify step, each layer takes its entry of this list in place of its cache.
        self.caches = [
            _with_record(layer, cache, backend, max_rows, query_len)
            if isinstance(cache, StateCache)
            else cache
            for layer, cache in zip(layers, caches, strict=True)
        ]
        self._rules = [layer for layer in layers if isinstance(layer, DeltaRule)]
        self._records = [cache for cache in self.caches if isinstance(cache, VerifyCache)]
        self._region = backend.region(_commit_layer)

    def commit(self, verified: VerifiedRows, counts: Sequence[int]) -> None:
        """Launches the call that advances each row's state over its first `counts` tokens, at least one.

        The call's shapes depend only on the padded rows, so its graphs belong to the verify step's buckets.
        """
        bucket, padded_rows, rows, starts = verified
        firsts = np.array(starts[: len(rows)])
        sources, blocks, *_ = zip(*(row.state for row in rows), strict=True)
        inputs = np.zeros((len(CommitInputs._fields), padded_rows), np.int64)
        inputs[:, : len(rows)] = sources, blocks, firsts, firsts + counts - 1
        graph = self._graphs.get(bucket, ("commit", padded_rows), self._commit_layers)
        graph(self._backend.upload(inputs), self._records)

    def _commit_layers(self, inputs: Tensor, records: list[VerifyCache]) -> list[StateCache]:
        return [self._region(rule, inputs, x) for rule, x in zip(self._rules, records, strict=True)]


def _commit_layer(rule: DeltaRule, inputs: Tensor, record: VerifyCache) -> StateCache:
    rule.commit(CommitInputs(*inputs.unbind()), record)
    return record.states


def _with_record(
    rule: Attention | DeltaRule, states: StateCache, backend: Backend, rows: int, query_len: int
) -> VerifyCache:
    """Allocates a layer's record for verify steps of up to `rows` rows."""
    assert isinstance(rule, DeltaRule)
    zeros = partial(backend.zeros, rows)
    inputs = zeros(query_len, rule.spec.channels, dtype=backend.activation_dtype)
    factors = tuple(zeros(*shape, dtype=backend.state_dtype) for shape in rule.factor_shapes(query_len))
    return VerifyCache(states, inputs, factors)
