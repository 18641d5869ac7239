"""Measure throughput and latency under a synthetic or recorded load."""

import argparse
import logging
from dataclasses import replace
from functools import partial
from importlib import util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpu_mm import env
from hpu_mm.backends.select import has_stack
from hpu_mm.bench.compare import compare
from hpu_mm.bench.load import Job, recorded_load, synthetic_load
from hpu_mm.bench.remote import RemoteServer
from hpu_mm.bucketing.buckets import Bucket, Method, Phase
from hpu_mm.cli.options import engine_config, span
from hpu_mm.cli.outputs import protect_files
from hpu_mm.cli.tables import print_json, print_table
from hpu_mm.config import EngineConfig, flag_name
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.errors import ConfigError
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.traces.trace_file import Arrival, read_trace

if TYPE_CHECKING:
    from hpu_mm.engine.frontend import Frontend

logger = logging.getLogger(__name__)

_LOAD_FLAGS = ("compare", "requests", "images", "rate", "trace", "baseline", "trace_dir", "url")
_SIZES = {"image_side": (100, 448), "words": (8, 32), "output_tokens": (32, 128)}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--requests", type=int, metavar="N", help="(default: 16, or all of a trace)")
    add("--images", type=span, metavar="A-B", help="in a request (default: 0 to the limit)")
    add("--image-side", type=span, metavar="A-B", help="in pixels (default: 100-448)")
    add("--words", type=span, metavar="A-B", help="in a request (default: 8-32)")
    add("--output-tokens", type=span, metavar="A-B", help="(default: 32-128)")
    add("--rate", type=float, metavar="X", help="requests a second (default: all at once)")
    add("--trace", metavar="CSV", help="take arrivals, lengths and images from it")
    add("--url", help="load this OpenAI-style server; MODEL then only shapes the load, and may be left out")
    add("--api-key", metavar="KEY", help="of that server (default: VLLM_API_KEY)")
    add("--baseline", choices=("transformers", "optimum-habana"), help="run the same work there, offline")
    add("--steps", action="store_true", help="in place of a load: time each phase, beside its floor")
    add("--compare", action="store_true", help="on a card: run the load in both modes, and with fast softmax")
    add("--trace-dir", metavar="DIR", help="write a profiler trace of the engine's run")


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    if arguments.url:
        (print_json if arguments.json else _print_load)(_run_remotely(arguments))
        return
    config = engine_config(arguments)
    protect_files(arguments, [config])
    if arguments.steps:
        builder = EngineBuilder(config)
        from hpu_mm.bench.steps import benchmark_steps  # it imports torch

        found, show = benchmark_steps(builder), _print_steps
    elif arguments.compare:
        if config.device == "cpu" or not has_stack():
            raise ConfigError("--compare chooses among a Gaudi's settings; run it on a host with a card")
        found, show = compare(partial(_run_load, arguments), config), _print_comparison
    else:
        found, show = _run_load(arguments, config), _print_load
    (print_json if arguments.json else show)(found)


def _run_load(arguments: argparse.Namespace, config: EngineConfig) -> dict[str, Any]:
    trace = read_trace(arguments.trace) if arguments.trace else []
    builder = EngineBuilder(config)
    warm_up, jobs = _load(arguments, trace, builder.frontend)
    from hpu_mm.bench.run import benchmark  # it imports torch, which must follow the device's set-up

    return benchmark(builder, warm_up, jobs, arguments.baseline, arguments.trace_dir)


def _run_remotely(arguments: argparse.Namespace) -> dict[str, Any]:
    trace = read_trace(arguments.trace) if arguments.trace else []
    server = RemoteServer(arguments.url, arguments.api_key or env.api_key())
    given = arguments.model
    if not (served := server.models()):
        raise ConfigError(f"{server.url} lists no model; check --url")
    frontend = None
    if given and (given not in served or "/" in given or Path(given).is_dir()):  # or it is only an alias
        frontend = EngineBuilder(replace(engine_config(arguments), device="cpu")).frontend
    return server.benchmark(given if given in served else served[0], *_load(arguments, trace, frontend))


def _load(
    arguments: argparse.Namespace, trace: list[Arrival], frontend: "Frontend | None"
) -> tuple[Job, list[Job]]:
    """With a request for warming up."""
    seed = abs(getattr(arguments, "seed", 0))
    max_items = frontend.limits.max_items if frontend else {}
    if "audio" in max_items:
        raise ConfigError(
            "bench makes up text and images, and this model takes audio; time it with --steps, or a QA card"
        )
    images = arguments.images or (0, max_items.get("image", 0))
    sizes = (arguments.image_side, arguments.words)
    (warm_up,) = synthetic_load(1, (min(1, images[1]),) * 2, *sizes, (4, 4), None, seed + 1)
    if not trace:
        count = arguments.requests or 16
        return warm_up, synthetic_load(count, images, *sizes, arguments.output_tokens, arguments.rate, seed)
    rows = Traffic(trace[: arguments.requests], arguments.rate).timed_rows()
    if frontend is None:
        logger.warning("Without MODEL's tokenizer, each of the trace's tokens is sent as a word")
        return warm_up, recorded_load(rows, arguments.image_side, seed)
    from hpu_mm.bench.replay import Replayer

    return warm_up, Replayer(frontend, seed).jobs(rows)


def _check(arguments: argparse.Namespace) -> None:
    for alone, others in (
        ("steps", (*_LOAD_FLAGS, *_SIZES)),
        ("trace", ("images", "words", "output_tokens")),
        ("compare", ("baseline", "trace_dir", "url")),
        ("url", ("baseline", "trace_dir")),
    ):
        given = [name for name in others if getattr(arguments, name) not in (None, False)]
        if getattr(arguments, alone) and given:
            raise ConfigError(f"--{alone} does not go with {flag_name(given[0])}; leave one out")
    if arguments.api_key and not arguments.url:
        raise ConfigError("--api-key is for the server at --url; give that, or leave it out")
    for name, default in _SIZES.items():
        setattr(arguments, name, getattr(arguments, name) or default)
    if arguments.baseline and getattr(arguments, "load_format", None) == "dummy":
        raise ConfigError("--baseline needs the model's weights; leave out --load-format dummy")
    lowest = {"requests": arguments.requests, "rate": arguments.rate}
    lowest |= {"image-side": arguments.image_side[0], "output-tokens": arguments.output_tokens[0]}
    if wrong := [name for name, value in lowest.items() if value is not None and not value > 0]:
        raise ConfigError(f"--{wrong[0]} must be above 0")
    if arguments.baseline == "optimum-habana" and util.find_spec("optimum") is None:
        raise ConfigError(
            "--baseline optimum-habana needs a card, and the extra: pip install '.[optimum-habana]'"
        )
    try:
        if arguments.trace_dir:
            Path(arguments.trace_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--trace-dir {arguments.trace_dir} cannot be made: {error.strerror}") from error


def _print_load(found: dict[str, Any]) -> None:
    rows = [
        (name.replace("_", " ").capitalize(), f"{found[name]:,}")
        for name in ("requests", "prompt_tokens", "output_tokens")
    ]
    rows += [("Seconds", f"{found['seconds']:.2f}"), ("Output tokens/s", f"{found['tokens_per_second']:.1f}")]
    for title, name in (("First token", "first_token_ms"), ("Per token", "per_token_ms")):
        rows += [(f"{title}, {which}", f"{value:,.1f} ms") for which, value in (found[name] or {}).items()]
    if baseline := found.get("baseline"):
        rows += [
            (f"{baseline['name']} in {baseline['dtype']}, tokens/s", f"{baseline['tokens_per_second']:.1f}")
        ]
        rows += [("Speed-up", f"{found['speedup']:.2f}x")]
    print_table((found.get("url") or f"{found['device']}, {found['dtype']}", ""), rows, figures=[1])


def _print_steps(found: dict[str, Any]) -> None:
    print(
        f"{found['device']}, {found['dtype']}: matmuls reach {found['flops_per_second'] / 1e9:,.0f} GFLOP/s, "
        f"and reads {found['bytes_per_second'] / 1e9:,.1f} GB/s"
    )
    rows = [
        (
            step["phase"],
            _sizes(Bucket(Phase(step["phase"]), step["shape"])),
            f"{1000 * step['seconds']:,.2f}",
            f"{1000 * step['floor_seconds']:,.2f}",
            f"{step['floor_seconds'] / step['seconds']:.0%}",
            step["bound_by"],
        )
        for step in found["steps"]
    ]
    print_table(("Phase", "Size", "ms", "Floor, ms", "Reached", "Bound by"), rows, figures=[2, 3, 4])


def _sizes(size: Bucket) -> str:
    if size.phase is Phase.SAMPLER:
        return f"batch={size.shape[0]}, {Method(size.shape[1]).name.lower().replace('_', '-')}"
    return size.sizes


def _print_comparison(found: dict[str, Any]) -> None:
    rows = [
        (
            run["mode"],
            "fast" if run["fast_softmax"] else "exact",
            f"failed: {run['error']}" if "error" in run else f"{run['tokens_per_second']:,.1f}",
        )
        for run in found["runs"]
    ]
    print_table(("Mode", "Softmax", "Output tokens/s"), rows, figures=[])
    print("Best: {environment} with {flags}".format(**found["best"]))
