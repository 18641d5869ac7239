"""Tests the memory estimate of `hpu-mm plan`, its advice, and its refusal of bad flags."""

import json
from pathlib import Path

import pytest

from hpu_mm.bucketing.buckets import Phase
from hpu_mm.config import EngineConfig
from hpu_mm.planning.simulation.simulator import Replica
from hpu_mm.planning.traffic.requests import SimulatedRequest
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support.inputs.traces import ROUND_TIMES

CONFIGS = Path(__file__).parents[1] / "support" / "configs"


@pytest.mark.lengthy
def test_11b_fits_one_card_and_90b_needs_four(run):
    def plan(size, *flags):
        status, printed, _ = run("plan", CONFIGS / f"llama-3.2-{size}-vision", "--json", *flags)
        return status, json.loads(printed)

    status, small = plan("11b", "--card=gaudi2")
    assert (status, small["fits"], round(small["weights_bytes"] / 2e9, 2)) == (0, True, 10.67)
    assert small["graph_bytes"] > 0  # The sampler's graphs keep their results.
    status, large = plan("90b", "--card=gaudi2")
    assert (status, large["fits"], round(large["weights_bytes"] / 2e9, 2)) == (1, False, 88.59)
    assert large["changes_that_fit"] == {"tensor_parallel_size": 4}
    status, shared = plan("90b", "--tensor-parallel-size=4")
    assert status == 0
    assert 0.25 < shared["weights_bytes"] / large["weights_bytes"] < 0.255


@pytest.mark.slow
def test_each_advised_change_fits_and_a_milder_one_does_not(run, mllama):
    ask = [
        "plan",
        mllama,
        "--json",
        "--memory-gib=0.03",
        "--max-model-len=4096",
        "--max-num-batched-tokens=1024",
    ]
    status, printed, _ = run(*ask)
    changes = json.loads(printed)["changes_that_fit"]
    assert status == 1
    for name in ("max_model_len", "max_num_batched_tokens"):
        assert run(*ask, f"--{name}={changes[name]}")[0] == 0
        assert run(*ask, f"--{name}={2 * changes[name]}")[0] == 1


@pytest.mark.lengthy
def test_nine_requests_of_32k_fit_beside_gemma_27b(run):
    """The scheduler, given the caches of the plan, really runs as many longest requests as the plan says."""
    model = CONFIGS / "gemma-3-27b"
    found = json.loads(run("plan", model, "--max-model-len=32768", "--json")[1])
    assert found["worst_case_requests"] >= 9
    resolved = ResolvedConfig.read(EngineConfig(model=model, max_model_len=32768))
    blocks = NumBlocks(found["kv_blocks"], found["media_blocks"], found["window_blocks"])
    replica = Replica(resolved.bounds(blocks), resolved.buckets(blocks), ROUND_TIMES)
    served = replica.run([SimulatedRequest(0.0, 32468, 0, 300, (), 0)] * 12, None)
    assert max(rows for rows, _ in served.steps[Phase.DECODE]) == found["worst_case_requests"]
    assert served.scheduler.stats.preemptions == 0


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("flags", "least"),
    [([], 32), (["--max-model-len=131072"], 16), (["--max-model-len=32768", "--window-cache-seqs=64"], 60)],
)
def test_short_requests_have_room_in_gemmas_window_cache(run, flags, least):
    assert json.loads(run("plan", CONFIGS / "gemma-3-27b", *flags, "--json")[1])["typical_requests"] >= least


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tensor-parallel-size=3"], "these sizes do: 1, 2, 4"),
        (["--memory-gib=nan"], "must be above 0"),
        (["--card=gaudi1"], "invalid choice"),
        (["--max-graphs=1"], "at least 2"),
        (["--image-side=0-9"], "--image-side must be above 0"),
        (["--image-side=9", "--images=0"], "leave out --image-side"),
        (["--image-side=9", "--trace=a.csv"], "leave out --image-side"),
        (["--requests=0"], "--requests must be above 0"),
        (["--trace=missing.csv"], "missing.csv cannot be read"),
        (["--trace=a.csv", "--output=./a.csv"], "must be different files"),
    ],
)
def test_a_wrong_call(run, mllama, flags, message):
    status, printed, errors = run("plan", mllama, *flags)
    assert (status, printed, message in errors) == (2, "", True)
