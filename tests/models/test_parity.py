"""Every family gives the reference's answers on the CPU, however its steps are cut."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_mm import LLM
from tests.support import chats, reference
from tests.support.parity import assert_close_in_bfloat16, assert_idle, assert_same_answers

FAMILIES = ["mllama-tiny", "idefics3-tiny", "llama-tiny"]
CPU = {"device": "cpu", "dtype": "float32", "max_model_len": 192}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("chunk", "block"), [(1, 16), (3, 16), (7, 4), (16, 16), (50, 8), (2048, 128)])
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_any_chunk_size(checkpoint, expected, name, chunk, block, prefix_caching):
    options = {"max_num_batched_tokens": chunk, "block_size": block, "enable_prefix_caching": prefix_caching}
    with LLM(checkpoint(name), **CPU, **options) as llm:
        for _ in range(2):  # the second round meets warm caches
            assert_same_answers(llm.chat(chats.standard(name), chats.GREEDY), expected(name))
        assert bool(llm.stats()["cached_tokens"]) == prefix_caching
        assert_idle(llm.stats())


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("padded", [False, True])
def test_under_preemption(checkpoint, expected, tmp_path, name, prefix_caching, padded):
    options = {"block_size": 8, "max_num_batched_tokens": 32, "enable_prefix_caching": prefix_caching}
    if padded:
        plan = {"format": 1, "prefill": [[2, 16, 0], [4, 32, 24]], "decode": [[2, 16], [32, 25]]}
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        options["bucket_plan"] = tmp_path / "plan.json"
    with LLM(checkpoint(name), **CPU, num_gpu_blocks_override=25, **options) as llm:
        assert_same_answers(llm.chat(chats.standard(name), chats.GREEDY), expected(name))
        assert llm.stats()["preemptions"] > 0
        assert llm.stats()["late_compilations"] == 0
        assert_idle(llm.stats())


@pytest.mark.parametrize("name", FAMILIES)
def test_bfloat16(checkpoint, name):
    with LLM(checkpoint(name), **CPU | {"dtype": "bfloat16"}) as llm:
        results = llm.chat(chats.standard(name), chats.GREEDY)
    assert_close_in_bfloat16(checkpoint(name), chats.standard(name), results)


@pytest.mark.parametrize("name", FAMILIES[:2])
def test_pictures_of_odd_sizes(checkpoint, name):
    sizes = [(600, 9), (9, 600), (57, 56), (5, 5), (640, 480)]
    conversations = [[chats.user(chats.picture(1, size), "what?")] for size in sizes]
    answers = [reference.greedy(checkpoint(name), chat, chats.ANSWER_TOKENS) for chat in conversations]
    with LLM(checkpoint(name), **CPU) as llm:
        assert_same_answers(llm.chat(conversations, chats.GREEDY), answers)


@pytest.mark.parametrize("settings", [{"do_image_splitting": False}, {"size": {"longest_edge": 100}}])
def test_processor_settings(checkpoint, settings):
    folder, chat = checkpoint("idefics3-tiny"), [chats.user(chats.picture(1, (90, 60)), "what?")]
    answer = reference.greedy(folder, chat, chats.ANSWER_TOKENS, **settings)
    with LLM(folder, **CPU, mm_processor_kwargs=settings) as llm:
        assert_same_answers(llm.chat(chat, chats.GREEDY), [answer])


def test_fewer_tiles_keep_the_models_grid_numbers(mllama, expected):
    """The tall two-tile picture is grid 3 to a processor that allows two tiles, and 5 to the model."""
    with LLM(mllama, **CPU, mm_processor_kwargs={"max_image_tiles": 2}) as llm:
        assert_same_answers(llm.chat(chats.mixed_chats()[8], chats.GREEDY), expected("mllama-tiny")[8:])


def test_without_images_the_tower_is_not_needed(mllama, expected, tmp_path):
    folder = shutil.copytree(mllama, tmp_path / "text")
    for file in folder.glob("*.safetensors"):
        kept = {
            name: t.clone()
            for name, t in load_file(file).items()
            if "vision" not in name and "cross" not in name
        }
        save_file(kept, file)
    with LLM(folder, **CPU, limit_mm_per_prompt={"image": 0}) as llm:
        assert_same_answers(llm.chat(chats.mixed_chats()[1], chats.GREEDY), expected("mllama-tiny")[1:2])


def test_a_tower_whose_unused_tiles_differ(mllama, tmp_path):
    folder, generator = shutil.copytree(mllama, tmp_path / "tuned"), torch.Generator().manual_seed(0)
    for file in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name in (name for name in tensors if name.endswith("tile_embedding.weight")):
            tensors[name] = torch.randn(tensors[name].shape, generator=generator).bfloat16()
        save_file(tensors, file, metadata={"format": "pt"})
    conversations = chats.mixed_chats()[:3]
    answers = [reference.greedy(folder, chat, chats.ANSWER_TOKENS) for chat in conversations]
    with LLM(folder, **CPU) as llm:
        assert_same_answers(llm.chat(conversations, chats.GREEDY), answers)
