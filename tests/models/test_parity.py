"""These tests compare what is particular to each vision family with that family's reference."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_mm import LLM
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.models import open_family
from hpu_mm.qa.references.phi3_v import PhiReference
from tests.support import chats, padded, reference
from tests.support.parity import assert_idle, assert_same_answers, chosen_logprobs

CPU = {"device": "cpu", "dtype": "float32", "max_model_len": 1024}


@pytest.mark.parametrize("name", ["mllama-tiny", "idefics3-tiny", "qwen2.5-vl-tiny", "phi3v-tiny"])
def test_pictures_of_odd_sizes(checkpoint, name):
    sizes = [(600, 9), (9, 600), (57, 56), (5, 5), (640, 480)]
    conversations = [[chats.user(chats.picture(1, size), "what?")] for size in sizes]
    answers = [reference.greedy(checkpoint(name), chat, chats.ANSWER_TOKENS) for chat in conversations]
    with LLM(checkpoint(name), **CPU) as llm:
        assert_same_answers(llm.chat(conversations, chats.GREEDY), answers)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("idefics3-tiny", {"do_image_splitting": False}),
        ("idefics3-tiny", {"size": {"longest_edge": 100}}),
        ("qwen2.5-vl-tiny", {"max_pixels": 4 * 28 * 28}),
        ("qwen2.5-vl-tiny", {"min_pixels": 40 * 28 * 28, "max_pixels": 40 * 28 * 28}),
        ("phi3v-tiny", {"num_crops": 2}),
    ],
)
def test_processor_settings(checkpoint, name, settings):
    folder, chat = checkpoint(name), [chats.user(chats.picture(1, (90, 60)), "what?")]
    answer = reference.greedy(folder, chat, chats.ANSWER_TOKENS, **settings)
    with LLM(folder, **CPU, mm_processor_kwargs=settings) as llm:
        assert_same_answers(llm.chat(chat, chats.GREEDY), [answer])


def test_fewer_tiles_keep_the_models_grid_numbers(mllama, expected):
    """The tall two-tile picture has grid id 3 in a processor that allows two tiles, but 5 in the model."""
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


@pytest.mark.parametrize(
    ("crops", "size", "tokens"),
    [(4, (336, 1344), 781), (16, (336, 5376), 2653), (4, (500, 500), 757), (16, (1024, 768), 1921)],
)
def test_phi_has_the_published_token_counts(checkpoint, crops, size, tokens):
    family = open_family(Checkpoint(str(checkpoint("phi3v-tiny"))), {"num_crops": crops})
    assert len(family.inputs["image"].prepare(chats.picture(0, size), {}, 0).slots) == tokens


def test_phi_reads_its_tags_by_number(checkpoint):
    a, b = chats.picture(1), chats.picture(2)
    asked = [
        ("<|image_1|>x<|image_2|>", [a, b]),
        ("<|image_2|>x<|image_1|>", [b, a]),
        ("<|image_1|><|image_1|>", [a, b]),
    ]
    prompts = [{"prompt": text, "multi_modal_data": {"image": images}} for text, images in asked]
    with LLM(checkpoint("phi3v-tiny"), device="cpu", mm_processor_kwargs={"num_crops": 1}) as llm:
        plain, swapped = llm.generate(prompts[:2], chats.GREEDY)
        assert plain.outputs[0].token_ids == swapped.outputs[0].token_ids
        assert llm.stats()["encoded_items"] == 2
        with pytest.raises(ValueError, match="exactly one for each"):
            llm.generate(prompts[2])


@pytest.mark.parametrize("open_llm", padded.BOTH)
def test_phi_turns_to_long_factors_as_a_sequence_passes_its_short_context(checkpoint, tmp_path, open_llm):
    """Each token must be the one that the reference gives for the whole sequence so far, without a cache."""
    folder = shutil.copytree(checkpoint("phi3v-tiny"), tmp_path / "short")
    config = json.loads((folder / "config.json").read_text()) | {"original_max_position_embeddings": 32}
    (folder / "config.json").write_text(json.dumps(config))
    model = PhiReference(folder, {}).model
    prompts = [{"prompt_token_ids": list(range(100, 100 + length))} for length in (20, 32, 33, 5)]
    with open_llm(folder, max_model_len=64, block_size=4, limit_mm_per_prompt={"image": 0}) as llm:
        results = llm.generate(prompts, chats.GREEDY)
        assert_idle(llm.stats())
    for result in results:
        ids, output = result.prompt_token_ids, result.outputs[0]
        for index, (token, logprob) in enumerate(zip(output.token_ids, chosen_logprobs(output), strict=True)):
            logits = model(torch.tensor([ids + output.token_ids[:index]])).logits[0, -1].detach()
            assert (token, logprob) == (
                logits.argmax(),
                pytest.approx(float(logits.log_softmax(-1).max()), abs=1e-3),
            )


def test_qwen_clamps_its_largest_image_to_the_context(checkpoint):
    settings = {"max_pixels": 16384 * 28 * 28}
    with LLM(
        checkpoint("qwen2.5-vl-tiny"), device="cpu", max_model_len=128, mm_processor_kwargs=settings
    ) as llm:
        for part in (chats.picture(0, (4000, 3000)), chats.video(0, 70, (56, 56))):
            with pytest.raises(ValueError, match=r"alone makes .* is 128; lower max_pixels"):
                llm.chat([chats.user(part)])
        assert llm.chat([chats.user(chats.picture(0))])[0].finished
