"""The copy stage duplicates and swaps cache blocks on the device, in calls that have buckets too."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from hpu_mm.backends.attention import Slots
from hpu_mm.backends.base import Backend
from hpu_mm.bucketing.buckets import AXES, Phase
from hpu_mm.bucketing.shapes import copy_shape
from hpu_mm.runner.caches import Caches
from hpu_mm.runner.graphs import Graphs
from hpu_mm.runner.placement import Indices
from hpu_mm.spec import CacheKind
from hpu_mm.step import BlockCopy


class CopyStage:
    """The copy stage moves blocks within a cache, in all of the cache's layers at once."""

    def __init__(self, backend: Backend, caches: Caches, graphs: Graphs) -> None:
        self._backend = backend
        self._caches = caches
        self._graphs = graphs
        self._region = backend.region(self._copy)

    def duplicate(self, copies: Sequence[BlockCopy]) -> None:
        """Launches the copies that the scheduler asks for, in their order."""
        for cache in {copy.cache: None for copy in copies}:
            blocks = np.array([(x.source, x.target) for x in copies if x.cache is cache])
            self._launch(cache, self._caches.placements[cache].places(blocks))

    def compact(self, cache: CacheKind, blocks: Indices, extent: int) -> None:
        """Launches the swaps that bring these blocks into the first `extent` places of the cache."""
        if len(swaps := self._caches.placements[cache].compact(blocks, extent)):
            # A swap is two neighbouring copies. Every call has an even size, so no call parts them.
            self._launch(cache, np.stack((swaps, swaps[:, ::-1]), 1).reshape(-1, 2))

    def _launch(self, cache: CacheKind, pairs: Indices) -> None:
        """Copies blocks from place to place. `pairs` is [copies, 2], with each source before its target."""
        most = self._graphs.buckets.max_size(Phase.COPY, AXES[Phase.COPY][cache])
        for start in range(0, len(pairs), most):
            part = pairs[start : start + most]
            bucket = self._graphs.fit(copy_shape(cache, len(part)))
            padded = np.zeros((2, bucket.shape[cache]), np.int64)  # Padding copies the null block to itself.
            padded[:, : len(part)] = part.T
            function = partial(self._region, self._caches.num_places[cache])
            run = self._graphs.get(bucket, bucket.shape, function)
            run(self._backend.upload(padded), self._caches.tensors[cache])

    def _copy(self, num_places: int, places: Tensor, tensors: list[Slots]) -> list[Slots]:
        for slots in tensors:
            slots.copy_blocks(self._backend.kernels, places[0], places[1], len(slots.data) // num_places)
        return tensors
