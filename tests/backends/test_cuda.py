"""These tests run the CUDA-graph back end. All but the first are skipped without a GPU."""

import json
import random

import pytest
import torch

from hpu_mm import LLM
from hpu_mm.backends.cuda import CudaGraphBackend
from hpu_mm.config import EngineConfig
from hpu_mm.errors import ConfigError
from hpu_mm.qa.doctor import examine
from hpu_mm.utils.numbers import cdiv
from tests.pooling.test_parity import assert_parity, every_schedule, workload  # noqa: F401 - one is a fixture
from tests.speculation.test_same_answers import check, drafted, plain_run  # noqa: F401 - these are fixtures
from tests.support import chats, checkpoints, scenarios
from tests.support.parity import assert_close_in_bfloat16, assert_idle, assert_same_answers
from tests.support.pooling.reference import EMBEDDERS, RERANKERS

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LAG_CYCLES = 2_000_000  # This is about a millisecond, and longer than the host takes to prepare a tiny step.


@pytest.fixture
def lagging(monkeypatch):
    """Delays each replay, so that the host runs ahead of a tiny model as it does of a large one."""
    replay = torch.cuda.CUDAGraph.replay

    def late_replay(graph):
        torch.cuda._sleep(LAG_CYCLES)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", late_replay)


@pytest.fixture
def options(name, tmp_path):
    length = chats.context(name)
    chunk = length // 4
    plan = {"format": 1, "prefill": [[1, chunk, 0], [2, chunk, length]], "decode": [[1, 4], [4, length]]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    return {
        "device": "cuda",
        "dtype": "float32",
        "max_model_len": length,
        "max_num_seqs": 4,
        "max_num_prefill_seqs": 2,
        "block_size": 16,
        "max_num_batched_tokens": chunk,
        "num_gpu_blocks_override": length // 4,
        "bucket_plan": str(tmp_path / "plan.json"),
    }


def test_a_missing_gpu_is_named(mllama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match=r"sees no GPU.*set device to cpu"):
        LLM(mllama, device="cuda")


@needs_gpu
@pytest.mark.parametrize("name", checkpoints.TINY.values())
def test_the_promises_hold(checkpoint, expected, name, options):
    rng = random.Random(0)
    with LLM(checkpoint(name), **options) as llm:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        assert_same_answers(llm.chat(chats.standard(name), chats.GREEDY), expected(name))
        asked = [chats.random_for(name, rng) for _ in range(20)]
        llm.chat(asked, [scenarios.random_params(rng) for _ in asked])
        assert_same_answers(llm.chat(chats.standard(name), chats.GREEDY), expected(name))
        assert llm.stats()["late_compilations"] == 0
        memory = llm._engine.core.report.memory
        assert torch.cuda.max_memory_reserved() <= memory.peak - memory.recipe_bytes
        assert_idle(llm.stats())


@needs_gpu
@pytest.mark.usefixtures("lagging")
@pytest.mark.parametrize("name", ["mllama-tiny", "gemma3-tiny", "qwen3.5-moe-tiny", "whisper-tiny"])
@pytest.mark.parametrize("form", ["in_place", "gather"])
def test_a_host_that_runs_ahead_changes_no_answer(checkpoint, expected, name, options, form):
    """Each chat comes twice, and the cache holds only the longest, so blocks are copied, moved and reused."""
    asked, answers = ([x for x in each for _ in range(2)] for each in (chats.standard(name), expected(name)))
    longest = max(len(answer.prompt_ids) for answer in answers) + chats.ANSWER_TOKENS
    options |= {"max_model_len": longest, "block_size": 4, "num_gpu_blocks_override": cdiv(longest, 4)}
    with LLM(checkpoint(name), decode_attention=form, **options) as llm:
        assert_same_answers(llm.chat(asked, chats.GREEDY), answers)
        assert llm.stats()["preemptions"] > llm.stats()["late_compilations"] == 0


@needs_gpu
@pytest.mark.usefixtures("lagging")
@pytest.mark.parametrize(
    "drafter", ["mllama-tiny ngram", "qwen3.5-tiny draft_model", "eagle3-redhat", "mtp-dense", "assistant-e"]
)
def test_drafts_change_no_answer(check, drafter):  # noqa: F811
    check(drafter, device="cuda")


@needs_gpu
@pytest.mark.usefixtures("lagging")
@pytest.mark.parametrize("name", EMBEDDERS + RERANKERS)
def test_vectors_and_scores_match(checkpoint, workload, name, record_property):  # noqa: F811
    contents, wanted = workload(name)
    seen = every_schedule(checkpoint(name), contents, device="cuda", num_gpu_blocks_override=512)
    assert_parity(seen, wanted, record_property)
    assert seen["stats"]["late_compilations"] == 0


@needs_gpu
@pytest.mark.parametrize("name", ["mllama-tiny"])
def test_late_captures_are_counted_and_change_no_answer(checkpoint, expected, name, options, monkeypatch):
    monkeypatch.setenv("VLLM_SKIP_WARMUP", "true")
    with LLM(checkpoint(name), **options) as llm:
        assert_same_answers(llm.chat(chats.standard(name), chats.GREEDY), expected(name))
        assert llm.stats()["late_compilations"] > len(llm.stats()["late_buckets"]) > 0


@needs_gpu
@pytest.mark.parametrize("name", ["mllama-tiny"])
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_bfloat16(checkpoint, name, options, enforce_eager):
    with LLM(checkpoint(name), enforce_eager=enforce_eager, **options | {"dtype": "bfloat16"}) as llm:
        results = llm.chat(chats.standard(name), chats.GREEDY)
    assert_close_in_bfloat16(checkpoint(name), chats.standard(name), results)


@needs_gpu
def test_a_result_survives_the_replay_of_another_graph():
    """The second graph is captured into memory that the first uses for its temporaries."""
    backend = CudaGraphBackend(torch.float32)
    first = backend.graph(lambda x: ((x + 1) * 2 + 3).sum())
    second = backend.graph(lambda x: x * 5)
    ones = backend.upload(torch.ones(128))
    first(ones)
    second(ones)
    result = second(backend.upload(torch.full((128,), 4.0)))
    total = first(ones)
    assert backend.download(result).tolist() == [20] * 128
    assert backend.download(total) == 7 * 128
    assert backend.compilations() == 2


@needs_gpu
def test_a_download_does_not_wait_for_later_work():
    backend = CudaGraphBackend(torch.float32)
    double = backend.graph(lambda x: 2 * x)
    double(backend.upload(torch.ones(4)))
    torch.cuda._sleep(10 * LAG_CYCLES)
    result = double(backend.upload(torch.full((4,), 3.0)))
    torch.cuda._sleep(500 * LAG_CYCLES)
    assert backend.download(result).tolist() == [6] * 4
    assert not torch.cuda.current_stream().query()


@needs_gpu
def test_the_doctors_probes_pass():
    _, checks = examine(EngineConfig(model="none", device="cuda"))
    assert [(x.name, x.detail) for x in checks if x.status != "passed"] == []
    assert "graph replay" in [x.name for x in checks]


@needs_gpu
def test_several_ranks_are_refused(mllama):
    with pytest.raises(ConfigError, match="one GPU"):
        LLM(mllama, device="cuda", tensor_parallel_size=2)
