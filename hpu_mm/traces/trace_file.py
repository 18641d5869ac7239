"""Reads traces: CSV files with the arrival times and sizes of requests but none of their content."""

import csv
import io
import logging
import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from hpu_mm.errors import ConfigError
from hpu_mm.utils import files
from hpu_mm.utils.stored_files import require_known_format
from hpu_mm.utils.validation import brief

logger = logging.getLogger(__name__)

FORMAT = 1
_REQUIRED = ("arrival_s", "text_tokens", "output_tokens")
_DELIMITERS = ",;\t|"
_TITLE_LINES = 50  # The header must be among this many first lines.
# A comment starts with #, but a spreadsheet's error value, such as #N/A, is not a comment.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]?$)")
# This matches a number with thousands separators.
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,. '\xa0\u202f])\d{3})(?:\1\d{3})*")
# These two match a complete row as the recorder writes it, and the start of such a row.
_WHOLE_ROW = re.compile(rb"\d{1,10}\.\d{4}(,[^,\0]*){6},\d+\s*")
_RECORDED_START = re.compile(rb"[\d.]+(\.\d{4},|\r?$)")


class Arrival(NamedTuple):
    """An arrival is one row of a trace: a request's time and sizes. Its fields are the CSV's columns."""

    arrival_s: float
    text_tokens: int
    image_tokens: tuple[int, ...]  # Each media item adds this many tokens to the prompt.
    output_tokens: int
    image_tiles: tuple[int, ...] = ()  # Each media item fills this many blocks of the encoder cache.
    cross_pages: int | None = None  # Decode steps cross-attend to this many tiles.
    cached_tokens: int = 0  # The prefix cache held this many of the prompt tokens.


HEADER = ",".join([*Arrival._fields, "format"]) + "\n"


def read_trace(path: str) -> list[Arrival]:
    """Returns a trace's rows in order of arrival, and raises with the line number if a row is invalid.

    A row that a crash left partly written is dropped with a warning. A trace without rows is refused.
    """
    try:
        content = _without_torn_rows(files.read_bytes(path, "trace"), path)
        rows = list(_cells(files.decode_text(content)))
        if not rows:
            raise ConfigError(
                f"trace {path} has no requests under its header; record some with --record-trace"
            )
        decimal_mark = _decimal_mark(rows)
        return sorted((_arrival(line, cells, decimal_mark) for line, cells in rows), key=lambda row: row[0])
    except _BadLineError as error:
        raise ConfigError(f"trace {path}, line {error.args[0]}: {error.args[1]}") from None


def is_torn(line: bytes) -> bool:
    """Returns whether a line of a recorded trace is the remains of an interrupted write.

    An interrupted write leaves the start of a row, perhaps with the next row right after it. A power cut may
    leave NUL bytes.
    """
    if _WHOLE_ROW.fullmatch(line):
        return False
    return b"\0" in line or _RECORDED_START.match(line) is not None


def _without_torn_rows(content: bytes, path: str) -> bytes:
    """Blanks the partly written rows of a recorded trace, so that the other rows keep their line numbers."""
    if not content.startswith(HEADER.encode()):
        return content
    lines = content.split(b"\n")
    torn = [index for index, line in enumerate(lines) if is_torn(line)]
    if len(torn) > 1 and b"\0" not in content and not any(map(_WHOLE_ROW.fullmatch, lines)):
        return content  # Another program, such as a spreadsheet, has rewritten every row.
    if torn:
        logger.warning(
            "Dropped %d partly written rows of the trace %s, the first in line %d",
            len(torn),
            path,
            torn[0] + 1,
        )
    for index in torn:
        lines[index] = b""
    return b"\n".join(lines)


class _BadLineError(Exception):
    """This error reports an invalid line of a trace. Its arguments are the line number and the cause."""


def _name(cell: str) -> str:
    """Normalizes a header cell to a column name, so that "Arrival (s)" becomes "arrival_s"."""
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Returns the index and the delimiter of the first line that names all the required columns.

    `csv.Sniffer` cannot do this. It does not skip title rows, and it takes the comma in a header such as
    "Arrival, s;text_tokens;output_tokens" for the delimiter.
    """
    candidates = (
        (index, delimiter, [name for name in _REQUIRED if name not in map(_name, line.split(delimiter))])
        for (index, line), delimiter in product(enumerate(lines), _DELIMITERS)
    )
    index, delimiter, missing = min(candidates, key=lambda candidate: len(candidate[2]))
    if missing:
        raise _BadLineError(
            index + 1, f"the header has no column {missing[0]}; a trace needs {', '.join(_REQUIRED)}"
        )
    return index, delimiter


def _cells(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each request's line number and its cells, reordered to match `HEADER`.

    Empty rows, comments and repeated headers are skipped. An absent column gives empty cells.
    """
    lines = text.split("\n", _TITLE_LINES)
    titles, delimiter = _find_header(lines[:_TITLE_LINES])
    reader = csv.reader(io.StringIO("\n".join(lines[titles:])), delimiter=delimiter, skipinitialspace=True)
    try:
        header = next(reader)
        names = list(map(_name, header))
        wanted = HEADER.strip().split(",")
        if twice := [name for name in wanted if names.count(name) > 1]:
            raise _BadLineError(titles + 1, f"the column {twice[0]} appears twice; remove one")
        if "image_tokens" not in names and (near := [name for name in names if name.startswith("imag")]):
            raise _BadLineError(
                titles + 1,
                f"the header has {near[0]} but no image_tokens; rename that column, or add image_tokens",
            )
        columns = [names.index(name) if name in names else -1 for name in wanted]
        for row in reader:
            if (
                not "".join(row).strip()
                or _COMMENT.match(row[0])
                or _name(row[columns[0] % len(row)]) == wanted[0]
            ):
                continue
            if "".join(row[len(header) :]).strip():
                cause = (
                    f"the row has {len(row)} cells under {len(header)} columns; "
                    f"quote any cell that contains {delimiter!r}"
                )
                raise _BadLineError(titles + reader.line_num, cause)
            yield titles + reader.line_num, [row[i].strip() if 0 <= i < len(row) else "" for i in columns]
    except csv.Error as error:
        raise _BadLineError(
            titles + reader.line_num, f"the row is not valid CSV ({error}); check its quotes"
        ) from None


def _decimal_mark(rows: list[tuple[int, list[str]]]) -> str:
    """Returns the decimal mark that the arrival times use, and raises if they leave it ambiguous.

    The comma in "1,234" could also group thousands, but a time such as "0,5" in another row decides the
    matter.
    """
    doubtful = None
    for line, (time, *_) in rows:
        if "." in time or "," in time:
            if not _GROUPED.fullmatch(time):
                return max(".,", key=time.rfind)
            doubtful = doubtful or ((line, time) if "," in time else None)
    if doubtful:
        raise _BadLineError(
            doubtful[0], f"arrival_s {doubtful[1]} is ambiguous; write the time with a decimal point"
        )
    return "."


def _arrival(line: int, cells: list[str], decimal_mark: str) -> Arrival:
    """Parses one row's cells, which are in the order of `HEADER`."""
    time, text, images, output, tiles, cross, cached, version = cells
    if version:
        require_known_format("the row", _count(line, "format", version), FORMAT, partial(_BadLineError, line))
    row = Arrival(
        _seconds(line, time, decimal_mark),
        _count(line, "text_tokens", text),
        tuple(_count(line, "image_tokens", cell, listed=True) for cell in images.split()),
        _count(line, "output_tokens", output),
        tuple(_count(line, "image_tiles", cell, listed=True) for cell in tiles.split()),
        _count(line, "cross_pages", cross) if cross else None,
        _count(line, "cached_tokens", cached) if cached else 0,
    )
    if row.image_tiles and len(row.image_tiles) != len(row.image_tokens):
        raise _BadLineError(line, "image_tiles and image_tokens must have one number for each image")
    return row


def _seconds(line: int, cell: str, decimal_mark: str) -> float:
    """Parses an arrival time, which may have thousands separators, and raises unless it is finite."""
    whole, _, fraction = cell.partition(decimal_mark)
    try:
        digits = re.sub(r"\D", "", whole) if _GROUPED.fullmatch(whole) else whole
        if math.isfinite(seconds := float(f"{digits}.{fraction}" if fraction else digits)):
            return seconds
    except ValueError:
        pass
    raise _BadLineError(line, f"arrival_s must be a number of seconds, not {brief(cell)}")


def _count(line: int, column: str, cell: str, listed: bool = False) -> int:
    """Parses a whole number as a spreadsheet may write it, such as "1,695" or "179.0".

    `listed` says that the number is an item of a list, where a thousands separator would be ambiguous.
    """
    if cell.isdecimal() and len(cell) < 16:
        return int(cell)
    if _GROUPED.fullmatch(cell):
        # "1.000" may mean one or a thousand, and in a list "990,260" may mean two images.
        if listed or re.fullmatch(r"\d+[.,]000", cell):
            raise _BadLineError(
                line, f"{column} {cell} is ambiguous; write plain digits, and spaces between images"
            )
        return int(re.sub(r"\D", "", cell))
    if whole := re.fullmatch(r"\+?(\d{1,15})(?:[.,]0+)?", cell):
        return int(whole[1])
    expected = "whole numbers with spaces between them" if listed else "a whole number"
    raise _BadLineError(line, f"{column} must be {expected}, not {brief(cell)}")
