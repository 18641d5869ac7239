"""Tests predicted speed, measured timings and the search for cards, and `bench` on a trace."""

import json
import shlex
from dataclasses import asdict
from functools import partial

import httpx
import pytest

from hpu_mm.backends.meta import MetaBackend
from hpu_mm.bench.remote import RemoteServer
from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.cli import build_parser
from hpu_mm.cli.options import engine_config
from hpu_mm.config import EngineConfig
from hpu_mm.planning.cost_model.devices import CARDS
from hpu_mm.planning.cost_model.step_costs import StepCosts, estimated_times
from hpu_mm.runner.caches import NumBlocks
from hpu_mm.traces.trace_file import read_trace
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import published
from tests.support.inputs.traces import HEADER, write_trace
from tests.support.marks import cases
from tests.support.serving import serving

HELD_OUT = [x for x in published.RESULTS if x.model == "llama-3.1-8b" and not x.is_fitted]
SMALL = ["--max-model-len=256", "--max-num-seqs=2", "--max-num-batched-tokens=128"]


@pytest.mark.lengthy
@pytest.mark.parametrize("result", cases(HELD_OUT, usual=lambda x: x.batch in (155, 1536)), ids=str)
def test_estimates_are_near_the_published_results_that_were_held_out(result):
    assert published.estimated(result) == pytest.approx(result.tokens_per_second, rel=0.25)


def test_no_estimate_passes_the_cards_limits():
    """Checks against a roofline: a step reads 7.5 billion bfloat16 weights, and 16 MiB for each KV block."""
    resolved = ResolvedConfig.read(EngineConfig(model=published.CONFIGS / "llama-3.1-8b"))
    for card, flops, bandwidth in (("gaudi2", 432e12, 2.45e12), ("gaudi3", 1835e12, 3.7e12)):
        times = estimated_times(resolved, CARDS[card]).scaled(CARDS[card].min_time_scale)
        for rows, blocks in ((1, 1), (7, 300), (128, 4000), (2000, 2000)):
            step = times.seconds(Bucket(Phase.DECODE, (rows, blocks)))
            step += times.seconds(Bucket(Phase.SAMPLER, (rows, 0, 0, 0, 0)))
            floor = max(15e9 * rows / flops, (15e9 + blocks * 2**24) / bandwidth)
            assert floor < step < 3 * floor


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["gemma-3-27b", "llama-3.2-11b-vision"])
def test_the_fitted_times_are_those_that_each_bucket_counts(name):
    """The fit smooths over the jump at which a temporary outgrows the chip, so it cannot be exact."""
    resolved = ResolvedConfig.read(EngineConfig(model=published.CONFIGS / name, max_model_len=16384))
    card, blocks = CARDS["gaudi2"], NumBlocks(2000, 200, resolved.min_blocks.window and 300)
    times, costs = estimated_times(resolved, card), StepCosts(resolved, "bfloat16", blocks)
    for bucket in [x for x in resolved.buckets(blocks) if x.phase is not Phase.SAMPLER][::3]:
        cost = costs.of(bucket)
        assert times.seconds(bucket) == pytest.approx(card.seconds(cost, 1, copies=True), rel=0.15), bucket
        slow, fast = (end.seconds(bucket) for end in times.ends)
        assert fast < card.seconds(cost, 1, copies=False) <= card.seconds(cost, 1, copies=True) < slow


@pytest.mark.parametrize("name", ["gemma3-tiny", "qwen3-vl-moe-tiny", "whisper-tiny"])
def test_counting_alike_layers_once_changes_no_count(checkpoint, monkeypatch, name):
    resolved = ResolvedConfig.read(
        EngineConfig(model=checkpoint(name), tensor_parallel_size=2, quantization="fp8")
    )
    blocks = NumBlocks(9, 9, resolved.min_blocks.window and 9)
    encoder = Bucket(Phase.ENCODER, min(resolved.buckets(blocks).shapes[Phase.ENCODER]))
    sizes = [encoder, Bucket(Phase.PREFILL, (2, 40, 1)), Bucket(Phase.DECODE, (3, 3))]
    once = list(map(StepCosts(resolved, "bfloat16", blocks).of, sizes))
    monkeypatch.setattr(MetaBackend, "_count_once", lambda backend, key, function, args: function(*args))
    assert once == list(map(StepCosts(resolved, "bfloat16", blocks).of, sizes))
    assert min(once[2].collectives, once[2].fp8_flops, once[2].launches) > 0


@pytest.mark.lengthy
def test_timings_are_measured_used_and_refused(run, mllama, checkpoint, tmp_path):
    file, trace = tmp_path / "timings.json", tmp_path / "trace.csv"
    assert run("warmup", checkpoint("llama-tiny"), *SMALL, "--timings", file)[0] == 0
    stored = json.loads(file.read_text())
    assert (stored["format"], stored["device"], min(x["seconds"] for x in stored["buckets"]) > 0) == (
        1,
        "CPU",
        True,
    )
    for entry in stored["buckets"]:
        entry["seconds"] = {"prefill": 0.5, "decode": 0.09, "sampler": 0.01, "copy": 1}[entry["phase"]]
    file.write_text(json.dumps(stored), "utf-16")
    trace.write_text(HEADER + "".join(f"{10 * index},20,,11\n" for index in range(3)))
    ask = ["plan", checkpoint("llama-tiny"), *SMALL, "--timings", file, "--trace", trace, "--json"]
    found = json.loads(run(*ask, "--per-token-ms=200")[1])
    predicted = found["predicted"]
    assert (predicted["first_token_ms"]["median"], predicted["per_token_ms"]["p99"]) == pytest.approx(
        (510, 100)
    )
    assert predicted["tokens_per_second"] == pytest.approx(33 / 21.51)
    assert (predicted["range"], predicted["measured_on"][:3], found["cards_needed"]) == (None, "CPU", 1)
    assert found["cards_needed_range"] == [1, 1]
    served = build_parser().parse_args(shlex.split(found["deployment"]["command"])[1:])
    assert engine_config(served) == engine_config(build_parser().parse_args(list(map(str, ask))))

    def refusal(*more):
        status, _, errors = run(*ask, *more)
        assert status == 2
        return errors

    assert "--max-num-seqs 2, not 4" in refusal("--max-num-seqs=4")
    assert "quantization None" in refusal("--quantization=fp8")
    assert "--decode-attention 'in_place', not 'gather'" in refusal("--decode-attention=gather")
    assert "measured on CPU" in refusal("--card=gaudi3")
    assert "another model" in run("plan", mllama, *ask[2:])[2]
    for change, words in (
        ({"format": 2}, "upgrade"),
        ({"buckets": []}, "not complete"),
        ({"buckets": [x for x in stored["buckets"] if x["phase"] != "copy"]}, "not complete"),
        ({"kv_blocks": "a"}, "kv_blocks"),
    ):
        file.write_text(json.dumps(stored | change))
        assert words in refusal()


@pytest.mark.lengthy
def test_timings_without_windows_and_copies_serve_a_model_with_both(run, checkpoint, tmp_path):
    """The first release wrote such files. The trace's requests run together, so they copy their prefix."""
    file, trace = tmp_path / "timings.json", tmp_path / "trace.csv"
    model = [checkpoint("gemma3-text-tiny"), *SMALL, "--block-size=16", "--timings", file]
    assert run("warmup", *model)[0] == 0
    trace.write_text("arrival_s,text_tokens,output_tokens,cached_tokens\n" + "0,60,9,48\n" * 4)

    def predicted():
        return json.loads(run("plan", *model, "--trace", trace, "--json")[1])["predicted"]

    assert predicted()["time_by_phase"]["copy"] > 0
    stored = json.loads(file.read_text())
    del stored["window_blocks"], stored["settings"]["decode_attention"]
    file.write_text(json.dumps(stored | {"buckets": [x for x in stored["buckets"] if x["phase"] != "copy"]}))
    earlier = predicted()
    assert (earlier["time_by_phase"]["copy"], "gathered the cache" in earlier["basis"]) == (0, True)


@pytest.mark.lengthy
def test_idle_memory_is_pointed_out(run, checkpoint, tmp_path):
    trace = write_trace(tmp_path / "trace.csv", 0, 30)
    printed = run("plan", checkpoint("llama-tiny"), *SMALL, "--trace", trace, "--rate=1e6")[1]
    assert "Memory is idle: requests wait for one of 2 sequence slots" in printed


@pytest.mark.lengthy
def test_bench_gives_a_server_and_an_engine_the_traces_requests(run, checkpoint, tmp_path):
    model, trace, recorded = checkpoint("idefics3-tiny"), tmp_path / "trace.csv", tmp_path / "recorded.csv"
    trace.write_text(HEADER + "0,120,12,3\n0.1,90,,5\n0.3,140,20 12,2\n")
    ask = ["bench", model, *SMALL, "--trace", trace, "--json"]
    local = json.loads(run(*ask, "--record-trace", recorded)[1])
    given, seen = (sorted(read_trace(path)) for path in (trace, recorded))
    assert [x._replace(arrival_s=0)[:4] for x in seen] == [x._replace(arrival_s=0)[:4] for x in given]
    assert seen[2].arrival_s - seen[0].arrival_s == pytest.approx(0.3, abs=1e-3)
    with serving(model, *SMALL) as server:
        remote = json.loads(run(*ask, "--url", server.url, "--api-key=secret")[1])
        assert server.metric("vllm:generation_tokens_total") == 10 + 4  # The warm-up request adds 4.
        assert (
            json.loads(
                run(
                    "bench",
                    "--url",
                    f"{server.url}/v1/",
                    "--api-key=secret",
                    "--requests=2",
                    "--words=3",
                    "--output-tokens=2",
                    "--json",
                )[1]
            )["output_tokens"]
            == 4
        )
        assert "401" in run("bench", "--url", server.url)[2]
    assert (
        [remote[key] for key in ("prompt_tokens", "output_tokens")]
        == [local["prompt_tokens"], 10]
        == [394, 10]
    )
    assert remote["first_token_ms"]["median"] > 0
    assert "cannot be reached" in run("bench", "--url", server.url)[2]


@pytest.mark.lengthy
def test_a_short_trace_at_a_rate_goes_on_and_its_buckets_are_those_of_the_search(run, checkpoint, tmp_path):
    trace, plan = tmp_path / "trace.csv", tmp_path / "plan.json"
    trace.write_text(HEADER + "0,300,,5\n")
    model = ["plan", checkpoint("llama-tiny"), "--max-model-len=256", "--json"]
    found = json.loads(
        run(*model, "--trace", trace, "--rate=1e5", "--first-token-ms=1e5", "--output", plan)[1]
    )
    assert found["cards_needed"] > 1
    assert "100% of the requests pass 256 tokens" in found["predicted"]["notices"][-1]
    limits = {name: found["deployment"][name] for name in ("max_num_seqs", "max_num_batched_tokens")}
    served = EngineConfig(model=model[1], max_model_len=256, bucket_plan=plan, **limits)
    assert (
        asdict(ResolvedConfig.read(served).limits).items() <= json.loads(plan.read_text())["made_for"].items()
    )


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ({"usage": {"completion_tokens": 2, "prompt_tokens": 1}}, "broke an answer off"),
        ({"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": None}}, "OpenAI's form"),
    ],
)
def test_bench_does_not_count_a_broken_stream(run, monkeypatch, last, words):
    stream = "".join(f"data: {json.dumps(x)}\n\n" for x in ({"choices": [{"delta": {"content": "a"}}]}, last))
    transport = httpx.MockTransport(lambda request: httpx.Response(200, text=stream))
    monkeypatch.setattr(
        httpx, "AsyncClient", partial(httpx.AsyncClient, transport=transport, trust_env=False)
    )
    monkeypatch.setattr(RemoteServer, "models", lambda server: ["m"])
    status, _, errors = run("bench", "--url=http://127.0.0.1:1")
    assert (status, words in errors) == (2, True)
