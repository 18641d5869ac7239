"""Sends an OpenTelemetry span for each request, with the attributes that vLLM's spans have."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from hpu_mm import env
from hpu_mm.errors import ConfigError
from hpu_mm.server.http.call import Call


class Tracer:
    """The tracer exports spans to an OTLP collector, as children of the caller's `traceparent`."""

    def __init__(self, endpoint: str, model: str) -> None:
        """Sets up the export of spans to `endpoint`, over HTTP if it has /v1/traces and over gRPC otherwise.

        OTEL_EXPORTER_OTLP_TRACES_PROTOCOL or OTEL_EXPORTER_OTLP_PROTOCOL overrides that choice.
        """
        is_http = (env.otlp_protocol() or ("http" if "/v1/traces" in endpoint else "grpc")).startswith("http")
        try:
            exporters = import_module(
                f"opentelemetry.exporter.otlp.proto.{'http' if is_http else 'grpc'}.trace_exporter"
            )
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError:
            raise ConfigError("otlp_traces_endpoint needs an extra; install hpu-mm with '.[otel]'") from None
        name = {} if env.otel_service_name() else {"service.name": "hpu-mm"}
        # The provider flushes its remaining spans when the process exits.
        self._provider = TracerProvider(resource=Resource.create(name))
        exporter = exporters.OTLPSpanExporter(endpoint.replace("grpc://", "http://"))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("hpu_mm")
        self._model = model

    @contextmanager
    def span(self, call: Call, handler: str, headers: Mapping[str, str]) -> Iterator[None]:
        from opentelemetry import propagate, trace

        parent = propagate.extract(headers)
        with self._tracer.start_span(f"{call.method} {handler}", parent, trace.SpanKind.SERVER) as span:
            try:
                yield
            finally:
                span.set_attributes(dict(self._attributes(call, handler)))
                if call.status >= 500:
                    span.set_status(trace.StatusCode.ERROR, call.refusal)

    def _attributes(self, call: Call, handler: str) -> Iterator[tuple[str, Any]]:
        yield "http.request.method", call.method
        yield "http.route", handler
        yield "http.response.status_code", call.status
        yield "gen_ai.request.id", call.id
        if not (results := [result for stream in call.streams for result in stream.results]):
            return
        answers = (output for result in results for output in result.outputs)
        yield "gen_ai.response.model", self._model
        yield "gen_ai.usage.prompt_tokens", sum(len(result.prompt_token_ids) for result in results)
        yield "gen_ai.usage.completion_tokens", sum(len(answer.token_ids) for answer in answers)
        times = results[0].metrics
        finished_time = max(result.metrics.finished_time or 0 for result in results)
        for name, start, end in (
            ("time_in_queue", times.arrival_time, times.first_scheduled_time),
            ("time_to_first_token", times.arrival_time, times.first_token_time),
            ("time_in_model_prefill", times.first_scheduled_time, times.first_token_time),
            ("time_in_model_decode", times.first_token_time, finished_time),
            ("e2e", times.arrival_time, finished_time),
        ):
            if start and end:
                yield f"gen_ai.latency.{name}", end - start
