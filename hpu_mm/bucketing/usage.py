"""How often each bucket was taken, and how much of it was padding."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from hpu_mm.bucketing.buckets import AXES, Bucket, BucketPlan, Phase, Shape

# The others do not measure work: a prefill's prompts are packed, and the sampler's axes are features.
_PADDED_AXES = {Phase.PREFILL: ("tokens", "context_blocks"), Phase.SAMPLER: ("batch",)}


class BucketUsage:
    def __init__(self, block_size: int) -> None:
        self.hits: Counter[Bucket] = Counter()
        self._used: dict[Bucket, list[int]] = {}
        self._block_size = block_size

    @classmethod
    def of(
        cls, plan: BucketPlan, steps: Mapping[Phase, Mapping[Shape, int]], block_size: int
    ) -> "BucketUsage":
        usage = cls(block_size)
        for phase, counts in steps.items():
            for step, count in counts.items():
                if shape := plan.find(phase, step):
                    usage.add(Bucket(phase, shape), step, count)
        return usage

    def add(self, bucket: Bucket, step: Shape, count: int = 1) -> None:
        self.hits[bucket] += count
        used = self._used.setdefault(bucket, [0] * len(step))
        used[:] = (total + count * size for total, size in zip(used, step, strict=True))

    def by_bucket(self) -> list[dict[str, Any]]:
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
        taken = {phase: [bucket for bucket in self.hits if bucket.phase is phase] for phase in Phase}
        return {phase.value: self._padding(phase, buckets) for phase, buckets in taken.items() if buckets}

    def _padding(self, phase: Phase, buckets: Iterable[Bucket]) -> dict[str, float]:
        """For each axis, the share of the padded size that no step used."""
        used = Counter[str]()
        padded = Counter[str]()
        for bucket in buckets:
            used.update(dict(zip(AXES[phase], self._used[bucket], strict=True)))
            padded.update(
                {axis: self.hits[bucket] * n for axis, n in zip(AXES[phase], bucket.shape, strict=True)}
            )
        if phase is Phase.PREFILL:  # a chunk reads its own keys too, and most chunks have no others
            for sizes in (padded, used):
                sizes["context_blocks"] = sizes["context_blocks"] * self._block_size + used["tokens"]
        return {axis: 1 - used[axis] / padded[axis] for axis in _PADDED_AXES.get(phase, AXES[phase])}
