"""The sampler stage: one upload of settings, the output head and the draw, one download of picks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.bucketing.plan import Bucket
from hpu_mm.bucketing.shapes import sampler_shape
from hpu_mm.layers.sampler import NOT_FORCED, Edits, Settings, sample
from hpu_mm.models.protocol import Model
from hpu_mm.runner.graphs import Graphs
from hpu_mm.step import Draw, Pick

_SETTINGS_END = 1 + len(Settings._fields)  # the first column is the row of the hidden states


class Query(NamedTuple):
    row: int
    draw: Draw
    forced: int = NOT_FORCED


class PendingPicks(NamedTuple):
    """Still on the device. The next call of the same bucket overwrites them."""

    backend: Backend
    table: Tensor
    rows: int

    def download(self) -> list[Pick]:
        return [_pick(*row) for row in self.backend.download(self.table)[: self.rows].tolist()]


def _pick(token_id: float, logprob: float = 0.0, rank: float = 0, *top: float) -> Pick:
    half = len(top) // 2
    return Pick(int(token_id), logprob, int(rank), [int(token) for token in top[:half]], top[half:])


class SamplerStage:
    def __init__(self, model: Model, backend: Backend, graphs: Graphs) -> None:
        self._decoder, self._vocab_size = model.decoder, model.spec.vocab_size
        self._backend, self._graphs = backend, graphs
        self._region = backend.region(self._sample)

    def __call__(self, hidden: Tensor, queries: Sequence[Query]) -> PendingPicks:
        bucket = self._graphs.fit(sampler_shape([query.draw for query in queries], self._vocab_size))
        settings = self._backend.upload(self._pack(queries, bucket))
        return PendingPicks(
            self._backend, self._graphs.get(bucket, self._run)(hidden, settings), len(queries)
        )

    def _pack(self, queries: Sequence[Query], bucket: Bucket) -> NDArray[np.float32]:
        """Integers travel as float32, which holds them exactly up to 2**24."""
        batch, _, _, width = bucket.shape
        table = np.zeros((batch, _SETTINGS_END + len(Edits._fields) * width), np.float32)
        table[: len(queries), :_SETTINGS_END] = [
            (row, draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.uniform, forced)
            for row, draw, forced in queries
        ]
        if width:
            edits = np.empty((batch, len(Edits._fields), width), np.float32)
            edits[:] = [[self._vocab_size], [1], [0]]
            for own, query in zip(edits, queries, strict=False):
                own[:, : len(query.draw.edits.token_ids)] = query.draw.edits
            table[:, _SETTINGS_END:] = edits.reshape(batch, -1)
        return table

    def _run(self, bucket: Bucket, hidden: Tensor, table: Tensor) -> Tensor:
        _, method, logprobs, _ = bucket.shape
        return self._region(hidden, table, method, logprobs)

    def _sample(self, hidden: Tensor, table: Tensor, method: int, logprobs: int) -> Tensor:
        logits = self._decoder.logits(hidden.index_select(0, table[:, 0].long()))
        settings = Settings(*table[:, 1:_SETTINGS_END].split(1, 1))
        edits = Edits(*table[:, _SETTINGS_END:].chunk(3, 1)) if table.shape[1] > _SETTINGS_END else None
        return sample(logits, settings, edits, method, logprobs)
