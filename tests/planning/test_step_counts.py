"""Tests the rules by which a step's bytes are counted, against sums that follow from the tensors' sizes."""

import pytest
import torch

from hpu_mm.backends.cost import Cost
from hpu_mm.backends.kernels import FP8, Experts
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.config import EngineConfig
from hpu_mm.planning.simulation.step_counter import StepCounter
from hpu_mm.runner.caches import NumBlocks
from tests.support.published import CONFIGS

MIB = 2**20


@pytest.fixture
def card():
    return MetaBackend("bfloat16", 0, 1, graphs=False)


def cost_of(card, function, real_tokens=None):
    with torch.inference_mode():
        return Cost.total(card.count_costs(card.region(function), real_tokens).values())


@pytest.mark.parametrize(("blocks", "passes"), [(24, 0), (25, 2)])
def test_a_gathered_copy_passes_through_memory_only_if_it_is_too_large_for_the_chip(card, blocks, passes):
    cache, query = card.zeros(100, 4096, 128), card.upload(torch.zeros(128, 1, dtype=torch.bfloat16))
    ids = card.upload(torch.arange(blocks))
    gathered = cost_of(card, lambda: cache.index_select(0, ids) @ query)
    in_place = cost_of(card, lambda: cache[:blocks] @ query)
    assert gathered.streamed_bytes == in_place.streamed_bytes == in_place.copied_bytes == blocks * MIB
    assert gathered.copied_bytes == (1 + passes) * blocks * MIB


def test_widened_codes_pass_through_memory_and_multiplied_codes_do_not(card):
    codes, scale = card.zeros(64, 128, 8192, dtype=FP8), card.upload(torch.ones(1))
    query = card.upload(torch.zeros(64, 4, 128, dtype=torch.bfloat16))
    kernels = card.kernels
    widened = cost_of(card, lambda: query @ (kernels.from_fp8(codes, scale, query.dtype) * 2))
    direct = cost_of(card, lambda: kernels.fp8_matmul(kernels.to_fp8(query, scale), codes, query.dtype))
    assert (widened.copied_bytes, direct.copied_bytes) == ((64 + 2 * 128) * MIB, 64 * MIB)
    assert (widened.fp8_flops, direct.fp8_flops) == (0, 2 * 4 * codes.numel())
    assert widened.flops == direct.flops


@pytest.mark.parametrize(("real_tokens", "picked"), [(None, 8 * (1 - 0.75**16)), (1, 8 * (1 - 0.75**2))])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_experts_are_read_in_their_dtype_and_only_if_picked(card, dtype, real_tokens, picked):
    gate_up, down = ([card.zeros(rows, 1024, dtype=dtype) for _ in range(8)] for rows in (2048, 1024))
    experts = Experts(gate_up=gate_up, down=down, first=0, total=8)
    x, routes = card.upload(torch.zeros(16, 1024)), card.upload(torch.zeros(16, 2))
    cost = cost_of(card, lambda: card.kernels.mixture_of_experts(x, routes, routes, experts), real_tokens)
    assert cost.streamed_bytes == pytest.approx(picked * 3 * MIB * dtype.itemsize)
    assert (cost.flops, cost.fp8_flops > 0) == (2 * 16 * 2 * 3 * MIB, dtype is FP8)


@pytest.mark.lengthy
def test_a_step_needs_its_weights_and_its_live_cache_once():
    """Gemma 3 27B has 27.0 billion weights for text, and 10 full layers beside 52 with windows of 1,024."""
    config = EngineConfig(model=CONFIGS / "gemma-3-27b", max_model_len=8192, limit_mm_per_prompt={"image": 0})
    counter = StepCounter(config, blocks=NumBlocks(600, 0, 100))
    weights, token = 2 * 27.01e9, 2 * 16 * 128 * 2
    live = token * (10 * 8000 + 52 * 1024)
    apart, shared = counter.decode(8, 8000), counter.decode(8, 8000, shared=True)
    assert apart.needed_bytes == shared.needed_bytes_unshared == pytest.approx(weights + 8 * live, rel=1e-3)
    assert apart.needed_bytes - shared.needed_bytes == 7 * live
    assert apart.cost.launches == 62 + 2  # The embedding and the sampler are regions too.
