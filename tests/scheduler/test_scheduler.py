"""These tests run the scheduler against a fake device that remembers what was written to each block."""

import itertools
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.bucketing.shapes import cross_attention_shape, sampler_shape, self_attention_shape, verify_shapes
from hpu_mm.config import EngineConfig
from hpu_mm.request import Adapter
from hpu_mm.runner.packer import query_starts
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.spec import CacheKind
from hpu_mm.step import SamplingRow
from tests.support.fake_device import (
    ADAPTERS,
    ITEMS,
    LENGTH,
    MEDIA_BLOCK,
    Device,
    answer_alone,
    make_request,
    speculator_of,
)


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
    window, is_cross = draw(st.integers(1, 12)), draw(st.booleans())
    kinds = [{CacheKind.KV: None}, {CacheKind.KV: window}, {CacheKind.KV: None, CacheKind.WINDOW: window}]
    bounds = StepBounds(
        config.limits(LENGTH, ["image"]),
        vocab_size=3,
        kv_blocks=0,
        media_blocks=draw(st.sampled_from([6, 8, 30])),
        piece_tiles=2,
        item_tiles=3,
        cross_tiles_per_sequence=6 * is_cross,
        media_block_size=MEDIA_BLOCK,
        attends_to_media=is_cross,
        windows=draw(st.sampled_from(kinds)),
        decodes_in_place=draw(st.booleans()),
    )
    sizes = {x: bounds.blocks_held(x) + draw(st.sampled_from([0, 2, 9, 50])) for x in bounds.windows}
    return replace(bounds, kv_blocks=sizes[CacheKind.KV], window_blocks=sizes.get(CacheKind.WINDOW, 0))


def assert_legal(step, bounds, buckets):
    limits, draws = bounds.limits, [SamplingRow()] * len(step.rows)
    assert len(step.rows) <= (limits.max_num_seqs if step.is_decode else limits.max_num_prefill_seqs)
    assert step.is_decode or sum(len(row.token_ids) for row in step.rows) <= limits.max_num_batched_tokens
    assert sum(len(work.blocks) for work in step.encode) <= limits.max_num_prefill_seqs * bounds.item_tiles
    shapes = [
        self_attention_shape(step.rows, step.is_decode, bounds),
        cross_attention_shape(step.rows, step.is_decode),
    ]
    if step.has_drafts:
        shapes, draws = verify_shapes(step.rows, bounds), draws[:1] * query_starts(step.rows)[-1]
    assert all(buckets.find(*shape) for shape in [*shapes, draws and sampler_shape(draws, 3)] if shape)


@pytest.mark.parametrize("examples", [100, pytest.param(1000, marks=pytest.mark.lengthy)])
def test_every_job_gets_the_right_answer_and_frees_its_blocks(examples):
    """A block that is lost, read after it is freed, or moved too early shows as a leak or a wrong answer."""
    mostly = st.sampled_from([True, True, False])
    cases = given(all_bounds(), st.lists(JOBS, min_size=1, max_size=10), mostly, mostly)
    settings(max_examples=examples)(cases(run_jobs))()


def run_jobs(bounds, jobs, prefix_caching, overlaps):
    buckets = default_buckets(bounds)
    scheduler = Scheduler(bounds, buckets, prefix_caching)
    device = Device(scheduler, speculator_of(scheduler) if bounds.limits.num_speculative_tokens else None)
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
                assert sequence.token_ids == answer_alone(sequence.request, job.tokens, bounds)
            if done or (job.aborted is not None and now == job.arrives + job.aborted):
                scheduler.remove(sequence)
                del unfinished[sequence]
        if scheduler.has_work and (step := device.step(overlaps, partial(await_masks, now))):
            assert_legal(step, bounds, buckets)
    assert not unfinished
    counts = scheduler.caches.block_counts()
    assert all(counts[name.replace("total", "free")] == count for name, count in counts.items())


def scheduler_for(kv_blocks, prefix_caching=False, **options):
    """Returns a scheduler with blocks of four tokens, and its device. `options` are limits or bounds."""
    settings = {name: options.pop(name) for name in list(options) if name.startswith(("max_", "enable_"))}
    limits = EngineConfig(model="m", block_size=4, **settings).limits(LENGTH, [])
    bounds = StepBounds(limits, 3, kv_blocks, **options)
    scheduler = Scheduler(bounds, default_buckets(bounds), prefix_caching)
    return scheduler, Device(scheduler)


def run_to_the_end(device, *sequences):
    for sequence in sequences:
        device.scheduler.add(sequence)
    steps = []
    while device.scheduler.has_work:
        steps.append(device.step())
    assert all(s.token_ids == answer_alone(s.request, s.num_output_tokens, device.bounds) for s in sequences)
    return steps


def test_a_window_frees_its_old_blocks_and_still_hits_the_prefix_cache():
    """The 9 blocks of the first answer pass through a window cache of 5, which keeps the last of them."""
    windows = {CacheKind.KV: None, CacheKind.WINDOW: 6}
    scheduler, device = scheduler_for(20, True, max_num_batched_tokens=8, windows=windows, window_blocks=5)
    first = Sequence(0, make_request([0, 1, 2] * 9, False), "", 7)
    run_to_the_end(device, first)
    next_turn = Sequence(1, make_request([*first.token_ids, 1], False), "", 2)
    run_to_the_end(device, next_turn)
    other_question = Sequence(2, make_request([*first.token_ids[:9], 2], False), "", 2)
    run_to_the_end(device, other_question)
    assert (next_turn.num_cached_tokens, other_question.num_cached_tokens) == (32, 0)
    assert scheduler.stats.preemptions == 0


@pytest.mark.parametrize(("in_place", "copies"), [(True, 2 * 3), (False, 0)])
def test_a_shared_prefix_is_computed_once_and_copied_only_for_in_place_decode(in_place, copies):
    scheduler, device = scheduler_for(30, True, decodes_in_place=in_place)
    sequences = [Sequence(i, make_request([1] * 12 + [i], False), "", 9) for i in range(3)]
    steps = run_to_the_end(device, *sequences)
    assert scheduler.stats.prefill_tokens == 12 + 3
    assert sum(len(step.block_copies) for step in steps) == copies
    assert max(len(step.rows) for step in steps if step.is_decode) == 3


def test_neither_a_long_prompt_nor_a_running_answer_starves():
    scheduler, device = scheduler_for(14, max_num_batched_tokens=4)
    running, long = (
        Sequence(i, make_request([1] * count, False), "", LENGTH - count) for i, count in enumerate((2, 36))
    )
    scheduler.add(running)
    scheduler.add(long)
    for index in range(20):
        scheduler.add(Sequence(2 + index, make_request([2], False), "", 30))
        device.step()
    assert len(long.token_ids) > 36
    assert len(running.token_ids) >= 2 + 10


@pytest.mark.parametrize(("slots", "blocks"), [(1, 99), (2, 99), (6, 99), (16, 10)])
@pytest.mark.parametrize("crowds", [1, 2])
def test_clients_with_many_answers_make_room_for_a_newcomer(slots, blocks, crowds):
    scheduler, device = scheduler_for(blocks, max_num_seqs=slots)
    crowd = [Sequence(i, make_request([1], False), "", 29, i % crowds) for i in range(128)]
    for sequence in sorted(crowd, key=lambda sequence: sequence.client):
        scheduler.add(sequence)
    newcomer, finished = Sequence(128, make_request([2] * 9, False), "", 9, 9), 0
    for now in itertools.count():
        if now == 7:
            # One client may fill every slot as long as no other client waits.
            assert len(scheduler.running) == slots or blocks == 10
            scheduler.add(newcomer)
        device.step()
        if len(newcomer.token_ids) > 9:
            break
        for sequence in [sequence for sequence in crowd if sequence.finish_reason]:
            crowd.remove(sequence)
            finished += 1
    over_quota = slots > crowds and (blocks > 10 or crowds == 1)
    # The newcomer preempts a client that is over its quota, and otherwise waits for its turn.
    assert finished <= (0 if over_quota else 2 * crowds)


def test_adapters_take_turns_in_full_batches_and_the_base_model_never_waits():
    scheduler, device = scheduler_for(99, max_num_seqs=8, enable_lora=True)
    users = [ADAPTERS[1], ADAPTERS[2], *[ADAPTERS[1]] * 4, None, *[ADAPTERS[1]] * 40]
    sequences = [Sequence(i, make_request([1], False, x), "", 5 + i % 7, i) for i, x in enumerate(users)]
    for sequence in sequences:
        scheduler.add(sequence)
    for _ in range(4):
        device.step()
    assert (len(scheduler.running), 6 in scheduler.running) == (8, True)
    while not sequences[1].finish_reason:
        device.step()
    assert sum(bool(sequence.finish_reason) for sequence in sequences) == 1 + 8 + 2
