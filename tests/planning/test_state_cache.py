"""Tests how the memory plan and the planner count the states and snapshots of a recurrent model."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from hpu_mm import LLM
from hpu_mm.bucketing.buckets import Phase
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.errors import DoesNotFitError
from hpu_mm.planning.simulation.simulator import Replica
from hpu_mm.planning.traffic.requests import SimulatedRequest
from tests.bucketing.test_defaults import bounds_of
from tests.support.inputs.traces import ROUND_TIMES

QWEN_27B = Path(__file__).parents[1] / "support" / "configs" / "qwen3.5-27b"
# Each of 48 layers has 48 matrices of 128 x 128, and 4 tokens of the convolution's 10,240 channels.
STATE_BYTES = 48 * (48 * 128 * 128 + 4 * 10240) * 4


@pytest.mark.lengthy
def test_qwen_27b_fits_one_card_with_a_snapshot_for_each_sequence(run):
    found = json.loads(run("plan", QWEN_27B, "--card=gaudi2", "--json")[1])
    assert found["state_bytes"] == found["state_blocks"] * STATE_BYTES
    assert found["state_blocks"] - found["snapshot_blocks"] == 32
    assert found["snapshot_blocks"] > 32
    assert 32 <= found["worst_case_requests"] < 3 * 32 < found["typical_requests"]
    assert 0.999 * found["budget_bytes"] < found["peak_bytes"] <= found["budget_bytes"]
    assert found["prefill_seqs"] == 8
    assert sum(map(len, found["buckets"].values())) <= 125


@pytest.mark.slow
def test_the_typical_requests_that_fit_show_how_many_sequences_could_run(run):
    def plan(*flags):
        return json.loads(run("plan", QWEN_27B, "--card=gaudi2", "--json", *flags)[1])

    promised = plan()["typical_requests"]
    raised = plan(f"--max-num-seqs={promised}")
    assert raised["fits"]
    assert raised["kv_blocks"] * 128 >= 0.9 * promised * 1024
    assert raised["worst_case_requests"] == raised["kv_blocks"] * 128 // 8192


@pytest.mark.slow
def test_too_many_states_are_answered_with_fewer_sequences(run):
    status, printed, _ = run("plan", QWEN_27B, "--max-num-seqs=256", "--json")
    assert (status, json.loads(printed)["changes_that_fit"]["max_num_seqs"]) == (1, 128)


@pytest.mark.parametrize(
    ("options", "blocks"),
    [({}, 2 + 32), ({"num_state_snapshots": 5}, 2 + 5), ({"enable_prefix_caching": False}, 2)],
)
def test_the_state_cache_follows_the_settings(checkpoint, options, blocks):
    with LLM(checkpoint("qwen3.5-text-tiny"), device="cpu", max_num_seqs=2, **options) as llm:
        assert llm.stats()["state_blocks_total"] == blocks


@pytest.mark.parametrize("setting", ["max_num_seqs", "num_state_snapshots"])
def test_states_that_do_not_fit_are_refused_by_name(checkpoint, setting):
    with pytest.raises(DoesNotFitError, match=rf"recurrent states, .* snapshots; lower {setting},"):
        LLM(checkpoint("qwen3.5-text-tiny"), device="cpu", **{setting: 10**8})


def test_a_traces_cached_tokens_are_hits_on_snapshots():
    bounds = replace(bounds_of(max_model_len=1024, max_num_seqs=1), has_states=True, state_blocks=4)
    jobs = [SimulatedRequest(0.0, 600, 512, 200, (), 0)] * 3
    served = Replica(bounds, default_buckets(bounds), ROUND_TIMES).run(jobs, None)
    assert served.steps[Phase.PREFILL] == {(1, 600, 0): 1, (1, 88, 4): 2}


@pytest.mark.parametrize(("prefix_caching", "later_tokens"), [(True, 3 * 100), (False, 3 * 100 + 6 * 128)])
def test_a_traces_hits_need_no_earlier_prompt_of_the_same_length(prefix_caching, later_tokens):
    bounds = replace(bounds_of(max_model_len=1024, max_num_seqs=1), has_states=True, state_blocks=4)
    jobs = [SimulatedRequest(0.0, 128 * blocks + 100, 128 * blocks, 2, (), 0) for blocks in (6, 3, 1, 2)]
    served = Replica(bounds, default_buckets(bounds), ROUND_TIMES, True, prefix_caching).run(jobs, None)
    assert served.scheduler.stats.prefill_tokens == jobs[0].prompt + later_tokens
