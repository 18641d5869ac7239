"""Measures what speculative decoding gains and loses on the CPU, with real models and default settings.

    python -m benchmarks.speculation [WORD ...]

With words, only the cases whose names contain one of them run. Each case starts two engines, one with drafts
and one without, and gives both the same greedy requests. The engines take turns step by step, so that a
change in the machine's speed reaches both alike. Start-up and the preparation of requests are not timed.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import cycle
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.speculation import loads
from benchmarks.speculation.loads import Batch
from hpu_mm.cli.tables import print_table
from hpu_mm.config import EngineConfig
from hpu_mm.engine.builder import EngineBuilder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
NGRAM = {"method": "ngram"}
DRAFTER = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_speculative_tokens": 4}
WRONG_TOKEN = 3  # This is SmolLM2's <repo_name>, which no answer has.


class Case(NamedTuple):
    model: str
    speculation: dict[str, Any]
    load: Callable[[], list[Batch]]
    is_wrong: bool = False  # The proposer does all its work, and then every draft is replaced by a wrong one.


CASES = {
    "form, ngram": Case(SMOLVLM, NGRAM, loads.forms),
    "rewrite, ngram": Case(SMOLLM, NGRAM, loads.rewrites),
    "chat, ngram": Case(SMOLLM, NGRAM, loads.chats),
    "chat, draft_model": Case(SMOLLM, DRAFTER, loads.chats),
    "chat, draft_model, not adaptive": Case(SMOLLM, DRAFTER | {"adaptive": False}, loads.chats),
    "wrong drafts, ngram": Case(SMOLLM, NGRAM, loads.chats, is_wrong=True),
    "wrong drafts, draft_model": Case(SMOLLM, DRAFTER, loads.chats, is_wrong=True),
    "full batch, ngram": Case(SMOLLM, NGRAM, loads.full_batches),
    "full batch, draft_model": Case(SMOLLM, DRAFTER, loads.full_batches),
}


class Side:
    """A side is one of the two engines of a case, with a clock that runs only during its own steps."""

    def __init__(self, model: str, speculation: dict[str, Any] | None = None) -> None:
        config = EngineConfig.from_arguments(model=model, device="cpu", speculative_config=speculation)
        self.engine = EngineBuilder(config).build()
        self.totals: Counter[str] = Counter()
        self.seconds = 0.0
        self.decode_seconds = 0.0
        self._step_started: float | None = None

    def clock(self) -> float:
        return self.seconds + (time.perf_counter() - self._step_started if self._step_started else 0.0)

    def add(self, batch: Batch) -> list[Any]:
        from_chat = self.engine.processor.from_chat
        options = {"add_generation_prompt": True}
        return [self.engine.add(from_chat(chat, params, options)) for chat, params in batch]

    def step(self) -> None:
        before, started = self.totals, self.seconds
        self._step_started = time.perf_counter()
        self.engine.step()
        self.seconds, self._step_started = self.clock(), None
        self.totals = Counter(self.engine.core.counters())
        gained = self.totals - before
        if gained["generated_tokens"] and not gained["prefill_tokens"]:
            self.decode_seconds += self.seconds - started

    def close(self) -> None:
        self.engine.close()


def spoil_drafts(proposer: Any) -> None:
    """Makes a proposer claim a guess at every step, and fill every position with a wrong draft."""
    propose, has_guess = proposer.propose, proposer.has_guess

    def wrong(requests: Sequence[Any]) -> list[list[int]]:
        propose(requests)
        return [[WRONG_TOKEN] * request.limit for request in requests]

    proposer.propose = wrong
    proposer.has_guess = lambda sequence: has_guess(sequence) or True


def race(sides: Sequence[Side], batch: Batch) -> list[list[list[int]]]:
    """Answers a batch on every side, and returns each side's tokens. The side that is behind steps next."""
    results = [side.add(batch) for side in sides]
    starts = {side: side.totals for side in sides}

    def progress(side: Side) -> tuple[int, ...]:
        return tuple(
            side.totals[x] - starts[side][x] for x in ("prefill_tokens", "generated_tokens", "steps")
        )

    while busy := [side for side in sides if side.engine.has_work]:
        min(busy, key=progress).step()
    return [[result.outputs[0].token_ids for result in own] for own in results]


def measure(case: Case) -> list[str]:
    """Returns the figures of a case, in the order of the table's columns."""
    batches = case.load()
    # A process loads Numba's kernels once, which would otherwise slow down the side that steps first.
    with closing(Side(case.model)) as spare:
        chat, params = batches[0][0]
        race([spare], [(chat, loads.shortened(params))])

    with closing(Side(case.model)) as plain, closing(Side(case.model, case.speculation)) as drafting:
        if case.is_wrong:
            spoil_drafts(drafting.engine.core.speculator.proposer)
        first_ratio, are_same = None, []
        # The back-off times the steps, and must not take the other engine's turns for a part of them.
        with mock.patch("hpu_mm.speculation.speculator.time", SimpleNamespace(perf_counter=drafting.clock)):
            # torch prepares each new shape of a matmul once, so the sides take turns to prefill first.
            for batch, sides in zip(batches, cycle([(drafting, plain), (plain, drafting)])):
                are_same += map(list.__eq__, *race(sides, batch))
                first_ratio = first_ratio or speed_ratio(plain, drafting, "seconds")
    tokens, accepted = (drafting.totals[name] for name in ("generated_tokens", "spec_accepted_tokens"))
    return [
        f"{speed_ratio(plain, drafting, 'decode_seconds'):.2f}x",
        f"{speed_ratio(plain, drafting, 'seconds'):.2f}x",
        f"{first_ratio:.2f}x",
        f"{tokens / (tokens - accepted):.2f}",
        f"{drafting.totals['steps']} of {plain.totals['steps']}",
        f"{accepted} of {drafting.totals['spec_draft_tokens']}",
        f"{sum(are_same)} of {len(are_same)}",
    ]


def speed_ratio(plain: Side, drafting: Side, seconds: str) -> float:
    """Returns the ratio of the sides' tokens a second, counting the time in their attribute `seconds`."""
    slow, fast = (side.totals["generated_tokens"] / getattr(side, seconds) for side in (plain, drafting))
    return fast / slow


def main() -> None:
    words = sys.argv[1:] or [""]
    rows = [[name, *measure(case)] for name, case in CASES.items() if any(word in name for word in words)]
    titles = "Decode", "Whole", "First", "Tokens a step", "Steps", "Accepted", "Same answers"
    print_table(("Case", *titles), rows, figures=range(1, 1 + len(titles)))


if __name__ == "__main__":
    main()
