"""This module runs a whole benchmark: first the engine, and then, once its memory is freed, the baseline."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from hpu_mm.bench.load import Job
from hpu_mm.bench.measure import measure_baseline, measure_engine, request_of
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.errors import ConfigError
from hpu_mm.qa.references import load_reference


def benchmark(
    builder: EngineBuilder, warm_up: Job, jobs: Sequence[Job], baseline: str | None, trace_dir: str | None
) -> dict[str, Any]:
    """Times the jobs on the engine and on the `baseline`, if there is one, and returns the measurements.

    With `trace_dir`, a torch profiler trace of the engine's run is written into that folder.
    """
    processor = builder.processor
    # Building the requests first refuses a load that does not fit, before the slow start-up.
    for job in jobs:
        request_of(processor, job)
    engine = builder.build()
    with closing(engine):
        if baseline == "optimum-habana" and not engine.core.report.device.startswith("Gaudi"):
            raise ConfigError("--baseline optimum-habana needs a Gaudi card; use --baseline transformers")
        # The warm-up job must not appear in a recorded trace.
        recorder, engine.core.recorder = engine.core.recorder, None
        measure_engine(engine, [warm_up])
        engine.core.recorder = recorder
        engine.abort_all()  # This also empties the caches.
        with _profiled(trace_dir):
            found = {"device": engine.core.report.device, "dtype": engine.core.report.dtype}
            found = found | measure_engine(engine, jobs)
    gc.collect()
    if not baseline:
        return found
    if baseline == "optimum-habana":
        from hpu_mm.backends import optimum_habana

        optimum_habana.adapt_transformers()
    reference = load_reference(processor.resolved)
    # The baseline gets the dtype that the engine computes in, because a CPU that only emulates bfloat16 would
    # slow the baseline down severalfold.
    dtype = engine.core.report.activation_dtype
    reference.model.to(getattr(torch, dtype))
    if baseline == "optimum-habana":
        reference.model, reference.generation_options = optimum_habana.on_card(reference.model)
    elif builder.resolved.config.device == "cuda":
        reference.model.cuda()
    # An accelerator prepares kernels for each new shape, so there the baseline warms up on the whole load.
    is_on_cpu = reference.model.device.type == "cpu" and baseline != "optimum-habana"
    measure_baseline(reference, [warm_up] if is_on_cpu else jobs, processor.limits.max_num_seqs)
    theirs = measure_baseline(reference, jobs, processor.limits.max_num_seqs)
    theirs |= {"name": baseline, "dtype": dtype}
    return found | {"baseline": theirs, "speedup": theirs["seconds"] / found["seconds"]}


@contextmanager
def _profiled(folder: str | None) -> Iterator[None]:
    """Profiles the `with` statement's body and writes a Chrome trace into `folder`, unless that is None."""
    if folder is None:
        yield
        return
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profiler:
        yield
    profiler.export_chrome_trace(str(Path(folder, "hpu-mm.trace.json")))
