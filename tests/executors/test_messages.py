"""These tests count the messages and bytes that reach ranks in other processes."""

import os
import socket
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np
import psutil
import pytest
import torch

from hpu_mm import LLM, SamplingParams, StructuredOutputsParams
from hpu_mm.executors.link import Link, Parcel
from hpu_mm.utils import shared_memory
from tests.support import chats
from tests.support.padded import exact_llm
from tests.support.parity import assert_same_answers

MEGABYTE = 2**20


@pytest.fixture
def sent(monkeypatch):
    """Records the size of every message that this process writes to a rank's socket."""
    sizes, real = [], Connection._send_bytes

    def send(connection, data):
        sizes.append(len(data))
        real(connection, data)

    monkeypatch.setattr(Connection, "_send_bytes", send)
    return sizes


@pytest.fixture(scope="module")
def two_ranks(mllama):
    with LLM(mllama, device="cpu", dtype="float32", tensor_parallel_size=2, max_model_len=256) as llm:
        yield llm


def set_overlap(worker, overlaps):
    worker.runner.backend.overlaps_steps = overlaps


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def llm(two_ranks, request, monkeypatch):
    core = two_ranks._engine.core
    core.executor.call(set_overlap, request.param)
    monkeypatch.setattr(core, "report", core.report._replace(overlaps_steps=request.param))
    return two_ranks


@pytest.mark.lengthy
def test_a_step_is_one_message_that_is_pickled_once(llm, sent, monkeypatch):
    pickled, real = [], shared_memory.dump
    monkeypatch.setattr(shared_memory, "dump", lambda value: pickled.append(value) or real(value))

    def totals(steps):
        del sent[:], pickled[:]
        llm.generate(["a", "b"], SamplingParams(max_tokens=steps, ignore_eos=True))
        return np.array([len(sent) / 2, len(pickled), sum(sent) / 2])

    messages, pickles, size = (totals(13) - totals(3)) / 10
    assert (messages, pickles) == (1, 3)  # The calls are `forward`, `sample` and `collect`.
    assert size < 1300


@pytest.mark.lengthy
def test_media_masks_and_penalties_give_the_answers_of_one_rank(llm, mllama, expected, sent, monkeypatch):
    monkeypatch.setattr(shared_memory, "MIN_SHARED_BYTES", 2**12)  # The tiny model's tiles are small.
    files = psutil.Process().num_fds()
    assert_same_answers(llm.chat(chats.mixed_chats(), chats.GREEDY), expected("mllama-tiny"))
    assert max(sent) < 2**13
    assert psutil.Process().num_fds() <= files

    plain = SamplingParams(seed=1, max_tokens=10, top_k=20, repetition_penalty=1.3)
    params = [plain, replace(plain, structured_outputs=StructuredOutputsParams(regex="[a-f]{3}[0-9]{4}"))]
    with exact_llm(mllama, max_model_len=256) as alone:
        ours, theirs = (
            [r.outputs[0].token_ids for r in x.generate(["a", "b"], params)] for x in (llm, alone)
        )
    assert ours == theirs


@pytest.mark.parametrize(
    "value",
    [np.arange(MEGABYTE, dtype=np.uint8), torch.ones(MEGABYTE).bfloat16(), os.urandom(MEGABYTE)],
    ids=["pixels", "adapter", "token masks"],
)
def test_a_large_value_is_written_once_for_all_ranks(value, sent):
    files = psutil.Process().num_fds()
    parcels = [Parcel("before"), Parcel(value), Parcel("after")]
    for _ in range(2):
        ours, theirs = map(Link, socket.socketpair())
        with ours, theirs:
            ours.send_parcels(parcels)
            before, found, after = theirs.recv_parcels()
        assert (before, after) == ("before", "after")
        assert found == value if isinstance(value, bytes) else (found == value).all()
    assert max(sent) < 1000
    del parcels
    assert psutil.Process().num_fds() <= files


def test_without_shared_memory_the_arrays_go_through_the_socket(monkeypatch):
    def refuse():
        raise OSError("too many open files")

    monkeypatch.setattr(shared_memory, "_anonymous_file", refuse)
    monkeypatch.setattr(shared_memory, "MIN_SHARED_BYTES", 16)
    ours, theirs = map(Link, socket.socketpair())
    with ours, theirs:
        ours.send_parcels([Parcel(np.arange(100))])
        assert theirs.recv_parcels()[0].tolist() == list(range(100))
