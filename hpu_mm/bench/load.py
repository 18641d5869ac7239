"""This module builds a benchmark's requests.

Their pictures and words are random, so that requests do not hit the prefix cache or the encoder cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_mm.planning.traffic.workload import IntRange
from hpu_mm.qa import synthetic
from hpu_mm.qa.synthetic import Chat
from hpu_mm.traces.trace_file import Arrival


class Job(NamedTuple):
    """A job is one request of a benchmark: when it arrives, its chat, and how many tokens it generates."""

    arrival: float  # This is in seconds from the start of the benchmark.
    chat: Chat
    output_tokens: int


def synthetic_load(
    count: int,
    images: IntRange,
    side: IntRange,
    words: IntRange,
    output_tokens: IntRange,
    rate: float | None,
    seed: int,
) -> list[Job]:
    """Returns `count` jobs whose image counts, image sides, words and output tokens lie in the given ranges.

    The jobs arrive as a Poisson process at `rate` requests a second, or all at once if there is no rate.
    """
    rng = np.random.default_rng(seed)

    def draw(span: IntRange) -> int:
        return int(rng.integers(span[0], span[1] + 1))

    gaps = [0.0, *(rng.exponential(1 / rate, count - 1) if rate else [0.0] * (count - 1))]
    return [
        Job(
            float(arrival),
            _chat(rng, images[0] + index % (images[1] - images[0] + 1), side, draw(words)),
            draw(output_tokens),
        )
        for index, arrival in enumerate(np.cumsum(gaps))
    ]


def recorded_load(trace: Sequence[Arrival], side: IntRange, seed: int) -> list[Job]:
    """Returns jobs that approximate a trace, for a model whose tokenizer and config are not available.

    A word stands for a token, and each image has random sides in the range `side`.
    """
    rng = np.random.default_rng(seed)
    return [
        Job(
            row.arrival_s - trace[0].arrival_s,
            _chat(rng, len(row.image_tokens), side, max(row.text_tokens, 1)),
            max(row.output_tokens, 1),
        )
        for row in trace
    ]


def _chat(rng: np.random.Generator, images: int, side: IntRange, words: int) -> Chat:
    sizes = rng.integers(side[0], side[1] + 1, (images, 2)).tolist()
    return synthetic.user(*(synthetic.image_part(rng, size) for size in sizes), synthetic.words(rng, words))
