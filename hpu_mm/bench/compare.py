"""This module finds the fastest Gaudi settings for a load, which only a run on a card can show."""

import logging
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, TypeVar

from hpu_mm import env
from hpu_mm.config import EngineConfig
from hpu_mm.errors import EngineError, ModelError, RequestError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Benchmark = Callable[[EngineConfig], dict[str, Any]]

_LAZY_MODE = {"compile": "0", "lazy": "1"}  # These are the values of PT_HPU_LAZY_MODE.
# Fast softmax is less exact, so it must win by this factor, which is more than the noise between runs.
_MIN_FAST_SOFTMAX_GAIN = 1.02


class _Variant(NamedTuple):
    """A variant holds the Gaudi mode of one run, and the fields of `EngineConfig` in which runs differ."""

    mode: str
    fast_softmax: bool
    decode_attention: str
    compiler_inference_mode: bool


def compare(benchmark: Benchmark, config: EngineConfig) -> dict[str, Any]:
    """Runs the benchmark under several settings, and recommends the fastest.

    Compile and lazy mode each run with exact and with fast softmax. The best run so far is then repeated with
    the other form of decode attention and, for FP8 weights, with the compiler's inference mode switched.

    The result has each run's settings and its metrics or error under "runs", and the winning environment and
    flags under "best". Intel's stack reads its mode only once, so each run gets a new process, and
    `benchmark` must be picklable.
    """
    if env.skip_warmup():
        logger.warning("VLLM_SKIP_WARMUP is set, so the times include compiling; unset it for a fair choice")
    first = _Variant("", False, config.decode_attention, config.compiler_inference_mode)
    variants = [first._replace(mode=m, fast_softmax=fast) for m, fast in product(_LAZY_MODE, (False, True))]
    runs = {variant: _run(benchmark, config, variant) for variant in variants}
    changes: list[dict[str, Any]] = [
        {"decode_attention": "gather" if config.decode_attention == "in_place" else "in_place"}
    ]
    if _in_new_process(_has_fp8, config):
        changes.append({"compiler_inference_mode": not config.compiler_inference_mode})
    for change in changes:
        variant = _fastest(runs)._replace(**change)
        runs[variant] = _run(benchmark, config, variant)

    best = _fastest(runs)
    flags = [
        f"--{'no-' * (not best.fast_softmax)}fast-softmax",
        f"--decode-attention {best.decode_attention}",
    ]
    flags += ["--compiler-inference-mode"] * best.compiler_inference_mode
    return {
        "runs": [variant._asdict() | result for variant, result in runs.items()],
        "best": {"environment": f"PT_HPU_LAZY_MODE={_LAZY_MODE[best.mode]}", "flags": " ".join(flags)},
    }


def _run(benchmark: Benchmark, config: EngineConfig, variant: _Variant) -> dict[str, Any]:
    """Returns the metrics of one run in a new process, or its error."""
    settings = variant._asdict()
    logger.info("Trying %s", ", ".join(f"{name} {value}" for name, value in settings.items()))
    mode = settings.pop("mode")
    try:
        return _in_new_process(_in_mode, mode, benchmark, replace(config, device="hpu", **settings))
    # Every run would fail in the same way.
    except (RequestError, ModelError):
        raise
    # One run may fail alone: lazy mode needs Intel's fork of torch, and a setting may run out of memory.
    except Exception as error:
        return {"error": str(error)}


def _fastest(runs: dict[_Variant, dict[str, Any]]) -> _Variant:
    """Returns the settings of the fastest run. Fast softmax must win by a clear margin."""
    speeds = {
        variant: result["tokens_per_second"] / _MIN_FAST_SOFTMAX_GAIN**variant.fast_softmax
        for variant, result in runs.items()
        if "error" not in result
    }
    if not speeds:
        raise EngineError(f"the benchmark failed in every mode: {next(iter(runs.values()))['error']}")
    return max(speeds, key=speeds.__getitem__)


def _in_new_process(function: Callable[..., T], *args: Any) -> T:
    """Calls the function in a new process, so that this one never imports torch or Intel's stack."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def _has_fp8(config: EngineConfig) -> bool:
    from hpu_mm.worker.resolved_config import ResolvedConfig  # This module imports torch.

    return ResolvedConfig.read(config).has_fp8_weights


def _in_mode(mode: str, benchmark: Benchmark, config: EngineConfig) -> dict[str, Any]:
    os.environ["PT_HPU_LAZY_MODE"] = _LAZY_MODE[mode]
    return benchmark(config)
