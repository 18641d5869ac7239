"""These tests run verify steps on a runner, without a scheduler or a proposer.

An engine without drafts first answers some chats, and its steps are recorded. Another runner then repeats the
prefill steps, and decodes with drafts that are cut at random from the known answers, and partly wrong.
"""

import json
import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch

from hpu_mm import LLM, LoRARequest
from hpu_mm.bucketing.buckets import Phase
from hpu_mm.bucketing.shapes import has_buckets
from hpu_mm.qa.rank_hooks import run_edges
from hpu_mm.step import NO_TOKEN, StepPlan
from tests.support import chats, on_card
from tests.support.marks import cases
from tests.support.padded import exact_llm, padded_llm
from tests.support.parity import FLOAT32_TOLERANCE, assert_same_answers
from tests.support.weights import adapters

DRAFTS = 3
SPECULATION = {"speculative_config": {"method": "ngram", "num_speculative_tokens": DRAFTS}}
BLOCK = 8
CHATS = 3


class Recording(NamedTuple):
    prefills: list  # These are the prefill steps.
    # For each sequence, this has the row, the sampling row and the sampled token of each decode step.
    decodes: dict
    results: list


def settings(name, **more):
    length = chats.context(name)
    limits = {"max_model_len": length, "block_size": BLOCK, "max_num_seqs": CHATS + 1}
    blocks = CHATS * length // BLOCK
    return limits | {"num_gpu_blocks_override": blocks, "enable_prefix_caching": False} | more


def worker_of(llm):
    return llm._engine.core.executor.worker


def record(folder, name, lora_request=None, **options):
    """Answers the checkpoint's first chats without drafts, and returns the steps that did it."""
    with exact_llm(folder, **options) as llm:
        runner = worker_of(llm).runner
        prefills, decodes, calls = [], defaultdict(list), []
        forward, sample, collect = runner.forward, runner.sample, runner.collect

        def recorded_forward(step):
            calls[:] = [step]
            if not step.is_decode:
                prefills.append(step._replace(rows=[row._replace(block_table=()) for row in step.rows]))
            return forward(step)

        def recorded_sample(rows):
            calls.append([row._replace(returns_cross_attention=True) for row in rows])
            sample(calls[-1])

        def recorded_collect():
            output, (step, rows) = collect(), calls
            for entry in zip(step.rows, rows, output.tokens, strict=True) if step.is_decode else ():
                decodes[entry[0].sequence_id].append(entry)
            return output

        runner.forward, runner.sample, runner.collect = recorded_forward, recorded_sample, recorded_collect
        results = llm.chat(chats.standard(name)[:CHATS], chats.GREEDY, lora_request=lora_request)
    return Recording(prefills, dict(decodes), results)


def decode_with_drafts(runner, recording, wrong_token=None):
    """Repeats a recording with drafts, and returns each sequence's kept tokens and the rejected samples."""
    rng = random.Random(0)
    per_sequence = runner.bounds.limits.max_model_len // BLOCK
    blocks = rng.sample(range(1, 1 + CHATS * per_sequence), CHATS * per_sequence)

    def with_blocks(row):
        table = blocks[row.sequence_id * per_sequence :][:per_sequence]
        return row._replace(block_table=table, window_table=table)

    def verify_row(entries):
        rows = [row for row, *_ in entries]
        token_ids = [row.token_ids[0] for row in rows]
        if len(rows) > 1 and rng.random() < 0.6:
            wrong = rng.randrange(1, len(rows))
            token_ids[wrong] = wrong_token or token_ids[wrong] ^ 1
        return with_blocks(rows[0])._replace(
            token_ids=token_ids,
            positions=np.concatenate([row.positions for row in rows], 1).tolist()
            if rows[0].positions
            else (),
            cross=[view._replace(end=len(rows)) for view in rows[0].cross],
        )

    for step in recording.prefills:
        runner.forward(step._replace(rows=list(map(with_blocks, step.rows))))
    kept, rejected = {sequence: [] for sequence in recording.decodes}, []
    while left := [x[len(kept[key]) :] for key, x in recording.decodes.items() if len(kept[key]) < len(x)]:
        query_len = rng.choice([1, *[1 + DRAFTS] * 4])
        parts = [entries[: rng.randint(1, query_len)] for entries in rng.sample(left, len(left))]
        rows = list(map(verify_row, parts))
        step = StepPlan(True, rows, sampled_rows=range(len(rows)), query_len=query_len)
        assert has_buckets(step, runner.bounds, runner.graphs.buckets)
        runner.forward(step)
        runner.sample([sampling for part in parts for _, sampling, _ in part])
        tokens = runner.collect().tokens
        for row, row_tokens in zip(rows, step.kept_tokens(tokens), strict=True):
            kept[row.sequence_id] += row_tokens
            rejected += tokens[len(row_tokens) : len(row.token_ids)]
            tokens = tokens[len(row.token_ids) :]
    assert rejected
    return kept, rejected


def assert_same_tokens(kept, recording, tolerance=FLOAT32_TOLERANCE):
    for sequence, entries in recording.decodes.items():
        for token, (*_, plain) in zip(kept[sequence], entries, strict=True):
            assert token.token_id == plain.token_id
            assert token.logprob == pytest.approx(plain.logprob, abs=tolerance)
            if plain.cross_attention is not None:
                np.testing.assert_allclose(token.cross_attention, plain.cross_attention, atol=tolerance)


ENGINES = {
    "exact": exact_llm,
    "in_place": padded_llm,
    "gather": lambda folder, **options: padded_llm(folder, decode_attention="gather", **options),
}
# Between them, these have cross-attention, both kinds of window, shared KV caches, M-RoPE and word times.
FAMILIES = ["mllama-tiny", "gemma4-text-tiny", "whisper-tiny", "mistral-tiny", "qwen3-vl-moe-tiny"]


@pytest.mark.parametrize(
    ("name", "engine"),
    cases(
        FAMILIES,
        ENGINES,
        usual=lambda name, engine: name in FAMILIES[:3] and engine == "in_place",
        quick=lambda name, engine: name == "gemma4-text-tiny",
    ),
)
def test_verify_steps_give_the_tokens_of_plain_steps_and_of_the_reference(checkpoint, expected, name, engine):
    recording = record(checkpoint(name), name, **settings(name))
    assert_same_answers(recording.results, expected(name)[:CHATS])
    with ENGINES[engine](checkpoint(name), **settings(name, **SPECULATION)) as llm:
        kept, _ = decode_with_drafts(worker_of(llm).runner, recording)
    assert_same_tokens(kept, recording)


@pytest.mark.parametrize(
    ("cache", "engine"),
    cases(
        ["auto", "fp8"],
        ENGINES,
        usual=lambda *case: case in (("fp8", "in_place"), ("auto", "exact")),
        quick=lambda _, engine: engine == "exact",
    ),
)
def test_a_nan_in_a_rejected_draft_reaches_no_kept_token(checkpoint, cache, engine):
    name = "llama-tiny"
    options = settings(name, kv_cache_dtype=cache)
    recording = record(checkpoint(name), name, **options)
    used = {token for x in recording.results for token in (*x.prompt_token_ids, *x.outputs[0].token_ids)}
    poison = min(set(range(1, 500)) - used)
    with ENGINES[engine](checkpoint(name), **options, **SPECULATION) as llm:
        runner = worker_of(llm).runner
        decoder = runner._forward._traced._decoder
        embed = decoder.embed
        decoder.embed = lambda ids, *rest: torch.where(ids[:, None] == poison, torch.nan, embed(ids, *rest))
        runner.graphs.drop(*Phase)  # A replay would not run the changed function.
        kept, rejected = decode_with_drafts(runner, recording, wrong_token=poison)
    assert NO_TOKEN in [token.token_id for token in rejected]
    assert_same_tokens(kept, recording)


@pytest.mark.lengthy
@pytest.mark.parametrize("engine", cases(["exact", "in_place"], usual=lambda engine: engine == "exact"))
def test_each_draft_uses_the_adapter_of_its_row(mllama, tmp_path, engine):
    name = "mllama-tiny"
    tuned = adapters.write(mllama, tmp_path, target_modules=f"{adapters.TEXT}|lm_head")
    options = settings(name, enable_lora=True, max_lora_rank=4)
    recording = record(mllama, name, [None, None, LoRARequest("tuned", 1, str(tmp_path))], **options)
    assert_same_answers(recording.results[2:], adapters.answers(tuned, chats.standard(name)[2:CHATS]))
    with ENGINES[engine](mllama, **options, **SPECULATION) as llm:
        kept, _ = decode_with_drafts(worker_of(llm).runner, recording)
    assert_same_tokens(kept, recording)


@pytest.mark.slow
def test_the_profile_run_and_warm_up_cover_the_verify_phases(run, mllama, tmp_path):
    speculation = json.dumps(SPECULATION["speculative_config"])
    flags = ["--max-model-len=64", "--max-num-seqs=2", "--dtype=float32", "--speculative-config", speculation]
    peaks = json.loads(run("profile", mllama, "--json", *flags)[1])["step_bytes"]
    assert peaks["verify"] > peaks["decode"]
    assert peaks["cross_verify"] > peaks["cross_decode"]
    assert run("warmup", mllama, "--timings", tmp_path / "timings.json", *flags)[0] == 0
    timed = {entry["phase"] for entry in json.loads((tmp_path / "timings.json").read_text())["buckets"]}
    assert {"verify", "cross_verify"} <= timed


def verify_on_the_card(folder, recording, options):
    with LLM(folder, dtype="float32", **options) as llm:
        kept, _ = decode_with_drafts(worker_of(llm).runner, recording)
        used = llm.stats()["padding"]
        run_edges(worker_of(llm))
        return kept, used, llm.stats()


@pytest.mark.card
@pytest.mark.parametrize(
    ("name", "mode", "attention"),
    cases(
        FAMILIES[:3],
        on_card.MODES,
        ["in_place", "gather"],
        usual=lambda *case: case == ("gemma4-text-tiny", "lazy", "in_place"),
    ),
)
def test_verify_steps_compile_nothing_on_the_card(checkpoint, name, mode, attention):
    recording = record(checkpoint(name), name, **settings(name))
    options = settings(name, decode_attention=attention, **SPECULATION)
    kept, used, stats = on_card.in_a_fork(
        on_card.environment(mode), verify_on_the_card, checkpoint(name), recording, options
    )
    assert_same_tokens(kept, recording)
    assert Phase.VERIFY.value in used
    assert (Phase.CROSS_VERIFY.value in used) == (name == "mllama-tiny")
    assert (stats["late_compilations"], stats["cpu_fallbacks"]) == (0, 0)


def edges_on_the_card(folder, options):
    with LLM(folder, **options) as llm:
        run_edges(worker_of(llm))
        return llm.stats()


@pytest.mark.card
@pytest.mark.slow
def test_verify_steps_on_fp8_caches_stay_on_the_card(mllama):
    options = settings("mllama-tiny", kv_cache_dtype="fp8", quantization="fp8", **SPECULATION)
    stats = on_card.in_a_fork(on_card.environment(), edges_on_the_card, mllama, options)
    assert {Phase.VERIFY.value, Phase.CROSS_VERIFY.value} <= stats["padding"].keys()
    assert (stats["late_compilations"], stats["cpu_fallbacks"]) == (0, 0)
