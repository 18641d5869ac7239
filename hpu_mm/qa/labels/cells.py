"""This module gives labels that were typed as text, such as a table's cells, the types of their fields."""

import re
from collections.abc import Mapping
from typing import Any

from hpu_mm.inputs.answer_options import OWN_COLUMNS
from hpu_mm.qa.labels.matching import json_in, number_in, truth_in
from hpu_mm.utils.nesting import referenced
from hpu_mm.utils.validation import brief

Schema = Mapping[str, Any]

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MAX_REFERENCES = 16  # A chain of references in a schema is followed this far, since it may be a circle.


class LabelTypes:
    """This class reads labels by the types in the job's JSON schema, or by their look if there is none."""

    def __init__(self, schema: Schema | None, delimiter: str | None) -> None:
        """`delimiter` is that of the table which holds the labels, or None for JSON Lines."""
        self._root = schema or {}
        self._is_table = delimiter is not None
        # A spreadsheet saves semicolons where the comma is the decimal mark, so 1.234 is ambiguous there too.
        self._ambiguous = re.compile(rf"[-+]?[1-9]\d{{0,2}}[{',.' if delimiter == ';' else ','}]\d{{3}}")

    def line_of(self, row: Mapping[str, str]) -> dict[str, Any]:
        """Returns a table's row in the form of a JSON line, with the cells of the fields under `expected`.

        The row may come from `generate`, whose column `answer` is the label in a job without a schema.
        """
        fields: dict[str, Any] = {}
        others: dict[str, Any] = {}
        has_values = False
        for column, cell in row.items():
            if column.lower() not in OWN_COLUMNS and (path := self._path_of(column)):
                _put(fields, path, cell)
                has_values |= bool(cell)
            else:
                others[column.lower()] = cell or None
        answer, error = others.pop("answer", None), others.pop("error", None)
        if error and not has_values:  # The fields are empty because the request failed, and so label nothing.
            if not (others.get("expected") or answer):
                raise ValueError(
                    f"generate failed on this row ({brief(error)}), so it has no label; type in the right "
                    "values, or delete each row that has an error and no values"
                )
            fields = {}
        return others | {"expected": others.get("expected") or fields or answer}

    def _path_of(self, column: str) -> list[str] | None:
        """Returns the field that a column such as `vendor.name` or `expected.total` labels, or None."""
        prefix, _, rest = column.partition(".")
        if prefix.lower() in ("expected", "answer") and rest:
            return self._path_in(self._root, rest) or rest.split(".")
        return self._path_in(self._root, column)

    def typed(self, label: Any) -> Any:
        """Returns a label with each text as its field's type, and raises `ValueError` if one cannot be."""
        return self._typed(label, self._root, "expected")

    def _path_in(self, schema: Schema, column: str) -> list[str] | None:
        properties = self._resolved(schema).get("properties", {})
        for name in sorted(properties, key=lambda name: name != column):
            if name.casefold() == column.casefold():
                return [name]
            is_inside = column.casefold().startswith(f"{name.casefold()}.")
            if is_inside and (rest := self._path_in(properties[name], column[len(name) + 1 :])):
                return [name, *rest]
        return None

    def _typed(self, label: Any, schema: Schema, name: str) -> Any:
        schema = self._resolved(schema)
        if isinstance(label, dict):
            properties = schema.get("properties", {})
            return {key: self._typed(value, properties.get(key, {}), key) for key, value in label.items()}
        if not isinstance(label, str):
            return label
        if not label.strip():
            return None
        kind = schema.get("type")
        if kind in ("number", "integer"):
            if (number := number_in(label)) is None or self._ambiguous.fullmatch(label.strip()):
                raise ValueError(f"{name} must be a number in the form 1234.5, not {brief(label)}")
            return int(number) if number == int(number) else float(number)
        if kind == "boolean":
            if (truth := truth_in(label)) is None:
                raise ValueError(f"{name} must be true or false, not {brief(label)}")
            return truth
        if schema.get("format") == "date" and not _ISO_DATE.fullmatch(label.strip()):
            raise ValueError(f"{name} must be a date in the form 2024-01-31, not {brief(label)}")
        if kind == "string" or not (self._is_table or label.startswith("{")):
            return label
        if label.lower() in ("true", "false"):
            return truth_in(label)
        value = label if "```" in label else json_in(label)
        return self._typed(value, schema, name) if isinstance(value, dict) else value

    def _resolved(self, schema: Any) -> Schema:
        """Returns a schema without the reference or the choice of null that pydantic wraps around a field."""
        for _ in range(_MAX_REFERENCES):
            if not isinstance(schema, Mapping):
                break
            choices = [x for x in schema.get("anyOf") or schema.get("oneOf") or () if x != {"type": "null"}]
            if isinstance(reference := schema.get("$ref"), str):
                schema = referenced(reference, self._root)
            elif len(choices) == 1:
                schema = choices[0]
            elif isinstance(kinds := schema.get("type"), list) and len(kept := set(kinds) - {"null"}) == 1:
                return {**schema, "type": kept.pop()}
            else:
                return schema
        return {}


def _put(fields: dict[str, Any], path: list[str], cell: str) -> None:
    """Stores a cell under nested keys, and raises `ValueError` if another column has taken that place."""
    *outer, name = path
    for key in outer:
        if not isinstance(fields := fields.setdefault(key, {}), dict):
            break
    if not isinstance(fields, dict) or name in fields:
        raise ValueError(f"two columns label {'.'.join(path)}; keep one")
    fields[name] = cell
