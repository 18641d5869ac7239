"""Tests the simulation's steps against the real engine's, and its times against queueing theory."""

import random
import traceback
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hpu_mm import SamplingParams
from hpu_mm.bucketing.buckets import Bucket, Phase
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.planning.simulation.prediction import Predictor, metrics_of
from hpu_mm.planning.simulation.simulator import Replica, Simulation, TimedRequest
from hpu_mm.planning.traffic.requests import SimulatedRequest, simulated_request
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.runner.graphs import Graphs
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.spec import CacheKind
from hpu_mm.traces.recorder import arrival_of
from hpu_mm.traces.trace_file import Arrival
from tests.bucketing.test_defaults import bounds_of
from tests.support import chats
from tests.support.inputs.traces import ROUND_TIMES
from tests.support.padded import padded_llm


def sizes_of(run):
    return [size for sizes, count in run.history for size in sizes * count]


@pytest.mark.parametrize(
    ("name", "overlaps"),
    [
        ("mllama-tiny", True),
        ("idefics3-tiny", False),
        pytest.param("gemma3-tiny", True, marks=pytest.mark.lengthy),
    ],
)
def test_it_takes_exactly_the_engines_steps(checkpoint, monkeypatch, name, overlaps):
    limits = {"max_model_len": 256, "block_size": 16, "max_num_seqs": 6, "max_num_batched_tokens": 48}
    engine = padded_llm(checkpoint(name), num_gpu_blocks_override=30, **limits)._engine
    engine.core.report = report = engine.core.report._replace(overlaps_steps=overlaps)
    monkeypatch.setattr(engine.core.executor.worker.runner.backend, "overlaps_steps", overlaps)
    replica = Replica(report.bounds, report.buckets, ROUND_TIMES, overlaps)
    taken, fit, rng = [], Graphs.fit, random.Random(0)

    def recorded_fit(graphs, size):
        """Records every call but the swaps that keep a cache dense, which the simulation leaves out."""
        if size.phase is not Phase.COPY or "compact" not in [
            x.name for x in traceback.extract_stack(limit=4)
        ]:
            taken.append(size)
        return fit(graphs, size)

    monkeypatch.setattr(Graphs, "fit", recorded_fit)

    def served(conversations):
        taken.clear()
        engine.abort_all()
        requests = [
            engine.processor.from_chat(
                chat,
                SamplingParams(temperature=0, max_tokens=rng.randint(1, 70), ignore_eos=True),
                {"add_generation_prompt": True},
            )
            for chat in conversations
        ]
        results = list(map(engine.add, requests))
        sequences = [tracked.sequence for tracked in engine.core._tracked.values()]
        while engine.has_work:
            engine.step()
        return requests, [len(result.outputs[0].token_ids) for result in results], sequences

    requests, lengths, _ = served(chats.mixed_chats() * 2)
    run = Simulation(replica, map(TimedRequest, [0.0] * len(requests), requests, lengths))
    for is_copy in (
        False,
        True,
    ):  # The engine launches a step's copies first, and the simulation lists them last.
        ours, theirs = (
            [x for x in sizes if (x.phase is Phase.COPY) == is_copy] for sizes in (sizes_of(run), taken)
        )
        assert ours == theirs != []
    stats = run.scheduler.stats
    assert stats == engine.core.scheduler.stats
    assert min(stats.preemptions, stats.cached_tokens, stats.cached_items, len(run.history) < stats.steps) > 0

    if report.bounds.whole_item_tokens:  # Chunks end before images, whose places a trace does not give.
        return
    # Requests rebuilt from trace rows take the same steps too, if the prefix cache shares nothing.
    replica = replace(replica, prefix_caching=False)
    engine.core.scheduler = Scheduler(report.bounds, report.buckets, prefix_caching=False)
    pictures = [chats.picture(seed, size) for seed, size in enumerate(chats.SIZES)]
    _, _, sequences = served([[chats.user(picture, chats.words(rng, 5))] for picture in pictures])
    jobs = [simulated_request(arrival_of(sequence, 0.0), report.bounds) for sequence in sequences]
    # Cross-attention prefill is left out, because a trace does not say where in the prompt an image is.
    same_phases = (Phase.ENCODER, Phase.PREFILL, Phase.DECODE, Phase.CROSS_DECODE)
    ours, theirs = (
        [x for x in sizes if x.phase in same_phases] for sizes in (sizes_of(replica.run(jobs, None)), taken)
    )
    assert ours == theirs


JOBS = st.builds(
    SimulatedRequest,
    st.floats(0, 9),
    st.integers(1, 150),
    st.just(0),
    st.integers(1, 100),
    st.just(()),
    st.just(0),
)
WINDOWS = st.integers(1, 70).flatmap(
    lambda n: st.sampled_from(
        [{CacheKind.KV: None}, {CacheKind.KV: n}, {CacheKind.KV: None, CacheKind.WINDOW: n}]
    )
)


@given(
    st.lists(JOBS, min_size=1, max_size=8).map(sorted),
    st.integers(1, 5),
    st.integers(0, 20),
    st.booleans(),
    WINDOWS,
)
@example(
    [SimulatedRequest(0.0, 1, 0, 2, (), 0), SimulatedRequest(0.0, 64, 0, 17, (), 0)],
    2,
    0,
    False,
    {CacheKind.KV: None},
)  # In this example, one request ends between two prefill chunks of the other.
def test_fast_forward_changes_nothing(jobs, max_num_seqs, spare_blocks, overlaps, windows):
    bounds = bounds_of(
        spare_blocks, max_model_len=256, block_size=16, max_num_seqs=max_num_seqs, max_num_batched_tokens=64
    )
    bounds = replace(bounds, windows=windows)
    sizes = {cache: bounds.blocks_held(cache) + spare_blocks for cache in windows}
    bounds = replace(bounds, kv_blocks=sizes[CacheKind.KV], window_blocks=sizes.get(CacheKind.WINDOW, 0))
    replica = Replica(bounds, default_buckets(bounds), ROUND_TIMES, overlaps)
    quick = replica.run(jobs, 3.1416)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Simulation, "_repeat_decode", lambda *_: 0)
        slow = replica.run(jobs, 3.1416)
    assert sizes_of(quick) == sizes_of(slow)
    assert [x.end for x in quick.timelines] == pytest.approx([x.end for x in slow.timelines])


def test_one_sequence_slot_is_the_textbook_queue():
    """In an M/D/1 queue at half load, the mean wait is half a service time (Pollaczek-Khinchine)."""
    bounds = bounds_of(max_model_len=256, max_num_seqs=1)
    buckets = default_buckets(bounds)
    seconds = {Phase.PREFILL: 0.09, Phase.SAMPLER: 0.01}
    times = StepTimes.of({bucket: seconds.get(bucket.phase, 0.01) for bucket in buckets})
    traffic = Traffic([Arrival(0.0, 50, (), 6)] * 2000, rate=2.5)
    predictor = Predictor(Replica(bounds, buckets, times, overlaps_steps=False), traffic, 2000)
    run = predictor.simulate(2.5)
    assert predictor.capacity == pytest.approx(1 / (0.1 + 5 * 0.02))
    assert metrics_of(run)["per_token_ms"] == pytest.approx({"median": 20, "p99": 20})
    assert sum(x.first_token - x.arrival for x in run.timelines) / 2000 == pytest.approx(0.1 + 0.1, rel=0.08)


def test_a_traces_cached_tokens_are_prefix_hits():
    bounds = bounds_of(max_model_len=1024, max_num_seqs=1)
    jobs = [simulated_request(Arrival(0.0, 600, (), 2, cached_tokens=520), bounds)] * 3
    run = Replica(bounds, default_buckets(bounds), ROUND_TIMES).run(jobs, None)
    assert [x for x in sizes_of(run) if x.phase is Phase.PREFILL] == [
        Bucket(Phase.PREFILL, shape) for shape in ((1, 600, 0), (1, 88, 4), (1, 88, 4))
    ]
