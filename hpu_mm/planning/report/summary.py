"""Formats a proposal's memory, buckets and padding for the terminal, for JSON and for the HTML report."""

from dataclasses import asdict
from typing import Any

from hpu_mm.bucketing.buckets import BucketPlan, Shape
from hpu_mm.bucketing.defaults import default_buckets
from hpu_mm.config import flag_name
from hpu_mm.planning.memory.estimate import CACHED_SHARE, LEFT_OUT
from hpu_mm.planning.proposal import Proposal
from hpu_mm.planning.report.drafting_summary import drafting_fields
from hpu_mm.planning.report.speed_summary import deployment_fields, predicted_fields
from hpu_mm.utils.html import date_and_time
from hpu_mm.utils.numbers import format_bytes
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
CAVEAT = (
    "The memory is estimated from the model's code, not measured on a card. "
    f"The estimate leaves out {LEFT_OUT}."
)


def as_json(proposal: Proposal) -> dict[str, Any]:
    """Returns the object that `hpu-mm plan --json` prints."""
    estimate = proposal.estimate
    fields = memory_fields(estimate.memory, estimate.weights_bytes)
    if not estimate.memory.fits:
        fields |= {name: 0 for name in fields if name.endswith("_blocks")}
    return fields | {
        "fits": estimate.memory.fits,
        "estimate": CAVEAT,
        "date": date_and_time(),
        "verdict": verdict(proposal),
        "limits": asdict(estimate.resolved.limits),
        "card": estimate.device.name,
        "tensor_parallel_size": estimate.resolved.config.tensor_parallel_size,
        "quantization": "fp8" if estimate.resolved.has_fp8_weights else None,
        "changes_that_fit": proposal.changes,
        "worst_case_requests": estimate.max_concurrent(estimate.resolved.largest_request),
        "typical_requests": estimate.max_concurrent(proposal.typical.blocks),
        "buckets": _shapes_by_phase(estimate.buckets),
        **({"drafter_buckets": _shapes_by_phase(estimate.drafter_buckets)} if estimate.drafter else {}),
        "warmup_seconds": round(estimate.warmup_seconds),
        "padding": proposal.padding(estimate.buckets),
        "predicted": predicted_fields(proposal.forecast) if proposal.forecast else None,
        **drafting_fields(proposal),
        **deployment_fields(proposal),
    }


def _shapes_by_phase(buckets: BucketPlan) -> dict[str, list[Shape]]:
    return {phase.value: shapes for phase, shapes in buckets.shapes.items() if shapes}


def _bucket_counts(buckets: BucketPlan) -> str:
    return ", ".join(f"{len(shapes)} {phase}" for phase, shapes in _shapes_by_phase(buckets).items())


def verdict(proposal: Proposal) -> str:
    """Returns a text that says whether the model fits and, if not, which flags would make it fit."""
    estimate = proposal.estimate
    config = estimate.resolved.config
    cards = f"{config.tensor_parallel_size} x {estimate.device.name}"
    widened = ""
    if estimate.resolved.int4_format:  # The size of the download suggests a quarter of the true memory.
        dtype, size = (
            "FP8" if config.quantization else config.card_dtype,
            format_bytes(estimate.weights_bytes),
        )
        widened = f" Its 4-bit weights are widened to {dtype}, and take {size} a card."
    if estimate.memory.fits:
        subject = f"Each replica of {config.model}" if proposal.deployment else config.model
        return (
            f"{subject} fits on {cards}{', with FP8 weights' * estimate.resolved.has_fp8_weights}.{widened}"
        )
    flags = [_flag(name, value) for name, value in proposal.changes.items()]
    fix = (
        f"The model would fit with {', or with '.join(flags)}."
        if flags
        else "No change of a single setting makes it fit."
    )
    return f"{config.model} does not fit on {cards}.{widened} {fix}"


def replica_line(proposal: Proposal) -> str:
    """Returns a sentence with the settings of the replica that every table and plot describes."""
    resolved = proposal.estimate.resolved
    config, limits = resolved.config, resolved.limits
    timings = proposal.question.timings
    cards = f"{config.tensor_parallel_size} x {timings.device if timings else proposal.estimate.device.name}"
    weights = "FP8" if resolved.has_fp8_weights else config.card_dtype
    cache = "FP8" if config.kv_cache_dtype == "fp8" else config.card_dtype
    buckets = "fitted" if proposal.has_fitted_buckets else "given" if resolved.given_buckets else "default"
    return (
        f"The {'chosen' if proposal.deployment else 'given'} replica has {cards}, {weights} weights, "
        f"{cache} caches, up to {limits.max_num_seqs:,} sequences and {limits.max_num_batched_tokens:,} "
        f"prompt tokens in a step, a context of {limits.max_model_len:,} tokens, and the {buckets} buckets."
    )


def _flag(name: str, value: Any) -> str:
    """Formats a setting as a command-line flag. A value of None means that the flag should be left out."""
    flag = flag_name(name)
    if isinstance(value, dict):
        return f"{flag} {','.join(f'{kind}={count}' for kind, count in value.items())}"
    return f"no {flag}" if value is None else f"{flag} {value}"


def facts(proposal: Proposal) -> list[tuple[str, str]]:
    """Returns labelled lines about concurrency, buckets and warm-up time."""
    estimate = proposal.estimate
    limits = proposal.bounds.limits
    seconds = estimate.warmup_seconds
    tokens, blocks = proposal.typical
    return [
        (
            "Worst-case requests",
            f"{estimate.max_concurrent(estimate.resolved.largest_request):,} fit at once",
        ),
        (
            "Typical requests",
            f"{estimate.max_concurrent(blocks):,} fit at once, with up to {tokens:,} tokens each",
        ),
        ("Running at once", f"at most {limits.max_num_seqs:,}, as set by --max-num-seqs"),
        ("Buckets", _bucket_counts(estimate.buckets)),
        *([("Draft model's buckets", _bucket_counts(estimate.drafter_buckets))] if estimate.drafter else []),
        ("Warm-up", f"roughly {seconds:.0f} s, or {seconds * CACHED_SHARE:.0f} s with a full recipe cache"),
    ]


def padding_rows(proposal: Proposal) -> list[tuple[str, str, str]]:
    """Returns table rows that compare the padding of this plan and of the default plan on the traffic."""
    if not (forecast := proposal.forecast):
        return []
    plans = forecast.replica.buckets, default_buckets(forecast.replica.bounds)
    planned, default = map(proposal.padding, plans)
    lost, lost_by_default = (f"{forecast.lost_to_padding(plan):.1%}" for plan in plans)
    return [("Time lost", lost, lost_by_default)] + [
        (name, f"{planned[phase][axis]:.1%}", f"{default[phase][axis]:.1%}")
        for (phase, axis), name in PADDING_NAMES.items()
        if phase in planned
    ]
