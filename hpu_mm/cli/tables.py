"""Prints a command's result to stdout, as a table or as JSON."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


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
