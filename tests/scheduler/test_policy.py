"""These tests check the order of admission under priorities, client quotas and LoRA slots."""

import random

from hypothesis import given
from hypothesis import strategies as st

from hpu_mm import SamplingParams
from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.config import Limits
from hpu_mm.request import Adapter, Request
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import SampledToken, StepOutput
from tests.support.work import lines_run

ADAPTERS = [Adapter(bytes([key]), {}) for key in range(1, 3)]


def scheduler_with(slots):
    bounds = StepBounds(Limits(512, slots, 1, 64, 16, {}, 1, max_loras=1), vocab_size=10, kv_blocks=1000)
    return Scheduler(bounds, default_buckets(bounds), prefix_caching=False)


def sequence_of(number, client, tokens=1, **options):
    return Sequence(number, Request((1, 2), SamplingParams(), **options), "", tokens, client)


def step(scheduler):
    """Returns the ids of the sequences that got a token."""
    plan = scheduler.schedule()
    tokens = [SampledToken(1)] * len(plan.sampled_rows)
    return [sequence.id for sequence, _ in scheduler.update(plan, StepOutput(tokens, {}))]


def order_of(scheduler, sequences):
    for sequence in sequences:
        scheduler.add(sequence)
    order = []
    while scheduler.has_work:
        order += step(scheduler)
    return order


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=30))
def test_requests_run_by_priority_and_then_in_their_order(priorities):
    sequences = [sequence_of(index, index, priority=value) for index, value in enumerate(priorities)]
    assert order_of(scheduler_with(1), sequences) == sorted(
        range(len(priorities)), key=priorities.__getitem__
    )


def test_a_base_request_starts_at_once_while_an_adapter_waits_for_the_slot():
    scheduler = scheduler_with(8)
    for number in range(9):
        scheduler.add(sequence_of(number, 0, 300, adapter=ADAPTERS[0]))
    for _ in range(20):
        step(scheduler)
    scheduler.add(sequence_of(9, 1, adapter=ADAPTERS[1]))
    scheduler.add(sequence_of(10, 2))
    assert 10 in step(scheduler) + step(scheduler)


def test_ten_times_the_queue_takes_ten_times_the_work():
    def work(count):
        rng = random.Random(0)
        options = (
            {"priority": rng.randrange(count), "adapter": rng.choice([None, *ADAPTERS])} for _ in range(count)
        )
        sequences = [sequence_of(index, index, 3, **fields) for index, fields in enumerate(options)]
        return lines_run(lambda: order_of(scheduler_with(8), sequences))

    assert work(2000) < 12 * work(200)
