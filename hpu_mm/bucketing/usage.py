"""This module counts how often each bucket is used, and how much of it is padding."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from hpu_mm.bucketing.buckets import AXES, Bucket, BucketPlan, Phase, Shape

# In these phases, only the listed axes are padded. A prefill step's prompts are packed, and the sampler's
# other axes select features.
_PADDED_AXES = {Phase.PREFILL: ("tokens", "context_blocks"), Phase.SAMPLER: ("batch",)}


class BucketUsage:
    """`BucketUsage` totals, for each bucket, its uses and the unpadded sizes of the steps that it ran."""

    def __init__(self, block_size: int) -> None:
        self.hits: Counter[Bucket] = Counter()
        self._used: dict[Bucket, list[int]] = {}
        self._block_size = block_size

    @classmethod
    def of(
        cls, plan: BucketPlan, steps: Mapping[Phase, Mapping[Shape, int]], block_size: int
    ) -> "BucketUsage":
        """Returns the usage that `plan` would have for `steps`, which counts the steps of each size."""
        usage = cls(block_size)
        for phase, counts in steps.items():
            for step, count in counts.items():
                if shape := plan.find(phase, step):
                    usage.add(Bucket(phase, shape), step, count)
        return usage

    def add(self, bucket: Bucket, step: Shape, count: int = 1) -> None:
        """Records that `bucket` ran `count` steps of the unpadded size `step`."""
        self.hits[bucket] += count
        used = self._used.setdefault(bucket, [0] * len(step))
        used[:] = (total + count * size for total, size in zip(used, step, strict=True))

    def by_bucket(self) -> list[dict[str, Any]]:
        """Returns each used bucket's phase, shape, hits and padding, with the most used bucket first."""
        return [
            {
                "phase": b.phase.value,
                "shape": list(b.shape),
                "hits": hits,
                "padding": self._padding(b.phase, [b]),
            }
            for b, hits in self.hits.most_common()
        ]

    def by_phase(self) -> dict[str, dict[str, float]]:
        """Returns the fraction of padding on each axis, for every phase that has run."""
        taken = {phase: [bucket for bucket in self.hits if bucket.phase is phase] for phase in Phase}
        return {phase.value: self._padding(phase, buckets) for phase, buckets in taken.items() if buckets}

    def _padding(self, phase: Phase, buckets: Iterable[Bucket]) -> dict[str, float]:
        """Returns, for each padded axis, the fraction of these buckets' total size that no step used."""
        used = Counter[str]()
        padded = Counter[str]()
        for bucket in buckets:
            used.update(dict(zip(AXES[phase], self._used[bucket], strict=True)))
            padded.update(
                {axis: self.hits[bucket] * n for axis, n in zip(AXES[phase], bucket.shape, strict=True)}
            )
        # Context is measured in keys, including the chunk's new keys, because most chunks have no others.
        if phase is Phase.PREFILL:
            for sizes in (padded, used):
                sizes["context_blocks"] = sizes["context_blocks"] * self._block_size + used["tokens"]
        axes = _PADDED_AXES.get(phase, AXES[phase])
        return {axis: 1 - used[axis] / padded[axis] for axis in axes if padded[axis]}
