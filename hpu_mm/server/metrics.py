"""Prometheus metrics under vLLM's names, with ours beside them, and the log line of throughput."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import prometheus_client
from prometheus_client.core import Metric as Family

from hpu_mm.engine.async_engine import AsyncEngine
from hpu_mm.engine.metrics import BUCKET_HITS, PADDING, Counter, Gauge, Metric, cache_usage, metrics_of
from hpu_mm.server.admission import Admission

if TYPE_CHECKING:
    from hpu_mm.engine.core import SequenceState

logger = logging.getLogger(__name__)

Peers = Callable[[list[Family]], Awaitable[list[list[Family]]]]  # takes one replica's, and gives those of all

_LABELS = ["model_name", "engine"]
_SECONDS = [float(f"{scale}e{power}") for power in range(-3, 3) for scale in (1, 2, 3, 5, 7.5)]
_COUNTS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token",
    "inter_token_latency_seconds": "Between two tokens of an answer",
    "request_time_per_output_token_seconds": "The mean of that, over an answer",
    "e2e_request_latency_seconds": "From arrival to the end",
    "request_queue_time_seconds": "From arrival to the first step",
    "request_inference_time_seconds": "From the first step to the end",
    "request_prefill_time_seconds": "From the first step to the first token",
    "request_decode_time_seconds": "From the first token to the end",
    "request_prompt_tokens": "Length of a prompt",
    "request_generation_tokens": "Length of an answer",
    "request_max_num_generation_tokens": "Length of a request's longest answer",
    "request_params_n": "Answers that a request asked for",
    "request_params_max_tokens": "Tokens that it allowed each",
    "request_num_preemptions": "Times that an answer was preempted",
    "iteration_tokens_total": "Tokens that a step computed or generated",
}
_ENDINGS = ("stop", "length", "abort", "error")
_LOG_SECONDS = 10


class Metrics:
    def __init__(self, engine: AsyncEngine, model: str, admission: Admission, replica: int | None) -> None:
        """Among replicas, every series has the label `engine`."""
        self.open_requests = 0
        self.peers: Peers | None = None
        self._admission = admission
        self._engine = engine
        self._model = model
        self._replica = replica or 0
        self._labels = [model, str(self._replica)]
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._histograms = {
            name: prometheus_client.Histogram(
                f"vllm:{name}",
                meaning,
                _LABELS,
                registry=registry,
                buckets=_SECONDS if name.endswith("_seconds") else _COUNTS,
            ).labels(*self._labels)
            for name, meaning in _HISTOGRAMS.items()
        }
        endings = prometheus_client.Counter(
            "vllm:request_success", "Answers that ended", [*_LABELS, "finished_reason"], registry=registry
        )
        self._endings = {reason: endings.labels(*self._labels, reason) for reason in _ENDINGS}
        self._rejections = prometheus_client.Counter(
            "vllm:admission_rejections", "Requests that got a 429", _LABELS, registry=registry
        ).labels(*self._labels)
        self._of_replica = {} if replica is None else {"engine": str(replica)}
        by_route = ["handler", "method", *self._of_replica]
        self._requests = prometheus_client.Counter(
            "http_requests",
            "Requests, by the class of their status",
            [*by_route, "status"],
            registry=registry,
        )
        self._statuses = prometheus_client.Counter(
            "hpu_mm:http_responses", "Requests, by their exact status", [*_LABELS, "code"], registry=registry
        )
        self._durations = prometheus_client.Histogram(
            "http_request_duration_seconds",
            "Until a reply's end",
            by_route,
            registry=registry,
            buckets=_SECONDS,
        )
        self._last_token: dict[int, float] = {}
        self._computed_tokens = 0
        registry.register(self)  # type: ignore[arg-type]
        engine.on_step = self._observe

    def families(self) -> list[Family]:
        return list(self._registry.collect())

    async def page(self) -> bytes:
        merged: dict[str, Family] = {}
        for own in await self.peers(self.families()) if self.peers else [self.families()]:
            for family in own:
                if (first := merged.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        return prometheus_client.generate_latest(SimpleNamespace(collect=merged.values))

    def count_request(self, handler: str, method: str, status: int, seconds: float) -> None:
        route = {"handler": handler, "method": method, **self._of_replica}
        self._requests.labels(status=f"{status // 100}xx", **route).inc()
        self._statuses.labels(*self._labels, str(status)).inc()
        self._durations.labels(**route).observe(seconds)
        self._rejections.inc(status == 429)

    def collect(self) -> Iterator[Family]:
        always = Family(*PADDING, "gauge"), Family(*BUCKET_HITS, "counter")  # empty where nothing is padded
        families = {family.name: family for family in always}
        for metric in self._of_engine():
            kind, suffix = ("counter", "_total") if isinstance(metric, Counter) else ("gauge", "")
            family = families.setdefault(metric.name, Family(metric.name, metric.meaning, kind))
            family.add_sample(metric.name + suffix, metric.labels, metric.value)
        return iter(families.values())

    async def log_throughput(self) -> None:
        before: dict[str, Any] = {}
        while True:
            await asyncio.sleep(_LOG_SECONDS)
            now = self._engine.stats()
            if now.get("steps", 0) > before.get("steps", 0):
                rates = [
                    (now[key] - before.get(key, 0)) / _LOG_SECONDS
                    for key in ("prefill_tokens", "generated_tokens")
                ]
                logger.info(
                    "Prefill %.1f tokens/s, decode %.1f tokens/s, %d running, %d waiting, KV cache %.0f%%",
                    *(*rates, now["running"], now["waiting"], 100 * cache_usage(now, "kv")),
                )
            before = now

    def _of_engine(self) -> list[Metric]:
        if not (stats := self._engine.stats()):
            return []
        limits = self._engine.frontend.limits
        tokens = stats["kv_blocks_total"] * limits.block_size
        cache = {
            "block_size": limits.block_size,
            "num_gpu_blocks": stats["kv_blocks_total"],
            "kv_cache_size_tokens": tokens,
            "kv_cache_max_concurrency": round(tokens / limits.max_model_len, 2),
            "enable_prefix_caching": self._engine.frontend.config.enable_prefix_caching,
        }
        labels = dict(zip(_LABELS, self._labels, strict=True))
        by_reason = labels | {"reason": "capacity"}
        return [
            *metrics_of(stats, self._model, self._replica),
            Gauge(
                "hpu_mm:queue_bytes", labels, self._admission.memory.used, "Host memory that requests hold"
            ),
            Gauge(
                "vllm:num_requests_waiting_by_reason", by_reason, stats["waiting"], "Sequences in the queue"
            ),
            Gauge(
                "vllm:cache_config_info", labels | {k: str(v) for k, v in cache.items()}, 1, "The KV cache"
            ),
        ]

    def _observe(self, states: list["SequenceState"]) -> None:
        now = time.time()
        stats = self._engine.stats()
        computed = stats["prefill_tokens"] + stats["generated_tokens"]
        if computed > self._computed_tokens:
            self._histograms["iteration_tokens_total"].observe(computed - self._computed_tokens)
            self._computed_tokens = computed
        ended = {}
        for state in states:
            if state.sequence.request.is_probe:
                continue
            output = state.completion.output
            previous = self._last_token.pop(id(output), None)
            if output.finish_reason not in ("abort", "error"):
                name = "inter_token_latency_seconds" if previous else "time_to_first_token_seconds"
                self._histograms[name].observe(now - (previous or state.result.metrics.arrival_time))
            if not output.finish_reason:
                self._last_token[id(output)] = now
                continue
            self._endings[output.finish_reason].inc()
            self._observe_all(_of_answer(state, now))
            if state.result.metrics.finished_time:
                ended[state.result.request_id] = state
        for sequence, _, result in ended.values():
            self._observe_all(
                {
                    "request_max_num_generation_tokens": max(
                        len(output.token_ids) for output in result.outputs
                    ),
                    "request_params_n": len(result.outputs),
                    "request_params_max_tokens": sequence.max_length - len(result.prompt_token_ids),
                }
            )

    def _observe_all(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)


def _of_answer(state: "SequenceState", now: float) -> dict[str, float]:
    times = state.result.metrics
    if not (times.first_scheduled_time and times.first_token_time):
        return {}
    tokens = len(state.completion.output.token_ids)
    decoding = now - times.first_token_time
    return {
        "e2e_request_latency_seconds": now - times.arrival_time,
        "request_queue_time_seconds": times.first_scheduled_time - times.arrival_time,
        "request_inference_time_seconds": now - times.first_scheduled_time,
        "request_prefill_time_seconds": times.first_token_time - times.first_scheduled_time,
        "request_decode_time_seconds": decoding,
        "request_prompt_tokens": len(state.result.prompt_token_ids),
        "request_generation_tokens": tokens,
        "request_num_preemptions": state.sequence.num_preemptions,
        **({"request_time_per_output_token_seconds": decoding / (tokens - 1)} if tokens > 1 else {}),
    }
