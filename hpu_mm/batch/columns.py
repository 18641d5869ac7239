"""Spreads an answer over a spreadsheet's columns, and spells each value so that a spreadsheet keeps it."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hpu_mm.constraints.alternatives import Budget, ToolSchema
from hpu_mm.errors import RequestError
from hpu_mm.inputs.answer_options import FORMULA_START, OWN_COLUMNS

_SCHEMA_BUDGET = 500_000  # This allows a few thousand columns. Objects beyond those stay whole, as JSON.
_FORMULA = re.compile(rf"[\t\r]|{FORMULA_START}")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
# A spreadsheet would turn these texts into other values: "007" into 7, a bar code into 4.00638E+12, "12E3"
# into 12000, and "1/2" into a date.
_CODE = re.compile(r"\s*-?(0\d+(\.\d+)?|\d{12,}|\d+[eE]\d+|\d\d?[-/]\d\d?)\s*", re.ASCII)
_EXACT_INTEGERS = 10**15  # A spreadsheet keeps 15 digits of a number.

Keys = tuple[str, ...]  # the keys that lead to a value within an answer


class Columns:
    """The columns are the fields of the answers' JSON schema. A nested field is named as in `vendor.city`."""

    def __init__(self, schema: Any) -> None:
        self._schema = schema
        self._budget = Budget(_SCHEMA_BUDGET)
        self._objects: set[Keys] = set()  # the objects whose fields have columns
        self._names: dict[Keys, str] = {}
        taken = set(OWN_COLUMNS)
        for keys in self._fields(schema, (), []):
            name = ".".join(keys)
            while name in taken:
                name = f"answer.{name}"
            taken.add(name)
            self._names[keys] = name
        self.names = list(self._names.values())

    def split(self, answer: Any) -> tuple[list[Any], Any]:
        """Returns the value of each column, and whatever else the answer holds, or None if that was all."""
        values = dict.fromkeys(self._names)

        def rest_of(value: Any, keys: Keys) -> Any:
            if keys in values:
                values[keys] = value
                return None
            if keys not in self._objects or not isinstance(value, dict):
                return value
            rests = {key: rest_of(member, (*keys, key)) for key, member in value.items()}
            return {key: rest for key, rest in rests.items() if rest is not None} or None

        rest = rest_of(answer, ())
        return list(values.values()), rest

    def _fields(self, schema: Any, keys: Keys, outer: list[Keys]) -> Iterator[Keys]:
        """Yields the keys of each column under `keys`. `outer` has the field names of the enclosing objects.

        An object that repeats the fields of an enclosing one is recursive, and stays in one column.
        """
        members = self._members(schema)
        if members and tuple(members) not in outer:
            self._objects.add(keys)
            for name, options in members.items():
                yield from self._fields({"anyOf": options}, (*keys, name), [*outer, tuple(members)])
        elif keys:
            yield keys

    def _members(self, schema: Any) -> Mapping[str, list[Any]]:
        """Returns the schemas of each field that an object may have, through $ref, allOf and anyOf."""
        try:
            alternatives = ToolSchema("answer", self._schema, self._budget).alternatives(schema)
        except RequestError:  # A schema that cannot be flattened gets one column, which holds its JSON.
            return {}
        members: dict[str, list[Any]] = {}
        for alternative in alternatives:
            for name, member in alternative.get("properties", {}).items():
                members.setdefault(name, []).append(member)
        return members


def csv_line(values: Iterable[Any]) -> bytes:
    """Returns one row of a CSV file in UTF-8."""
    cells = list(map(_cell, values))
    # LibreOffice's import dialog also splits at semicolons and tabs, unless they are within quotes.
    has_separator = any(";" in cell or "\t" in cell for cell in cells)
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL if has_separator else csv.QUOTE_MINIMAL).writerow(cells)
    return line.getvalue().encode(errors="backslashreplace")  # A file's name need not be valid Unicode.


def _cell(value: Any) -> str:
    """Spells a JSON value. An apostrophe goes before text that a spreadsheet would run or lose digits of."""
    if value is None:
        return ""
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < _EXACT_INTEGERS):
        return json.dumps(value)
    text = value.replace("\0", "\ufffd") if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    is_formula = _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula or _CODE.fullmatch(text) else text
