"""Compares the cache-aware router with least-load routing on simulated agents.

    python -m benchmarks.parallel.routing

Each agent sends a chat that grows by an answer and a tool result in each turn, and starts a new chat after 10
to 40 turns. The simulation has no model. An engine is an LRU prefix cache and a clock: it prefills one prompt
at a time, and decodes more slowly as its batch grows. Its rates are assumed, and are not a card's.
"""

import heapq
import random
import statistics
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import count

from hpu_mm.engine.parallel.router import Router
from hpu_mm.request import Request
from hpu_mm.sampling_params import SamplingParams

ENGINES = 8
BLOCK_SIZE = 128
KV_BLOCKS = 2400
MAX_NUM_SEQS = 32
PREFILL_TOKENS_A_SECOND = 15_000
SYSTEM_PROMPTS = (12_000, 4_000, 1_000)  # These are the tokens of the system prompts that the agents share.
SECONDS = 600
PARAMS = SamplingParams()

Policy = Callable[[Request, Mapping[int, int]], int]


class Engine:
    def __init__(self) -> None:
        self.blocks: OrderedDict[tuple[int, int], None] = OrderedDict()
        self.free_at = 0.0
        self.ends: list[float] = []

    def load(self, now: float) -> int:
        self.ends = [end for end in self.ends if end > now]
        return len(self.ends)

    def run(self, now: float, tokens: tuple[int, ...], answer_tokens: int) -> tuple[int, float, float]:
        """Returns a prompt's cached tokens, and the times of its first and last token.

        Every piece of a chat repeats a token of its own, so a block's last token identifies its prefix.
        """
        keys = list(enumerate(tokens[BLOCK_SIZE - 1 :: BLOCK_SIZE]))
        cached = BLOCK_SIZE * next((i for i, key in enumerate(keys) if key not in self.blocks), len(keys))
        for key in reversed(keys):
            self.blocks[key] = None
            self.blocks.move_to_end(key)
        while len(self.blocks) > KV_BLOCKS:
            self.blocks.popitem(last=False)
        self.free_at = max(now, self.free_at) + (len(tokens) - cached) / PREFILL_TOKENS_A_SECOND
        step_seconds = 0.012 + 0.0005 * self.load(now)
        self.ends.append(self.free_at + answer_tokens * step_seconds)
        return cached, self.free_at, self.ends[-1]


def simulate(choose: Policy, agents: int) -> str:
    """Runs the agents under a routing policy, and returns a table row."""
    engines = [Engine() for _ in range(ENGINES)]
    pieces = count(len(SYSTEM_PROMPTS))
    generators = [random.Random(agent) for agent in range(agents)]
    events = [(rng.uniform(0, 10), agent, (), 0) for agent, rng in enumerate(generators)]
    heapq.heapify(events)
    prompt_tokens = cached_tokens = routing_seconds = 0
    waits, leads, served = [], [], [0] * ENGINES
    while events[0][0] < SECONDS:
        now, agent, tokens, turns_left = heapq.heappop(events)
        rng = generators[agent]
        if not turns_left:
            system = rng.randrange(len(SYSTEM_PROMPTS))
            tokens, turns_left = (system,) * SYSTEM_PROMPTS[system], rng.randint(10, 40)
        tokens += (next(pieces),) * rng.randint(50, 1500)
        loads = {index: engine.load(now) for index, engine in enumerate(engines)}
        started = time.thread_time()
        chosen = choose(Request(tokens, PARAMS), loads)
        routing_seconds += time.thread_time() - started
        answer_tokens = rng.randint(30, 300)
        cached, first, last = engines[chosen].run(now, tokens, answer_tokens)
        prompt_tokens += len(tokens)
        cached_tokens += cached
        served[chosen] += 1
        waits.append(first - now)
        leads.append(max(loads.values()) - min(loads.values()))
        tokens += (next(pieces),) * answer_tokens
        heapq.heappush(events, (last + rng.expovariate(0.5), agent, tokens, turns_left - 1))
    figures = (
        f"{cached_tokens / prompt_tokens:.0%}",
        f"{max(served) / statistics.mean(served):.2f}",
        f"{statistics.mean(leads):.1f}",
        f"{1e3 * statistics.mean(waits):,.0f} ms",
        f"{len(waits) / SECONDS:.1f}",
        f"{1e6 * routing_seconds / len(waits):.0f} us",
    )
    return " | ".join(figures)


def least_load() -> Policy:
    """Returns the policy that takes the least busy engine, and lets equal engines take turns."""
    turns, last_turn = count(1), [0] * ENGINES

    def choose(request: Request, loads: Mapping[int, int]) -> int:
        chosen = min(loads, key=lambda index: (loads[index], last_turn[index]))
        last_turn[chosen] = next(turns)
        return chosen

    return choose


def cache_aware() -> Policy:
    router = Router(ENGINES, BLOCK_SIZE, MAX_NUM_SEQS)
    for engine in range(ENGINES):
        router.set_capacity(engine, KV_BLOCKS * BLOCK_SIZE)
    return router.choose


if __name__ == "__main__":
    print(
        "| Agents | Routing | Prompt tokens cached | Busiest engine's requests over the mean "
        "| Spread of open requests | First token | Turns/s | CPU time to route |"
    )
    for agents in (8, 32, 96, 192):
        for name, policy in (("least load", least_load), ("cache-aware", cache_aware)):
            print(f"| {agents} | {name} | {simulate(policy(), agents)} |", flush=True)
