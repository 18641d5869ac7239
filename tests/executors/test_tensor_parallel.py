"""These tests run tensor parallelism in child processes, on the CPU and on simulated cards."""

import json
import math
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from hpu_mm import LLM, ConfigError, EngineError, ModelError, SamplingParams
from hpu_mm.backends.group import Group
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.config import EngineConfig
from hpu_mm.layers.weights import Split
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.runner.caches import BlockBytes
from hpu_mm.worker.model_loader import load_model
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, checkpoints, on_card, reference, scenarios
from tests.support.checkpoints.parts import tensor_shapes
from tests.support.parity import assert_idle, assert_same_answers
from tests.support.serving import wait_for

CONFIGS = Path(__file__).parents[1] / "support" / "configs"
CPU = {"device": "cpu", "dtype": "float32", "tensor_parallel_size": 2}
ENDLESS = SamplingParams(max_tokens=8000, ignore_eos=True)


def ranks_of(pid=None):
    return [
        child for child in psutil.Process(pid).children() if "hpu_mm.executors.processes" in child.cmdline()
    ]


@pytest.mark.slow
def test_four_ranks_give_the_references_answers(mllama, expected):
    with LLM(mllama, **CPU | {"tensor_parallel_size": 4}) as llm:
        assert_same_answers(llm.chat(chats.mixed_chats(), chats.GREEDY), expected("mllama-tiny"))
        assert_idle(llm.stats())
        assert len(ranks_of()) == 4
    assert not ranks_of()


@pytest.mark.lengthy
def test_ranks_may_share_a_kv_head(tmp_path):
    folder, conversations = checkpoints.build("llama-one-kv-head", tmp_path), chats.text_chats()[:2]
    with LLM(folder, **CPU) as llm:
        answers = [reference.greedy(folder, chat, chats.ANSWER_TOKENS) for chat in conversations]
        assert_same_answers(llm.chat(conversations, chats.GREEDY), answers)


def test_shares_are_padded_and_few_heads_are_copied():
    assert [Split(5, 2).share(rank, 2) for rank in range(2)] == [range(6), range(6, 12)]
    assert [Split(2, 8).share(rank, 4) for rank in range(4)] == [
        range(8),
        range(8),
        range(8, 16),
        range(8, 16),
    ]


@pytest.mark.card
@pytest.mark.parametrize("mode", on_card.COSTLY_MODES)
def test_two_cards(mllama, expected, tmp_path, mode):
    plan = {
        "format": 1,
        "prefill": [[2, 32, 99]],
        "decode": [[2, 99]],
        "encoder": [4],
        "cross_decode": [[2, 32]],
    }
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    options = {"max_model_len": 192, "max_num_seqs": 2, "max_num_batched_tokens": 32, "block_size": 32}
    options |= CPU | {"device": "hpu", "bucket_plan": tmp_path / "plan.json"}
    seen = on_card.scenario(
        "answers_on_ranks", on_card.environment(mode), mllama, chats.mixed_chats()[3:6], **options
    )
    assert_same_answers(seen["results"], expected("mllama-tiny")[3:6])
    assert seen["stats"]["late_compilations"] == 0  # The count is the maximum over all ranks.
    # Compile mode makes one graph for the embedding, and one per self-attention layer with its collectives.
    if mode == "compile":
        assert seen["launches"] == 1 + scenarios.layers_of(mllama) - 2


class Recording(TensorSource):
    def __init__(self):
        super().__init__()
        self.shapes, self.bytes_asked = {}, 0

    def read(self, name, shape, part):
        self.shapes[name], tensor = shape, super().read(name, shape, part)
        self.bytes_asked += 2 * tensor.numel()
        return tensor


def share_of(folder, rank, size):
    resolved = ResolvedConfig.read(EngineConfig(model=folder, tensor_parallel_size=size))
    backend, source = MetaBackend("bfloat16", 2**40, size, graphs=True), Recording()
    backend.group = Group(rank, size)
    load_model(resolved, backend, source)
    return source, BlockBytes.of(resolved.spec, 128, 2)


def test_a_rank_reads_and_holds_only_its_share(mllama):
    (whole, blocks), (half, half_blocks) = share_of(mllama, 0, 1), share_of(mllama, 1, 2)
    language = [sum(n for name, n in s.elements_read.items() if "language" in name) for s in (half, whole)]
    assert language[0] < 0.51 * language[1]
    assert half.bytes_asked == 2 * sum(half.elements_read.values())
    assert [2 * size for size in half_blocks] == list(blocks)


@pytest.mark.parametrize("size", [4, 8])
def test_every_published_tensor_of_90b_has_its_place(size):
    folder = CONFIGS / "llama-3.2-90b-vision"
    prefixes = {
        "model.language_model.": "language_model.model.",
        "model.": "",
        "lm_head.": "language_model.lm_head.",
    }
    source, _ = share_of(folder, size - 1, size)
    assert source.shapes == {name: tuple(shape) for name, shape in tensor_shapes(folder, prefixes).items()}
    assert source.bytes_asked < 1.02 * 2 * sum(map(math.prod, source.shapes.values())) / size


def test_other_sizes_are_refused(mllama):
    with pytest.raises(ConfigError, match="these sizes do: 1, 2, 4"):
        LLM(mllama, device="cpu", tensor_parallel_size=3)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("number", "message"),
    [
        (signal.SIGKILL, "rank 1: the worker process was killed by SIGKILL"),
        (signal.SIGSTOP, r"rank 1 did not finish [\w ]+ within 3 s"),
    ],
)
def test_a_rank_that_dies_or_hangs_is_named(mllama, number, message):
    with LLM(mllama, **CPU, worker_timeout=3) as llm:
        threading.Timer(
            0.5, max(ranks_of(), key=lambda rank: (rank.create_time(), rank.pid)).send_signal, [number]
        ).start()
        for _ in range(2):
            with pytest.raises(EngineError, match=message):
                llm.generate(["a", "b"], ENDLESS)
        assert not ranks_of()


@pytest.mark.lengthy
def test_a_rank_that_cannot_load_is_named(mllama, tmp_path):
    for file in mllama.glob("*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    with pytest.raises(ModelError, match=r"rank \d: .*lacks model-00001"):
        LLM(tmp_path, **CPU)
    assert not ranks_of()


@pytest.mark.lengthy
def test_no_rank_outlives_a_killed_parent(mllama):
    script = f"from hpu_mm import *; llm = LLM({str(mllama)!r}, **{CPU}); print(flush=True)"
    script += f"; llm.generate('a', {ENDLESS})"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        ranks = ranks_of(parent.pid)
        parent.kill()

    def is_alive(rank):
        with suppress(psutil.NoSuchProcess):
            return rank.status() != psutil.STATUS_ZOMBIE

    assert len(ranks) == 2
    wait_for(lambda: not any(map(is_alive, ranks)), 20)
