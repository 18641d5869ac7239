"""This module arranges media pieces into encoder calls, and gives the encoder its default buckets.

Small pieces share a call, because a small call spends its time on launches and on reading the weights. A
large piece is encoded in parts of a few layers each, so that decode steps can run between the parts. If each
tensor-parallel rank has a copy of the encoder, the calls are dealt out to the ranks in rounds. A model
with a vision tower and an audio tower has separate calls and buckets for each.

The scheduler, the runner and the planner's simulation all ask `EncoderCalls`, so the three always agree.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from hpu_mm.bucketing.bounds import StepBounds, TowerBounds
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Phase, Shape
from hpu_mm.step import EncodeWork
from hpu_mm.utils.numbers import cdiv

# A stacked piece counts as this many tiles of a bucket, because the tower runs an unused tile beside it.
STACKED_TILES = 2
# These three figures were counted for Qwen3-VL 8B on a Gaudi 2, in the units of `EncoderSpec.work`.
_FIXED_WORK = 8  # A call's launches and its read of the weights take as long as this much work.
_WORK_PER_CHUNK_TILE = 4  # Prefilling one tile's tokens takes as long as this much work.
_SMALLEST_BUCKET = 4  # A call of this many tiles takes only a third longer than a call of one.
_GROWTH = 1.5  # A call's time grows by at most this factor from one default bucket to the next.


class Call(NamedTuple):
    """A call is one run of the encoder, on one or more pieces that use the same LoRA adapter."""

    tiles: int  # This is the call's size on the axis of the encoder's buckets.
    works: Sequence[EncodeWork]


class Round(NamedTuple):
    """A round has at most one call for each copy of the encoder. Its calls run at once, in one bucket."""

    phase: Phase
    calls: Sequence[Call]

    @property
    def size(self) -> Bucket:
        return Bucket(self.phase, (max(call.tiles for call in self.calls),))

    @property
    def works(self) -> list[EncodeWork]:
        return [work for call in self.calls for work in call.works]


class EncoderCalls:
    """`EncoderCalls` decides which pieces share a call of one tower, and in how many parts a call runs.

    Both follow from the call's bucket alone, so each bucket has one set of graphs, which warm-up captures.
    """

    def __init__(self, bounds: StepBounds, buckets: BucketPlan, phase: Phase = Phase.ENCODER) -> None:
        tower = bounds.towers[phase]
        self.phase = phase
        self.spec = spec = tower.spec
        self._bounds = bounds
        self._buckets = buckets
        self._piece_tiles = tower.piece_tiles
        limits = bounds.limits
        # One step has at most this much work: the largest media item for each prompt, or one shared call.
        shared = spec.work(max(spec.packed_tiles, spec.stacked_pieces))
        self.step_work = max(limits.max_num_prefill_seqs * spec.work(tower.item_tiles), shared)
        self._part_work = math.inf
        if spec.can_pause:  # Then neither a call nor a step takes much longer than a full prefill chunk.
            chunk_tiles = cdiv(limits.max_num_batched_tokens, bounds.media_block_size)
            self._part_work = _WORK_PER_CHUNK_TILE * chunk_tiles
            self.step_work = min(self.step_work, self._part_work)
        self._shared_sizes = [tiles for (tiles,) in buckets.shapes[phase] if self.is_shared(tiles)]

    @classmethod
    def of_each_tower(cls, bounds: StepBounds, buckets: BucketPlan) -> dict[Phase, "EncoderCalls"]:
        """Returns the `EncoderCalls` of each loaded tower, by its phase."""
        return {phase: cls(bounds, buckets, phase) for phase in bounds.towers}

    def is_shared(self, tiles: int) -> bool:
        """Returns whether a bucket of this size runs the form of the encoder that takes several pieces."""
        if self.spec.stacked_pieces:
            return tiles > self._piece_tiles
        return tiles <= self.spec.packed_tiles and self.spec.work(tiles) <= self._part_work

    def can_occur(self, tiles: int) -> bool:
        """Returns whether a call may have this size. Only a shared call is larger than the largest piece."""
        return tiles <= self._piece_tiles or self.is_shared(self._padded(tiles))

    def capacity(self, tiles: int) -> int:
        """Returns how many tiles of media a bucket of this size takes."""
        return tiles // STACKED_TILES if self.spec.stacked_pieces and self.is_shared(tiles) else tiles

    def parts(self, tiles: int) -> int:
        """Returns over how many steps a call of this size is spread. Each part has at least one layer."""
        if not self.spec.can_pause:
            return 1
        layers_at_once = int(self.spec.layers * self._part_work / self.spec.work(self._padded(tiles)))
        return cdiv(self.spec.layers, max(1, layers_at_once))

    def rounds(self, works: Sequence[EncodeWork]) -> list[Round]:
        """Returns the rounds that run this tower's part of a step. Calls of similar sizes share a round."""
        works = [work for work in works if self._bounds.phase_of(work.piece) is self.phase]
        if len(works) < 2 or works[0].parts > 1:
            return [self.alone(work) for work in works]
        by_slot = attrgetter("adapter_slot")
        join = self._stack if self.spec.stacked_pieces else self._pack
        calls = [
            call for _, same in groupby(sorted(works, key=by_slot), by_slot) for call in join(list(same))
        ]
        calls.sort(key=attrgetter("tiles"), reverse=True)
        rounds = []
        for _, group in groupby(calls, lambda call: self.is_shared(self._padded(call.tiles))):
            alike = list(group)
            copies = self.spec.copies
            rounds += [Round(self.phase, alike[i : i + copies]) for i in range(0, len(alike), copies)]
        return rounds

    def alone(self, work: EncodeWork) -> Round:
        """Returns the round that runs only this work."""
        return Round(self.phase, [Call(len(work.blocks), [work])])

    def peak_buckets(self) -> list[Bucket]:
        """Returns the largest bucket of each form. One of them has the encoder's peak memory.

        That need not be the largest bucket of all, since a shared call may have a dense mask, and the graph
        of a call in fewer parts has more layers.
        """
        shapes = sorted(self._buckets.shapes[self.phase])
        largest = {(self.is_shared(tiles), self.parts(tiles)): tiles for (tiles,) in shapes}
        return [Bucket(self.phase, (tiles,)) for tiles in largest.values()]

    def _padded(self, tiles: int) -> int:
        """Returns the size of a call's bucket. The planner also asks about sizes that no bucket holds."""
        return (self._buckets.find(self.phase, (tiles,)) or (tiles,))[0]

    def _pack(self, works: list[EncodeWork]) -> Iterator[Call]:
        """Packs pieces into calls by first-fit decreasing, and leaves each copy of the encoder its share."""
        even_share = cdiv(sum(len(work.blocks) for work in works), self.spec.copies)
        limit = min(max(self._shared_sizes, default=0), self._padded(even_share))
        calls: list[Call] = []
        for work in sorted(works, key=lambda work: -len(work.blocks)):
            tiles = len(work.blocks)
            index = next((i for i, call in enumerate(calls) if call.tiles + tiles <= limit), None)
            if index is None:
                calls.append(Call(tiles, [work]))
            else:
                calls[index] = Call(calls[index].tiles + tiles, [*calls[index].works, work])
        for call in calls:
            # In a plan with few buckets, the padding of a shared call can cost more than sharing saves.
            apart = sum(self._padded(len(work.blocks)) for work in call.works)
            if self._padded(call.tiles) <= 2 * apart:
                yield call
            else:
                yield from (Call(len(work.blocks), [work]) for work in call.works)

    def _stack(self, works: list[EncodeWork]) -> Iterator[Call]:
        """Stacks one-tile pieces into calls that fill a bucket, as padding would cost more than it saves."""
        singles = [work for work in works if len(work.blocks) == 1]
        for tiles in sorted(self._shared_sizes, reverse=True):
            count = self.capacity(tiles)
            while len(singles) >= count * self.spec.copies:
                for _ in range(self.spec.copies):
                    yield Call(tiles, singles[:count])
                    singles = singles[count:]
        rest = [*singles, *(work for work in works if len(work.blocks) > 1)]
        yield from (Call(len(work.blocks), [work]) for work in rest)


def encoder_shapes(tower: TowerBounds) -> list[Shape]:
    """Returns a tower's default buckets, from the smallest to the largest."""
    spec = tower.spec
    most = max(tower.piece_tiles, spec.packed_tiles)
    if spec.sizes:
        return [(tiles,) for tiles in sorted({tower.piece_tiles, most, *spec.sizes}) if tiles <= most]
    sizes = {tower.piece_tiles, most, *_timed_sizes(tower, most)}
    if not spec.can_pause:  # Such an encoder has large tiles, so even one tile of padding takes long.
        sizes.update(range(1, min(most, _SMALLEST_BUCKET)))
    # A stack of two pieces would have the size of one piece of four tiles, so stacks start at three.
    stacks = (STACKED_TILES * pieces for pieces in range(3, spec.stacked_pieces + 1))
    return [(tiles,) for tiles in sorted({*sizes, *stacks})]


def shared_shapes(tower: TowerBounds) -> list[Shape]:
    """Returns the default buckets that are larger than any piece, which only shared calls take."""
    return [shape for shape in encoder_shapes(tower) if shape[0] > tower.piece_tiles]


def clipped_shapes(listed: Sequence[Shape], tower: TowerBounds) -> list[Shape]:
    """Clips a user's buckets to the calls that the bounds allow.

    The first bucket that holds the largest piece shrinks to that piece's size. Buckets after it serve shared
    calls.
    """
    for index, (tiles,) in enumerate(listed):
        if tiles >= tower.piece_tiles:
            usable = [shape for shape in shared_shapes(tower) if shape in listed[index + 1 :]]
            return [*listed[:index], (tower.piece_tiles,), *usable]
    return list(listed)


def _timed_sizes(tower: TowerBounds, most: int) -> Iterator[int]:
    """Yields round sizes below `most`, and enough sizes between them to keep to `_GROWTH` in time."""
    doubled = (tiles << shift for shift in range(most.bit_length()) for tiles in (8, 12))
    for low, high in pairwise([*(tiles for tiles in (_SMALLEST_BUCKET, *doubled) if tiles < most), most]):
        growth = (_FIXED_WORK + tower.spec.work(high)) / (_FIXED_WORK + tower.spec.work(low))
        steps = math.ceil(math.log(growth, _GROWTH))
        yield from (round(low * (high / low) ** (step / steps)) for step in range(steps))
