"""These tests check verify steps on the CPU's bfloat16 kernels, which must equal plain steps bit for bit."""

from array import array
from unittest import mock

import pytest

from hpu_mm import LLM, SamplingParams
from hpu_mm.backends import cpu
from hpu_mm.backends.cpu import native
from hpu_mm.backends.cpu.native import NativeKernels
from hpu_mm.backends.cpu.widening import WideningKernels
from hpu_mm.bucketing.buckets import Phase
from hpu_mm.speculation.ngram import NgramProposer

# The first answer crosses the 128 slots that one step of the online softmax covers.
PROMPTS = [{"prompt_token_ids": [5 + index * 7 % 90 for index in range(length)]} for length in (110, 9, 30)]
PARAMS = [
    SamplingParams(temperature=temperature, seed=1, max_tokens=40, ignore_eos=True, logprobs=3)
    for temperature in (0, 1, 0)
]


@pytest.mark.parametrize("kernels", [NativeKernels, WideningKernels])
def test_drafts_change_no_bit_of_the_logprobs(checkpoint, monkeypatch, kernels):
    folder = checkpoint("llama-wide-heads")
    monkeypatch.setattr(cpu, "bfloat16_kernels", kernels)
    with LLM(folder, device="cpu", block_size=4) as llm:
        wanted = llm.generate(PROMPTS, PARAMS)
    whole = {len(x.prompt_token_ids): x.prompt_token_ids + x.outputs[0].token_ids for x in wanted}

    def continuation(proposer, sequence, limit):
        """Returns the true tokens in varying number, with a wrong one at every seventh position."""
        tokens, start = whole[len(sequence.request.token_ids)], len(sequence.token_ids)
        positions = range(start, min(len(tokens), start + 1 + start % limit))
        return [tokens[position] ^ (position % 7 == 0) for position in positions]

    monkeypatch.setattr(NgramProposer, "_continuation", continuation)
    monkeypatch.setattr(NgramProposer, "has_guess", lambda proposer, sequence: True)
    speculation = {"method": "ngram", "num_speculative_tokens": 8, "adaptive": False}
    with LLM(folder, device="cpu", block_size=4, speculative_config=speculation) as llm:
        assert [x.outputs for x in llm.generate(PROMPTS, PARAMS)] == [x.outputs for x in wanted]
        assert 60 < llm.stats()["spec_accepted_tokens"] < llm.stats()["spec_draft_tokens"]
        graphs = llm._engine.core.executor.worker.runner.graphs._graphs
    # All the layers of a verify step replay as one program.
    tapes = [graph._tape for (phase, _), graph in graphs.items() if phase is Phase.VERIFY]
    assert {sum(isinstance(call, array) for call in tape.calls) for tape in tapes} == {1}


@pytest.mark.parametrize(
    "name", ["llama-wide-heads", pytest.param("qwen3.5-text-tiny", marks=pytest.mark.slow)]
)
def test_start_up_records_the_steps_that_drafts_add_to_one_request(checkpoint, name):
    folder = checkpoint(name)
    speculation = {"model": folder, "num_speculative_tokens": 3, "adaptive": False}
    with LLM(folder, device="cpu", max_model_len=256, speculative_config=speculation) as llm:
        worker = llm._engine.core.executor.worker
        graphs = [runner.graphs._graphs for runner in (worker.runner, worker.draft_runner)]
        recorded = [set(each) for each in graphs]
        llm.generate(PROMPTS[1], PARAMS[0])
        assert llm.stats()["spec_accepted_tokens"] > 20
        # A step without drafts is recorded when it first runs, as in an engine without speculation.
        assert {key for key in graphs[0] if key[0] is Phase.VERIFY} == recorded[0]
        assert set(graphs[1]) == recorded[1]


def test_drafts_keep_a_batch_within_the_thin_matmul(checkpoint, monkeypatch):
    """Twelve rows with seven drafts each would take torch's matmul, which rounds a real model differently."""
    monkeypatch.setattr(NgramProposer, "_continuation", lambda proposer, sequence, limit: [3] * limit)
    monkeypatch.setattr(NgramProposer, "has_guess", lambda proposer, sequence: True)
    speculation = {"method": "ngram", "adaptive": False}
    with LLM(checkpoint("llama-wide-heads"), device="cpu", speculative_config=speculation) as llm:
        runner = llm._engine.core.executor.worker.runner
        runner.forward = mock.Mock(wraps=runner.forward)
        llm.generate(PROMPTS[1:2] * 12, SamplingParams(max_tokens=12, ignore_eos=True))
    verified = [call.args[0].rows for call in runner.forward.call_args_list if call.args[0].has_drafts]
    assert max(map(len, verified)) == 12
    assert max(sum(len(row.token_ids) for row in rows) for rows in verified) == native._THIN_ROWS
