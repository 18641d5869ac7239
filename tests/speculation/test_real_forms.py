"""This test counts the steps in which SmolVLM fills in forms. Run it with -s to see the figures."""

import asyncio
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.speculation.loads import forms
from hpu_mm import LLM, SamplingParams, StructuredOutputsParams
from hpu_mm.constraints.answer_rules import ChatStyle

pytestmark = [pytest.mark.real_weights, pytest.mark.slow]


def form(required=None, **fields):
    return {
        "type": "object",
        "properties": fields,
        "required": required or list(fields),
        "additionalProperties": False,
    }


TEXT, FLAG, COUNT = {"type": "string", "maxLength": 40}, {"type": "boolean"}, {"type": "integer"}
PART = form(kind=TEXT, color=TEXT)
FORMS = {
    "scene": form(main_object=TEXT, color=TEXT, is_outdoors=FLAG, object_count=COUNT),
    "sign": form(
        text=TEXT,
        shape={"enum": ["circle", "square", "triangle", "octagon"]},
        main_color={"enum": ["red", "green", "blue", "white"]},
        has_border=FLAG,
    ),
    "short keys": form(name=TEXT, color=TEXT, size=TEXT),
    "nested": form(subject=PART, background=PART, confidence={"type": "number"}),
    "optional": form(["main_object"], main_object=TEXT, color=TEXT, visible_text=TEXT, is_drawing=FLAG),
    "caption": form(
        title=TEXT,
        description=TEXT | {"maxLength": 160},
        tags={"type": "array", "items": TEXT, "maxItems": 3},
    ),
}
TOOLS = {
    "get_weather": form(["city", "unit"], city=TEXT, unit={"enum": ["celsius", "fahrenheit"]}, days=COUNT),
    "set_alarm": form(hour=COUNT, label=TEXT, repeats_daily=FLAG),
}
ORDERS = ["What is the weather in Paris, in celsius?", "Wake me at 7 every day for the gym."]


def requests_of(processor):
    """Returns the requests for each form, and for the tool calls."""

    def request(chat, schema=None, tools=None):
        structure = schema and StructuredOutputsParams(json=schema)
        params = SamplingParams(temperature=0, max_tokens=100, structured_outputs=structure)
        options, style = (
            {"add_generation_prompt": True, "tools": tools},
            ChatStyle(required=TOOLS if tools else ()),
        )
        draft = processor.draft_chat(chat, params, options, {"do_image_splitting": False}, style=style)
        return asyncio.run(processor.finish(draft))

    def about(name):
        picture = Image.open(Path(__file__).parents[2] / "examples" / name)
        question = {"type": "text", "text": "Look at the picture, and fill in the form as JSON."}
        return [{"role": "user", "content": [{"type": "image_pil", "image_pil": picture}, question]}]

    pictures = [about("house.png"), about("stop-sign.png")]
    tools = [{"type": "function", "function": {"name": name, "parameters": x}} for name, x in TOOLS.items()]
    return {name: [request(chat, schema) for chat in pictures] for name, schema in FORMS.items()} | {
        "receipt": [request(chat, params.structured_outputs.json) for [(chat, params)] in forms()],
        "tool calls": [request([{"role": "user", "content": order}], tools=tools) for order in ORDERS],
    }


def fill_in(speculation):
    """Returns the answers to each form, and the steps that they took, counting prefill's."""
    answers, steps = {}, {}
    options = {"device": "cpu", "dtype": "float32", "max_model_len": 1024, "speculative_config": speculation}
    with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", **options) as llm:
        engine = llm._engine
        for name, requests in requests_of(engine.processor).items():
            before = llm.stats()["steps"]
            for request in requests:
                result = engine.add(request)
                while engine.has_work:
                    engine.step()
                answers.setdefault(name, []).append(result.outputs[0].token_ids)
            steps[name] = llm.stats()["steps"] - before
    print(f"{speculation}: {steps}")
    return answers, steps


@pytest.fixture(scope="module")
def plain():
    return fill_in(None)


@pytest.mark.parametrize("num_drafts", [3, 4, 5])
def test_a_form_takes_at_most_half_of_the_steps(plain, num_drafts):
    answers, steps = fill_in({"method": "ngram", "num_speculative_tokens": num_drafts, "adaptive": False})
    assert answers == plain[0]
    # Each token of free text takes a step of its own, so the forms that are mostly text fall short.
    for name in ("scene", "sign", "nested", "optional", "tool calls"):
        assert steps[name] <= plain[1][name] / 2, name


def test_the_default_settings_keep_the_answers_and_save_steps(plain):
    answers, steps = fill_in({"method": "ngram"})
    assert answers == plain[0]
    assert sum(steps.values()) < sum(plain[1].values())
