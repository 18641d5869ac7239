"""Runs a workload that combines every feature with speculative decoding, for comparison with a plain run."""

import itertools
import random
import sys

import pytest

from hpu_mm import LLM, SamplingParams, StructuredOutputsParams
from hpu_mm.lora.request import LoRARequest
from hpu_mm.speculation.proposer import Proposer
from tests.support import chats
from tests.support.padded import padded_llm

FORM = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "count": {"type": "integer", "maximum": 99}},
    "required": ["colour", "count"],
    "additionalProperties": False,
}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 30},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3},
    # With its usual seed, this request has a draw so near a token's edge that rounding decides it.
    {
        "temperature": 1.0,
        "seed": 7,
        "structured_outputs": StructuredOutputsParams(json=FORM),
        "ignore_eos": False,
    },
    {"temperature": 1.2, "frequency_penalty": -0.5, "n": 2},
    {"temperature": 0.7, "min_tokens": 6, "stop_token_ids": list(range(100, 180)), "ignore_eos": False},
    {"temperature": 0, "bad_words": ["the picture"], "logit_bias": {7: 2.0}, "stop": ["ba"]},
]


class Coached(Proposer):
    """This proposer asks the real one, and then mostly answers with the true tokens, some of them spoilt.

    A drafter with random weights is never right, so it alone would not test what follows an accepted draft.
    """

    def __init__(self, proposer, results):
        self._proposer, self._rng = proposer, random.Random(0)
        self._answers = [x.prompt_token_ids + y.token_ids for x in results for y in x.outputs]

    def propose(self, requests):
        return list(map(self._coached, requests, self._proposer.propose(requests)))

    def _coached(self, request, drafts):
        known = request.sequence.token_ids
        assert len(drafts) <= request.limit
        answers = [answer for answer in self._answers if answer[: len(known)] == known]
        if not answers or self._rng.random() < 0.2:
            return drafts
        true = self._rng.choice(answers)[len(known) :][: self._rng.randint(0, 2 * request.limit)]
        return [token ^ (self._rng.random() < 0.15) for token in true[: request.limit]]

    def has_guess(self, sequence):
        return self._rng.random() < 0.85

    def forget(self, sequence):
        self._proposer.forget(sequence)


def answer_all(llm, name, adapter):
    """Answers each of the `SETTINGS` at once, and then some again from the prefix cache."""
    conversations = (chats.standard(name) * len(SETTINGS))[: len(SETTINGS)]
    common = {"max_tokens": 20, "ignore_eos": True, "logprobs": 2}
    params = [SamplingParams(**common | {"seed": seed} | more) for seed, more in enumerate(SETTINGS)]
    loras = [LoRARequest("a", 1, str(adapter)) if i % 3 == 1 else None for i in range(len(params))]
    results = llm.chat(conversations, params, lora_request=loras)
    llm.chat(conversations[1], SamplingParams(max_tokens=1), lora_request=loras[1])
    return results + llm.chat(conversations[1:3], params[1:3], lora_request=loras[1:3])


def _preempting(core):
    """Returns the core's `step`, made to preempt now and then, since a full cache does so only by luck."""
    step, numbers = core.step, itertools.count(1)

    def preempting_step():
        if next(numbers) % 23 == 0:
            for sequence in [x for x in core.scheduler.running.values() if x.is_decoding][-1:]:
                core.scheduler.preempt(sequence)
        return step()

    return preempting_step


def run_coached(folder, name, adapter, plain, is_padded_cpu=False, **options):
    """Returns the workload's results with coached drafts, the engine's counters, and any card's counters."""
    with (padded_llm if is_padded_cpu else LLM)(folder, **options) as llm:
        core = llm._engine.core
        core.speculator.proposer = Coached(core.speculator.proposer, plain)
        core.step = _preempting(core)
        # An adapter is copied into its slot outside the graphs, so that happens before the card's count.
        llm.generate("a", SamplingParams(max_tokens=1), lora_request=LoRARequest("a", 1, str(adapter)))
        card = getattr(sys.modules.get("habana_frameworks.sim"), "stats", None)
        before = card and card.snapshot()
        results = answer_all(llm, name, adapter)
        return results, llm.stats(), card and card.since(before)


def assert_same_results(results, plain):
    """Asserts that two runs gave the same tokens and texts, and logprobs that differ only by rounding."""
    for index, (result, wanted) in enumerate(zip(results, plain, strict=True)):
        for ours, theirs in zip(result.outputs, wanted.outputs, strict=True):
            assert ours.token_ids == theirs.token_ids, f"request {index}"
            assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
            for a, b in zip(ours.logprobs, theirs.logprobs, strict=True):
                assert _values(a) == pytest.approx(_values(b), abs=2e-4), f"request {index}"


def _values(logprobs):
    return {token: entry.logprob for token, entry in logprobs.items()}
