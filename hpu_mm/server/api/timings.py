"""Writes a reply's `metrics`, which are one answer's timings under vLLM's names and definitions."""

from hpu_mm.outputs import RequestMetrics
from hpu_mm.server.http.replies import Json


def timings(times: RequestMetrics, num_tokens: int, first_content_time: float | None) -> Json:
    """Returns the timings of a finished answer. A timing that the answer does not have is None.

    The times to a first token count from the request's first step, so they leave out the queue.
    """
    scheduled, first, last = times.first_scheduled_time, times.first_token_time, times.finished_time
    if not (scheduled and first and last):
        return {}
    return {
        "queue_time_ms": 1000 * (scheduled - times.arrival_time),
        "time_to_first_token_ms": 1000 * (first - scheduled),
        "time_to_first_content_token_ms": first_content_time and 1000 * (first_content_time - scheduled),
        "generation_time_ms": 1000 * (last - first),
        "mean_itl_ms": 1000 * (last - first) / (num_tokens - 1) if num_tokens > 1 else None,
        "tokens_per_second": num_tokens / (last - scheduled) if last > scheduled else None,
    }
