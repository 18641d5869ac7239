"""Formats what drafts add to a step, for the terminal, for JSON and for the HTML report."""

from typing import Any

from hpu_mm.planning.proposal import Proposal

HEADINGS = ("Rows", "Plain step", "With drafts", "Tokens to break even")


def drafting_fields(proposal: Proposal) -> dict[str, Any]:
    """Returns the JSON output's `drafting` object, if the engine would make drafts."""
    if not proposal.drafting:
        return {}
    steps = [
        {
            "rows": cost.rows,
            "plain_ms": 1000 * cost.plain,
            "with_drafts_ms": 1000 * cost.with_drafts,
            "break_even_tokens": cost.break_even,
        }
        for cost in proposal.drafting
    ]
    is_estimate = proposal.question.timings is None
    return {"drafting": {"steps": steps, "is_estimate": is_estimate, "basis": basis(proposal)}}


def drafting_rows(proposal: Proposal) -> list[tuple[str, str, str, str]]:
    """Returns a table row under `HEADINGS` for each batch size."""
    return [
        (f"{x.rows:,}", f"{1000 * x.plain:,.1f} ms", f"{1000 * x.with_drafts:,.1f} ms", f"{x.break_even:.2f}")
        for x in proposal.drafting
    ]


def basis(proposal: Proposal) -> str:
    """Returns a text that says how to read the table of `drafting_rows`, and where its times come from."""
    question = proposal.question
    if question.timings:
        origin = f"were measured on {question.timings.origin}"
    else:
        origin = f"are estimates from published rates ({question.device.name}), not measured on a card"
    return (
        "Drafts pay if a row gets more tokens from a step than it needs to break even; it can get up to "
        f"{proposal.bounds.query_len}. The times are for rows of {proposal.typical.tokens:,} tokens, and "
        f"{origin}. They leave out the host's time, which only plain steps overlap with the device's."
    )
