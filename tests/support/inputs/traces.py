"""Provides synthetic traces and step times for the planner's tests."""

import numpy as np

from hpu_mm.bucketing.buckets import AXES, Bucket, Phase
from hpu_mm.planning.cost_model.step_times import StepTimes

ROUND_TIMES = StepTimes.of(
    {Bucket(phase, (n,) * len(AXES[phase])): 0.01 + 1e-4 * n for phase in Phase for n in (1, 10, 100, 1000)}
)
HEADER = "arrival_s,text_tokens,image_tokens,output_tokens\n"


def write_trace(path, seed, rows=1000):
    """Writes a trace with bursty arrivals, long-tailed lengths and three kinds of client."""
    rng, now, lines = np.random.default_rng(seed), 0.0, [HEADER]
    for _ in range(rows):
        now += rng.gamma(0.5, 0.1)
        text, image, output = [(4.0, 5.8, 5.0), (6.0, 6.6, 4.5), (5.0, 5.0, 5.5)][rng.integers(3)]
        images = " ".join(str(int(n) + 1) for n in rng.lognormal(image, 0.6, rng.choice([0, 1, 1, 1, 2])))
        lines.append(
            f"{now:.4f},{int(rng.lognormal(text, 0.9)) + 1},{images},{int(rng.lognormal(output, 0.7)) + 1}\n"
        )
    path.write_text("".join(lines))
    return path
