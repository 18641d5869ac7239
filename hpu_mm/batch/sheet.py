"""Writes the answers of a folder run as a CSV file, which grows as they arrive."""

import csv
import io
import logging
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from hpu_mm.batch.columns import Columns, csv_line
from hpu_mm.batch.journal import Entry, JournaledOutput, journal_of
from hpu_mm.batch.mirror import MirroredFile
from hpu_mm.batch.questions import Question
from hpu_mm.utils import files
from hpu_mm.utils.stored_files import Kind, kind_in

logger = logging.getLogger(__name__)

_NOTES = {  # The `error` column holds these notes, so that a row with an empty `error` is a current answer.
    "gone": "gone: this file no longer exists",
    "changed": "stale: the file has changed since this answer",
    "outdated": "stale: this answer is to another prompt or other options",
}
_BOOLEANS = {"TRUE": "true", "FALSE": "false"}  # A spreadsheet saves JSON's two words in capitals.


def is_sheet(output: str | None) -> bool:
    """Tells whether an output is a CSV file. One that already holds JSON Lines rows goes on as it began."""
    return Path(output or "").suffix.lower() == ".csv" and kind_in(str(output)) is not Kind.ROWS


class SheetOutput(JournaledOutput):
    """A sheet output shows each row as its file, page and error, and its answer or that answer's fields."""

    def __init__(self, name: str, question: Question, cleanup: ExitStack) -> None:
        self._columns = Columns(question.schema)
        self._has_answer_column = True
        self._mirror = MirroredFile(Path(name).expanduser(), journal_of(name))
        super().__init__(name, question, cleanup)

    def append(self, row: dict[str, Any], text: Iterable[str]) -> None:
        super().append(row, text)
        with self._write_errors():
            self._mirror.append(self._line(row, row["custom_id"], ""))

    def _is_unedited(self) -> bool:
        return self._mirror.is_unedited() or _has_same_cells(self._view, self._mirror.copy)

    def _write_view(self, entries: Sequence[Entry], is_complete: bool) -> None:
        # Beside a schema's fields, the `answer` column appears only if an answer holds something else.
        self._has_answer_column = not self._columns.names or any(
            self._columns.split(row.get("answer"))[1] is not None for _, row in self._contents(entries)
        )
        self._mirror.replace(self._lines(entries))
        if is_complete and (count := sum(entry.state != "current" for entry in entries)):
            logger.warning("%d rows of %s are gone or stale, as their error column says", count, self.name)

    def _lines(self, entries: Sequence[Entry]) -> Iterator[bytes]:
        yield BOM_UTF8  # Without this mark, Excel reads the file in a legacy code page.
        yield csv_line(["file", "page", "error", *self._columns.names, *["answer"] * self._has_answer_column])
        # Files of different folders may have the same name, and are then shown with their whole paths.
        namesakes = Counter(name for name, _ in {(entry.row.name, entry.path) for entry in entries})
        for entry, row in self._contents(entries):
            name = entry.path if namesakes[entry.row.name] > 1 else entry.row.name
            yield self._line(row, name, _NOTES.get(entry.state, ""))

    def _line(self, row: Mapping[str, Any], name: str, note: str) -> bytes:
        values, rest = self._columns.split(row.get("answer"))
        error = row["response"]["body"]["error"]["message"] if row["error"] else note
        return csv_line([name, row.get("page"), error, *values, *[rest] * self._has_answer_column])


def _has_same_cells(path: Path, copy: Path) -> bool:
    """Tells whether a file has the first rows of `copy` in any encoding, delimiter, quoting or line ends."""
    with suppress(csv.Error, FileNotFoundError):
        originals = chain(_cells(copy), [[]])  # The empty row matches no row that was added.
        return all(row == original for row, original in zip(_cells(path), originals, strict=False))
    return False


def _cells(path: Path) -> Iterator[list[str]]:
    """Yields the rows of a CSV file that are not blank. The header's first cell shows the delimiter."""
    text = files.decode_text(path.read_bytes())
    delimiter = next((sign for sign in ";\t" if text.startswith((f"file{sign}", f'"file"{sign}'))), ",")
    for row in filter(any, csv.reader(io.StringIO(text), delimiter=delimiter)):
        yield [_BOOLEANS.get(cell, cell) for cell in row]
