"""Records the drafts that a real engine's head makes, and compares them with those of a plain reference."""

import random
import sys
from functools import partial
from typing import NamedTuple

import torch

from hpu_mm import LLM, SamplingParams
from hpu_mm.lora.request import LoRARequest
from hpu_mm.speculation.proposer import Proposer
from hpu_mm.step import SamplingRow
from tests.support import chats
from tests.support.padded import padded_llm

ANSWER_TOKENS = 20
# A sampled draft changes with a far smaller error in the logits than a greedy one does.
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0},
    {"temperature": 1.3, "top_p": 0.9},
    {"temperature": 2.0, "top_k": 30},
]
# A sequence gets no drafts while its answer has one of these lengths, as when the engine has backed off.
PAUSE = range(5, 11)
PREEMPTED_AT = 14  # A sequence is preempted once its answer has this many tokens, unless it was before.


class Proposal(NamedTuple):
    """A proposal records what the head drafted for one sequence at one step."""

    known_ids: list[int]
    seed: int
    sampling: list[SamplingRow]
    drafts: list[int]


class Recorder(Proposer):
    """This proposer records the head's drafts, and often hands the engine some true tokens in their place.

    A head with random weights is never right, so it alone would not show what follows an accepted draft.
    """

    def __init__(self, proposer, answers):
        self.proposals = []
        self._proposer, self._answers, self._rng = proposer, answers, random.Random(0)

    def propose(self, requests):
        requests = [x._replace(limit=self._rng.choice([1, x.limit, x.limit])) for x in requests]
        return list(map(self._record, requests, self._proposer.propose(requests)))

    def _record(self, request, drafts):
        sequence, _, limit = request
        seed = sequence.request.params.seed
        sampling = sequence.sampling.draft_rows(limit)
        self.proposals.append(Proposal(list(sequence.token_ids), seed, sampling, drafts))
        true = self._answers[seed][sequence.num_output_tokens :][: self._rng.randint(0, limit)]
        return [*true, *drafts[len(true) :]]

    def has_guess(self, sequence):
        return sequence.num_output_tokens not in PAUSE


def conversations(target_name):
    """Returns chats of which later ones repeat earlier ones, or share a prefix with them and then diverge."""
    rng = random.Random(0)
    pictures = [] if chats.is_text_only(target_name) else [chats.picture(0, (160, 160))]
    first = [chats.user(*pictures, chats.words(rng, 12))]
    second, third = ([chats.user(*pictures[:count], chats.words(rng, 5))] for count in (0, 1))
    turns = [[chats.assistant("two cats"), chats.user(text)] for text in ("what is it", "mide sulo é")]
    return [first + turns[0], second, third, first + turns[1], first + turns[0], first]


def has_adapter(seed):
    return seed in (1, 5)


def answer_all(llm, target_name, adapter):
    """Answers the `conversations` in two batches. Each one's seed is its index."""
    results = []
    chats = conversations(target_name)
    for seeds in (range(3), range(3, len(chats))):
        common = {"max_tokens": ANSWER_TOKENS, "ignore_eos": True}
        params = [SamplingParams(seed=seed, **common, **SETTINGS[seed % len(SETTINGS)]) for seed in seeds]
        loras = [LoRARequest("a", 1, str(adapter)) if has_adapter(x) else None for x in seeds]
        results += llm.chat([chats[seed] for seed in seeds], params, lora_request=loras)
    return results


def _preempt_and_schedule(scheduler, schedule, *args):
    for sequence in list(scheduler.running.values()):
        if sequence.num_output_tokens >= PREEMPTED_AT and not sequence.num_preemptions:
            scheduler.preempt(sequence)
    return schedule(*args)


class Run(NamedTuple):
    answers: list[list[int]]
    proposals: list[Proposal]
    stats: dict
    card: dict | None  # These are the simulated card's counters since warm-up.


def run(target, target_name, answers, adapter, is_padded_cpu=False, **options):
    """Runs the workload with a head. `answers` are those of a plain run, from which true drafts are taken."""
    with (padded_llm if is_padded_cpu else LLM)(target, **options) as llm:
        # Loading an adapter takes kernels outside any graph, which the card's counters are to leave out.
        lora = LoRARequest("a", 1, str(adapter))
        llm.generate("two cats", SamplingParams(max_tokens=1), lora_request=lora)
        speculator, scheduler = llm._engine.core.speculator, llm._engine.core.scheduler
        scheduler.schedule = partial(_preempt_and_schedule, scheduler, scheduler.schedule)
        speculator.proposer = recorder = Recorder(speculator.proposer, answers)
        card = getattr(sys.modules.get("habana_frameworks.sim"), "stats", None)
        before = card and card.snapshot()
        results = answer_all(llm, target_name, adapter)
        answers = [result.outputs[0].token_ids for result in results]
        return Run(answers, recorder.proposals, llm.stats(), card and card.since(before))


def plain_sample(logits, row):
    """Returns the token that a sampling row's uniform number picks, by sorting and one cumulative sum."""
    if not row.temperature:
        return int(logits.argmax())
    weights, order = (logits.double() / row.temperature).softmax(-1).sort(descending=True, stable=True)
    if row.top_k:
        weights[row.top_k :] = 0
    weights[weights.cumsum(0) - weights >= row.top_p * weights.sum()] = 0
    sums = torch.zeros_like(weights).index_copy(0, order, weights).cumsum(0)
    return int((sums < row.uniform * sums[-1]).sum())


def reference_drafts(trace, proposal):
    """Returns what the reference drafts at each depth of a proposal, after the engine's earlier drafts."""
    assert proposal.known_ids == trace.token_ids[: len(proposal.known_ids)]
    generated = len(proposal.known_ids) - trace.prompt_length
    assert len(proposal.drafts) == len(proposal.sampling)
    logits = trace.drafts(generated, len(proposal.drafts), lambda depth, _: proposal.drafts[depth]).logits
    return list(map(plain_sample, logits, proposal.sampling))
