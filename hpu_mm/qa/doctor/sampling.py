"""These probes try the sampler's operators."""

import torch
from torch import Tensor

from hpu_mm.backends.base import Backend
from hpu_mm.backends.kernels import MASKED, Kernels
from hpu_mm.bucketing.buckets import Method
from hpu_mm.layers.sampler import Settings, apply_bias, apply_penalties, sample, with_logprobs
from hpu_mm.qa.doctor.comparison import compare_with_cpu
from hpu_mm.step import SamplingRow

# The probes use a real vocabulary size, because an operator may limit the length of an axis.
_VOCAB_SIZE = 152_064


def _settings() -> Tensor:
    """Returns three rows of sampling settings, with different top-k values, as the sampler's table."""
    rows = [
        SamplingRow(
            temperature=0.8,
            top_k=top_k,
            top_p=0.9,
            uniform=uniform,
            repetition_penalty=1.3,
            presence_penalty=0.5,
            frequency_penalty=0.25,
            slot=slot,
            new_token_id=7,
        )
        for slot, (top_k, uniform) in enumerate([(40, 0.1), (0, 0.5), (2000, 0.8)])
    ]
    return torch.tensor([row[: len(Settings._fields)] for row in rows])


def sampler(backend: Backend) -> None:
    """Probes token masks, top-k and top-p sampling and logprobs, at a real vocabulary size."""

    def sampled(kernels: Kernels, logits: Tensor, settings: Tensor, bits: Tensor) -> Tensor:
        allowed = torch.where((bits & 5) > 0, logits, MASKED)
        return with_logprobs(
            sample(allowed, Settings(*settings.split(1, 1)), Method.TOP_K, kernels), logits, 3
        )

    bits = torch.randint(256, (3, _VOCAB_SIZE), dtype=torch.uint8)
    compare_with_cpu(backend, sampled, 6 * torch.randn(3, _VOCAB_SIZE), _settings(), bits, exact=True)


def penalties_and_bias(backend: Backend) -> None:
    """Probes the repetition, presence and frequency penalties, and the logit bias."""

    def edited(kernels: Kernels, logits: Tensor, settings: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
        penalized = apply_penalties(
            logits, Settings(*settings.split(1, 1)), counts + 0, tokens[:, 2:].float()
        )
        return apply_bias(penalized, tokens[:, :2], logits[:, :2])

    counts = torch.randint(5, (3, _VOCAB_SIZE)) / 2
    # Each row has two biased tokens, and then four drafts. Repeats and padding scatter twice to one place.
    tokens = torch.tensor(
        [[3, _VOCAB_SIZE - 1, 7, 7, 0, -1], [0, _VOCAB_SIZE, -1, -1, 5, 5], [9, 8, 1, 2, 2, 1]]
    )
    compare_with_cpu(backend, edited, torch.randn(3, _VOCAB_SIZE), _settings(), counts, tokens, exact=True)
