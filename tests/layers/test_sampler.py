import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm.backends.cpu.kernels import TorchKernels
from hpu_mm.backends.kernels import Kernels
from hpu_mm.bucketing.buckets import MAX_SMALL_K, Method, Phase
from hpu_mm.bucketing.shapes import sampler_shape
from hpu_mm.config import EngineConfig
from hpu_mm.layers.sampler import Settings, sample
from hpu_mm.planning.simulation.step_counter import StepCounter
from hpu_mm.step import SamplingRow
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support.published import CONFIGS

DRAWS = 2000
MLLAMA = CONFIGS / "llama-3.2-11b-vision"


# These are the card's threshold search and the CPU's top-k.
KERNELS = st.sampled_from([Kernels(), TorchKernels()])


def draw_all(logits, method, kernels, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, draws=DRAWS):
    """Samples one token for each of a series of evenly spaced uniform numbers."""
    row = SamplingRow(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    rows = [row._replace(uniform=(index + 0.5) / draws) for index in range(draws)]
    settings = Settings(*torch.tensor([row[: len(Settings._fields)] for row in rows]).split(1, 1))
    return sample(torch.as_tensor(logits).float().expand(draws, -1), settings, method, kernels)[:, 0].long()


def distribution(logits, temperature, top_k, top_p, min_p):
    """Returns each token's probability after the sampling filters, applied naively in vLLM's order."""
    weights = [math.exp((logit - max(logits)) / temperature) for logit in logits]
    order = [i for i in sorted(range(len(logits)), key=lambda i: -weights[i]) if weights[i] >= min_p]
    order, kept = order[: top_k or None], []
    while len(kept) < len(order) and sum(weights[i] for i in kept) < top_p * sum(weights[i] for i in order):
        kept.append(order[len(kept)])
    return [weights[i] / sum(weights[i] for i in kept) if i in kept else 0 for i in range(len(logits))]


# The logits are small integers, so that there are ties.
LOGITS = st.lists(st.integers(-6, 6), min_size=2, max_size=12)


@given(
    LOGITS,
    KERNELS,
    st.sampled_from([0.4, 1.0, 2.5]),
    st.integers(0, 6),
    st.sampled_from([0.0137, 0.4371, 0.9013, 1.0]),
    st.sampled_from([0.0, 0.11, 1.0]),
)
def test_draws_follow_the_distribution(logits, kernels, temperature, top_k, top_p, min_p):
    tokens = draw_all(logits, Method.TOP_K, kernels, temperature, top_k, top_p, min_p)
    shares = np.bincount(tokens, minlength=len(logits)) / DRAWS
    wanted = distribution(logits, temperature, top_k, top_p, min_p)
    assert shares == pytest.approx(wanted, abs=2 / DRAWS)
    assert all(share == 0 for share, probability in zip(shares, wanted, strict=True) if probability == 0)


@pytest.mark.lengthy
@given(LOGITS, KERNELS)
def test_a_costlier_method_gives_the_same_tokens(logits, kernels):
    assert draw_all(logits, Method.RANDOM, kernels).equal(draw_all(logits, Method.TOP_K, kernels))
    nucleus = draw_all(logits, Method.TOP_P, kernels, top_p=0.7)
    assert nucleus.equal(draw_all(logits, Method.TOP_K, kernels, top_p=0.7))
    greedy = draw_all(logits, Method.GREEDY, kernels, temperature=0)
    assert set(greedy.tolist()) == {logits.index(max(logits))}
    assert greedy.equal(draw_all(logits, Method.TOP_K, kernels, temperature=0))
    assert greedy.equal(draw_all(logits, Method.TOP_K, kernels, top_k=1))


@pytest.mark.parametrize("kernels", [Kernels(), TorchKernels()], ids=["search", "top-k"])
@pytest.mark.parametrize(("top_k", "top_p"), [(20, 1.0), (64, 0.8), (65, 0.8), (0, 0.9), (3000, 0.95)])
@pytest.mark.parametrize(
    ("spread", "dtype"), [(4, torch.float32), (1, torch.bfloat16), (1e-4, torch.float32)], ids=str
)
def test_a_large_vocabulary_gives_the_tokens_of_the_sorted_form(kernels, top_k, top_p, spread, dtype):
    """The nuclei range from dozens to thousands of tokens, with ties and with weights a few ulps apart."""
    logits = (spread * torch.randn(9001, generator=torch.Generator().manual_seed(0))).to(dtype).float()
    weights = (logits - logits.max()).exp().double()
    ranked, order = (column[: top_k or None] for column in weights.sort(descending=True, stable=True))
    kept = order[ranked.cumsum(0) - ranked < top_p * ranked.sum()].sort().values
    targets = (torch.arange(31) + 0.5) / 31 * weights[kept].sum()
    wanted = kept[torch.searchsorted(weights[kept].cumsum(0), targets)]
    assert draw_all(logits, Method.TOP_K, kernels, top_k=top_k, top_p=top_p, draws=31).equal(wanted)


def test_a_batch_too_large_for_one_search_is_split(monkeypatch):
    weights, target = torch.rand(5, 300, generator=torch.Generator().manual_seed(0)), torch.full((5, 1), 40.0)
    whole = Kernels().top_threshold(weights, weights, target)
    monkeypatch.setattr("hpu_mm.backends.kernels.MAX_TENSOR_BYTES", 2 * 7 * 4 * 300)
    assert Kernels().top_threshold(weights, weights, target).equal(whole)


SETTINGS = [
    SamplingRow(),
    SamplingRow(temperature=0.7, min_p=0.05),
    SamplingRow(temperature=0.7, top_p=0.9),
    SamplingRow(temperature=0.7, top_p=0.5, slot=1),
    SamplingRow(temperature=1.0, top_k=20),
    SamplingRow(temperature=1.0, top_k=MAX_SMALL_K, top_p=0.95, min_p=0.2),
    SamplingRow(temperature=2.0, top_k=MAX_SMALL_K + 1, top_p=0.8),
]


def test_a_row_gets_the_same_token_in_the_bucket_of_any_batch():
    """More tokens tie than the fixed `topk` returns, so its choice among them must not matter."""
    resolved = ResolvedConfig.read(EngineConfig(model=MLLAMA))
    buckets = resolved.buckets(resolved.min_blocks)
    logits = torch.randint(4, (400,), generator=torch.Generator().manual_seed(0)).float()
    logits[::37] = 5

    def tokens(row, beside):
        _, method, *_ = buckets.find(*sampler_shape([row, beside], len(logits)))
        return method, draw_all(logits, method, Kernels(), *row[:4], draws=20).tolist()

    methods = set()
    for row in SETTINGS:
        by_method = dict(tokens(row, beside) for beside in SETTINGS)
        methods |= by_method.keys()
        assert len(set(map(tuple, by_method.values()))) == 1
        if row.temperature:
            wanted = np.cumsum(distribution(logits.tolist(), *row[:4]))
            assert by_method[Method.TOP_K] == np.searchsorted(wanted, (np.arange(20) + 0.5) / 20).tolist()
    assert methods == set(Method)


@pytest.mark.lengthy
def test_the_samplers_traffic_and_buckets_stay_within_their_budgets():
    resolved = ResolvedConfig.read(EngineConfig(model=MLLAMA))
    assert len(resolved.buckets(resolved.min_blocks).shapes[Phase.SAMPLER]) <= 31
    counter = StepCounter(EngineConfig(model=MLLAMA, max_num_seqs=128), blocks=resolved.min_blocks)

    def gigabytes(rows, **settings):
        _, shape = sampler_shape([SamplingRow(temperature=0.7, **settings)] * rows, 128256)
        return counter.phase(Phase.SAMPLER, *shape).cost.copied_bytes / 1e9

    # The LM head alone takes 1.05 GB.
    assert gigabytes(128, top_k=20, top_p=0.95) < 1.35
    assert gigabytes(128, top_p=0.9, slot=1) < 3.0
    assert gigabytes(33, top_p=0.9) < 1.1
