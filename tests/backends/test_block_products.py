"""These tests compare the products of FP8 codes with float64 products of the widened cache."""

import pytest
import torch

from hpu_mm.backends.attention import Slots
from hpu_mm.backends.block_products import block_outputs, block_scores
from hpu_mm.backends.kernels import FP8, Kernels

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
