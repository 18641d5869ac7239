"""This module finds the fastest Gaudi mode and softmax for a load, which only a run on a card can show."""

import logging
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any

from hpu_mm import env
from hpu_mm.config import EngineConfig
from hpu_mm.errors import EngineError, ModelError, RequestError

logger = logging.getLogger(__name__)

Benchmark = Callable[[EngineConfig], dict[str, Any]]

_LAZY_MODE = {"compile": "0", "lazy": "1"}  # These are the values of PT_HPU_LAZY_MODE.
# Fast softmax is less exact, so it must win by this factor, which is more than the noise between runs.
_MIN_FAST_SOFTMAX_GAIN = 1.02


def compare(benchmark: Benchmark, config: EngineConfig) -> dict[str, Any]:
    """Runs the benchmark in compile and lazy mode, with exact and fast softmax, and recommends the fastest.

    The result has each run's metrics or error under "runs", and the winning environment and flag under
    "best". Fast softmax wins only by a clear margin, because it is less exact.

    Intel's stack reads its mode only once, so each run gets a new process, and `benchmark` must be picklable.
    """
    if env.skip_warmup():
        logger.warning("VLLM_SKIP_WARMUP is set, so the times include compiling; unset it for a fair choice")
    runs = []
    for mode, fast_softmax in product(_LAZY_MODE, (False, True)):
        run: dict[str, Any] = {"mode": mode, "fast_softmax": fast_softmax}
        logger.info("Trying %s mode with %s softmax", mode, "fast" if fast_softmax else "exact")
        variant = replace(config, device="hpu", fast_softmax=fast_softmax)
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                run |= process.submit(_in_mode, mode, benchmark, variant).result()
        # Every mode would fail in the same way.
        except (RequestError, ModelError):
            raise
        # One mode may fail alone: lazy mode needs Intel's fork of torch, and a mode may run out of memory.
        except Exception as error:
            run["error"] = str(error)
        runs.append(run)

    finished = [run for run in runs if "error" not in run]
    if not finished:
        raise EngineError(f"the benchmark failed in every mode: {runs[0]['error']}")
    best = max(
        finished, key=lambda run: run["tokens_per_second"] / _MIN_FAST_SOFTMAX_GAIN ** run["fast_softmax"]
    )
    flag = "--fast-softmax" if best["fast_softmax"] else "--no-fast-softmax"
    return {
        "runs": runs,
        "best": {"environment": f"PT_HPU_LAZY_MODE={_LAZY_MODE[best['mode']]}", "flags": flag},
    }


def _in_mode(mode: str, benchmark: Benchmark, config: EngineConfig) -> dict[str, Any]:
    os.environ["PT_HPU_LAZY_MODE"] = _LAZY_MODE[mode]
    return benchmark(config)
