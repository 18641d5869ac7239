"""Formats a forecast and a deployment for the terminal, for JSON and for the HTML report."""

import json
import shlex
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from hpu_mm.config import flag_name
from hpu_mm.planning.proposal import Proposal
from hpu_mm.planning.search import MAX_REPLICAS, Deployment
from hpu_mm.planning.simulation.forecast import Forecast
from hpu_mm.utils.validation import options_of

_FIGURES = ("tokens_per_second", "requests_per_second", "first_token_ms", "per_token_ms")
_SEARCHED = ("tensor_parallel_size", "quantization", "max_num_seqs", "max_num_batched_tokens")


def predicted_fields(forecast: Forecast) -> dict[str, Any]:
    """Returns the `predicted` object of `hpu-mm plan --json`."""

    def rates(metrics: dict[str, Any]) -> dict[str, Any]:
        return {name: metrics[name] for name in _FIGURES}

    return rates(forecast.metrics) | {
        "measured_on": forecast.measured_on,
        "is_estimate": forecast.measured_on is None,
        "basis": basis(forecast),
        "range": dict(zip(("slow", "fast"), map(rates, forecast.error_range), strict=False)) or None,
        "arrivals_per_second": forecast.traffic.rate,
        "capacity_per_second": forecast.capacity,
        "most_load_per_second": forecast.max_rate,
        "time_by_phase": forecast.time_by_phase,
        "lost_to_padding": forecast.lost_to_padding(forecast.replica.buckets),
        "preemptions": forecast.run.scheduler.stats.preemptions,
        "notices": forecast.notices,
    }


def deployment_fields(proposal: Proposal) -> dict[str, Any]:
    """Returns the `cards_needed` and `deployment` fields of the JSON output, if there are latency targets."""
    if not any(proposal.question.targets):
        return {}
    if (deployment := proposal.deployment) is None:
        return {"cards_needed": None, "deployment": None}
    config = deployment.resolved.config
    details = {name: getattr(config, name) for name in _SEARCHED} | {
        name: deployment.metrics[name] for name in _FIGURES
    }
    return {
        "cards_needed": deployment.cards,
        "deployment": {"replicas": deployment.replicas, **details, "command": launch_command(deployment)},
    }


def basis(forecast: Forecast) -> str:
    """Returns a text that says whether the forecast rests on measured or on estimated step times."""
    if forecast.measured_on:
        return f"The speed is simulated, with step times measured on {forecast.measured_on}."
    return (
        f"The speed is an estimate from published rates ({forecast.device.name}), not measured on a card. "
        "The range shows the effect of slower and faster steps."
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
    facts = [
        (
            "Traffic",
            f"{_number(rate)} requests a second"
            if rate
            else f"{len(forecast.traffic.rows):,} requests at once",
        ),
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
    """Returns a sentence on the cards needed and then the launch command, or why no deployment works.

    The list is empty if there are no latency targets.
    """
    targets = proposal.question.targets
    if not any(targets):
        return []
    if (deployment := proposal.deployment) is None:
        return [
            "No number of cards meets the targets: a request misses them even when it runs alone, "
            f"the model never fits, or the load needs over {MAX_REPLICAS:,} replicas."
        ]
    p99 = {name: deployment.metrics[name]["p99"] for name in targets._fields if deployment.metrics[name]}
    waits = " and ".join(
        f"{_number(ms)} ms {'for the first token' if 'first' in name else 'per token'}"
        for name, ms in p99.items()
    )
    return [
        f"Cards needed: {deployment.cards}, "
        f"as {deployment.replicas} x tensor parallel size {deployment.ranks}, "
        f"with a p99 of {waits}.",
        launch_command(deployment),
    ]


def launch_command(deployment: Deployment) -> str:
    """Returns the shell command that starts the deployment: `hpu-mm serve`, or Ray Serve for replicas."""
    config = deployment.resolved.config
    changed = {
        name: json.dumps(value, separators=(",", ":"))
        if isinstance(value, dict | list | bool)
        else str(value)
        for name, option in options_of(config).items()
        if (value := getattr(config, name)) != option.default
    }
    if deployment.replicas > 1:
        settings = {"model": config.model, "replicas": deployment.replicas, **changed}
        return shlex.join(
            ["serve", "run", "hpu_mm.server.replicas:application", *(f"{k}={v}" for k, v in settings.items())]
        )
    words = ["hpu-mm", "serve", config.model]
    for name, text in changed.items():
        value = getattr(config, name)
        if isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        else:
            words += [flag_name(name), *(value if isinstance(value, list) else [text])]
    return shlex.join(words)


def _number(value: float) -> str:
    """Formats a number with three significant digits, or as a whole number from 100 up."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
