"""These tests cover FP8 checkpoints, quantization while loading, and the FP8 KV cache."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hpu_mm import LLM, ConfigError, ModelError
from hpu_mm.loading.tensor_sources import TensorFiles
from hpu_mm.qa import run_card
from tests.support import chats, checkpoints, on_card, reference
from tests.support.padded import BOTH, exact_llm
from tests.support.parity import assert_same_answers
from tests.support.weights import fp8

CHATS = [chats.mixed_chats()[index] for index in (0, 1, 2, 7)]
SCORED = replace(chats.GREEDY, logprobs=20)
PLAN = Path(__file__).parents[2] / "cards/small/plan.json"
SMALL = {"dtype": "float32", "max_model_len": 128, "block_size": 32, "max_num_seqs": 2, "bucket_plan": PLAN}
CONFIGS = Path(checkpoints.__file__).parents[1] / "configs"
UP = "language_model.model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def quantized(checkpoint, tmp_path_factory):
    return functools.cache(
        lambda form, name="mllama-tiny": fp8.write(form, checkpoint(name), tmp_path_factory.mktemp(form))
    )


def rounding_of(form):
    return {"weights": form == "fp8-block", "inputs": "static" if form in ("static", "modelopt") else "token"}


def assert_only_rounded(plain, conversations, results, **rounding):
    ours, theirs = fp8.errors(plain, conversations, results, **rounding)
    assert 0.2 * theirs < ours <= 1.5 * theirs


@pytest.mark.parametrize(
    ("form", "name", "ranks"),
    [(form, "mllama-tiny", 1) for form in fp8.FORMS]
    + [("fp8-block", name, 1) for name in checkpoints.TINY.values() if name != "mllama-tiny"]
    + [pytest.param("fp8-block", "phi3v-tiny", 2, marks=pytest.mark.lengthy)],
)
def test_the_cpu_gives_the_dequantized_models_answers(quantized, form, name, ranks):
    folder, plain = quantized(form, name)
    asked = chats.standard(name)[:2]
    with exact_llm(folder, tensor_parallel_size=ranks, max_model_len=chats.context(name)) as llm:
        results = llm.chat(asked, chats.GREEDY)
    assert_same_answers(results, [reference.greedy(plain, chat, chats.ANSWER_TOKENS) for chat in asked])


def card_cases():
    quick = {("dynamic", "gaudi2", "compile"), ("static", "gaudi3", "lazy")}
    quick |= {(form, "gaudi2", "lazy") for form in ("fp8-block", "modelopt")}
    cases = [
        (form, card, mode) for form in fp8.FORMS for card in ("gaudi2", "gaudi3") for mode in on_card.MODES
    ]
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.mark.card
@pytest.mark.parametrize(("form", "card", "mode"), card_cases())
def test_a_card_multiplies_in_fp8(quantized, form, card, mode):
    folder, plain = quantized(form)
    env = on_card.environment(mode, GAUDI_SIM_CARD=card, VLLM_SKIP_WARMUP="true")
    seen = on_card.scenario("answers", env, folder, CHATS, SCORED, **SMALL)
    assert_only_rounded(plain, CHATS, seen["results"], **rounding_of(form))
    assert seen["card"]["cpu_fallbacks"] == 0
    assert seen["weights_bytes"] < 0.6 * 4 * TensorFiles([plain / "model.safetensors"]).parameters


@pytest.mark.parametrize(
    "fault",
    [
        lambda scales: dict.fromkeys(scales, torch.tensor(0.001)),
        lambda scales: {name: 1e-6 / scale for name, scale in scales.items()},
        lambda scales: {name: scale.flip(0) for name, scale in scales.items()},
    ],
    ids=["ignored", "inverted", "swapped"],
)
def test_wrong_scales_would_show(quantized, tmp_path, fault):
    folder, plain = quantized("dynamic")
    tensors = fp8.tensors_of(folder)
    wrong = fault({name: t for name, t in tensors.items() if name.endswith("weight_scale")})
    fp8.save(folder, tmp_path, tensors | {name: t.clone() for name, t in wrong.items()})
    results = exact_llm(tmp_path, quantization="fp8").chat(CHATS, SCORED)
    ours, theirs = fp8.errors(plain, CHATS, results, **rounding_of("dynamic"))
    assert ours > 1.5 * theirs


@pytest.mark.parametrize("open_llm", BOTH)
@pytest.mark.parametrize(
    ("options", "rounding"),
    [
        ({"quantization": "fp8"}, {"weights": True, "inputs": "token"}),
        ({"kv_cache_dtype": "fp8_inc"}, {"cache": True}),
    ],
)
@pytest.mark.lengthy
def test_rounding_takes_effect_on_the_cpu(mllama, open_llm, options, rounding):
    assert_only_rounded(
        mllama,
        CHATS,
        open_llm(mllama, block_size=16, max_model_len=128, **options).chat(CHATS, SCORED),
        **rounding,
    )


@pytest.mark.lengthy
def test_rounding_in_bfloat16_on_two_ranks(mllama):
    with LLM(mllama, device="cpu", quantization="fp8", kv_cache_dtype="fp8", tensor_parallel_size=2) as llm:
        assert_only_rounded(mllama, CHATS, llm.chat(CHATS, SCORED), weights=True, inputs="token", cache=True)


@pytest.mark.card
def test_layers_with_different_scales_share_their_recipes(quantized):
    counts = [
        on_card.scenario("answers", on_card.environment(VLLM_SKIP_WARMUP="true"), folder, CHATS[1], **SMALL)
        for folder in quantized("static")
    ]
    assert counts[0]["card"]["compilations"] == counts[1]["card"]["compilations"]


@pytest.mark.lengthy
def test_qa_reports_the_shift(quantized, tmp_path):
    card = tmp_path / "card.yaml"
    workload = {"prompts": 3, "max_tokens": 8}
    card.write_text(json.dumps({"model": str(quantized("static")[0]), "workload": workload}))
    result = run_card(card, device="cpu", dtype="float32", kv_cache_dtype="fp8", max_model_len=192)
    result.assert_passed()
    assert (
        "logprobs move from bfloat16's by 0." in {check.name: check.detail for check in result.checks}["fp8"]
    )
    card.write_text(json.dumps(json.loads(card.read_text()) | {"thresholds": {"mean_fp8_shift": 1e-4}}))
    (check,) = run_card(card, ["fp8"], device="cpu", quantization="fp8").checks
    assert (check.status, "mean_fp8_shift allows" in check.detail) == ("failed", True)


@pytest.mark.lengthy
def test_the_plan_for_90b_and_for_the_cache(run, tmp_path):
    def plan(model, *flags):
        return json.loads(
            run("plan", model, "--json", "--max-model-len=4096", "--max-num-prefill-seqs=1", *flags)[1]
        )

    large = plan(CONFIGS / "llama-3.2-90b-vision", "--quantization=fp8", "--tensor-parallel-size=2")
    assert (large["fits"], 44e9 < large["weights_bytes"] < 50e9) == (True, True)
    wide, narrow = (plan(CONFIGS / "llama-3.2-11b-vision", f"--kv-cache-dtype={x}") for x in ("auto", "fp8"))
    assert narrow["kv_blocks"] >= 1.8 * wide["kv_blocks"]


@pytest.mark.card
def test_the_plan_reads_a_checkpoints_format_from_its_config(run, quantized):
    folder, _ = quantized("dynamic")
    env = on_card.environment(VLLM_SKIP_WARMUP="true")
    seen = on_card.scenario("answers", env, folder, CHATS[1], **SMALL)
    planned = json.loads(run("plan", folder, "--json", "--dtype=float32", "--max-model-len=128")[1])
    assert planned["weights_bytes"] == seen["weights_bytes"]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "by bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"type": "int", "num_bits": 8}}},
            },
            "int8 weights",
        ),
        ({"quant_method": "fp8", "ignored_layers": ["re:("]}, "cannot be read"),
    ],
)
def test_other_formats_are_refused_by_name(mllama, tmp_path, config, name):
    with pytest.raises(ModelError, match=name):
        exact_llm(fp8.save(mllama, tmp_path, {}, quantization_config=config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": torch.ones(3, 5)}, "not one for each 128 x 128 block"),
        ({"weight_scale": torch.tensor(torch.nan)}, "not finite"),
        ({"weight_scale": torch.ones(448, 1, dtype=torch.uint8)}, "scale .* is U8"),
        ({"weight_zero_point": torch.ones(1)}, "zero point"),
        ({"weight": torch.ones(448, 128).to(torch.float8_e5m2)}, "not float8_e4m3fn"),
    ],
)
def test_scales_that_do_not_fit_are_refused(quantized, tmp_path, changes, message):
    folder, _ = quantized("dynamic")
    tensors = fp8.tensors_of(folder) | {f"{UP}.{name}": t for name, t in changes.items()}
    with pytest.raises(ModelError, match=message):
        exact_llm(fp8.save(folder, tmp_path, tensors))


def test_intels_calibration_settings_say_what_to_use(mllama, monkeypatch):
    with pytest.raises(ConfigError, match="use --quantization fp8"):
        exact_llm(mllama, quantization="inc")
    monkeypatch.setenv("QUANT_CONFIG", "maxabs_quant.json")
    with pytest.raises(ConfigError, match=r"QUANT_CONFIG .* use --quantization fp8"):
        exact_llm(mllama)
