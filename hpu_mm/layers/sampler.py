"""From logits to tokens, in fixed shapes, with each row's settings as data.

Nothing sorts the vocabulary or scans along it, as both are slow on a card.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.kernels import Kernels
from hpu_mm.bucketing.buckets import Method

IN_PROMPT = 0.5  # in a table of token counts, whose whole part counts the answer's tokens
_BANNED = -1e30
NOT_ALLOWED = 2 * _BANNED  # where a ban and a mask leave no token, the mask wins
_SCAN_BLOCK = 256


class Settings(NamedTuple):
    """Each is float32 [batch, 1]. See `SamplingRow`."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    uniform: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    slot: Tensor
    new_token_id: Tensor


def apply_penalties(logits: Tensor, settings: Settings, token_counts: Tensor) -> Tensor:
    """It first adds each row's new token to `token_counts`, which is [slots, vocabulary]."""
    slots = settings.slot[:, 0].long()
    counts = token_counts.index_select(0, slots) + _ones(_indices(logits) == settings.new_token_id)
    token_counts.index_copy_(0, slots, counts)
    penalty = torch.where(counts > 0, settings.repetition_penalty, 1.0)
    logits = torch.where(logits > 0, logits / penalty, logits * penalty)
    counts = counts.floor()
    return logits - (settings.frequency_penalty * counts + settings.presence_penalty * counts.clamp(max=1))


def apply_bias(logits: Tensor, token_ids: Tensor, shifts: Tensor) -> Tensor:
    """Both are [batch, entries]. A padding entry names the token just past the vocabulary."""
    padded = functional.pad(logits, (0, 1))
    shifted = (padded.gather(1, token_ids) + shifts).clamp(min=_BANNED)
    return padded.scatter(1, token_ids, shifted)[:, :-1]


def sample(logits: Tensor, settings: Settings, method: int, kernels: Kernels) -> Tensor:
    """Float32 [batch, 1]. Tokens stay in place, so a row gets the same one under any method."""
    greedy = logits.argmax(-1, keepdim=True).float()
    if method == Method.GREEDY:
        return greedy
    weights = (_below_top(logits) / settings.temperature.clamp(min=1e-5)).exp()
    weights = torch.where(weights >= settings.min_p, weights, 0.0)  # the likeliest token weighs 1
    if method >= Method.TOP_K:
        is_kept = _is_top(weights, weights.new_zeros(1, 1) + 1, settings.top_k, kernels)
        weights = torch.where(is_kept | (settings.top_k == 0), weights, 0.0)
    if method >= Method.TOP_P:
        nucleus = torch.where(settings.top_p < 1, settings.top_p * _total(weights), 0.0)
        is_kept = _is_top(weights, weights, nucleus, kernels)
        weights = torch.where(is_kept | (settings.top_p >= 1), weights, 0.0)
    sampled = _inverse_cdf(weights, settings.uniform * _total(weights))
    return torch.where(settings.temperature > 0, sampled, greedy)


def with_logprobs(tokens: Tensor, logits: Tensor, top: int) -> Tensor:
    """Rows of: the token, its logprob and rank, the `top` likeliest tokens, and their logprobs."""
    scores = _below_top(logits).log_softmax(-1)
    own = scores.gather(1, tokens.long())
    columns = [tokens, own, 1 + _total(_ones(scores > own))]
    if top:
        likeliest = scores.topk(top)
        columns += [likeliest.indices.float(), likeliest.values]
    return torch.cat(columns, 1)


def _is_top(weights: Tensor, masses: Tensor, target: Tensor, kernels: Kernels) -> Tensor:
    """The heaviest tokens, until their masses reach `target`. Ties go by index, as in a stable sort."""
    threshold = kernels.top_threshold(weights, masses, target)
    is_above = weights > threshold
    is_tied = weights == threshold
    missing = target - _total(torch.where(is_above, masses, 0.0))
    last_tied = _inverse_cdf(torch.where(is_tied, masses, 0.0), missing)
    return is_above | (is_tied & (_indices(weights) <= last_tied))


def _inverse_cdf(masses: Tensor, target: Tensor) -> Tensor:
    """Where the running sum reaches `target`. A blocked scan: over the blocks' sums, then within one."""
    blocks = functional.pad(masses, (0, -masses.shape[1] % _SCAN_BLOCK)).unflatten(1, (-1, _SCAN_BLOCK))
    block, rest = _scan(blocks.sum(-1), target)
    offset, _ = _scan(blocks.gather(1, block.long()[:, :, None].expand(-1, 1, _SCAN_BLOCK))[:, 0], rest)
    return block * _SCAN_BLOCK + offset


def _scan(masses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The index, and what is left of `target` there. If rounding leaves it unreached, the last with mass."""
    indices = _indices(masses)
    sums = masses.cumsum(-1)
    last = torch.where(masses > 0, indices, 0.0).amax(-1, keepdim=True)
    index = torch.where((sums >= target) & (masses > 0), indices, last).amin(-1, keepdim=True)
    return index, target - (sums - masses).gather(1, index.long())


def _below_top(logits: Tensor) -> Tensor:
    """In float32. Greedy steps never need that copy."""
    return logits - logits.amax(-1, keepdim=True).float()


def _indices(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], dtype=torch.float32, device=x.device)


def _ones(flags: Tensor) -> Tensor:
    return torch.where(flags, 1.0, 0.0)


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)
