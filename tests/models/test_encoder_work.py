"""These tests check how the encoder's work is scheduled and bucketed, and count it at the true sizes."""

import functools
import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from hpu_mm import SamplingParams
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.bucketing.buckets import Bucket, BucketPlan, Phase
from hpu_mm.bucketing.encoder_calls import EncoderCalls
from hpu_mm.bucketing.given import GivenBuckets
from hpu_mm.config import EngineConfig
from hpu_mm.media import Media, MediaPiece
from hpu_mm.planning.cost_model.devices import CARDS
from hpu_mm.planning.cost_model.step_times import StepTimes
from hpu_mm.planning.memory.estimate import fits
from hpu_mm.planning.simulation.simulator import Replica
from hpu_mm.planning.simulation.step_counter import StepCounter
from hpu_mm.planning.traffic.requests import SimulatedRequest
from hpu_mm.qa.doctor import probes
from hpu_mm.request import MediaSpan, Request
from hpu_mm.scheduler.scheduler import Scheduler
from hpu_mm.scheduler.sequence import Sequence
from hpu_mm.step import NO_MEDIA, EncodeWork, SampledToken, StepOutput, StepPlan
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support.published import CONFIGS

MLLAMA, GEMMA, QWEN = "llama-3.2-11b-vision", "gemma-3-27b", "qwen3-vl-8b"


def config_of(name, **settings):
    if name == QWEN:
        pytest.importorskip("transformers.models.qwen3_vl")  # transformers 4.55 lacks Qwen3-VL.
        settings = {"max_model_len": 32768} | settings
    return EngineConfig(model=CONFIGS / name, **settings)


@functools.cache
def counter_of(name, **settings):
    config = config_of(name, **settings)
    return StepCounter(config, blocks=ResolvedConfig.read(config).min_blocks)


def cost_of(counter, *tiles):
    """Returns the cost of a step that only encodes pieces with these numbers of tiles."""
    largest = counter.resolved.spec.media.largest.pieces[0]
    works = [EncodeWork(bytes([key]), largest.first(count), [0] * count) for key, count in enumerate(tiles)]
    return counter.step(StepPlan(False, [], works)).cost


def seconds(cost, ranks=1):
    return CARDS["gaudi2"].seconds(cost, ranks, copies=True)


@pytest.mark.lengthy
@pytest.mark.parametrize(("name", "tiles", "share"), [(MLLAMA, 1, 0.98), (GEMMA, 1, 0.98), (QWEN, 4, 0.6)])
def test_a_shared_call_saves_time(name, tiles, share):
    one, four = (cost_of(counter_of(name), *[tiles] * count) for count in (1, 4))
    assert four.launches == one.launches
    assert seconds(four) <= share * 4 * seconds(one)


@pytest.mark.lengthy
def test_mllama_reads_no_dense_mask():
    counted = counter_of(MLLAMA).phase(Phase.ENCODER, 4)
    assert counted.cost.copied_bytes < 16e9  # A dense mask adds 83 MB in each of the 40 layers.


@pytest.mark.lengthy
def test_two_cards_encode_two_images_in_the_time_of_one():
    alone = seconds(cost_of(counter_of(MLLAMA), 4))
    pair = cost_of(counter_of(MLLAMA, tensor_parallel_size=2), 4, 4)
    assert pair.collectives == 1
    assert seconds(pair, 2) <= 1.05 * alone


@pytest.mark.lengthy
def test_a_model_that_barely_fits_two_cards_gets_no_copies_of_its_encoder():
    config = EngineConfig(model=CONFIGS / "llama-3.2-90b-vision", tensor_parallel_size=2, max_model_len=2048)
    assert fits(ResolvedConfig.read(config), CARDS["gaudi2"])


@pytest.mark.lengthy
def test_qwens_buckets_are_close_and_its_parts_are_short():
    counter = counter_of(QWEN)
    calls = EncoderCalls(counter.resolved.bounds(counter.blocks), counter.buckets)
    times = {
        n: seconds(counter.phase(Phase.ENCODER, n).cost) for (n,) in counter.buckets.shapes[Phase.ENCODER]
    }
    assert max(times) == 1024
    assert max(larger / smaller for smaller, larger in pairwise(times.values())) <= 1.55
    assert max(time / calls.parts(tiles) for tiles, time in times.items()) <= seconds(
        counter.prefill(2048).cost
    )


@pytest.mark.lengthy
def test_the_simulation_decodes_between_the_parts_of_an_image():
    counter = counter_of(QWEN)
    bounds = counter.resolved.bounds(counter.blocks)
    times = StepTimes.of(dict.fromkeys(counter.buckets, 1e-06) | {Bucket(Phase.ENCODER, (1024,)): 2.7})
    talking, looking = (
        SimulatedRequest(0, 9, 0, 5, (), 0),
        SimulatedRequest(0, 16400, 0, 1, ((16384, 1024),), 0),
    )
    run = Replica(bounds, counter.buckets, times).run([talking, looking], None)
    assert run.timelines[0].end == pytest.approx(4 * 2.7 / 27, rel=0.01)
    assert run.timelines[1].first_token == pytest.approx(2.7, rel=0.01)
    assert run.steps[Phase.ENCODER] == {(1024,): 1}


@pytest.mark.parametrize(
    ("name", "listed", "kept"),
    [
        (MLLAMA, [2, 8], [2, 4]),  # The bucket that holds the largest image cannot also hold a stack.
        (MLLAMA, [1, 4, 8], [1, 4, 8]),
        (GEMMA, [99], [1]),
        (GEMMA, [1, 2, 99], [1, 2, 4]),
    ],
)
def test_a_given_plan_keeps_its_bucket_for_the_largest_piece(name, listed, kept):
    resolved = ResolvedConfig.read(config_of(name))
    given = GivenBuckets("a plan", {Phase.ENCODER: [(tiles,) for tiles in listed]})
    assert given.buckets(resolved.bounds(resolved.min_blocks)).shapes[Phase.ENCODER] == [(n,) for n in kept]


def test_calls_keep_to_one_adapter_and_to_the_buckets_of_the_plan(checkpoint):
    resolved = ResolvedConfig.read(EngineConfig(model=checkpoint("qwen2.5-vl-tiny"), max_model_len=256))

    def sizes(listed, slots):
        plan = BucketPlan({Phase.ENCODER: [(tiles,) for tiles in listed]})
        works = [EncodeWork(b"", MediaPiece(np.zeros(1)), [0], slot) for slot in slots]
        return [
            x.size.shape[0] for x in EncoderCalls(resolved.bounds(resolved.min_blocks), plan).rounds(works)
        ]

    assert sizes([4, 16], [1, 0, 1, 1]) == [3, 1]
    assert sizes([2, 4], [0] * 7) == [4, 3]
    assert sizes([1, 16], [0, 0]) == [1, 1]  # A shared call would be seven eighths padding.


@pytest.mark.parametrize("seed", range(3))
def test_no_row_reads_a_piece_whose_parts_were_interrupted(checkpoint, seed):
    """Aborts and preempts readers at random, on a fake device that tracks its buffer and each block."""
    settings = {"max_model_len": 512, "max_num_batched_tokens": 32, "block_size": 16, "max_num_seqs": 4}
    resolved = ResolvedConfig.read(EngineConfig(model=checkpoint("qwen2.5-vl-tiny"), **settings))
    blocks = resolved.min_blocks
    scheduler = Scheduler(resolved.bounds(blocks), resolved.buckets(blocks), prefix_caching=False)
    items = [
        Media(tuple(MediaPiece(np.zeros(n), (i,)) for i, n in enumerate(pieces)), slots=[0], key=bytes([key]))
        for key, pieces in enumerate([(12,), (8, 8), (1,), (10,)])
    ]
    rng, live, buffer, parts_in, restarts = random.Random(seed), {}, None, {}, 0
    for number in range(1500):
        if number < 1300 and len(live) < 4:
            item = rng.choice(items)
            item = replace(item, key=b"%s/%d" % (item.key, number // 12))  # Only neighbours share items.
            request = Request((1, 2), SamplingParams(), (MediaSpan(item, 0, 1, (0,)),))
            scheduler.add(live.setdefault(number, Sequence(number, request, "", 2)))
        if number < 1300 and scheduler.running and rng.random() < 0.25:
            victim = rng.choice(list(scheduler.running.values()))
            scheduler.preempt(victim) if rng.random() < 0.5 else scheduler.remove(live.pop(victim.id))
        if not scheduler.has_work:
            continue
        step = scheduler.schedule()
        for work in step.encode:
            piece = work.key, work.piece.info
            assert not work.part or buffer == (piece, work.part - 1)
            restarts += not work.part and work.parts > 1 and bool(buffer)
            if work.parts > 1:
                buffer = (piece, work.part) if work.part + 1 < work.parts else None
            # Any part may write an output, so a block is complete only if every part had that block.
            for block in work.blocks:
                assert not work.part or parts_in[block] == (work.key, work.parts - work.part)
                parts_in[block] = work.key, work.parts - work.part - 1
        for row in step.rows:
            if row.media_slots and row.media_slots[0] != NO_MEDIA:
                assert parts_in[row.media_slots[0] // 16] == (live[row.sequence_id].media[0].key, 0)
        scheduler.update(step, StepOutput([SampledToken(0)] * len(step.sampled_rows), {}))
        live = {key: sequence for key, sequence in live.items() if not sequence.finish_reason}
    assert restarts > 10
    assert not live
    assert scheduler.encoder_cache.num_free == blocks.media


def test_the_doctor_tries_the_largest_image_on_a_card_and_sees_a_wrong_address(monkeypatch):
    card = MetaBackend("bfloat16", CARDS["gaudi2"].memory, 1, graphs=False)
    assert "attention over 65,536 patches" in [probe.name for probe in probes.probes(card)]

    backend = CpuBackend("float32")
    monkeypatch.setattr(backend, "memory_budget", lambda _: 2**22)
    (probe,) = (probe for probe in probes.probes(backend) if probe.name == "attention over 512 patches")
    torch.manual_seed(0)
    probe.run()
    real = backend.kernels.attention
    wrapped = torch.arange(512) % 256  # The offsets of the later queries wrap around.
    monkeypatch.setattr(backend.kernels, "attention", lambda *inputs: real(*inputs)[:, :, wrapped])
    with pytest.raises(AssertionError, match="differs"):
        probe.run()
