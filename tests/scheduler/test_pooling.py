"""These tests run a pooling model's scheduler against the fake device."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.buckets import Phase
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.bucketing.shapes import cross_attention_shape, self_attention_shape
from hpu_mm.config import EngineConfig
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence
from tests.scheduler.test_scheduler import JOBS, all_bounds
from tests.support.fake_device import ITEMS, LENGTH, MEDIA_BLOCK, Device, make_request, vector_alone


@st.composite
def pooling_bounds(draw):
    bounds = draw(all_bounds())
    bounds = replace(bounds, limits=replace(bounds.limits, is_pooling=True), decodes_in_place=False)
    if draw(st.sampled_from([False, False, True])):
        least = bounds.limits.max_num_seqs + 2 * bounds.limits.max_num_prefill_seqs
        bounds = replace(bounds, has_states=True, state_blocks=least + draw(st.integers(0, 9)))
    return bounds


@pytest.mark.parametrize("examples", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_every_prompt_gets_the_right_vector_and_frees_its_blocks(examples):
    mostly = st.sampled_from([True, True, False])
    prefixes = st.lists(st.sampled_from([0, 1]), max_size=LENGTH)
    cases = given(pooling_bounds(), prefixes, st.lists(JOBS, min_size=1, max_size=10), mostly, mostly)
    settings(max_examples=examples)(cases(run_jobs))()


def run_jobs(bounds, prefix, jobs, prefix_caching, overlaps):
    buckets = default_buckets(bounds)
    assert bounds.uncovered_step(buckets) is None
    scheduler = Scheduler(bounds, buckets, prefix_caching)
    device = Device(scheduler)
    unfinished = {}
    for index, job in enumerate(jobs):
        # Two jobs in three start alike. A long enough prefix makes a prompt fill the whole context.
        room = LENGTH - len(make_request(job.parts, bounds.attends_to_media).token_ids)
        parts = [*prefix[: room * bool(job.client)], *job.parts]
        request = make_request(parts, bounds.attends_to_media, job.adapter)
        unfinished[Sequence(index, request, "", 0, job.client)] = job
    for now in range(len(jobs) * LENGTH * 3 + 20):
        for sequence, job in list(unfinished.items()):
            if now == job.arrives // 4:
                scheduler.add(sequence)
            if done := sequence.finish_reason:
                assert device.vectors[sequence.id] == vector_alone(sequence.request, bounds)
            if done or (job.aborted is not None and now == job.arrives // 4 + job.aborted):
                scheduler.remove(sequence)
                del unfinished[sequence]
        if scheduler.has_work and (step := device.step(overlaps)):
            assert not step.is_decode
            assert buckets.find(Phase.POOLER, (len(step.sampled_rows),))
            shapes = self_attention_shape(step.rows, False, bounds), cross_attention_shape(step.rows, False)
            assert all(buckets.find(*shape) for shape in shapes if shape)
    assert not unfinished
    counts = scheduler.caches.block_counts()
    assert all(counts[name.replace("total", "free")] == count for name, count in counts.items())


def started(prompts, **settings):
    """Returns a scheduler with blocks of four tokens and these prompts waiting, and their sequences."""
    config = EngineConfig(model="m", block_size=4, **settings)
    limits = config.limits(LENGTH, ["image"], config.max_num_seqs, is_pooling=True)
    bounds = StepBounds(limits, 3, 99, 9, piece_tiles=2, item_tiles=3, media_block_size=MEDIA_BLOCK)
    scheduler = Scheduler(bounds, default_buckets(bounds), prefix_caching=True)
    sequences = [Sequence(index, make_request(parts, False), "", 0) for index, parts in enumerate(prompts)]
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler, sequences


def overlapped_steps(scheduler, sequences):
    device, steps = Device(scheduler), []
    while scheduler.has_work:
        steps.append(device.step(overlaps=True))
    assert device.vectors == {s.id: vector_alone(s.request, scheduler.bounds) for s in sequences}
    return steps[:-1]  # The last call only collects.


def test_documents_share_their_query_within_one_step_and_list_its_blocks_once():
    prompts = [[query] * 12 + [10 + document] * 2 for query in (2, 3) for document in range(5)]
    scheduler, sequences = started(prompts)
    (step,) = overlapped_steps(scheduler, sequences)
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 12, 12, 12, 12] * 2
    assert self_attention_shape(step.rows, False, scheduler.bounds).shape == (10, 2 * 12 + 10 * 2, 2 * 3)


def test_a_step_in_flight_leaves_the_next_one_all_the_slots():
    steps = overlapped_steps(*started([[10 + index] * 3 for index in range(12)], max_num_seqs=4))
    assert [step and len(step.rows) for step in steps] == [4, 4, 4]


def test_a_failed_picture_also_fails_a_sequence_that_only_hit_its_blocks():
    """The second prompt is admitted with a hit beyond the picture, but the step has no room for its row."""
    start = [2, 2, ITEMS[0], 2, 2, 2, 2]
    prompts = [[*start, 3], start + [4] * 9, [5] * 6]
    scheduler, (first, second, other) = started(prompts, max_num_batched_tokens=12)
    step = scheduler.schedule()
    assert ([row.sequence_id for row in step.rows], second.num_cached_tokens) == ([first.id], 8)
    assert scheduler.fail_media(step, ITEMS[0].key) == [first, second]
    assert len(overlapped_steps(scheduler, [other])) == 1
