"""This module sums up what speculative decoding did during a benchmark, from vLLM's counters."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from hpu_mm.engine.metrics import ACCEPTED_TOKENS, DRAFT_TOKENS, GENERATED_TOKENS


def totals(samples: Iterable[Any]) -> dict[str, float]:
    """Adds up Prometheus samples by the name of their metric, which merges the series of several engines."""
    sums: defaultdict[str, float] = defaultdict(float)
    for sample in samples:
        sums[sample.name.removesuffix("_total")] += sample.value
    return dict(sums)


def speculation_figures(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, Any]:
    """Returns the tokens a step and the counts of drafts between two readings of an engine's `totals`.

    A step gives a sequence one token more than it accepts drafts, so the counters also count the steps in
    which the engine did not draft. The result is empty if either reading lacks the counters of speculation.
    """
    names = GENERATED_TOKENS, DRAFT_TOKENS, ACCEPTED_TOKENS
    if not all(name in before and name in after for name in names):
        return {}
    generated, drafted, accepted = (after[name] - before[name] for name in names)
    if not generated > accepted >= 0:  # A server that has restarted counts from 0 again.
        return {}
    return {
        "tokens_per_step": generated / (generated - accepted),
        "draft_tokens": round(drafted),
        "accepted_tokens": round(accepted),
    }
