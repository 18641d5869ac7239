"""These budgets hold what a step moves on a Gaudi 2, counted at true size in the default buckets.

Temporaries that are too large for the chip count as passing through memory.
"""

import functools

import pytest

from benchmarks.mixed_traffic import mixed_run
from hpu_mm.backends import delta_rule
from hpu_mm.bucketing.buckets import DECODE_PHASES
from hpu_mm.config import EngineConfig
from hpu_mm.planning.simulation.step_counter import StepCounter
from tests.support.published import CONFIGS

pytestmark = pytest.mark.lengthy

MLLAMA = "llama-3.2-11b-vision"
HYBRID = "qwen3.5-27b"


@functools.cache
def counter(name, **settings):
    return StepCounter(EngineConfig(model=CONFIGS / name, **settings))


@pytest.mark.parametrize("batch", [1, 32, 128])
def test_decode_with_pictures(batch):
    assert counter(MLLAMA, max_num_seqs=128).decode(batch, 1024, tiles=4).excess <= 1.2


def test_the_gather_is_what_in_place_decode_saves():
    assert counter(MLLAMA, decode_attention="gather").decode(32, 1024, tiles=4).excess > 1.7


@functools.cache
def with_three_drafts(name):
    speculation = {"method": "ngram", "num_speculative_tokens": 3}
    return StepCounter(EngineConfig(model=CONFIGS / name, speculative_config=speculation))


@pytest.mark.parametrize("tiles", [0, 1, 4, 8])
def test_verifying_three_drafts_moves_little_more_than_a_plain_step(tiles):
    # A row with 1,024 tokens ends a block, so its drafts start one more.
    for context in (1, 128, 700, 1024, 2048, 3000, 8000):
        plain = counter(MLLAMA).decode(8, context, tiles)
        verify = with_three_drafts(MLLAMA).verify(8, context, tiles)
        assert verify.cost.copied_bytes <= 1.1 * plain.cost.copied_bytes
        assert verify.cost.flops >= 1.5 * plain.cost.flops  # The drafts were really computed.


def test_drafts_add_few_buckets():
    plain, drafting = counter(MLLAMA).buckets, with_three_drafts(MLLAMA).buckets
    before, after = (sum(bucket.phase in DECODE_PHASES for bucket in plan) for plan in (plain, drafting))
    assert before < after <= 1.5 * before
    assert len(drafting) <= 1.3 * len(plain)


def test_decode_in_fp8():
    fp8 = counter(MLLAMA, max_num_seqs=128, quantization="fp8", kv_cache_dtype="fp8")
    step = fp8.decode(128, 1024, tiles=4)
    assert step.excess <= 1.3
    assert step.needed_bytes < 32e9


def test_long_rows_in_fp8_keep_their_scores_on_the_chip():
    fp8 = counter("llama-3.1-8b", max_model_len=32768, quantization="fp8", kv_cache_dtype="fp8")
    assert fp8.decode(32, 25000).excess <= 1.3


@pytest.mark.parametrize("context", [8200, 33000, 66000, 131000])
def test_decode_of_one_long_row(context):
    assert counter("llama-3.1-8b", max_model_len=131072).decode(1, context).excess <= 1.3


def test_windows_are_read_and_held_only_as_far_as_they_reach():
    gemma = counter("gemma-3-27b", max_model_len=32768)
    assert gemma.decode(8, 8000).excess <= 1.15
    assert gemma.decode(9, 32767).excess <= 1.15  # The step would raise if the caches could not hold it.
    # A chunk needs 105 TFLOP in the linear layers, 10 for 29k keys in 10 layers, and 2 for the 52 windows.
    assert gemma.prefill(2048, 28672).cost.flops <= 1.05 * 117e12


@pytest.mark.parametrize("context", [1, 257, 640])
def test_decode_with_heavy_windows(context):
    """One card holds 32 rows of up to 640 tokens. The shorter rows fill their buckets the least."""
    step = counter("gemma-4-31b").decode(32, context)
    assert step.excess <= 1.15
    # The step needs 61.4 GB of weights, and 880 KiB for each token.
    assert step.needed_bytes == pytest.approx(61.4e9 + 32 * context * 880 * 1024, rel=0.002)


def test_heavy_windows_leave_room_for_many_requests():
    gemma = counter("gemma-4-31b")
    assert gemma.decode(16, 4000).excess <= 1.1  # The step would raise if the caches could not hold it.
    assert len(gemma.buckets) <= 100


def test_layers_that_share_a_kv_cache_skip_most_of_a_prompt():
    # All of E2B's layers would take 8.9 TFLOP, and the 15 that own a cache take 2.9.
    assert counter("gemma-4-e2b").prefill(2048).cost.flops <= 3.2e12


@pytest.mark.parametrize("context", [128, 1024, 4096])
def test_decode_with_recurrent_states(context):
    step = counter(HYBRID).decode(32, context)
    assert step.excess <= 1.2
    # The step needs 51 GB of weights, and reads and writes 32 states of 151.5 MiB.
    assert step.needed_bytes - 32 * context * 2**16 == pytest.approx(51.3e9 + 64 * 151.5 * 2**20, rel=0.002)


@pytest.mark.parametrize("batch", [1, 8, 32])
def test_verifying_drafts_reads_each_recurrent_state_only_once_more(batch):
    plain, verify = counter(HYBRID).decode(batch, 1024), with_three_drafts(HYBRID).verify(batch, 1024)
    assert verify.cost.copied_bytes <= 1.1 * plain.cost.copied_bytes
    assert verify.cost.cache_bytes >= 3 * batch * 151.5 * 2**20  # The commit was counted too.


def test_taking_states_in_parts_is_what_keeps_their_copies_on_the_chip(monkeypatch):
    blocks = counter(HYBRID).blocks
    monkeypatch.setattr(delta_rule, "MAX_PART_BYTES", 2**40)
    whole = StepCounter(EngineConfig(model=CONFIGS / HYBRID), blocks=blocks)
    assert whole.decode(32, 1024).excess == pytest.approx(1.39, abs=0.01)


@pytest.mark.parametrize(("tokens", "prompts"), [(128, 1), (512, 8), (2048, 1), (2048, 8)])
def test_the_chunks_of_recurrent_layers_add_few_flops(tokens, prompts):
    # A token needs two FLOPs for each of the 24.35 billion weights of the layers.
    assert counter(HYBRID).prefill(tokens, prompts=prompts).cost.flops <= 1.04 * tokens * 2 * 24.35e9


def test_a_long_prompt():
    llama, tokens = counter("llama-3.1-8b", max_model_len=131072), 32768
    flops = sum(llama.prefill(2048, start).cost.flops for start in range(0, tokens, 2048))
    assert flops <= 1.15 * tokens * (2 * 6.98e9 + 4 * 32 * 4096 * tokens / 2)


def test_long_prompts_attend_only_to_their_own_pictures_and_short_ones_share_a_call():
    mllama = counter(MLLAMA)
    alone, packed = (mllama.prefill(2048, tiles=4, prompts=prompts).cost for prompts in (1, 4))
    assert packed.flops <= 1.04 * alone.flops
    short = [mllama.prefill(128, tiles=4, prompts=prompts).cost.launches for prompts in (1, 4)]
    assert short[0] == short[1]


def test_the_default_plan_stays_small():
    assert len(counter(MLLAMA).buckets) <= 139


@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 64, "num_gpu_blocks_override": 400}])
def test_a_long_run_of_mixed_traffic_stays_dense(settings):
    run = mixed_run(counter(MLLAMA, **settings), steps=3000)
    assert run.excess <= 1.3
    assert (run.aborts > 50, run.cached_share > 0.4, run.repeated > 0) == (True, True, True)
    assert (run.preemptions > 0) == bool(settings)
