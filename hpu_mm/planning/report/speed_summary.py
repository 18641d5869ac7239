"""Formats a forecast and a deployment for the terminal, for JSON and for the HTML report."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from hpu_mm.planning.proposal import Proposal
from hpu_mm.planning.report.launch import launch_fields, launch_lines
from hpu_mm.planning.report.traffic_summary import traffic_facts, traffic_fields
from hpu_mm.planning.search import MAX_REPLICAS
from hpu_mm.planning.simulation.forecast import Forecast
from hpu_mm.utils.numbers import cdiv

_FIGURES = ("tokens_per_second", "requests_per_second", "first_token_ms", "per_token_ms")
_SEARCHED = ("tensor_parallel_size", "quantization", "max_num_seqs", "max_num_batched_tokens")
_NO_DRAFTS = " The forecast assumes no drafts, because how many are accepted depends on the text."


def predicted_fields(forecast: Forecast) -> dict[str, Any]:
    """Returns the `predicted` object of `hpu-mm plan --json`."""

    def rates(metrics: dict[str, Any]) -> dict[str, Any]:
        return {name: metrics[name] for name in _FIGURES}

    return rates(forecast.metrics) | {
        "measured_on": forecast.measured_on,
        "is_estimate": forecast.measured_on is None,
        "basis": basis(forecast),
        "range": dict(zip(("slow", "fast"), map(rates, forecast.error_range), strict=False)) or None,
        "traffic": traffic_fields(forecast.traffic),
        "arrivals_per_second": forecast.traffic.rate,
        "capacity_per_second": forecast.capacity,
        "most_load_per_second": forecast.max_rate,
        "time_by_phase": forecast.time_by_phase,
        "lost_to_padding": forecast.lost_to_padding(forecast.replica.buckets),
        "preemptions": forecast.run.scheduler.stats.preemptions,
        "notices": forecast.notices,
    }


def deployment_fields(proposal: Proposal) -> dict[str, Any]:
    """Returns the JSON output's fields on the cards and the deployment, if the question asks for one."""
    if not any(proposal.question.targets):
        return {"deployment": launch_fields(proposal)} if proposal.launches_given_replicas else {}
    deployment, cards, forecast = proposal.deployment, proposal.cards_range, proposal.forecast
    if not (deployment and cards and forecast):
        return dict.fromkeys(("cards_needed", "cards_needed_range", "deployment"))
    config = deployment.resolved.config
    return {
        "cards_needed": deployment.cards,
        "cards_needed_range": [cards.fewest, cards.most],
        "deployment": {
            **launch_fields(proposal),
            **{name: getattr(config, name) for name in _SEARCHED},
            **{name: forecast.metrics[name] for name in _FIGURES},
        },
    }


def basis(forecast: Forecast) -> str:
    """Returns a text that says whether the forecast rests on measured or on estimated step times."""
    drafts = _NO_DRAFTS if forecast.replica.bounds.limits.num_speculative_tokens else ""
    if forecast.measured_on:
        return f"The speed is simulated, with step times measured on {forecast.measured_on}.{drafts}"
    return (
        f"The speed is an estimate from published rates ({forecast.device.name}), not measured on a card. "
        "It takes large temporaries to pass through memory. The range reaches from steps that keep them on "
        f"the chip and beat the estimate, to steps that take a quarter longer.{drafts}"
    )


def speed_rows(forecast: Forecast) -> list[tuple[str, str, str]]:
    """Returns a table row for each metric: its title, its value, and its range if times are estimated."""

    def row(title: str, read: Callable[[dict[str, Any]], float], unit: str = "") -> tuple[str, str, str]:
        ends = sorted(map(read, forecast.error_range))
        return title, _number(read(forecast.metrics)) + unit, " to ".join(map(_number, ends))

    rows = [
        row("Output tokens/s", itemgetter("tokens_per_second")),
        row("Requests/s", itemgetter("requests_per_second")),
    ]
    for title, name in (("First token", "first_token_ms"), ("Per token", "per_token_ms")):
        for point in forecast.metrics[name] or ():
            rows.append(row(f"{title}, {point}", lambda x: x[name][point], " ms"))  # noqa: B023 - `row` calls the lambda at once
    return rows


def speed_facts(forecast: Forecast) -> list[tuple[str, str]]:
    """Returns labelled lines about the load, the replica's capacity and its time by phase."""
    rate = forecast.traffic.rate
    shares = sorted(forecast.time_by_phase.items(), key=itemgetter(1), reverse=True)
    replicas = forecast.replicas
    requests = cdiv(len(forecast.traffic.rows), replicas)
    load = f"{_number(rate)} requests a second" if rate else f"{requests:,} requests at once"
    facts = [
        ("Traffic", load + f", for each of {replicas:,} replicas" * (replicas > 1)),
        *traffic_facts(forecast.traffic),
        ("Capacity", f"{_number(forecast.capacity)} requests a second, with no limit on latency"),
        ("Time by phase", ", ".join(f"{phase} {share:.0%}" for phase, share in shares)),
    ]
    if rate and any(forecast.targets):
        max_rate = forecast.max_rate
        facts.append(
            (
                "Within the targets",
                f"up to {_number(max_rate)} requests a second"
                if max_rate
                else "only when nearly idle, if at all",
            )
        )
    return facts


def deployment_lines(proposal: Proposal) -> list[str]:
    """Returns sentences on the cards needed and last the launch command, or only why no deployment works.

    Without latency targets, there is only the command for the given `data_parallel_size`, if that is over 1.
    """
    targets = proposal.question.targets
    if not any(targets):
        return launch_lines(proposal) if proposal.launches_given_replicas else []
    deployment, cards, forecast = proposal.deployment, proposal.cards_range, proposal.forecast
    if not (deployment and cards and forecast):
        return [
            "No number of cards meets the targets: a request misses them even when it runs alone, "
            f"the model never fits, or the load needs over {MAX_REPLICAS:,} replicas. "
            "The other figures are for one replica with the given settings."
        ]
    p99 = {name: forecast.metrics[name]["p99"] for name in targets._fields if forecast.metrics[name]}
    waits = " and ".join(
        f"{_number(ms)} ms {'for the first token' if 'first' in name else 'per token'}"
        for name, ms in p99.items()
    )
    lines = [
        f"Cards needed: {deployment.cards}, "
        f"as {deployment.replicas} x tensor parallel size {deployment.ranks}, "
        f"with a p99 of {waits}."
    ]
    if cards.most is None:
        lines.append(
            f"Range of cards: {cards.fewest} at the fast end of the estimate. "
            "At its slow end, no number of cards meets the targets."
        )
    elif forecast.error_range:
        lines.append(
            f"Range of cards: {cards.fewest} at the fast end of the estimate, to {cards.most} at its slow end"
            + (", which needs other settings." if cards.needs_other_settings else ".")
        )
    if (given := proposal.question.replicas) not in (1, deployment.replicas):
        verdict = "more than" if given > deployment.replicas else "fewer than"
        lines.append(f"--data-parallel-size {given} gives {verdict} the replicas that the targets need.")
    if proposal.has_fitted_buckets and not proposal.question.plan_file:
        lines.append("These figures need the fitted buckets. Give --output, and the command will use them.")
    return [*lines, *launch_lines(proposal)]


def _number(value: float) -> str:
    """Formats a number with three significant digits, or as a whole number from 100 up."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
