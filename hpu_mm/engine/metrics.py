"""Converts an engine's `stats` into counters and gauges, under vLLM's names where vLLM has one."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

GENERATED_TOKENS = "vllm:generation_tokens"
DRAFT_TOKENS = "vllm:spec_decode_num_draft_tokens"
ACCEPTED_TOKENS = "vllm:spec_decode_num_accepted_tokens"
_COUNTERS = {  # Each metric has its key in the stats, and its help text.
    "vllm:prompt_tokens": ("prompt_tokens", "Tokens of admitted prompts"),
    GENERATED_TOKENS: ("generated_tokens", "Tokens generated"),
    "vllm:num_preemptions": ("preemptions", "Sequences preempted"),
    "vllm:prefix_cache_queries": ("prompt_tokens", "Tokens looked up in the prefix cache"),
    "vllm:prefix_cache_hits": ("cached_tokens", "Tokens found in the prefix cache"),
    "vllm:mm_cache_queries": ("media_items", "Media items of admitted prompts"),
    "vllm:mm_cache_hits": ("cached_items", "Media items found in the encoder cache"),
    "hpu_mm:late_compilations": ("late_compilations", "Compilations after warm-up"),
    "hpu_mm:snapshot_miss_tokens": ("snapshot_miss_tokens", "Cached tokens that lacked a snapshot"),
}
_SPECULATION_COUNTERS = {  # As in vLLM, only an engine with speculative decoding has these metrics.
    "vllm:spec_decode_num_drafts": ("spec_drafts", "Times that a step verified a sequence's drafts"),
    DRAFT_TOKENS: ("spec_draft_tokens", "Draft tokens verified"),
    ACCEPTED_TOKENS: ("spec_accepted_tokens", "Draft tokens accepted"),
}
PADDING = ("hpu_mm:padding_perc", "Share of the computed work that was padding")
BUCKET_HITS = ("hpu_mm:bucket_hits", "Steps that ran in a bucket")
_GAUGES = {
    "vllm:num_requests_running": ("running", "Sequences that hold blocks"),
    "vllm:num_requests_waiting": ("waiting", "Sequences in the queue"),
    "hpu_mm:device_memory_bytes": ("device_memory_bytes", "Bytes in use on the first rank's device"),
    "hpu_mm:device_memory_budget_bytes": (
        "device_memory_budget_bytes",
        "Bytes that the engine may use on a device",
    ),
}


@dataclass(frozen=True)
class Metric:
    """A metric is one sample of a Prometheus series, with its help text in `meaning`."""

    name: str
    labels: dict[str, str]
    value: float
    meaning: str = field(default="", repr=False)


class Counter(Metric):
    """A counter is a total that only grows."""


class Gauge(Metric):
    """A gauge is a current value that may rise and fall."""


def cache_usage(stats: Mapping[str, Any], *caches: str) -> float:
    """Returns the share of blocks in use in the fullest of these caches: "kv", "window" or "media"."""
    counts = [(stats[f"{cache}_blocks_free"], stats[f"{cache}_blocks_total"]) for cache in caches]
    return max(1 - free / total if total else 0.0 for free, total in counts)


def metrics_of(stats: Mapping[str, Any], model: str, engine: int = 0) -> list[Metric]:
    """Returns the metrics of one engine, labelled with the model's name and the engine's number."""
    common = {"model_name": model, "engine": str(engine)}
    return [type(x)(x.name, common | x.labels, x.value, x.meaning) for x in _metrics(stats)]


def _metrics(stats: Mapping[str, Any]) -> Iterator[Metric]:
    for kind, table in ((Counter, _COUNTERS), (Gauge, _GAUGES)):
        for name, (key, meaning) in table.items():
            yield kind(name, {}, stats.get(key, 0), meaning)
    if "spec_accepted_tokens_at_0" in stats:
        yield from _speculation_metrics(stats)
    yield Gauge(
        "vllm:kv_cache_usage_perc",
        {},
        cache_usage(stats, "kv", "window"),
        "Share of blocks in use in the fullest KV cache",
    )
    yield Gauge(
        "hpu_mm:encoder_cache_usage_perc", {}, cache_usage(stats, "media"), "Share of media blocks in use"
    )
    for phase, axes in stats.get("padding", {}).items():
        for axis, share in axes.items():
            yield Gauge(PADDING[0], {"phase": phase, "axis": axis}, share, PADDING[1])
    for bucket in stats.get("buckets", []):
        labels = {"phase": bucket["phase"], "shape": ",".join(map(str, bucket["shape"]))}
        yield Counter(BUCKET_HITS[0], labels, bucket["hits"], BUCKET_HITS[1])


def _speculation_metrics(stats: Mapping[str, Any]) -> Iterator[Metric]:
    for name, (key, meaning) in _SPECULATION_COUNTERS.items():
        yield Counter(name, {}, stats[key], meaning)
    for position in itertools.count():
        if (accepted := stats.get(f"spec_accepted_tokens_at_{position}")) is None:
            return
        labels = {"position": str(position)}
        yield Counter(f"{ACCEPTED_TOKENS}_per_pos", labels, accepted, "Draft tokens accepted, by position")
