"""This module defines the phases of a step, the buckets of each phase, and the plan that lists them.

On a back end that pads, the bucket alone determines the shapes of a step's tensors.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, IntEnum
from typing import NamedTuple

Shape = tuple[int, ...]


class Phase(str, Enum):
    """A phase is a part of a step that is padded and captured separately from the other parts.

    Each phase has separate buckets, so the phases' bucket counts add up instead of multiplying.
    """

    ENCODER = "encoder"
    PREFILL = "prefill"
    DECODE = "decode"
    CROSS_PREFILL = "cross_prefill"
    CROSS_DECODE = "cross_decode"
    SAMPLER = "sampler"
    COPY = "copy"  # This phase copies or swaps cache blocks.


DECODE_PHASES = (Phase.DECODE, Phase.CROSS_DECODE)

# These are the names of the sizes in each phase's shapes. `blocks`, `context_blocks` and `tiles` are totals
# over the batch. The sampler's axes after `batch` select features; see `sampler_shape`.
AXES = {
    Phase.ENCODER: ("tiles",),
    Phase.PREFILL: ("batch", "tokens", "context_blocks"),
    Phase.DECODE: ("batch", "blocks"),
    Phase.CROSS_PREFILL: ("tokens", "tiles"),
    Phase.CROSS_DECODE: ("batch", "tiles"),
    Phase.SAMPLER: ("batch", "method", "logprobs", "edits", "masked"),
    Phase.COPY: ("kv_blocks", "media_blocks", "window_blocks"),  # A bucket copies in only one `CacheKind`.
}


class Method(IntEnum):
    """A sampling method is a value of the sampler's `method` axis.

    Each method includes the earlier ones and costs more. A row samples the same token under any method that
    includes its own, so a batch runs the costliest method that one of its rows needs.
    """

    GREEDY = 0
    RANDOM = 1  # This adds temperature and min-p.
    TOP_P = 2  # This adds a search for the top-p threshold.
    TOP_K = 3  # This adds a second search, for the top-k threshold.


class Bucket(NamedTuple):
    """A bucket is a phase with a size on each of its axes. The type also holds a step's unpadded size."""

    phase: Phase
    shape: Shape

    @property
    def sizes(self) -> str:
        """Returns the shape with its axis names, such as "batch=4, blocks=16"."""
        return ", ".join(f"{axis}={size}" for axis, size in zip(AXES[self.phase], self.shape, strict=True))

    def __str__(self) -> str:
        return f"{self.phase.value}({self.sizes})"


def holds(bucket: Shape, step: Shape) -> bool:
    """Returns whether the bucket is at least as large as the step on every axis."""
    return all(map(operator.ge, bucket, step))


class BucketPlan:
    """A bucket plan lists each phase's buckets in order. A step takes the first bucket that holds it.

    The constructor drops any bucket that an earlier one holds, because no step would reach it.
    """

    def __init__(
        self, shapes: Mapping[Phase, Iterable[Shape]], hits: Mapping[Bucket, float] | None = None
    ) -> None:
        # This holds the expected number of uses of each bucket, if the plan was fitted to traffic.
        self.hits = hits or {}
        self.shapes: dict[Phase, list[Shape]] = {phase: [] for phase in Phase}
        for phase, listed in shapes.items():
            for shape in listed:
                if self.find(phase, shape) is None:  # A bucket that an earlier one holds would never be used.
                    self.shapes[phase].append(shape)

    def __iter__(self) -> Iterator[Bucket]:
        return (Bucket(phase, shape) for phase, shapes in self.shapes.items() for shape in shapes)

    def __len__(self) -> int:
        return sum(map(len, self.shapes.values()))

    def most_used_first(self) -> list[Bucket]:
        """Returns all buckets, ordered by how often they are expected to run.

        Sampler buckets without logprobs, logit bias or token masks come first. The others follow by their
        expected uses in `hits`. Ties put decode and sampler buckets before the other phases, and small
        buckets before large ones.
        """
        often = (Phase.SAMPLER, Phase.DECODE, Phase.CROSS_DECODE)

        def rank(bucket: Bucket) -> tuple[float, bool, float]:
            plain_sampler = bucket.phase is Phase.SAMPLER and not any(bucket.shape[2:])
            hits = math.inf if plain_sampler else self.hits.get(bucket, 0)
            return -hits, bucket.phase not in often, math.prod(size + 1 for size in bucket.shape)

        return sorted(self, key=rank)

    def find(self, phase: Phase, step: Shape) -> Shape | None:
        """Returns the shape of the phase's first bucket that holds the step, or None if none does."""
        return next((shape for shape in self.shapes[phase] if holds(shape, step)), None)

    def largest(self, phase: Phase) -> list[Bucket]:
        """Returns the phase's buckets that no other bucket holds. One of them has the phase's peak memory."""
        shapes = self.shapes[phase]
        return [Bucket(phase, a) for a in shapes if not any(b != a and holds(b, a) for b in shapes)]

    def max_size(self, phase: Phase, axis: str) -> int:
        """Returns the largest size that any bucket of the phase has on that axis, or 0 if it has none."""
        index = AXES[phase].index(axis)
        return max((shape[index] for shape in self.shapes[phase]), default=0)
