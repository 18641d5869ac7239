"""This module finds when each token is spoken, by dynamic time warping over cross-attention weights."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hpu_mm.errors import ModelError
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.media import SAMPLE_RATE, Audio
from hpu_mm.models.whisper.tokens import TIMESTAMP_SECONDS
from hpu_mm.utils.numbers import cdiv
from hpu_mm.utils.validation import brief

# By default at most this many heads are chosen, as each adds 6 kB to every token's download.
_MAX_DEFAULT_HEADS = 32
_SAMPLES_PER_POSITION = round(SAMPLE_RATE * TIMESTAMP_SECONDS)


class Alignment(NamedTuple):
    """An alignment names the cross-attention heads that track the audio, and times tokens by them."""

    heads: list[tuple[int, int]]  # Each pair is a decoder layer and a head in that layer.
    filter_width: int  # The median filter spans this many encoder positions.

    @classmethod
    def read(cls, checkpoint: Checkpoint, config: Any) -> "Alignment":
        """Reads the checkpoint's alignment heads.

        If the checkpoint names no usable heads, they come from the decoder's upper half, as in OpenAI's code.
        """
        every_head = list(product(range(config.decoder_layers), range(config.decoder_attention_heads)))
        upper = [pair for pair in every_head if pair[0] >= config.decoder_layers // 2]
        named = checkpoint.read_json("generation_config.json").get("alignment_heads") or []
        if not isinstance(named, list) or not all(isinstance(pair, list) for pair in named):
            raise ModelError(
                f"{checkpoint.name} has the alignment_heads {brief(named)}; "
                "give pairs of a layer and a head in generation_config.json, or remove alignment_heads"
            )
        # A pruned or distilled decoder may keep its teacher's list, with layers that it no longer has.
        fits = named and all(tuple(pair) in every_head for pair in named)
        heads = list(map(tuple, named)) if fits else upper[:: cdiv(len(upper), _MAX_DEFAULT_HEADS)]
        return cls(heads, config.median_filter_width)

    def token_edges(self, cross_attention: Sequence[NDArray[np.float32]], window: Audio) -> list[float]:
        """Returns the start time of each generated token and the end of the last, in seconds into the audio.

        `cross_attention` holds the weights with which each token was predicted. As in transformers, the first
        token's weights are left out, because they belong to the prompt's last position. So the first token
        starts at 0. The last token, usually <|endoftext|>, ends where it starts.
        """
        positions = max(1, cdiv(len(window.samples), _SAMPLES_PER_POSITION // 2) // 2)
        if len(cross_attention) < 2:
            return [0.0] * (len(cross_attention) + 1)
        total = np.zeros((len(cross_attention) - 1, positions))
        for head in range(len(self.heads)):
            weights = np.stack([token[head, :positions] for token in cross_attention[1:]])
            scores = (weights - weights.mean(0)) / weights.std(0).clip(min=np.finfo(np.float32).tiny)
            total += _median_filter(scores, self.filter_width)
        starts = [position * TIMESTAMP_SECONDS for position in _row_starts(total)]
        return [0.0, *starts, starts[-1]]


def _median_filter(scores: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    margin = width // 2
    if scores.shape[1] <= margin:
        return scores
    padded = np.pad(scores, ((0, 0), (margin, margin)), "reflect")
    return np.sort(sliding_window_view(padded, 2 * margin + 1, 1))[..., margin]


def _row_starts(scores: NDArray[np.float64]) -> list[int]:
    """Runs dynamic time warping, and returns the column at which the best path enters each row.

    The best path has the highest sum of scores from the first cell to the last, with steps right, down or
    diagonal. Within a row, the best sum is a running maximum over the possible entry columns, so the only
    Python loop is over the rows.
    """
    columns = np.arange(scores.shape[1])
    best = np.cumsum(scores[0])  # This is the highest sum of a path that ends in each cell of the latest row.
    choices = []
    for row in scores[1:]:
        diagonal = np.append(-np.inf, best[:-1])
        sums = np.cumsum(row)
        entering = np.maximum(best, diagonal) - (sums - row)
        leading = np.maximum.accumulate(entering)
        entries = np.maximum.accumulate(np.where(entering >= leading, columns, 0))
        choices.append((entries, diagonal > best))
        best = leading + sums
    starts = []
    column = int(columns[-1])
    for entries, is_diagonal in reversed(choices):
        starts.append(int(entries[column]))
        column = starts[-1] - int(is_diagonal[starts[-1]])
    return [0, *reversed(starts)]
