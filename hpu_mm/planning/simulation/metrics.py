"""Computes the throughput and latency metrics that `bench` measures and `plan` predicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def throughput(seconds: float, lengths: Sequence[int]) -> dict[str, Any]:
    """Returns the totals and rates of a run, given each request's number of output tokens.

    `seconds` is the time from the first arrival to the last token.
    """
    rates = {"tokens_per_second": sum(lengths) / seconds, "requests_per_second": len(lengths) / seconds}
    return {"requests": len(lengths), "output_tokens": sum(lengths), "seconds": seconds, **rates}


def serving_metrics(arrivals: Any, first_tokens: Any, ends: Any, lengths: Sequence[int]) -> dict[str, Any]:
    """Returns throughput, time to first token (TTFT) and time per output token (TPOT).

    Each argument has one entry for each request: its arrival, first-token and end times in seconds, and its
    number of output tokens. A request's TPOT is the mean over its tokens after the first.
    """
    later_tokens = np.array(lengths) - 1
    per_token = np.subtract(ends, first_tokens) / later_tokens.clip(1)
    return throughput(float(max(ends) - min(arrivals)), lengths) | {
        "first_token_ms": _percentiles(np.subtract(first_tokens, arrivals)),
        "per_token_ms": _percentiles(per_token[later_tokens > 0]),
    }


def _percentiles(seconds: Any) -> dict[str, float] | None:
    """Returns the median and the 99th percentile in milliseconds, or None if there are no values."""
    points = {"median": 50, "p99": 99}
    return (
        {name: 1000 * float(np.percentile(seconds, p)) for name, p in points.items()}
        if len(seconds)
        else None
    )
