"""These tests run drafts through the scheduler and the fake device, whose answers hash every slot read."""

from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.scheduler import scheduler as scheduler_module
from hpu_mm.scheduler.drafts import accept_drafts
from hpu_mm.scheduler.sequence import Sequence
from tests.scheduler.test_scheduler import all_bounds, run_jobs, scheduler_for
from tests.scheduler.test_states import bounds_with_states, related_jobs
from tests.support.fake_device import Device, make_request, speculator_of


def with_drafts(bounds, count):
    return replace(bounds, limits=replace(bounds.limits, num_speculative_tokens=count))


def check_jobs(**options):
    bounds = st.builds(with_drafts, all_bounds() | bounds_with_states(), st.integers(1, 3))
    mostly = st.sampled_from([True, True, False])
    cases = given(bounds, related_jobs(), mostly, mostly)
    settings(**options)(cases(run_jobs))()


@pytest.mark.parametrize("examples", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_drafts_change_no_answer_and_leak_no_block(examples):
    """Late masks, aborts, preemption, prefix hits, media, windows and states all meet drafts here."""
    check_jobs(max_examples=examples)


@pytest.mark.lengthy
def test_a_rejected_draft_in_the_cache_is_noticed(monkeypatch):
    def keeps_every_slot(sequence, caches, count):
        rejected = sequence.drafts.token_ids[count:]
        accept_drafts(sequence, caches, count)
        sequence.num_computed_tokens += bool(rejected)

    monkeypatch.setattr(scheduler_module, "accept_drafts", keeps_every_slot)
    with pytest.raises((AssertionError, IndexError, KeyError)):
        check_jobs(phases=[Phase.generate], report_multiple_bugs=False)


def run_alone(kv_blocks, prompts, tokens, **chances):
    """Returns the device and the steps of a run with three drafts, on a device that overlaps steps."""
    plain, _ = scheduler_for(kv_blocks)
    bounds = with_drafts(plain.bounds, 3)
    scheduler = type(plain)(bounds, default_buckets(bounds), prefix_caching=False)
    device = Device(scheduler, speculator_of(scheduler, **chances))
    for index, prompt in enumerate(prompts):
        scheduler.add(Sequence(index, make_request(prompt, cross=False), "", tokens))
    steps = []
    while scheduler.has_work:
        steps.append(device.step(overlaps=True))
    return device, list(filter(None, steps))


def test_right_drafts_give_four_tokens_a_step_and_stop_at_the_length_limit():
    device, steps = run_alone(10, [[0, 2]], 11, guesses=1, right=1)
    assert [len(step.rows[0].token_ids) for step in steps] == [2, 4, 4, 2]
    assert list(device.speculator.counters().values()) == [3, 7, 7, 3, 2, 2]


def test_steps_without_drafts_still_overlap():
    _, steps = run_alone(10, [[0, 2]], 8, guesses=0)
    assert [step.rows[0].pending_token_index for step in steps] == [0] + [1] * 7


def test_drafts_never_cause_a_preemption():
    """Both answers fit exactly, so a block kept for rejected drafts would starve the other answer."""
    device, _ = run_alone(4, [[0, 2], [2, 0, 0, 2]], 5, guesses=1, right=0)
    assert device.speculator.counters()["spec_drafts"] > 0
    assert device.scheduler.stats.preemptions == 0
