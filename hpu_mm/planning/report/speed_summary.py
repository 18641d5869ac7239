"""A forecast and a deployment, for the terminal, for JSON and for the report."""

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
    def rates(figures: dict[str, Any]) -> dict[str, Any]:
        return {name: figures[name] for name in _FIGURES}

    return rates(forecast.figures) | {
        "measured_on": forecast.measured_on,
        "is_estimate": forecast.measured_on is None,
        "basis": basis(forecast),
        "range": dict(zip(("slow", "fast"), map(rates, forecast.extremes), strict=False)) or None,
        "arrivals_per_second": forecast.traffic.rate,
        "capacity_per_second": forecast.capacity,
        "most_load_per_second": forecast.most_load,
        "time_by_phase": forecast.time_by_phase,
        "lost_to_padding": forecast.lost_to_padding(forecast.replica.buckets),
        "preemptions": forecast.run.scheduler.stats.preemptions,
        "notices": forecast.notices,
    }


def deployment_fields(proposal: Proposal) -> dict[str, Any]:
    if not any(proposal.question.targets):
        return {}
    if (found := proposal.deployment) is None:
        return {"cards_needed": None, "deployment": None}
    config = found.resolved.config
    details = {name: getattr(config, name) for name in _SEARCHED} | {
        name: found.figures[name] for name in _FIGURES
    }
    return {
        "cards_needed": found.cards,
        "deployment": {"replicas": found.replicas, **details, "command": command(found)},
    }


def basis(forecast: Forecast) -> str:
    if forecast.measured_on:
        return f"This is simulated, with step times measured on {forecast.measured_on}."
    return (
        f"This is an estimate from published rates ({forecast.device.name}), and not measured on a card. "
        "The range is for slower and faster steps."
    )


def speed_rows(forecast: Forecast) -> list[tuple[str, str, str]]:
    """With the range, if there is one."""

    def row(title: str, read: Callable[[dict[str, Any]], float], unit: str = "") -> tuple[str, str, str]:
        ends = sorted(map(read, forecast.extremes))
        return title, _number(read(forecast.figures)) + unit, " to ".join(map(_number, ends))

    rows = [
        row("Output tokens/s", itemgetter("tokens_per_second")),
        row("Requests/s", itemgetter("requests_per_second")),
    ]
    for title, name in (("First token", "first_token_ms"), ("Per token", "per_token_ms")):
        for point in forecast.figures[name] or ():
            rows.append(row(f"{title}, {point}", lambda x: x[name][point], " ms"))  # noqa: B023 - called at once
    return rows


def speed_facts(forecast: Forecast) -> list[tuple[str, str]]:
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
        most = forecast.most_load
        facts.append(
            (
                "Within the targets",
                f"up to {_number(most)} requests a second" if most else "only when nearly idle, if at all",
            )
        )
    return facts


def deployment_lines(proposal: Proposal) -> list[str]:
    targets = proposal.question.targets
    if not any(targets):
        return []
    if (found := proposal.deployment) is None:
        return [
            "No number of cards meets the targets: a request misses them even alone, the model never fits, "
            f"or it takes over {MAX_REPLICAS:,} replicas."
        ]
    p99 = {name: found.figures[name]["p99"] for name in targets._fields if found.figures[name]}
    waits = " and ".join(
        f"{_number(ms)} ms {'for the first token' if 'first' in name else 'a token'}"
        for name, ms in p99.items()
    )
    return [
        f"Cards needed: {found.cards}, as {found.replicas} x tensor parallel size {found.ranks}, "
        f"with a p99 of {waits}.",
        command(found),
    ]


def command(found: Deployment) -> str:
    config = found.resolved.config
    changed = {
        name: json.dumps(value, separators=(",", ":"))
        if isinstance(value, dict | list | bool)
        else str(value)
        for name, option in options_of(config).items()
        if (value := getattr(config, name)) != option.default
    }
    if found.replicas > 1:
        settings = {"model": config.model, "replicas": found.replicas, **changed}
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
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
