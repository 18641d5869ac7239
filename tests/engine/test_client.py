"""These tests cover what the step loop must not wait for, and what a served engine samples and reports."""

import asyncio
import threading

import pytest

from hpu_mm import AsyncLLM, SamplingParams, StructuredOutputsParams
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.constraints import grammars
from hpu_mm.models.mllama.tower import MllamaEncoder
from tests.support import chats, costly
from tests.support.scripted import in_process
from tests.support.serving import as_json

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
    real, masks = grammars.bits_of, []
    monkeypatch.setattr(grammars, "bits_of", lambda *args: masks.append(1) or real(*args))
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
