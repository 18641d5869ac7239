"""These tests cover what an operator sees: logs, metrics, spans, probes and the files in deploy/."""

import json
import os
import re
import ssl
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import trustme
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from hpu_mm.cli import build_parser
from hpu_mm.outputs import RequestMetrics
from hpu_mm.server.api.timings import timings
from tests.support import chats
from tests.support.inputs import costly
from tests.support.scripted import events, in_process
from tests.support.serving import as_json, serving, wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
SHORT = {"prompt": "private words", "max_tokens": 3, "ignore_eos": True}
# The dashboards in vLLM's examples query these metrics.
OF_VLLMS_DASHBOARDS = """
    e2e_request_latency_seconds_bucket generation_tokens_total inter_token_latency_seconds_bucket
    iteration_tokens_total_count kv_cache_usage_perc num_requests_running num_requests_waiting
    prompt_tokens_total
    request_decode_time_seconds_sum request_generation_tokens_bucket request_max_num_generation_tokens_sum
    request_prefill_time_seconds_sum request_prompt_tokens_bucket request_queue_time_seconds_sum
    request_success_total request_time_per_output_token_seconds_bucket time_to_first_token_seconds_bucket
"""


class Collector(BaseHTTPRequestHandler):
    """This handler collects OTLP spans, and serves a picture or a redirect to it under another host name."""

    def do_POST(self):
        sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.spans += [span for a in sent.resource_spans for b in a.scope_spans for span in b.spans]
        self.reply(200, b"")

    def do_GET(self):
        self.reply(302 if self.path == "/away" else 200, costly.png(8, 8))

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Location", f"http://localhost:{self.server.server_port}/")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as running:
        running.spans, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("operation")


@pytest.fixture(scope="module")
def server(mllama, collector, folder):
    (folder / "plan.json").write_text('{"format": 1, "prefill": [[1, 64, 1]], "decode": [[2, 2]]}')
    (folder / "serve.yaml").write_text(
        f"max-model-len: 64\nmax_num_seqs: 2\nlog-format: json\nroot-path: /llm/\n"
        f"bucket-plan: {folder}/plan.json\n"
        f"allowed-media-domains:\n  - 127.0.0.1\notlp-traces-endpoint: {collector.url}/v1/traces\nport: 1\n"
        f"trust-remote-code: true\n"
        f"profiler-config: {{profiler: torch, torch_profiler_dir: {folder}/traces}}\n"
    )
    flags = "--config", folder / "serve.yaml", "--served-model-name", "alias", "--api-key", "spare-key"
    with serving(mllama, *flags, env=os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "50"}) as running:
        yield running


def lines_of(server):
    return [json.loads(line) for line in server.log.splitlines()]


def samples_of(server):
    return [
        s
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
        for s in family.samples
    ]


def test_every_line_is_dated_and_a_refusal_has_one(server):
    refused = server.http.post(costly.TEXT, json=SHORT | {"top_p": 7}, headers={"X-Request-Id": "trace-7"})
    served = server.http.post(costly.TEXT, json=SHORT, headers={"X-Request-Id": "a b<c>"})
    assert refused.headers["X-Request-Id"] == "trace-7"
    assert re.fullmatch("[0-9a-f]{32}", served.headers["X-Request-Id"])
    assert served.json()["id"] == f"cmpl-{served.headers['X-Request-Id']}"
    (line,) = wait_for(lambda: [x for x in lines_of(server) if x.get("request_id") == "trace-7"])
    assert (line["level"], line["status"], "top_p must be" in line["message"]) == ("WARNING", 400, True)
    assert all(datetime.strptime(x["time"], "%Y-%m-%dT%H:%M:%S.%fZ") for x in lines_of(server))
    for words in (
        "hpu-mm 0.",
        "max_model_len 64",
        "Memory: KV cache",
        "Warmed up",
        "trust_remote_code has no",
    ):
        assert words in server.log
    assert not any(words in server.log for words in ("private words", "secret", "spare-key", "\r"))


def test_names_keys_probes_and_the_root_path(server):
    for prefix in ("", "/llm"):
        for path in ("/live", "/ready", "/health", "/ping", "/metrics", "/load"):
            assert httpx.get(server.url + prefix + path, trust_env=False).status_code == 200
        assert httpx.get(f"{server.url}{prefix}/v1/models", trust_env=False).status_code == 401
        reply = server.http.post(
            prefix + costly.TEXT,
            json=SHORT | {"model": "alias"},
            headers={"Authorization": "Bearer spare-key"},
        )
        assert reply.json()["model"] == "m"
    assert [model.id for model in server.client.models.list()] == ["m", "alias"]
    assert server.client.models.retrieve("alias").id == "alias"
    assert server.http.get("/v1/models/other").status_code == 404


def test_statuses_are_counted_by_route(server):
    def counts():
        found = (s for s in samples_of(server) if s.name == "http_requests_total")
        return {(s.labels["handler"], s.labels["method"], s.labels["status"]): s.value for s in found}

    before = counts()
    server.http.post(costly.TEXT, json=SHORT)
    server.http.post(costly.TEXT, json=SHORT, headers={"Authorization": "Bearer wrong"})
    server.http.get("/made/up")
    wanted = {(costly.TEXT, "POST", "2xx"): 1, (costly.TEXT, "POST", "4xx"): 1, ("none", "GET", "4xx"): 1}
    wait_for(
        lambda: {k: n - before.get(k, 0) for k, n in counts().items() if n > before.get(k, 0)} == wanted, 10
    )
    assert (
        0 < server.metric("hpu_mm:device_memory_bytes") < server.metric("hpu_mm:device_memory_budget_bytes")
    )


def test_every_query_of_the_dashboards_finds_its_metric(server):
    server.http.post(
        costly.CHAT, json={"messages": as_json(chats.mixed_chats()[0]), "max_tokens": 3, "ignore_eos": True}
    )
    wait_for(lambda: any(s.name == "hpu_mm:padding_perc" for s in samples_of(server)))
    labels = {sample.name: {*sample.labels, "instance"} for sample in samples_of(server)}
    assert {f"vllm:{name}" for name in OF_VLLMS_DASHBOARDS.split()} <= labels.keys()
    targets = [
        x for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"] for x in panel["targets"]
    ]
    assert len(targets) > 20
    for target in targets:
        used = {*re.findall(r"{{(\w+)}}", target["legendFormat"]), *re.findall(r"(\w+)=~", target["expr"])}
        used |= {
            label for listed in re.findall(r"by \((.*?)\)", target["expr"]) for label in listed.split(", ")
        }
        names = re.findall(r"([\w:]+){", target["expr"])
        assert names
        assert all(used <= labels[name] for name in names), target


def test_a_request_is_a_span_of_its_callers_trace(server, collector):
    trace, parent = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    reply = server.http.post(
        costly.TEXT, json=SHORT | {"stream": True}, headers={"traceparent": f"00-{trace}-{parent}-01"}
    )
    (span,) = wait_for(lambda: [span for span in collector.spans if span.trace_id.hex() == trace])
    values = {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in span.attributes}
    assert (span.parent_span_id.hex(), values["gen_ai.request.id"]) == (parent, reply.headers["X-Request-Id"])
    assert values["gen_ai.usage.completion_tokens"] == 3
    assert 0 < values["gen_ai.latency.time_to_first_token"] < values["gen_ai.latency.e2e"]


def test_only_the_listed_media_hosts_are_fetched_from(server, collector):
    def reply(url):
        part = {"type": "image_url", "image_url": {"url": url}}
        return server.http.post(costly.CHAT, json={"messages": [chats.user(part)], "max_tokens": 1})

    assert reply(collector.url).status_code == 200
    for url in (collector.url.replace("127.0.0.1", "localhost"), f"{collector.url}/away"):
        assert "not among allowed_media_domains" in reply(url).text


def test_the_profiler(server, folder):
    for path in ("/stop_profile", "/start_profile", "/start_profile", costly.TEXT, "/stop_profile"):
        assert server.http.post(path, json=SHORT).status_code == 200
    (trace,) = (folder / "traces").iterdir()
    assert trace.stat().st_size > 1000


@pytest.mark.lengthy
def test_tls(mllama, tmp_path, run):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    with serving(mllama, "--ssl-certfile", tmp_path / "both.pem") as server:
        reply = httpx.post(
            server.url + costly.TEXT, json=SHORT, headers={"x-api-key": "secret"}, verify=context
        )
        assert (reply.url.scheme, reply.json()["usage"]["completion_tokens"]) == ("https", 3)
        server.http.close()
        assert re.match(r"\d{4}-\d\d-\d\dT[\d:.]+Z INFO ", server.log)
    status, _, errors = run("serve", mllama, "--ssl-certfile", mllama / "config.json")
    assert (status, "TLS cannot start" in errors) == (2, True)


def test_the_manifest(server):
    workload, service = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    for resource in (workload, service):
        kubernetes_validate.validate(resource, "1.31", strict=True)
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    arguments = build_parser().parse_args(container["args"])
    assert arguments.drain_seconds < pod["terminationGracePeriodSeconds"]
    assert arguments.recipe_cache.startswith(container["volumeMounts"][0]["mountPath"])
    assert (pod["hostIPC"], container["securityContext"]["capabilities"]["add"]) == (True, ["SYS_NICE"])
    assert int(container["resources"]["limits"]["hugepages-2Mi"].removesuffix("Mi")) % 2 == 0
    assert container["imagePullPolicy"] == "IfNotPresent"
    docker_run = (DEPLOY.parent / "docs" / "operating.md").read_text().partition("docker run")[2][:200]
    assert ("--cap-add=sys_nice" in docker_run, "--ipc=host" in docker_run) == (True, True)
    assert "fonts-noto-cjk" in (DEPLOY.parent / "Dockerfile").read_text()
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert httpx.get(server.url + container[probe]["httpGet"]["path"], trust_env=False).status_code == 200
    container["livenessProbe"]["periodSecond"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(workload, "1.31", strict=True)


def test_a_histogram_has_round_edges(server):
    edges = set(re.findall(r'_bucket\{.*le="([\d.]+)"', server.http.get("/metrics").text))
    assert {"0.3", "0.03", "0.075"} <= edges
    assert max(map(len, edges)) <= len("500000.0")


def test_each_timing_has_the_definition_of_vllm():
    times = RequestMetrics(10, first_scheduled_time=11, first_token_time=13, finished_time=19)

    assert timings(times, 4, first_content_time=15) == {
        "queue_time_ms": 1000,
        "time_to_first_token_ms": 2000,
        "time_to_first_content_token_ms": 4000,
        "generation_time_ms": 6000,
        "mean_itl_ms": 2000,
        "tokens_per_second": 0.5,
    }


def test_only_a_reply_with_one_answer_has_timings(checkpoint):
    chat = {"messages": [{"role": "user", "content": "hi"}], "temperature": 0, "ignore_eos": True}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    with in_process(checkpoint("llama-tiny"), {"enable_per_request_metrics": True}) as client:
        whole = client.post("/v1/chat/completions", json=chat | {"max_tokens": 5}).json()["metrics"]
        *chunks, last = events(client.post("/v1/chat/completions", json=chat | stream | {"max_tokens": 1}))
        one, *several = (
            client.post("/v1/completions", json={"prompt": "a", "max_tokens": 2, **more}).json()
            for more in ({}, {"n": 2}, {"prompt": ["a", "b"]})
        )

    assert whole["generation_time_ms"] == pytest.approx(4 * whole["mean_itl_ms"])
    assert whole["time_to_first_content_token_ms"] is None
    assert last["metrics"].keys() == whole.keys() - {"mean_itl_ms"}
    assert last["metrics"]["time_to_first_content_token_ms"] == last["metrics"]["time_to_first_token_ms"]
    assert one["metrics"].keys() == whole.keys()
    assert not any("metrics" in reply for reply in (*chunks, *several))
