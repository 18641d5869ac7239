"""These tests run Qwen3.5, whose layers are recurrent in part, with FP8 weights and an FP8 KV cache."""

from dataclasses import replace

import pytest

from tests.support import chats, on_card, reference, scenarios
from tests.support.checkpoints.qwen3 import unstack_experts
from tests.support.padded import exact_llm, padded_llm
from tests.support.parity import assert_same_answers
from tests.support.weights import fp8

NAME = "qwen3.5-moe-tiny"
CHATS = [chats.standard(NAME)[index] for index in (1, 2, 6)]
SCORED = replace(chats.GREEDY, logprobs=20)
LIMITS = {"dtype": "float32", "max_model_len": 128, "block_size": 32, "max_num_seqs": 2}
ROUNDED = {"weights": True, "inputs": "token"}


@pytest.fixture(scope="module")
def published(checkpoint, tmp_path_factory):
    """Returns an FP8 checkpoint in Qwen's layout, and a float32 one of the same values.

    The experts come one by one with block scales, and the config lists every unconverted module by name.
    """
    root, tensors = tmp_path_factory.mktemp("published"), fp8.tensors_of(checkpoint(NAME))
    unstack_experts(tensors)
    narrow, plain = fp8.write("fp8-block", fp8.save(checkpoint(NAME), root / "source", tensors), root)
    stored = fp8.tensors_of(narrow)
    kept = [name.removesuffix(".weight") for name, t in stored.items() if t.dim() > 1 and t.dtype != fp8.FP8]
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": fp8.BLOCK}
    config["modules_to_not_convert"] = [name for name in kept if not name.endswith("_scale_inv")]
    assert "model.language_model.layers.0.linear_attn.in_proj_a" in kept
    assert stored["mtp.layers.0.mlp.experts.0.up_proj.weight"].dtype == fp8.FP8
    return fp8.save(narrow, root / "listed", stored, quantization_config=config), plain


def assert_only_rounded(plain, results, **rounding):
    ours, theirs = fp8.errors(plain, CHATS, results, **rounding)
    assert 0.2 * theirs < ours <= 1.5 * theirs


@pytest.mark.lengthy
def test_two_ranks_give_the_dequantized_models_answers(published):
    folder, plain = published
    with exact_llm(folder, tensor_parallel_size=2, max_model_len=128) as llm:
        results = llm.chat(CHATS, chats.GREEDY)
    assert_same_answers(results, [reference.greedy(plain, chat, chats.ANSWER_TOKENS) for chat in CHATS])


@pytest.mark.lengthy
def test_quantizing_while_loading(checkpoint):
    results = padded_llm(checkpoint(NAME), quantization="fp8", **LIMITS).chat(CHATS, SCORED)
    assert_only_rounded(checkpoint(NAME), results, **ROUNDED)


@pytest.mark.lengthy
def test_an_fp8_cache_rounds_only_the_keys_and_values(checkpoint):
    """This model is dense, since the few tokens whose experts change would outweigh a cache's small error."""
    folder = checkpoint("qwen3.5-tiny")
    results = padded_llm(folder, kv_cache_dtype="fp8", **LIMITS).chat(CHATS, SCORED)
    assert_only_rounded(folder, results, cache=True)


@pytest.mark.card
@pytest.mark.parametrize("mode", on_card.COSTLY_MODES)
def test_a_card_runs_the_published_layout_with_an_fp8_cache(published, mode):
    folder, plain = published
    options = LIMITS | {"kv_cache_dtype": "fp8"}
    plan = on_card.ROOT / "cards/small/plan.json"
    seen = on_card.scenario(
        "answers", on_card.environment(mode), folder, CHATS, SCORED, bucket_plan=plan, **options
    )
    assert_only_rounded(plain, seen["results"], **ROUNDED, cache=True)
    assert (seen["card"]["compilations"], seen["card"]["cpu_fallbacks"]) == (0, 0)
    assert scenarios.report("plan", folder, options)["weights_bytes"] == seen["weights_bytes"]
