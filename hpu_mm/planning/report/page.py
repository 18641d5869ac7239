"""Writes a proposal as one self-contained HTML page with plots."""

import io
from dataclasses import replace

import matplotlib
from matplotlib.figure import Figure

from hpu_mm.bucketing.buckets import AXES, Phase
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.planning.bucket_fitting import FITTED_PHASES, fit_plan, load_scenarios
from hpu_mm.planning.proposal import Proposal, budgeted_count
from hpu_mm.planning.report import drafting_summary, speed_summary, summary
from hpu_mm.planning.simulation.forecast import Forecast
from hpu_mm.planning.traffic.workload import Traffic
from hpu_mm.utils.html import write_page
from hpu_mm.worker.memory_report import memory_rows, memory_shares

# The padding plot fits a plan for each of these values of `--max-graphs`.
_BUDGETS = (4, 8, 16, 24, 32, 48, 64)
# The latency plot simulates these fractions of the replica's capacity.
_LOADS = (0.05, 0.2, 0.4, 0.55, 0.7, 0.8, 0.9, 1.0)
_STYLE = {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def write_report(path: str, proposal: Proposal) -> None:
    """Writes the page of `hpu-mm plan --report`. The latency and padding plots need traffic."""
    estimate = proposal.estimate
    forecast = proposal.forecast
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figures = {"memory": _memory(proposal), "traffic": _traffic(proposal)}
        if forecast:
            figures["latency"] = _latency(forecast)
            figures["padding"] = _padding(proposal, forecast)
        plots = {name: _svg(figure) for name, figure in figures.items()}
    write_page(
        path,
        "plan.html",
        fits=estimate.memory.fits,
        verdict=summary.verdict(proposal),
        replica=summary.replica_line(proposal),
        is_deployed=proposal.deployment is not None or proposal.launches_given_replicas,
        caveat=summary.CAVEAT,
        facts=summary.facts(proposal),
        memory=memory_rows(estimate.memory, estimate.weights_bytes),
        padding=summary.padding_rows(proposal),
        requests=len(forecast.run.timelines) if forecast else 0,
        deployment=speed_summary.deployment_lines(proposal),
        speed=forecast
        and {
            "basis": speed_summary.basis(forecast),
            "rows": speed_summary.speed_rows(forecast),
            "facts": speed_summary.speed_facts(forecast),
            "notices": forecast.notices,
        },
        drafting=proposal.drafting
        and {
            "headings": drafting_summary.HEADINGS,
            "rows": drafting_summary.drafting_rows(proposal),
            "basis": drafting_summary.basis(proposal),
        },
        plots=plots,
    )


def _svg(figure: Figure) -> str:
    """Renders a figure as an SVG element to embed in HTML, without the XML prolog and the metadata."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _memory(proposal: Proposal) -> Figure:
    """Plots the division of a card's memory as one stacked bar, with a line at the budget."""
    estimate = proposal.estimate
    figure = Figure((10, 1.3), layout="constrained")
    axes = figure.subplots()
    start = 0.0
    for share in memory_shares(estimate.memory, estimate.weights_bytes):
        axes.barh(0, share.size / 2**30, left=start, label=share.name)
        start += share.size / 2**30
    axes.axvline(estimate.memory.budget / 2**30, color="black", linestyle="--", label="Budget")
    axes.set(yticks=[], xlabel="GiB", xlim=(0, 1.01 * max(start, estimate.device.memory / 2**30)))
    figure.legend(loc="outside upper center", ncols=10, frameon=False)
    return figure


def _traffic(proposal: Proposal) -> Figure:
    """Plots each prefill and decode phase's buckets over the sizes of its simulated steps."""
    shapes = proposal.estimate.buckets.shapes
    phases = [phase for phase in FITTED_PHASES if shapes[phase] and phase is not Phase.ENCODER]
    figure = Figure((10, 1.6 * len(phases)), layout="constrained")
    for axes, phase in zip(figure.subplots(len(phases) // 2, 2).flat, phases, strict=True):
        if steps := proposal.forecast and proposal.forecast.run.steps[phase]:
            max_count = max(steps.values())
            sizes = [3 + 60 * count / max_count for count in steps.values()]
            x, y = zip(*(step[-2:] for step in steps), strict=True)
            axes.scatter(x, y, sizes, alpha=0.35, linewidths=0, rasterized=True)
        x, y = zip(*(shape[-2:] for shape in shapes[phase]), strict=True)
        axes.scatter(x, y, 40, color="#c2410c", marker="+")
        axes.set(title=phase.value, xlabel=AXES[phase][-2], ylabel=AXES[phase][-1])
    return figure


def _latency(forecast: Forecast) -> Figure:
    """Plots the time to first token and the time per token against the arrival rate, with their range."""
    rates = [load * forecast.capacity for load in _LOADS]
    predictor = forecast.quick_predictor
    if not forecast.traffic.rate:  # An offline batch has no arrival times, so it gets Poisson arrivals.
        predictor = replace(predictor, traffic=Traffic(forecast.traffic.rows, 1.0))
    by_rate, *ends = (list(map(x.at, rates)) for x in (predictor, *predictor.ends))
    figure = Figure((10, 3), layout="constrained")
    titles = {"first_token_ms": "Time to first token", "per_token_ms": "Time per output token"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for point in by_rate[0][name] or ():
            axes.plot(rates, [x[name][point] for x in by_rate], marker="o", markersize=3, label=point)
        if target := getattr(forecast.targets, name):
            axes.axhline(target, color="#b3261e", linestyle=":", label="target")
        top = 1.5 * axes.get_ylim()[1]  # The slow end of the range may be an overload, far off the scale.
        if ends and by_rate[0][name]:
            slow, fast = ([x[name]["p99"] for x in end] for end in ends)
            axes.fill_between(
                rates, fast, slow, color="C1", alpha=0.15, linewidth=0, label="range of the p99"
            )
        top = min(top, axes.get_ylim()[1])
        if (rate := forecast.traffic.rate) and rate <= 1.2 * forecast.capacity:
            axes.axvline(rate, color="black", linestyle="--", label="this traffic")
        axes.set(
            title=title, xlabel="requests a second on one replica", ylabel="ms", xlim=(0, None), ylim=(0, top)
        )
        if by_rate[0][name]:
            axes.legend(frameon=False)
    return figure


def _padding(proposal: Proposal, forecast: Forecast) -> Figure:
    """Plots the time lost to padding against the number of buckets, for fitted plans and for the default."""
    replica = forecast.replica
    scenarios = proposal.scenarios or load_scenarios(forecast.quick_predictor)
    plans = [fit_plan(scenarios, replica.bounds, replica.times, budget) for budget in _BUDGETS]
    figure = Figure((10, 2.8), layout="constrained")
    axes = figure.subplots()
    lost = [100 * forecast.lost_to_padding(plan) for plan in plans]
    axes.plot(list(map(budgeted_count, plans)), lost, marker="o", markersize=3, label="fitted")
    for plan, label, marker in (
        (replica.buckets, "this plan", "*"),
        (default_buckets(replica.bounds), "default", "s"),
    ):
        axes.plot(
            budgeted_count(plan), 100 * forecast.lost_to_padding(plan), marker, markersize=8, label=label
        )
    axes.set(xlabel="prefill and decode graphs", ylabel="time lost to padding, %", ylim=(0, None))
    axes.legend(frameon=False)
    return figure
