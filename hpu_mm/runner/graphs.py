"""Picks the bucket for each part of a step, and keeps one graph for each."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from hpu_mm.backends.base import Backend
from hpu_mm.bucketing.buckets import AXES, DECODE_PHASES, Bucket, BucketPlan, Phase
from hpu_mm.bucketing.usage import BucketUsage

logger = logging.getLogger(__name__)


class Graphs:
    def __init__(self, backend: Backend, buckets: BucketPlan, block_size: int) -> None:
        self.buckets = buckets
        self.serving = False
        self.late_buckets: list[Bucket] = []  # first used while serving
        self.without_graph: frozenset[Bucket] = frozenset()
        self.usage = BucketUsage(block_size)
        self._backend = backend
        self._graphs: dict[tuple[Phase, Hashable], Callable[..., Any]] = {}
        self._max_blocks = {phase: buckets.max_size(phase, AXES[phase][1]) for phase in DECODE_PHASES}
        self._pinned: Bucket | None = None

    def fit(self, step: Bucket) -> Bucket:
        """Without padding, a step's bucket is the step itself."""
        if not self._backend.pads:
            if self._is_replayed(step):  # exact attention skips padding, so one graph serves any context
                return Bucket(step.phase, (step.shape[0], self._max_blocks[step.phase]))
            return step
        if self._pinned:
            return self._pinned if self._pinned.phase is step.phase else step
        shape = self.buckets.find(*step)
        assert shape is not None, f"the scheduler asked for {step}, which no bucket holds"
        bucket = Bucket(step.phase, shape)
        if self.serving:
            self.usage.add(bucket, step.shape)
        return bucket

    @contextmanager
    def pinned(self, bucket: Bucket) -> Iterator[None]:
        """Only that phase runs, padded to `bucket` even if an earlier one holds the step."""
        self._pinned = bucket
        try:
            yield
        finally:
            self._pinned = None

    def runs(self, phase: Phase) -> bool:
        return self._pinned is None or self._pinned.phase is phase

    def get(
        self, bucket: Bucket, key: Hashable, function: Callable[..., Any], captured: bool = True
    ) -> Callable[..., Any]:
        """`function` as a graph, which takes tensors. Buckets of a phase share those with equal keys."""
        if not (self._backend.pads or self._is_replayed(bucket)):
            return function
        if (graph := self._graphs.get((bucket.phase, key))) is None:
            if self._backend.pads and self.serving and bucket not in self.late_buckets:
                self.late_buckets.append(bucket)
                logger.warning("%s was not warmed up, so this step compiles", bucket)
            graph = (
                self._backend.graph(function) if captured and bucket not in self.without_graph else function
            )
            self._graphs[bucket.phase, key] = graph
        return graph

    def drop(self, *phases: Phase) -> None:
        self._backend.synchronize()
        self._graphs = {key: graph for key, graph in self._graphs.items() if key[0] not in phases}

    def _is_replayed(self, step: Bucket) -> bool:
        return step.phase in DECODE_PHASES and step.shape[0] <= self._backend.max_replayed_rows
