"""This module runs the gated delta rule on the CPU token by token, and updates each state where it lies.

A key head's states stay in the processor's cache for a whole row. The chunked form would instead take twice
the arithmetic, and pass dozens of temporaries through memory.

A verify step works on a copy of one key head's state at a time, and records its inputs. The same kernel then
repeats the accepted tokens on the state itself, which so gets exactly the bits that plain decode steps give.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpu_mm.backends.cpu.kernels import CompiledKernels
from hpu_mm.backends.cpu.loops import fast_exp
from hpu_mm.backends.cpu.simd import at, compiled, load, scratch, store
from hpu_mm.backends.delta_rule import (
    MIN_LOG_DECAY,
    UNIT_EPS,
    CommitInputs,
    DecodeInputs,
    DeltaRule,
    PrefillInputs,
    StateCache,
    VerifyCache,
    VerifyInputs,
)
from hpu_mm.backends.isolation import LIMIT
from hpu_mm.step import NULL_BLOCK

_F = np.float32


class _Rows(NamedTuple):
    """`_Rows` tells the kernel which tokens each row has, and which states it reads and stores."""

    sources: Tensor
    is_repeat: Tensor
    first_tokens: Tensor
    # Each write stores in a block the state after a token. The first writes give each row's own block and its
    # last token, and the others are snapshots. A verify step has the rows' last tokens, but no blocks.
    write_blocks: Tensor
    write_tokens: Tensor


class ExactDeltaRule(DeltaRule):
    """This `DeltaRule` serves steps without padding, with one Numba kernel for every kind of step."""

    _kernels: CompiledKernels

    def factor_shapes(self, query_len: int) -> list[tuple[int, ...]]:
        """Returns the shapes of a row's two gates, from which and the inputs `commit` repeats the tokens."""
        return [(query_len, self.spec.num_value_heads)] * 2

    def commit(self, inputs: CommitInputs, cache: VerifyCache) -> None:
        sources, blocks, firsts, lasts = inputs
        x, log_decays, strengths = _recorded(cache)
        rows = _Rows(sources, torch.zeros_like(sources), firsts, blocks, lasts)
        self._advance(x, log_decays, strengths, rows, cache.states)

    def _decode(
        self, x: Tensor, log_decays: Tensor, strengths: Tensor, inputs: DecodeInputs, cache: StateCache
    ) -> Tensor:
        tokens = torch.arange(len(x))
        rows = _Rows(inputs.sources, inputs.is_repeat, tokens, inputs.blocks, tokens)
        return self._advance(x, log_decays, strengths, rows, cache)

    def _verify(
        self, x: Tensor, log_decays: Tensor, strengths: Tensor, inputs: VerifyInputs, cache: VerifyCache
    ) -> Tensor:
        for record, given in zip(_recorded(cache), (x, log_decays, strengths), strict=True):
            record[: len(x)].copy_(given)
        sources, firsts, lasts, _ = inputs
        rows = _Rows(sources, torch.zeros_like(sources), firsts, sources[:0], lasts)
        return self._advance(x, log_decays, strengths, rows, cache.states)

    def _prefill(
        self, x: Tensor, log_decays: Tensor, strengths: Tensor, inputs: PrefillInputs, cache: StateCache
    ) -> Tensor:
        sources, blocks = inputs.sources, inputs.write_blocks
        tokens = inputs.write_inputs.view(len(blocks), -1)[:, -1].contiguous()
        firsts = inputs.row_starts[tokens[: len(sources)]]
        rows = _Rows(sources, torch.zeros_like(sources), firsts, blocks, tokens)
        return self._advance(x, log_decays, strengths, rows, cache)

    def _advance(
        self, x: Tensor, log_decays: Tensor, strengths: Tensor, rows: _Rows, cache: StateCache
    ) -> Tensor:
        """Launches the kernel `advance`, and returns the tokens' outputs."""
        spec = self.spec
        out = self._kernels.empty((len(x), spec.num_value_heads, spec.value_dim))
        tensors = x, x.stride(0), log_decays.contiguous(), strengths.contiguous(), self._taps, *cache, out
        counts = len(rows.sources), len(rows.write_blocks)
        sizes = spec.num_kv_heads, spec.head_dim, spec.num_value_heads, spec.value_dim, spec.conv_size
        self._kernels.launch(advance, counts[0] * spec.num_kv_heads, 1, *tensors, *rows, *counts, *sizes)
        return out


def _recorded(cache: VerifyCache) -> list[Tensor]:
    """Returns views of a verify step's inputs, log decays and strengths, with a row for each packed token."""
    return [record.flatten(0, 1) for record in (cache.inputs, *cache.factors)]


def advance(
    first: int,
    end: int,
    x: Any,
    stride: int,
    log_decays: Any,
    strengths: Any,
    taps: Any,
    matrices: Any,
    history: Any,
    out: Any,
    sources: Any,
    is_repeat: Any,
    first_tokens: Any,
    write_blocks: Any,
    write_tokens: Any,
    rows: int,
    writes: int,
    key_heads: int,
    key_dim: int,
    value_heads: int,
    value_dim: int,
    conv_size: int,
) -> None:
    """Takes each item, which is one key head of one row, through the row's tokens; see `_Rows`."""
    sharing = value_heads // key_heads
    keys_width, values_width = key_heads * key_dim, sharing * value_dim
    channels = 2 * keys_width + value_heads * value_dim
    matrix_size = key_dim * value_dim
    query, key, values = scratch(key_dim), scratch(key_dim), scratch(values_width)
    update, result = scratch(value_dim), scratch(value_dim)
    # A step that stores no state works on this copy.
    spare = scratch(0 if writes else sharing * matrix_size), scratch(0 if writes else conv_size * channels)
    for item in range(first, end):
        row, head = divmod(item, key_heads)
        # The head's query, key and values are three runs of channels, each with a start and a width.
        runs = (
            (head * key_dim, key_dim),
            (keys_width + head * key_dim, key_dim),
            (2 * keys_width + head * values_width, values_width),
        )
        of_head = at(matrices, head * sharing * matrix_size)
        cache = of_head, value_heads * matrix_size, history, conv_size * channels
        layout = sharing * matrix_size, conv_size, channels, runs
        source = sources[row]
        if source == NULL_BLOCK and not writes:  # This row only pads a replayed verify step.
            continue
        state = _state_in(write_blocks[row], cache) if writes else spare
        if not writes or source == NULL_BLOCK or source != write_blocks[row]:
            _copy_state(_state_in(source, cache), state, source == NULL_BLOCK, layout)
        own, latest = state
        is_new = not is_repeat[row]
        for token in range(first_tokens[row], write_tokens[row] + 1):
            for run, target in ((runs[0], query), (runs[1], key), (runs[2], values)):
                _convolve(at(x, token * stride), is_new, latest, taps, conv_size, channels, run, target)
            _normalize(query, key_dim, _F(key_dim**-0.5))
            _normalize(key, key_dim, _F(1))
            for index in range(sharing):
                gate = token * value_heads + head * sharing + index
                decay, strength = _F(1), _F(0)
                if is_new:
                    decay = _F(0) if log_decays[gate] < MIN_LOG_DECAY else np.exp(log_decays[gate])
                    strength = strengths[gate]
                matrix = at(own, index * matrix_size)
                _recall(matrix, key, key_dim, value_dim, update)
                for j in range(value_dim):
                    update[j] = strength * (values[index * value_dim + j] - decay * update[j])
                _write_and_recall(matrix, decay, key, update, query, key_dim, value_dim, result)
                for j in range(value_dim):
                    store(out, gate * value_dim + j, result[j])
            for write in range(rows, writes):
                if write_tokens[write] == token:
                    _copy_state(state, _state_in(write_blocks[write], cache), False, layout)


@compiled()
def _state_in(block: int, cache: Any) -> Any:
    """Returns the addresses of one key head's matrices in a block, and of the block's history."""
    matrices, matrices_size, history, history_size = cache
    return at(matrices, block * matrices_size), at(history, block * history_size)


@compiled()
def _copy_state(source: Any, target: Any, is_zero: bool, layout: Any) -> None:
    """Copies one key head's part of a state, or writes zeros in its place."""
    count, conv_size, channels, runs = layout
    _copy(source[0], target[0], count, is_zero)
    for tap in range(conv_size):
        for start, width in runs:
            offset = tap * channels + start
            _copy(at(source[1], offset), at(target[1], offset), width, is_zero)


@compiled()
def _copy(source: Any, target: Any, count: int, is_zero: bool) -> None:
    for i in range(count):
        target[i] = _F(0) if is_zero else source[i]


@compiled()
def _convolve(
    x: Any, is_new: bool, history: Any, taps: Any, conv_size: int, channels: int, run: Any, out: Any
) -> None:
    """Shifts a new token into the history of a run of channels, and writes the SiLU of their convolution."""
    start, width = run
    for i in range(width):
        out[i] = 0
    for tap in range(conv_size):
        inputs, weights = at(history, tap * channels + start), at(taps, tap * channels + start)
        if is_new and tap + 1 < conv_size:
            for i in range(width):
                inputs[i] = inputs[channels + i]
        elif is_new:
            for i in range(width):  # A huge input must fail its request, and the norms would hide it.
                value = load(x, start + i)
                inputs[i] = value if abs(value) < LIMIT else _F(np.nan)
        for i in range(width):
            out[i] += weights[i] * inputs[i]
    for i in range(width):
        out[i] /= _F(1) + fast_exp(-out[i])


@compiled()
def _normalize(x: Any, width: int, length: Any) -> None:
    squares = _F(UNIT_EPS)
    for i in range(width):
        squares += x[i] * x[i]
    scale = length / np.sqrt(squares)
    for i in range(width):
        x[i] *= scale


@compiled()
def _recall(matrix: Any, key: Any, key_dim: int, value_dim: int, out: Any) -> None:
    """Writes `key @ matrix` to `out`."""
    for j in range(value_dim):
        out[j] = 0
    for i in range(key_dim):
        row, factor = at(matrix, i * value_dim), key[i]
        for j in range(value_dim):
            out[j] += factor * row[j]


@compiled()
def _write_and_recall(
    matrix: Any, decay: Any, key: Any, update: Any, query: Any, key_dim: int, value_dim: int, out: Any
) -> None:
    """Decays the matrix and adds outer(key, update). The same pass writes `query @ matrix` to `out`."""
    for j in range(value_dim):
        out[j] = 0
    for i in range(key_dim):
        row, written, read = at(matrix, i * value_dim), key[i], query[i]
        for j in range(value_dim):
            value = decay * row[j] + written * update[j]
            row[j] = value
            out[j] += read * value
