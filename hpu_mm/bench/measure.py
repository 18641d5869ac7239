"""This module times a load on the engine or on a baseline. Preprocessing is timed, and start-up is not."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hpu_mm.bench.drafts import speculation_figures, totals
from hpu_mm.bench.load import Job
from hpu_mm.engine.local import Engine
from hpu_mm.engine.metrics import metrics_of
from hpu_mm.inputs.processor import Processor
from hpu_mm.planning.simulation.metrics import serving_metrics, throughput
from hpu_mm.request import Request
from hpu_mm.sampling_params import SamplingParams


def request_of(processor: Processor, job: Job) -> Request:
    """Returns a job's engine request, which greedily decodes exactly the job's number of tokens."""
    params = SamplingParams(temperature=0, max_tokens=job.output_tokens, ignore_eos=True)
    return processor.from_chat(job.chat, params, {"add_generation_prompt": True})


def measure_engine(engine: Engine, jobs: Sequence[Job]) -> dict[str, Any]:
    """Adds each job to the engine at its arrival time, and returns the throughput and the latencies."""
    coming = deque(jobs)
    results = []
    before = _counted(engine)
    started = time.time()
    while coming or engine.has_work:
        while coming and coming[0].arrival <= time.time() - started:
            job = coming.popleft()
            results.append(engine.add(request_of(engine.processor, job), started + job.arrival))
        if engine.has_work:
            engine.step()
        else:
            time.sleep(max(0, started + coming[0].arrival - time.time()))
    times = [(r.metrics.arrival_time, r.metrics.first_token_time, r.metrics.finished_time) for r in results]
    arrivals, firsts, ends = np.array(times).T
    return serving_metrics(
        arrivals, firsts, ends, [len(result.outputs[0].token_ids) for result in results]
    ) | {
        "prompt_tokens": sum(len(result.prompt_token_ids) for result in results),
        "late_compilations": engine.core.stats()["late_compilations"],
        **speculation_figures(before, _counted(engine)),
    }


def _counted(engine: Engine) -> dict[str, float]:
    return totals(metrics_of(engine.core.counters(), engine.processor.config.model))


def measure_baseline(reference: Any, jobs: Sequence[Job], batch_size: int) -> dict[str, Any]:
    """Returns the throughput of a `Reference` that runs the jobs offline in static, padded batches.

    Each batch runs to its longest answer, but only the tokens that the jobs asked for are counted.
    """
    started = time.perf_counter()
    # Some processors refuse a batch that mixes chats with and without images.
    for has_images in (True, False):
        alike = [job for job in jobs if (len(job.chat[0]["content"]) > 1) == has_images]
        for first in range(0, len(alike), batch_size):
            batch = alike[first : first + batch_size]
            with torch.no_grad():
                reference.generate([job.chat for job in batch], [job.output_tokens for job in batch])
    return throughput(time.perf_counter() - started, [job.output_tokens for job in jobs])
