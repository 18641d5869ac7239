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
from hpu_mm.cli.options import engine_config
from hpu_mm.cli.outputs import protect_files
from hpu_mm.cli.tables import print_json, print_table
from hpu_mm.cli.traffic import add_traffic_options, check_traffic
from hpu_mm.config import EngineConfig, flag_name
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.errors import ConfigError
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.traces.trace_file import Arrival, read_trace

if TYPE_CHECKING:
    from hpu_mm.inputs.processor import Processor

logger = logging.getLogger(__name__)

# These flags describe a load, so `--steps` refuses them.
_LOAD_FLAGS = ("compare", "requests", "images", "rate", "trace", "baseline", "trace_dir", "url")
# These are the default ranges of the sizes of synthetic requests.
_SIZES = {"image_side": (100, 448), "words": (8, 32), "output_tokens": (32, 128)}


def add_options(parser: argparse.ArgumentParser) -> None:
    add_traffic_options(
        parser,
        requests="16, or all rows of a trace",
        rate="a trace's rate, or all at once",
        images="0 to the limit",
        **{name: f"{low}-{high}" for name, (low, high) in _SIZES.items()},
    )
    add = parser.add_argument
    add(
        "--url",
        help="send the load to this OpenAI-compatible server; MODEL is then optional, and only sizes the "
        "requests",
    )
    add("--api-key", metavar="KEY", help="the key of the server at --url (default: VLLM_API_KEY)")
    add(
        "--baseline",
        choices=("transformers", "optimum-habana"),
        help="also run the same requests offline with this library, for comparison",
    )
    add(
        "--steps",
        action="store_true",
        help="time each phase of a step against its roofline floor, and send no load",
    )
    add(
        "--compare",
        action="store_true",
        help="on a card, find the fastest mode, softmax and form of decode attention for the load",
    )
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
        from hpu_mm.bench.steps import benchmark_steps  # This module imports torch.

        result, show = benchmark_steps(builder), _print_steps
    elif arguments.compare:
        if not (config.may_use_card and has_stack()):
            raise ConfigError(
                "--compare chooses among a Gaudi's settings; run the command on a host with a card"
            )
        result, show = compare(partial(_run_load, arguments), config), _print_comparison
    else:
        result, show = _run_load(arguments, config), _print_load
    (print_json if arguments.json else show)(result)


def _run_load(arguments: argparse.Namespace, config: EngineConfig) -> dict[str, Any]:
    """Starts an engine in this process, and measures it under the load that the flags describe."""
    trace = read_trace(arguments.trace) if arguments.trace else []
    builder = EngineBuilder(config)
    warm_up, jobs = _load(arguments, trace, builder.processor)
    # This module imports torch, which must be imported after the builder has set up the device.
    from hpu_mm.bench.run import benchmark

    return benchmark(builder, warm_up, jobs, arguments.baseline, arguments.trace_dir)


def _run_remotely(arguments: argparse.Namespace) -> dict[str, Any]:
    """Sends the load that the flags describe to the server at `--url`, and measures its replies."""
    trace = read_trace(arguments.trace) if arguments.trace else []
    server = RemoteServer(arguments.url, arguments.api_key or env.api_key())
    given = arguments.model
    if not (served := server.models()):
        raise ConfigError(f"{server.url} lists no model; check --url")
    processor = None
    # A bare name that the server lists is only an alias, so no tokenizer can be loaded from it.
    if given and (given not in served or "/" in given or Path(given).is_dir()):
        processor = EngineBuilder(replace(engine_config(arguments), device="cpu")).processor
    return server.benchmark(given if given in served else served[0], *_load(arguments, trace, processor))


def _load(
    arguments: argparse.Namespace, trace: list[Arrival], processor: "Processor | None"
) -> tuple[Job, list[Job]]:
    """Returns one warm-up request and the requests to measure, which are synthetic or from the trace."""
    seed = abs(getattr(arguments, "seed", 0))
    max_items = processor.limits.max_items if processor else {}
    if processor and processor.is_speech_model:
        raise ConfigError(
            "bench generates only text and images, and this model takes audio; "
            "time the model with --steps, or with a QA card"
        )
    if processor and processor.limits.is_pooling:
        raise ConfigError(
            "bench's load generates tokens, and this model embeds or reranks; time the model with --steps"
        )
    images = arguments.images or (0, max_items.get("image", 0))
    sizes = (arguments.image_side, arguments.words)
    (warm_up,) = synthetic_load(1, (min(1, images[1]),) * 2, *sizes, (4, 4), None, seed + 1)
    if not trace:
        count = arguments.requests or 16
        return warm_up, synthetic_load(count, images, *sizes, arguments.output_tokens, arguments.rate, seed)
    rows = Traffic(trace[: arguments.requests], arguments.rate).timed_rows()
    if processor is None:
        logger.warning("Without MODEL's tokenizer, each of the trace's tokens is sent as a word")
        return warm_up, recorded_load(rows, arguments.image_side, seed)
    from hpu_mm.bench.replay import Replayer

    return warm_up, Replayer(processor, seed).jobs(rows)


def _check(arguments: argparse.Namespace) -> None:
    """Raises if flags are out of range or contradict each other, and fills in the default request sizes.

    It also creates the folder of `--trace-dir`.
    """
    for flag, conflicting in (
        ("steps", (*_LOAD_FLAGS, *_SIZES)),
        ("trace", ("images", "words", "output_tokens")),
        ("compare", ("baseline", "trace_dir", "url")),
        ("url", ("baseline", "trace_dir")),
    ):
        given = [name for name in conflicting if getattr(arguments, name) not in (None, False)]
        if getattr(arguments, flag) and given:
            raise ConfigError(f"--{flag} does not go with {flag_name(given[0])}; leave one out")
    if arguments.api_key and not arguments.url:
        raise ConfigError("--api-key is for the server at --url; give --url, or leave out --api-key")
    for name, default in _SIZES.items():
        setattr(arguments, name, getattr(arguments, name) or default)
    if arguments.baseline and getattr(arguments, "load_format", None) == "dummy":
        raise ConfigError("--baseline needs the model's weights; leave out --load-format dummy")
    check_traffic(arguments)
    if arguments.baseline == "optimum-habana" and util.find_spec("optimum") is None:
        raise ConfigError(
            "--baseline optimum-habana needs a card, and the extra: pip install '.[optimum-habana]'"
        )
    try:
        if arguments.trace_dir:
            Path(arguments.trace_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--trace-dir {arguments.trace_dir} cannot be made: {error.strerror}") from error


def _print_load(result: dict[str, Any]) -> None:
    rows = [
        (name.replace("_", " ").capitalize(), f"{result[name]:,}")
        for name in ("requests", "prompt_tokens", "output_tokens")
    ]
    rows += [
        ("Seconds", f"{result['seconds']:.2f}"),
        ("Output tokens/s", f"{result['tokens_per_second']:.1f}"),
    ]
    for title, name in (("First token", "first_token_ms"), ("Per token", "per_token_ms")):
        rows += [(f"{title}, {which}", f"{value:,.1f} ms") for which, value in (result[name] or {}).items()]
    if "tokens_per_step" in result:
        rows += [
            ("Tokens a step", f"{result['tokens_per_step']:.2f}"),
            ("Drafts accepted", f"{result['accepted_tokens']:,} of {result['draft_tokens']:,}"),
        ]
    if baseline := result.get("baseline"):
        rows += [
            (f"{baseline['name']} in {baseline['dtype']}, tokens/s", f"{baseline['tokens_per_second']:.1f}")
        ]
        rows += [("Speed-up", f"{result['speedup']:.2f}x")]
    print_table((result.get("url") or f"{result['device']}, {result['dtype']}", ""), rows, figures=[1])


def _print_steps(result: dict[str, Any]) -> None:
    print(
        f"{result['device']}, {result['dtype']}: "
        f"matmuls reach {result['flops_per_second'] / 1e9:,.0f} GFLOP/s, "
        f"and reads {result['bytes_per_second'] / 1e9:,.1f} GB/s"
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
        for step in result["steps"]
    ]
    print_table(("Phase", "Size", "ms", "Floor, ms", "Reached", "Bound by"), rows, figures=[2, 3, 4])


def _sizes(size: Bucket) -> str:
    """Formats a step's size for the table. A sampler step shows only its batch size and sampling method."""
    if size.phase is Phase.SAMPLER:
        return f"batch={size.shape[0]}, {Method(size.shape[1]).name.lower().replace('_', '-')}"
    return size.sizes


def _print_comparison(result: dict[str, Any]) -> None:
    rows = [
        (
            run["mode"],
            "fast" if run["fast_softmax"] else "exact",
            run["decode_attention"],
            "on" if run["compiler_inference_mode"] else "off",
            f"failed: {run['error']}" if "error" in run else f"{run['tokens_per_second']:,.1f}",
        )
        for run in result["runs"]
    ]
    print_table(("Mode", "Softmax", "Decode", "Inference mode", "Output tokens/s"), rows, figures=[])
    print("Best: {environment} with {flags}".format(**result["best"]))
