"""These tests run the back-off on a model of a device, with a made-up clock, and compare rates of tokens."""

import random
from typing import NamedTuple

import pytest

from hpu_mm.speculation.backoff import Backoff, Outcome

DRAFTS, PLAIN_SECONDS = 4, 0.02


class Costs(NamedTuple):
    """These are the extra times of drafting, in units of one plain step."""

    pads: bool
    verify: float  # With padding, a verify step costs this much more. Without it, each draft does.
    position: float = 0.0  # The proposer takes this long for each position.


CARD_LOOKUP, CARD_DRAFTER = Costs(True, 0.15), Costs(True, 0.15, 0.15)
CPU_LOOKUP, CPU_DRAFTER = Costs(False, 0.06), Costs(False, 0.06, 0.4)


def run(backoff, costs, rows, acceptance, steps, forced=False, seed=0):
    """Returns the rate of tokens as a multiple of that of plain steps, and each step's number of drafts."""
    rng, tokens, time, lengths = random.Random(seed), 0, 0.0, []
    for _ in range(steps):
        allowance = backoff.allowance(rows, 0 if forced else rows, rows if forced else 0)
        count, outcomes = allowance.forced if forced else allowance.proposed, []
        for _ in range(allowance.max_rows if count else 0):
            accepted = next((index for index in range(count) if rng.random() >= acceptance), count)
            outcomes.append(Outcome(count, accepted, forced))
        proposed = 0 if forced else count
        verifying = costs.verify * (bool(count) if costs.pads else count * len(outcomes))
        took = 1 + verifying + costs.position * proposed
        seconds = PLAIN_SECONDS * took * rng.uniform(0.95, 1.05) * (3 if rng.random() < 0.02 else 1)
        backoff.record(rows, seconds, outcomes, proposed, PLAIN_SECONDS * costs.position * proposed)
        tokens += rows + sum(outcome.accepted for outcome in outcomes)
        time += took
        lengths.append(count)
    return tokens / rows / time, lengths


def best_rate(costs, rows, acceptance):
    def rate(count):
        verifying = costs.verify * (bool(count) if costs.pads else count * rows)
        return sum(acceptance**n for n in range(count + 1)) / (1 + verifying + costs.position * count)

    return max(map(rate, range(DRAFTS + 1)))


@pytest.mark.parametrize("costs", [CARD_LOOKUP, CARD_DRAFTER, CPU_LOOKUP, CPU_DRAFTER])
@pytest.mark.parametrize("rows", [1, 4, 32])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.9])
def test_the_rate_is_near_that_of_the_best_fixed_number_of_drafts(costs, rows, acceptance):
    rate, lengths = run(Backoff(DRAFTS, costs.pads), costs, rows, acceptance, 1000)
    assert lengths[0] == DRAFTS
    assert rate >= max(0.95, 0.9 * best_rate(costs, rows, acceptance))


@pytest.mark.parametrize("costs", [CARD_LOOKUP, CARD_DRAFTER, CPU_LOOKUP, CPU_DRAFTER])
def test_drafting_stops_and_starts_again(costs):
    backoff = Backoff(DRAFTS, costs.pads)
    _, wrong = run(backoff, costs, 1, 0, 500)
    assert 0 < sum(map(bool, wrong[100:])) < 30
    _, right = run(backoff, costs, 1, 1, 300)
    assert right[200:].count(DRAFTS) > 95


def test_a_wrong_proposer_does_not_stop_the_forced_tokens():
    backoff = Backoff(DRAFTS, pads=False)
    run(backoff, CPU_DRAFTER, 1, 0, 200)
    rate, _ = run(backoff, CPU_DRAFTER, 1, 1, 20, forced=True)
    assert rate > 3


@pytest.mark.parametrize("costs", [CARD_LOOKUP, CARD_DRAFTER, CPU_LOOKUP, CPU_DRAFTER])
@pytest.mark.parametrize("rows", [1, 32])
def test_wrong_drafts_cost_a_new_engine_little_in_its_first_answer(costs, rows):
    rates = [run(Backoff(DRAFTS, costs.pads), costs, rows, 0, 100, seed=seed)[0] for seed in range(10)]
    assert min(rates) >= 0.95


def test_cheap_probes_of_a_few_rows_do_not_make_a_large_batch_draft():
    backoff, probes = Backoff(DRAFTS, pads=False), 0
    for _ in range(500):
        count, _, rows = backoff.allowance(32, 32, 0)
        assert rows <= 2
        probes += bool(count)
        # Three in four first drafts are right, and the time to verify so few is lost in the noise.
        outcomes = [Outcome(count, int(probes % 2 or row), False) for row in range(rows)]
        backoff.record(32, PLAIN_SECONDS * (1 + 0.15 * count), outcomes, count, PLAIN_SECONDS * 0.15 * count)
    assert probes > 10


def test_the_trial_drafts_for_few_rows_of_a_batch_that_is_about_to_be_large():
    assert Backoff(DRAFTS, pads=False).allowance(4, 4, 0, joining_rows=28).max_rows == 2
    assert Backoff(DRAFTS, pads=False).allowance(4, 4, 0).max_rows == 4
    assert Backoff(DRAFTS, pads=True).allowance(4, 4, 0, joining_rows=28).max_rows == 4
