"""This module splits a label file, in JSON Lines or CSV, into records that remember their line."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hpu_mm.errors import ConfigError
from hpu_mm.inputs.answer_options import FORMULA_START
from hpu_mm.utils import files
from hpu_mm.utils.settings_files import Value

_DELIMITERS = ",;\t"
_TITLE_LINES = 20  # A table's header must be among this many first lines.
# Blank lines, comments, and the brackets and commas of a JSON array may stand between the records.
_BETWEEN_RECORDS = re.compile(r"(?:[\s\ufeff,\[\]]+|(?://|#).*)*")
_FILES_ENTRY = re.compile(r'"files?"\s*:\s*("[^"\n]*"|\[(?:\s*"[^"\n]*"\s*,?)*)')
# Group 1 matches the escapes that a path may need. Any other backslash in a path is a Windows separator.
_BACKSLASH = re.compile(r"(\\[\\/]|\\u[0-9a-fA-F]{4})|\\")
# An apostrophe before a cell keeps a spreadsheet from running it as a formula, or from dropping its digits.
_TEXT_MARK = re.compile(rf"\A'(?={FORMULA_START}|\s*[\d.eE/-]+\Z)")


class BadLineError(Exception):
    """This error reports an invalid line of a label file. Its arguments are the line number and the cause."""


class Record(NamedTuple):
    """A record is one object of a JSON Lines file, or one row of a table with its cells by column."""

    line: int
    values: dict[str, Any]
    delimiter: str | None = None  # Only a table has one, and its values are all text.


def read_records(path: Path) -> Iterator[Record]:
    """Yields a label file's records, and raises `BadLineError` at the first mistake of syntax."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ConfigError(f"dataset {path} is a workbook; save it as CSV, and name that file")
    text = files.without_code_fence(files.read_text(path, "dataset"))
    return _rows(text) if path.suffix.lower() in (".csv", ".tsv") else _objects(text)


def _objects(text: str) -> Iterator[Record]:
    # A path typed as "scans\new.png" would otherwise hold a line break, or be no JSON at all.
    text = _FILES_ENTRY.sub(lambda entry: _BACKSLASH.sub(lambda found: found[1] or r"\\", entry[0]), text)
    line, start, end = 1, 0, 0
    while True:
        gap = _BETWEEN_RECORDS.match(text, end)
        assert gap is not None
        if gap.end() == len(text):
            return
        line += text.count("\n", start, start := gap.end())
        if text[start] != "{":
            raise BadLineError(line, 'the line must be an object, such as {"prompt": "...", "expected": 3}')
        values, end = _object_at(text, start, line, opens_line=not end or "\n" in gap[0])
        yield Record(line, values)


def _object_at(text: str, start: int, line: int, opens_line: bool) -> tuple[Any, int]:
    """Returns the object at `start` and its end. It is lenient JSON on one line, or else strict JSON."""
    if opens_line:
        end = text.find("\n", start) % (len(text) + 1)
        if values := _lenient_object(text[start:end].rstrip().removesuffix(",")):
            return values, end
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too deep or too long")
        raise BadLineError(line, f"the line is not JSON ({cause}); correct it") from None


def _lenient_object(text: str) -> Any:
    """Parses JSON that may have odd quotes, comments or trailing commas, and returns None for other text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ConfigError):
        value = Value.parse(text, "the line")
        values = value.plain("the line")
        return None if _lacks_a_value(value.node) else values
    return None


def _lacks_a_value(node: yaml.Node) -> bool:
    """Tells whether a key has no value. YAML would read {"total": 12,50} as a total of 12 and the key 50."""
    if isinstance(node, yaml.MappingNode):
        return any(_lacks_a_value(value) for _, value in node.value)
    if isinstance(node, yaml.SequenceNode):
        return any(map(_lacks_a_value, node.value))
    return bool(node.start_mark.index == node.end_mark.index)


def _rows(text: str) -> Iterator[Record]:
    """Yields the rows of a table, without the empty ones and without the columns that have no name."""
    lines = text.split("\n", _TITLE_LINES)
    titles, delimiter = _find_header(lines[:_TITLE_LINES])
    table = io.StringIO("\n".join(lines[titles:]))
    reader = csv.reader(table, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = titles + 1
    try:
        names = [_TEXT_MARK.sub("", cell.strip()) for cell in next(reader)]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise BadLineError(line, f"the column {twice[0]} appears twice; remove one")
        line = titles + reader.line_num + 1
        for row in reader:
            cells = [_TEXT_MARK.sub("", cell.strip()) for cell in row] + [""] * (len(names) - len(row))
            if any(cells[len(names) :]):
                cause = f"the row has more cells than the header; quote any cell that contains {delimiter!r}"
                raise BadLineError(line, cause)
            if any(cells):
                yield Record(
                    line, {name: x for name, x in zip(names, cells, strict=False) if name}, delimiter
                )
            line = titles + reader.line_num + 1
    except csv.Error as error:
        raise BadLineError(line, f"the row is not valid CSV ({error}); check its quotes") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Returns the index and the delimiter of the first line that names a column of files or of prompts."""
    for (index, line), delimiter in product(enumerate(lines), _DELIMITERS):
        names = {cell.strip(' "').lower() for cell in line.split(delimiter)}
        if len(names) > 1 and names & {"file", "files", "prompt"}:
            return index, delimiter
    raise BadLineError(1, "the table needs a header with the column file or prompt, and the column expected")
