"""These tests verify drafts in a hybrid model, whose recurrent states must forget the rejected ones."""

import pytest
import torch

from hpu_mm import LLM
from hpu_mm.bucketing.buckets import Phase
from hpu_mm.step import NO_TOKEN
from tests.speculation import test_verify as verify
from tests.support import on_card
from tests.support.marks import cases
from tests.support.parity import assert_same_answers

pytest.importorskip("transformers.models.qwen3_5")

NAME = "qwen3.5-tiny"
OPTIONS = verify.settings(NAME)


@pytest.fixture(scope="module")
def recording(checkpoint, expected):
    recording = verify.record(checkpoint(NAME), NAME, **OPTIONS)
    assert_same_answers(recording.results, expected(NAME)[: verify.CHATS])
    return recording


@pytest.mark.parametrize("engine", cases(["exact", "in_place"], quick=lambda engine: engine == "exact"))
def test_rejected_drafts_leave_no_trace_even_if_they_are_nan(checkpoint, recording, engine):
    used = {token for x in recording.results for token in (*x.prompt_token_ids, *x.outputs[0].token_ids)}
    poison = min(set(range(1, 500)) - used)
    with verify.ENGINES[engine](checkpoint(NAME), **OPTIONS, **verify.SPECULATION) as llm:
        runner = verify.worker_of(llm).runner
        verify.assert_same_tokens(verify.decode_with_drafts(runner, recording)[0], recording)

        decoder = runner._forward._traced._decoder
        embed = decoder.embed
        decoder.embed = lambda ids, *rest: torch.where(ids[:, None] == poison, torch.nan, embed(ids, *rest))
        runner.graphs.drop(*Phase)  # A replay would not run the changed function.
        kept, rejected = verify.decode_with_drafts(runner, recording, wrong_token=poison)
    assert NO_TOKEN in [token.token_id for token in rejected]
    verify.assert_same_tokens(kept, recording)


@pytest.mark.lengthy
def test_replayed_bfloat16_steps_give_the_tokens_of_plain_steps(checkpoint, monkeypatch):
    def in_bfloat16(folder, **options):
        return LLM(folder, device="cpu", dtype="bfloat16", **options)

    monkeypatch.setattr(verify, "exact_llm", in_bfloat16)
    recording = verify.record(checkpoint(NAME), NAME, **OPTIONS)
    with in_bfloat16(checkpoint(NAME), **OPTIONS, **verify.SPECULATION) as llm:
        runner = verify.worker_of(llm).runner
        for _ in range(2):  # The second pass only replays the steps that the first has recorded.
            verify.assert_same_tokens(verify.decode_with_drafts(runner, recording)[0], recording)


@pytest.mark.card
@pytest.mark.slow
@pytest.mark.parametrize("mode", on_card.MODES)
def test_a_commit_compiles_nothing_on_the_card(checkpoint, recording, mode):
    options = OPTIONS | verify.SPECULATION
    kept, used, stats = on_card.in_a_fork(
        on_card.environment(mode), verify.verify_on_the_card, checkpoint(NAME), recording, options
    )
    verify.assert_same_tokens(kept, recording)
    assert "verify" in used
    assert (stats["late_compilations"], stats["cpu_fallbacks"]) == (0, 0)
