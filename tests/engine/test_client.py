"""These tests cover what the step loop must not wait for, and what a served engine samples and reports."""

import asyncio
import gc
import threading
from contextlib import closing

import pytest

from hpu_mm import LLM, AsyncLLM, SamplingParams, StructuredOutputsParams
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.config import EngineConfig
from hpu_mm.constraints import grammars, matchers
from hpu_mm.engine import streams
from hpu_mm.engine.client import EngineClient
from hpu_mm.media import Media
from hpu_mm.models.mllama.tower import MllamaEncoder
from hpu_mm.server.api.bodies import ChatBody
from hpu_mm.utils import gc_control
from tests.support import chats
from tests.support.inputs import costly
from tests.support.scripted import in_process
from tests.support.serving import as_json, data_url, wait_for

CPU = {"device": "cpu", "dtype": "float32", "max_model_len": 256}
DIGITS = SamplingParams(n=3, seed=0, structured_outputs=StructuredOutputsParams(regex="[0-9]{6}"))


async def texts(results):
    return [output.text for output in [result async for result in results][-1].outputs]


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_late_mask_stalls_only_its_own_answers(mllama, llm, monkeypatch, overlaps):
    monkeypatch.setattr(CpuBackend, "overlaps_steps", overlaps)
    wanted = [output.text for output in llm.generate("a", DIGITS)[0].outputs]
    real, asked, released = grammars.GrammarConstraint._mask_after, threading.Event(), threading.Event()

    def slow(matcher, token_id):
        asked.set()
        assert released.wait(60)
        return real(matcher, token_id)

    async def main():
        async with AsyncLLM(mllama, **CPU) as engine:
            held = asyncio.create_task(texts(engine.generate("a", DIGITS)))
            await asyncio.to_thread(asked.wait, 60)
            await texts(engine.generate("b", chats.GREEDY))
            assert not held.done()
            released.set()
            return await held

    monkeypatch.setattr(grammars.GrammarConstraint, "_mask_after", slow)
    assert asyncio.run(main()) == wanted


def test_answers_share_their_first_mask(llm, monkeypatch):
    real, masks = matchers.bits_of, []
    for module in (grammars, matchers):
        monkeypatch.setattr(module, "bits_of", lambda *args: masks.append(1) or real(*args))
    structure = StructuredOutputsParams(json=costly.wide_schema(300))
    results = llm.generate(["a", "b"], SamplingParams(n=64, max_tokens=1, structured_outputs=structure))
    assert {output.text for result in results for output in result.outputs} == {"{"}
    assert len(masks) == 1
    threads, real_mask = [], grammars.GrammarConstraint._mask_after
    monkeypatch.setattr(
        grammars.GrammarConstraint,
        "_mask_after",
        lambda *args: threads.append(threading.get_ident()) or real_mask(*args),
    )
    llm.generate(["a"] * 20, DIGITS)
    assert len(set(threads)) == 1


def test_each_served_engine_draws_its_own_unless_it_is_seeded(mllama):
    async def answer(**seed):
        async with AsyncLLM(mllama, **CPU, **seed) as engine:
            return await texts(engine.generate("a", SamplingParams(max_tokens=30, ignore_eos=True)))

    assert asyncio.run(answer()) != asyncio.run(answer())
    assert asyncio.run(answer(seed=0)) == asyncio.run(answer(seed=0))


def test_an_encoder_that_crashes_is_our_fault(mllama, monkeypatch):
    with in_process(mllama) as client:
        monkeypatch.setattr(MllamaEncoder, "__call__", lambda *_: 1 / 0)
        bodies = [{"messages": as_json(chat), "max_tokens": 1} for chat in chats.mixed_chats()[:2]]
        assert [client.post(costly.CHAT, json=body).status_code for body in bodies] == [500, 200]


@pytest.mark.parametrize("path", [costly.CHAT, "/v1/messages"])
def test_no_reference_cycle_keeps_a_finished_requests_body_or_pixels(mllama, path):
    image = {"type": "image", "source": {"type": "url", "url": data_url(chats.picture(0))}}
    messages = as_json([chats.user(chats.picture(0))]) if path == costly.CHAT else [chats.user(image)]

    def alive():
        return sum(type(value) in (ChatBody, Media) for value in gc.get_objects())

    with in_process(mllama) as client, gc_control.paused():
        before = alive()
        for stream in (False, True):
            assert client.post(
                path, json={"messages": messages, "max_tokens": 2, "stream": stream}
            ).is_success
        wait_for(lambda: alive() <= before, 5)


def test_a_long_recording_queues_only_a_few_windows_at_a_time(checkpoint):
    with LLM(checkpoint("whisper-tiny"), device="cpu", dtype="float32") as llm:
        engine = llm._engine
        prompt = {"multi_modal_data": {"audio": (chats.sound(0, 40), 16000)}}
        request = engine.processor.from_prompt(
            prompt, SamplingParams(n=4, seed=0, max_tokens=3, min_tokens=3)
        )
        result, most = engine.add(request), 0
        while engine.has_work:
            most = max(most, engine.core.counters()["running"] + engine.core.counters()["waiting"])
            engine.step()
    assert (len(request.windows) > 10, most, result.finished) == (True, 8, True)
    assert [len(output.token_ids) for output in result.outputs] == [3 * len(request.windows)] * 4


@pytest.mark.parametrize(("count", "is_paced"), [(4, False), (5, True)])
def test_many_streams_get_fewer_deltas_with_the_same_tokens(mllama, llm, monkeypatch, count, is_paced):
    for name, value in {"_UNPACED_ANSWERS": 4, "_DELTAS_A_SECOND": 1e-3, "_MAX_DELTA_SECONDS": 600}.items():
        monkeypatch.setattr(streams, name, value)
    params = SamplingParams(n=count, seed=0, max_tokens=12, ignore_eos=True)

    async def main():
        with closing(EngineClient(EngineConfig(model=mllama, **CPU))) as engine:
            engine.start()
            engine.wait_until_ready()
            return [x.output async for x in engine.submit([engine.processor.from_prompt("a", params)])]

    deltas = asyncio.run(main())
    for wanted in llm.generate("a", params)[0].outputs:
        own = [delta for delta in deltas if delta.index == wanted.index]
        whole = streams.join_deltas(own)
        assert (whole.text, whole.token_ids, len(own[0].token_ids)) == (wanted.text, wanted.token_ids, 1)
        assert (len(own) < 12) == is_paced
