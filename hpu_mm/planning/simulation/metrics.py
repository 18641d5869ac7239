"""Throughput and latency, as `bench` measures them and `plan` predicts them."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def throughput(seconds: float, lengths: Sequence[int]) -> dict[str, Any]:
    """From the first arrival to the last token."""
    rates = {"tokens_per_second": sum(lengths) / seconds, "requests_per_second": len(lengths) / seconds}
    return {"requests": len(lengths), "output_tokens": sum(lengths), "seconds": seconds, **rates}


def serving_metrics(arrivals: Any, firsts: Any, ends: Any, lengths: Sequence[int]) -> dict[str, Any]:
    """The times are each request's, in seconds. Its time per token is the mean after the first."""
    later_tokens = np.array(lengths) - 1
    per_token = np.subtract(ends, firsts) / later_tokens.clip(1)
    return throughput(float(max(ends) - min(arrivals)), lengths) | {
        "first_token_ms": _percentiles(np.subtract(firsts, arrivals)),
        "per_token_ms": _percentiles(per_token[later_tokens > 0]),
    }


def _percentiles(seconds: Any) -> dict[str, float] | None:
    points = {"median": 50, "p99": 99}
    return (
        {name: 1000 * float(np.percentile(seconds, p)) for name, p in points.items()}
        if len(seconds)
        else None
    )
