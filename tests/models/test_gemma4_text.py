"""These tests cover what is particular to Gemma 4's language model, beyond the conformance suite."""

import json
import math
import random
from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

from hpu_mm import ConfigError, LoRARequest, ModelError, SamplingParams, StructuredOutputsParams
from hpu_mm.backends.meta import MetaBackend
from hpu_mm.config import EngineConfig
from hpu_mm.loading.tensor_sources import TensorSource
from hpu_mm.qa.harness import chosen_logprobs
from hpu_mm.runner.caches import BlockBytes
from hpu_mm.runner.tail import TAIL_TOKENS
from hpu_mm.spec import ModelSpec
from hpu_mm.worker.model_loader import load_model
from hpu_mm.worker.resolved_config import ResolvedConfig
from tests.support import chats, on_card, reference
from tests.support.checkpoints.gemma4_text import GLOBAL, TEXT, WINDOWED, gemma4_text
from tests.support.checkpoints.parts import tensor_shapes, write_json
from tests.support.marks import cases
from tests.support.padded import BOTH, exact_llm, padded_llm
from tests.support.parity import assert_close_in_bfloat16, assert_same_answers
from tests.support.published import CONFIGS
from tests.support.weights import adapters, fp8

pytest.importorskip("transformers.models.gemma4")

E, DENSE, EXPERTS = SIZES = ("gemma4-text-tiny", "gemma4-text-dense-tiny", "gemma4-text-moe-tiny")
CHATS = chats.text_chats()[1:4]  # The prompts have 29 to 92 tokens, so they outgrow the window.
SCORED = SamplingParams(temperature=0, max_tokens=12, logprobs=3)
SMALL = {"max_model_len": 128, "block_size": 8, "max_num_batched_tokens": 24, "max_num_seqs": 4}
ON_THE_CARD = {"max_model_len": 128, "block_size": 32, "max_num_batched_tokens": 32, "max_num_seqs": 2}


def true_config(name):
    return json.loads((CONFIGS / name / "config.json").read_text())["text_config"]


def resolve(folder, text, **settings):
    write_json(folder / "config.json", text)
    return ResolvedConfig.read(EngineConfig(model=folder, **settings))


@pytest.mark.parametrize(
    ("name", "global_kib", "windowed_kib"),
    [("gemma-4-31b", 80, 800), ("gemma-4-26b-a4b", 20, 200), ("gemma-4-e2b", 6, 12)],
)
def test_only_layers_with_their_own_keys_take_cache_memory(tmp_path, name, global_kib, windowed_kib):
    """Of E2B's 7 global and 28 windowed layers, only 3 and 12 come before the layers that share."""
    token = BlockBytes.of(resolve(tmp_path, true_config(name)).spec, block_size=1, itemsize=2)
    assert (token.kv, token.window) == (1024 * global_kib, 1024 * windowed_kib)


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["gemma-4-31b", "gemma-4-26b-a4b", "gemma-4-e2b"])
def test_every_tensor_is_read_at_true_size(tmp_path, name):
    resolved, source = resolve(tmp_path, true_config(name)), TensorSource()
    load_model(resolved, MetaBackend("bfloat16", 0, 1, graphs=False), source)
    shapes = tensor_shapes(tmp_path, {"": ""}, AutoModelForCausalLM)
    read = {resolved.family.current_name(key): count for key, count in source.elements_read.items()}
    assert read == {key: math.prod(shape) for key, shape in shapes.items() if key != "lm_head.weight"}


TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [WINDOWED, GLOBAL]}
# Each published size keeps one layer of each of its kinds. What else would not fit a test is cut, too.
TRUE_WIDTHS = {
    "gemma-4-31b": ("dense", TWO_LAYERS | {"intermediate_size": 1024}),
    "gemma-4-26b-a4b": ("experts", TWO_LAYERS | {"num_experts": 12}),
    "gemma-4-e2b": (
        "e",
        {"num_hidden_layers": 4, "layer_types": [WINDOWED, GLOBAL] * 2, "num_kv_shared_layers": 2},
    ),
}


@pytest.mark.lengthy
@pytest.mark.parametrize("name", cases(TRUE_WIDTHS, usual=lambda name: name == "gemma-4-e2b"))
def test_each_kind_of_layer_at_true_width(tmp_path, name):
    size, cuts = TRUE_WIDTHS[name]
    tiny = {key: TEXT[size][key] for key in ("vocab_size", "vocab_size_per_layer_input", "sliding_window")}
    gemma4_text(tmp_path, 0, size, **true_config(name) | tiny | cuts)
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
    wanted = reference.fresh(tmp_path).greedy(CHATS[0], params.max_tokens)
    for open_llm in BOTH:
        with open_llm(tmp_path, max_model_len=48, block_size=8, max_num_batched_tokens=16) as llm:
            assert_same_answers(llm.chat(CHATS[0], params), [wanted])


@pytest.mark.parametrize(
    "fault",
    [
        lambda layer: replace(layer, kv_layer=0) if layer.kv_layer == 2 else layer,
        lambda layer: replace(layer, window=None) if layer.kv_layer == 2 else layer,
    ],
    ids=["another layer's cache", "no window"],
)
def test_the_conformance_suite_would_see_a_wrong_sharing_layer(checkpoint, expected, monkeypatch, fault):
    sharded = ModelSpec.sharded

    def faulty(spec, ranks):
        return sharded(replace(spec, attention=tuple(map(fault, spec.attention))), ranks)

    monkeypatch.setattr(ModelSpec, "sharded", faulty)
    results = exact_llm(checkpoint(E)).chat(chats.standard(E), chats.GREEDY)
    with pytest.raises(AssertionError):
        assert_same_answers(results, expected(E))


@pytest.mark.parametrize("open_llm", BOTH)
def test_prompt_logprobs_beside_prompts_that_skip_the_sharing_layers(checkpoint, expected, open_llm):
    """The long prompt's 83 tokens and its neighbours' last ones need two padded calls of those layers."""
    params = [chats.GREEDY, replace(chats.GREEDY, prompt_logprobs=0), chats.GREEDY]
    llm = open_llm(checkpoint(E), max_model_len=192, block_size=8)
    results = llm.chat(CHATS, params)
    assert llm.stats()["peak_prefill_seqs"] > 1
    assert_same_answers(results, expected(E)[1:4])
    ids, entries = results[1].prompt_token_ids, results[1].prompt_logprobs
    assert len(ids) > TAIL_TOKENS
    scores = reference.prompt_logits(checkpoint(E), CHATS[1]).log_softmax(-1)
    found = [entry[token].logprob for entry, token in zip(entries[1:], ids[1:], strict=True)]
    assert found == pytest.approx(scores[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)


def test_a_per_layer_table_over_the_cards_limit_is_cut_into_strips(checkpoint, expected, monkeypatch):
    limit = 512 * 4 * 70  # The table has 160 columns, which do not divide evenly into three strips.
    monkeypatch.setattr("hpu_mm.layers.embedding.MAX_TENSOR_BYTES", limit)
    resolved = ResolvedConfig.read(EngineConfig(model=checkpoint(E)))
    decoder = load_model(resolved, MetaBackend("float32", 0, 1, graphs=False), TensorSource()).model.decoder
    assert [strip.nbytes <= limit for strip in decoder.per_layer_embeddings.table.strips] == [True] * 3
    assert_same_answers(exact_llm(checkpoint(E)).chat(CHATS, chats.GREEDY), expected(E)[1:4])


def test_a_checkpoint_may_keep_the_multimodal_models_names(checkpoint, expected, tmp_path):
    tensors = fp8.tensors_of(checkpoint(E))
    renamed = {name.replace("model.", "model.language_model.", 1): t for name, t in tensors.items()}
    results = exact_llm(fp8.save(checkpoint(E), tmp_path, renamed)).chat(CHATS, chats.GREEDY)
    assert_same_answers(results, expected(E)[1:4])


def test_only_a_sharing_layer_may_store_weights_that_nothing_reads(checkpoint, tmp_path):
    tensors = fp8.tensors_of(checkpoint(DENSE))
    name = "model.layers.2.self_attn.{}_proj.weight"
    tensors[name.format("v")] = tensors[name.format("k")].clone()
    with pytest.raises(ModelError, match=r"layers\.2\.self_attn\.v_proj"):
        exact_llm(fp8.save(checkpoint(DENSE), tmp_path, tensors))


@pytest.mark.parametrize(
    ("size", "changes", "message"),
    [
        ("dense", {"use_bidirectional_attention": "all"}, "an embedding model"),
        ("e", {"num_kv_shared_layers": 5}, "as in a draft model"),
        ("e", {"num_kv_shared_layers": 4}, "no full_attention layer with keys and values"),
        ("e", {"vocab_size_per_layer_input": 500}, "no per-layer embedding"),
        ("experts", {"moe_intermediate_size": None}, "has no moe_intermediate_size"),
        ("experts", {"hidden_activation": "gelu"}, "experts with the activation gelu"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(tmp_path, size, changes, message):
    with pytest.raises(ModelError, match=message):
        resolve(tmp_path, TEXT[size] | changes)


def test_the_ranks_must_suit_the_kv_heads_of_both_kinds_of_layer(tmp_path):
    heads = {"num_attention_heads": 12, "num_key_value_heads": 6, "num_global_key_value_heads": 2}
    with pytest.raises(ConfigError, match=r"these sizes do: 1, 2, 6, 12$"):
        resolve(tmp_path, TEXT["dense"] | heads, tensor_parallel_size=3)


@pytest.mark.lengthy
@pytest.mark.parametrize("name", cases(SIZES, usual=lambda name: name == E))
def test_fp8_answers_do_not_depend_on_chunks_hits_or_the_form_of_attention(checkpoint, name):
    """A sharing layer must read a chunk's own keys as the FP8 cache has rounded them."""
    options = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    whole = exact_llm(checkpoint(name), max_model_len=128, **options).chat(CHATS, SCORED)
    ours, theirs = fp8.errors(checkpoint(name), CHATS, whole, weights=True, inputs="token", cache=True)
    assert 0.2 * theirs < ours <= 1.5 * theirs
    for form in ("in_place", "gather"):
        with padded_llm(checkpoint(name), decode_attention=form, **SMALL, **options) as llm:
            results = [result for _ in range(2) for result in llm.chat(CHATS, SCORED)]
        assert any(result.num_cached_tokens for result in results)
        for result, wanted in zip(results, whole * 2, strict=True):
            found, exact = (chosen_logprobs(x.outputs[0]) for x in (result, wanted))
            assert found == pytest.approx(exact, abs=1e-3)


@pytest.mark.lengthy
def test_an_fp8_checkpoint_with_experts(checkpoint, tmp_path):
    folder, plain = fp8.write("fp8-block", checkpoint(EXPERTS), tmp_path)
    wanted = [reference.greedy(plain, chat, chats.ANSWER_TOKENS) for chat in CHATS]
    assert_same_answers(exact_llm(folder).chat(CHATS, chats.GREEDY), wanted)


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode"), cases(SIZES, on_card.MODES, usual=lambda *case: case == (EXPERTS, "lazy"))
)
def test_fp8_on_the_card(checkpoint, name, mode):
    options = ON_THE_CARD | {"dtype": "float32", "quantization": "fp8", "kv_cache_dtype": "fp8"}
    env = on_card.environment(mode, VLLM_SKIP_WARMUP="true")
    seen = on_card.scenario("answers", env, checkpoint(name), CHATS[:2], SCORED, **options)
    rounding = {"weights": True, "inputs": "token", "cache": True}
    ours, theirs = fp8.errors(checkpoint(name), CHATS[:2], seen["results"], **rounding)
    assert 0.2 * theirs < ours <= 1.5 * theirs
    assert seen["card"]["cpu_fallbacks"] == 0


@pytest.mark.card
@pytest.mark.parametrize("name", cases(SIZES, usual=lambda name: name == E))
def test_bfloat16_on_the_card(checkpoint, name):
    """The chats are many, because a few tokens whose expert or key flips would sway a small sample's mean."""
    rng = random.Random(0)
    asked = [[{"role": "user", "content": chats.words(rng, 1 + index % 20)}] for index in range(48)]
    env = on_card.environment(VLLM_SKIP_WARMUP="true")
    seen = on_card.scenario("answers", env, checkpoint(name), asked, **ON_THE_CARD | {"max_num_seqs": 16})
    assert_close_in_bfloat16(checkpoint(name), asked, seen["results"])


@pytest.mark.card
@pytest.mark.parametrize("mode", on_card.COSTLY_MODES)
def test_layers_of_one_kind_share_their_recipes(tmp_path, mode):
    """Each layer picks its own per-layer embedding, which must not give it a recipe of its own."""

    def compilations(repeats):
        folder = tmp_path / str(repeats)
        folder.mkdir()
        layers = {"layer_types": [WINDOWED, GLOBAL] * 2 * repeats, "num_hidden_layers": 4 * repeats}
        gemma4_text(folder, 0, "e", num_kv_shared_layers=2 * repeats, **layers)
        env = on_card.environment(mode, VLLM_SKIP_WARMUP="true")
        params = SamplingParams(max_tokens=2, ignore_eos=True)
        seen = on_card.scenario("answers", env, folder, CHATS[0], params, **ON_THE_CARD)
        return seen["card"]["compilations"]

    assert compilations(1) == compilations(2) > 0


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("name", "ranks"), cases(SIZES, (1, 2), usual=lambda name, ranks: ranks == 1 and name != DENSE)
)
def test_an_adapter_on_every_linear_map_in_a_slot_and_merged(checkpoint, expected, tmp_path, name, ranks):
    """The adapter also covers the router, the per-layer projections, and a `k_proj` that gives the values."""
    wanted = adapters.answers(adapters.write(checkpoint(name), tmp_path, target_modules="all-linear"), CHATS)
    options = SMALL | {"tensor_parallel_size": ranks}
    requests = [LoRARequest("tuned", 1, tmp_path)] * len(CHATS) + [None] * len(CHATS)
    with exact_llm(checkpoint(name), enable_lora=True, **options) as llm:
        results = llm.chat(CHATS * 2, chats.GREEDY, lora_request=requests)
    assert_same_answers(results, wanted + expected(name)[1:4])
    with exact_llm(checkpoint(name), merge_lora=tmp_path, **options) as llm:
        assert_same_answers(llm.chat(CHATS, chats.GREEDY), wanted)


@pytest.mark.card
@pytest.mark.slow
@pytest.mark.parametrize("mode", on_card.MODES)
def test_an_adapter_on_the_card(checkpoint, expected, tmp_path, mode):
    wanted = adapters.answers(adapters.write(checkpoint(E), tmp_path, target_modules="all-linear"), CHATS[:1])
    options = ON_THE_CARD | {"dtype": "float32", "enable_lora": True}
    env = on_card.environment(mode, VLLM_SKIP_WARMUP="true")
    requests = [LoRARequest("tuned", 1, tmp_path), None]
    seen = on_card.scenario("with_adapters", env, checkpoint(E), CHATS[:1] * 2, requests, **options)
    assert_same_answers(seen["results"], [*wanted, expected(E)[1]])


@pytest.mark.lengthy
def test_a_schema_holds_under_the_logit_cap(checkpoint):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    wanted = StructuredOutputsParams(json=schema | {"additionalProperties": False})
    params = SamplingParams(seed=0, n=4, max_tokens=60, structured_outputs=wanted)
    (result,) = padded_llm(checkpoint(E), **SMALL).chat(CHATS[0], params)
    assert [type(json.loads(output.text)["a"]) for output in result.outputs] == [bool] * 4
