"""These tests run the real SmolVLM in bfloat16 on the simulated card, from Python and through the server."""

import pytest
from PIL import Image

from tests.support import chats, on_card
from tests.support.serving import as_json, serving

pytestmark = [pytest.mark.card, pytest.mark.real_weights, pytest.mark.slow, pytest.mark.timeout(1500)]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
HOUSE, SIGN = (Image.open(on_card.ROOT / "examples" / f"{name}.png") for name in ("house", "stop-sign"))
QUESTIONS = {
    "house": [chats.user(HOUSE, "What building is in the picture?")],
    "stop": [chats.user(SIGN, "What word is on the sign?")],
    "red": [chats.user(HOUSE, SIGN, "What colour is the sign in the second picture?")],
}
SETTINGS = {
    "dtype": "bfloat16",
    "max_model_len": 256,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 128,
    "bucket_plan": on_card.ROOT / "cards/small/plan.json",
}


@pytest.mark.parametrize("mode", on_card.MODES)
def test_from_python(mode):
    media = {"mm_processor_kwargs": {"do_image_splitting": False}, "limit_mm_per_prompt": {"image": 2}}
    env = on_card.environment(mode, 2048)
    seen = on_card.scenario(
        "with_adapters", env, SMOLVLM, list(QUESTIONS.values()), None, **SETTINGS, **media
    )
    for word, result in zip(QUESTIONS, seen["results"], strict=True):
        assert word in result.outputs[0].text.lower()
    assert (seen["card"]["compilations"], seen["card"]["loose_kernels"]) == (0, 0)
    assert seen["peak"] <= seen["memory"].peak


@pytest.mark.parametrize("mode", on_card.MODES)
def test_through_the_server(mode):
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    flags += ["--mm-processor-kwargs=do_image_splitting=false", "--limit-mm-per-prompt=image=2"]
    with serving(SMOLVLM, *flags, env=on_card.environment(mode, 2048), start_seconds=1200) as server:
        for word, chat in QUESTIONS.items():
            ask = {"model": "m", "messages": as_json(chat), "temperature": 0, "max_tokens": 12}
            assert word in server.client.chat.completions.create(**ask).choices[0].message.content.lower()
        assert server.metric("hpu_mm:late_compilations_total") == 0
