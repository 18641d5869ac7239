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
    AUDIO_ENCODER = "audio_encoder"  # This phase runs an audio tower that is loaded beside a vision tower.
    PREFILL = "prefill"
    DECODE = "decode"
    VERIFY = "verify"  # This phase is a decode step whose rows also carry draft tokens.
    CROSS_PREFILL = "cross_prefill"
    CROSS_DECODE = "cross_decode"
    CROSS_VERIFY = "cross_verify"
    SAMPLER = "sampler"
    POOLER = "pooler"  # This phase replaces the sampler in a model that gives vectors or scores.
    COPY = "copy"  # This phase copies or swaps cache blocks.


ENCODER_PHASES = (Phase.ENCODER, Phase.AUDIO_ENCODER)
VERIFY_PHASES = (Phase.VERIFY, Phase.CROSS_VERIFY)
DECODE_PHASES = (Phase.DECODE, Phase.CROSS_DECODE, *VERIFY_PHASES)

# These are the names of the sizes in each phase's shapes. `blocks`, `context_blocks` and `tiles` are totals
# over the batch. The sampler's axes after `batch` select features; see `sampler_shape`.
AXES = {
    Phase.ENCODER: ("tiles",),
    Phase.AUDIO_ENCODER: ("tiles",),
    Phase.PREFILL: ("batch", "tokens", "context_blocks"),
    Phase.DECODE: ("batch", "blocks"),
    Phase.VERIFY: ("batch", "blocks"),
    Phase.CROSS_PREFILL: ("tokens", "tiles"),
    Phase.CROSS_DECODE: ("batch", "tiles"),
    Phase.CROSS_VERIFY: ("batch", "tiles"),
    Phase.SAMPLER: ("batch", "method", "logprobs", "edits", "masked"),
    Phase.POOLER: ("batch",),
    Phase.COPY: ("kv_blocks", "media_blocks", "window_blocks"),  # A bucket copies in only one `CacheKind`.
}


MAX_SMALL_K = 64  # One `topk` of this size serves any smaller top-k, such as Qwen's 20 and Gemma's 64.


class Method(IntEnum):
    """A sampling method is a value of the sampler's `method` axis. Timings files store these numbers.

    A row samples the same token under any method that includes its own, so a batch runs a method that
    includes those of all its rows. `_WORK` says which method includes which.
    """

    GREEDY = 0
    RANDOM = 1  # This adds temperature and min-p.
    TOP_P = 2  # This adds a search for the top-p threshold to RANDOM.
    TOP_K = 3  # This includes every method, and adds a second search, for the threshold of any top-k.
    SMALL_K = 4  # This adds one `topk` to RANDOM, for rows with a small top-k and any top-p.
    TOP_P_AND_SMALL_K = 5  # This serves a batch with rows of both methods.


# Each method makes this many threshold searches, calls of `topk` and random draws. A method includes another
# if it makes at least as many of each.
_WORK: Mapping[int, Shape] = {
    Method.GREEDY: (0, 0, 0),
    Method.RANDOM: (0, 0, 1),
    Method.SMALL_K: (0, 1, 1),
    Method.TOP_P: (1, 0, 1),
    Method.TOP_P_AND_SMALL_K: (1, 1, 1),
    Method.TOP_K: (2, 1, 1),
}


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


def _sampler_holds(bucket: Shape, step: Shape) -> bool:
    """Returns whether a sampler bucket holds the step, comparing the methods by their work."""
    return bucket[0] >= step[0] and holds(_WORK[bucket[1]], _WORK[step[1]]) and holds(bucket[2:], step[2:])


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
        often = (Phase.SAMPLER, Phase.POOLER, *DECODE_PHASES)

        def rank(bucket: Bucket) -> tuple[float, bool, float]:
            plain_sampler = bucket.phase is Phase.SAMPLER and not any(bucket.shape[2:])
            hits = math.inf if plain_sampler else self.hits.get(bucket, 0)
            return -hits, bucket.phase not in often, math.prod(size + 1 for size in bucket.shape)

        return sorted(self, key=rank)

    def find(self, phase: Phase, step: Shape) -> Shape | None:
        """Returns the shape of the phase's first bucket that holds the step, or None if none does."""
        fits = _sampler_holds if phase is Phase.SAMPLER else holds
        return next((shape for shape in self.shapes[phase] if fits(shape, step)), None)

    def largest(self, phase: Phase) -> list[Bucket]:
        """Returns the phase's buckets that no other bucket holds. One of them has the phase's peak memory."""
        shapes = self.shapes[phase]
        fits = _sampler_holds if phase is Phase.SAMPLER else holds
        return [Bucket(phase, a) for a in shapes if not any(b != a and fits(b, a) for b in shapes)]

    def max_size(self, phase: Phase, axis: str) -> int:
        """Returns the largest size that any bucket of the phase has on that axis, or 0 if it has none."""
        index = AXES[phase].index(axis)
        return max((shape[index] for shape in self.shapes[phase]), default=0)
