"""Exports Prometheus metrics under vLLM's names, with ours beside them, and logs the throughput."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from types import SimpleNamespace
from typing import Any

import prometheus_client
from prometheus_client.core import Metric as Family
from prometheus_fastapi_instrumentator import metrics as http_metrics

from hpu_mm.engine.client import EngineClient
from hpu_mm.engine.completion import Completion
from hpu_mm.engine.metrics import BUCKET_HITS, PADDING, Counter, Gauge, Metric, cache_usage, metrics_of
from hpu_mm.engine.parallel.member import Member
from hpu_mm.server.api.models import ServedModels
from hpu_mm.server.http.budget import HostBudget

logger = logging.getLogger(__name__)

_LABELS = ["model_name", "engine"]
_SECONDS = [float(f"{scale}e{power}") for power in range(-3, 3) for scale in (1, 2, 3, 5, 7.5)]
_COUNTS = [scale * 10**power for power in range(6) for scale in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "Time from a request's arrival to an answer's first token",
    "inter_token_latency_seconds": "Time between two tokens of an answer",
    "request_time_per_output_token_seconds": "Mean time between the tokens of an answer",
    "e2e_request_latency_seconds": "Time from a request's arrival to an answer's end",
    "request_queue_time_seconds": "Time from a request's arrival to its first step",
    "request_inference_time_seconds": "Time from a request's first step to an answer's end",
    "request_prefill_time_seconds": "Time from a request's first step to its first token",
    "request_decode_time_seconds": "Time from a request's first token to an answer's end",
    "request_prompt_tokens": "Tokens in a prompt",
    "request_generation_tokens": "Tokens in an answer",
    "request_max_num_generation_tokens": "Tokens in a request's longest answer",
    "request_params_n": "Answers that a request asked for",
    "request_params_max_tokens": "Tokens that a request allowed each answer",
    "request_num_preemptions": "Times that an answer was preempted",
    "iteration_tokens_total": "Tokens that a step prefilled or generated",
}
_LOG_SECONDS = 10
_DRAFT_COUNTS = ("spec_draft_tokens", "spec_accepted_tokens")


class Metrics:
    """This collector observes the engines' steps and the server's requests, and renders `/metrics`."""

    def __init__(
        self, engine: EngineClient, models: ServedModels, budget: HostBudget, replica: int | None
    ) -> None:
        self.open_requests = 0
        # Behind Ray Serve, this function takes our metric families and returns those of every replica.
        self.peers: Callable[[list[Family]], Awaitable[list[list[Family]]]] | None = None
        self._budget = budget
        self._engine = engine
        self._models = models
        self._first_number = replica or 0
        # These are each engine's labels. What the server counts for all its engines has the first one's.
        self._labels = [[models.name, str(self._first_number + x.number)] for x in engine.engines]
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._histograms = {}
        for name, meaning in _HISTOGRAMS.items():
            edges = _SECONDS if name.endswith("_seconds") else _COUNTS
            histogram = prometheus_client.Histogram(
                f"vllm:{name}", meaning, _LABELS, registry=registry, buckets=edges
            )
            self._histograms[name] = [histogram.labels(*labels) for labels in self._labels]

        def counter(name: str, meaning: str, *more_labels: str) -> prometheus_client.Counter:
            return prometheus_client.Counter(name, meaning, [*_LABELS, *more_labels], registry=registry)

        endings = counter("vllm:request_success", "Answers that ended", "finished_reason")
        self._endings = {
            reason: [endings.labels(*labels, reason) for labels in self._labels]
            for reason in ("stop", "length", "abort", "error")
        }
        rejections = counter("vllm:admission_rejections", "Requests that got a 429")
        self._rejections = rejections.labels(*self._labels[0])
        self._statuses = counter("hpu_mm:http_responses", "Requests, by their exact status", "code")
        http: Any = {
            "registry": registry,
            "custom_labels": {} if replica is None else {"engine": str(replica)},
        }
        self._http = (
            http_metrics.requests(**http),
            http_metrics.latency(should_include_status=False, buckets=_SECONDS, **http),
        )
        self._computed_tokens = [0] * len(engine.engines)
        registry.register(self)  # type: ignore[arg-type]
        engine.on_step = self._observe_step

    def families(self) -> list[Family]:
        return list(self._registry.collect())

    async def page(self) -> bytes:
        """Returns the text of `/metrics`, with the series of every replica if there are several."""
        merged: dict[str, Family] = {}
        for families in await self.peers(self.families()) if self.peers else [self.families()]:
            for family in families:
                if (first := merged.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        return prometheus_client.generate_latest(SimpleNamespace(collect=merged.values))

    def count_request(self, info: http_metrics.Info, status: int) -> None:
        for observe in filter(None, self._http):
            observe(info)
        self._statuses.labels(*self._labels[0], str(status)).inc()
        self._rejections.inc(status == 429)

    def collect(self) -> Iterator[Family]:
        """Yields the engines' counters and gauges. The registry calls this at each scrape."""
        # These two metric families are always exported, although they have no series if steps are not padded.
        always = Family(*PADDING, "gauge"), Family(*BUCKET_HITS, "counter")
        families = {family.name: family for family in always}
        for metric in self._engine_metrics():
            kind, suffix = ("counter", "_total") if isinstance(metric, Counter) else ("gauge", "")
            family = families.setdefault(metric.name, Family(metric.name, metric.meaning, kind))
            family.add_sample(metric.name + suffix, metric.labels, metric.value)
        return iter(families.values())

    async def log_throughput(self) -> None:
        """Logs the token rates and the queue every ten seconds, if any engine has run a step in that time."""
        before: dict[str, Any] = {}
        while True:
            await asyncio.sleep(_LOG_SECONDS)
            now = self._engine.stats
            if now.get("steps", 0) > before.get("steps", 0):
                counts = (now[key] - before.get(key, 0) for key in ("prefill_tokens", "generated_tokens"))
                logger.info(
                    "Prefill %.1f tokens/s, decode %.1f tokens/s, %d running, %d waiting, KV cache %.0f%%",
                    *(count / _LOG_SECONDS for count in counts),
                    *(now["running"], now["waiting"], 100 * cache_usage(now, "kv", "window")),
                )
                drafted, accepted = (now.get(key, 0) - before.get(key, 0) for key in _DRAFT_COUNTS)
                if drafted:
                    logger.info("Speculative decoding accepted %d of %d draft tokens", accepted, drafted)
            before = now

    def _engine_metrics(self) -> Iterator[Metric]:
        for engine, values in zip(self._engine.engines, self._labels, strict=True):
            labels = dict(zip(_LABELS, values, strict=True))
            is_up = engine.is_serving and not self._engine.failure
            yield Gauge("hpu_mm:engine_up", labels, is_up, "1 while the engine is warm and takes requests")
            yield Counter("hpu_mm:engine_restarts", labels, engine.restarts, "Restarts after a death")
            if engine.report:
                yield from self._metrics_of(engine, labels)
            if not engine.number:
                used = self._budget.memory.used
                yield Gauge("hpu_mm:queue_bytes", labels, used, "Host memory that requests hold")

    def _metrics_of(self, engine: Member, labels: dict[str, str]) -> Iterator[Metric]:
        """Yields the metrics of an engine that has been warm, and may now be restarting."""
        stats = engine.stats
        yield from metrics_of(stats, self._models.name, self._first_number + engine.number)
        by_reason = labels | {"reason": "capacity"}
        yield Gauge("vllm:num_requests_waiting_by_reason", by_reason, stats["waiting"], "Queued sequences")
        if not engine.is_serving:
            return
        limits = self._engine.processor.limits
        tokens = stats["kv_blocks_total"] * limits.block_size
        cache = {
            "block_size": limits.block_size,
            "num_gpu_blocks": stats["kv_blocks_total"],
            "kv_cache_size_tokens": tokens,
            "kv_cache_max_concurrency": round(tokens / limits.max_model_len, 2),
            "enable_prefix_caching": self._engine.processor.config.enable_prefix_caching,
        }
        settings = labels | {name: str(value) for name, value in cache.items()}
        yield Gauge("vllm:cache_config_info", settings, 1, "The KV cache's settings, as labels")
        if limits.max_loras:
            running, waiting = (",".join(self._models.names_of(keys)) for keys in engine.adapters)
            lists = {"running_lora_adapters": running, "waiting_lora_adapters": waiting}
            adapters = labels | lists | {"max_lora": str(limits.max_loras)}
            # As in vLLM, the value is the time, by which a gateway picks the newest of several series.
            yield Gauge("vllm:lora_requests_info", adapters, time.time(), "The adapters in use, as labels")

    def _observe_step(self, engine: Member, answers: list[Completion]) -> None:
        """Records the latencies and lengths of the answers that an engine's step changed."""
        now, number = time.time(), engine.number
        computed = engine.count("prefill_tokens") + engine.count("generated_tokens")
        if (step_tokens := computed - self._computed_tokens[number]) > 0:
            self._histograms["iteration_tokens_total"][number].observe(step_tokens)
            self._computed_tokens[number] = computed
        observed: list[tuple[str, float]] = []
        ended = {}
        for answer in answers:
            if answer.request.is_probe:
                continue
            reason = answer.output.finish_reason
            if reason not in ("abort", "error"):
                observed += _time_new_tokens(answer, now)
            if reason:
                self._endings[reason][number].inc()
                observed += _answer_figures(answer, now)
            if answer.result.metrics.finished_time:
                ended[answer.result.request_id] = answer
        for answer in ended.values():
            observed += _request_figures(answer, self._engine.processor.limits.max_model_len)
        for name, value in observed:
            self._histograms[name][number].observe(value)


def _time_new_tokens(answer: Completion, now: float) -> list[tuple[str, float]]:
    """Returns the histogram values of the tokens that an answer has just gained, and marks them as timed.

    The tokens of one step share the step's time equally, so that accepted drafts lower the latency.
    """
    previous, answer.last_token_time = answer.last_token_time, now
    count = len(answer.output.token_ids) - answer.num_timed_tokens
    answer.num_timed_tokens += count
    if previous is None:
        return [("time_to_first_token_seconds", now - answer.result.metrics.arrival_time)]
    return [("inter_token_latency_seconds", (now - previous) / count) for _ in range(count)]


def _answer_figures(answer: Completion, now: float) -> Iterator[tuple[str, float]]:
    """Yields the histogram values of an answer that has ended, unless its request never got a token."""
    times = answer.result.metrics
    if not (times.first_scheduled_time and times.first_token_time):
        return
    tokens = len(answer.output.token_ids)
    yield "e2e_request_latency_seconds", now - times.arrival_time
    yield "request_queue_time_seconds", times.first_scheduled_time - times.arrival_time
    yield "request_inference_time_seconds", now - times.first_scheduled_time
    yield "request_prefill_time_seconds", times.first_token_time - times.first_scheduled_time
    yield "request_decode_time_seconds", now - times.first_token_time
    yield "request_prompt_tokens", len(answer.result.prompt_token_ids)
    yield "request_generation_tokens", tokens
    yield "request_num_preemptions", answer.num_preemptions
    if tokens > 1:
        yield "request_time_per_output_token_seconds", (now - times.first_token_time) / (tokens - 1)


def _request_figures(answer: Completion, max_model_len: int) -> Iterator[tuple[str, float]]:
    """Yields the histogram values of a request whose last answer has ended."""
    outputs = answer.result.outputs
    room = max_model_len - len(answer.request.token_ids)
    yield "request_max_num_generation_tokens", max(len(output.token_ids) for output in outputs)
    yield "request_params_n", len(outputs)
    yield "request_params_max_tokens", min(answer.request.params.max_tokens or room, room)
