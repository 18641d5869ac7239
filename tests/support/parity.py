"""This module holds the assertions that compare the engine's answers with the reference's."""

from functools import partial

import pytest
import torch

from hpu_mm.qa.harness import chosen_logprobs
from tests.support import reference

FLOAT32_TOLERANCE = 1e-3


def assert_same_answers(results, expected):
    for index, (result, answer) in enumerate(zip(results, expected, strict=True)):
        (output,) = result.outputs
        assert result.prompt_token_ids == answer.prompt_ids, f"request {index}"
        assert output.token_ids == answer.token_ids, f"request {index}"
        assert chosen_logprobs(output) == pytest.approx(answer.logprobs, abs=FLOAT32_TOLERANCE), (
            f"request {index}"
        )


def assert_close_in_bfloat16(folder, conversations, results, **settings):
    """Asserts that the engine is no noisier than transformers in bfloat16.

    The two may choose different tokens, so the reference scores the tokens that the engine chose.
    """
    outputs, rounded = [result.outputs[0] for result in results], reference.fresh(folder, **settings)
    tokens = torch.tensor([token for output in outputs for token in output.token_ids])[:, None]

    def logprobs(score):
        rows = [score(chat, output.token_ids) for chat, output in zip(conversations, outputs, strict=True)]
        return torch.cat(rows).float().log_softmax(-1)

    scores = logprobs(partial(reference.score, folder, **settings))
    exact = scores.gather(1, tokens)[:, 0]
    with rounded.in_bfloat16():
        theirs = (logprobs(rounded.score).gather(1, tokens)[:, 0] - exact).abs()
    ours = (torch.tensor([value for output in outputs for value in chosen_logprobs(output)]) - exact).abs()
    assert ours.mean() <= 1.25 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()

    steps = (step for output in outputs for step in range(len(output.token_ids)))
    for step, row in zip(steps, scores, strict=True):
        row[rounded.banned(step)] = -torch.inf
    assert (scores.amax(-1) - exact).max() <= 2 * theirs.max()  # A greedy token loses only a near-tie.


def assert_idle(stats):
    assert stats["kv_blocks_free"] == stats["kv_blocks_total"]
    assert stats["window_blocks_free"] == stats["window_blocks_total"]
    assert stats["state_blocks_free"] == stats["state_blocks_total"]
    assert stats["media_blocks_free"] == stats["media_blocks_total"]


def assert_drafted_under_pressure(stats):
    """Asserts that a run accepted and rejected drafts, preempted and hit the cache, and stayed warm."""
    assert stats["spec_drafts"] / 2 < stats["spec_accepted_tokens"] < stats["spec_draft_tokens"]
    assert stats["preemptions"] > 0
    assert stats["cached_tokens"] > 0
    assert (stats["late_compilations"], stats["cpu_fallbacks"]) == (0, 0)
    assert_idle(stats)


def assert_promises_kept(seen, expected, options):
    """Asserts the engine's guarantees on a card, given `seen`, the result of the scenario `traffic`."""
    card, stats, profile = seen["card"], seen["stats"], seen["profile"]
    assert_same_answers(seen["results"], expected)
    assert (card["compilations"], card["captures"], card["dynamic_kernels"]) == (0, 0, 0)
    assert stats["late_compilations"] == 0
    assert card["replays"] > stats["steps"]
    assert (card["loose_kernels"], card["cpu_fallbacks"]) == (0, 0)
    assert (card["blocking_uploads"], card["sorted_elements"]) == (0, 0)
    assert seen["decode"]["launches"] <= seen["layers"] + 3
    assert seen["peak"] <= profile["peak_bytes"] <= 0.9 * seen["capacity"]
    assert profile["peak_bytes"] > 0.89 * seen["capacity"]  # The remaining memory became blocks.
    assert profile["kv_blocks"] == stats["kv_blocks_total"]
    cap = min(options.get("max_num_prefill_seqs", 4), options["max_num_seqs"])
    assert 1 <= stats["peak_prefill_seqs"] <= profile["prefill_seqs"] == cap
    assert_idle(stats)
