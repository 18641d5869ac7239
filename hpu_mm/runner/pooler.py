"""The pooler stage turns the last hidden state of each finished prompt into a vector, on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.backends.isolation import is_bounded
from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.layers.pooler import Pooler
from hpu_mm.runner.graphs import Graphs


class PendingVectors(NamedTuple):
    """Pending vectors are a step's pooled results that are still on the device.

    They must be downloaded before the pooler runs again, because its graph reuses the output tensor.
    """

    backend: Backend
    table: Tensor
    rows: int

    def download(self) -> list[NDArray[np.float32] | None]:
        """Waits for the device, and returns each row's vector, or None for a row that is not finite."""
        table = self.backend.download(self.table)[: self.rows].numpy()
        return [row.copy() if np.isfinite(row).all() else None for row in table]


class PoolerStage:
    """The pooler stage runs a model's `Pooler` as one graph, whose shapes no request's options change."""

    def __init__(self, pooler: Pooler, backend: Backend, graphs: Graphs) -> None:
        self._pooler = pooler
        self._backend = backend
        self._graphs = graphs
        self._region = backend.region(self._pool)

    @property
    def max_pending_bytes(self) -> int:
        """Returns the most device memory that one step's results hold while the next step runs."""
        return 4 * self._graphs.buckets.max_size(Phase.POOLER, "batch") * self._pooler.width

    def __call__(self, hidden: Tensor, indices: Sequence[int]) -> PendingVectors:
        """Launches the pooler on the rows of `hidden` at `indices`."""
        bucket = self._graphs.fit(Bucket(Phase.POOLER, (len(indices),)))
        padded = np.zeros(bucket.shape, np.int64)
        padded[: len(indices)] = indices
        graph = self._graphs.get(bucket, bucket.shape, self._region)
        return PendingVectors(self._backend, graph(hidden, self._backend.upload(padded)), len(indices))

    def _pool(self, hidden: Tensor, indices: Tensor) -> Tensor:
        hidden = hidden.index_select(0, indices)
        # The final norm turns an overflowing state into zeros, so a finite vector alone proves nothing.
        return torch.where(is_bounded(hidden)[:, None], self._pooler(hidden), torch.inf)
