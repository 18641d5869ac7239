"""These tests cover how a group treats deaths and hangs. Its engines are threads, which restart quickly."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hpu_mm import LLM, AsyncLLM, DoesNotFitError, EngineError, SamplingParams
from hpu_mm.engine import protocol
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.engine.parallel import group, member
from hpu_mm.engine.parallel.stats import summed, without_process
from hpu_mm.engine.process import CoreThread
from tests.support import chats, scripted
from tests.support.serving import wait_for

CPU = {"device": "cpu", "dtype": "float32", "max_model_len": 2048}
TWO = CPU | {"data_parallel_size": 2}
SHORT = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}


@pytest.fixture
def cores(monkeypatch):
    """Runs each engine in a thread. `latest` has each engine's core, which starts once `gate` is open."""
    state = SimpleNamespace(latest={}, gate=threading.Event(), unfit=set())
    state.gate.set()

    class Core(CoreThread):
        def __init__(self, config, on_reply, variables, cpus):
            self.number, self.is_mute = int(variables["HPU_MM_ENGINE"]), False
            self._config, self._on_reply = config, on_reply
            super().__init__(self, lambda reply: self.is_mute or on_reply(reply))
            state.latest[self.number] = self

        def build_core(self):
            state.gate.wait()
            if self.number in state.unfit:
                raise DoesNotFitError("the weights do not fit")
            return EngineBuilder(self._config).build_core()

        def die(self):
            self._on_reply(protocol.Failed(EngineError("the card is on fire")))

    monkeypatch.setattr(member, "CoreProcess", Core)
    monkeypatch.setattr(group, "RESTART_DELAYS", (0, 0))
    monkeypatch.setattr("hpu_mm.engine.loop._HEARTBEAT_SECONDS", 0.02)
    yield state
    state.gate.set()


@pytest.fixture(scope="module")
def llama(checkpoint):
    return checkpoint("llama-tiny")


def by_engine(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    found = (x for family in families for x in family.samples if x.name == name)
    return [x.value for x in found if labels.items() <= x.labels.items()]


async def last(results):
    return [result async for result in results][-1]


def test_a_seeded_run_samples_as_one_engine_does_and_no_two_requests_sample_alike(cores, llama):
    params = SamplingParams(temperature=1.5, max_tokens=12, ignore_eos=True)

    async def answers():
        async with AsyncLLM(llama, seed=7, **TWO) as engine:
            results = [await last(engine.generate("a", params)) for _ in range(6)]
            assert all(x.stats["generated_tokens"] for x in engine._engine.engines)
            assert engine.stats()["generated_tokens"] == 72
        return [tuple(result.outputs[0].token_ids) for result in results]

    with LLM(llama, seed=7, **CPU) as llm:
        wanted = [tuple(result.outputs[0].token_ids) for result in llm.generate(["a"] * 6, params)]
    assert asyncio.run(answers()) == wanted
    assert len(set(wanted)) == 6


@pytest.mark.lengthy
def test_the_windows_of_a_recording_spread_and_join_in_order(cores, checkpoint):
    model = checkpoint("whisper-tiny")
    prompt = {"multi_modal_data": {"audio": (chats.sound(0, 12), 16000)}}
    params = SamplingParams(n=2, temperature=1, seed=0, max_tokens=3, min_tokens=3)
    settings = {"device": "cpu", "dtype": "float32"}

    async def answers():
        async with AsyncLLM(model, data_parallel_size=2, **settings) as engine:
            result = await last(engine.generate(prompt, params))
            assert [(x.load, x.stats["steps"] > 0) for x in engine._engine.engines] == [(0, True)] * 2
        return [output.token_ids for output in result.outputs]

    with LLM(model, **settings) as llm:
        assert asyncio.run(answers()) == [x.token_ids for x in llm.generate(prompt, params)[0].outputs]


@pytest.mark.lengthy
def test_a_death_ends_a_call_on_every_engine_and_no_counter_falls(cores, llama):
    with scripted.in_process(llama, **TWO) as client, ThreadPoolExecutor(1) as pool:
        assert client.post("/v1/completions", json=SHORT | {"prompt": ["a", "b"]}).is_success
        assert by_engine(client, "vllm:generation_tokens_total") == [3, 3]
        cores.gate.clear()
        cores.latest[1].is_mute = True
        body = SHORT | {"prompt": ["c", "d"], "max_tokens": 2000}
        reply = pool.submit(client.post, "/v1/completions", json=body)
        wait_for(lambda: by_engine(client, "vllm:num_requests_running")[0])
        cores.latest[1].die()
        assert reply.result().status_code == 503
        assert "engine 1 died and is restarting (the card is on fire)" in reply.result().text
        wait_for(lambda: by_engine(client, "vllm:num_requests_running") == [0, 0])
        assert by_engine(client, "vllm:request_success_total", finished_reason="abort") == [1, 0]
        assert by_engine(client, "vllm:request_success_total", finished_reason="error") == [0, 1]
        assert (by_engine(client, "hpu_mm:engine_up"), client.get("/health").status_code) == ([1, 0], 200)
        assert all(client.post("/v1/completions", json=SHORT).is_success for _ in range(3))

        cores.latest[0].die()
        wait_for(lambda: client.get("/health").status_code == 503)
        refused = client.post("/v1/completions", json=SHORT)
        assert (refused.status_code, "every engine is restarting" in refused.text) == (503, True)
        assert client.get("/live").status_code == 200

        cores.gate.set()
        wait_for(lambda: by_engine(client, "hpu_mm:engine_up") == [1, 1])
        assert client.post("/v1/completions", json=SHORT | {"prompt": ["e", "f"]}).is_success
        assert by_engine(client, "vllm:generation_tokens_total")[1] == 6
        assert by_engine(client, "hpu_mm:engine_restarts_total") == [1, 1]
        assert by_engine(client, "hpu_mm:queue_bytes") == [0]


def test_only_deaths_in_a_row_end_the_group(cores, llama, monkeypatch):
    with closing(AsyncLLM(llama, **TWO)) as llm:
        client, engine = llm._engine, llm._engine.engines[1]
        monkeypatch.setattr(group, "RECOVERY_SECONDS", 0)
        for restarts in range(1, 4):
            cores.latest[1].die()
            wait_for(lambda: engine.restarts == restarts and engine.is_serving)  # noqa: B023 - It runs now.
        cores.unfit.add(1)  # A restart that fails is a death too.
        cores.latest[1].die()
        wait_for(lambda: client.failure)
        with pytest.raises(
            EngineError, match=r"engine 1 has died 3 times in a row; .*: the weights do not fit"
        ):
            asyncio.run(last(llm.generate("a")))


def test_an_engine_that_cannot_start_is_not_tried_again(cores, llama):
    cores.unfit.add(1)
    with pytest.raises(DoesNotFitError, match=r"^engine 1: the weights do not fit$"):
        AsyncLLM(llama, **TWO)


@pytest.mark.lengthy
def test_a_silent_engine_gets_no_requests_and_is_then_replaced(cores, llama):
    with scripted.in_process(llama, worker_timeout=0.6, **TWO) as client, ThreadPoolExecutor(1) as pool:
        cores.latest[1].is_mute = True
        stuck = pool.submit(client.post, "/v1/completions", json=SHORT | {"prompt": ["a", "b"]})
        wait_for(lambda: by_engine(client, "vllm:generation_tokens_total")[0] == 3)
        threading.Event().wait(0.7)
        assert client.post("/v1/completions", json=SHORT | {"prompt": list("cdefgh")}).is_success
        assert "no step ended within 3 s" in stuck.result().text
        assert client.get("/live").status_code == 200
        wait_for(lambda: by_engine(client, "hpu_mm:engine_up") == [1, 1])
        assert by_engine(client, "hpu_mm:engine_restarts_total") == [0, 1]


def test_the_queue_has_room_for_every_engines_sequences(cores, llama):
    with scripted.in_process(llama, {"max_queue": 1}, max_num_seqs=2, **TWO) as client:
        assert client.post("/v1/completions", json=SHORT | {"prompt": ["a"] * 5}).is_success
        assert "the queue holds 5" in client.post("/v1/completions", json=SHORT | {"prompt": ["a"] * 6}).text


def test_statistics_add_up_by_their_kind():
    def stats(count, padding, *shapes):
        buckets = [
            {"phase": "decode", "shape": [x], "hits": count, "padding": {"rows": padding}} for x in shapes
        ]
        counts = dict.fromkeys(("steps", "running", "peak_prefill_seqs", "kv_blocks_free"), count)
        return counts | {"padding": {"decode": {"rows": padding}}, "buckets": buckets, "late_buckets": ["a"]}

    total = summed([without_process(stats(3, 0.5, 1, 2)), stats(4, 0.0, 2)])
    assert [total[key] for key in ("steps", "running", "peak_prefill_seqs", "kv_blocks_free")] == [7, 4, 4, 4]
    assert [(x["shape"], x["hits"]) for x in total["buckets"]] == [([2], 7), ([1], 3)]
    assert (total["padding"], total["late_buckets"]) == ({"decode": {"rows": 0.25}}, ["a", "a"])
