"""Estimate from a model's config files whether it fits a card, how fast it serves, and the cards it needs."""

import argparse
import logging
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from hpu_mm.bucketing.plan_file import write_plan
from hpu_mm.cli.options import engine_config, engine_settings
from hpu_mm.cli.outputs import protect_files
from hpu_mm.cli.tables import print_json, print_table
from hpu_mm.cli.traffic import SIZE_FLAGS, add_traffic_options, check_traffic
from hpu_mm.config import flag_name
from hpu_mm.errors import ConfigError
from hpu_mm.planning.cost_model.devices import CARDS
from hpu_mm.traces.trace_file import read_trace
from hpu_mm.utils.stored_files import Kind

if TYPE_CHECKING:
    from hpu_mm.planning.proposal import Proposal, Question

logger = logging.getLogger(__name__)

_MAX_REQUESTS = 10**6


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--card", type=str.lower, choices=CARDS, help="the card to plan for (default: gaudi2)")
    add("--memory-gib", type=float, metavar="G", help="override the card's memory, in GiB")
    add_traffic_options(
        parser,
        requests="a trace's rows, endless at a rate, or else 1,000",
        rate="a trace's rate, or all at once",
        images="1, if the model takes any",
        image_side="a phone's photo or a page, whichever costs more",
        words="32-256",
        output_tokens="64-256",
    )
    add("--timings", metavar="FILE", help="use the step times from warmup --timings in place of estimates")
    add(
        "--first-token-ms",
        type=float,
        metavar="N",
        help="find the fewest cards that keep the p99 time to first token within N ms",
    )
    add(
        "--per-token-ms",
        type=float,
        metavar="N",
        help="find the fewest cards that keep the p99 time per output token within N ms",
    )
    add(
        "--max-graphs",
        type=int,
        metavar="N",
        help="fit at most N prefill and decode buckets (default: all phases share as many buckets as the "
        "default plan has)",
    )
    add("--output", metavar="PLAN.json", help="write the buckets to a file for --bucket-plan")
    add("--report", metavar="FILE.html", help="write an HTML report with plots")


def run(arguments: argparse.Namespace) -> int:
    """Runs the planner, prints its result and returns the exit status.

    The status is 1 if no deployment meets the latency targets or, without targets, if the model does not fit.
    """
    question = _question(arguments)
    from hpu_mm.planning.proposal import propose
    from hpu_mm.planning.report import summary

    proposal = propose(question)
    estimate = proposal.estimate
    if question.traffic and not proposal.forecast:
        for notice in question.traffic.notices(estimate.bounds):
            logger.warning("%s", notice)
    if arguments.output and proposal.succeeds:
        resolved = estimate.resolved
        made_for = {"model": resolved.config.model, "card": question.device.name, **asdict(resolved.limits)}
        write_plan(arguments.output, proposal.portable_plan(), {"made_for": made_for})
    if arguments.report:
        from hpu_mm.planning.report.page import write_report

        write_report(arguments.report, proposal)
    if arguments.json:
        print_json(summary.as_json(proposal))
    else:
        _print(proposal)
    return int(not proposal.succeeds)


def _check(arguments: argparse.Namespace) -> None:
    """Raises if a flag's value is out of range, or if the flags contradict each other."""
    check_traffic(arguments)
    if (arguments.requests or 0) > _MAX_REQUESTS:
        raise ConfigError(f"--requests must be at most {_MAX_REQUESTS:,}; leave it out for endless traffic")
    for name in ("memory_gib", "rate", "first_token_ms", "per_token_ms"):
        if (value := getattr(arguments, name)) is not None and not 1e-9 < value < 1e12:
            raise ConfigError(f"{flag_name(name)} must be above 0, and under 1e12, not {value:g}")
    if arguments.max_graphs is not None and arguments.max_graphs < 2:
        raise ConfigError("--max-graphs must be at least 2: one prefill bucket and one decode bucket")
    if arguments.trace and (given := [name for name in SIZE_FLAGS if getattr(arguments, name)]):
        raise ConfigError(f"--trace already gives the sizes of requests; leave out {flag_name(given[0])}")
    if (arguments.first_token_ms or arguments.per_token_ms) and not (
        arguments.trace or arguments.rate or arguments.requests
    ):
        raise ConfigError("a latency target needs traffic; give --trace, --rate or --requests")


def _question(arguments: argparse.Namespace) -> "Question":
    """Builds the planner's inputs from the flags, reading the trace, the timings and the model's config."""
    config = engine_config(arguments)
    _check(arguments)
    outputs = [(arguments.output, Kind.PLAN), (arguments.report, Kind.PLAN_PAGE)]
    # A config file shared with `serve` may name the trace that this command reads in `record_trace`.
    inputs = [arguments.timings, config.record_trace]
    protect_files(arguments, [replace(config, record_trace=None)], outputs, inputs)
    trace = read_trace(arguments.trace)[: arguments.requests] if arguments.trace else []
    # These modules import torch, which takes seconds, so mistakes in the flags are reported first.
    from hpu_mm.planning.cost_model.timings_file import read_timings
    from hpu_mm.planning.proposal import Question
    from hpu_mm.planning.simulation.prediction import LatencyTargets
    from hpu_mm.planning.traffic.synthetic import RequestSizes, synthetic_traffic
    from hpu_mm.planning.traffic.workload import Traffic
    from hpu_mm.worker.drafter_checks import check_drafter
    from hpu_mm.worker.drafter_config import DrafterConfig
    from hpu_mm.worker.resolved_config import ResolvedConfig

    resolved = ResolvedConfig.read(replace(config, data_parallel_size=1))  # The planner models one replica.
    if resolved.pooling:
        raise ConfigError(
            "plan predicts only generation, and this model embeds or reranks; "
            "size it with hpu-mm profile, and time it with hpu-mm bench --steps"
        )
    drafter = DrafterConfig.of(resolved)
    # A folder with only a config.json can be planned too, but then the two tokenizers cannot be compared.
    if drafter and all(model.checkpoint.has("tokenizer.json") for model in (resolved, drafter)):
        check_drafter(drafter)
    timings = read_timings(arguments.timings, resolved) if arguments.timings else None
    timed_card = timings and timings.device.lower().replace(" ", "")[:6]
    if timings and arguments.card not in (None, timed_card):
        raise ConfigError(f"timings {arguments.timings} were measured on {timings.device}; leave out --card")
    device = CARDS.get(arguments.card or timed_card or "", CARDS["gaudi2"])
    if gib := arguments.memory_gib:
        device = device._replace(name=f"{gib:g} GiB", memory=int(gib * 2**30))

    traffic = None
    sizes = {name: value for name in SIZE_FLAGS if (value := getattr(arguments, name))}
    if trace:
        is_endless = arguments.rate and not arguments.requests
        traffic = Traffic.sustained(trace, arguments.rate) if is_endless else Traffic(trace, arguments.rate)
    elif arguments.rate or arguments.requests or timings or sizes:
        traffic = synthetic_traffic(resolved, RequestSizes(**sizes), arguments.rate, arguments.requests)
    targets = LatencyTargets(arguments.first_token_ms, arguments.per_token_ms)
    # A launch command can use fitted buckets only if they are written to a file.
    wants_buckets = traffic and (arguments.output or (trace and not any(targets)))
    return Question(
        resolved,
        device,
        traffic,
        fits_buckets=arguments.max_graphs is not None or bool(wants_buckets and not resolved.given_buckets),
        max_graphs=arguments.max_graphs,
        timings=timings,
        targets=targets,
        fixed=engine_settings(arguments),
        plan_file=arguments.output,
        replicas=config.data_parallel_size,
    )


def _print(proposal: "Proposal") -> None:
    """Prints the proposal as tables and text."""
    from hpu_mm.planning.report import drafting_summary, speed_summary, summary
    from hpu_mm.worker.memory_report import memory_rows

    estimate = proposal.estimate
    if any(proposal.question.targets):
        print(summary.replica_line(proposal), end="\n\n")
    print_table(
        ("Each card", "Estimate", ""), memory_rows(estimate.memory, estimate.weights_bytes), figures=[1]
    )
    if estimate.memory.fits:
        print("", *(f"{fact}: {text}" for fact, text in summary.facts(proposal)), sep="\n")
    if proposal.drafting:
        print()
        print_table(drafting_summary.HEADINGS, drafting_summary.drafting_rows(proposal), figures=[0, 1, 2, 3])
        print("", drafting_summary.basis(proposal), sep="\n")
    if forecast := proposal.forecast:
        print()
        print_table(("Padding", "This plan", "Default plan"), summary.padding_rows(proposal), figures=[1, 2])
        print()
        headings = ("One replica, with this plan", "Predicted", "Range" * bool(forecast.error_range))
        print_table(headings, speed_summary.speed_rows(forecast), figures=[1, 2])
        facts = (f"{fact}: {text}" for fact, text in speed_summary.speed_facts(forecast))
        print("", *facts, *forecast.notices, speed_summary.basis(forecast), sep="\n")
    lines = summary.CAVEAT, summary.verdict(proposal), *speed_summary.deployment_lines(proposal)
    print("", *lines, sep="\n", flush=True)
