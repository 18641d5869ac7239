"""Tests buckets that are fitted to traffic, and the HTML report that shows them."""

import random
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_mm import LLM, SamplingParams
from hpu_mm.bucketing.buckets import Phase
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.config import EngineConfig
from hpu_mm.planning.bucket_fitting import fit_plan, load_scenarios
from hpu_mm.planning.simulation.prediction import Predictor, lost_to_padding
from hpu_mm.planning.simulation.simulator import Replica
from hpu_mm.planning.traffic.synthetic import RequestSizes, synthetic_traffic
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.traces.trace_file import Arrival, read_trace
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.bucketing.test_defaults import BOUNDS
from tests.support import chats, published
from tests.support.inputs.traces import ROUND_TIMES, write_trace


@pytest.mark.lengthy
def test_a_fitted_plan_holds_up_on_other_traffic(tmp_path):
    limits = {"max_num_seqs": 32, "max_model_len": 4096, "max_num_prefill_seqs": 1}
    replica = published.replica("llama-3.1-8b", "gaudi2", num_gpu_blocks_override=512, **limits)
    today, tomorrow = (
        Predictor(replica, Traffic(read_trace(write_trace(tmp_path / "trace.csv", seed, 500))))
        for seed in (0, 1)
    )
    fitted = fit_plan(load_scenarios(today), replica.bounds, replica.times, 40)
    assert len(fitted.shapes[Phase.PREFILL]) + len(fitted.shapes[Phase.DECODE]) == 40
    for load in (0.4, 0.9):
        steps = tomorrow.simulate(load * tomorrow.capacity).steps
        by_fitted, default = (
            lost_to_padding(steps, plan, replica.times) for plan in (fitted, replica.buckets)
        )
        assert by_fitted < min(0.06, default) <= default < 0.12


def test_the_default_plan_suits_short_image_chats():
    replica = published.replica("llama-3.2-11b-vision", "gaudi2", max_model_len=4096)
    resolved = ResolvedConfig.read(EngineConfig(model=published.CONFIGS / "llama-3.2-11b-vision"))
    sizes = RequestSizes((16, 64), (32, 128), (1, 2), image_side=(200, 1400))
    predictor = Predictor(replica, synthetic_traffic(resolved, sizes, 1.0))
    steps = predictor.simulate(0.7 * predictor.capacity).steps
    assert lost_to_padding(steps, replica.buckets, replica.times) < 0.12


SIZES = st.integers(0, 40) | st.integers(0, 3000)
ROWS = st.builds(
    Arrival,
    st.integers(0, 3),
    SIZES,
    st.lists(SIZES, max_size=6).map(tuple),
    st.integers(0, 300),
    st.just(()),
    SIZES,
    SIZES,
)


@pytest.mark.lengthy
@settings(max_examples=25)
@given(BOUNDS, st.lists(ROWS, min_size=1, max_size=8).map(sorted), st.integers(2, 10))
def test_any_fit_covers_every_legal_step_within_its_budget(bounds, trace, budget):
    bounds = replace(bounds, media_block_size=17, attends_to_media=True)
    scenarios = load_scenarios(
        Predictor(Replica(bounds, default_buckets(bounds), ROUND_TIMES), Traffic(trace))
    )
    plan = fit_plan(scenarios, bounds, ROUND_TIMES, budget)
    assert bounds.uncovered_step(plan) is None
    assert len(plan.shapes[Phase.PREFILL]) + len(plan.shapes[Phase.DECODE]) <= budget
    assert all(plan.find(phase, step) for steps, _ in scenarios for phase in steps for step in steps[phase])


def padded_share(stats):
    return sum(share for axes in stats["padding"].values() for share in axes.values())


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["mllama-tiny", "idefics3-tiny"])
def test_record_plan_and_restart(run, checkpoint, tmp_path, name):
    folder, trace, rng = checkpoint(name), tmp_path / "trace.csv", random.Random(0)
    limits = {"max_model_len": 256, "block_size": 16, "max_num_seqs": 8, "max_num_batched_tokens": 128}
    flags = ["plan", folder, *(f"--{key}={value}" for key, value in limits.items())]
    conversations = [chats.random_chat(rng, 3, 20) for _ in range(30)]
    params = [SamplingParams(temperature=0, max_tokens=rng.randint(1, 20)) for _ in conversations]

    def serve(plan, **more):
        with LLM(folder, device="cpu", dtype="float32", bucket_plan=plan, **limits, **more) as llm:
            return llm.chat(conversations, params), llm.stats()

    assert run(*flags, "--output", tmp_path / "default.json")[0] == 0
    results, before = serve(tmp_path / "default.json", record_trace=trace)
    rows = read_trace(str(trace))
    # All rows arrive together, so the plan does not depend on this machine's timing.
    assert len({row.arrival_s for row in rows}) == 1
    recorded = [(row.text_tokens + sum(row.image_tokens), row.output_tokens) for row in rows]
    assert sorted(recorded) == sorted((len(r.prompt_token_ids), len(r.outputs[0].token_ids)) for r in results)

    assert run(*flags, "--trace", trace, "--output", tmp_path / "fitted.json")[0] == 0
    again, after = serve(tmp_path / "fitted.json")
    assert [r.outputs[0].token_ids for r in again] == [r.outputs[0].token_ids for r in results]
    assert after["late_compilations"] == 0
    assert padded_share(after) < padded_share(before)
    hits = sum(bucket["hits"] for bucket in after["buckets"] if bucket["phase"] in ("prefill", "decode"))
    assert hits == after["steps"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


@pytest.mark.lengthy
def test_the_report_is_one_page_that_keeps_names_as_text(run, mllama, tmp_path):
    folder, report = tmp_path / "<script>", tmp_path / "report.html"
    folder.symlink_to(mllama)
    trace = write_trace(tmp_path / "trace.csv", seed=0, rows=50)
    limits = "--max-model-len=512", "--max-num-seqs=4"
    assert run("plan", folder, *limits, "--trace", trace, "--report", report)[0] == 0
    page = Page(report.read_text())
    assert (page.tags.count("svg"), "script" in page.tags, "<script> fits" in page.text) == (4, False, True)
    assert all(link.startswith(("#", "data:")) for link in page.links)
