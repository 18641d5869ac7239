"""Describes the load to plan for, as a list of requests with a rate, and draws samples of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_mm.bucketing.bounds import StepBounds
from hpu_mm.planning.traffic.requests import SimulatedRequest, prompt_length, simulated_request
from hpu_mm.traces.trace_file import Arrival
from hpu_mm.utils.numbers import cdiv

IntRange = tuple[int, int]  # A range holds its minimum and its maximum, both included.

_STRETCH_ROWS = 250  # A sampled stretch has about this many rows, enough to keep a trace's bursts.
MIN_ENDLESS_ROWS = 1000  # Endless traffic has at least this many rows.


class ImageSizes(NamedTuple):
    """Image sizes are the ranges of the widths and heights of synthetic traffic's images, in pixels."""

    width: IntRange
    height: IntRange
    assumed: str | None = None  # If the user gave no size, this names the kind of image that was assumed.


class Traffic:
    """Traffic is a list of requests with an arrival rate. Without a rate, it is an offline batch."""

    def __init__(
        self,
        rows: Sequence[Arrival],
        rate: float | None = None,
        is_endless: bool = False,
        images: ImageSizes | None = None,
    ) -> None:
        """Wraps trace rows that are sorted by arrival.

        `rate`, in requests a second, replaces the rate of the rows. Rows that all arrive together then get
        Poisson arrivals. `is_endless` means that the rows are a sample of a load that goes on forever.
        """
        span = rows[-1].arrival_s - rows[0].arrival_s
        if rate and not span:
            times = _poisson_times(np.random.default_rng(0), len(rows))
            rows = [row._replace(arrival_s=time) for row, time in zip(rows, times, strict=True)]
            span = times[-1]
        self.rows = rows
        self.is_endless = is_endless
        self.images = images
        # The rate is in requests a second, and is None for an offline batch.
        self.rate = (rate or (len(rows) - 1) / span) if span else None

    @classmethod
    def sustained(cls, rows: Sequence[Arrival], rate: float) -> "Traffic":
        """Returns endless traffic at `rate`, and repeats a short trace so that a queue can build up."""
        period = (rows[-1].arrival_s - rows[0].arrival_s) * len(rows) / max(len(rows) - 1, 1)
        if len(rows) < MIN_ENDLESS_ROWS:
            turns = range(cdiv(MIN_ENDLESS_ROWS, len(rows)))
            rows = [row._replace(arrival_s=row.arrival_s + turn * period) for turn in turns for row in rows]
        return cls(rows, rate, is_endless=True)

    def per_replica(self, replicas: int) -> "Traffic":
        """Returns the traffic that one of `replicas` replicas gets: the same rows at a lower rate.

        An offline batch has no rate, and is not divided.
        """
        return Traffic(self.rows, self.rate and self.rate / replicas, self.is_endless, self.images)

    def notices(self, bounds: StepBounds) -> list[str]:
        """Returns a warning if any requests exceed `max_model_len`, and otherwise an empty list."""
        limit = bounds.limits.max_model_len
        count = sum(prompt_length(row, bounds) + row.output_tokens > limit for row in self.rows)
        notice = (
            f"{100 * count / len(self.rows):.3g}% of the requests pass {limit:,} tokens. The simulation "
            "truncates those requests, but a server refuses them. Raise --max-model-len."
        )
        return [notice] if count else []

    def timed_rows(self) -> list[Arrival]:
        """Returns all rows, with their arrival times shifted to start at 0 and rescaled to `rate`."""
        first = self.rows[0].arrival_s
        stretch = (len(self.rows) - 1) / self.rate / (self.rows[-1].arrival_s - first) if self.rate else 0
        return [row._replace(arrival_s=(row.arrival_s - first) * stretch) for row in self.rows]

    def sample(
        self, bounds: StepBounds, max_rows: int, offset: float = 0.0, scale: float = 1.0
    ) -> list[SimulatedRequest]:
        """Returns at most `max_rows` requests, with their arrivals rescaled to one request a second.

        A longer trace is sampled in evenly spaced stretches of consecutive rows, which keeps its bursts.
        `offset`, from 0 to 1, shifts the stretches to other rows. `scale` multiplies text and output lengths.
        """
        rows = self.rows
        indices: Sequence[int] = range(len(rows))
        if len(rows) > max_rows:
            stretches = max(1, max_rows // _STRETCH_ROWS)
            length = max_rows // stretches
            stride = len(rows) // stretches
            starts = (number * stride + int(offset * (stride - length)) for number in range(stretches))
            indices = [index for start in starts for index in range(start, start + length)]
        gaps = [rows[index].arrival_s - rows[index - 1].arrival_s for index in indices[1:]]
        times = np.cumsum([0.0, *gaps])
        times *= (len(times) - 1) / times[-1] if times[-1] else 0
        return [
            simulated_request(rows[i], bounds, scale)._replace(arrival=float(x))
            for i, x in zip(indices, times, strict=True)
        ]


def _poisson_times(rng: np.random.Generator, count: int) -> list[float]:
    return np.cumsum([0.0, *rng.exponential(1, count - 1)]).tolist()
