"""Prints a command's result to stdout, as a table or as JSON."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from hpu_mm.utils.validation import printable

_FIRST_ROWS = 20
_CELL_CHARS = 100


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], figures: Sequence[int]) -> None:
    """Prints rows under headings, and right-aligns the columns whose indices are in `figures`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index in figures else "left")
    for row in rows:
        table.add_row(*map(str, row))
    width = None if sys.stdout.isatty() else 1000  # Rows are not wrapped in a file or a pipe.
    Console(markup=False, highlight=False, width=width).print(table)


def print_first_rows(headings: Sequence[str], rows: Sequence[Sequence[object]], where_all_are: str) -> None:
    """Prints the start of a long table of users' texts, with each cell cut to one short, printable line."""

    def shortened(cell: object) -> str:
        text = " ".join(str(cell).split())
        return printable(text if len(text) <= _CELL_CHARS else f"{text[: _CELL_CHARS - 3]}...")

    print_table(headings, (list(map(shortened, row)) for row in rows[:_FIRST_ROWS]), [])
    if len(rows) > _FIRST_ROWS:
        print(f"{len(rows) - _FIRST_ROWS:,} more rows are not shown; {where_all_are}.")
