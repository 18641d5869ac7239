"""These tests count the tokens a step that published drafters reach. Run them with -s to see the figures."""

from dataclasses import replace

import pytest
from PIL import Image, ImageDraw, ImageFont

from hpu_mm import LLM, SamplingParams
from tests.support import chats
from tests.support.inputs.recordings import needs_speech, spoken

pytestmark = [pytest.mark.real_weights, pytest.mark.slow]

GREEDY = SamplingParams(temperature=0, max_tokens=96)
QUESTIONS = [
    "Why do leaves change colour in autumn?",
    "Write a Python function that reverses a linked list.",
    "Give me advice for a first job interview.",
    "Write a short letter that thanks a neighbour for watering my plants.",
    "A shop sells 3 pens for 6 dollars. What do 10 pens cost? Explain each step.",
    "Tell me a short story about a fox.",
]
SENTENCES = [
    "The library will be closed on Monday, and books that are due on that day can be returned on Tuesday.",
    "Thank you for your order. The parcel will leave our warehouse tomorrow morning.",
]


def drafting(model, drafter, **options):
    speculation = {"model": drafter, "num_speculative_tokens": 4, "adaptive": False}
    return LLM(model, device="cpu", speculative_config=speculation, **options)


def tokens_a_step(llm, label, run):
    """Returns the tokens that a row gains in a step of the target while `run` runs, counting prefill's."""
    before = llm.stats()
    run()
    tokens, accepted = (llm.stats()[x] - before[x] for x in ("generated_tokens", "spec_accepted_tokens"))
    print(f"{label}: {tokens / (tokens - accepted):.2f} tokens a step, over {tokens} tokens")
    return tokens / (tokens - accepted)


def test_smollm2():
    asked = [[chats.user(question)] for question in QUESTIONS]
    seeded = replace(GREEDY, temperature=0.7, seed=0)
    with drafting("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        assert tokens_a_step(llm, "SmolLM2, greedy", lambda: llm.chat(asked, GREEDY)) >= 2.2
        assert tokens_a_step(llm, "SmolLM2, temperature 0.7", lambda: llm.chat(asked, seeded)) >= 1.4


def test_a_smolvlm_that_sees_drafts_better_than_a_text_model():
    page = Image.new("RGB", (512, 512), "white")
    lines = (
        "The ferry to Oban\nleaves at nine.\nBicycles travel free,\nand dogs must stay\non the upper deck."
    )
    ImageDraw.Draw(page).text((20, 60), lines, "black", ImageFont.load_default(44), spacing=24)
    chat = [chats.user(page, "Transcribe all the text in this picture.")]
    options = {"mm_processor_kwargs": {"do_image_splitting": False}, "max_model_len": 512}

    def rate(drafter):
        with drafting("HuggingFaceTB/SmolVLM-500M-Instruct", f"HuggingFaceTB/{drafter}", **options) as llm:
            return tokens_a_step(llm, f"SmolVLM-500M with {drafter}", lambda: llm.chat(chat, GREEDY))

    assert rate("SmolVLM-256M-Instruct") > 1.5 * rate("SmolLM2-135M-Instruct")


@needs_speech
def test_whisper():
    recording, options = spoken(" ".join(SENTENCES)), {"dtype": "float32", "max_num_seqs": 2}
    with LLM("openai/whisper-base", device="cpu", **options) as llm:
        expected = llm.transcribe(recording, timestamps=True)
    with drafting("openai/whisper-base", "openai/whisper-tiny", **options) as llm:
        found = []
        rate = tokens_a_step(llm, "Whisper", lambda: found.append(llm.transcribe(recording, timestamps=True)))
    assert found[0].text == expected.text
    assert rate >= 2
