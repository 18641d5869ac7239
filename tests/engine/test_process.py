"""These tests cover the boundary between the caller's process and the engine's."""

import asyncio
import json
import os
import pickle
import queue
import random
import socket
import sys
from contextlib import ExitStack
from enum import Enum

import numpy as np
import psutil
import pytest
import torch

from hpu_mm import LLM, AsyncLLM, ConfigError, EngineError, SamplingParams, StructuredOutputsParams
from hpu_mm.engine.channel import Channel
from hpu_mm.engine.output_processor import OutputProcessor
from hpu_mm.engine.protocol import Abort, Add
from hpu_mm.media import Media, MediaPiece
from hpu_mm.request import Adapter, MediaSpan, Request
from hpu_mm.utils import shared_memory
from hpu_mm.utils.child_process import describe_exit
from tests.support import chats
from tests.support.serving import shared_mappings, wait_for

CPU = {"device": "cpu", "dtype": "float32", "max_model_len": 2048}


@pytest.fixture
def connected():
    """Yields a channel's sending end, a queue of what the other end receives, and one of unsent requests."""
    received, unsent = queue.SimpleQueue(), queue.SimpleQueue()
    left, right = socket.socketpair()
    sender = Channel(left, received.put, lambda error: None, lambda name, error: unsent.put(name))
    receiver = Channel(right, received.put, lambda error: None, lambda name, error: unsent.put(name))
    yield sender, received, unsent
    left.shutdown(socket.SHUT_RDWR)
    for channel in (sender, receiver):
        channel.finish_writing(5)


def media_of(size, seed=0):
    return Media((MediaPiece(np.random.default_rng(seed).integers(0, 256, (1, size), np.uint8)),))


def add(name, *items, adapter=None, tokens=3):
    spans = tuple(MediaSpan(item, 0, 1) for item in items)
    return Add(name, Request(tuple(range(tokens)), SamplingParams(), spans, adapter=adapter), 0.0, 0)


def test_messages_of_any_size_arrive_whole_and_in_order_and_leave_nothing_behind(connected):
    sender, received, _ = connected
    rng = random.Random(0)
    files = psutil.Process().num_fds()
    sizes = [1, 999, shared_memory.MIN_SHARED_BYTES - 1, shared_memory.MIN_SHARED_BYTES, 3_000_001]
    items = [media_of(size, seed) for seed, size in enumerate(sizes)]
    wanted = [item.pieces[0].tiles.tobytes() for item in items]
    choices = [(rng.sample(range(5), rng.randrange(4)), rng.choice([1, 200_000])) for _ in range(40)]
    for number, (chosen, tokens) in enumerate(choices):
        sender.send(add(str(number), *(items[index] for index in chosen), tokens=tokens))
        sender.send(Abort(str(number), 0))
    for number, (chosen, tokens) in enumerate(choices):
        request = received.get(timeout=30).request
        assert [span.media.pieces[0].tiles.tobytes() for span in request.spans] == [wanted[i] for i in chosen]
        assert (len(request.token_ids), received.get(timeout=30)) == (tokens, Abort(str(number), 0))
    assert [item.pieces[0].tiles.tobytes() for item in items] == wanted
    assert len(shared_mappings(os.getpid())) == 2
    assert psutil.Process().num_fds() <= files
    del items, request
    wait_for(lambda: not shared_mappings(os.getpid()), 10)


@pytest.mark.parametrize("width", [8, 40_000])
def test_an_adapters_bfloat16_tensors_cross_once(connected, width):
    sender, received, _ = connected
    factors = torch.randn(4, width).bfloat16(), torch.randn(4, width).bfloat16().T
    adapter = Adapter(b"key", {"q": factors})
    sender.send(add("a", adapter=adapter))
    sender.send(add("b", adapter=adapter))
    first, second = (received.get(timeout=30).request.adapter for _ in range(2))
    assert first is second
    assert all(map(torch.equal, first.factors["q"], factors))
    del adapter, first, second
    wait_for(lambda: not shared_mappings(os.getpid()), 10)


def test_a_request_that_cannot_be_shared_costs_only_itself(connected, monkeypatch):
    sender, received, unsent = connected

    def no_files_left():
        raise OSError(24, "Too many open files")

    monkeypatch.setattr(shared_memory, "_anonymous_file", no_files_left)
    sender.send(add("large", media_of(2**20)))
    sender.send(add("small", media_of(9)))
    assert (unsent.get(timeout=30), received.get(timeout=30).request_id) == ("large", "small")


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_request_that_cannot_be_loaded_costs_only_itself(connected):
    sender, received, unsent = connected
    sender.send(add("adapter", adapter=Adapter(b"", {"q": Unloadable()})))
    sender.send(add("request")._replace(client=Unloadable()))
    sender.send(add("sound"))
    assert [unsent.get(timeout=30), unsent.get(timeout=30)] == ["adapter", "request"]
    assert received.get(timeout=30).request_id == "sound"


def test_the_prompts_of_one_call_hold_a_token_list_once_on_each_side(connected, llm):
    sender, received, _ = connected
    processor = llm._processor
    outputs = OutputProcessor(processor.tokenizer, 512, lambda *arguments: sender.send(Add(*arguments)), None)
    params = SamplingParams(allowed_token_ids=[7, 8] * 50_000)
    sent = [processor.from_prompt(f"a {index}", params) for index in range(5)]
    for request in sent:
        outputs.add(request, 0.0, 0)
    arrived = [received.get(timeout=30).request for _ in sent]
    for requests in (sent, arrived):
        assert len({id(request.constraint.allowed_ids) for request in requests}) == 1
    assert len(pickle.dumps(arrived[0].params)) < 2000


def test_any_signal_has_a_description():
    assert list(map(describe_exit, (3, -9, -40))) == [
        "exited with status 3",
        "was killed by SIGKILL",
        "was killed by signal 40",
    ]


@pytest.mark.usefixtures("core_process")
def test_the_engines_process_gives_the_answers_of_llm(checkpoint, tmp_path, monkeypatch):
    """The caller's working directory, default socket timeout and own classes must not reach the engine."""
    model = checkpoint("qwen2.5-vl-tiny")
    (tmp_path / "numpy.py").write_text("raise SystemExit('the working directory shadows a module')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [path for path in sys.path if path])
    word = Enum("Word", {"A": "a"}, type=str).A  # Only this process knows the class.
    asked = [
        (chats.user(chats.picture(0, (400, 300)), "what?"), {"logprobs": 2, "prompt_logprobs": 1}),
        (chats.user("a"), {"n": 3, "stop": [word, "e"], "repetition_penalty": 1.2}),
        (chats.user("b"), {"n": 2, "structured_outputs": StructuredOutputsParams(regex="[0-9]{6}")}),
        (chats.user("c"), {"bad_words": [word], "logit_bias": {7: 3}}),
    ]
    asked = [([chat], SamplingParams(seed=1, max_tokens=30, **settings)) for chat, settings in asked]

    def summary(result):
        answers = [
            (x.text, x.token_ids, x.stop_reason, list(map(list, x.logprobs or ()))) for x in result.outputs
        ]
        return answers, [entry and list(entry) for entry in result.prompt_logprobs or ()], result.media

    async def last(results):
        return [result async for result in results][-1]

    async def served():
        async with AsyncLLM(model, **CPU) as engine:
            (core,) = (x for x in psutil.Process().children() if "hpu_mm.engine.process" in x.cmdline())
            results = await asyncio.gather(*(last(engine.chat(*pair)) for pair in asked))
        assert not core.is_running()
        with pytest.raises(EngineError, match="the engine is closed"):
            await anext(engine.generate("a"))
        return list(map(summary, results))

    with LLM(model, **CPU) as llm, ExitStack() as cleanup:
        socket.setdefaulttimeout(0.01)
        cleanup.callback(socket.setdefaulttimeout, None)
        assert asyncio.run(served()) == [summary(llm.chat(*pair)[0]) for pair in asked]


@pytest.mark.lengthy
@pytest.mark.usefixtures("core_process")
def test_an_error_at_start_up_keeps_its_type_and_leaves_no_process(mllama):
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match="device is hpu, but"):
        AsyncLLM(mllama, device="hpu")
    with pytest.raises(ValueError, match="no-such-folder"):
        AsyncLLM("/no-such-folder")
    assert psutil.Process().children() == before


@pytest.mark.lengthy
@pytest.mark.usefixtures("core_process")
def test_a_folder_gets_the_same_rows_from_a_process_and_from_a_thread(mllama, tmp_path, run, monkeypatch):
    (tmp_path / "scans").mkdir()
    for index in range(3):
        chats.picture(index).save(tmp_path / "scans" / f"{index}.png")

    def answers(output):
        flags = "--prompt=what?", "--max-tokens=8", "--dtype=float32", "--strict"
        assert run("generate", mllama, "--input", tmp_path / "scans", "--output", output, *flags)[0] == 0
        return [json.loads(line)["answer"] for line in output.read_text().splitlines()]

    from_a_process = answers(tmp_path / "a.jsonl")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    assert from_a_process == answers(tmp_path / "b.jsonl")
    assert len(set(from_a_process)) == 3
