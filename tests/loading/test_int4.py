"""These tests compare 4-bit checkpoints with transformers on the weights that their codes stand for."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hpu_mm import LLM, LoRARequest, ModelError
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.backends.tensor_tracker import TensorTracker
from hpu_mm.config import EngineConfig
from hpu_mm.loading.stored_tensors import StoredTensor
from hpu_mm.qa import run_card
from hpu_mm.qa.references import load_reference
from hpu_mm.utils.numbers import format_bytes
from hpu_mm.worker.model_loader import load_within_budget
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, checkpoints, on_card, reference
from tests.support.checkpoints.llamas import llama
from tests.support.marks import cases
from tests.support.padded import exact_llm
from tests.support.parity import assert_close_in_bfloat16, assert_same_answers
from tests.support.weights import adapters, fp8, int4
from tests.support.weights.int4 import Scheme

PLAN = Path(__file__).parents[2] / "cards/small/plan.json"
CONFIGS = Path(__file__).parents[1] / "support/configs"
SCHEMES = {
    "awq": Scheme("awq"),
    "awq-symmetric": Scheme("awq", symmetric=True),
    "gptq": Scheme("gptq"),
    "gptq-symmetric": Scheme("gptq", symmetric=True, group_size=64),  # The last group of 96 inputs is short.
    "gptq-desc-act": Scheme("gptq", desc_act=True),
    "gptq-channel": Scheme("gptq", symmetric=True, group_size=-1),
    "gptq-v2": Scheme("gptq_v2", desc_act=True),
    "packed": Scheme("pack-quantized"),
    "packed-symmetric": Scheme("pack-quantized", symmetric=True),
    "packed-channel": Scheme("pack-quantized", group_size=-1),
    "packed-actorder": Scheme("pack-quantized", symmetric=True, desc_act=True),
}
# If only the keys stay unpacked, towers, heads and routers are packed, and a fused layer mixes both kinds.
ONLY_KEYS = r"k_proj"


@pytest.fixture
def copies(checkpoint, tmp_path):
    """Returns a function that writes a checkpoint's 4-bit copy, and the float32 copy of the same values."""
    return lambda name, scheme, **options: int4.write(checkpoint(name), tmp_path, SCHEMES[scheme], **options)


def wanted(plain, asked):
    return [reference.greedy(plain, chat, chats.ANSWER_TOKENS) for chat in asked]


def assert_answers_of(plain, folder, name, **options):
    asked = chats.standard(name)[:2]
    with exact_llm(folder, max_model_len=chats.context(name), **options) as llm:
        assert_same_answers(llm.chat(asked, chats.GREEDY), wanted(plain, asked))


def assert_the_reference_has_the_weights_of(plain, folder):
    ours = load_reference(ResolvedConfig.read(EngineConfig(model=folder))).model.state_dict()
    torch.testing.assert_close(ours, reference.fresh(plain).model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_format_gives_the_answers_of_its_weights(copies, scheme):
    folder, plain = copies("qwen3-moe-tiny", scheme)
    assert not any("experts" in name and name.endswith(".weight") for name in fp8.tensors_of(folder))
    assert_answers_of(plain, folder, "qwen3-moe-tiny")


def every_family():
    """Deals the formats out over the families, and over their sizes with experts."""
    names = [*dict.fromkeys([*checkpoints.TINY.values(), *checkpoints.OTHER_SIZES])]
    schemes = ("awq", "gptq-desc-act", "packed")
    return [
        pytest.param(name, scheme, marks=pytest.mark.slow if (row + column) % 3 else pytest.mark.lengthy)
        for row, name in enumerate(names)
        for column, scheme in enumerate(schemes)
    ]


@pytest.mark.parametrize(("name", "scheme"), every_family())
def test_every_family_with_its_tower_and_head_packed(copies, name, scheme):
    folder, plain = copies(name, scheme, unpacked=ONLY_KEYS)
    assert_answers_of(plain, folder, name)
    assert_the_reference_has_the_weights_of(plain, folder)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("name", "scheme", "unpacked", "experts", "ranks"),
    [
        # Qwen's own GPTQ copies pack only the routed experts.
        ("qwen3.5-moe-tiny", "gptq-symmetric", r"^(?!.*\.experts\.)|^mtp", "experts.{}", 1),
        ("qwen3.5-moe-tiny", "awq", int4.TOWERS_AND_HEADS, "experts.{}", 1),
        ("gemma4-moe-tiny", "awq", int4.TOWERS_AND_HEADS, "experts.{}", 1),
        ("gemma4-moe-tiny", "packed", int4.TOWERS_AND_HEADS, "moe.experts.{}", 1),
        # The stacks are `experts.gate_up_proj_packed` and `experts.gate_up_proj_scale`.
        ("gemma4-moe-tiny", "packed-symmetric", int4.TOWERS_AND_HEADS, None, 2),
    ],
    ids=["qwen-gptq", "qwen-awq", "gemma-awq", "gemma-under-moe", "gemma-stacked"],
)
def test_experts_as_published_copies_store_them(copies, name, scheme, unpacked, experts, ranks):
    folder, plain = copies(name, scheme, unpacked=unpacked, experts=experts)
    stored = f"{experts.format(1)}.down_proj." if experts else "experts.down_proj_packed"
    assert any(stored in tensor for tensor in fp8.tensors_of(folder) if "language_model" in tensor)
    assert_answers_of(plain, folder, name, tensor_parallel_size=ranks)
    assert_the_reference_has_the_weights_of(plain, folder)


@pytest.mark.parametrize(
    ("scheme", "other"),
    [
        ("packed-symmetric", Scheme("pack-quantized", group_size=16)),
        ("gptq-symmetric", Scheme("gptq", group_size=16, desc_act=True)),
    ],
)
def test_modules_with_settings_of_their_own(copies, scheme, other):
    special = {"down_proj": other, "q_proj": other._replace(group_size=-1, desc_act=False)}
    folder, plain = copies("llama-tiny", scheme, special=special)
    assert_answers_of(plain, folder, "llama-tiny")


def test_a_checkpoint_as_autogptq_saved_it(copies):
    """Its settings are in a file of their own, its weights have another name, and each matrix has a bias."""
    folder, plain = copies("mistral-tiny", "gptq-desc-act")
    tensors = fp8.tensors_of(folder)
    scales = {name: tensor for name, tensor in tensors.items() if name.endswith(".scales")}
    tensors |= {name.replace("scales", "bias"): torch.zeros_like(x[0]) for name, x in scales.items()}
    folder = fp8.save(folder, folder.with_name("old"), tensors)
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    int4.move_config(folder, "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True})
    assert_answers_of(plain, folder, "mistral-tiny", quantization="gptq_marlin", dtype="float32")
    assert_the_reference_has_the_weights_of(plain, folder)


@pytest.mark.lengthy
@pytest.mark.parametrize("is_packed", [True, False])
def test_names_in_which_transformers_repeated_a_prefix(copies, tmp_path, is_packed):
    folder, plain = copies("qwen3.5-tiny", "packed")
    source = folder if is_packed else plain
    tensors = {
        name.replace("language_model.", "language_model." * 3).replace("visual.", "language_model.visual."): x
        for name, x in fp8.tensors_of(source).items()
    }
    misnamed = fp8.save(source, tmp_path / "misnamed", tensors)
    assert_answers_of(plain, misnamed, "qwen3.5-tiny")
    assert_the_reference_has_the_weights_of(plain, misnamed)

    fp8.save(source, misnamed, tensors | {"model.visual.merger.norm.bias": torch.zeros(1)})
    with pytest.raises(ModelError, match=r"has model\.visual\.merger\.norm\.bias twice"):
        ResolvedConfig.read(EngineConfig(model=misnamed)).tensor_files()


def test_the_log_claims_no_widening_for_a_dequantized_copy_with_a_stale_config(checkpoint, tmp_path, caplog):
    source = checkpoint("llama-tiny")
    stale = int4.config_of(Scheme("awq"))
    folder = fp8.save(source, tmp_path / "stale", fp8.tensors_of(source), quantization_config=stale)
    with caplog.at_level(logging.INFO):
        load_within_budget(ResolvedConfig.read(EngineConfig(model=folder)), CpuBackend("bfloat16"))
    assert "widened" not in caplog.text


def test_a_packed_head_beside_the_embedding_that_it_was_tied_to(checkpoint, tmp_path):
    tensors = fp8.tensors_of(checkpoint("llama-tiny"))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    source = fp8.save(checkpoint("llama-tiny"), tmp_path / "source", tensors)
    folder, plain = int4.write(source, tmp_path, SCHEMES["gptq"], unpacked=ONLY_KEYS)
    untied = fp8.save(plain, tmp_path / "untied", fp8.tensors_of(plain), tie_word_embeddings=False)
    assert_answers_of(untied, folder, "llama-tiny")
    assert_the_reference_has_the_weights_of(untied, folder)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("phi3v-tiny", "gptq-desc-act"),
        pytest.param("qwen3-vl-moe-tiny", "awq", marks=pytest.mark.slow),
        pytest.param("llama-tiny", "packed", marks=pytest.mark.slow),
    ],
)
def test_on_two_ranks(copies, name, scheme):
    folder, plain = copies(name, scheme, unpacked=ONLY_KEYS)
    assert_answers_of(plain, folder, name, tensor_parallel_size=2)


def test_bfloat16_is_the_default_although_the_config_says_float16(copies, caplog):
    folder, plain = copies("llama-tiny", "awq")
    asked = chats.standard("llama-tiny")
    with caplog.at_level(logging.INFO), LLM(folder, device="cpu", quantization="awq") as llm:
        assert_close_in_bfloat16(plain, asked, llm.chat(asked, chats.GREEDY))
    stored, wide = (fp8.tensors_of(each).values() for each in (folder, plain))
    sizes = format_bytes(sum(x.nbytes for x in stored)), format_bytes(2 * sum(x.numel() for x in wide))
    assert (
        "widened to bfloat16: the files hold {}, and the model takes {} a device".format(*sizes)
        in caplog.text
    )


def test_adapters_in_slots_and_merged(copies, tmp_path):
    folder, plain = copies("llama-tiny", "gptq-desc-act")
    asked, adapter = chats.standard("llama-tiny")[:2], tmp_path / "adapter"
    tuned = adapters.answers(adapters.write(plain, adapter, target_modules=adapters.EVERY_MAP), asked)
    with exact_llm(folder, merge_lora=adapter) as llm:
        assert_same_answers(llm.chat(asked, chats.GREEDY), tuned)
    with exact_llm(folder, enable_lora=True) as llm:
        results = llm.chat(asked, chats.GREEDY, lora_request=[LoRARequest("tuned", 1, adapter), None])
    assert_same_answers(results, [tuned[0], *wanted(plain, asked[1:])])


@pytest.mark.card
@pytest.mark.parametrize(
    ("mode", "quantization"), cases(on_card.MODES, (None, "fp8"), usual=lambda *case: case == ("lazy", "fp8"))
)
def test_on_the_card_and_in_the_plan(copies, run, tmp_path, mode, quantization):
    folder, plain = copies("qwen3-moe-tiny", "gptq-desc-act")
    asked, params = chats.standard("qwen3-moe-tiny")[:4], replace(chats.GREEDY, logprobs=20)
    options = {"dtype": "float32", "max_model_len": 128, "block_size": 32, "max_num_seqs": 2}
    options |= {"bucket_plan": PLAN, "quantization": quantization}
    seen = on_card.scenario("answers", on_card.environment(mode), folder, asked, params, **options)
    assert (seen["card"]["compilations"], seen["card"]["cpu_fallbacks"]) == (0, 0)
    if quantization:
        ours, theirs = fp8.errors(plain, asked, seen["results"], weights=True, inputs="token")
        assert 0.2 * theirs < ours <= 1.5 * theirs
    else:
        assert_same_answers(seen["results"], wanted(plain, asked))
    (folder / "model.safetensors").unlink()
    flags = ("--dtype=float32", "--max-model-len=128", f"--quantization={quantization or 'gptq'}")
    assert json.loads(run("plan", folder, "--json", *flags)[1])["weights_bytes"] == seen["weights_bytes"]


@pytest.mark.lengthy
def test_the_plan_gives_the_widened_size_of_a_real_config(run, tmp_path):
    folder = shutil.copytree(CONFIGS / "llama-3.1-8b", tmp_path / "awq")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = int4.config_of(Scheme("awq", group_size=128))
    (folder / "config.json").write_text(json.dumps(config))
    plan = json.loads(run("plan", folder, "--json", "--max-model-len=1024", "--quantization=awq_marlin")[1])
    assert (plan["weights_bytes"], plan["quantization"]) == (2 * 8_030_261_248, None)
    assert "4-bit weights are widened to bfloat16, and take 14.96 GiB a card" in plan["verdict"]


@pytest.mark.lengthy
def test_qa_checks_a_4_bit_checkpoint(copies, tmp_path):
    folder, _ = copies("qwen3-vl-moe-tiny", "awq")
    card = {"model": str(folder), "workload": {"prompts": 3, "max_tokens": 8}}
    (tmp_path / "card.yaml").write_text(json.dumps(card))
    (check,) = run_card(tmp_path / "card.yaml", ["parity"], device="cpu", max_model_len=256).checks
    assert check.status == "passed"


@pytest.mark.parametrize("scheme", ["awq", "gptq-desc-act", "packed"])
def test_loading_holds_no_second_copy_of_the_model(tmp_path, monkeypatch, scheme):
    """Counts every live tensor and file mapping. Their excess over the model must not grow with its depth."""
    tracker = TensorTracker(torch.device("cpu"))
    mapped = StoredTensor.mapped
    monkeypatch.setattr(StoredTensor, "mapped", lambda stored: tracker.add(mapped(stored)))
    excess = []
    for layers in (2, 12):
        (source := tmp_path / str(layers)).mkdir()
        llama(source, 0, num_hidden_layers=layers)
        folder, _ = int4.write(source, tmp_path / f"{layers}-copies", SCHEMES[scheme])
        resolved = ResolvedConfig.read(EngineConfig(model=folder, max_model_len=8))
        backend = CpuBackend("bfloat16")
        backend._tracker = tracker
        with tracker.watch_peak() as peak:
            loaded = load_within_budget(resolved, backend)
        assert tracker.live >= loaded.weights_bytes
        excess.append(peak.bytes - tracker.live)
        size = loaded.weights_bytes
        del loaded
    assert 0 < excess[1] <= excess[0] < 0.25 * size
