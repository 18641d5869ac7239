"""These tests compare the products of FP8 codes with float64 products of the widened cache."""

import json
from dataclasses import replace

import pytest
import torch

from hpu_mm.backends.attention import Slots
from hpu_mm.backends.block_products import block_outputs, block_scores
from hpu_mm.backends.kernels import FP8, Kernels
from tests.support import chats, on_card
from tests.support.marks import cases
from tests.support.weights import fp8

BLOCKS, BLOCK, KV_HEADS, GROUP, DIM = 3, 16, 2, 4, 32


class NeverWidens(Kernels):
    def from_fp8(self, codes, scale, dtype):
        assert codes.shape[0] != BLOCKS * BLOCK, "the cache was widened"
        return super().from_fp8(codes, scale, dtype)


def fp8_cache(kernels):
    """Returns a cache whose tokens differ in size by up to 1000 times, and its values in float64."""
    count = BLOCKS * BLOCK
    slots = Slots(torch.zeros(count, KV_HEADS, DIM, dtype=FP8), torch.zeros(count, 1))
    slots.write(
        kernels, torch.arange(count), torch.randn(count, KV_HEADS, DIM) * 1000 ** torch.rand(count, 1, 1)
    )
    return slots, (slots.data.double() * slots.scales[:, :, None]).view(BLOCKS, BLOCK, KV_HEADS, DIM)


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.fixture(params=[448.0, 224.0], ids=["gaudi3", "gaudi2"])
def kernels(request):
    torch.manual_seed(0)
    kernels = NeverWidens()
    kernels.fp8_max = request.param
    return kernels


@pytest.mark.parametrize(
    ("dtype", "in_float32", "most"),
    [(torch.float32, False, 1e-6), (torch.bfloat16, True, 1e-6), (torch.bfloat16, False, 2**-8)],
)
def test_the_query_loses_none_of_its_precision(kernels, dtype, in_float32, most):
    """A query that was simply rounded to FP8 would be off by about 3%."""
    slots, keys = fp8_cache(kernels)
    query, rows = torch.randn(2, KV_HEADS * GROUP, DIM).to(dtype), torch.tensor([1, 0, 1])
    wanted = query[rows].double().view(BLOCKS, KV_HEADS, GROUP, DIM) @ keys.permute(0, 2, 3, 1)
    assert error(block_scores(kernels, query, rows, slots, in_float32), wanted) < most


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_the_weights_lose_none_of_their_precision(kernels, dtype, most):
    slots, values = fp8_cache(kernels)
    weights = (4 * torch.randn(BLOCKS, KV_HEADS, GROUP, BLOCK)).softmax(-1).to(dtype)
    weights[1] = 0  # No query reads this block.
    assert error(block_outputs(kernels, weights, slots), weights.double() @ values.transpose(1, 2)) < most


@pytest.mark.card
@pytest.mark.parametrize(
    ("mode", "form"), cases(on_card.MODES, ("in_place", "gather"), usual=lambda _, form: form == "in_place")
)
def test_an_fp8_cache_on_the_card_only_rounds(mllama, tmp_path, mode, form):
    """Each chat comes twice, so in-place decode also copies and swaps FP8 blocks."""
    plan = {"prefill": [[2, 32, 99]], "decode": [[2, 6], [2, 99]], "cross_prefill": [[32, 32]]}
    plan |= {"format": 1, "encoder": [4], "cross_decode": [[2, 8], [2, 32]]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    options = {"max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 32, "block_size": 16}
    options |= {"dtype": "float32", "kv_cache_dtype": "fp8", "bucket_plan": tmp_path / "plan.json"}
    asked = [chats.mixed_chats()[index] for index in (1, 1, 7, 7, 2)]
    env, params = on_card.environment(mode), replace(chats.GREEDY, logprobs=20)
    seen = on_card.scenario("answers", env, mllama, asked, params, decode_attention=form, **options)
    ours, theirs = fp8.errors(mllama, asked, seen["results"], cache=True)
    assert 0.2 * theirs < ours <= 1.5 * theirs
    assert [seen["card"][name] for name in ("compilations", "captures", "cpu_fallbacks")] == [0, 0, 0]
    assert ("copy" in seen["stats"]["padding"]) == (form == "in_place")
