"""Holds a job's sampling, schema and CSV conventions, so that `qa` measures just what `generate` runs."""

import json
from collections.abc import Mapping
from typing import Any

from hpu_mm.errors import ConfigError
from hpu_mm.utils import files
from hpu_mm.utils.settings_files import parse_json
from hpu_mm.utils.validation import is_number

# These are a job's sampling options, with their defaults.
SAMPLING = {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "stop": None, "ignore_eos": False}
# A job's CSV file has these columns of its own. A field of the same name gets one such as `answer.page`.
OWN_COLUMNS = ("file", "page", "error", "answer")
# A spreadsheet runs a cell that starts with one of these signs. East Asian Excel also takes their wide forms.
FORMULA_START = r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]"
# A JSON object counts as a schema if it has any of these keys.
_SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}


def sampling_with(*choices: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns each sampling option from the last of `choices` that sets it, or else its default."""
    chosen = (entry for choice in choices for entry in (choice or {}).items())
    return SAMPLING | {name: value for name, value in chosen if name in SAMPLING and value is not None}


def read_schema(given: str, option: str) -> dict[str, Any]:
    """Reads a schema from inline JSON or a file's path, and raises if it is none. Errors name `option`."""
    if given.lstrip().startswith("{"):
        schema = parse_json(given, option)
    else:
        schema = parse_json(files.read_text(given, option), f"{option} {given}")
    for wrapper in ("json_schema", "schema"):  # OpenAI's `response_format` wraps the schema in these keys.
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict) or not schema.keys() & _SCHEMA_KEYWORDS:
        raise ConfigError(
            f"{option} has no JSON schema keyword, so answers would not be constrained; write a schema "
            'such as {"type": "object", "properties": {"total": {"type": "number"}}}'
        )
    return schema


def is_whole_json(text: str, is_cut: bool) -> bool:
    """Tells whether an answer is complete JSON.

    A number that was cut off still parses, but has lost digits.
    """
    try:
        return not (is_number(json.loads(text)) and is_cut)
    except ValueError:
        return False
