"""These tests check that an adapter which is merged while loading gives peft's answers."""

import json

import pytest
import torch

from hpu_mm import ModelError
from hpu_mm.qa import run_card
from tests.support import chats
from tests.support.padded import exact_llm
from tests.support.parity import assert_same_answers
from tests.support.weights import adapters, fp8
from tests.support.weights.adapters import EVERY_MAP, TEXT, TOWER

BOTH_TABLES = ["embed_tokens", "lm_head"]
CASES = {
    "patterns": (
        "mllama-tiny",
        {"target_modules": EVERY_MAP, "use_rslora": True, "rank_pattern": {"v_proj": 2}}
        | {"alpha_pattern": {r"layers\.0\..*_proj": 1, "q_proj": 9}},
    ),
    "dora": ("mllama-tiny", {"target_modules": f"{TOWER}|{TEXT}|.*embed_tokens", "use_dora": True}),
    "saved": (
        "mllama-tiny",
        {"target_modules": TEXT, "modules_to_save": ["multi_modal_projector", "lm_head"]},
    ),
    "biases": ("llama-tiny", {"target_modules": ["q_proj", "down_proj"], "bias": "all", "lora_bias": True}),
    "tied-head": ("llama-tiny", {"target_modules": ["lm_head"]}),
    "tied-embedding": ("llama-tiny", {"target_modules": ["embed_tokens"]}),
    "tied-saved": ("llama-tiny", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "tied-tokens": (
        "llama-tiny",
        {"target_modules": ["q_proj"], "trainable_token_indices": list(range(30, 330))},
    ),
    "kept-tie": ("llama-tiny", {"target_modules": BOTH_TABLES, "ensure_weight_tying": True}),
    "kept-tie-saved": (
        "llama-tiny",
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "whisper": ("whisper-tiny", {"target_modules": ["k_proj", "proj_out"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_what_peft_writes_is_merged(checkpoint, expected, tmp_path, case):
    name, options = CASES[case]
    asked = chats.standard(name)[:2]
    wanted = adapters.answers(adapters.write(checkpoint(name), tmp_path, **options), asked)
    assert wanted[0].logprobs != pytest.approx(expected(name)[0].logprobs, abs=0.01)
    assert_same_answers(exact_llm(checkpoint(name), merge_lora=tmp_path).chat(asked, chats.GREEDY), wanted)


@pytest.mark.lengthy
def test_an_adapter_with_old_names_brings_its_base_on_two_ranks(mllama, tmp_path):
    asked = chats.mixed_chats()[:2]
    wanted = adapters.answers(
        adapters.write(mllama, tmp_path, target_modules=EVERY_MAP, use_dora=True), asked
    )
    adapters.edit(tmp_path, adapters.with_old_names)
    with exact_llm(tmp_path, tensor_parallel_size=2) as llm:
        assert_same_answers(llm.chat(asked, chats.GREEDY), wanted)


def test_it_is_merged_before_quantizing(mllama, tmp_path):
    folder, plain = fp8.write("static", mllama, tmp_path)
    asked = chats.mixed_chats()[:2]
    wanted = adapters.answers(adapters.write(plain, tmp_path / "adapter", target_modules=TEXT), asked)
    assert_same_answers(exact_llm(folder, merge_lora=tmp_path / "adapter").chat(asked, chats.GREEDY), wanted)


def test_its_own_chat_template_wins(checkpoint, tmp_path):
    adapters.write(checkpoint("llama-tiny"), tmp_path, target_modules=["q_proj"])
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    assert exact_llm(tmp_path).chat([{"role": "user", "content": "hi"}])[0].prompt == "Q: hi A:"


def test_qa_compares_with_the_merged_model(checkpoint, tmp_path):
    adapters.write(checkpoint("llama-tiny"), tmp_path, target_modules=["q_proj", "lm_head"])
    (tmp_path / "card.yaml").write_text(json.dumps({"model": str(tmp_path), "workload": {"prompts": 2}}))
    run_card(tmp_path / "card.yaml", ["parity"], device="cpu", dtype="float32").assert_passed(strict=True)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"score.weight": torch.ones(2, 96)}, "score.weight, which fits no layer"),
        (
            {"model.embed_tokens.weight": torch.ones(520, 96)},
            r"as \[520, 96\], and this model has \[512, 96\]",
        ),
    ],
)
def test_a_tensor_that_fits_no_layer(checkpoint, tmp_path, extra, message):
    adapters.write(checkpoint("llama-tiny"), tmp_path, target_modules=["q_proj"])
    adapters.edit(
        tmp_path, lambda tensors: tensors | {f"base_model.model.{name}": t for name, t in extra.items()}
    )
    with pytest.raises(ModelError, match=message):
        exact_llm(tmp_path)


def test_a_base_in_another_format_names_the_way_out(mllama, tmp_path):
    base = fp8.save(mllama, tmp_path / "4bit", {}, quantization_config={"quant_method": "bitsandbytes"})
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    with pytest.raises(ModelError, match=r"bitsandbytes.* the adapter as merge_lora"):
        exact_llm(tmp_path)
