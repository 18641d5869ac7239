from dataclasses import replace

import pytest
from PIL import Image, ImageDraw

from hpu_mm import LLM, SamplingParams
from tests.support import chats, reference
from tests.support.parity import assert_close_in_bfloat16, assert_same_answers

pytestmark = pytest.mark.real_weights

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=1)
TILES = {"size": {"longest_edge": 1024}}


def disc(colour, size):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse((20, 20, 180, 180), colour)
    return image


def test_smolvlm():
    wide = disc("red", (420, 200))  # This makes two tiles and a global view.
    conversations = [[chats.user(wide, "What colour is the circle?")], [chats.user("Name a planet.")]]
    answers = [reference.greedy(SMOLVLM, chat, 8, **TILES) for chat in conversations]
    options = {"max_num_batched_tokens": 48, "block_size": 16}  # Prefill chunks end inside tiles.
    with LLM(SMOLVLM, device="cpu", dtype="float32", mm_processor_kwargs=TILES, **options) as llm:
        results = llm.chat(conversations, GREEDY)
        assert_same_answers(results, answers)
        assert "red" in results[0].outputs[0].text.lower()
        (again,) = llm.chat(conversations[0], SamplingParams(temperature=0, max_tokens=30))
        assert again.num_cached_tokens >= 192
        assert again.outputs[0].finish_reason == "stop"
        assert llm.stats()["encoded_items"] == 1


def test_smollm():
    conversations = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Hi")]
    with LLM(SMOLLM, device="cpu", dtype="float32") as llm:
        assert_same_answers(
            llm.chat(conversations, GREEDY), [reference.greedy(SMOLLM, c, 8) for c in conversations]
        )
    topics = "the sea", "a cat", "prime numbers", "Rome", "bread", "the moon", "chess", "rain"
    conversations = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in topics]
    longer = replace(GREEDY, max_tokens=24)  # A few uncertain tokens carry most of the error.
    with LLM(SMOLLM, device="cpu", dtype="bfloat16") as llm:
        assert_close_in_bfloat16(SMOLLM, conversations, llm.chat(conversations, longer))
