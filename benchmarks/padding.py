"""Predicts the time that Llama 8B on a Gaudi 2 loses to padding, with fitted and with default buckets.

    python -m benchmarks.padding TRACE.csv [PLAN_FOR_S.json PLAN_FOR_L.json]

Buckets are fitted to one half of the trace and scored on the other half. The optional plan files are scored
too, one for each set of limits in `LIMITS`.
"""

import json
import sys
from pathlib import Path

from hpu_mm.bucketing.buckets import BucketPlan, Phase
from hpu_mm.planning.bucket_fitting import BUDGETED_PHASES, fit_plan, load_scenarios
from hpu_mm.planning.proposal import budgeted_count
from hpu_mm.planning.simulation.prediction import Predictor, lost_to_padding
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.traces.trace_file import read_trace
from tests.support import published

NAMES = ("max_num_seqs", "max_model_len", "max_num_batched_tokens", "num_gpu_blocks_override")
LIMITS = {"S": (32, 4096, 2048, 512), "L": (128, 8192, 8192, 4096)}
LOAD = 0.7  # The held-out half arrives at this fraction of the replica's capacity.


def main(trace: str, *others: str) -> None:
    rows = read_trace(trace)
    middle = len(rows) // 2
    halves = {"later half": (rows[:middle], rows[middle:]), "every other row": (rows[::2], rows[1::2])}
    for index, (name, limits) in enumerate(LIMITS.items()):
        settings = dict(zip(NAMES, limits, strict=True))
        replica = published.replica(
            "llama-3.1-8b", "gaudi2", max_num_prefill_seqs=1, gpu_memory_utilization=1, **settings
        )
        for split, (fitted_to, held_out) in halves.items():
            scenarios = load_scenarios(Predictor(replica, Traffic(fitted_to)))
            plans = {
                "fitted": fit_plan(scenarios, replica.bounds, replica.times, 40),
                "default": replica.buckets,
            }
            if others:
                stored = json.loads(Path(others[index]).read_text())
                theirs: dict[Phase, list[tuple[int, ...]]] = {
                    p: list(map(tuple, stored[p.value])) for p in BUDGETED_PHASES
                }
                plans["given"] = BucketPlan(replica.buckets.shapes | theirs)
            predictor = Predictor(replica, Traffic(held_out), len(held_out))
            steps = predictor.simulate(LOAD * predictor.capacity).steps
            for label, plan in plans.items():
                lost = lost_to_padding(steps, plan, replica.times)
                print(f"{name}, {split}, {label}: {budgeted_count(plan)} graphs lose {lost:.1%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
