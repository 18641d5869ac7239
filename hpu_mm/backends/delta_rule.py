"""This module computes the gated delta rule, the linear attention of a gated DeltaNet, in fixed shapes.

Each value head keeps a [key dim, value dim] matrix S in place of a KV cache. A token with the query q, the
unit key k, the value v, the log decay g and the write strength b does this:

    S = exp(g) S;  n = b (v - k S);  S = S + outer(k, n);  output = q S

A short causal convolution comes first, so a sequence's state also holds its latest inputs. Decode applies the
rule as it stands. Prefill solves for the updates n of a whole chunk of tokens by matmuls, and steps only from
chunk to chunk. The host gives each prompt chunks of its own, so no product mixes two requests.

A verify step solves each row's drafts as one short chunk, but cannot store a state, because the number of
accepted drafts is not known yet. It records the chunk's keys, decays and updates instead. After sampling,
`DeltaRule.commit` advances the state over the accepted tokens with one more matmul.
"""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hpu_mm.backends.isolation import fail_rows, is_bounded
from hpu_mm.backends.kernels import MASKED, Kernels
from hpu_mm.backends.static_attention import MAX_PART_BYTES
from hpu_mm.spec import DeltaNetSpec
from hpu_mm.step import NULL_BLOCK
from hpu_mm.utils.numbers import cdiv

CHUNK_SIZE = 64
UNIT_EPS = 1e-6  # The L2 norm of queries and keys adds this under its root.
# A stronger decay than this counts as zero. Its products would be subnormal, which a CPU computes slowly.
MIN_LOG_DECAY = -40.0


class StateCache(NamedTuple):
    """A `StateCache` holds one layer's recurrent states, with one block for each sequence or snapshot.

    The two tensors are separate allocations, and a layer writes each only once and never through a view.
    Gaudi's compiler can drop a write to a view, and may copy the whole tensor for a second write.
    """

    matrices: Tensor  # [blocks, value heads, key dim, value dim]
    # The convolution's latest inputs are [blocks, conv size, channels]. The next token does not need the
    # oldest of them, but a repeated token does.
    history: Tensor


class VerifyCache(NamedTuple):
    """A `VerifyCache` holds one layer's states, and a record of the latest verify step for `commit`."""

    states: StateCache
    inputs: Tensor  # The convolution's inputs are [rows, query len, channels], in the activations' dtype.
    factors: tuple[Tensor, ...]  # Each of these tensors has one of `DeltaRule.factor_shapes` for every row.


class DecodeInputs(NamedTuple):
    """`DecodeInputs` holds the fields of each decode row's `RowState`. A padding row has zeros."""

    sources: Tensor
    blocks: Tensor
    is_repeat: Tensor


class VerifyInputs(NamedTuple):
    """`VerifyInputs` locates each row of a verify step among the packed tokens. Padding is all zeros."""

    sources: Tensor
    first_tokens: Tensor
    last_tokens: Tensor
    token_places: Tensor  # For each token, this is its index if every row had the full query length.


class CommitInputs(NamedTuple):
    """`CommitInputs` gives the packed tokens that each row of a verify step keeps. Padding is all zeros."""

    sources: Tensor
    blocks: Tensor
    first_tokens: Tensor
    last_tokens: Tensor  # The row's block gets the state after this token.


class PrefillInputs(NamedTuple):
    """`PrefillInputs` says how a step's packed tokens fall into chunks, and which states the step stores.

    Padding is all zeros. An input is an index into the packed tokens, followed by each row's history.
    """

    sources: Tensor  # Each row starts from this block, or from zeros if it is the null block.
    row_starts: Tensor  # For each token, this is the index of its row's first token.
    token_places: Tensor  # For each token, this is its index among the tokens of all chunks.
    chunk_rows: Tensor
    chunk_is_first: Tensor  # A row's first chunk takes the row's state, and not that of the chunk before.
    chunk_inputs: Tensor  # Each chunk lists the convolution's inputs before its tokens, and then its tokens.
    # Each write stores in a block the state after one token, which lies at an offset in a chunk. The rows'
    # own blocks come first, and then the snapshots.
    write_blocks: Tensor
    write_chunks: Tensor
    write_offsets: Tensor
    write_inputs: Tensor  # Each write lists the inputs that become the block's history.


class _Chunks(NamedTuple):
    """`_Chunks` holds all that is needed to compute the state after any token of some chunks."""

    keys: Tensor  # [chunks, key heads, tokens, key dim]
    log_decays: Tensor  # These [chunks, value heads, tokens] are summed from each chunk's start.
    updates: Tensor  # [chunks, value heads, tokens, value dim]


class DeltaRule:
    """`DeltaRule` computes one layer's convolution and gated delta rule, and keeps their states in a cache.

    Rows and chunks are taken in parts whose temporaries fit on the chip, as in decode attention.
    """

    def __init__(
        self, spec: DeltaNetSpec, kernels: Kernels, place: Callable[[Tensor], Tensor], taps: Tensor
    ) -> None:
        """`spec` describes this rank's shard, and `taps` is its [conv size, channels] convolution weight.

        `place` copies a constant to the device, in the states' dtype.
        """
        self.spec = spec
        self._kernels = kernels
        self._taps = place(taps)
        self._dtype = dtype = self._taps.dtype
        self._unit_gain = place(torch.full((spec.head_dim,), spec.head_dim**-0.5))
        self._identity = place(torch.eye(CHUNK_SIZE))
        self._corners = place(_corner_masks())
        row_bytes = spec.num_value_heads * spec.value_dim * dtype.itemsize
        self._states_per_part = max(1, MAX_PART_BYTES // (spec.head_dim * row_bytes))
        self._chunks_per_part = max(1, MAX_PART_BYTES // (CHUNK_SIZE * row_bytes))

    def __call__(
        self,
        x: Tensor,
        log_decays: Tensor,
        strengths: Tensor,
        inputs: DecodeInputs | VerifyInputs | PrefillInputs,
        cache: StateCache | VerifyCache,
    ) -> Tensor:
        """Returns the tokens' outputs as [tokens, value heads, value dim], and advances the rows' states.

        A verify step takes a `VerifyCache`, and leaves the states as they are until `commit`.

        `x` is [tokens, channels], and holds the queries, keys and values before the convolution. The rule's g
        and b are `log_decays` and `strengths`, each as [tokens, value heads] in the states' dtype.
        """
        if isinstance(inputs, VerifyInputs):
            assert isinstance(cache, VerifyCache)
            return self._verify(x, log_decays, strengths, inputs, cache)
        assert isinstance(cache, StateCache)
        if isinstance(inputs, DecodeInputs):
            return self._decode(x, log_decays, strengths, inputs, cache)
        return self._prefill(x, log_decays, strengths, inputs, cache)

    def factor_shapes(self, query_len: int) -> list[tuple[int, ...]]:
        """Returns the shapes of what a verify step records for a row: the fields of one of `_Chunks`."""
        spec = self.spec
        gates = spec.num_value_heads, query_len
        return [(spec.num_kv_heads, query_len, spec.head_dim), gates, (*gates, spec.value_dim)]

    def commit(self, inputs: CommitInputs, cache: VerifyCache) -> None:
        """Advances each row's state and convolution history over the tokens that it keeps from `cache`."""
        matrices, history = cache.states
        rows = len(inputs.sources)
        offsets = inputs.last_tokens - inputs.first_tokens
        states = [
            self._state_after(
                matrices.index_select(0, inputs.sources[part]),
                _Chunks(*[factor[part] for factor in cache.factors]),
                offsets[part],
            )
            for part in _parts(rows, self._states_per_part)
        ]
        windows = torch.cat((history.index_select(0, inputs.sources), cache.inputs[:rows].to(self._dtype)), 1)
        oldest = torch.arange(rows, device=offsets.device) * windows.shape[1] + offsets + 1
        latest = oldest[:, None] + torch.arange(self.spec.conv_size, device=offsets.device)
        matrices.index_copy_(0, inputs.blocks, _concat(states))
        history.index_copy_(0, inputs.blocks, _take(windows.flatten(0, 1), latest))

    def _decode(
        self, x: Tensor, log_decays: Tensor, strengths: Tensor, inputs: DecodeInputs, cache: StateCache
    ) -> Tensor:
        # A repeated token is in the state already, so it reads the state with g = 0 and b = 0.
        is_repeat = inputs.is_repeat[:, None] > 0
        history = cache.history.index_select(0, inputs.sources)
        shifted = torch.cat((history[:, 1:], x[:, None].to(self._dtype)), 1)
        history = torch.where(is_repeat[:, None], history, shifted)
        decays = torch.where(is_repeat, 0.0, log_decays).exp()[..., None, None]
        strengths = torch.where(is_repeat, 0.0, strengths)[..., None, None]
        query, key, value = self._convolve(history)
        query, key = self._by_value_head(query), self._by_value_head(key)

        # One product reads the old state for both the query and the key, so the new state is only written.
        readers = torch.cat((query, key), 2) * decays
        overlaps = (query * key).sum(-1, keepdim=True)
        outputs, states = [], []
        for part in _parts(len(x), self._states_per_part):
            state = cache.matrices.index_select(0, inputs.sources[part])
            recalled, predicted = (readers[part] @ state).chunk(2, 2)
            update = strengths[part] * (value[part] - predicted)
            outputs.append(torch.addcmul(recalled, overlaps[part], update))
            states.append(torch.addcmul(decays[part] * state, key[part].mT, update))
        cache.matrices.index_copy_(0, inputs.blocks, _concat(states))
        cache.history.index_copy_(0, inputs.blocks, history)
        return _concat(outputs).squeeze(2).to(x.dtype)

    def _verify(
        self, x: Tensor, log_decays: Tensor, strengths: Tensor, inputs: VerifyInputs, cache: VerifyCache
    ) -> Tensor:
        # A row with fewer drafts repeats its last token to fill its chunk, and nothing reads those results.
        offsets = torch.arange(cache.inputs.shape[1], device=x.device)
        tokens = torch.minimum(inputs.first_tokens[:, None] + offsets, inputs.last_tokens[:, None])
        is_sound, sound_x, gates = _sound_inputs(x, log_decays, strengths)
        is_failed = torch.where(_take(is_sound, tokens), 0.0, 1.0).cumsum(1) > 0
        gates = _take(gates, tokens).permute(2, 0, 3, 1)
        summed = gates[0].cumsum(-1)

        history = cache.states.history.index_select(0, inputs.sources)
        windows = torch.cat((history[:, 1:], _take(sound_x, tokens).to(self._dtype)), 1)
        query, key, value = self._convolve(windows)
        scores, readers, _, values = self._solve(query, key, value, summed, gates[1])
        products = [
            readers[part] @ cache.states.matrices.index_select(0, inputs.sources[part])
            for part in _parts(len(tokens), self._states_per_part)
        ]
        recalled, predicted = _concat(products).chunk(2, 2)
        updates = values - predicted

        # The record has the true inputs, so a row that keeps a bad token gets a history that fails it again.
        rows = torch.arange(len(tokens), device=x.device)
        cache.inputs.index_copy_(0, rows, _take(x, tokens))
        for record, factor in zip(cache.factors, _Chunks(key, summed, updates), strict=True):
            record.index_copy_(0, rows, factor)
        output = (recalled + scores @ updates).to(x.dtype).transpose(1, 2).flatten(0, 1)
        return fail_rows(output, is_failed.flatten()).index_select(0, inputs.token_places)

    def _prefill(
        self, x: Tensor, log_decays: Tensor, strengths: Tensor, inputs: PrefillInputs, cache: StateCache
    ) -> Tensor:
        is_sound, x, gates = _sound_inputs(x, log_decays, strengths)
        is_failed = _follows_in_row(~is_sound, inputs.row_starts)

        has_source = inputs.sources[:, None, None] != NULL_BLOCK
        initial = torch.where(has_source[:, None], cache.matrices.index_select(0, inputs.sources), 0.0)
        history = torch.where(has_source, cache.history.index_select(0, inputs.sources), 0.0)
        x = torch.cat((x, history.flatten(0, 1).to(x.dtype)))

        # A row's last chunk ends in arbitrary tokens. They need no mask, because nothing reads their results.
        windows = inputs.chunk_inputs.view(len(inputs.chunk_rows), -1)
        gates = _take(gates, windows[:, -CHUNK_SIZE:]).permute(2, 0, 3, 1)
        state = initial[0]
        outputs, starts, chunks = [], [], []
        for part in _parts(len(windows), self._chunks_per_part):
            query, key, value = self._convolve(_take(x, windows[part]))
            summed = gates[0, part].cumsum(-1)
            scores, readers, writers, values = self._solve(query, key, value, summed, gates[1, part])
            decays = _decay(summed[..., -1:, None])
            recalls, updates = [], []
            for index, chunk in enumerate(range(part.start, part.stop)):
                if chunk and len(initial) > 1:
                    loaded = initial.index_select(0, inputs.chunk_rows[chunk : chunk + 1])[0]
                    state = torch.where(inputs.chunk_is_first[chunk] > 0, loaded, state)
                starts.append(state)
                recalled, predicted = (readers[index] @ state).chunk(2, 1)
                recalls.append(recalled)
                updates.append(values[index] - predicted)
                if chunk + 1 < len(windows):
                    state = torch.baddbmm(decays[index] * state, writers[index].mT, updates[-1])
            chunks.append(_Chunks(key, summed, torch.stack(updates)))
            output = torch.stack(recalls) + scores @ chunks[-1].updates
            outputs.append(output.to(x.dtype).transpose(1, 2).flatten(0, 1))

        whole = _Chunks(*[_concat(list(tensors)) for tensors in zip(*chunks, strict=True)])
        states = self._states_after(torch.stack(starts), whole, inputs.write_chunks, inputs.write_offsets)
        cache.matrices.index_copy_(0, inputs.write_blocks, states)
        # An infinite history fails whichever row continues from a state that a failed token has reached.
        latest = inputs.write_inputs.view(len(states), -1)
        history = torch.where(_take(is_failed, latest[:, -1:])[..., None], inf, _take(x, latest))
        cache.history.index_copy_(0, inputs.write_blocks, history.to(self._dtype))
        return fail_rows(_concat(outputs).index_select(0, inputs.token_places), is_failed)

    def _convolve(self, windows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the scaled unit queries, the unit keys and the values, as [windows, heads, tokens, dim].

        `windows` is [windows, conv size - 1 + tokens, channels]. The convolution is spelled out as
        multiply-adds, because `conv1d` stalls a Gaudi's pipeline.
        """
        spec = self.spec
        tokens = windows.shape[1] - spec.conv_size + 1
        windows = windows.to(self._dtype)
        x = windows[:, :tokens] * self._taps[0]
        for tap in range(1, spec.conv_size):
            x = torch.addcmul(x, windows[:, tap : tap + tokens], self._taps[tap])
        x = functional.silu(x)
        width = 2 * spec.num_kv_heads * spec.head_dim
        # The L2 norm is a scaled RMSNorm. Gaudi's compiler gets it wrong if it is spelled out.
        unit = self._kernels.rms_norm(
            x[..., :width].unflatten(2, (-1, spec.head_dim)), self._unit_gain, UNIT_EPS / spec.head_dim
        )
        query, key = unit.to(self._dtype).transpose(1, 2).chunk(2, 1)
        value = x[..., width:].unflatten(2, (-1, spec.value_dim)).transpose(1, 2)
        return query * spec.head_dim**-0.5, key, value

    def _solve(
        self, query: Tensor, key: Tensor, value: Tensor, log_decays: Tensor, strengths: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the four factors of some chunks that do not depend on the state S before each chunk.

        With `recalled` and `predicted` as the halves of `readers @ S`, a chunk's updates are `values -
        predicted`. Its outputs are `recalled + scores @ updates`, and it adds `writers.mT @ updates` to the
        decayed state.
        """
        index = torch.arange(key.shape[2], device=key.device)
        between = _decay(log_decays[..., :, None] - log_decays[..., None, :], index <= index[:, None])
        since_start = _decay(log_decays)[..., None]
        until_end = _decay(log_decays[..., -1:] - log_decays)[..., None]
        scores, overlaps = self._by_value_head(torch.cat((query, key), 2) @ key.mT).chunk(2, 2)
        query, key = self._by_value_head(query), self._by_value_head(key)
        # The decays factor out of the triangular system that links a chunk's updates, so they follow it.
        solver = self._invert(strengths[..., None] * overlaps) * strengths[..., None, :]
        readers = torch.cat((since_start * query, since_start * (solver @ key)), 2)
        return between * scores, readers, until_end * key, (between * solver) @ value

    def _invert(self, lower: Tensor) -> Tensor:
        """Returns the inverse of the identity plus the strictly lower triangle of each matrix in `lower`.

        A Gaudi has no triangular solver. This block inversion doubles the inverted diagonal blocks in each
        round. Unlike a power series, it has no large terms that must cancel when keys are nearly equal.
        """
        size = lower.shape[-1]
        corners = self._corners[: (size - 1).bit_length(), :size, :size]
        inverse = self._identity[:size, :size] - lower * corners[0]
        for level in range(1, len(corners)):
            inverse = inverse - inverse @ (lower * corners[level]) @ inverse
        return inverse

    def _states_after(self, starts: Tensor, chunks: _Chunks, chunk_ids: Tensor, offsets: Tensor) -> Tensor:
        """Returns the state after the token at each offset of each listed chunk, from their `starts`."""
        states = []
        for part in _parts(len(chunk_ids), self._states_per_part):
            start, *listed = [x.index_select(0, chunk_ids[part]) for x in (starts, *chunks)]
            states.append(self._state_after(start, _Chunks(*listed), offsets[part]))
        return _concat(states)

    def _state_after(self, starts: Tensor, chunks: _Chunks, offsets: Tensor) -> Tensor:
        """Returns for each chunk the state after the token at its offset, from the state at its start."""
        keys, summed, updates = chunks
        index = torch.arange(summed.shape[-1], device=starts.device)
        offsets = offsets[:, None, None]
        last = torch.where(index == offsets, summed, 0.0).sum(-1, keepdim=True)
        writers = _decay(last - summed, index <= offsets)[..., None] * self._by_value_head(keys)
        return torch.addcmul(writers.mT @ updates, _decay(last)[..., None], starts)

    def _by_value_head(self, x: Tensor) -> Tensor:
        """Repeats each key head of a [batch, key heads, rows, columns] tensor for its value heads."""
        sharing = self.spec.num_value_heads // self.spec.num_kv_heads
        return x[:, :, None].expand(-1, -1, sharing, -1, -1).flatten(1, 2)


def _sound_inputs(x: Tensor, log_decays: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Tells which tokens have no NaN or huge value, and returns `x` and both gates with zeros for the others.

    A chunk's masks would spread a NaN to the states of earlier tokens, which a snapshot or a rollback keeps.
    So a bad token computes with zeros, and the caller fails its row from that token on.
    """
    gates = torch.stack((log_decays, strengths), 1)
    is_sound = is_bounded(x) & is_bounded(gates)
    gates = torch.where(is_sound[:, None, None], gates.clamp(min=MIN_LOG_DECAY), 0.0)
    return is_sound, torch.where(is_sound[:, None], x, 0.0), gates


def _corner_masks() -> Tensor:
    """Returns for s = 1, 2, 4 and so on the mask of the lower left s x s corner of each diagonal 2s block."""
    blocks = torch.arange(CHUNK_SIZE) // 2 ** torch.arange(CHUNK_SIZE.bit_length() - 1)[:, None]
    rows, columns = blocks[:, :, None], blocks[:, None]
    return (rows == columns + 1) & (rows % 2 == 1)


def _decay(log_decays: Tensor, is_visible: Tensor | None = None) -> Tensor:
    """Returns exp(`log_decays`), or zero where it is hidden. The mask comes first, so nothing overflows."""
    is_kept = log_decays > MIN_LOG_DECAY
    return torch.where(is_kept if is_visible is None else is_kept & is_visible, log_decays, MASKED).exp()


def _follows_in_row(is_marked: Tensor, row_starts: Tensor) -> Tensor:
    """Tells for each packed token whether it, or an earlier token of its row, is marked."""
    marks = torch.where(is_marked, 1.0, 0.0)
    counts = marks.cumsum(0)
    return counts > (counts - marks).index_select(0, row_starts)


def _take(x: Tensor, indices: Tensor) -> Tensor:
    """Returns `x[indices]` by `index_select`, which is the gather that a Gaudi runs well."""
    return x.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _parts(count: int, most: int) -> list[slice]:
    """Splits `count` items into the fewest slices of at most `most`, as evenly as it can."""
    size = cdiv(count, cdiv(count, most))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _concat(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
