"""This module samples tokens from logits with static shapes, taking each row's settings as tensor data.

Nothing here sorts the vocabulary or runs a cumulative sum over all of it, because both are slow on a card.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.kernels import Kernels
from hpu_mm.bucketing.buckets import MAX_SMALL_K, Method

# In the token counts, this fraction marks a token of the prompt. The integer part counts output tokens.
IN_PROMPT = 0.5
_BANNED = -1e30  # A token that a logit bias or `min_tokens` bans gets this logit.
# A masked token gets this lower logit, so that the mask wins if it allows only banned tokens.
NOT_ALLOWED = 2 * _BANNED
_SCAN_CHUNK = 256  # The two-level cumulative sum splits the vocabulary into chunks of this many tokens.


class Settings(NamedTuple):
    """`Settings` holds each row's sampling options and penalty state, each as float32 [batch, 1].

    The runner copies the fields by position from the leading fields of `SamplingRow`.
    """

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


def apply_penalties(
    logits: Tensor, settings: Settings, token_counts: Tensor, draft_ids: Tensor | None = None
) -> Tensor:
    """Returns the logits after the repetition, frequency and presence penalties.

    Each row's latest token is first added in place to `token_counts`, which is [slots, vocabulary]. With
    speculative decoding, `draft_ids` is [batch, 2 * drafts]. Its first half has drafts that were accepted,
    which are added too. Its second half has the drafts before the row's position, which count for that row
    alone. Rows that share a slot must add the same tokens.
    """
    slots = settings.slot[:, 0].long()
    counts = token_counts.index_select(0, slots) + _ones(_indices(logits) == settings.new_token_id)
    if draft_ids is None:
        token_counts.index_copy_(0, slots, counts)
    else:
        accepted_ids, unverified_ids = draft_ids.chunk(2, 1)
        counts = _counted(counts, accepted_ids)
        token_counts.index_copy_(0, slots, counts)
        counts = _counted(counts, unverified_ids)
    penalty = torch.where(counts > 0, settings.repetition_penalty, 1.0)
    logits = torch.where(logits > 0, logits / penalty, logits * penalty)
    counts = counts.floor()
    return logits - (settings.frequency_penalty * counts + settings.presence_penalty * counts.clamp(max=1))


def apply_bias(logits: Tensor, token_ids: Tensor, shifts: Tensor) -> Tensor:
    """Returns the logits with `shifts` added at `token_ids`, both of which are [batch, entries].

    A padding entry names the token id just past the vocabulary, and so has no effect.
    """
    padded = functional.pad(logits, (0, 1))
    shifted = (padded.gather(1, token_ids) + shifts).clamp(min=_BANNED)
    return padded.scatter(1, token_ids, shifted)[:, :-1]


def sample(logits: Tensor, settings: Settings, method: int, kernels: Kernels) -> Tensor:
    """Samples one token per row with temperature, min-p, top-k and top-p, as float32 [batch, 1].

    `method` is a `Method` that includes every row's own. The vocabulary is never reordered, and a row's own
    settings decide how its cut-off is found, so the row gets the same token whichever method its batch uses.
    """
    greedy = kernels.argmax(logits).float()
    if method == Method.GREEDY:
        return greedy
    weights = (_below_top(logits) / settings.temperature.clamp(min=1e-5)).exp()
    weights = torch.where(weights >= settings.min_p, weights, 0.0)  # The likeliest token has weight 1.
    top_k, top_p = settings.top_k, settings.top_p
    if method in (Method.SMALL_K, Method.TOP_P_AND_SMALL_K, Method.TOP_K):
        is_small = (top_k > 0) & (top_k <= MAX_SMALL_K)
        weights = torch.where(_is_in_small_top(weights, top_k, top_p) | ~is_small, weights, 0.0)
        # The searches below leave these rows as they are.
        top_k = torch.where(is_small, 0.0, top_k)
        top_p = torch.where(is_small, 1.0, top_p)
    if method == Method.TOP_K:
        is_kept = _is_top(weights, weights.new_zeros(1, 1) + 1, top_k, kernels)
        weights = torch.where(is_kept | (top_k == 0), weights, 0.0)
    if method in (Method.TOP_P, Method.TOP_P_AND_SMALL_K, Method.TOP_K):
        nucleus = torch.where(top_p < 1, top_p * _total(weights), 0.0)
        is_kept = _is_top(weights, weights, nucleus, kernels)
        weights = torch.where(is_kept | (top_p >= 1), weights, 0.0)
    sampled = _inverse_cdf(weights, settings.uniform * _total(weights))
    return torch.where(settings.temperature > 0, sampled, greedy)


def with_logprobs(tokens: Tensor, logits: Tensor, top: int, named_ids: Tensor | None = None) -> Tensor:
    """Returns a table with each row's token, that token's logprob and rank, and the top logprobs.

    The last columns hold the ids of the `top` likeliest tokens, and then their logprobs. An entry of
    `named_ids`, which is [batch, top], replaces the token in its place unless it is negative.
    """
    scores = _below_top(logits).log_softmax(-1)
    logprob = scores.gather(1, tokens.long())
    columns = [tokens, logprob, 1 + _total(_ones(scores > logprob))]
    if top:
        token_ids = scores.topk(top).indices.float()
        if named_ids is not None:
            token_ids = torch.where(named_ids < 0, token_ids, named_ids)
        columns += [token_ids, scores.gather(1, token_ids.long())]
    return torch.cat(columns, 1)


def _counted(counts: Tensor, token_ids: Tensor) -> Tensor:
    """Returns `counts` with one added for each of a row's `token_ids`, in which a negative id is padding.

    Every entry writes its token's whole new count, so the order of the writes does not matter. Padding writes
    that of token 0.
    """
    targets = token_ids.clamp(min=0)
    added = _ones(targets[:, :, None] == token_ids[:, None, :]).sum(-1)
    return counts.scatter(1, targets.long(), counts.gather(1, targets.long()) + added)


def _is_in_small_top(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Marks the tokens that pass both top-k and top-p, in the rows whose `top_k` is at most `MAX_SMALL_K`.

    The nucleus lies within the top k, so one `topk` of fixed size gives both cut-offs exactly. Only its
    values are used, because it may return any of the tokens that tie.
    """
    top = weights.topk(min(MAX_SMALL_K, weights.shape[1])).values
    ranks = _indices(top)
    sums = torch.where(ranks < top_k, top, 0.0).cumsum(-1)
    nucleus_size = 1 + _total(_ones(sums < top_p * sums[:, -1:]))
    is_kept = (ranks < top_k) & ((ranks < nucleus_size) | (top_p >= 1))
    threshold = torch.where(is_kept, top, 1.0).amin(-1, keepdim=True)
    num_tied = _total(_ones(is_kept & (top == threshold)))
    return _is_within(weights, threshold, weights.new_zeros(1, 1) + 1, num_tied)


def _is_top(weights: Tensor, masses: Tensor, target: Tensor, kernels: Kernels) -> Tensor:
    """Marks the tokens with the highest `weights`, until the sum of their `masses` reaches `target`.

    This is top-k if every mass is 1, and top-p if the masses are the weights.
    """
    threshold = kernels.top_threshold(weights, masses, target)
    missing = target - _total(torch.where(weights > threshold, masses, 0.0))
    return _is_within(weights, threshold, masses, missing)


def _is_within(weights: Tensor, threshold: Tensor, masses: Tensor, tied_mass: Tensor) -> Tensor:
    """Marks the tokens that weigh more than `threshold`, and those at it until they reach `tied_mass`.

    Ties go to the lower token id, as in a stable sort.
    """
    is_tied = weights == threshold
    last_tied = _inverse_cdf(torch.where(is_tied, masses, 0.0), tied_mass)
    return (weights > threshold) | (is_tied & (_indices(weights) <= last_tied))


def _inverse_cdf(masses: Tensor, target: Tensor) -> Tensor:
    """Returns the index at which each row's cumulative sum of `masses` reaches `target`.

    To avoid one long scan, this scans the sums of chunks of the vocabulary, and then within one chunk.
    """
    chunks = functional.pad(masses, (0, -masses.shape[1] % _SCAN_CHUNK)).unflatten(1, (-1, _SCAN_CHUNK))
    chunk, rest = _scan(chunks.sum(-1), target)
    offset, _ = _scan(chunks.gather(1, chunk.long()[:, :, None].expand(-1, 1, _SCAN_CHUNK))[:, 0], rest)
    return chunk * _SCAN_CHUNK + offset


def _scan(masses: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the index where each row's cumulative sum reaches `target`, and the rest of the target.

    The rest is `target` minus the masses before that index. If rounding keeps the sum below the target, the
    index is the last one with a positive mass.
    """
    indices = _indices(masses)
    sums = masses.cumsum(-1)
    last = torch.where(masses > 0, indices, 0.0).amax(-1, keepdim=True)
    index = torch.where((sums >= target) & (masses > 0), indices, last).amin(-1, keepdim=True)
    return index, target - (sums - masses).gather(1, index.long())


def _below_top(logits: Tensor) -> Tensor:
    """Returns the logits minus each row's maximum, in float32. Plain greedy steps never make this copy."""
    return logits - logits.amax(-1, keepdim=True).float()


def _indices(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], dtype=torch.float32, device=x.device)


def _ones(flags: Tensor) -> Tensor:
    return torch.where(flags, 1.0, 0.0)


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)
