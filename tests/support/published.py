"""Lists published throughput results, and computes the planner's estimate of each.

`python -m tests.support.published` prints each result beside the estimates for streamed and for copied
bytes. The results for batch size 1 are from optimum-habana's baselines, and the others from Intel's "Model
Performance Data" for software 1.18.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hpu_mm.config import EngineConfig
from hpu_mm.planning.bucket_fitting import fit_plan
from hpu_mm.planning.cost_model.devices import CARDS
from hpu_mm.planning.cost_model.step_costs import estimated_times
from hpu_mm.planning.memory.estimate import estimate_memory
from hpu_mm.planning.search import replica_of
from hpu_mm.planning.simulation.prediction import metrics_of
from hpu_mm.planning.traffic.requests import SimulatedRequest
from hpu_mm.worker.resolved_config import ResolvedConfig

CONFIGS = Path(__file__).parent / "configs"


class Result(NamedTuple):
    model: str
    card: str
    prompt: int
    output: int
    batch: int  # Batches above 1 ran with FP8 weights and are assumed to have an FP8 KV cache.
    tokens_per_second: float
    is_fitted: bool = False  # The cost model's efficiencies were fitted to the results that set this.


RESULTS = [
    Result("llama-3.1-8b", "gaudi2", 16, 100, 1, 129, True),
    Result("llama-3.1-8b", "gaudi2", 2048, 128, 179, 2028, True),
    Result("llama-3.1-8b", "gaudi2", 128, 128, 2429, 18201),
    Result("llama-3.1-8b", "gaudi2", 128, 2048, 289, 11138),
    Result("llama-3.1-8b", "gaudi2", 2048, 2048, 155, 5511),
    Result("llama-3.1-8b", "gaudi3", 16, 100, 1, 162, True),
    Result("llama-3.1-8b", "gaudi3", 2048, 128, 256, 2652, True),
    Result("llama-3.1-8b", "gaudi3", 128, 128, 1536, 24310),
    Result("llama-3.1-8b", "gaudi3", 128, 2048, 768, 18830),
    Result("llama-3.1-8b", "gaudi3", 2048, 2048, 364, 7405),
    Result("llama-3.1-70b", "gaudi3", 128, 128, 3516, 3711),
    Result("llama-3.1-70b", "gaudi3", 128, 2048, 450, 5776),
    Result("llama-3.1-70b", "gaudi3", 2048, 128, 223, 497),
    Result("llama-3.1-70b", "gaudi3", 2048, 2048, 175, 2588),
    Result("llama-3.2-11b-vision", "gaudi2", 16, 20, 1, 19.0),
    Result("llama-3.2-11b-vision", "gaudi3", 16, 20, 1, 60.2),
]


def replica(model, card, **settings):
    resolved = ResolvedConfig.read(EngineConfig(model=CONFIGS / model, **settings))
    return replica_of(estimate_memory(resolved, CARDS[card]), estimated_times(resolved, CARDS[card]))


def estimated(result, copies=False):
    """Returns the estimated tokens a second for one batch of the result's sizes.

    The buckets are fitted to that batch, because the published runs have no padding either. Those runs
    are of other code, whose temporaries are unknown, so ours pass through memory only with `copies`.
    """
    fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"} if result.batch > 1 else {}
    engine = replica(
        result.model,
        result.card,
        tensor_parallel_size=2 if "70b" in result.model else 1,
        max_model_len=result.prompt + result.output,
        max_num_seqs=result.batch,
        max_num_prefill_seqs=16,
        **fp8,
    )
    if not copies:
        engine = replace(engine, times=engine.times.ends[1].scaled(1))
    items, tiles = (((1, 4),), 4) if "vision" in result.model else ((), 0)
    jobs = [SimulatedRequest(0.0, result.prompt, 0, result.output, items, tiles)] * result.batch
    buckets = fit_plan([(engine.run(jobs, None).steps, 1)], engine.bounds, engine.times, None)
    return metrics_of(replace(engine, buckets=buckets).run(jobs, None))["tokens_per_second"]


if __name__ == "__main__":
    for listed in RESULTS:
        found = [estimated(listed, copies) for copies in (False, True)]
        errors = [f"{x:,.0f} ({x / listed.tokens_per_second - 1:+.0%})" for x in found]
        print(*listed, *errors, sep=" | ", flush=True)
