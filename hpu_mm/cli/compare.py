"""Compare two accuracies that qa measured on the same labels, and say whether the set can tell them apart."""

import argparse
from typing import Any

from hpu_mm.cli.tables import print_first_rows, print_json, print_table
from hpu_mm.errors import ConfigError
from hpu_mm.qa.labels.accuracy import miss_rows
from hpu_mm.qa.labels.comparison import Comparison, Difference, Measurement, read_measurements
from hpu_mm.qa.labels.inference import CONFIDENCE
from hpu_mm.utils.validation import printable

TAKES_MODEL = False
TAKES_SETTINGS = False


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "before_file",
        metavar="BEFORE.json",
        help="the results that qa --results wrote for a card with a dataset",
    )
    add(
        "after_file",
        nargs="?",
        metavar="AFTER.json",
        help="the later results; leave them out if one file holds both, as for a base model and its adapter",
    )
    for side in ("before", "after"):
        add(
            f"--{side}",
            metavar="NAME",
            help=f"the card or adapter to take as {side}, if a file holds several",
        )


def run(arguments: argparse.Namespace) -> None:
    befores = read_measurements(arguments.before_file)
    afters = read_measurements(arguments.after_file) if arguments.after_file else befores
    if not arguments.after_file and len(befores) == 1:
        raise ConfigError(
            f"{arguments.before_file} holds one accuracy; give a second file to compare it with"
        )
    if arguments.after_file or len(befores) > 2 or arguments.before or arguments.after:
        before = _chosen(befores, arguments.before, "--before")
        after = _chosen(afters, arguments.after, "--after")
    else:
        before, after = befores
    comparison = Comparison(before, after)
    if arguments.json:
        print_json(comparison.as_json())
    else:
        _print(comparison)


def _chosen(measurements: list[Measurement], name: str | None, flag: str) -> Measurement:
    """Returns a file's only measurement, or the one that has this name or this adapter."""
    found = [x for x in measurements if name is None or name in (x.name, x.adapter)]
    if len(found) != 1:
        names = ", ".join(repr(x.name) for x in measurements)
        raise ConfigError(f"{measurements[0].path} holds the accuracy of {names}; choose one with {flag}")
    return found[0]


def _print(comparison: Comparison) -> None:
    overall = comparison.overall
    for side, run, share in (
        ("Before", comparison.before, overall.before),
        ("After", comparison.after, overall.after),
    ):
        print(printable(f"{side + ':':7} {share}, in {run.path}, {run.name}"))
    print()
    differences = [("Whole answers", overall), *comparison.by_field.items()]
    interval = f"{CONFIDENCE:.0%} interval"
    headings = "Field", "Before", "After", "Points", interval, "Gained", "Lost", "p", "Items needed"
    print_table(headings, (_figures(*entry) for entry in differences), range(1, len(headings)))
    if changes := comparison.changes:
        print()
        rows = list(map(_change_row, changes))
        print_first_rows(("Line", "Item", "Change", "Before", "After"), rows, "--json lists them all")
    print("", *comparison.notices, overall.verdict, sep="\n")


def _figures(name: str, difference: Difference) -> list[object]:
    low, high = difference.interval
    needed = difference.items_needed
    return [
        printable(name),
        f"{difference.before.accuracy:.1%}",
        f"{difference.after.accuracy:.1%}",
        f"{100 * difference.change:+.1f}",
        f"{100 * low:+.1f} to {100 * high:+.1f}",
        difference.gained,
        difference.lost,
        f"{difference.p_value:.2g}",
        "enough" if difference.is_significant else f"{needed:,}" if needed else "",
    ]


def _change_row(change: dict[str, Any]) -> list[object]:
    """Returns a changed item's row, which shows what each run got wrong."""
    sides = [list(miss_rows(change[side])) if change[side] else [] for side in ("before", "after")]
    wrong = ("; ".join(f"{x.field}: {x.answer}" if x.field else x.answer for x in rows) for rows in sides)
    shown = (text if rows else "(correct)" for text, rows in zip(wrong, sides, strict=True))
    return [change["line"], (sides[0] or sides[1])[0].item, change["change"], *shown]
