"""This module picks the bucket for each phase of a step, and caches the graphs that run the buckets."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from hpu_mm.backends.base import Backend
from hpu_mm.bucketing.buckets import AXES, DECODE_PHASES, Bucket, BucketPlan, Phase
from hpu_mm.bucketing.usage import BucketUsage

logger = logging.getLogger(__name__)


class Graphs:
    """`Graphs` maps the true size of a step to its bucket, and a bucket to its captured graph."""

    def __init__(self, backend: Backend, buckets: BucketPlan, block_size: int) -> None:
        self.buckets = buckets
        self.serving = False  # This turns True after warm-up.
        self.late_buckets: list[Bucket] = []  # These buckets missed warm-up and compiled while serving.
        self.without_graph: frozenset[Bucket] = frozenset()  # These buckets have no memory for a graph.
        self.usage = BucketUsage(block_size)
        self._backend = backend
        self._graphs: dict[tuple[Phase, Hashable], Callable[..., Any]] = {}
        self._max_blocks = {phase: buckets.max_size(phase, AXES[phase][1]) for phase in DECODE_PHASES}
        self._pinned: Bucket | None = None

    def fit(self, step: Bucket) -> Bucket:
        """Returns the bucket to which a step of this true size is padded, and counts its use while serving.

        Inside `pinned`, a step of the pinned phase gets the pinned bucket, and any other step keeps its size.
        On a back end that does not pad, every step keeps its size, except that a replayed decode step gets
        its phase's largest number of blocks. Neither case counts a use.
        """
        if not self._backend.pads:
            # Exact attention skips padding blocks, so one graph per batch size serves any context length.
            if self._is_replayed(step):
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
        """Runs only the bucket's phase within the `with` block, and pads that phase to exactly this bucket.

        Warm-up and profiling use this to reach a bucket even if an earlier bucket would hold their dummy
        step.
        """
        self._pinned = bucket
        try:
            yield
        finally:
            self._pinned = None

    def runs(self, phase: Phase) -> bool:
        """Returns whether this phase should run, which is false only while another phase is pinned."""
        return self._pinned is None or self._pinned.phase is phase

    def get(
        self, bucket: Bucket, key: Hashable, function: Callable[..., Any], captured: bool = True
    ) -> Callable[..., Any]:
        """Returns `function` as a graph that is captured once and then replayed on tensor arguments.

        Buckets of one phase share a graph if their `key` is equal. The plain function is returned if
        `captured` is False, if the bucket is in `without_graph`, or if the back end runs this size eagerly.
        A padded bucket whose key is first seen while serving is logged and added to `late_buckets`.
        """
        if not (self._backend.pads or self._is_replayed(bucket)):
            return function
        if (graph := self._graphs.get((bucket.phase, key))) is None:
            if self._backend.pads and self.serving and bucket not in self.late_buckets:
                self.late_buckets.append(bucket)
                logger.warning("The bucket %s was not warmed up, so this step compiles it", bucket)
            graph = (
                self._backend.graph(function) if captured and bucket not in self.without_graph else function
            )
            self._graphs[bucket.phase, key] = graph
        return graph

    def drop(self, *phases: Phase) -> None:
        """Waits for the device, and frees the graphs of these phases."""
        self._backend.synchronize()
        self._graphs = {key: graph for key, graph in self._graphs.items() if key[0] not in phases}

    def _is_replayed(self, step: Bucket) -> bool:
        """Returns whether a back end that does not pad still replays a graph for this small decode step."""
        return step.phase in DECODE_PHASES and step.shape[0] <= self._backend.max_replayed_rows
