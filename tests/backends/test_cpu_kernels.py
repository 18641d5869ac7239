"""Our bfloat16 kernels against torch in float32, on the same rounded inputs."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm import LLM, SamplingParams
from hpu_mm.backends.base import KeyValues
from hpu_mm.backends.cpu.attention import ExactPages, Reading
from hpu_mm.backends.cpu.kernels import Bfloat16Kernels, TorchKernels
from hpu_mm.qa import run_card
from hpu_mm.runner import exact
from tests.support import chats

OURS, THEIRS = Bfloat16Kernels(), TorchKernels()
SIZES = st.integers(1, 40)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def assert_same(name, *inputs):
    wanted = getattr(THEIRS, name)(*(x.float() if isinstance(x, torch.Tensor) else x for x in inputs))
    torch.testing.assert_close(getattr(OURS, name)(*inputs).float(), wanted, rtol=2**-7, atol=1e-3)


@given(SIZES, st.integers(1, 150), st.sampled_from([32, 40, 96, 576]), st.booleans())
def test_linear(rows, outputs, inputs, biased):
    assert_same(
        "linear",
        random(rows, inputs + 1)[:, 1:],
        random(outputs, inputs),
        random(outputs) if biased else None,
    )


@given(SIZES, st.integers(1, 5), st.sampled_from([2, 24, 64, 80]))
def test_norm_rotation_and_gate(tokens, heads, dim):
    x, angles = random(tokens, heads + 2, dim)[:, 1:-1], random(tokens, 1, dim // 2).repeat(1, 1, 2)
    assert_same("rms_norm", x, random(dim), 1e-5)
    assert_same("rotate", x, angles.cos(), angles.sin())
    assert_same("gate", 30 * x.flatten(1), torch.nn.functional.silu)


@given(
    st.integers(16, 140),
    st.integers(1, 210),
    st.integers(1, 3),
    st.sampled_from([12, 64, 80]),
    st.sampled_from(["", "causal", "keys", "dense"]),
)
def test_attention_of_many_queries(count, length, group, dim, masking):
    length = count if masking == "causal" else length
    query = 2 * random(2, count, 2 * group, dim).transpose(1, 2)
    keys, values = random(2, 2, length, 2, dim).transpose(2, 3)
    shape = {"keys": (1, 1, 1, length), "dense": (2, 1, count, length)}.get(masking)
    mask = shape and torch.where(
        (random(*shape) > 0) | (torch.arange(length) == length - 1), random(*shape), -1e9
    )
    wanted = THEIRS.attention(
        query.float(), keys.float(), values.float(), shape and mask.float(), masking == "causal"
    )
    # The weights are rounded to bfloat16 before they meet the values, as in torch's own kernel.
    found = OURS.attention(query, keys, values, mask, masking == "causal")
    torch.testing.assert_close(found.float(), wanted, rtol=2**-7, atol=2**-6)


@given(
    st.lists(SIZES, min_size=1, max_size=4),
    st.integers(1, 3),
    st.integers(1, 7),
    st.sampled_from([1, 5, 16]),
    st.randoms(),
)
def test_attention_over_scattered_pages(lengths, kv_heads, group, page_size, rng):
    cache = KeyValues(*random(2, 40 * page_size, kv_heads, 64))
    readings = [
        Reading(i, i + 1, rng.sample(range(40), -(-n // page_size)), n) for i, n in enumerate(lengths)
    ]
    query, pages = (
        3 * random(len(lengths), kv_heads * group + 1, 64)[:, 1:],
        ExactPages(readings, page_size, True, torch.float32),
    )
    wanted = pages.read(THEIRS, query.float(), KeyValues(*(x.float() for x in cache)))
    torch.testing.assert_close(pages.read(OURS, query, cache).float(), wanted, rtol=2**-7, atol=1e-3)


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="this is that run")
def test_without_bfloat16_instructions():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        "linear or attention",
    ]
    done = subprocess.run(
        command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True
    )
    assert "3 passed" in done.stdout, done.stdout[-3000:]


def test_a_replayed_step_is_exactly_the_step(checkpoint, monkeypatch):
    folder, asked = checkpoint("llama-wide-heads"), chats.text_chats()
    params = [
        SamplingParams(temperature=0, max_tokens=4 * n, ignore_eos=True, logprobs=1) for n in range(1, 9)
    ]

    def answers():
        with LLM(folder, device="cpu", block_size=4) as llm:
            return llm.chat(asked, params), len(llm._engine.executor.worker.runner._forward._replays)

    replayed, count = answers()
    monkeypatch.setattr(exact, "_MOST_REPLAYED_ROWS", 0)
    assert (replayed, 0) == answers()
    assert count > 4


def test_a_model_on_these_kernels_is_within_the_references_noise(checkpoint, tmp_path):
    (tmp_path / "card.yaml").write_text(
        f"model: {checkpoint('llama-wide-heads')}\nblock_size: 4\ndevice: cpu"
    )
    run_card(tmp_path / "card.yaml", ["parity", "invariance"]).assert_passed(strict=True)
