"""A request that takes an unusual path through a verify step must not disturb the other rows."""

import pytest

from hpu_mm import SamplingParams, StructuredOutputsParams
from tests.support import chats
from tests.support.padded import exact_llm
from tests.support.parity import assert_idle
from tests.support.speculation.drafting import Coached, assert_same_results

TEXT_ONLY = {"max_model_len": 64, "block_size": 4, "limit_mm_per_prompt": {"image": 0}}


def with_and_without_drafts(folder, prompts, params, **options):
    """Returns the results of a run with drafts, which must equal those of a run without."""
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    with exact_llm(folder, **TEXT_ONLY, **options) as llm:
        plain = llm.generate(prompts, params)
    speculation = {"method": "ngram", "adaptive": False}
    with exact_llm(folder, **TEXT_ONLY, **options, speculative_config=speculation) as llm:
        speculator = llm._engine.core.speculator
        speculator.proposer = Coached(speculator.proposer, plain)
        results = llm.generate(prompts, params)
        assert llm.stats()["spec_accepted_tokens"] > 0
        assert_idle(llm.stats())
    assert_same_results(results, plain)
    return results


def test_a_row_switches_to_longrope_while_others_verify_drafts(checkpoint):
    """The scheduler requeues that row's sequence before the step is sampled."""
    prompts = [list(range(100, 100 + length)) for length in (20, 28, 31, 32, 33, 5)]
    overrides = {"original_max_position_embeddings": 32}
    with_and_without_drafts(checkpoint("phi3v-tiny"), prompts, chats.GREEDY, hf_overrides=overrides)


@pytest.mark.parametrize("before", ["<[50]>", "<[50]> <[51]> <[52]>"])
def test_a_grammar_that_forces_a_token_without_a_logit_fails_alone(mllama, before):
    """Token 512 is the image token, which the tokenizer has and the LM head lacks."""
    grammar = StructuredOutputsParams(grammar=f"start: {before} <[512]> <[53]>")
    forced = SamplingParams(temperature=0, frequency_penalty=0.1, logprobs=1, structured_outputs=grammar)
    results = with_and_without_drafts(mllama, [[7], [8]], [forced, chats.GREEDY])
    assert [result.outputs[0].finish_reason for result in results] == ["error", "length"]
