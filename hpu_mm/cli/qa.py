"""Check a model on this machine: its answers are correct, it compiles nothing late, and it fits in memory."""

import argparse
import json
import sys
from contextlib import suppress
from typing import Any

from hpu_mm.cli.options import add_lora_modules, engine_settings, refuse_unread
from hpu_mm.cli.outputs import protect_files
from hpu_mm.cli.tables import print_first_rows, print_json, print_table
from hpu_mm.errors import HpuMmError
from hpu_mm.qa import record_golden, run_card
from hpu_mm.qa.card import CHECKS, read_card
from hpu_mm.qa.labels.accuracy import Accuracy
from hpu_mm.utils import files
from hpu_mm.utils.stored_files import Kind
from hpu_mm.utils.validation import printable

TAKES_MODEL = False


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "cards",
        nargs="+",
        metavar="CARD.yaml",
        help="QA cards, each naming a model and its checks; engine flags override their settings",
    )
    add("--model", help="check this model in place of the one that each card names")
    add(
        "--checks",
        type=lambda text: text.split(","),
        metavar="A,B",
        help=f"run only these checks, out of {', '.join(CHECKS)}",
    )
    add_lora_modules(parser, "LoRA adapters to check after the base model")
    add("--strict", action="store_true", help="count a skipped check as a failure")
    add(
        "--record",
        action="store_true",
        help="run only the reference implementation, and write each card's golden file",
    )
    add("--junit", metavar="FILE.xml", help="write a JUnit report with a test case for each check")
    add("--results", metavar="FILE.json", help="write the JSON that --json prints to this file")
    add("--report", metavar="FILE.html", help="write an HTML report, which shows the failing prompts")


def run(arguments: argparse.Namespace) -> int:
    """Runs the QA cards, and returns 1 if a check failed, or else 2 if a card was invalid, or else 0.

    With `--strict`, a skipped check counts as failed. `--record` runs no checks, and only writes golden
    files.
    """
    from hpu_mm.qa import reports

    overrides = engine_settings(arguments) | ({"model": arguments.model} if arguments.model else {})
    overrides |= {"lora_modules": arguments.lora_modules} if arguments.lora_modules else {}
    _protect_files(arguments, overrides)
    if arguments.record:
        refuse_unread(arguments, ("checks", "strict", "junit", "results", "report"), "--record")
        written = [str(record_golden(card, **overrides)) for card in arguments.cards]
        print(json.dumps({"golden_files": written}) if arguments.json else "\n".join(written))
        return 0
    results = [run_card(card, arguments.checks, **overrides) for card in arguments.cards]
    for result in results:
        for notice in [
            *result.notices,
            *(c.detail for c in result.with_status("failed") if result.is_bad_input),
        ]:
            print(printable(f"hpu-mm: {result.card}: {notice}"), file=sys.stderr)
    if arguments.json:
        print_json(reports.as_json(results))
    else:
        rows = [(r.card, c.name, c.status, c.detail) for r in results for c in r.checks]
        print_table(("Card", "Check", "Result", "Detail"), (list(map(printable, row)) for row in rows), [])
        for result in results:
            for check in result.checks:
                if check.labels:
                    _print_labels(f"{result.card}, {check.name}", check.labels)
        for check in (check for result in results for check in result.with_status("failed")):
            print(printable(f"To repeat: {check.repeat}"))
    if arguments.junit:
        reports.write_junit(arguments.junit, results)
    if arguments.results:
        files.write_text(arguments.results, json.dumps(reports.as_json(results), indent=2) + "\n")
    if arguments.report:
        reports.write_html(arguments.report, results)

    ran = [result for result in results if not result.is_bad_input]
    if any(r.with_status("failed") or (arguments.strict and r.with_status("skipped")) for r in ran):
        return 1
    return 0 if len(ran) == len(results) else 2


def _print_labels(title: str, labels: Accuracy) -> None:
    """Prints the accuracy of each field of a dataset, and the first misses."""
    if fields := labels.by_field:
        print(printable(f"\nFields of {title}"))
        rows = [(printable(name), share) for name, share in fields.items()]
        print_table(("Field", "Correct answers"), rows, [])
    if misses := labels.miss_rows:
        print(printable(f"\nMisses of {title}"))
        headings = "Line", "Item", "Field", "Expected", "Answer"
        print_first_rows(headings, misses, "--results and --report list them all")


def _protect_files(arguments: argparse.Namespace, overrides: dict[str, Any]) -> None:
    """Raises if a report or a recorded golden file would overwrite an input or an unrelated file."""
    cards = []
    for path in dict.fromkeys(arguments.cards):
        with suppress(HpuMmError):  # Running the card reports the same error later.
            cards.append(read_card(path, overrides))
    goldens = dict.fromkeys(card.golden_of(adapter) for card in cards for adapter in (None, *card.adapters))
    outputs = [
        (arguments.junit, Kind.JUNIT),
        (arguments.results, Kind.QA_RESULTS),
        (arguments.report, Kind.QA_PAGE),
    ]
    if arguments.record:
        outputs = [(path, Kind.GOLDEN) for path in goldens]
    inputs = [*arguments.cards, *(() if arguments.record else goldens)]
    inputs += (card.dataset.path for card in cards if card.dataset)
    protect_files(arguments, [card.config for card in cards], outputs, inputs)
