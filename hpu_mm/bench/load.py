"""The requests of a benchmark. No two share a picture or the start of their text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_mm.planning.traffic.workload import IntRange
from hpu_mm.qa import synthetic
from hpu_mm.qa.synthetic import Chat
from hpu_mm.traces.trace_file import Arrival


class Job(NamedTuple):
    arrival: float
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
    """Without a `rate` of requests a second, all arrive at once."""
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
    """For a model that we cannot read: a word stands for a token, and images have any `side`."""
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
