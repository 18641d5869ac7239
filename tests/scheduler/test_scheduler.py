"""These tests run the scheduler against a fake device that remembers what was written to each block."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_mm import SamplingParams
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.bucketing.shapes import cross_attention_shape, sampler_shape, self_attention_shape
from hpu_mm.config import EngineConfig
from hpu_mm.media import Media, MediaPiece
from hpu_mm.request import UNTIL_THE_END, Adapter, MediaSpan, Request
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import NO_MEDIA, NULL_BLOCK, SampledToken, SamplingRow, StepOutput
from hpu_mm.utils.numbers import cdiv

LENGTH, IMAGE_TOKEN, MEDIA_BLOCK = 40, 9, 2
ITEMS = [
    Media(
        tuple(MediaPiece(np.zeros((tiles, 1), np.uint8)) for tiles in pieces),
        slots=range(MEDIA_BLOCK * sum(pieces)),
        key=bytes([key]),
    )
    for key, pieces in enumerate([(1,), (1,), (2,), (2, 1), (2, 1)])
]


ADAPTERS = [None, *(Adapter(bytes([key]), {}) for key in range(3))]


def make_request(parts, cross, adapter=None):
    """Builds a request from `parts`, which are token ids and media items.

    With `cross`, tokens cross-attend to an item until the next item. Otherwise the item is spliced in.
    """
    tokens, spans = [], []
    for part in parts:
        start = len(tokens)
        if not isinstance(part, Media):
            tokens.append(part)
        elif len(spans) < 2 and cross:
            spans = [
                *(MediaSpan(s.media, s.start, start) for s in spans),
                MediaSpan(part, start, UNTIL_THE_END),
            ]
            tokens.append(IMAGE_TOKEN)
        elif len(spans) < 2:
            tokens += [IMAGE_TOKEN] * part.num_blocks * MEDIA_BLOCK
            spans.append(MediaSpan(part, start, len(tokens), tuple(range(start, len(tokens)))))
    return Request(tuple(tokens), SamplingParams(), tuple(spans), adapter=adapter)


def answer_alone(request, count):
    """Returns the prompt and the `count` tokens that the fake model generates without a scheduler.

    Each token is a hash of all tokens before it, and of the media that each of those tokens saw.
    """
    tokens, states = list(request.token_ids), []
    while len(tokens) < len(request.token_ids) + count:
        for position in range(len(states), len(tokens)):
            seen = []
            for span in (span for span in request.spans if span.start <= position < span.end):
                tiles = (
                    [(position - span.start) // MEDIA_BLOCK]
                    if span.positions
                    else range(span.media.num_blocks)
                )
                seen += [(span.media.key[0], tile) for tile in tiles]
            states.append(hash((*states, tokens[position], *seen, *request.adapter_key)))
        tokens.append(states[-1] % 3)
    return tokens


class Device:
    def __init__(self, block_size):
        self.block_size, self.slots, self.tiles, self.in_flight = block_size, {}, {}, None
        self.adapters = {0: b""}

    def run(self, step):
        self.adapters |= {slot: adapter.key for slot, adapter in step.load_adapters}
        for work in step.encode:
            pieces = ITEMS[work.key[0]].pieces
            first = sum(len(piece.tiles) for piece in pieces[: pieces.index(work.piece)])
            self.tiles |= {block: (work.key[0], first + index) for index, block in enumerate(work.blocks)}
        picks = {}
        for row in step.rows:
            assert NULL_BLOCK not in row.block_table
            slots = [(block, offset) for block in row.block_table for offset in range(self.block_size)]
            for index, token in enumerate(
                [self.tokens[row.pending_token_index - 1].token_id]
                if row.pending_token_index
                else row.token_ids
            ):
                blocks = [
                    block for view in row.cross if view.start <= index < view.end for block in view.blocks
                ]
                if row.media_slots and row.media_slots[index] != NO_MEDIA:
                    blocks = [row.media_slots[index] // MEDIA_BLOCK]
                before = [self.slots[slot] for slot in slots[: row.start + index]]
                state = self.slots[slots[row.start + index]] = hash(
                    (*before, token, *(self.tiles[p] for p in blocks), *self.adapters[row.adapter_slot])
                )
            picks[row.sequence_id] = state % 3
        return picks

    def step(self, scheduler, step, overlaps, await_masks=lambda: None):
        """Runs a step in the engine's order. With `overlaps`, it runs before the previous tokens are read."""
        picks = self.run(step) if step else {}
        self.collect(scheduler)
        await_masks()
        self.tokens = (
            [SampledToken(picks[step.rows[i].sequence_id]) for i in step.sampled_rows] if step else []
        )
        self.in_flight = step
        if not overlaps:
            self.collect(scheduler)

    def collect(self, scheduler):
        if self.in_flight:
            scheduler.update(self.in_flight, StepOutput(self.tokens, {}))
        self.in_flight = None


class Job(NamedTuple):
    parts: list
    tokens: int
    arrives: int
    aborted: int | None
    client: int
    stalls: set[int]  # The job's token mask is late in these steps.
    adapter: Adapter | None


PARTS = st.lists(st.sampled_from([0, 0, 0, 0, 0, 0, 1, *ITEMS]), max_size=14).map(lambda parts: [0, *parts])
JOBS = st.builds(
    Job,
    PARTS,
    st.integers(1, 14),
    st.integers(0, 12),
    st.none() | st.none() | st.integers(0, 20),
    st.integers(0, 2),
    st.sets(st.integers(0, 30), max_size=6),
    st.sampled_from([None, None, *ADAPTERS]),
)


@st.composite
def all_bounds(draw):
    sizes = {
        "max_num_seqs": 6,
        "max_num_prefill_seqs": 4,
        "max_num_batched_tokens": 30,
        "block_size": 7,
        "max_loras": 2,
    }
    options = {name: draw(st.integers(1, most)) for name, most in sizes.items()}
    config = EngineConfig(
        model="m", max_model_len=LENGTH, enable_lora=True, limit_mm_per_prompt={"image": 2}, **options
    )
    kv_blocks = cdiv(LENGTH, config.block_size) + draw(st.sampled_from([0, 0, 2, 50]))
    media_blocks = draw(st.sampled_from([6, 8, 30]))
    return StepBounds(
        config.limits(LENGTH, ["image"]),
        3,
        kv_blocks,
        media_blocks,
        2,
        3,
        6 * draw(st.booleans()),
        MEDIA_BLOCK,
    )


def assert_legal(step, bounds, buckets):
    limits, draws = bounds.limits, [SamplingRow()] * len(step.rows)
    assert len(step.rows) <= (limits.max_num_seqs if step.is_decode else limits.max_num_prefill_seqs)
    assert step.is_decode or sum(len(row.token_ids) for row in step.rows) <= limits.max_num_batched_tokens
    assert sum(len(work.blocks) for work in step.encode) <= limits.max_num_prefill_seqs * bounds.item_tiles
    shapes = [
        self_attention_shape(step.rows, step.is_decode, limits.block_size),
        cross_attention_shape(step.rows, step.is_decode),
    ]
    assert all(buckets.find(*shape) for shape in [*shapes, draws and sampler_shape(draws, 3)] if shape)


@settings(max_examples=400)
@given(all_bounds(), st.lists(JOBS, min_size=1, max_size=10), st.booleans(), st.booleans())
def test_every_job_gets_the_right_answer_and_frees_its_blocks(bounds, jobs, prefix_caching, overlaps):
    buckets, device = default_buckets(bounds), Device(bounds.limits.block_size)
    scheduler = Scheduler(bounds, buckets, prefix_caching)
    sequences = [
        Sequence(
            i,
            make_request(job.parts, bounds.cross_tiles_per_sequence, job.adapter),
            "",
            job.tokens,
            job.client,
        )
        for i, job in enumerate(jobs)
    ]
    unfinished = dict(zip(sequences, jobs, strict=True))

    def await_masks(now):
        for sequence, job in unfinished.items():
            sequence.awaits_token_mask = sequence.num_output_tokens > 0 and now in job.stalls

    for now in range(len(jobs) * LENGTH * 10):  # Only a starved job needs this many steps.
        for sequence, job in list(unfinished.items()):
            if now == job.arrives:
                scheduler.add(sequence)
            done = sequence.finish_reason
            if done:
                assert sequence.token_ids == answer_alone(sequence.request, job.tokens)
            if done or (job.aborted is not None and now == job.arrives + job.aborted):
                scheduler.remove(sequence)
                del unfinished[sequence]
        if scheduler.has_work:
            step = scheduler.schedule()
            if step:
                assert_legal(step, bounds, buckets)
            device.step(scheduler, step, overlaps, partial(await_masks, now))
    assert not unfinished
    assert (scheduler.block_pool.num_free, scheduler.encoder_cache.num_free) == (
        bounds.kv_blocks,
        bounds.media_blocks,
    )


def test_neither_a_long_prompt_nor_a_running_answer_starves():
    limits = EngineConfig(model="m", max_num_batched_tokens=4, block_size=4).limits(LENGTH, [])
    bounds, device = StepBounds(limits, 3, 14), Device(4)
    scheduler = Scheduler(bounds, default_buckets(bounds), False)
    running, long = (
        Sequence(i, make_request([1] * count, False), "", LENGTH - count) for i, count in enumerate((2, 36))
    )
    scheduler.add(running)
    scheduler.add(long)
    for index in range(20):
        scheduler.add(Sequence(2 + index, make_request([2], False), "", 30))
        device.step(scheduler, scheduler.schedule(), overlaps=False)
    assert len(long.token_ids) > 36
    assert len(running.token_ids) >= 2 + 10


@pytest.mark.parametrize(("slots", "blocks"), [(1, 99), (2, 99), (6, 99), (16, 10)])
@pytest.mark.parametrize("crowds", [1, 2])
def test_clients_with_many_answers_make_room_for_a_newcomer(slots, blocks, crowds):
    limits = EngineConfig(model="m", max_num_seqs=slots, block_size=4).limits(LENGTH, [])
    bounds, device = StepBounds(limits, 3, blocks), Device(4)
    scheduler = Scheduler(bounds, default_buckets(bounds), False)
    crowd = [Sequence(i, make_request([1], False), "", 29, i % crowds) for i in range(128)]
    for sequence in sorted(crowd, key=lambda sequence: sequence.client):
        scheduler.add(sequence)
    newcomer, finished = Sequence(128, make_request([2] * 9, False), "", 9, 9), 0
    for now in itertools.count():
        if now == 7:
            # One client may fill every slot as long as no other client waits.
            assert len(scheduler.running) == slots or blocks == 10
            scheduler.add(newcomer)
        device.step(scheduler, scheduler.schedule(), overlaps=False)
        if len(newcomer.token_ids) > 9:
            break
        for sequence in [sequence for sequence in crowd if sequence.finish_reason]:
            crowd.remove(sequence)
            finished += 1
    over_quota = slots > crowds and (blocks > 10 or crowds == 1)
    # The newcomer preempts a client that is over its quota, and otherwise waits for its turn.
    assert finished <= (0 if over_quota else 2 * crowds)


def test_adapters_take_turns_in_full_batches_and_the_base_model_never_waits():
    limits = EngineConfig(model="m", max_num_seqs=8, block_size=4, enable_lora=True).limits(LENGTH, [])
    bounds, device = StepBounds(limits, 3, 99), Device(4)
    scheduler = Scheduler(bounds, default_buckets(bounds), False)
    users = [ADAPTERS[1], ADAPTERS[2], *[ADAPTERS[1]] * 4, None, *[ADAPTERS[1]] * 40]
    sequences = [Sequence(i, make_request([1], False, x), "", 5 + i % 7, i) for i, x in enumerate(users)]
    for sequence in sequences:
        scheduler.add(sequence)
    for _ in range(4):
        device.step(scheduler, scheduler.schedule(), overlaps=False)
    assert (len(scheduler.running), 6 in scheduler.running) == (8, True)
    while not sequences[1].finish_reason:
        device.step(scheduler, scheduler.schedule(), overlaps=False)
    assert sum(bool(sequence.finish_reason) for sequence in sequences) == 1 + 8 + 2
