"""These tests compare the Numba kernels with torch in float32, on the same rounded inputs.

The native and the widening kernels both run on any processor.
"""

import os
import platform
import subprocess
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm import LLM, SamplingParams
from hpu_mm.backends import cpu
from hpu_mm.backends.attention import AttentionInputs, BlockTable, KVCache, Slots
from hpu_mm.backends.cpu import loops, tape, tasks
from hpu_mm.backends.cpu.attention import ExactAttention
from hpu_mm.backends.cpu.kernels import TorchKernels
from hpu_mm.backends.cpu.native import NativeKernels
from hpu_mm.backends.cpu.pool import Pool
from hpu_mm.backends.cpu.replay import Replay
from hpu_mm.backends.cpu.widening import WideningKernels
from hpu_mm.backends.kernels import quick_gelu, tanh_gelu
from hpu_mm.qa import run_card
from hpu_mm.spec import AttentionSpec
from tests.support import chats

THEIRS = TorchKernels()
SIZES = st.integers(1, 40)


@pytest.fixture(scope="module", params=[NativeKernels, WideningKernels])
def ours(request):
    return request.param()


@pytest.fixture
def in_the_engine(ours, monkeypatch):
    monkeypatch.setattr(cpu, "bfloat16_kernels", type(ours))


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def cast(inputs, dtype):
    """Casts each tensor among `inputs` to `dtype`, and keeps its strides."""
    return [
        torch.empty_strided(x.shape, x.stride(), dtype=dtype).copy_(x) if isinstance(x, torch.Tensor) else x
        for x in inputs
    ]


def assert_close(found, wanted):
    exactness = (
        {"rtol": 2**-7, "atol": 1e-3} if found.dtype == torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-4}
    )
    torch.testing.assert_close(found.float(), wanted, **exactness)


def assert_same(ours, name, *inputs):
    wanted = getattr(THEIRS, name)(*cast(inputs, torch.float32))
    assert_close(getattr(ours, name)(*cast(inputs, ours.activation_dtype)), wanted)


@given(SIZES | st.just(250), st.integers(1, 150), st.sampled_from([32, 40, 96, 576]), st.booleans())
def test_linear(ours, rows, outputs, inputs, biased):
    x = random(rows, inputs + 1)[:, 1:]
    weight = random(outputs, inputs)
    bias = random(outputs) if biased else None
    own_x, own_bias = cast((x, bias), ours.activation_dtype)
    wanted = THEIRS.linear(*cast((x, weight, bias), torch.float32))
    assert_close(ours.linear(own_x, ours.pack_weight(weight), own_bias), wanted)


@pytest.mark.parametrize("rows", [2, 5, 9, 32])
def test_a_row_of_a_thin_matmul_does_not_depend_on_the_other_rows(ours, rows):
    x, weight = random(rows, 576).to(ours.activation_dtype), ours.pack_weight(random(301, 576))
    alone = [ours.linear(row[None], weight, None) for row in x]
    assert torch.equal(ours.linear(x, weight, None), torch.cat(alone))


def test_argmax_takes_the_first_of_equal_logits(ours):
    logits = random(4, 1000).round().to(ours.activation_dtype)[:, :-1]
    logits[1, 7:] = -torch.inf
    logits[2] = -2e30
    torch.testing.assert_close(ours.argmax(logits), THEIRS.argmax(logits))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 4001, 64), (17, 4001, 64), (801, 190, 33), (101, 300, 1601)]
)
def test_linear_over_several_tasks_and_blocks(threads, rows, outputs, inputs):
    kernels = WideningKernels()
    kernels._threads = threads
    x, weight, bias = random(rows, inputs).float(), random(outputs, inputs), random(outputs).float()
    wanted = THEIRS.linear(x.double(), weight.double(), bias.double()).float()
    assert_close(kernels.linear(x, kernels.pack_weight(weight), bias), wanted)


@given(SIZES, st.integers(1, 5), st.sampled_from([2, 24, 64, 80]))
def test_norm_rotation_and_gate(ours, tokens, heads, dim):
    x, angles = random(tokens, heads + 2, dim)[:, 1:-1], random(tokens, 1, dim // 2).repeat(1, 1, 2)
    assert_same(ours, "rms_norm", x, random(dim), 1e-5)
    assert_same(ours, "apply_rope", x, angles.cos(), angles.sin())
    assert_same(ours, "act_and_mul", 30 * x.flatten(1), torch.nn.functional.silu)


@pytest.mark.parametrize("activation", [torch.nn.functional.gelu, tanh_gelu, quick_gelu, torch.relu])
def test_activations(activation):
    x = torch.cat((torch.linspace(-12, 12, 998), torch.tensor([-1e4, 1e4, 0]))).view(7, 11, 13)
    torch.testing.assert_close(
        WideningKernels().activate(x.clone(), activation), activation(x), rtol=1e-5, atol=1e-5
    )


@pytest.mark.lengthy
@given(
    st.integers(16, 140),
    st.integers(1, 210),
    st.integers(1, 3),
    st.sampled_from([12, 64, 80]),
    st.sampled_from(["", "causal", "keys", "dense"]),
)
def test_attention_of_many_queries(ours, count, length, group, dim, masking):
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
    found = ours.attention(*cast((query, keys, values, mask), ours.activation_dtype), masking == "causal")
    torch.testing.assert_close(found.float(), wanted, rtol=2**-7, atol=2**-6)


@given(
    st.lists(SIZES | st.integers(120, 300), min_size=1, max_size=5),
    st.integers(1, 3),
    st.integers(1, 7),
    st.sampled_from([1, 5, 16, 200]),
    st.randoms(),
)
def test_attention_over_scattered_blocks(ours, lengths, kv_heads, group, block_size, rng):
    blocks = 3 + max(lengths) // block_size
    cache = random(2, blocks * block_size, kv_heads, 64)
    entries = [
        (block, min(block_size, length - index * block_size), row, row + 1)
        for row, length in enumerate(lengths)
        for index, block in enumerate(rng.sample(range(blocks), -(-length // block_size)))
    ]
    table = BlockTable(*torch.tensor([*entries, (0, 0, 0, 0)]).T.contiguous())
    query = (3 * random(len(lengths), kv_heads * group + 1, 64))[:, 1:]

    def attend(kernels, query, cache):
        attention = ExactAttention(AttentionSpec("media", kv_heads, 64), kernels)
        metadata = attention.prepare(AttentionInputs(True, len(lengths), block_size, table))
        assert bool(metadata.paged) == (kernels is ours)
        return attention(query, None, None, metadata, KVCache(*map(Slots, cache)))

    wanted = attend(THEIRS, query.float(), [x.float() for x in cache])
    assert_close(attend(ours, *cast([query], ours.activation_dtype), cache), wanted)


@pytest.mark.parametrize("threads", [1, 4])
def test_a_task_starts_only_after_all_tasks_of_earlier_calls(threads):
    # Each call adds one half of `x` to the other, and the tasks of consecutive calls cover different ranges.
    x = torch.rand(2, 2**16, generator=torch.Generator().manual_seed(0))
    wanted, words = x.clone(), []
    for index in range(60):
        target, source = index % 2, 1 - index % 2
        wanted[target] += wanted[source]
        words += tasks.encode(loops.add, 2**16, 2**16 // (1 + index % 5), (x[target], x[source], x[target]))
    program, counters = np.array(words), np.zeros(64, np.int64)
    tasks._work(program[:0], counters.copy())  # This compiles the loop, so that the threads start together.
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda _: tasks._work(program, counters), range(threads)))
    assert torch.equal(x, wanted)


def test_a_pool_reuses_a_buffer_only_after_its_last_view_has_died():
    pool = Pool()
    view = pool.empty((4, 8), torch.float32)[0]
    address = view.data_ptr()
    other = pool.empty((4, 8), torch.float32)
    assert other.data_ptr() != address
    del view
    assert pool.empty((64,), torch.bfloat16).data_ptr() == address


def test_a_pool_drops_free_buffers_beyond_its_limit():
    pool = Pool(max_free_bytes=1000)
    for size in (400, 401, 402, 403, 402):
        pool.empty((size,), torch.uint8)
    assert pool.allocated_bytes == 400 + 401 + 402 + 403
    pool.empty((400,), torch.uint8)
    assert pool.allocated_bytes == 2 * 400 + 401 + 402 + 403


def residual_layers(kernels, count):
    weight = kernels.pack_weight(random(64, 64) / 8)
    gain = random(64).to(kernels.activation_dtype)

    def layers(x):
        for _ in range(count):
            x = x + kernels.linear(kernels.rms_norm(x, gain, 1e-5), weight, None)
        return x

    return layers


def test_the_memory_of_a_recording_does_not_grow_with_its_layers(ours):
    x, y = random(2, 3, 64).to(ours.activation_dtype)
    sizes = []
    for count in (3, 12):
        replay = Replay(ours, layers := residual_layers(ours, count))
        replay(x.clone())
        assert torch.equal(replay(y), layers(y))
        sizes.append(replay._tape.pool.allocated_bytes)
    assert sizes[0] == sizes[1] <= 4 * x.nbytes


@pytest.mark.parametrize(
    "read",
    [
        lambda kernels, x: x.sin(),
        lambda kernels, x: x.T.reshape(3, 64),
        lambda kernels, x: x.T.contiguous().view(3, 64),
        lambda kernels, x: x.mul_(2),
        lambda kernels, x: kernels.forbid_replay() or x * x.tolist()[0][0],
    ],
)
def test_torch_sees_the_results_of_the_kernels_that_a_recording_defers(ours, read):
    layers = residual_layers(ours, 2)

    def step(x):
        return layers(read(ours, layers(x)))

    with torch.inference_mode():
        replay = Replay(ours, step)
        for x in random(2, 3, 64).to(ours.activation_dtype):
            assert torch.equal(replay(x.clone()), step(x))


def test_a_step_that_would_keep_too_much_memory_is_not_replayed(ours, monkeypatch):
    x = random(3, 64).to(ours.activation_dtype)
    monkeypatch.setattr(tape, "_MAX_KEPT_BYTES", x.nbytes)
    layers = residual_layers(ours, 2)
    replay = Replay(ours, lambda x: layers(x).sin())
    replay(x)
    assert not replay._tape.calls
    assert torch.equal(replay(2 * x), layers(2 * x).sin())


@pytest.mark.usefixtures("in_the_engine")
def test_all_the_layers_of_a_decode_step_replay_as_one_program(checkpoint):
    with LLM(checkpoint("llama-wide-heads"), device="cpu") as llm:
        llm.generate(["Hello"] * 12, SamplingParams(max_tokens=3, ignore_eos=True))
        graphs = llm._engine.core.executor.worker.runner.graphs._graphs.values()
        assert graphs
        for graph in graphs:
            assert sum(isinstance(call, array) for call in graph._tape.calls) == 1


@pytest.mark.usefixtures("in_the_engine")
@pytest.mark.parametrize(
    "name", ["llama-wide-heads", pytest.param("qwen3.5-text-tiny", marks=pytest.mark.lengthy)]
)
def test_a_replayed_step_is_exactly_the_step(checkpoint, monkeypatch, name):
    folder, asked = checkpoint(name), chats.text_chats()
    params = [
        SamplingParams(temperature=0, max_tokens=4 * n, ignore_eos=True, logprobs=1) for n in range(1, 9)
    ]

    def answers():
        with LLM(folder, device="cpu", block_size=4) as llm:
            results = llm.chat(asked, params)
            graphs = llm._engine.core.executor.worker.runner.graphs._graphs
            return [result.outputs for result in results], sum(
                bool(graph._tape.calls) for graph in graphs.values()
            )

    replayed, count = answers()
    monkeypatch.setattr(cpu, "_MAX_REPLAYED_ROWS", 0)
    assert (replayed, 0) == answers()
    assert count > 4


@pytest.mark.lengthy
@pytest.mark.usefixtures("in_the_engine")
def test_a_model_on_these_kernels_is_within_the_references_noise(checkpoint, tmp_path):
    (tmp_path / "card.yaml").write_text(
        f"model: {checkpoint('llama-wide-heads')}\nblock_size: 4\ndevice: cpu"
    )
    run_card(tmp_path / "card.yaml", ["parity", "invariance"]).assert_passed(strict=True)


@pytest.mark.slow
def test_a_kernel_from_the_disk_cache_gives_the_bits_of_a_fresh_one(tmp_path):
    code = """
import torch
from hpu_mm.backends.attention import KVCache, Slots
from hpu_mm.backends.cpu.widening import WideningKernels
torch.manual_seed(0)
cache = KVCache(*(Slots(torch.randn(896, 3, 64).bfloat16()) for _ in range(2)))
query, blocks, rows = torch.randn(1, 9, 64), torch.arange(7), torch.tensor([[0, 883]])
print(WideningKernels().read_blocks(query, cache, blocks, rows, 128).tolist())
"""
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    fresh, cached = (subprocess.check_output([sys.executable, "-c", code], env=env) for _ in range(2))
    assert fresh == cached


@pytest.mark.slow
def test_a_short_first_prompt_does_not_break_the_kernel_cache(checkpoint, tmp_path):
    """Checks that a second process can compile prefill attention against the first one's Numba cache."""
    code = "import sys, hpu_mm; print(hpu_mm.LLM(sys.argv[1]).generate(sys.argv[2])[0].finished)"
    # Haswell has no bfloat16 instructions.
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "haswell"}
    if platform.machine() != "x86_64":
        del env["NUMBA_CPU_NAME"]
    for prompt in ("Hello", "Hello " * 40):
        command = [sys.executable, "-c", code, checkpoint("llama-tiny"), prompt]
        assert subprocess.check_output(command, env=env, text=True) == "True\n"


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("rows", [(65,), (3, 40)])
def test_a_large_float32_matmul_keeps_its_precision(rows, has_bias):
    """The matmul is large enough for oneDNN, and its input is a strided view, as a split projection's is."""
    torch.manual_seed(0)
    x, weight, bias = torch.randn(*rows, 2000)[..., 9:1033], torch.randn(1030, 1024), torch.randn(1030)
    expected = x.double() @ weight.double().T + bias * has_bias
    assert (THEIRS.linear(x, weight, bias if has_bias else None) - expected).abs().max() < 5e-4
