"""These tests cover experts that are stored and multiplied in FP8."""

import functools
import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from hpu_mm import ConfigError, DoesNotFitError, LoRARequest
from hpu_mm.backends.cpu import CpuBackend
from hpu_mm.backends.group import Group
from hpu_mm.layers.experts import SparseMlp
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.quantization import Fp8Format
from hpu_mm.loading.tensor_sources import TensorFiles
from hpu_mm.qa import run_card
from tests.support import chats, on_card, reference, scenarios
from tests.support.marks import cases
from tests.support.padded import exact_llm
from tests.support.published import CONFIGS
from tests.support.weights import adapters, fp8

COUNT, WIDTH, INNER = 4, 40, 12
BLOCK = (8, 16)
CHATS = chats.text_chats()[:3]
SCORED = replace(chats.GREEDY, logprobs=20)
LIMITS = {"dtype": "float32", "max_model_len": 128, "block_size": 32, "max_num_seqs": 2}
SMALL = LIMITS | {"bucket_plan": on_card.ROOT / "cards/small/plan.json"}
ROUNDED = {"weights": True, "inputs": "token"}
stacked_reference = pytest.mark.skipif(
    transformers.__version__.startswith("4."),
    reason="the rounded reference needs transformers' stacked experts",
)


def random_stack(rows, columns, grain, is_transposed):
    """Returns a stack of random codes, its scales of this grain, and its values."""
    codes = (60 * torch.randn(COUNT, rows, columns)).round().clamp(-448, 448).to(fp8.FP8)
    shape = {
        "expert": (COUNT, 1, 1),
        "channel": (COUNT, 1, columns) if is_transposed else (COUNT, rows, 1),
        "block": (COUNT, -(-rows // BLOCK[0]), -(-columns // BLOCK[1])),
    }.get(grain, ())
    scales = (1 + 3 * torch.rand(shape)) / 2000
    spread = scales.kron(torch.ones(1, *BLOCK))[:, :rows, :columns] if grain == "block" else scales
    return codes, scales, codes.float() * spread


def write_experts(path, layout, grain):
    """Writes one layer in FP8, and returns its exact [experts, outputs, inputs] stacks."""
    torch.manual_seed(0)
    tensors, values = {"gate.weight": torch.randn(COUNT, WIDTH)}, {}
    shapes = {"gate_up": (2 * INNER, WIDTH), "down": (WIDTH, INNER)}
    if layout == "separate":
        shapes = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
    for name, shape in shapes.items():
        is_transposed = layout == "transposed"
        codes, scales, stack = random_stack(*(shape[::-1] if is_transposed else shape), grain, is_transposed)
        values[name] = stack.mT if is_transposed else stack
        if layout == "separate":
            for index in range(COUNT):
                tensors[f"experts.{index}.{name}_proj.weight"] = codes[index].clone()
                own = scales[index] if scales.dim() else scales
                tensors[f"experts.{index}.{name}_proj.weight_scale"] = own.clone()
        else:
            tensors |= {f"experts.{name}_proj": codes, f"experts.{name}_proj_scale_inv": scales}
    save_file(tensors, path)
    gate_up = torch.cat([values["gate"], values["up"]], 1) if layout == "separate" else values["gate_up"]
    return gate_up, values["down"]


@pytest.mark.parametrize("grain", ["tensor", "expert", "channel", "block"])
@pytest.mark.parametrize("layout", ["separate", "stacked", "transposed"])
def test_each_rank_keeps_the_checkpoints_values(tmp_path, layout, grain):
    """Only block scales cost a second rounding. Halving the codes for Gaudi 2 is exact for these."""
    stacks = write_experts(tmp_path / "layer.safetensors", layout, grain)
    for rank, fp8_max in enumerate((448.0, 224.0)):
        backend, source = (
            CpuBackend("float32"),
            TensorFiles([tmp_path / "layer.safetensors"], Fp8Format(BLOCK)),
        )
        backend.has_fp8, backend.kernels.fp8_max, backend.group = True, fp8_max, Group(rank, 2)
        mlp = SparseMlp(Weights(source, backend), WIDTH, INNER, COUNT, 2, True)
        source.require_all_read("^$")
        experts = mlp.experts
        held = (experts.gate_up, experts.gate_up_scales), (experts.down, experts.down_scales)
        for (codes, scales), stack in zip(held, stacks, strict=True):
            wanted = stack[2 * rank : 2 * rank + 2]
            assert {matrix.dtype for matrix in codes} == {fp8.FP8}
            assert torch.stack(codes).float().abs().max() <= fp8_max
            found = torch.stack(codes).float() * torch.stack(scales)[:, :, None]
            if grain == "block":
                assert (found - wanted).norm() <= 1.05 * (fp8.rounded(wanted) - wanted).norm()
            else:
                torch.testing.assert_close(found, wanted)
        assert mlp.nbytes == 2 * (3 * WIDTH * INNER + 4 * (2 * INNER + WIDTH))


@pytest.mark.card
@pytest.mark.parametrize("mode", on_card.MODES)
def test_the_cards_operator_agrees_with_torch_for_a_ranks_many_experts(mode):
    env = on_card.environment(mode, GAUDI_SIM_CARD="gaudi3")
    assert max(on_card.scenario("experts_errors", env, 70, 70, 140, fp8=True)) < 1e-4


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    """Returns a model's folder, its float32 twin, its options, and how transformers must round to match."""

    @functools.cache
    def build(form):
        folder = tmp_path_factory.mktemp(form)
        if form == "bfloat16":
            return *[checkpoint("qwen3-moe-tiny")] * 2, {"quantization": "fp8"}, ROUNDED
        if form != "stacked-block":
            rounding = ROUNDED | {"weights": form == "fp8-block"}
            return *fp8.write(form, checkpoint("qwen3-moe-tiny"), folder), {}, rounding
        narrow, plain = fp8.write("fp8-block", checkpoint("qwen3-vl-moe-tiny"), folder)
        return narrow, plain, {"limit_mm_per_prompt": {"image": 0, "video": 0}}, ROUNDED

    return build


def assert_only_rounded(plain, results, rounding):
    ours, theirs = fp8.errors(plain, CHATS, results, **rounding)
    assert 0.2 * theirs < ours <= 1.5 * theirs


FORMS = ["bfloat16", "dynamic", "fp8-tensor", "fp8-block", "stacked-block"]
USUAL = {
    ("bfloat16", "gaudi2", "compile"),
    ("stacked-block", "gaudi2", "lazy"),
    ("dynamic", "gaudi3", "lazy"),
}


@stacked_reference
@pytest.mark.card
@pytest.mark.parametrize(
    ("form", "card", "mode"),
    cases(FORMS, ["gaudi2", "gaudi3"], on_card.MODES, usual=lambda *case: case in USUAL),
)
def test_a_card_holds_and_multiplies_the_experts_in_fp8(model, form, card, mode):
    folder, plain, options, rounding = model(form)
    env = on_card.environment(mode, GAUDI_SIM_CARD=card, VLLM_SKIP_WARMUP=str(mode == "compile"))
    seen = on_card.scenario("answers", env, folder, CHATS, SCORED, **SMALL, **options)
    assert_only_rounded(plain, seen["results"], rounding)
    assert seen["card"]["cpu_fallbacks"] == 0
    assert mode == "compile" or seen["card"]["compilations"] == 0
    assert scenarios.report("plan", folder, LIMITS | options)["weights_bytes"] == seen["weights_bytes"]


@stacked_reference
@pytest.mark.card
@pytest.mark.parametrize(
    ("mode", "eager"),
    cases(on_card.MODES, [False, True], usual=lambda mode, eager: mode == "lazy" and not eager),
)
def test_two_cards_with_an_adapter(model, tmp_path, mode, eager):
    folder, plain, _, rounding = model("fp8-block")
    tuned = adapters.write(plain, tmp_path, target_modules=["q_proj", "o_proj"], lora_alpha=24)
    options = SMALL | {"tensor_parallel_size": 2, "enforce_eager": eager, "enable_lora": True}
    env = on_card.environment(mode, VLLM_SKIP_WARMUP="true")
    requests = [LoRARequest("a", 1, tmp_path)] * len(CHATS) + [None] * len(CHATS)
    results = on_card.scenario("answers_with", env, folder, CHATS * 2, SCORED, requests, **options)
    assert_only_rounded(plain, results[len(CHATS) :], rounding)

    def distance(score):
        errors = []
        for chat, result in zip(CHATS, results, strict=False):
            (output,) = result.outputs
            exact = score(chat, output.token_ids).log_softmax(-1)
            errors += [
                x.logprob - exact[i, t] for i, top in enumerate(output.logprobs) for t, x in top.items()
            ]
        return torch.tensor(errors).abs().mean()

    assert distance(tuned.score) < distance(functools.partial(reference.score, plain)) / 2


@stacked_reference
@pytest.mark.lengthy
@pytest.mark.parametrize("dtype", cases(["float32", "bfloat16"], usual=lambda dtype: dtype == "float32"))
def test_the_cpu_rounds_as_a_card_does(model, dtype):
    folder, plain, options, rounding = model("bfloat16")
    assert_only_rounded(plain, exact_llm(folder, dtype=dtype, **options).chat(CHATS, SCORED), rounding)


@pytest.mark.slow
def test_qa_allows_for_the_rounding_of_experts(model, tmp_path):
    card = tmp_path / "card.yaml"
    card.write_text(
        json.dumps({"model": str(model("bfloat16")[0]), "workload": {"prompts": 3, "max_tokens": 8}})
    )
    run_card(card, device="cpu", quantization="fp8", max_model_len=192).assert_passed()


@pytest.mark.card
def test_a_release_without_the_operator_is_refused_before_any_weight_is_read(model, tmp_path):
    env = on_card.environment(GAUDI_SIM_RELEASE="1.21", VLLM_SKIP_WARMUP="true")
    for form in ("bfloat16", "fp8-block"):
        folder, _, options, _ = model(form)
        without_weights = fp8.save(folder, tmp_path / form, {})
        (without_weights / "model.safetensors").unlink()
        with pytest.raises(ConfigError, match=r"lacks the operator for FP8 experts .* install release 1\.22"):
            on_card.scenario("answers", env, without_weights, CHATS[0], **SMALL, **options)
    assert on_card.scenario("answers", env, model("bfloat16")[0], CHATS[0], **SMALL)["results"]


@pytest.mark.card
def test_the_check_of_fit_agrees_with_what_the_experts_take(model):
    folder, _, _, _ = model("fp8-block")
    env = on_card.environment(VLLM_SKIP_WARMUP="true")
    taken = on_card.scenario("answers", env, folder, CHATS[0], **SMALL)["weights_bytes"]
    with pytest.raises(DoesNotFitError, match="the weights of") as refusal:
        on_card.scenario("answers", env, folder, CHATS[0], **SMALL, gpu_memory_utilization=0.001)
    number, unit = str(refusal.value).partition(" take ")[2].split()[:2]
    assert float(number) * {"KiB": 2**10, "MiB": 2**20}[unit] == pytest.approx(taken, rel=0.05)


@pytest.mark.lengthy
def test_qwen3_vl_235b_fits_four_gaudi_2(run):
    flags = "--card=gaudi2", "--quantization=fp8", "--tensor-parallel-size=4", "--json"
    plan = json.loads(run("plan", CONFIGS / "qwen3-vl-235b-a22b", *flags)[1])
    assert (plan["fits"], 58e9 < plan["weights_bytes"] < 62e9) == (True, True)


@pytest.mark.card
def test_the_compilers_inference_mode_is_on_only_if_asked_for():
    off, on = (
        on_card.scenario("compiler_switches", on_card.environment(), **options)
        for options in ({"quantization": "fp8"}, {"compiler_inference_mode": True})
    )
    assert (off, on) == (set(), {"inference_mode", "matmul3d_2d_reshape"})
