"""These tests check the engine's promises for embedders and rerankers, and its features beside pooling."""

import asyncio
import json
import random
import shutil
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hpu_mm import (
    LLM,
    AsyncLLM,
    ConfigError,
    LoRARequest,
    ModelError,
    PoolingParams,
    RequestError,
    SamplingParams,
)
from hpu_mm.qa.references.base import FLOAT32
from hpu_mm.traces.trace_file import read_trace
from tests.support import on_card, scenarios
from tests.support.chats import picture, user, words
from tests.support.checkpoints.pooling import add_dense, edit_json
from tests.support.marks import cases
from tests.support.padded import BOTH, exact_llm, padded_llm
from tests.support.parity import assert_idle
from tests.support.pooling import reference as reference
from tests.support.pooling.reference import EMBEDDERS, RERANKERS, TOLERANCE
from tests.support.weights import adapters

SMALL = {"max_model_len": 256, "max_num_batched_tokens": 64}
FLAGS = ["--device=cpu", "--dtype=float32", "--max-model-len=64", "--max-num-seqs=4"]
TEXTS = [words(random.Random(count), count) for count in (1, 4, 12, 40)]
QUERY = "what is in the picture of two cats"


def token_prompts():
    """Returns prompts with and without a common start. The last two are equal, and fill the context."""
    rng = random.Random(0)
    start, longest = ([rng.randrange(20, 200) for _ in range(count)] for count in (37, 256))
    ends = ([rng.randrange(20, 200) for _ in range(count)] for count in (1, 5, 30, 91, 2, 11))
    return [start[: (37, 37, 0)[index % 3]] + end for index, end in enumerate(ends)] + [longest] * 2


def vectors(results):
    return np.array([result.outputs.embedding for result in results])


def scores(results):
    return np.array([result.outputs.score for result in results])


def network_of(folder):
    return transformers.AutoModel.from_pretrained(folder, **FLOAT32)


@torch.no_grad()
def last_states(network, prompts):
    return torch.stack([network(input_ids=torch.tensor([x])).last_hidden_state[0, -1] for x in prompts])


def unit(states):
    return torch.nn.functional.normalize(states, dim=-1).numpy()


def with_weights(folder, target, change):
    """Copies a checkpoint, and applies `change` to the dict of its tensors."""
    shutil.copytree(folder, target)
    weights = change(load_file(target / "model.safetensors"))
    save_file(
        {name: x.clone() for name, x in weights.items()}, target / "model.safetensors", {"format": "pt"}
    )
    return target


@pytest.fixture(scope="module")
def embedder(checkpoint):
    return checkpoint(EMBEDDERS[0])


@pytest.fixture(scope="module")
def llm(embedder):
    with exact_llm(embedder, **SMALL) as opened:
        yield opened


@pytest.mark.parametrize(
    ("name", "make"),
    cases(
        ["qwen3-tiny", "mistral-tiny", "gemma3-tiny", "qwen3.5-tiny", "gemma4-tiny", "mllama-tiny"],
        BOTH,
        usual=lambda name, make: make is padded_llm and name.startswith(("qwen", "gemma3")),
        quick=lambda name, make: name == "qwen3-tiny",
    ),
)
def test_any_decoder_pools_its_last_state(checkpoint, name, make):
    """The families have sliding windows, recurrent states, shared KV caches and cross-attention."""
    prompts = token_prompts()
    expected = unit(last_states(network_of(checkpoint(name)), prompts))
    with make(checkpoint(name), runner="pooling", **SMALL) as llm:
        for _ in range(2):
            results = llm.embed(prompts)
            assert vectors(results) == pytest.approx(expected, abs=TOLERANCE)
        assert results[-1].num_cached_tokens >= 240
        assert_idle(llm.stats())


@pytest.mark.parametrize("name", cases(EMBEDDERS, quick=lambda name: "-vl-" not in name))
def test_an_embedder_loads_with_or_without_the_prefix_and_never_its_head(checkpoint, tmp_path, name):
    def bare(weights):
        return {key.removeprefix("model."): x for key, x in weights.items()}

    def with_head(weights):
        return {f"model.{key}": x for key, x in bare(weights).items()} | {"lm_head.weight": torch.ones(9, 9)}

    seen = []
    for change in (bare, with_head):
        folder = with_weights(checkpoint(name), tmp_path / change.__name__, change)
        edit_json(folder / "config.json", tie_word_embeddings=False)
        with exact_llm(folder, **SMALL) as llm:
            found = vectors(llm.embed(TEXTS, prompt_name="document"))
            seen.append(llm._engine.core.report.weights_bytes)
        assert found == pytest.approx(reference.vectors(checkpoint(name), TEXTS), abs=TOLERANCE)
    stored = load_file(checkpoint(name) / "model.safetensors").values()
    assert seen == [4 * sum(x.numel() for x in stored)] * 2


def test_a_reranker_without_its_untied_head_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(RERANKERS[0]), tmp_path / "model")
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(ModelError, match=r"no tensor lm_head\.weight"):
        exact_llm(folder, **SMALL)


def test_what_cannot_pool_is_refused_by_name(checkpoint, embedder):
    with pytest.raises(ConfigError, match="leave out speculative_config"):
        exact_llm(embedder, speculative_config={"method": "ngram"})
    with pytest.raises(ConfigError, match="speech model, which cannot embed"):
        exact_llm(checkpoint("whisper-tiny"), runner="pooling")


def test_an_embedder_scores_by_cosine_and_embeds_one_query_once(llm, embedder):
    queries = reference.vectors(embedder, [QUERY, *TEXTS], prompt_name="query")
    documents = reference.vectors(embedder, TEXTS)
    before = llm.stats()["prompt_tokens"]
    results = llm.score(QUERY, TEXTS)
    assert scores(results) == pytest.approx(documents @ queries[0], abs=TOLERANCE)
    submitted = llm.stats()["prompt_tokens"] - before
    (query,) = llm.embed(QUERY, prompt_name="query")
    assert sum(len(x.prompt_token_ids) for x in results) == submitted + 3 * len(query.prompt_token_ids)
    by_pair = llm.score(TEXTS, TEXTS[::-1], pooling_params=PoolingParams(use_activation=False))
    assert scores(by_pair) == pytest.approx((queries[1:] * documents[::-1]).sum(1), abs=TOLERANCE)


def test_calls_take_one_input_or_many_and_name_a_bad_one(llm):
    (first,) = llm.embed(TEXTS[1])
    for same in (first.prompt_token_ids, [{"prompt": TEXTS[1]}], [user(TEXTS[1])], [[user(TEXTS[1])]]):
        assert vectors(llm.embed(same)) == pytest.approx(vectors([first]), abs=1e-6)
    assert llm.embed([]) == llm.score(QUERY, []) == []
    sized = llm.embed(TEXTS[:2], pooling_params=[PoolingParams(dimensions=8), PoolingParams()])
    assert [result.outputs.hidden_size for result in sized] == [8, 96]
    for call, message in [
        (lambda: llm.score(TEXTS[:2], TEXTS), "2 queries for 4 documents"),
        (lambda: llm.embed(TEXTS, pooling_params={"dimensions": 8}), "must be a PoolingParams"),
        (lambda: llm.embed(["a", [7] * 257]), "request 1.*truncate_prompt_tokens"),
    ]:
        with pytest.raises(RequestError, match=message):
            call()


def test_documents_of_one_call_share_a_short_query_at_the_defaults(checkpoint):
    folder = checkpoint(RERANKERS[0])
    documents = [f"{number} {TEXTS[1]}" for number in range(20)]
    with exact_llm(folder) as llm:
        results = llm.score(QUERY, documents)
        assert llm.stats()["steps"] == 1
    assert scores(results) == pytest.approx(reference.scores(folder, QUERY, documents), abs=TOLERANCE)
    columns = zip(*(result.prompt_token_ids for result in results), strict=False)
    shared = next(index for index, column in enumerate(columns) if len(set(column)) > 1)
    assert results[0].num_cached_tokens == 0
    assert min(result.num_cached_tokens for result in results[1:]) > max(16, shared - 16)


@pytest.mark.parametrize("make", BOTH)
@pytest.mark.parametrize("value", cases([torch.nan, 1e30], quick=lambda value: value is torch.nan))
def test_a_nan_or_an_overflow_costs_only_its_own_input(embedder, tmp_path, make, value, caplog):
    def poisoned(weights):
        weights["embed_tokens.weight"][300] = value
        return weights

    good = token_prompts()[:6]
    bad = [[*prompt[:-1], 300] for prompt in good]
    if value is torch.nan:  # The final norm of a huge state is finite, so only a NaN reaches later tokens.
        bad = [
            [*prompt[:place], 300, *prompt[place:]]
            for prompt, place in zip(good, (0, 20, 3, -1, 37, 9), strict=True)
        ]
    expected = unit(last_states(network_of(embedder), good))
    with make(with_weights(embedder, tmp_path / "model", poisoned), **SMALL) as llm:
        for _ in range(2):  # The second call finds the bad prompts' blocks in the prefix cache.
            results = llm.embed([prompt for pair in zip(bad, good, strict=True) for prompt in pair])
            assert vectors(results[1::2]) == pytest.approx(expected, abs=TOLERANCE)
            assert ["NaN" in (result.error or "") for result in results] == [True, False] * 6
            assert np.isnan(vectors(results[::2])).all()
        assert_idle(llm.stats())
    assert "6 of 12 results are NaN" in caplog.text


@pytest.mark.parametrize("make", cases(BOTH, quick=lambda make: False))
def test_a_picture_that_breaks_the_encoder_costs_only_its_own_input(checkpoint, make, monkeypatch):
    folder = checkpoint(EMBEDDERS[1])
    inputs = [[picture(0, (64, 64))], [picture(1, (200, 200)), "a"], TEXTS[2], [picture(1, (200, 200)), "b"]]
    with make(folder, **SMALL) as llm:
        (tower,) = llm._engine.core.executor.worker.runner._encoder._towers
        launch = tower._launch

        def fails_on_large_pictures(round_):
            if any(len(work.blocks) > 1 for work in round_.works):
                raise ValueError("broken")
            launch(round_)

        chats = [[user(*([given] if isinstance(given, str) else given))] for given in inputs]
        expected = reference.vectors(folder, inputs)
        with monkeypatch.context() as patch:
            patch.setattr(tower, "_launch", fails_on_large_pictures)
            results = llm.embed(chats)
        assert ["broken" in (result.error or "") for result in results] == [False, True] * 2
        assert vectors(results[::2]) == pytest.approx(expected[::2], abs=TOLERANCE)
        assert vectors(llm.embed(chats)) == pytest.approx(expected, abs=TOLERANCE)
        assert_idle(llm.stats())


def tuned(network, folder, targets):
    """Saves a random LoRA adapter for a network, which has the adapter afterwards."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        peft.get_peft_model(network, config).save_pretrained(folder)
    return network.eval()


@pytest.mark.lengthy
@pytest.mark.parametrize("name", cases(EMBEDDERS, usual=lambda name: "-vl-" not in name))
def test_an_adapter_of_the_bare_network_works_merged_or_by_request(checkpoint, tmp_path, name):
    folder, prompts = checkpoint(name), token_prompts()[:4]
    base = unit(last_states(network_of(folder), prompts))
    adapted = unit(last_states(tuned(network_of(folder), tmp_path, ["q_proj", "down_proj"]), prompts))
    assert np.abs(base - adapted).max(1).min() > 20 * TOLERANCE
    with exact_llm(folder, merge_lora=tmp_path, **SMALL) as llm:
        assert vectors(llm.embed(prompts)) == pytest.approx(adapted, abs=TOLERANCE)
    with padded_llm(folder, enable_lora=True, **SMALL) as llm:
        found = llm.embed(prompts * 2, lora_request=[LoRARequest("a", 1, tmp_path)] * 4 + [None] * 4)
    assert vectors(found) == pytest.approx(np.concatenate([adapted, base]), abs=TOLERANCE)


@pytest.mark.lengthy
def test_an_adapter_of_a_rerankers_head_is_merged_or_refused(checkpoint, tmp_path):
    folder = checkpoint(RERANKERS[0])
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, **FLOAT32)
    network = tuned(network, tmp_path, ["v_proj", "lm_head"])
    adapters.edit(tmp_path, lambda tensors: {name: x for name, x in tensors.items() if "lora_" in name})
    labels = json.loads((folder / "1_LogitScore/config.json").read_text())
    with exact_llm(folder, merge_lora=tmp_path, **SMALL) as llm:
        (result,) = llm.score(QUERY, TEXTS[2])
    logits = network(torch.tensor([result.prompt_token_ids])).logits[0, -1].detach()
    expected = logits[labels["true_token_id"]] - logits[labels["false_token_id"]]
    assert result.outputs.score == pytest.approx(float(expected), abs=TOLERANCE)
    with exact_llm(folder, enable_lora=True, **SMALL) as llm, pytest.raises(RequestError, match="lm_head"):
        llm.score(QUERY, TEXTS, lora_request=LoRARequest("a", 1, tmp_path))


@pytest.mark.lengthy
def test_bfloat16_stays_close(embedder):
    prompts = token_prompts()
    with exact_llm(embedder, **SMALL, dtype="bfloat16") as llm:
        cosines = (vectors(llm.embed(prompts)) * unit(last_states(network_of(embedder), prompts))).sum(1)
    assert 0.995 < cosines.min() < 1 - 1e-6


@pytest.mark.lengthy
def test_an_fp8_score_is_the_difference_of_the_generating_models_logprobs(checkpoint):
    folder, options = checkpoint(RERANKERS[0]), SMALL | {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    labels = json.loads((folder / "1_LogitScore/config.json").read_text())
    with exact_llm(folder, **options) as llm:
        results = llm.score(QUERY, TEXTS)
    logprobs = []
    with exact_llm(folder, runner="generate", **options) as llm:
        for token in labels["true_token_id"], labels["false_token_id"]:
            prompts = [{"prompt_token_ids": [*result.prompt_token_ids, token]} for result in results]
            scored = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
            logprobs.append([result.prompt_logprobs[-1][token].logprob for result in scored])
    assert scores(results) == pytest.approx(np.subtract(*logprobs), abs=TOLERANCE)
    assert np.abs(scores(results) - reference.scores(folder, QUERY, TEXTS)).max() > 20 * TOLERANCE


@pytest.mark.parametrize(
    "name",
    cases([RERANKERS[0], EMBEDDERS[1]], usual=lambda name: name in RERANKERS, quick=lambda name: False),
)
def test_two_ranks_give_the_same_results(checkpoint, tmp_path, name):
    """The reranker's two tokens lie in different shards of the vocabulary, and the embedder has a Dense."""
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    if name in RERANKERS:
        edit_json(folder / "1_LogitScore/config.json", true_token_id=500, false_token_id=30)
    else:
        add_dense(folder, (24, "Tanh", True))
    with exact_llm(folder, tensor_parallel_size=2, **SMALL) as llm:
        if name in RERANKERS:
            found, expected = scores(llm.score(QUERY, TEXTS)), reference.scores(folder, QUERY, TEXTS)
        else:
            inputs = [[picture(0), text] for text in TEXTS]
            found = vectors(llm.embed([[user(*parts)] for parts in inputs]))
            expected = reference.vectors(folder, inputs)
    assert found == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("is_in_process", cases([True, False], usual=lambda is_in_process: is_in_process))
def test_async_calls_match_and_record_a_trace(llm, embedder, tmp_path, request, is_in_process):
    if not is_in_process:
        request.getfixturevalue("core_process")
    options = {"device": "cpu", "dtype": "float32", "max_num_seqs": 2, "record_trace": tmp_path / "trace.csv"}

    async def ask():
        async with AsyncLLM(embedder, **options, **SMALL) as engine:
            with pytest.raises(RequestError, match="request 0"):
                await engine.embed([[7] * 257])
            return await asyncio.gather(engine.embed(TEXTS * 3), engine.score(QUERY, TEXTS))

    embedded, scored = asyncio.run(ask())
    assert vectors(embedded) == pytest.approx(vectors(llm.embed(TEXTS * 3)), abs=1e-5)
    assert scores(scored) == pytest.approx(scores(llm.score(QUERY, TEXTS)), abs=1e-5)
    assert [row.output_tokens for row in read_trace(tmp_path / "trace.csv")] == [0] * (12 + 5)


@pytest.mark.lengthy
def test_commands_show_only_what_a_pooling_model_runs(embedder, run, tmp_path):
    def report(*arguments):
        status, printed, errors = run(*arguments, embedder, "--json", *FLAGS)
        assert status == 0, errors
        return json.loads(printed)

    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"format": 1, "prefill": [[4, 32, 0], [4, 256, 4]]}))
    warmed = [(x["phase"], x["shape"]) for x in report("warmup", f"--bucket-plan={plan}")["buckets"]]
    assert warmed == [("prefill", [4, 256, 4]), ("prefill", [4, 32, 0]), ("pooler", [4])]
    assert set(report("profile")["step_bytes"]) == {"prefill", "pooler"}
    plan.write_text(json.dumps({"format": 1, "prefill": [[4, 63, 4]]}))
    for arguments, message in [
        (["warmup", f"--bucket-plan={plan}"], "no bucket for the step prefill(batch=1, tokens=64"),
        (["plan"], "embeds or reranks"),
        (["bench"], "embeds or reranks"),
    ]:
        status, _, errors = run(*arguments, embedder, *FLAGS)
        assert (status != 0, message in errors) == (True, True), errors


@pytest.mark.slow
def test_steps_and_buckets_can_be_timed(embedder, run, tmp_path):
    _, printed, _ = run("bench", embedder, "--steps", "--json", *FLAGS)
    assert [step["phase"] for step in json.loads(printed)["steps"]] == ["prefill", "pooler"]
    assert run("warmup", embedder, f"--timings={tmp_path / 'timings.json'}", *FLAGS)[0] == 0


def bursts_on_the_card(folder, **options):
    """Sends bursts of random pictures and texts to a card, and returns what the card and the engine saw."""
    rng = random.Random(0)
    with LLM(folder, **options) as llm:
        card, stats = scenarios._card()
        before, card.peak = stats.snapshot(), card.in_use
        for count in (1, 2, 30, 5):
            pictures = ([picture(rng.randrange(9))] * rng.randrange(2) for _ in range(count))
            documents = [{"content": user(*x, words(rng, rng.randint(1, 30)))["content"]} for x in pictures]
            assert not any(result.error for result in llm.score(words(rng, rng.randint(1, 9)), documents))
        seen = {"card": stats.since(before), "peak": card.peak, "capacity": card.capacity}
        return seen | {"stats": llm.stats(), "report": llm._engine.core.report}


@pytest.mark.card
@pytest.mark.parametrize(
    ("mode", "options"),
    cases(
        on_card.MODES,
        [{"quantization": "fp8", "kv_cache_dtype": "fp8"}, {"dtype": "float32"}],
        usual=lambda mode, options: mode == "lazy" and "quantization" in options,
    ),
)
def test_a_card_warms_up_no_decode_and_keeps_its_promises(checkpoint, mode, options):
    options = SMALL | options | {"max_model_len": 384, "max_num_seqs": 8}
    seen = on_card.in_a_fork(
        on_card.environment(mode, 32), bursts_on_the_card, checkpoint(RERANKERS[1]), **options
    )
    card, stats, report = seen["card"], seen["stats"], seen["report"]
    assert {entry.bucket.phase.value for entry in report.warmed} == {"encoder", "prefill", "pooler"}
    idle = (
        "compilations",
        "captures",
        "dynamic_kernels",
        "loose_kernels",
        "cpu_fallbacks",
        "blocking_uploads",
    )
    assert [card[name] for name in idle] == [0] * len(idle)
    assert (stats["late_compilations"], stats["cached_tokens"] > 0) == (0, True)
    assert card["downloads"] <= stats["steps"]
    assert seen["peak"] <= report.memory.peak <= 0.9 * seen["capacity"]
    assert_idle(stats)
