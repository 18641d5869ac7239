"""A proposal's figures, for the terminal, for JSON and for the report."""

from dataclasses import asdict
from typing import Any

from hpu_mm.bucketing.buckets import Phase
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.config import flag_name
from hpu_mm.planning.memory.estimate import CACHED_SHARE, LEFT_OUT
from hpu_mm.planning.proposal import Proposal
from hpu_mm.planning.report.speed_summary import deployment_fields, predicted_fields
from hpu_mm.utils.html import date_and_time
from hpu_mm.worker.memory_report import memory_fields

PADDING_NAMES = {
    ("prefill", "tokens"): "Prefill tokens",
    ("prefill", "context_blocks"): "Prefill context",
    ("decode", "batch"): "Decode rows",
    ("decode", "blocks"): "Decode blocks",
    ("encoder", "tiles"): "Encoder tiles",
    ("cross_prefill", "tiles"): "Cross-attention tiles in prefill",
    ("cross_decode", "tiles"): "Cross-attention tiles in decode",
}
CAVEAT = f"The memory is estimated from the model's code, not measured on a card. It leaves out {LEFT_OUT}."


def as_json(proposal: Proposal) -> dict[str, Any]:
    found = proposal.estimate
    fields = memory_fields(found.memory, found.weights_bytes)
    if not found.memory.fits:
        fields |= {"kv_blocks": 0, "media_blocks": 0}
    return fields | {
        "fits": found.memory.fits,
        "estimate": CAVEAT,
        "date": date_and_time(),
        "verdict": verdict(proposal),
        "limits": asdict(found.resolved.limits),
        "card": found.device.name,
        "tensor_parallel_size": found.resolved.config.tensor_parallel_size,
        "changes_that_fit": proposal.changes,
        "worst_case_requests": found.at_once(found.resolved.largest_request),
        "typical_requests": found.at_once(proposal.typical),
        "buckets": {phase.value: shapes for phase, shapes in found.buckets.shapes.items() if shapes},
        "warmup_seconds": round(found.warmup_seconds),
        "padding": proposal.padding(found.buckets),
        "predicted": predicted_fields(proposal.forecast) if proposal.forecast else None,
        **deployment_fields(proposal),
    }


def verdict(proposal: Proposal) -> str:
    found = proposal.estimate
    config = found.resolved.config
    cards = f"{config.tensor_parallel_size} x {found.device.name}"
    if found.memory.fits:
        return f"{config.model} fits on {cards}."
    flags = [_flag(name, value) for name, value in proposal.changes.items()]
    fix = f"It would with {', or with '.join(flags)}." if flags else "No single setting changes that."
    return f"{config.model} does not fit on {cards}. {fix}"


def _flag(name: str, value: Any) -> str:
    flag = flag_name(name)
    if isinstance(value, dict):
        return f"{flag} {','.join(f'{kind}={count}' for kind, count in value.items())}"
    return f"no {flag}" if value is None else f"{flag} {value}"


def facts(proposal: Proposal) -> list[tuple[str, str]]:
    found = proposal.estimate
    limits = proposal.bounds.limits
    counts = [f"{len(found.buckets.shapes[p])} {p.value}" for p in Phase if found.buckets.shapes[p]]
    seconds = found.warmup_seconds
    typical = proposal.typical.kv * limits.block_size
    return [
        ("Worst-case requests", f"{found.at_once(found.resolved.largest_request):,} fit at once"),
        ("Typical requests", f"{found.at_once(proposal.typical):,} fit at once, of up to {typical:,} tokens"),
        ("Running at once", f"at most {limits.max_num_seqs:,}, by max_num_seqs"),
        ("Buckets", ", ".join(counts)),
        ("Warm-up", f"roughly {seconds:.0f} s, or {seconds * CACHED_SHARE:.0f} s with a full recipe cache"),
    ]


def padding_rows(proposal: Proposal) -> list[tuple[str, str, str]]:
    """With this plan and with the default one, on the trace."""
    if not (forecast := proposal.forecast):
        return []
    plans = forecast.replica.buckets, default_buckets(forecast.replica.bounds)
    own, default = map(proposal.padding, plans)
    lost, lost_by_default = (f"{forecast.lost_to_padding(plan):.1%}" for plan in plans)
    return [("Time lost", lost, lost_by_default)] + [
        (name, f"{own[phase][axis]:.1%}", f"{default[phase][axis]:.1%}")
        for (phase, axis), name in PADDING_NAMES.items()
        if phase in own
    ]
